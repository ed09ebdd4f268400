{{- /* No render makes a key, so each gives the same. The hub fills the Secret, and adds ca.crt to the ConfigMaps. */}}
{{- $ca := "" }}
{{- if .Values.tls.secretName }}
{{- $ca = required "tls.secretName needs tls.ca, its CA: add --set-file tls.ca=ca.crt" .Values.tls.ca }}
{{- else }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
{{- /* A Secret of this type cannot be empty, and so was filled by Helm, which must keep it. */}}
{{- $stored := lookup "v1" "Secret" .Release.Namespace "podwire-hub" }}
{{- if eq ($stored.type | default "") "kubernetes.io/tls" }}
{{- $ca = index $stored.data "ca.crt" | b64dec }}
type: kubernetes.io/tls
data: {{ toJson $stored.data }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-hub-tls, namespace: {{ .Release.Namespace | quote }}}
rules:
  - {apiGroups: [""], resources: [secrets, configmaps], resourceNames: [podwire-hub], verbs: [get, update]}
---
{{ include "podwire.hubBinding" (list . "podwire-hub-tls" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podwire-hub-ca, namespace: kube-public}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [podwire], verbs: [get, update]}
---
{{ include "podwire.hubBinding" (list . "podwire-hub-ca" "kube-public") }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
{{- with $ca }}
data:
  ca.crt: {{ toJson . }}
{{- end }}
---
# Where `kubectl podwire` finds the hub. It shows that hub its user's credential, so this is kept where
# only the cluster's administrators and the hub write.
apiVersion: v1
kind: ConfigMap
metadata: {name: podwire, namespace: kube-public}
data:
  url: https://{{ include "podwire.hubName" . }}:7443
  namespace: {{ .Release.Namespace | quote }}
  pods: {{ include "podwire.hubPods" . | fromJsonArray | join " " | quote }}
  {{- with $ca }}
  ca.crt: {{ toJson . }}
  {{- end }}
