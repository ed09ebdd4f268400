{{- range .Files.Get "rbac.yaml" | splitList "\n---\n" }}
{{- if not (contains "kind: Namespace" .) }}
---
{{- $object := . }}
{{- range $part := list "agent" "hub" }}
{{- $account := printf "kind: ServiceAccount\nmetadata: {name: podwire-%s," $part }}
{{- with (index $.Values $part).accountAnnotations }}
{{- $object = replace $account (printf "%s annotations: %s," $account (include "podwire.texts" .)) $object }}
{{- end }}
{{- end }}
{{ replace "namespace: podwire}" (printf "namespace: %q}" $.Release.Namespace) $object }}
{{- end }}
{{- end }}
{{- if has "system:authenticated" (.Values.kubectl.groups | default list) }}
{{- fail "kubectl.groups has system:authenticated, which on some clouds is anyone; viewers need no entry there: add --set kubectl.groups=null" }}
{{- end }}
{{- /* The way to the hub, which then asks RBAC what each user may see. */}}
{{- $find := dict "resources" (list "configmaps") "resourceNames" (list "podwire") "verbs" (list "get") }}
{{- $pods := include "podwire.hubPods" . | fromJsonArray }}
{{- $see := dict "resources" (list "pods") "resourceNames" $pods "verbs" (list "get") }}
{{- $forward := dict "resources" (list "pods/portforward") "resourceNames" $pods "verbs" (list "get" "create") }}
{{- range $namespace, $rules := dict "kube-public" (list $find) .Release.Namespace (list $see $forward) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-kubectl, namespace: {{ $namespace | quote }}}
rules:
  {{- range $rules }}
  - {{ set . "apiGroups" (list "") | toJson }}
  {{- end }}
---
# The hub keeps its subjects: all whom RBAC lets view flows, in any namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-viewers, namespace: {{ $namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-kubectl}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-hub-viewers, namespace: {{ $namespace | quote }}}
rules:
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], resourceNames: [podwire-viewers], verbs: [get, update]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles], resourceNames: [podwire-kubectl], verbs: [bind]}
---
{{ include "podwire.hubBinding" (list $ "podwire-hub-viewers" $namespace) }}
{{- with $.Values.kubectl.groups }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-kubectl, namespace: {{ $namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-kubectl}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ toJson . }}}
  {{- end }}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: podwire-hub-viewers}
rules:
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings, clusterroles, clusterrolebindings], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: podwire-hub-viewers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-hub-viewers}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: {{ .Release.Namespace | quote }}}]
{{- if include "podwire.isOpenShift" . }}
---
# No narrower constraint of OpenShift's allows host paths together with the agent's capabilities.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-agent-scc, namespace: {{ .Release.Namespace | quote }}}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-agent-scc, namespace: {{ .Release.Namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-agent-scc}
subjects: [{kind: ServiceAccount, name: podwire-agent, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}
