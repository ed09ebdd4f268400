{{/* Names are fixed, since a cluster has one podwire. */}}

{{- define "podwire.selector" -}}
app.kubernetes.io/name: podwire
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "podwire.metadata" -}}
{{- $root := index . 0 }}{{ $component := index . 1 -}}
name: podwire-{{ $component }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "podwire.selector" $component | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* A map whose values must be text, which `--set a=true` does not give. */}}
{{- define "podwire.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (toString $value) }}{{ end }}
{{- toJson $texts }}
{{- end }}

{{- define "podwire.clickhouse" -}}
{{- $url := . | default "" | trim | trimPrefix "clickhouse+" }}
{{- if regexMatch "://[^/@]*:[^/@]*@|[?]" $url }}
{{- fail "a clickhouse URL has a password or a query, which anyone could read in a pod: use clickhouse.passwordSecret or clickhouse.readerPasswordSecret" }}
{{- end }}
{{- $url }}
{{- end }}

{{/* Empty unless it is. */}}
{{- define "podwire.isOpenShift" -}}
{{- if or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end }}
{{- end }}

{{/* Takes the root, a Role's name and its namespace. */}}
{{- define "podwire.hubBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ index . 1 }}, namespace: {{ index . 2 | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ index . 1 }}}
subjects: [{kind: ServiceAccount, name: podwire-hub, namespace: {{ (index . 0).Release.Namespace | quote }}}]
{{- end }}

{{/* Takes the root, a component's values, and whether it is a DaemonSet. Terms are alternatives, so each gets ours. */}}
{{- define "podwire.affinity" -}}
{{- $root := index . 0 }}{{ $affinity := (index . 1).affinity | default dict | deepCopy }}{{ $ours := list }}
{{- with $root.Values.image.architectures }}
{{- $ours = append $ours (dict "key" "kubernetes.io/arch" "operator" "In" "values" (ternary . (list .) (kindIs "slice" .))) }}
{{- end }}
{{- if index . 2 }}
{{- $ours = append $ours (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate")) }}
{{- $ours = append $ours (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- end }}
{{- if $ours }}
{{- $nodes := $affinity.nodeAffinity | default dict }}{{ $terms := list }}
{{- range ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- $terms = append $terms (set . "matchExpressions" (concat (.matchExpressions | default list) $ours)) }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms)) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

{{/* The DaemonSet's nodes as the hub's flags: a label selector for each term of its affinity. */}}
{{- define "podwire.agentNodes" -}}
{{- $affinity := include "podwire.affinity" (list . .Values.agent true) | fromJson }}
{{- range $affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms }}
{{- $parts := list }}
{{- range $key, $value := $.Values.agent.nodeSelector }}{{ $parts = append $parts (printf "%s=%v" $key $value) }}{{ end }}
{{- range .matchExpressions }}
{{- $forms := dict "In" "KEY in (SET)" "NotIn" "KEY notin (SET)" "Exists" "KEY" "DoesNotExist" "!KEY" "Gt" "KEY>SET" "Lt" "KEY<SET" }}
{{- $parts = append $parts (index $forms .operator | replace "SET" (join "," .values) | replace "KEY" .key) }}
{{- end }}
- {{ printf "--agent-nodes=%s" (join "," $parts) | quote }}
{{- end }}
{{- end }}

{{/* Takes the root, a component's values, and whether it is a DaemonSet. */}}
{{- define "podwire.placement" -}}
{{- $root := index . 0 }}{{ $values := index . 1 -}}
enableServiceLinks: false
imagePullSecrets:
  {{- range $root.Values.image.pullSecrets }}
  - {{ ternary (dict "name" .) . (kindIs "string" .) | toJson }}
  {{- end }}
priorityClassName: {{ $values.priorityClassName | quote }}
nodeSelector: {{ include "podwire.texts" $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity: {{ include "podwire.affinity" . }}
{{- end }}

{{- define "podwire.container" -}}
{{- $root := index . 0 }}{{ $values := index . 1 }}{{ $image := $root.Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson $values.resources }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "podwire.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift gives each namespace its own users, and refuses any other. */}}
  {{- if not (include "podwire.isOpenShift" .) }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A map of settings as flags. A list repeats its flag. */}}
{{- define "podwire.flags" -}}
{{- range $name, $setting := . }}
{{- range ternary $setting (list $setting) (kindIs "slice" $setting) }}
{{- /* JSON writes a million in full, where Go's own form is 1e+06. */}}
- {{ printf "--%s=%s" $name (ternary . (toJson .) (kindIs "string" .)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "podwire.metricsSecret" -}}
{{ .Values.metrics.tokenSecret | default "podwire-metrics" }}
{{- end }}

{{- define "podwire.hubName" -}}
podwire-hub.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "podwire.hubPods" -}}
{{- /* A role that names no pods would be for all of them. */}}
{{- if lt (int .Values.hub.replicas) 1 }}{{ fail "hub.replicas must be 1 or more: agents need a hub" }}{{ end }}
{{- $pods := list }}
{{- range until (int .Values.hub.replicas) }}{{ $pods = append $pods (printf "podwire-hub-%d" .) }}{{ end }}
{{- toJson $pods }}
{{- end }}

{{/* Takes the name of the Secret with its ClickHouse password, and a component's values. */}}
{{- define "podwire.env" -}}
{{- $values := index . 1 }}
{{- with index . 0 }}
- name: PODWIRE_CLICKHOUSE_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
{{- end }}
{{- range $values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the root, and the key of the value that names a Secret. */}}
{{- define "podwire.bucketEnv" -}}
{{- $bucket := (index . 0).Values.bucket | default dict }}{{ $secret := index $bucket (index . 1) }}
{{- if $bucket.url }}
{{- range $name, $value := dict "AWS_REGION" $bucket.region "AWS_ENDPOINT_URL" $bucket.endpoint }}
{{- with $value }}
- {name: {{ $name }}, value: {{ quote . }}}
{{- end }}
{{- end }}
{{- range ternary list (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") (empty $secret) }}
- {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}}}
{{- end }}
{{- end }}
{{- end }}

{{- define "podwire.secretMounts" -}}
{{- range $number, $name := .Values.mountedSecrets }}
- {name: secret-{{ $number }}, mountPath: {{ printf "/etc/podwire/%s" $name | quote }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "podwire.secretVolumes" -}}
{{- range $number, $name := .Values.mountedSecrets }}
- {name: secret-{{ $number }}, secret: {secretName: {{ quote $name }}}}
{{- end }}
{{- end }}
