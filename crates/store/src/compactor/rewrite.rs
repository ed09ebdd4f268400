//! The ways in which a slice is rewritten. Each reads it and makes a draft of its successor.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashMap;
use podwire_model::{Column, Counts, Value};

use super::plan::Share;
use crate::bucket;
use crate::catalog::Catalog;
use crate::connection::Span;
use crate::corrector::Corrector;
use crate::dictionary::Names;
use crate::error::{Context, Error};
use crate::evicted::{Detail, Rollup, Summary, SummaryBuilder};
use crate::in_order::InOrder;
use crate::metadata::{Form, Metadata};
use crate::row::{Row, Stored};
use crate::slice::Slice;
use crate::snapshot::CancelCheck;
use crate::table::{Draft, class};

/// A summary ends with its minute, once it has this many rows. Ports are soon used again, so a
/// longer one would match every question.
const ROWS_IN_A_SUMMARY: usize = 256;
/// What a row group takes, whatever its rows.
const GROUP_BYTES: u64 = 6000;

pub(super) struct Rewrite<'a> {
    slice: Slice,
    metadata: Metadata,
    draft: Draft,
    names: Names,
    catalog: &'a Catalog,
    check: CancelCheck<'a>,
}

impl<'a> Rewrite<'a> {
    pub(super) fn new(slice: Slice, catalog: &'a Catalog, check: CancelCheck<'a>) -> Result<Self, Error> {
        let (metadata, draft, names) = (Metadata::clone(&slice.metadata), Draft::default(), Names::default());
        let mut rewrite = Self { slice, metadata, draft, names, catalog, check };
        rewrite.draft.summaries = rewrite.or_dropped(rewrite.slice.summaries(), rewrite.metadata.reach())?;
        rewrite.draft.rollups = rewrite.or_dropped(rewrite.slice.rollups(), rewrite.metadata.span)?;
        Ok(rewrite)
    }

    /// Whether the draft lacks what could not be read.
    pub(super) fn has_met_damage(&self) -> bool {
        self.metadata.dropped.len() > self.slice.metadata.dropped.len()
    }

    pub(super) fn finish(self) -> Result<(Vec<u8>, Form), Error> {
        let form = self.metadata.form;
        Ok((self.draft.finish(self.metadata).during("rewrite", self.slice.source.path())?, form))
    }

    pub(super) fn copy(&mut self) -> Result<(), Error> {
        self.each_row(|row, draft| draft.push(row))
    }

    /// Each row gets the latest names of its connection, the next slice's included. Its counts then add
    /// to the right group with no need to join it to the connection's other rows.
    pub(super) fn pack(&mut self) -> Result<(), Error> {
        let catalog = self.catalog;
        let next = catalog.open(self.slice.number + 1)?.filter(|next| next.metadata.form == Form::Live);
        let mut corrections = mem::take(&mut self.metadata.corrections);
        next.iter().for_each(|next| corrections.add(&next.metadata.corrections));
        let mut corrector = Corrector::new(corrections);
        if !corrector.is_needless() {
            next.iter()
                .chain([&self.slice])
                .try_for_each(|slice| corrector.learn(catalog, slice, &mut self.names))?;
        }
        self.metadata.form = self.metadata.form.max(Form::Packed);
        self.each_row(|row, draft| draft.push(&corrector.apply(row)))
    }

    /// Merges each connection's rows of one hour into the last of them.
    pub(super) fn compact(&mut self) -> Result<(), Error> {
        let key = |row: &Row| (row.record.id, bucket::hour(row.last_seen));
        let mut merged = HashMap::<_, (i64, Counts)>::default();
        self.each_row(|row, _| {
            // A connection's only row needs no entry.
            let entry = if row.is_final {
                merged.get_mut(&key(row))
            } else {
                Some(merged.entry(key(row)).or_default())
            };
            if let Some((last, counts)) = entry {
                *last = row.seq;
                *counts += row.counts();
            }
            Ok(())
        })?;
        self.metadata.form = Form::Compacted;
        self.each_row(|row, draft| match merged.get(&key(row)) {
            Some(&(last, counts)) if last == row.seq && (row.is_final || counts != Counts::default()) => {
                let mut row = row.clone();
                row.whole = row.whole.or(row.record.counts).filter(|whole| row.is_final && *whole != counts);
                row.record.counts =
                    Some(counts).filter(|_| counts != Counts::default() || row.record.counts.is_some());
                draft.push(&row)
            }
            Some(&(last, _)) if last >= row.seq => Ok(()),
            _ => draft.push(row),
        })
    }

