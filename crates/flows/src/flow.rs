//! One end of one connection, and the rules for its outcome and its end.

use std::num::NonZeroU64;
use std::time::Duration;

use podwire_model::sockets::{Release, Row, RowKind, SocketState};
use podwire_model::{Counts, Direction, Endpoint, Outcome, Proto, Record, Timestamp, Tuple};

use crate::fair::Tenant;
use crate::naming::NameState;
use crate::nat::Claim;
use crate::path::Path;
use crate::signs::Symptoms;
use crate::summaries::SUMMARY_PATIENCE;

/// A closed connection waits this long for its last packets, so that they make no record of their own.
const LINGER: Duration = Duration::from_secs(1);
/// The longest pause between a listener's repeats of its answer is 32 s.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(35);
/// The longest pause between a client's SYNs is 120 s.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(130);
/// The kernel gives up on a silent peer only well after a SYN, and on a refusing one at once.
const PROMPT_ERROR: Duration = Duration::from_millis(500);

pub(crate) struct Flow {
    /// With the counts of its whole life.
    pub record: Record,
    pub source: CountSource,
    pub tenant: Tenant,
    /// Its first and latest packets, on the monotonic clock.
    pub first: Duration,
    pub last: Duration,
    /// When we learnt of it.
    pub opened_at: Duration,
    pub netns: Option<NonZeroU64>,
    pub claim: Option<Claim>,
    pub path: Path,
    pub closing: Closing,
    pub symptoms: Symptoms,
    /// The process whose names the record has, and its user.
    pub signer: Option<(u32, u32)>,
    pub names: NameState,
    pub reported: Reported,
}

/// Where a flow's counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountSource {
    /// A TCP connection that only its listener has seen so far.
    Listener {
        cgroup: u64,
        sequence: u32,
        syn_received: bool,
        syn_sent: bool,
    },
    Stream {
        cgroup: u64,
        cookie: u64,
    },
    /// A socket with any number of peers: UDP, ping or raw.
    Datagram {
        cgroup: u64,
        cookie: u64,
    },
    /// No socket that the probe sees: conntrack stands in.
    Conntrack {
        polled: bool,
    },
    /// Many sockets of a cgroup, or else many entries.
    Summary {
        cgroup: Option<u64>,
    },
}

impl CountSource {
    pub(crate) fn cgroup(self) -> Option<u64> {
        match self {
            Self::Listener { cgroup, .. } | Self::Stream { cgroup, .. } | Self::Datagram { cgroup, .. } => {
                Some(cgroup)
            }
            Self::Summary { cgroup } => cgroup,
            Self::Conntrack { .. } => None,
        }
    }

    pub(crate) fn cookie(self) -> Option<u64> {
        match self {
            Self::Stream { cookie, .. } | Self::Datagram { cookie, .. } => Some(cookie),
            Self::Listener { .. } | Self::Conntrack { .. } | Self::Summary { .. } => None,
        }
    }

    pub(crate) fn is_socket(self) -> bool {
        self.cgroup().is_some()
    }
}

/// The signs that a connection is ending.
#[derive(Clone, Copy, Default)]
pub(crate) struct Closing {
    pub fin_sent: bool,
    pub fin_received: bool,
    /// The socket will repeat its FIN, at ever longer intervals.
    pub fin_unanswered: bool,
    pub reset: bool,
    /// An ICMP error said that there is no way to its peer.
    pub is_unreachable: bool,
    /// Its socket has no descriptor left.
    pub released: bool,
    /// It can carry nothing more: its socket or entry is gone, or another has taken its place.
    pub gone: bool,
}

/// What the store and the followers have been told.
#[derive(Default)]
pub(crate) struct Reported {
    /// The record has changed since the store last heard of it.
    pub stale: bool,
    pub stored: Counts,
    pub emitted: Counts,
    /// The end of the previous interval, on both clocks.
    pub emitted_until: Option<(Timestamp, Duration)>,
    /// An earlier run has emitted intervals, so the next cannot reach back to the start.
    pub emitted_before: bool,
    pub final_emitted: bool,
}

impl Flow {
    pub(crate) fn new(
        record: Record,
        tenant: Tenant,
        source: CountSource,
        first: Duration,
        opened_at: Duration,
    ) -> Self {
        Self {
            names: NameState::new(&record),
            record,
            source,
            tenant,
            first,
            last: first,
            opened_at,
            netns: None,
            claim: None,
            path: Path::default(),
            closing: Closing::default(),
            symptoms: Symptoms::default(),
            signer: None,
            reported: Reported { stale: true, ..Reported::default() },
        }
    }

    /// From the local end to the remote one, as its socket has them.
    pub(crate) fn tuple(&self) -> Tuple {
        Tuple {
            src: self.record.local,
            dst: self.path.reached.unwrap_or(self.record.remote),
            proto: self.record.proto,
        }
    }

    /// The same beyond NAT, which is the reverse of how the other end's socket has them.
    pub(crate) fn translated_tuple(&self) -> Tuple {
        Tuple { src: self.record.seen_as(), dst: self.record.true_remote(), proto: self.record.proto }
    }

    pub(crate) fn is_established(&self) -> bool {
        self.record.outcome == Outcome::Established
    }

