//! A node's traffic, made up from a seed.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use podwire_model::{
    Change, Counts, Direction, EndedBy, Endpoint, FlowId, Identity, Kind, Micros, Outcome, Party, Proto,
    Record, Signs, Timestamp,
};

pub(crate) const NODE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 11));
const PODS: usize = 100;
const NAMESPACES: usize = 12;
const HOSTS: usize = 2000;

pub(crate) struct Traffic {
    random: Rng,
    pods: Vec<Party>,
    external: Party,
    hostnames: Vec<Arc<str>>,
    node: Arc<str>,
    next_id: u64,
    /// For the signs alone, so that the rest is the same without them.
    pub(crate) jitter: Option<Rng>,
    /// Changes that are still to come, by their second.
    due: BTreeMap<i64, Vec<Change>>,
}

impl Traffic {
    pub(crate) fn new() -> Self {
        Self {
            random: Rng::with_seed(3),
            pods: (0..PODS).map(pod).collect(),
            external: Party::new(Arc::new(Identity::of_kind(Kind::External))),
            hostnames: (0..HOSTS).map(|host| format!("api-{host}.service.example.com").into()).collect(),
            node: "n1".into(),
            next_id: 1 << 60,
            jitter: std::env::var_os("PODWIRE_HEALTH").map(|_| Rng::with_seed(2)),
            due: BTreeMap::new(),
        }
    }

    /// Begins a connection in the second before `now`. Most last under a second, and some up to 30.
    /// Returns its whole record.
    pub(crate) fn short(&mut self, now: Timestamp) -> Record {
        let longest = if self.random.u8(..10) == 0 { 30_000 } else { 500 };
        let (life, record) = (Duration::from_millis(self.random.u64(1..longest)), self.record(now));
        let end = record.start + life;
        if end > now {
            self.schedule(Record { counts: Some(Counts::default()), ..record.clone() }, record.start);
        }
        let mut whole = Record { end: Some(end), ..record };
        if let Some(jitter) = self.jitter.as_mut().filter(|_| whole.outcome == Outcome::Established) {
            whole.signs.ended_by =
                Some(if jitter.u8(..20) == 0 { EndedBy::ClientReset } else { EndedBy::Close });
            whole.counts.iter_mut().for_each(|counts| counts.retransmits = (jitter.u8(..50) == 0).into());
        }
        self.schedule(whole.clone(), end);
        whole
    }

    /// Begins one that lasts 2 to 8 hours, and has traffic every minute.
    pub(crate) fn long(&mut self, now: Timestamp) -> Record {
        let (minutes, record) = (self.random.u64(120..480), self.record(now));
        for minute in 0..=minutes {
            let time = record.start + Duration::from_secs(60 * minute);
            let (end, counts) = ((minute == minutes).then_some(time), Some(self.counts()));
            self.schedule(Record { end, counts, ..record.clone() }, time);
        }
        record
    }

    /// One that stays open, with the counts of a heartbeat.
    pub(crate) fn lasting(&mut self, now: Timestamp) -> Change {
        let counts =
            Some(Counts { tx_bytes: 104, rx_bytes: 52, tx_packets: 1, rx_packets: 1, retransmits: 0 });
        let record = Record { counts, ..self.record(now) };
        Change { anchor: Some(record.id.0 >> 3), record, last_seen: now }
    }

    pub(crate) fn take_due(&mut self, now: Timestamp) -> Vec<Change> {
        let later = self.due.split_off(&(now.millis() / 1000));
        std::mem::replace(&mut self.due, later).into_values().flatten().collect()
    }

    fn schedule(&mut self, record: Record, last_seen: Timestamp) {
        let change = Change { anchor: Some(record.id.0 >> 3), record, last_seen };
        self.due.entry(last_seen.millis() / 1000).or_default().push(change);
    }

