{{- $metrics := .Values.metrics }}
{{- if and $metrics.serviceMonitor (not $metrics.enabled) }}
{{- fail "metrics.serviceMonitor has nothing to scrape: set metrics.enabled too" }}
{{- end }}
{{- if $metrics.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "podwire.metadata" (list . "agent") | nindent 2 }}
spec:
  clusterIP: None
  # An agent that is not ready is the one to hear about.
  publishNotReadyAddresses: true
  selector:
    {{- include "podwire.selector" "agent" | nindent 4 }}
  ports: [{name: metrics, port: {{ $metrics.port }}}]
{{- end }}
{{- if $metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "podwire.metadata" (list . "agent") | nindent 2 }}
    {{- with $metrics.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "podwire.selector" "agent" | nindent 6 }}
  # A series' namespace is its workload's, and not the agent's.
  endpoints: [{port: metrics, honorLabels: true}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "podwire.metadata" (list . "agent") | nindent 2 }}
    {{- with $metrics.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "prometheus/alerts.yaml" | nindent 2 }}
{{- end }}
