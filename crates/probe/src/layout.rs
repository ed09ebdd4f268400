//! The structs of `bpf/tables.h`, `bpf/pieces.h` and `bpf/wire.h`, byte for byte.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const KIND_STREAM: u8 = 1;
pub(crate) const KIND_HANDSHAKE: u8 = 2;
pub(crate) const KIND_DATAGRAM: u8 = 3;
pub(crate) const KIND_RAW: u8 = 4;
pub(crate) const KIND_RELEASE: u8 = 5;
pub(crate) const KIND_REWRITE: u8 = 6;
pub(crate) const KIND_SUMMARY: u8 = 7;

pub(crate) const SIGHTING_OFFERED: u32 = 1;
pub(crate) const SIGHTING_OTHER: u32 = 2;
pub(crate) const SIGHTING_OTHER_SYN: u32 = 3;
pub(crate) const SIGHTING_REFUSAL: u32 = 4;
pub(crate) const SIGHTING_UNREACHABLE: u32 = 5;

pub(crate) const FIN_UNANSWERED: u8 = 2;

/// This phase and the next await the server's first byte.
pub(crate) const PHASE_HELLO: u16 = 3;

pub(crate) const INBOUND: u8 = 1;
pub(crate) const OUTBOUND: u8 = 2;

pub(crate) const MARK_CONNECTED: u8 = 1;
pub(crate) const MARK_ACCEPTED: u8 = 2;
pub(crate) const MARK_RELEASED: u8 = 4;
pub(crate) const MARK_THREAD: u8 = 8;
pub(crate) const MARK_OPENING: u8 = 16;
pub(crate) const MARK_SENT_FIRST: u8 = 32;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Traffic {
    pub bytes: u64,
    pub packets: u32,
    pub syn: u8,
    pub fin: u8,
    pub rst: u8,
    pub plain: u8,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Ends {
    pub local: [u8; 16],
    pub remote: [u8; 16],
    pub local_port: u16,
    pub remote_port: u16,
    pub tag: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RawRow {
    pub cookie: u64,
    pub cgroup: u64,
    pub netns: u64,
    pub first_ns: u64,
    pub last_ns: u64,
    pub tx: Traffic,
    pub rx: Traffic,
    pub ends: Ends,
    pub pid: u32,
    pub kind: u8,
    pub proto: u8,
    pub marks: u8,
    pub tcp_state: u8,
    pub comm: [u8; 16],
    pub uid: u32,
    pub phase: u16,
    pub speaker: u8,
    pub speakers: u8,
    pub connect_us: u32,
    pub response_us: u32,
    pub rtt_us: u32,
    pub retransmits: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Key {
    cookie: u64,
    ends: Ends,
    proto: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Ledger {
    lock: u32,
    pub rows_used: u32,
    pub overflow_bytes: u64,
    pub overflow_packets: u64,
    pub dns_dropped: u64,
    pub shared_used: u32,
    pub refused: u32,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct RawPiece {
    pub cookie: u64,
    pub cgroup: u64,
    pub at_ns: u64,
    pub seq: u32,
    pub length: u16,
    pub is_stream: u16,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(crate) struct RawSighting {
    pub cookie: u64,
    pub at_ns: u64,
    pub sent: Ends,
    pub wire: Ends,
    pub kind: u32,
    pub proto: u32,
}
