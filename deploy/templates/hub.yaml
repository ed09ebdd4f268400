{{- $hub := .Values.hub }}{{ $clickhouse := .Values.clickhouse }}
{{- if and $clickhouse.readerPasswordSecret (not $clickhouse.readerUrl) }}
{{- fail "clickhouse.readerPasswordSecret needs clickhouse.readerUrl, which names the user" }}
{{- end }}
{{- if $clickhouse.url }}
{{- $users := list }}
{{- range list $clickhouse.url ($clickhouse.readerUrl | default $clickhouse.url) }}
{{- $users = append $users ((urlParse (include "podwire.clickhouse" .)).userinfo | default "default") }}
{{- end }}
{{- if eq (first $users) "default" }}
{{- fail "clickhouse.url needs a user that cannot read records, as in https://agent@HOST/podwire: ClickHouse's default user can" }}
{{- end }}
{{- if or (eq (first $users) (last $users)) (and $clickhouse.passwordSecret (eq $clickhouse.passwordSecret $clickhouse.readerPasswordSecret)) }}
{{- fail "the hub needs a ClickHouse user and a password of its own, or every node could read the fleet's history: set clickhouse.readerUrl and clickhouse.readerPasswordSecret" }}
{{- end }}
{{- end }}
{{- with .Values.bucket }}
{{- if and .url (not (regexMatch "^s3://[^@?:]+$" .url)) }}
{{- fail "bucket.url is s3://BUCKET/PREFIX: a server goes in bucket.endpoint, and keys in bucket.secret" }}
{{- end }}
{{- if and .secret (not .readerSecret) (not $hub.accountAnnotations) }}
{{- fail "the hub needs credentials of its own, or every node could read the cluster's history: set bucket.readerSecret" }}
{{- end }}
{{- end }}
# Headless, so that every agent finds every replica.
apiVersion: v1
kind: Service
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
spec:
  clusterIP: None
  # A replica is ready once the agents have linked to it.
  publishNotReadyAddresses: true
  selector:
    {{- include "podwire.selector" "hub" | nindent 4 }}
  ports: [{name: https, port: 7443}]
---
# It keeps no state. Fixed names let users forward ports to these pods and not to the agents'.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "podwire.metadata" (list . "hub") | nindent 2 }}
spec:
  replicas: {{ $hub.replicas }}
  serviceName: podwire-hub
  minReadySeconds: {{ $hub.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "podwire.selector" "hub" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "podwire.selector" "hub" | nindent 8 }}
      annotations: {{ include "podwire.texts" $hub.podAnnotations }}
    spec:
      {{- include "podwire.placement" (list . $hub false) | nindent 6 }}
      serviceAccountName: podwire-hub
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "podwire.selector" "hub" | nindent 14 }}
      containers:
        - name: hub
          {{- include "podwire.container" (list . $hub) | nindent 10 }}
          {{- include "podwire.unprivileged" . | nindent 10 }}
          args:
            - hub
            {{- if .Values.tls.secretName }}
            - --tls-cert=/run/tls/tls.crt
            - --tls-key=/run/tls/tls.key
            {{- else }}
            - --tls-secret={{ .Release.Namespace }}/podwire-hub
            - --publish-ca={{ .Release.Namespace }}/podwire-hub,kube-public/podwire
            {{- end }}
            {{- if not .Values.metrics.tokenSecret }}
            - --metrics-secret={{ .Release.Namespace }}/podwire-metrics
            {{- end }}
            - --roster={{ .Release.Namespace }}/podwire-roster
            {{- if not (index $hub.settings "agent-nodes") }}
            {{- include "podwire.agentNodes" . | trim | nindent 12 }}
            {{- end }}
            - --viewers-binding={{ .Release.Namespace }}/podwire-viewers,kube-public/podwire-viewers
            {{- with include "podwire.clickhouse" $clickhouse.readerUrl }}
            - {{ printf "--clickhouse=%s" . | quote }}
            {{- end }}
            {{- with (.Values.bucket).url }}
            - {{ printf "--bucket=%s" . | quote }}
            {{- end }}
            {{- include "podwire.flags" $hub.settings | trim | nindent 12 }}
          env:
            {{- include "podwire.bucketEnv" (list . "readerSecret") | trim | nindent 12 }}
            {{- include "podwire.env" (list $clickhouse.readerPasswordSecret $hub) | trim | nindent 12 }}
          ports: [{name: https, containerPort: 7443}]
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 10
          volumeMounts:
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            {{- end }}
            {{- include "podwire.secretMounts" . | trim | nindent 12 }}
      volumes:
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "podwire.secretVolumes" . | trim | nindent 8 }}
