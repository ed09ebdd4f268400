//! Turns the rows of the tables into plain types.

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU64;
use std::time::Duration;

use podwire_model::sockets::{
    Flags, ProcessName, Release, Rewrite, Role, Row, RowKind, Sighting, SightingKind, SocketState, Timing,
};
use podwire_model::{Counts, Proto, Tuple};

use crate::layout::{self, Ends, RawRow, RawSighting, Traffic};

fn socket_state(state: u8) -> SocketState {
    const SYN_SENT: u8 = 2;
    const SYN_RECV: u8 = 3;
    const CLOSE: u8 = 7;
    match state {
        SYN_SENT | SYN_RECV => SocketState::Connecting,
        CLOSE => SocketState::Closed,
        _ => SocketState::Synchronized,
    }
}

impl From<Traffic> for Flags {
    fn from(traffic: Traffic) -> Self {
        Self {
            syn: traffic.syn != 0,
            fin: traffic.fin != 0,
            rst: traffic.rst != 0,
            plain: traffic.plain != 0,
        }
    }
}

impl Ends {
    fn tuple(&self, proto: Proto) -> Tuple {
        let end = |address, port| (IpAddr::V6(Ipv6Addr::from(address)), port);
        Tuple::new(proto, end(self.local, self.local_port), end(self.remote, self.remote_port))
    }
}

impl RawSighting {
    pub(crate) fn as_sighting(&self) -> Option<Sighting> {
        let proto = Proto::from_number(self.proto.try_into().ok()?);
        let kind = match self.kind {
            layout::SIGHTING_OFFERED => {
                SightingKind::Sent { cookie: self.cookie, sent: self.sent.tuple(proto) }
            }
            layout::SIGHTING_OTHER => SightingKind::Other { is_syn: false },
            layout::SIGHTING_OTHER_SYN => SightingKind::Other { is_syn: true },
            layout::SIGHTING_REFUSAL => SightingKind::Refused,
            layout::SIGHTING_UNREACHABLE => SightingKind::Unreachable,
            _ => return None,
        };
        Some(Sighting { at: Duration::from_nanos(self.at_ns), tuple: self.wire.tuple(proto), kind })
    }
}

impl RawRow {
    pub(crate) fn as_release(&self) -> Option<Release> {
        (self.kind == layout::KIND_RELEASE).then(|| Release {
            cookie: self.cookie,
            at: Duration::from_nanos(self.first_ns),
            state: socket_state(self.tcp_state),
        })
    }

    pub(crate) fn as_rewrite(&self) -> Option<Rewrite> {
        let Tuple { src: dialled, dst: reached, .. } =
            (self.kind == layout::KIND_REWRITE).then(|| self.ends.tuple(Proto::TCP))?;
        // The kernel itself takes the unspecified address for the loopback.
        (!dialled.ip.is_unspecified()).then_some(Rewrite { cookie: self.cookie, dialled, reached })
    }

    pub(crate) fn as_row(&self) -> Option<Row> {
        let ends = &self.ends;
        let kind = match self.kind {
            layout::KIND_STREAM => RowKind::Stream { role: self.role(), state: socket_state(self.tcp_state) },
            layout::KIND_HANDSHAKE => RowKind::Handshake { sequence: ends.tag },
            layout::KIND_DATAGRAM => {
                RowKind::Datagram { port: u16::try_from(ends.tag).ok().filter(|port| *port != 0) }
            }
            layout::KIND_RAW => RowKind::Raw,
            layout::KIND_SUMMARY => RowKind::Summary,
            _ => return None,
        };
        let time = |micros: u32| (micros != 0).then(|| Duration::from_micros(micros.into()));
        let of_thread = self.has(layout::MARK_THREAD);
        Some(Row {
            kind,
            cookie: self.cookie,
            cgroup: self.cgroup,
            netns: NonZeroU64::new(self.netns),
            tuple: ends.tuple(Proto::from_number(self.proto)),
            process: (self.pid != 0).then_some(ProcessName {
                pid: self.pid,
                comm: self.comm,
                of_thread,
                uid: self.uid,
            }),
            first: Duration::from_nanos(self.first_ns),
            // Two CPUs may store their times out of order.
            last: Duration::from_nanos(self.last_ns.max(self.first_ns)),
            counts: Counts {
                tx_bytes: self.tx.bytes,
                rx_bytes: self.rx.bytes,
                tx_packets: self.tx.packets.into(),
                rx_packets: self.rx.packets.into(),
                retransmits: 0,
            },
            sent: self.tx.into(),
            received: self.rx.into(),
            sent_first: self.has(layout::MARK_SENT_FIRST),
            fin_unanswered: self.tx.fin == layout::FIN_UNANSWERED,
            released: self.has(layout::MARK_RELEASED),
            timing: Timing {
                connect: time(self.connect_us),
                response: time(self.response_us),
                rtt: time(self.rtt_us),
                retransmits: self.retransmits,
                is_unanswered: self.phase >= layout::PHASE_HELLO,
                has_payload: [layout::OUTBOUND, layout::INBOUND].map(|way| self.speakers & way != 0),
                spoke_last: self.speaker == layout::OUTBOUND,
            },
        })
    }

    fn role(&self) -> Role {
        [
            (layout::MARK_OPENING, Role::Connecting),
            (layout::MARK_CONNECTED, Role::Connected),
            (layout::MARK_ACCEPTED, Role::Accepted),
        ]
        .into_iter()
        .find_map(|(mark, role)| self.has(mark).then_some(role))
        .unwrap_or(Role::Unknown)
    }

    fn has(&self, mark: u8) -> bool {
        self.marks & mark != 0
    }
}
