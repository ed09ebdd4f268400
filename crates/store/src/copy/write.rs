//! Works out what a copy lacks, and makes those files.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use bytes::Bytes;
use podwire_model::{Direction, Record, Timestamp, Window};

use super::{CopiedFile, Entry, Inventory};
use crate::Reader;
use crate::catalog::Catalog;
use crate::connection::Span;
use crate::coverage::{Coverage, State};
use crate::dictionary::Names;
use crate::error::{Context, Error};
use crate::in_order::InOrder;
use crate::metadata::{Form, Metadata, store_wide};
use crate::row::{Row, Stored};
use crate::row_group::{GroupRef, RowGroup};
use crate::slice::Slice;
use crate::table::{Draft, Table};

/// A piece takes in the one before it unless that is this many times as long. A slice then has few pieces, and a row
/// is written few times.
const RATIO: u64 = 3;
/// Pieces are merged up to a row group's worth.
const ENOUGH_ROWS: u64 = 80_000;
/// An update stops taking older slices here, so that the newest is never long overdue.
const ENOUGH_BYTES: usize = 8 << 20;
const MAX_OLDER_SLICES: usize = 32;

/// The next state of a copy.
#[derive(Debug, Default)]
pub struct Update {
    pub inventory: Inventory,
    /// They must be in place before the inventory is.
    pub files: Vec<(CopiedFile, Bytes)>,
    /// Those that `whois` could find in the new files as this node's, with their times.
    pub addresses: BTreeMap<IpAddr, Window>,
    /// There were more than [`Self::MAX_ADDRESSES`] in this time.
    pub unlisted: Option<Window>,
    pub new_rows: u64,
    /// Older slices are still to be copied.
    pub has_more: bool,
}

impl Reader {
    /// Brings `copy` up to date with this folder, from `horizon` on. Small pieces are merged for good if it `is_last`.
    /// `None` if `copy` is of another history.
    pub fn update_copy(
        &self,
        copy: &Inventory,
        horizon: Timestamp,
        is_last: bool,
    ) -> Result<Option<Update>, Error> {
        let (catalog, mut update) = (&*self.catalog, Update { inventory: copy.clone(), ..Update::default() });
        let numbers = catalog.numbers()?;
        let newest = numbers.last().copied().unwrap_or(0);
        if copy.slices.keys().next_back().is_some_and(|copied| *copied > newest) {
            return Ok(None);
        }
        let mut older = 0;
        for (nth, &number) in numbers.iter().rev().enumerate() {
            let known = copy.slices.get(&number).map(|entry| &entry.metadata);
            if nth > 1 && known.is_some_and(|it| it.form != Form::Live) {
                continue;
            }
            // It is read first, so that the copy has all that it speaks of.
            let Some(metadata) = (if nth > 1 {
                catalog.metadata(number)?
            } else {
                catalog.open(number)?.map(|it| it.metadata)
            }) else {
                continue;
            };
            if known.is_some_and(|it| {
                it.began != metadata.began || it.last_seq > metadata.last_seq && !metadata.is_damaged
            }) {
                return Ok(None);
            }
            if number == newest {
                update.note_coverage(Coverage::read(&catalog.folder, number, &metadata), &metadata);
            } else if metadata.clock_high < horizon {
                break;
            }
            if known.is_some_and(|it| it.form != Form::Live) {
                continue;
            }
            older += usize::from(nth > 1);
            update.has_more = nth > 1 && (older > MAX_OLDER_SLICES || update.bytes() >= ENOUGH_BYTES);
            if update.has_more {
                break;
            }
            match catalog.open(number)? {
                Some(slice) if slice.metadata.form == Form::Live => {
                    update.take_live(catalog, &slice, number == newest, is_last)?
                }
                Some(slice) => update.take_packed(catalog, &slice)?,
                None => {}
            }
        }

        // What an emptied folder has lost, the copy still has.
        update.inventory.slices.values_mut().skip(1).for_each(|entry| entry.metadata.emptied_since = None);
        update.inventory.trim(Window { since: horizon, until: Timestamp::MAX });
        Ok(Some(update))
    }
}