    /// Half go out through masquerade, three in ten to a Service, and the rest come in from anywhere.
    fn record(&mut self, now: Timestamp) -> Record {
        let (pod, host) = (self.skewed(PODS), self.skewed(HOSTS));
        let [port, other_port] = [(); 2].map(|()| self.random.u16(32_768..61_000));
        let end =
            |base: u32, nth: usize, port| Endpoint::new(Ipv4Addr::from(base + nth as u32).into(), Some(port));
        self.next_id += 1;
        let outbound = Record {
            id: FlowId(self.next_id),
            start: now - Duration::from_millis(self.random.u64(1..=1000)),
            proto: Proto::TCP,
            direction: Direction::Out,
            outcome: if self.random.u8(..50) == 0 { Outcome::Refused } else { Outcome::Established },
            local: end(0x0af4_0100, pod, port),
            remote: end(0xc612_0000, host, 443),
            outside: Some(Endpoint::new(NODE, Some(other_port))),
            dns: Some(self.hostnames[host].clone()),
            counts: Some(self.counts()),
            ..Record::between(self.node.clone(), self.pods[pod].clone(), self.external.clone())
        };
        let mut record = match self.random.u8(..10) {
            0..5 => outbound,
            5..8 => {
                let server = (pod * 7 + 1 + self.random.usize(..4)) % PODS;
                let (remote, backend) = (end(0x0a60_0000, server, 80), Some(end(0x0af4_0200, server, 8080)));
                let peer = Party::new(self.pods[server].identity.clone());
                Record {
                    remote,
                    backend,
                    peer,
                    outside: None,
                    dns: Some(self.hostnames[server].clone()),
                    ..outbound
                }
            }
            _ => Record {
                direction: Direction::In,
                local: end(0x0af4_0100, pod, 8080),
                remote: end(0x6440_0000, self.random.usize(..1 << 22), port),
                outside: Some(Endpoint::new(NODE, Some(30_000 + pod as u16))),
                dns: None,
                ..outbound
            },
        };
        self.jitter.iter_mut().for_each(|jitter| add_signs(&mut record, jitter));
        record
    }

    fn counts(&mut self) -> Counts {
        let [tx_bytes, rx_bytes] =
            [6, 12].map(|doublings| self.random.u64(200..400) << self.random.u32(..doublings));
        Counts {
            tx_bytes,
            rx_bytes,
            tx_packets: 4 + tx_bytes / 1400,
            rx_packets: 4 + rx_bytes / 1400,
            retransmits: 0,
        }
    }

    /// Low numbers come up most.
    fn skewed(&mut self, count: usize) -> usize {
        (self.random.f64().powi(3) * count as f64) as usize
    }
}

/// Each remote address has its own distance, which varies by a third. A server takes from 1 to 250 ms.
fn add_signs(record: &mut Record, jitter: &mut Rng) {
    record.signs.failed = record.outcome == Outcome::Refused;
    if record.signs.failed {
        return;
    }
    let IpAddr::V4(remote) = record.remote.ip else { return };
    let distance = f64::from(1 + remote.to_bits().wrapping_mul(2_654_435_761) % 80)
        * if record.backend.is_some() { 10e-6 } else { 1e-3 };
    let [connect, rtt] = [(); 2].map(|()| distance * (1.0 + jitter.f64() / 3.0));
    let time = |seconds| Some(Micros::of(Duration::from_secs_f64(seconds)));
    record.signs = Signs {
        connect_us: time(connect),
        rtt_us: time(rtt),
        response_us: time(rtt + 1e-3 * 250_f64.powf(jitter.f64())),
        ..record.signs
    };
    record.sni = record.dns.clone().filter(|_| record.remote.port == Some(443));
}

fn pod(nth: usize) -> Party {
    let labels = [
        ("app.kubernetes.io/name", format!("app-{}", nth / 3)),
        ("pod-template-hash", format!("7d9f{nth:05}")),
    ];
    let identity = Identity {
        namespace: Some(format!("team-{}", nth % NAMESPACES)),
        uid: Some(format!("0b1e6c52-8f0d-4a7e-9c31-{nth:012}")),
        container: Some("main".into()),

        labels: labels.into_iter().collect(),
        ..Identity::named(Kind::Pod, &format!("app-{}-7d9f-x{nth:04}", nth / 3))
    };
    Party { pid: Some(100_000 + nth as u32), process: Some("node".into()), ..Party::new(Arc::new(identity)) }
}
