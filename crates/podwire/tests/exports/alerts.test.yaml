# For `promtool test rules`: each alert fires on the agent that has its trouble, and on no other.
rule_files: [../../../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="podwire",instance="well"}', values: 1x80 }
      - { series: 'up{job="podwire",instance="down"}', values: 1 0x80 }
      - { series: 'up{job="other",instance="down"}', values: 0x80 }
      - { series: 'podwire_recording{job="podwire",instance="well"}', values: 1x80 }
      - { series: 'podwire_recording{job="podwire",instance="down"}', values: 1 stale }
      - { series: 'podwire_recording{instance="ill"}', values: 0x80 }
      - { series: 'podwire_source_health{instance="well",state="ok"}', values: 1x80 }
      - { series: 'podwire_source_health{instance="well",state="degraded"}', values: 0x80 }
      - { series: 'podwire_source_health{instance="ill",state="degraded"}', values: 1x80 }
      - { series: 'podwire_losses_total{instance="well",kind="dns_answers_skipped"}', values: 0+1x80 }
      - { series: 'podwire_losses_total{instance="ill",kind="changes_not_stored"}', values: 0+1x80 }
      - { series: 'podwire_export_lag_seconds{instance="well"}', values: 1x80 }
      - { series: 'podwire_export_lag_seconds{instance="ill"}', values: 0+60x80 }
      - { series: 'podwire_export_refused_records_total{instance="well"}', values: 7x80 }
      - { series: 'podwire_export_overruns_total{instance="ill"}', values: 0+1x80 }
      - { series: 'podwire_packets_total{instance="well",overflow="true"}', values: 0x80 }
      - { series: 'podwire_packets_total{instance="ill",overflow="true"}', values: 0+9x80 }
      - { series: 'podwire_metrics_traffic_withheld{instance="well"}', values: 0x80 }
      - { series: 'podwire_metrics_traffic_withheld{instance="ill"}', values: 1x80 }
      - { series: 'podwire_connections_total{src_workload="well"}', values: 0+600x80 }
      - { series: 'podwire_connection_failures_total{src_workload="well"}', values: 0+6x80 }
      - { series: 'podwire_connections_total{src_workload="ill"}', values: 0+60x80 }
      - { series: 'podwire_connection_failures_total{src_workload="ill"}', values: 0+30x80 }
      - { series: 'podwire_filter_connections_total{owner_workload="well"}', values: 3x80 }
      - { series: 'podwire_filter_connections_total{owner_workload="ill"}', values: 0x70 1x10 }
      - { series: 'podwire_failed_targets_total{instance="well"}', values: 0+1x80 }
      - { series: 'podwire_failed_targets_total{instance="ill"}', values: 0+50x80 }
    promql_expr_test:
      - expr: count by (alertname, instance, src_workload, owner_workload) (ALERTS{alertstate="firing"})
        eval_time: 75m
        exp_samples:
          - { labels: '{alertname="PodwireAgentDown",instance="down"}', value: 1 }
          - { labels: '{alertname="PodwireNotRecording",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireTrafficWithheld",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireSourceUnhealthy",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireLosingRecords",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireExportLagging",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireExportLosingRecords",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireDependencyFailing",src_workload="ill"}', value: 1 }
          - { labels: '{alertname="PodwireFilterMatched",owner_workload="ill"}', value: 1 }
          - { labels: '{alertname="PodwireScanning",instance="ill"}', value: 1 }
          - { labels: '{alertname="PodwireSeriesOverflow",instance="ill"}', value: 1 }
