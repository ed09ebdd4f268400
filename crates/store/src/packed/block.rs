//! Rows as bytes, and back. A block needs nothing else but its slice's names.
//!
//! What many rows share is a *shape*: the flags, the layout, the numbers of the node, the owner, the
//! peer and the cluster, and the local and outside addresses. A row is, in this order:
//!
//! 1. its shape;
//! 2. its sequence number, its id and its `last_seen`, as differences from the row before;
//! 3. its start, end and span, as differences from `last_seen`;
//! 4. the two pids, as differences from the last row of its shape;
//! 5. the remote, backend and origin addresses, the host name, and the five ports, in two bytes each;
//! 6. its counts in the bucket, and those of its whole life.
//!
//! The layout says which of these are there. Shapes, addresses and host names are numbered in the order
//! of their first use, and spelt out right after it.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use podwire_model::{Counts, Endpoint, FlowId, Record, Timestamp};
use rusqlite::{Connection as Db, Result};

use super::{checked, with_checksum};
use crate::connection::Span;
use crate::error::malformed;
use crate::names::{Interner, Lookup, Numbers};
use crate::row::{self, Flags, Row};
use crate::varint::{Bytes, Put};

const HAS_END: u64 = 1;
const HAS_COUNTS: u64 = 1 << 1;
const HAS_WHOLE_COUNTS: u64 = 1 << 2;
const HAS_SPAN: u64 = 1 << 3;
const OUTSIDE_KEEPS_PORT: u64 = 1 << 4;
/// Shifted by 0 for the owner and 1 for the peer.
const HAS_PID: u64 = 1 << 5;
/// Both are shifted by an end's place in [`ends`].
const HAS_ADDRESS: u64 = 1 << 7;
const HAS_PORT: u64 = 1 << 12;
const HAS_CLUSTER: u64 = 1 << 17;
const HAS_HOSTNAME: u64 = 1 << 18;
/// It is given by its number among the slice's texts, and not spelt out.
const HAS_SHARED_HOSTNAME: u64 = 1 << 19;
/// The first two ends have their addresses in the shape.
const IN_SHAPE: usize = 2;

pub(crate) fn ends(record: &Record) -> [Option<Endpoint>; 5] {
    [Some(record.local), record.outside, Some(record.remote), record.backend, record.origin]
}

pub(crate) fn ends_mut(record: &mut Record) -> [Option<&mut Endpoint>; 5] {
    let Record { local, outside, remote, backend, origin, .. } = record;
    [Some(local), outside.as_mut(), Some(remote), backend.as_mut(), origin.as_mut()]
}

#[derive(Default)]
struct Previous {
    seq: i64,
    id: u64,
    last_seen: Timestamp,
}

#[derive(Default)]
pub(crate) struct BlockWriter {
    bytes: Vec<u8>,
    previous: Previous,
    /// Each with its number and its latest pids.
    shapes: HashMap<Vec<u8>, (u64, [u32; 2])>,
    addresses: HashMap<IpAddr, u64>,
    hostnames: HashMap<Arc<str>, u64>,
}

impl BlockWriter {
    pub(crate) fn push(&mut self, row: &Row, numbers: Numbers, names: &Interner) {
        let shared_hostname = row.record.dns.as_deref().and_then(|name| names.known_text(name));
        let (record, layout, bytes) = (&row.record, layout(row, shared_hostname.is_some()), &mut self.bytes);
        let mut shape = Vec::with_capacity(48);
        shape.number(row::flags(record, row.is_final).cast_unsigned());
        shape.number(layout);
        [numbers.node, numbers.owner, numbers.peer]
            .iter()
            .chain(&numbers.cluster)
            .for_each(|id| shape.number(id.cast_unsigned()));
        ends(record)[..IN_SHAPE].iter().flatten().for_each(|end| put_address(&mut shape, end.ip));
        let unused = self.shapes.len() as u64;
        let (number, pids) = self.shapes.entry(shape.clone()).or_insert((unused, [0; 2]));
        bytes.number(*number);
        if *number == unused {
            bytes.extend(shape);
        }

        bytes.difference(row.seq.wrapping_sub(self.previous.seq));
        bytes.difference(record.id.0.wrapping_sub(self.previous.id).cast_signed());
        bytes.time(row.last_seen, self.previous.last_seen);
        self.previous = Previous { seq: row.seq, id: record.id.0, last_seen: row.last_seen };
        let span = (layout & HAS_SPAN != 0).then_some([row.span.earliest, row.span.latest]);
        for time in [record.start].into_iter().chain(record.end).chain(span.into_iter().flatten()) {
            bytes.time(time, row.last_seen);
        }
        for (pid, latest) in [record.owner.pid, record.peer.pid].into_iter().zip(pids) {
            if let Some(pid) = pid {
                bytes.difference(i64::from(pid) - i64::from(*latest));
                *latest = pid;
            }
        }
        for end in ends(record)[IN_SHAPE..].iter().flatten() {
            if put_number(bytes, &mut self.addresses, end.ip) {
                put_address(bytes, end.ip);
            }
        }
        if let Some(number) = shared_hostname {
            bytes.number(number.cast_unsigned());
        } else if let Some(name) = &record.dns
            && put_number(bytes, &mut self.hostnames, name.clone())
        {
            bytes.number(name.len() as u64);
            bytes.extend(name.bytes());
        }
        for (place, end) in ends(record).into_iter().enumerate() {
            let port = end.and_then(|end| end.port).filter(|_| layout & (HAS_PORT << place) != 0);
            bytes.extend(port.into_iter().flat_map(u16::to_be_bytes));
        }
        bytes.counts(row.in_bucket);
        if layout & HAS_WHOLE_COUNTS != 0 {
            bytes.counts(record.counts.unwrap_or_default());
        }
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        with_checksum(self.bytes)
    }
}

