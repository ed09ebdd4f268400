# The accounts of podwire's agents and hub, and a role for its users. docs/security.md explains them.
apiVersion: v1
kind: Namespace
metadata: {name: podwire}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: podwire-agent, namespace: podwire}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: podwire-hub, namespace: podwire}
---
# For an agent that has a hub. One that has none, and is given --kubeconfig, needs podwire-watcher as well.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podwire-agent}
rules:
  # It asks for its own node and that node's pods alone, which RBAC cannot express.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [podwire.io], resources: [links], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podwire-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-agent}
subjects: [{kind: ServiceAccount, name: podwire-agent, namespace: podwire}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podwire-watcher}
rules:
  - {apiGroups: [""], resources: [pods, nodes, namespaces, services], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podwire-hub-watcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-watcher}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: podwire}]
---
# Token and access reviews.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podwire-hub-reviewer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: podwire}]
---
# The ConfigMap that holds the CA of the cluster's client certificates.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-hub-client-ca, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: podwire}]
---
# Hubs remember the cluster's nodes here.
apiVersion: v1
kind: ConfigMap
metadata: {name: podwire-roster, namespace: podwire}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-hub-roster, namespace: podwire}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [podwire-roster], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-hub-roster, namespace: podwire}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-hub-roster}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: podwire}]
---
# A ClusterRoleBinding to it shows everything, and a RoleBinding one namespace's flows.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podwire-viewer}
rules:
  - {apiGroups: [podwire.io], resources: [flows, status], verbs: [get]}