    /// Replaces the rows of the tenants to `evict` with summaries and a rollup. Of those to `fade` it keeps the
    /// least: one small summary, and a rollup with no ports or addresses.
    pub(super) fn shrink(&mut self, evict: &[String], fade: &[String]) -> Result<(), Error> {
        let new = |tenant: &String| {
            (Rollup::new(tenant.clone(), Detail::Addresses, None, Vec::new()), 0, BTreeMap::new())
        };
        let mut evicted: BTreeMap<_, _> = evict.iter().map(|tenant| (tenant.clone(), new(tenant))).collect();
        self.each_row(|row, draft| {
            let tenant = row.record.owner.identity.tenant();
            let Some((rollup, rows, summaries)) = evicted.get_mut(&tenant) else { return draft.push(row) };
            *rows += 1;
            rollup.add(row);
            let summary = summaries.entry(class(row)).or_insert_with(SummaryBuilder::new);
            if !row.is_final {
                summary.add_time(row.span);
                return Ok(());
            }
            if summary.rows >= ROWS_IN_A_SUMMARY
                && bucket::of(row.span.latest) > bucket::of(summary.span.latest)
            {
                draft.summaries.push(mem::replace(summary, SummaryBuilder::new()).finish(Some(&tenant)));
            }
            summary.add(&row.record, row.span);
            Ok(())
        })?;
        let Draft { summaries, rollups, .. } = &mut self.draft;
        for (tenant, (mut rollup, rows, last)) in evicted {
            summaries.extend(last.into_values().map(|summary| summary.finish(Some(&tenant))));
            let spans =
                summaries.iter().filter(|it| it.tenant.as_ref() == Some(&tenant)).map(|summary| summary.span);
            self.metadata.evictions.extend(spans.reduce(Span::joined).map(|span| (tenant, span)));
            rollup.fit_to(rows);
            rollups.push(rollup);
        }
        for tenant in fade {
            let faded: Vec<_> =
                summaries.extract_if(.., |summary| summary.tenant.as_ref() == Some(tenant)).collect();
            summaries.extend((!faded.is_empty()).then(|| Summary::faded(tenant, &faded)));
            for rollup in rollups.iter_mut().filter(|rollup| rollup.tenant == *tenant) {
                while rollup.detail > Detail::Parties && rollup.coarsen() {}
            }
        }
        Ok(())
    }

    /// Of a file of `bytes`. Tenants share its row groups, so each is held to have paid by its number of rows.
    pub(super) fn shares(&mut self, bytes: u64) -> Result<Vec<Share>, Error> {
        let mut tenants = BTreeMap::<String, (u64, u64)>::new();
        for group in self.slice.sealed.clone() {
            let counted = group.open().and_then(|group| {
                let (owners, mut start) = (group.texts(Stored::Record(Column::Owner))?, 0);
                for run in owners.runs() {
                    if let Value::Party(owner) = &*group.checked(owners.value(run.code, &mut self.names))? {
                        tenants.entry(owner.identity.tenant()).or_default().0 += u64::from(run.end - start);
                    }
                    start = run.end;
                }
                Ok(())
            });
            self.or_dropped(counted, group.bounds.span)?;
        }
        for summary in &self.draft.summaries {
            summary
                .tenant
                .iter()
                .for_each(|tenant| tenants.entry(tenant.clone()).or_default().1 += summary.spare_bytes());
        }
        let (all_rows, traces) = tenants.values().fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
        let in_rows = bytes.saturating_sub(traces + GROUP_BYTES * self.slice.sealed.len() as u64).max(1);
        let share = |(tenant, (rows, traces)): (String, (u64, u64))| Share {
            tenant,
            rows: (rows * in_rows).div_ceil(all_rows.max(1)),
            traces,
        };
        Ok(tenants.into_iter().map(share).collect())
    }

    fn each_row(
        &mut self,
        mut each: impl FnMut(&Row, &mut Draft) -> parquet::errors::Result<()>,
    ) -> Result<(), Error> {
        let mut rows = InOrder::new(self.slice.sealed.iter().cloned());
        loop {
            (self.check)()?;
            match rows.next_row(&mut self.names) {
                Ok(Some(row)) => each(row, &mut self.draft).during("rewrite", self.slice.source.path())?,
                Ok(None) => return Ok(()),
                Err(error) => self.or_dropped(Err(error), rows.bounds.span)?,
            }
        }
    }

    fn or_dropped<T: Default>(&mut self, read: Result<T, Error>, span: Span) -> Result<T, Error> {
        let read = self.catalog.unless_damaged(self.slice.number, span, read)?;
        self.metadata.dropped.extend(read.is_none().then_some(span));
        Ok(read.unwrap_or_default())
    }
}