/// True if the value is new, and must follow its number.
fn put_number<T: Hash + Eq>(bytes: &mut Vec<u8>, known: &mut HashMap<T, u64>, value: T) -> bool {
    let unused = known.len() as u64;
    let number = *known.entry(value).or_insert(unused);
    bytes.number(number);
    number == unused
}

fn layout(row: &Row, shares_hostname: bool) -> u64 {
    let record = &row.record;
    let keeps_port = record.outside.is_some_and(|outside| outside.port == record.local.port);
    let mut layout = (u64::from(record.end.is_some()) * HAS_END)
        | (u64::from(record.counts.is_some()) * HAS_COUNTS)
        | (u64::from(record.counts.is_some_and(|whole| whole != row.in_bucket)) * HAS_WHOLE_COUNTS)
        | (u64::from(row.span != row.plain_span()) * HAS_SPAN)
        | (u64::from(record.cluster.is_some()) * HAS_CLUSTER)
        | (u64::from(record.dns.is_some())
            * if shares_hostname { HAS_SHARED_HOSTNAME } else { HAS_HOSTNAME })
        | (u64::from(keeps_port) * OUTSIDE_KEEPS_PORT)
        | (u64::from(record.owner.pid.is_some()) * HAS_PID)
        | (u64::from(record.peer.pid.is_some()) * (HAS_PID << 1));
    for (place, end) in ends(record).into_iter().enumerate() {
        let has_port = end.is_some_and(|end| end.port.is_some()) && !(place == 1 && keeps_port);
        layout |= ((u64::from(end.is_some()) * HAS_ADDRESS) | (u64::from(has_port) * HAS_PORT)) << place;
    }
    layout
}

pub(crate) struct BlockReader {
    bytes: Bytes,
    previous: Previous,
    /// Each with its layout and its latest row. Filling that in again spares copying the names.
    shapes: Vec<(u64, Row)>,
    addresses: Vec<IpAddr>,
    hostnames: Vec<Arc<str>>,
}

impl BlockReader {
    pub(crate) fn new(block: Vec<u8>) -> Result<Self> {
        let bytes = Bytes::new(checked(block)?);
        Ok(Self {
            bytes,
            previous: Previous::default(),
            shapes: Vec::new(),
            addresses: Vec::new(),
            hostnames: Vec::new(),
        })
    }

