# Alert rules for podwire's agents. docs/exports.md has the metrics.
groups:
  - name: podwire
    rules:
      - alert: PodwireAgentDown
        expr: up == 0 and on (job, instance) last_over_time(podwire_recording[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The agent at {{ $labels.instance }} cannot be scraped.
          description: While it is down, nothing records that node's connections.
      - alert: PodwireNotRecording
        expr: podwire_recording == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The agent at {{ $labels.instance }} cannot write its history.
          description: Run `podwire status` there for the cause and the cure.
      - alert: PodwireTrafficWithheld
        expr: podwire_metrics_traffic_withheld == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The agent at {{ $labels.instance }} gives Prometheus only its health.
          description: Have Prometheus show the token of the agent's --metrics-token-file.
      - alert: PodwireSourceUnhealthy
        # NAT that only samples show is how some data planes work, and nothing to be woken for.
        expr: podwire_source_health{state!="ok"} == 1 unless podwire_source_health{source="wire",state="degraded"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The source {{ $labels.source }} at {{ $labels.instance }} is {{ $labels.state }}.
          description: Records lack what it would add. Run `podwire status` there for the cure.
      - alert: PodwireLosingRecords
        expr: increase(podwire_losses_total{kind=~"overflow_packets|conntrack_resyncs|conntrack_entries_dropped|records_cut_short|changes_not_stored"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The agent at {{ $labels.instance }} has passed a bound ({{ $labels.kind }}).
          description: Its history has a gap. Run `podwire status` there to see which limit to raise.
      - alert: PodwireExportLagging
        expr: podwire_export_lag_seconds > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.exporter }} at {{ $labels.instance }} is {{ $value | humanizeDuration }} behind."
          description: The records wait on the node, and are lost if it goes or its retention passes.
      - alert: PodwireExportLosingRecords
        expr: increase(podwire_export_refused_records_total[10m]) > 0 or increase(podwire_export_overruns_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.exporter }} at {{ $labels.instance }} has lost records."
          description: The receiver refused them, or they left the history first. Run `podwire status` there.
      - alert: PodwireSeriesOverflow
        expr: rate(podwire_packets_total{overflow="true"}[10m]) > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: Some traffic at {{ $labels.instance }} has no series of its own.
          description: Totals are still right. Raise --metrics-max-pairs to see whose it is.
  - name: podwire-workloads
    rules:
      - alert: PodwireDependencyFailing
        # Strangers' attempts are left out, and so is a pair with only a few.
        expr: |
          sum by (src_namespace, src_workload, dst_namespace, dst_workload) (rate(podwire_connection_failures_total{src_workload!=""}[5m])) > 0.05
          and sum by (src_namespace, src_workload, dst_namespace, dst_workload) (rate(podwire_connection_failures_total[5m]))
          > 0.1 * sum by (src_namespace, src_workload, dst_namespace, dst_workload) (rate(podwire_connections_total[5m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the connections from {{ $labels.src_workload }} to {{ or $labels.dst_workload "the outside" }} fail.
          description: Run `podwire health --from-workload {{ $labels.src_workload }}` for the cause.
      - alert: PodwireFilterMatched
        expr: sum by (filter, owner_namespace, owner_workload) (increase(podwire_filter_connections_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.owner_namespace }}/{{ $labels.owner_workload }} has connections that pass the filter {{ $labels.filter }}."
          description: Run `podwire flows` with that filter to see the pod and the process.
      - alert: PodwireScanning
        expr: sum by (instance, owner_namespace, owner_workload) (increase(podwire_failed_targets_total[5m])) > 100
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.owner_namespace }}/{{ $labels.owner_workload }} at {{ $labels.instance }} has failed at over 100 addresses or ports."
          description: Run `podwire flows --failed --group-by pod,process --distinct peers,ports` to see which pod scans.