impl Update {
    /// A node has a few hundred, but a sender can make up any number.
    pub const MAX_ADDRESSES: usize = 1024;

    fn bytes(&self) -> usize {
        self.files.iter().map(|(_, bytes)| bytes.len()).sum()
    }

    fn note_coverage(&mut self, coverage: Coverage, newest: &Metadata) {
        (self.inventory.until, self.inventory.is_closed) =
            (coverage.sure_until(), coverage.state == State::Closed);
        self.note_holdings(newest, coverage.until);
    }

    fn take_packed(&mut self, catalog: &Catalog, slice: &Slice) -> Result<(), Error> {
        let path = catalog.folder.table(slice.number);
        let bytes = match fs::read(&path) {
            // It has just expired, or is of format 1 and soon rewritten.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            read => read.during("read", &path)?,
        };
        let (file, metadata) = self.add(&path, format!("{:08}", slice.number), bytes)?;
        let copied = self.inventory.slices.get(&slice.number).map_or(0, |entry| entry.metadata.last_seq);
        self.each_row(catalog, slice, &slice.sealed, copied, |_| Ok(()))?;
        self.new_rows += new_rows(slice, copied);
        self.note_holdings(&metadata, metadata.clock_high);
        self.inventory.slices.insert(slice.number, Entry { metadata, sealed: vec![file], open: None });
        Ok(())
    }

    fn take_live(
        &mut self,
        catalog: &Catalog,
        slice: &Slice,
        is_newest: bool,
        is_last: bool,
    ) -> Result<(), Error> {
        let (number, mut metadata) = (slice.number, Metadata::clone(&slice.metadata));
        let known = self.inventory.slices.get(&number).cloned();
        if known.as_ref().is_some_and(|it| {
            it.metadata.commits >= metadata.commits && (is_newest || it.open.is_none()) && !is_last
        }) {
            return Ok(());
        }
        // A power cut must not give these rows' numbers to others.
        catalog.folder.sync_log(number)?;
        let (copied, mut sealed) = known.map_or((0, Vec::new()), |entry| {
            metadata.dropped.extend(entry.metadata.dropped);
            (entry.metadata.last_seq, entry.sealed)
        });
        let mut rows = new_rows(slice, copied);
        self.new_rows += rows;
        let is_worth_it = |file: &mut CopiedFile, rows: u64| {
            let its = u64::from(file.bounds().rows);
            its + rows <= ENOUGH_ROWS && (is_last || its <= RATIO * rows)
        };
        while let Some(merged) = sealed.pop_if(|file| is_worth_it(file, rows)) {
            rows += u64::from(merged.bounds().rows);
        }
        let after = sealed.last().map_or(store_wide(number, 0), |file| file.bounds().last_seq);

        let name = format!("{number:08}-{}-{}", after as u32, metadata.commits);
        sealed.extend(self.draft(catalog, slice, (&slice.sealed, after), name, &mut metadata)?);
        let (open, name) =
            (if is_newest { &slice.open[..] } else { &[] }, format!("{number:08}-open-{}", metadata.commits));
        let open = self.draft(catalog, slice, (open, 0), name, &mut metadata)?;
        self.note_holdings(&metadata, metadata.clock_high);
        metadata.dropped.sort_by_key(|span| (span.earliest, span.latest));
        metadata.dropped.dedup();
        self.inventory.slices.insert(number, Entry { metadata, sealed, open });
        Ok(())
    }

