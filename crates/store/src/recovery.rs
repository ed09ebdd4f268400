//! Takes over what the last run left.

use crate::bucket::ALL_TIME;
use crate::error::Error;
use crate::folder::Folder;
use crate::holdings::Holdings;
use crate::ledger::Ledger;
use crate::schema::{Form, Meta};
use crate::snapshot::Search;
use crate::view::View;

pub(crate) struct Recovered {
    pub(crate) readable: Vec<(u32, Meta)>,
    /// Both as the newest readable slice has them.
    pub(crate) ledger: Ledger,
    pub(crate) holdings: Holdings,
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
                newest = Some((Ledger::of(live), view.read(|db, _| Holdings::load(db))?));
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
    let (ledger, holdings) = newest.unwrap_or_default();
    Ok(Recovered { readable, ledger, holdings })
}
