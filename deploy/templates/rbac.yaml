{{- range .Files.Get "rbac.yaml" | splitList "\n---\n" }}
{{- if not (contains "kind: Namespace" .) }}
---
{{ replace "namespace: podwire}" (printf "namespace: %q}" $.Release.Namespace) . }}
{{- end }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podwire-kubectl, namespace: {{ $namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podwire-kubectl}
subjects:
  {{- range $.Values.kubectl.groups }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ toJson . }}}
  {{- end }}
{{- end }}
