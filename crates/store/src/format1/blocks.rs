//! The rows of a block. It needs nothing else but its slice's names.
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

use std::net::{IpAddr, Ipv4Addr};
use std::ops::ControlFlow;
use std::sync::Arc;

use podwire_model::{Counts, Endpoint, FlowId, Record, Timestamp};
use rusqlite::{Connection as Db, Result};

use super::tables::{self, Lookup};
use crate::connection::Span;
use crate::error::Malformed;
use crate::frame;
use crate::row::Row;
use crate::varint::Input;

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

/// A block, a rollup and a Bloom filter each end in their CRC-32.
pub(super) fn checked(bytes: &[u8]) -> Result<&[u8], Malformed> {
    let (content, checksum) = bytes.split_last_chunk().ok_or(Malformed("block"))?;
    frame::verify(content, u32::from_le_bytes(*checksum)).map(|()| content)
}

/// Gives each row with its counts in the bucket, which a rollup's cell has without a record of them.
pub(super) fn each_row(
    block: &[u8],
    db: &Db,
    names: &mut Lookup,
    mut each: impl FnMut(&Row, Counts) -> ControlFlow<()>,
) -> Result<()> {
    let input = &mut Input(checked(block)?);
    let (mut seq, mut id, mut last_seen) = (0i64, 0u64, Timestamp::MIN);
    // Each shape has its layout and its latest row, which is filled in again.
    let (mut shapes, mut addresses, mut hostnames) = (Vec::new(), Vec::new(), Vec::<Arc<str>>::new());
    while !input.is_empty() {
        let (layout, row) = numbered(&mut shapes, input, |input| shape(input, db, names))?;
        let (layout, record) = (*layout, &mut row.record);
        seq = seq.wrapping_add(input.difference()?);
        id = id.wrapping_add_signed(input.difference()?);
        last_seen = input.time(last_seen)?;
        (row.seq, record.id, row.last_seen) = (seq, FlowId(id), last_seen);
        record.start = input.time(last_seen)?;
        if layout & HAS_END != 0 {
            record.end = Some(input.time(last_seen)?);
        }
        row.span = match layout & HAS_SPAN {
            0 => row.plain_span(),
            _ => Span { earliest: input.time(last_seen)?, latest: input.time(last_seen)? },
        };
        let record = &mut row.record;
        for pid in [&mut record.owner.pid, &mut record.peer.pid].into_iter().flatten() {
            *pid = i64::from(*pid).wrapping_add(input.difference()?) as u32;
        }
        for end in ends(record).into_iter().skip(IN_SHAPE).flatten() {
            end.ip = *numbered(&mut addresses, input, address)?;
        }
        if layout & HAS_SHARED_HOSTNAME != 0 {
            record.dns = Some(names.text(db, input.number()?.cast_signed())?);
        } else if layout & HAS_HOSTNAME != 0 {
            let text = |input: &mut Input| {
                Ok(Arc::from(str::from_utf8(input.part()?).map_err(|_| Malformed("name"))?))
            };
            record.dns = Some(numbered(&mut hostnames, input, text)?.clone());
        }
        for (place, end) in ends(record).into_iter().enumerate() {
            if let Some(end) = end.filter(|_| layout & (HAS_PORT << place) != 0) {
                end.port = Some(u16::from_be_bytes(input.array()?));
            }
        }
        if let Some(outside) = record.outside.as_mut().filter(|_| layout & OUTSIDE_KEEPS_PORT != 0) {
            outside.port = record.local.port;
        }
        let counts = tables::counts(input)?;
        record.counts = Some(counts).filter(|_| layout & HAS_COUNTS != 0);
        row.whole = (layout & HAS_WHOLE_COUNTS != 0)
            .then(|| tables::counts(input))
            .transpose()?
            .filter(|_| row.is_final);
        if each(row, counts).is_break() {
            break;
        }
    }
    Ok(())
}

fn ends(record: &mut Record) -> [Option<&mut Endpoint>; 5] {
    let Record { local, outside, remote, backend, origin, .. } = record;
    [Some(local), outside.as_mut(), Some(remote), backend.as_mut(), origin.as_mut()]
}

/// Reads a number in `known`, and the value if it is new.
fn numbered<'a, T>(
    known: &'a mut Vec<T>,
    input: &mut Input,
    read: impl FnOnce(&mut Input) -> Result<T>,
) -> Result<&'a mut T> {
    let number = input.number()? as usize;
    if number == known.len() {
        known.push(read(input)?);
    }
    Ok(known.get_mut(number).ok_or(Malformed("block"))?)
}

fn shape(input: &mut Input, db: &Db, names: &mut Lookup) -> Result<(u64, Row)> {
    let (flags, layout) = (input.number()?, input.number()?);
    let mut id = || input.number().map(u64::cast_signed);
    let mut row =
        tables::row(flags, names.text(db, id()?)?, names.party(db, id()?)?, names.party(db, id()?)?)?;
    let record = &mut row.record;
    record.cluster = (layout & HAS_CLUSTER != 0).then(|| names.text(db, id()?)).transpose()?;
    [record.owner.pid, record.peer.pid] = [HAS_PID, HAS_PID << 1].map(|bit| (layout & bit != 0).then_some(0));
    let blank = Endpoint { ip: Ipv4Addr::UNSPECIFIED.into(), port: None };
    [record.outside, record.backend, record.origin] =
        [1, 3, 4].map(|place| (layout & (HAS_ADDRESS << place) != 0).then_some(blank));
    for end in ends(record).into_iter().take(IN_SHAPE).flatten() {
        end.ip = address(input)?;
    }
    Ok((layout, row))
}

/// Its length, and then its octets.
fn address(input: &mut Input) -> Result<IpAddr> {
    Ok(match input.array()? {
        [4] => input.array::<4>()?.into(),
        [16] => input.array::<16>()?.into(),
        _ => return Err(Malformed("address").into()),
    })
}