    /// Its socket has the peer that it has because it dialled this one.
    pub(crate) fn set_dialled(&mut self, dialled: Endpoint) {
        let translated = self.translated_tuple();
        (self.path.reached, self.record.remote) = (Some(self.tuple().dst), dialled);
        self.translate(translated);
        self.names.look_again();
    }

    pub(crate) fn translate(&mut self, translated: Tuple) {
        let record = &mut self.record;
        record.outside = Some(translated.src).filter(|end| *end != record.local);
        let far = Some(translated.dst).filter(|end| *end != record.remote);
        (record.backend, record.origin) =
            if record.direction == Direction::In { (None, far) } else { (far, None) };
        self.reported.stale = true;
    }

    pub(crate) fn add(&mut self, counts: Counts, at: Duration) {
        *self.record.counts.get_or_insert_default() += counts;
        self.last = self.last.max(at);
        self.reported.stale = true;
    }

    pub(crate) fn add_row(&mut self, row: &Row) {
        self.path.on_traffic(self.last, row.first);
        let retransmits = self.take_signs(row);
        self.add(Counts { retransmits, ..row.counts }, row.last);
        self.closing.fin_sent |= row.sent.fin;
        self.closing.fin_received |= row.received.fin;
        self.closing.fin_unanswered =
            row.fin_unanswered || (self.closing.fin_unanswered && row.counts.rx_packets == 0);
        self.netns = self.netns.or(row.netns);
        self.closing.released |= row.released && !matches!(row.kind, RowKind::Handshake { .. });
        // A socket that goes on sending has survived an earlier reset.
        self.closing.reset =
            row.sent.rst || row.received.rst || (self.closing.reset && row.counts.tx_packets == 0);
        if let CountSource::Listener { syn_received, syn_sent, .. } = &mut self.source {
            *syn_received |= row.received.syn;
            *syn_sent |= row.sent.syn;
        }
        if self.record.outcome != Outcome::Established {
            self.record.outcome = self.outcome_after(row);
        }
    }

    fn outcome_after(&self, row: &Row) -> Outcome {
        let totals = self.record.counts.unwrap_or_default();
        let established = match (row.kind, self.source) {
            (RowKind::Handshake { .. }, CountSource::Listener { syn_sent, .. }) => {
                syn_sent && row.received.plain
            }
            (RowKind::Stream { state, .. }, _) => {
                state == SocketState::Synchronized || row.received.syn || row.received.fin
            }
            _ if self.record.proto == Proto::TCP => row.received.syn || row.received.plain,
            _ => totals.tx_packets > 0 && totals.rx_packets > 0,
        };
        match self.record.direction {
            _ if established => Outcome::Established,
            Direction::Out if row.received.rst => Outcome::Refused,
            _ => self.record.outcome,
        }
    }

    pub(crate) fn release(&mut self, release: Release) {
        self.note_release(release);
        self.closing.released = true;
        let is_stream = matches!(self.source, CountSource::Stream { .. });
        // A connected stream still has its queue and its FIN to send.
        self.closing.gone |= !is_stream || release.state != SocketState::Synchronized;

        // Where the ICMP error itself was not seen, its effect is: the kernel ended the attempt just after a
        // SYN, or sooner than it would give up.
        let syns = self.record.counts.unwrap_or_default().tx_packets;
        let failed_early =
            release.state == SocketState::Closed && (syns <= 2 || release.at < self.last + PROMPT_ERROR);
        if is_stream
            && failed_early
            && !self.closing.is_unreachable
            && self.record.outcome == Outcome::NoReply
        {
            self.record.outcome = Outcome::Refused;
            self.reported.stale = true;
        }
    }

    /// Whether the connection is over, though its last packets may still be on their way.
    pub(crate) fn is_closed(&self) -> bool {
        let Closing { fin_sent, fin_received, reset, released, gone, .. } = self.closing;
        let stray = matches!(self.source, CountSource::Listener { syn_received: false, syn_sent: false, .. });
        let datagram = matches!(self.source, CountSource::Datagram { .. });
        self.record.end.is_some()
            || gone
            || reset
            || stray
            || (fin_sent && fin_received)
            || (released && (fin_sent || datagram))
    }

    /// How long after its latest packet the flow ends, if it does so by time at all.
    pub(crate) fn patience(&self, idle_timeout: Duration) -> Option<Duration> {
        let established = self.is_established();
        let Closing { fin_unanswered, released, reset, gone, .. } = self.closing;
        match self.source {
            _ if fin_unanswered && released && !reset && !gone => Some(idle_timeout),
            _ if self.is_closed() => Some(LINGER),
            CountSource::Listener { .. } if !established => Some(HANDSHAKE_TIMEOUT.min(idle_timeout)),
            CountSource::Stream { .. } if !established && !released => Some(CONNECT_TIMEOUT),
            CountSource::Datagram { .. } => Some(idle_timeout),
            CountSource::Summary { .. } => Some(SUMMARY_PATIENCE.min(idle_timeout)),
            CountSource::Conntrack { .. } if self.record.proto != Proto::TCP => Some(idle_timeout),
            _ => released.then_some(idle_timeout),
        }
    }
}
