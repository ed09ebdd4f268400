//! The agent's metrics, as they stand at one scrape.

use std::fmt;

use podwire_model::{ExportStatus, Health, Status, Timestamp};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::amounts::{Amounts, Family};
use super::series::{Counter, Series};
use crate::pairs::{Pair, Workload};

const RTT_SECONDS: &str = "rtt_seconds_total";

type Labels = Vec<(&'static str, String)>;

pub(super) struct Page(Registry);

/// The series of one metric. The library's `Family` would give them in another order at each scrape.
#[derive(Debug)]
struct Samples {
    kind: MetricType,
    values: Vec<(Labels, u64)>,
    is_in_micros: bool,
}

impl EncodeMetric for Samples {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.values.iter().try_for_each(|(labels, value)| {
            let mut encoder = encoder.encode_family(labels)?;
            match self.kind {
                _ if self.is_in_micros => {
                    encoder.encode_counter::<NoLabelSet, _, f64>(&(*value as f64 / 1e6), None)
                }
                MetricType::Counter => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
                _ => encoder.encode_gauge(value),
            }
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

impl Page {
    pub(super) fn new() -> Self {
        Self(Registry::with_prefix("podwire"))
    }

    pub(super) fn traffic(&mut self, series: &mut Series) {
        series.scrape(Instant::now());
        let (mut pairs, mut targets, mut filters) = (Vec::new(), Vec::new(), Vec::new());
        for ((family, pair), counter) in &series.counters {
            let ends = pair.as_ref().map(|pair| {
                if *family == Family::Pairs { pair_labels(pair) } else { owner_labels(&pair[0]) }
            });
            let own = ends.unwrap_or_else(|| labels(&[("overflow", "true")]));
            match family {
                Family::Pairs => pairs.push((own, counter)),
                Family::Targets => targets.push((own, counter)),
                Family::Filter(name) => filters.push(([labels(&[("filter", name)]), own].concat(), counter)),
            }
        }
        [&mut pairs, &mut targets, &mut filters]
            .into_iter()
            .for_each(|all| all.sort_unstable_by(|one, other| one.0.cmp(&other.0)));
        let timed = Vec::from_iter(
            pairs.iter().filter(|(own, it)| it.total.rtt_samples > 0 || own[0].0 == "overflow").cloned(),
        );
        let mut counter = |all: &[(Labels, &Counter)], name, help, value: fn(Amounts) -> u64| {
            self.family(
                name,
                help,
                all.iter().map(|(labels, counter)| (labels.clone(), value(counter.shown()))),
            );
        };
        counter(&pairs, "bytes_total", "IP bytes that src sent to dst", |it| it.bytes);
        counter(&pairs, "packets_total", "Packets that src sent to dst", |it| it.packets);
        counter(&pairs, "connections_total", "Connections that src began with dst", |it| it.connections);
        counter(
            &pairs,
            "connection_failures_total",
            "Those that were refused, unanswered or cut off",
            |it| it.failures,
        );
        counter(&pairs, "retransmits_total", "Segments that src sent to dst again", |it| it.retransmits);
        counter(
            &timed,
            RTT_SECONDS,
            "The sum of the sampled round trips of src's connections to dst",
            |it| it.rtt_micros,
        );
        counter(&timed, "rtt_samples_total", "How many round trips were sampled", |it| it.rtt_samples);
        counter(
            &targets,
            "failed_targets_total",
            "Addresses and ports at which an owner has newly failed",
            |it| it.failures,
        );
        counter(
            &filters,
            "filter_connections_total",
            "An owner's connections that pass a --metrics-filter",
            |it| it.connections,
        );
        counter(&filters, "filter_bytes_total", "Their IP bytes, both ways", |it| it.bytes);
        let (pairs, max_pairs) = (series.count(true) as u64, series.limits.max_pairs as u64);
        self.one("metrics_pairs", "Pairs of workloads that have their own series", pairs);
        self.one("metrics_max_pairs", "Further pairs go to the overflow series", max_pairs);
    }

    pub(super) fn health(&mut self, status: &Status) {
        let seconds = |time: Timestamp| time.millis().cast_unsigned() / 1000;
        let info = labels(&[("version", &status.version), ("node", &status.node)]);
        self.family("build_info", "The agent's version and node", [(info, 1)]);
        self.one(
            "recording",
            "Whether connections are being written to the history",
            status.recording.into(),
        );
        self.one("start_time_seconds", "When the agent started", seconds(status.started));
        self.one(
            "history_start_time_seconds",
            "When the history on disk begins",
            seconds(status.history_from),
        );
        self.one("history_bytes", "What the history takes on disk", status.disk_bytes);
        let last_gap =
            status.gaps.iter().filter(|gap| !gap.is_passing_unseen()).map(|gap| seconds(gap.to)).max();
        self.one("last_gap_time_seconds", "When the latest gap ended, or 0", last_gap.unwrap_or(0));
        self.one("open_connections", "Connections that are open", status.open_connections);
        self.one("pods", "Pods on the node", status.pods);
        let sources = status.sources.iter().flat_map(|source| states("source", &source.name, source.health));
        self.family("source_health", "1 for the state that each source is in", sources);

        // By the names that `status` has in JSON, so that a new kind of loss cannot be forgotten here.
        let losses = serde_json::to_value(status.losses).unwrap_or_default();
        let losses = losses.as_object().into_iter().flatten();
        let losses = losses.filter_map(|(kind, count)| Some((labels(&[("kind", kind)]), count.as_u64()?)));
        self.family("losses_total", "What passed a bound. Each kind has its own unit", losses);

        let exports =
            status.exports.iter().flat_map(|export| states("exporter", &export.name, export.health));
        self.family("export_health", "1 for the state that each exporter is in", exports);
        let mut each = |name, help, value: fn(&ExportStatus) -> u64| {
            let exports = status.exports.iter().map(|it| (labels(&[("exporter", &it.name)]), value(it)));
            self.family(name, help, exports);
        };
        each("export_lag_seconds", "All that was sealed longer ago has been delivered", |it| it.lag_seconds);
        each("export_records_total", "Records that were delivered", |it| it.records);
        each("export_refused_records_total", "Records that the receiver turned down for good", |it| {
            it.refused
        });
        each("export_overruns_total", "Times that records left the history undelivered", |it| it.overruns);
        each("export_failures_total", "Attempts that failed, and were made again", |it| it.failures);
    }

    pub(super) fn access(&mut self, shows_names: bool) {
        let help = "1 if traffic is left out, as the scraper did not show the token of --metrics-token-file";
        self.one("metrics_traffic_withheld", help, (!shows_names).into());
    }

    pub(super) fn finish(self) -> String {
        let mut text = String::new();
        // Writing to memory cannot fail.
        let _ = prometheus_text::encode(&mut text, &self.0);
        text
    }

    fn one(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, help, [(Labels::new(), value)]);
    }

    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let is_in_micros = name == RTT_SECONDS;
        let (name, kind) =
            name.strip_suffix("_total").map_or((name, MetricType::Gauge), |name| (name, MetricType::Counter));
        self.0.register(name, help, Samples { kind, values: samples.into_iter().collect(), is_in_micros });
    }
}

fn states(label: &'static str, name: &str, health: Health) -> impl Iterator<Item = (Labels, u64)> {
    Health::ALL
        .iter()
        .map(move |state| (labels(&[(label, name), ("state", state.name())]), (*state == health).into()))
}

fn owner_labels(owner: &Workload) -> Labels {
    labels(&[
        ("owner_kind", owner.kind.name()),
        ("owner_namespace", &owner.namespace),
        ("owner_workload", &owner.name),
        ("owner_zone", &owner.zone),
    ])
}

fn pair_labels([src, dst]: &Pair) -> Labels {
    labels(&[
        ("src_kind", src.kind.name()),
        ("src_namespace", &src.namespace),
        ("src_workload", &src.name),
        ("src_zone", &src.zone),
        ("dst_kind", dst.kind.name()),
        ("dst_namespace", &dst.namespace),
        ("dst_workload", &dst.name),
        ("dst_zone", &dst.zone),
    ])
}

/// To Prometheus an empty label is the same as none.
fn labels(labels: &[(&'static str, &str)]) -> Labels {
    labels
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (*name, (*value).into()))
        .collect()
}