    /// A file of the rows of `groups` that come `after` a number, if there are any.
    fn draft(
        &mut self,
        catalog: &Catalog,
        slice: &Slice,
        (groups, after): (&[GroupRef], i64),
        name: String,
        metadata: &mut Metadata,
    ) -> Result<Option<CopiedFile>, Error> {
        let (mut draft, mut has_rows, path) = (Draft::default(), false, slice.source.path());
        let dropped = self.each_row(catalog, slice, groups, after, |row| {
            has_rows = true;
            draft.push(row).during("copy", path)
        })?;
        metadata.dropped.extend(dropped);
        if !has_rows {
            return Ok(None);
        }
        // The inventory has what the slice says of itself.
        let bytes = draft.finish(Metadata::new(slice.number, metadata.began, 0)).during("copy", path)?;
        Ok(Some(self.add(path, name, bytes)?.0))
    }

    fn add(&mut self, path: &Path, name: String, bytes: Vec<u8>) -> Result<(CopiedFile, Metadata), Error> {
        let (size, bytes) = (bytes.len() as u64, Bytes::from(bytes));
        let table = Table::of(path, Box::new(bytes.clone()), size)?;
        let file = CopiedFile {
            name,
            began: table.metadata.began,
            size,
            groups: table.groups(0).map(|group| group.bounds).collect(),
        };
        self.files.push((file.clone(), bytes));
        Ok((file, Metadata::clone(&table.metadata)))
    }

    /// Notes their addresses too. Returns the times of those that are damaged.
    fn each_row(
        &mut self,
        catalog: &Catalog,
        slice: &Slice,
        groups: &[GroupRef],
        after: i64,
        mut each: impl FnMut(&Row) -> Result<(), Error>,
    ) -> Result<Vec<Span>, Error> {
        let mut rows = InOrder::new(groups.iter().filter(|group| group.bounds.last_seq > after).cloned());
        let mut is_new = |group: &RowGroup, _: &mut Names| {
            let seq = group.numbers(Stored::Seq)?;
            Ok((0..group.rows as u32).filter(|row| seq.get(*row as usize) > Some(after)).collect())
        };
        let (mut names, mut dropped) = (Names::default(), Vec::new());
        loop {
            match rows.next(&mut names, i64::MAX, &mut is_new) {
                Ok(None) => return Ok(dropped),
                Ok(Some(row)) => {
                    let Span { earliest, latest } = row.life();
                    own_addresses(&row.record)
                        .for_each(|ip| self.note(ip, earliest, latest.min(slice.metadata.clock_high)));
                    each(row)?;
                }
                Err(error) => {
                    catalog.unless_damaged::<()>(slice.number, rows.bounds.span, Err(error))?;
                    dropped.push(rows.bounds.span);
                }
            }
        }
    }

    fn note_holdings(&mut self, slice: &Metadata, until: Timestamp) {
        slice.holdings.iter().for_each(|held| self.note(held.address, slice.clock_low, until));
    }

    fn note(&mut self, ip: IpAddr, from: Timestamp, to: Timestamp) {
        if ip.is_loopback() || ip.is_unspecified() {
            return;
        }
        let time = Window::through(from.min(to), from.max(to));
        let known = match self.addresses.len() < Self::MAX_ADDRESSES || self.addresses.contains_key(&ip) {
            true => self.addresses.entry(ip).or_insert(time),
            false => self.unlisted.get_or_insert(time),
        };
        *known = Window { since: known.since.min(time.since), until: known.until.max(time.until) };
    }
}

fn new_rows(slice: &Slice, copied: i64) -> u64 {
    u64::try_from(slice.metadata.last_seq - copied.max(store_wide(slice.number, 0))).unwrap_or(0)
}

/// A forwarded connection may come from anywhere, and go anywhere unless this node translates its target.
fn own_addresses(record: &Record) -> impl Iterator<Item = IpAddr> {
    let is_hop = record.direction == Direction::Forward;
    let local = Some(record.local).filter(|_| !is_hop || record.owner.identity.kind.is_contained());
    let target = Some(record.remote)
        .filter(|_| is_hop && (record.backend.is_some() || record.peer.identity.kind.is_contained()));
    [local, record.outside, target].into_iter().flatten().map(|end| end.ip)
}