    pub(crate) fn next(&mut self, db: &Db, names: &mut Lookup) -> Result<Option<&Row>> {
        let Self { bytes, previous, shapes, addresses, hostnames } = self;
        if bytes.is_empty() {
            return Ok(None);
        }
        let (layout, row) = numbered(shapes, bytes, |bytes| shape(bytes, db, names))?;
        let (layout, record) = (*layout, &mut row.record);

        previous.seq = previous.seq.wrapping_add(bytes.difference()?);
        previous.id = previous.id.wrapping_add_signed(bytes.difference()?);
        previous.last_seen = bytes.time(previous.last_seen)?;
        (row.seq, record.id, row.last_seen) = (previous.seq, FlowId(previous.id), previous.last_seen);
        record.start = bytes.time(row.last_seen)?;
        if layout & HAS_END != 0 {
            record.end = Some(bytes.time(row.last_seen)?);
        }
        row.span = match layout & HAS_SPAN {
            0 => row.plain_span(),
            _ => Span { earliest: bytes.time(row.last_seen)?, latest: bytes.time(row.last_seen)? },
        };
        let record = &mut row.record;
        for pid in [&mut record.owner.pid, &mut record.peer.pid].into_iter().flatten() {
            *pid = i64::from(*pid).wrapping_add(bytes.difference()?) as u32;
        }
        for end in ends_mut(record).into_iter().skip(IN_SHAPE).flatten() {
            end.ip = *numbered(addresses, bytes, address)?;
        }
        if layout & HAS_SHARED_HOSTNAME != 0 {
            record.dns = Some(names.text(db, bytes.number()?.cast_signed())?);
        } else if layout & HAS_HOSTNAME != 0 {
            record.dns = Some(numbered(hostnames, bytes, |bytes| bytes.text().map(Arc::from))?.clone());
        }
        for (place, end) in ends_mut(record).into_iter().enumerate() {
            if let Some(end) = end.filter(|_| layout & (HAS_PORT << place) != 0) {
                end.port = Some(u16::from_be_bytes(bytes.array()?));
            }
        }
        if let Some(outside) = record.outside.as_mut().filter(|_| layout & OUTSIDE_KEEPS_PORT != 0) {
            outside.port = record.local.port;
        }
        row.in_bucket = bytes.counts()?;
        if layout & HAS_COUNTS != 0 {
            record.counts =
                Some(if layout & HAS_WHOLE_COUNTS == 0 { row.in_bucket } else { bytes.counts()? });
        }
        Ok(Some(row))
    }
}

/// Reads a number in `known`, and the value if it is new.
fn numbered<'a, T>(
    known: &'a mut Vec<T>,
    bytes: &mut Bytes,
    read: impl FnOnce(&mut Bytes) -> Result<T>,
) -> Result<&'a mut T> {
    let number = bytes.number()? as usize;
    if number == known.len() {
        known.push(read(bytes)?);
    }
    known.get_mut(number).ok_or_else(|| malformed("block"))
}

fn shape(bytes: &mut Bytes, db: &Db, names: &mut Lookup) -> Result<(u64, Row)> {
    let Flags {
        proto,
        direction,
        outcome,
        unresolved,
        peer_unresolved,
        outside_unknown,
        backend_unknown,
        tunnel,
        is_final,
    } = Flags::new(bytes.number()?.cast_signed())?;
    let layout = bytes.number()?;
    let node = names.text(db, bytes.number()?.cast_signed())?;
    let mut owner = names.party(db, bytes.number()?.cast_signed())?;
    let mut peer = names.party(db, bytes.number()?.cast_signed())?;
    let cluster =
        (layout & HAS_CLUSTER != 0).then(|| names.text(db, bytes.number()?.cast_signed())).transpose()?;
    [owner.pid, peer.pid] = [HAS_PID, HAS_PID << 1].map(|bit| (layout & bit != 0).then_some(0));
    let blank = Endpoint { ip: Ipv4Addr::UNSPECIFIED.into(), port: None };
    let end = |place: usize| (layout & (HAS_ADDRESS << place) != 0).then_some(blank);
    let time = Timestamp::MIN;
    let mut record = Record {
        id: FlowId(0),
        start: time,
        end: None,
        cluster,
        node,
        proto,
        direction,
        outcome,
        owner,
        local: blank,
        outside: end(1),
        remote: blank,
        backend: end(3),
        origin: end(4),
        peer,
        dns: None,
        counts: None,
        unresolved,
        peer_unresolved,
        outside_unknown,
        backend_unknown,
        tunnel,
    };
    for end in ends_mut(&mut record).into_iter().take(IN_SHAPE).flatten() {
        end.ip = address(bytes)?;
    }
    Ok((
        layout,
        Row { seq: 0, record, last_seen: time, in_bucket: Counts::default(), is_final, span: Span::at(time) },
    ))
}

/// Its length, and then its octets.
pub(super) fn put_address(bytes: &mut Vec<u8>, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
        IpAddr::V6(ip) => bytes.extend([16].into_iter().chain(ip.octets())),
    }
}

fn address(bytes: &mut Bytes) -> Result<IpAddr> {
    match bytes.array()? {
        [4] => bytes.array::<4>().map(IpAddr::from),
        [16] => bytes.array::<16>().map(IpAddr::from),
        _ => Err(malformed("address")),
    }
}
