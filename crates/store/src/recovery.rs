//! Takes over what the last run left.

use std::time::Duration;

use podwire_model::{Change, Window};

use crate::bucket::ALL_TIME;
use crate::error::Error;
use crate::folder::Folder;
use crate::holdings::Holdings;
use crate::ledger::Ledger;
use crate::row::PEER_UNRESOLVED;
use crate::schema::{Form, Meta};
use crate::snapshot::Search;
use crate::view::View;

/// How long before a run's end a connection may have ended, and still have been waiting for its peer's name.
const WAITING: Duration = Duration::from_secs(60);

pub(crate) struct Recovered {
    pub(crate) readable: Vec<(u32, Meta)>,
    /// Both as the newest readable slice has them.
    pub(crate) ledger: Ledger,
    pub(crate) holdings: Holdings,
    /// The connections that had ended, and whose peers were not confirmed.
    pub(crate) unconfirmed: Vec<Change>,
}

/// Sets damaged slices aside.
pub(crate) fn recover(folder: &Folder, numbers: &[u32]) -> Result<Recovered, Error> {
    let (mut readable, mut damaged, mut newest) = (Vec::new(), Vec::new(), None);
    for &number in numbers.iter().rev() {
        let read = View::open(folder, number).and_then(|view| {
            let Some(mut view) = view else { return Ok(()) };
            if newest.is_none() {
                let everything = Search::new(ALL_TIME, &|| Ok(()));
                let live = if view.is_packed() { Vec::new() } else { view.snapshot(everything, true)?.live };
                let mut ledger = Ledger::of(live);
                let unconfirmed = unconfirmed(&mut view, &mut ledger)?;
                newest = Some((ledger, view.read(|db, _| Holdings::load(db))?, unconfirmed));
            }
            readable.push((number, view.meta));
            Ok(())
        });
        match read {
            Err(error @ Error::Damaged { .. }) => damaged.push((number, error)),
            read => read?,
        }
    }
    // Only now that no slice has turned out to be of a newer format.
    for (number, error) in damaged {
        tracing::warn!(%error, "setting a damaged slice aside");
        folder.set_aside(number)?;
    }
    for (number, _) in readable.iter().filter(|(_, meta)| meta.form != Form::Rows) {
        // A crash may have come between the packed file's arrival and this.
        folder.delete_rows(*number)?;
    }
    readable.reverse();
    let (ledger, holdings, unconfirmed) = newest.unwrap_or_default();
    Ok(Recovered { readable, ledger, holdings, unconfirmed })
}

/// A run with exporters seals its last rows without waiting. Those can be corrected again too.
fn unconfirmed(view: &mut View, ledger: &mut Ledger) -> Result<Vec<Change>, Error> {
    let waiting = ledger.connections().into_iter();
    let waiting = waiting.filter(|each| each.record.end.is_some() && each.record.peer_unresolved);
    let mut changes: Vec<_> = waiting
        .map(|each| Change { record: each.record.clone(), last_seen: each.last_seen, anchor: None })
        .collect();
    if view.is_packed() {
        return Ok(changes);
    }
    let window = Window { since: view.meta.covered - WAITING, until: ALL_TIME.until };
    let condition = &format!("flags & {PEER_UNRESOLVED}");
    let search = Search { condition, ..Search::new(window, &|| Ok(())) };
    let snapshot = view.snapshot(search, false)?;
    view.sealed(&snapshot, search, &mut |row| {
        if row.is_final && ledger.recall(row) {
            changes.push(Change { record: row.record.clone(), last_seen: row.last_seen, anchor: None });
        }
        Ok(())
    })?;
    Ok(changes)
}
