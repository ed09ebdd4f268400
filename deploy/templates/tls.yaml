{{- $name := include "podwire.hubName" . }}
{{- $ca := .Values.tls.ca }}
{{- if not .Values.tls.secretName }}
{{- /* An upgrade keeps the certificate, or every agent would lose its link until the kubelet had copied the new one. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace "podwire-hub").data }}
{{- if not $data }}
{{- $authority := genCA "podwire" 3650 }}
{{- $own := genSignedCert $name nil (list $name) 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
{{- $ca = index $data "ca.crt" | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- $ca = required "tls.secretName needs tls.ca, its authority: add --set-file tls.ca=ca.crt" $ca }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
data:
  ca.crt: {{ toJson $ca }}
---
# Where `kubectl podwire` finds the hub. It shows that hub its user's credential, so this is kept where
# only the cluster's administrators write.
apiVersion: v1
kind: ConfigMap
metadata: {name: podwire, namespace: kube-public}
data:
  url: https://{{ $name }}:7443
  namespace: {{ .Release.Namespace | quote }}
  pods: {{ include "podwire.hubPods" . | fromJsonArray | join " " | quote }}
  ca.crt: {{ toJson $ca }}
