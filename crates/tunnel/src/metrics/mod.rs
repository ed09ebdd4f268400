//! Konnectivity's metrics. The event loop writes them and a scrape reads them, each on its own thread.

mod page;
mod process;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::{family, histogram};

use crate::relay::Side;
use crate::server::Strategy;
use crate::wire::grpc::Code;
use crate::wire::packet::PacketType;

const SERVER_BUCKETS: &[f64] = &[0.000_001, 0.000_01, 0.000_1, 0.005, 0.025, 0.1, 0.5, 2.5, 12.5];
const AGENT_BUCKETS: &[f64] = &[0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 30.0];
const LIFETIME_BUCKETS: &[f64] =
    &[1.0, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 14400.0, 43200.0, 86400.0];
const PROMETHEUS_BUCKETS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

const SEGMENTS: [&str; 4] = ["from_client", "to_client", "from_agent", "to_agent"];
const PACKET_TYPES: [PacketType; 11] = {
    use PacketType::*;
    [DialReq, DialRsp, CloseReq, CloseRsp, Data, DialCls, Drain, Credit, End, Abort, Release]
};

#[derive(Clone, Copy)]
pub(crate) enum Segment {
    FromClient,
    ToClient,
    FromAgent,
    ToAgent,
}

/// A family's name without its prefix, and its help.
pub(crate) type Family = (&'static str, &'static str);

type Labels = Vec<(&'static str, String)>;
type ByLabels<M> = family::Family<Labels, M>;
type Counters = ByLabels<Counter>;

pub(crate) const DIAL_FAILURES: Family = ("dial_failure_count", "Dials that failed");
pub(crate) const DIALS_MOVED: Family =
    ("dials_moved_total", "Dials given to another agent, since one had not taken them");
pub(crate) const ENDPOINT_FAILURES: Family = ("endpoint_dial_failure_total", "Dials that failed");
pub(crate) const ABORTS: Family = ("aborted_connections_total", "Tunnels that ended in an error");
pub(crate) const LOG_DROPS: Family = ("access_log_dropped_total", "Lines that the access log could not take");
pub(crate) const CULLED_LEASES: Family = ("culled_leases_count", "Expired Leases that this server deleted");
pub(crate) const LINK_FAILURES: Family = ("server_connection_failure_count", "Links that failed. Deprecated");
const STREAM_ERRORS: Family = ("stream_errors_total", "gRPC streams that ended in an error");

pub(crate) struct Metrics {
    side: Side,
    strategies: Vec<Strategy>,
    pub(crate) is_stopping: AtomicBool,
    pub(crate) links: Gauge,
    pub(crate) tunnels: Gauge,
    pub(crate) pending_dials: Gauge,
    pub(crate) grpc_clients: Gauge,
    pub(crate) http_clients: Gauge,
    pub(crate) full_client_queues: Gauge,
    pub(crate) full_link_queues: Gauge,
    /// By [`Strategy`].
    pub(crate) backends: [Gauge; 3],
    pub(crate) known_servers: Gauge,
    pub(crate) dial_duration: Histogram,
    pub(crate) write_duration: Histogram,
    pub(crate) connection_duration: Histogram,
    packets: [[AtomicU64; PACKET_TYPES.len()]; SEGMENTS.len()],
    /// Series that appear at their first use, by their labels. No label's value comes from a peer.
    counters: Mutex<BTreeMap<Family, Counters>>,
    latencies: Mutex<BTreeMap<Family, ByLabels<histogram::Histogram>>>,
}

#[derive(Default)]
pub(crate) struct Gauge(AtomicUsize);

pub(crate) struct Histogram(histogram::Histogram);

impl Metrics {
    pub(crate) fn new(side: Side, strategies: &[Strategy]) -> Self {
        let (dial_buckets, from_the_start) = match side {
            Side::Server => (SERVER_BUCKETS, &[ABORTS, LOG_DROPS, DIALS_MOVED, CULLED_LEASES][..]),
            Side::Agent => (AGENT_BUCKETS, &[ABORTS, LOG_DROPS][..]),
        };
        let counters = from_the_start.iter().map(|family| {
            let series = Counters::default();
            series.get_or_create_owned(&Labels::new());
            (*family, series)
        });
        Self {
            side,
            strategies: Strategy::ALL.into_iter().filter(|it| strategies.contains(it)).collect(),
            is_stopping: AtomicBool::new(false),
            links: Gauge::default(),
            tunnels: Gauge::default(),
            pending_dials: Gauge::default(),
            grpc_clients: Gauge::default(),
            http_clients: Gauge::default(),
            full_client_queues: Gauge::default(),
            full_link_queues: Gauge::default(),
            backends: Default::default(),
            known_servers: Gauge::default(),
            dial_duration: Histogram::new(dial_buckets),
            write_duration: Histogram::new(SERVER_BUCKETS),
            connection_duration: Histogram::new(LIFETIME_BUCKETS),
            packets: Default::default(),
            counters: Mutex::new(counters.collect()),
            latencies: Mutex::default(),
        }
    }

    /// Whether a server has an agent that one of its strategies can choose.
    pub(crate) fn has_backend(&self) -> bool {
        self.strategies.iter().any(|strategy| self.backends[*strategy as usize].get() > 0)
    }

    pub(crate) fn count(&self, family: Family, pairs: &[(&'static str, &str)]) {
        self.counters.lock().entry(family).or_default().get_or_create(&labels(pairs)).inc();
    }

    pub(crate) fn time(&self, family: Family, pairs: &[(&'static str, &str)], duration: Duration) {
        let make: fn() -> _ = match self.side {
            Side::Server => || Histogram::new(PROMETHEUS_BUCKETS).0,
            Side::Agent => || Histogram::new(AGENT_BUCKETS).0,
        };
        let mut latencies = self.latencies.lock();
        let series = latencies.entry(family).or_insert_with(|| ByLabels::new_with_constructor(make));
        series.get_or_create(&labels(pairs)).observe(duration.as_secs_f64());
    }

    pub(crate) fn count_packet(&self, segment: Segment, kind: PacketType) {
        if let Some(index) = PACKET_TYPES.iter().position(|known| *known == kind) {
            self.packets[segment as usize][index].fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn count_stream_error(&self, segment: Segment, code: Code) {
        let code = format!("{code:?}");
        self.count(
            STREAM_ERRORS,
            &[("code", &code), ("packet_type", "Unknown"), ("segment", SEGMENTS[segment as usize])],
        );
    }
}

impl Gauge {
    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(crate) fn set(&self, value: usize) {
        self.0.store(value, Relaxed);
    }

    /// For a gauge that counts flags: sets one of them.
    pub(crate) fn follow(&self, flag: &mut bool, value: bool) {
        match (std::mem::replace(flag, value), value) {
            (false, true) => _ = self.0.fetch_add(1, Relaxed),
            (true, false) => _ = self.0.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Histogram {
    fn new(bounds: &[f64]) -> Self {
        Self(histogram::Histogram::new(bounds.iter().copied()))
    }

    pub(crate) fn observe(&self, duration: Duration) {
        self.0.observe(duration.as_secs_f64());
    }
}

fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()
}
