//! Takes over what the last run left.

use std::sync::Arc;
use std::time::Duration;

use podwire_model::{Change, Column, Timestamp, Window};

use crate::catalog::Catalog;
use crate::dictionary::Names;
use crate::error::Error;
use crate::in_order::InOrder;
use crate::memtable::Memtable;
use crate::metadata::{Form, Metadata};
use crate::row::Stored;
use crate::row_group::{Bounds, RowGroup};
use crate::slice::LogFile;

/// How long before a run's end a connection may have ended, and still have been waiting for its peer's name.
const WAITING: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Recovered {
    pub(crate) readable: Vec<(u32, Arc<Metadata>)>,
    /// Both as the newest readable slice has them.
    pub(crate) memtable: Memtable,
    pub(crate) parts: Vec<Bounds>,
    /// The connections that had ended, and whose peers were not confirmed.
    pub(crate) unconfirmed: Vec<Change>,
}

/// Sets aside the slices that cannot be opened.
pub(crate) fn recover(catalog: &Catalog, numbers: &[u32]) -> Result<Recovered, Error> {
    let (folder, mut recovered) = (&catalog.folder, Recovered::default());
    for &number in numbers {
        recovered.readable.extend(catalog.metadata(number)?.map(|metadata| (number, metadata)));
    }
    // A crash may have come between a file's arrival and the end of those that it was made from.
    for number in folder.numbers_with_several_files()? {
        folder.delete_sources(number)?;
    }
    if let Some((number, _)) = recovered.readable.last().filter(|(_, metadata)| metadata.form == Form::Live)
        && let Some(LogFile { log, .. }) = LogFile::open(folder, *number)?
    {
        (recovered.memtable, recovered.parts) = (Memtable::of(log.connections()?), log.parts.clone());
        recovered.unconfirmed = unconfirmed(catalog, *number, &mut recovered.memtable)?;
    }
    Ok(recovered)
}

/// A run with exporters seals its last rows without waiting. Those can be corrected again too.
fn unconfirmed(catalog: &Catalog, number: u32, memtable: &mut Memtable) -> Result<Vec<Change>, Error> {
    let waiting = memtable.connections().into_iter();
    let waiting = waiting.filter(|each| each.record.end.is_some() && each.record.peer_unresolved);
    let mut changes: Vec<_> = waiting
        .map(|each| Change { record: each.record.clone(), last_seen: each.last_seen, anchor: None })
        .collect();
    let Some(slice) = catalog.open(number)? else { return Ok(changes) };
    let window = Window { since: slice.metadata.covered - WAITING, until: Timestamp::MAX };
    let mut rows = InOrder::new(slice.sealed.into_iter().filter(|group| group.bounds.span.touches(window)));
    let mut pick = |group: &RowGroup, _: &mut Names| {
        Ok(group.texts(Stored::Record(Column::PeerUnresolved))?.rows_where(|code| code != 0))
    };
    let mut names = Names::default();
    loop {
        match rows.next(&mut names, i64::MAX, &mut pick) {
            Ok(None) => return Ok(changes),
            Ok(Some(row)) => {
                let is_last = row.is_final && !slice.metadata.corrections.superseded.contains(&row.seq);
                if is_last && row.span.touches(window) && memtable.recall(row) {
                    changes.push(Change {
                        record: row.whole_record().into_owned(),
                        last_seen: row.last_seen,
                        anchor: None,
                    });
                }
            }
            // Queries will show the gap.
            Err(Error::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
    }
}
