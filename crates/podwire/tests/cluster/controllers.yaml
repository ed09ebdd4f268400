# The other kinds of workload, each with one pod in zone b.
apiVersion: apps/v1
kind: DaemonSet
metadata: {namespace: shop, name: logs}
spec:
  selector: {matchLabels: {app: logs}}
  template:
    metadata: {labels: {app: logs}}
    spec:
      nodeSelector: {topology.kubernetes.io/zone: b}
      containers: [{name: main, image: "lab.invalid/busybox:1"}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {namespace: shop, name: report}
spec:
  schedule: "0 3 * * *"
  suspend: true # the test starts its one run
  jobTemplate:
    spec:
      template:
        metadata: {labels: {app: report}}
        spec:
          nodeSelector: {topology.kubernetes.io/zone: b}
          restartPolicy: Never
          containers: [{name: main, image: "lab.invalid/busybox:1"}]
---
# A custom controller's kind, as Argo's is. The test makes its ReplicaSet.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rollouts.argoproj.io}
spec:
  group: argoproj.io
  scope: Namespaced
  names: {kind: Rollout, plural: rollouts}
  versions: [{name: v1alpha1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
