//! The rules for a connection's health: its times, how it ended, and whether it failed.

use std::time::Duration;

use podwire_model::sockets::{Release, Row, RowKind, SocketState};
use podwire_model::{Direction, EndedBy, Micros, Outcome, Proto, Signs};

use crate::flow::{Closing, CountSource, Flow};

/// Linux sends its SYN again after this.
const OVERDUE: Duration = Duration::from_secs(1);
/// A client that gives up sooner has changed its mind: Happy Eyeballs tries another address within 300 ms.
const EARNEST: Duration = Duration::from_millis(450);
/// Of rows that sent and heard nothing. A last acknowledgement and a reset make two.
const SILENT_ROWS: u8 = 3;
pub(crate) const DNS_PORT: u16 = 53;

/// What a flow remembers to judge itself by.
#[derive(Clone, Copy, Default)]
pub(crate) struct Symptoms {
    /// The socket's own count, at its latest row. `None` until the first, for one that is older than its record.
    retransmits: Option<u32>,
    /// Since its peer was last heard.
    silent_rows: u8,
    has_sent_the_reset: bool,
    is_unanswered: bool,
    /// The latest payload was the client's.
    is_waiting: bool,
    /// Its latest row came after a pause, and has no request.
    was_idle: bool,
    /// The kernel had closed it when its process did.
    has_died: bool,
    was_abandoned: bool,
}

impl Symptoms {
    pub(crate) fn is_unheard(self) -> bool {
        self.silent_rows > 0
    }

    /// For a socket whose whole life we see.
    pub(crate) fn since_birth(&mut self) {
        self.retransmits.get_or_insert(0);
    }
}

impl Flow {
    /// Returns the row's retransmits.
    pub(crate) fn take_signs(&mut self, row: &Row) -> u64 {
        let (signs, symptoms, timing) = (&mut self.record.signs, &mut self.symptoms, row.timing);
        if matches!(row.kind, RowKind::Handshake { .. }) {
            symptoms.since_birth();
            let is_completed = row.received.plain && self.record.outcome != Outcome::Established;
            let has_seen_the_syn =
                row.received.syn || matches!(self.source, CountSource::Listener { syn_received: true, .. });
            if is_completed && has_seen_the_syn {
                signs.connect_us = Some(Micros::of(row.last.saturating_sub(self.first)));
            }
        }
        symptoms.has_sent_the_reset = row.sent.rst || symptoms.has_sent_the_reset && !row.received.rst;
        if !matches!(row.kind, RowKind::Stream { .. }) {
            return 0;
        }
        if row.sent.syn && self.record.direction == Direction::Out {
            symptoms.since_birth();
        }
        signs.connect_us = signs.connect_us.or(timing.connect.map(Micros::of));
        signs.response_us = signs.response_us.or(timing.response.map(Micros::of));
        signs.rtt_us = timing.rtt.map(Micros::of).or(signs.rtt_us);
        symptoms.is_unanswered = timing.is_unanswered;
        let is_server = self.record.direction == Direction::In;
        if timing.has_payload.contains(&true) {
            symptoms.is_waiting = timing.spoke_last != is_server;
        }
        symptoms.was_idle = row.first >= self.last + OVERDUE && !timing.has_payload[usize::from(is_server)];
        symptoms.silent_rows =
            if row.counts.rx_packets > 0 { 0 } else { symptoms.silent_rows.saturating_add(1) };
        let before = symptoms.retransmits.unwrap_or(timing.retransmits);
        symptoms.retransmits = Some(before.max(timing.retransmits));
        timing.retransmits.saturating_sub(before).into()
    }

    pub(crate) fn note_release(&mut self, release: Release) {
        self.symptoms.has_died = release.state == SocketState::Closed;
        self.symptoms.was_abandoned = release.at < self.first + EARNEST;
    }

    /// Its signs as of `now`.
    pub(crate) fn judged(&self, now: Duration) -> Signs {
        let record = &self.record;
        let ended_by = record.signs.ended_by.or_else(|| record.end.and_then(|_| self.ended_by()));
        let failed = match record.outcome {
            _ if record.summary => false,
            _ if record.dns_error.is_some() => true,
            Outcome::Refused => true,
            Outcome::NoReply => {
                self.closing.is_unreachable || self.wants_an_answer() && now >= self.first + OVERDUE
            }
            Outcome::Established => ended_by.is_some_and(|end| self.was_cut_off(end)),
        };
        Signs { ended_by, failed, ..record.signs }
    }

    fn wants_an_answer(&self) -> bool {
        let record = &self.record;
        let is_a_look_up = record.direction == Direction::Out && record.remote.port == Some(DNS_PORT);
        !self.symptoms.was_abandoned
            && match self.source {
                // A handshake that its client never completes is a scan's, or the client's own trouble.
                CountSource::Listener { syn_received, syn_sent, .. } => syn_received && !syn_sent,
                _ => record.proto == Proto::TCP && record.direction != Direction::Unknown || is_a_look_up,
            }
    }

    fn ended_by(&self) -> Option<EndedBy> {
        let is_a_stream = matches!(self.source, CountSource::Stream { .. } | CountSource::Listener { .. });
        let (Closing { fin_sent, fin_received, reset, .. }, symptoms) = (self.closing, self.symptoms);
        // What follows its own FIN only turns late bytes away.
        let resetter_had_closed = if symptoms.has_sent_the_reset { fin_sent } else { fin_received };
        let has_died_unheard =
            symptoms.has_died && symptoms.silent_rows > 0 && !(fin_sent || fin_received || reset);
        Some(match (self.record.direction, symptoms.has_sent_the_reset) {
            _ if !is_a_stream || !self.is_established() => return None,
            _ if symptoms.silent_rows >= SILENT_ROWS && !fin_received || has_died_unheard => EndedBy::Timeout,
            _ if !reset || resetter_had_closed => {
                return (fin_sent || fin_received).then_some(EndedBy::Close);
            }
            (Direction::Out, true) | (Direction::In, false) => EndedBy::ClientReset,
            (Direction::Out, false) | (Direction::In, true) => EndedBy::ServerReset,
            _ => EndedBy::Reset,
        })
    }

    /// Probes, clients that have read enough, and balancers that end idle connections close by a reset too.
    fn was_cut_off(&self, end: EndedBy) -> bool {
        let was_idle = self.symptoms.was_idle && !self.symptoms.is_waiting;
        let was_closing = self.closing.fin_sent || self.closing.fin_received;
        match end {
            EndedBy::Close | EndedBy::Reset => false,
            // A firewall may have forgotten an idle connection by the time that it is closed.
            EndedBy::Timeout => !self.closing.fin_sent || self.symptoms.is_waiting,
            EndedBy::ServerReset => !(was_closing || was_idle) || self.symptoms.is_unanswered,
            EndedBy::ClientReset => self.symptoms.is_unanswered && self.last >= self.first + OVERDUE,
        }
    }
}
