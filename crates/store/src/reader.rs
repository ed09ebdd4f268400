//! Questions to the history.

use std::cell::RefCell;
use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use podwire_model::{Answer, Gap, Identity, Query, Question, Record, Scope, Timestamp, Totals, Window};

use crate::catalog::Catalog;
use crate::copy::{Copied, Files, Inventory};
use crate::error::Error;
use crate::folder::Folder;
use crate::gaps;
use crate::query::{flows, latest, totals, whois};
use crate::snapshot::Snapshot;

const LATEST_GAPS: usize = 10;

/// Called often during a query. `Break` abandons it with [`Error::Cancelled`].
pub type KeepGoing<'a> = &'a mut dyn FnMut() -> ControlFlow<()>;

/// Reads a history, beside its writer or in a copied folder. Clones share what they have learnt.
#[derive(Clone)]
pub struct Reader {
    pub(crate) catalog: Arc<Catalog>,
    /// Held by the total that is using it.
    spare_core: Option<Arc<Mutex<()>>>,
}

/// The history at a glance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub history_from: Timestamp,
    pub disk_bytes: u64,
    /// The latest ten since `history_from`, oldest first.
    pub gaps: Vec<Gap>,
}

impl Reader {
    /// Touches nothing until it is asked.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self::of(Arc::new(Catalog::new(Folder(dir.into()))))
    }

    /// Reads a copy, which errors call `name`.
    pub fn of_copy(name: impl Into<PathBuf>, inventory: Inventory, files: Arc<dyn Files>) -> Self {
        Self::of(Arc::new(Catalog::of_copy(Folder(name.into()), Copied::new(inventory, files))))
    }

    pub(crate) fn of(catalog: Arc<Catalog>) -> Self {
        Self { catalog, spare_core: None }
    }

    /// Lets one large total at a time use a second thread.
    #[must_use]
    pub fn with_a_spare_core(self) -> Self {
        Self { spare_core: Some(Arc::default()), ..self }
    }

    /// Whose connection was this? A question without a time is about the end of the history.
    pub fn whois(&self, question: &Question, scope: &Scope, keep_going: KeepGoing) -> Result<Answer, Error> {
        let mut only = None;
        self.whois_many(&[*question], scope, keep_going, &mut |_, answer| only = Some(answer))?;
        only.ok_or(Error::Cancelled)
    }

    /// Gives each answer with its question's place, in the order of their times. Questions that are close in time
    /// share most of their cost.
    pub fn whois_many(
        &self,
        questions: &[Question],
        scope: &Scope,
        keep_going: KeepGoing,
        each: &mut dyn FnMut(usize, Answer),
    ) -> Result<(), Error> {
        whois::answer(&mut Snapshot::take(&self.catalog)?, questions, scope, &cancel_check(keep_going), each)
    }

    /// The window that [`flows`](Self::flows) and [`totals`](Self::totals) really use: whole
    /// minutes, and whole hours where the history is compacted.
    pub fn align(&self, window: Window) -> Result<Window, Error> {
        Ok(Snapshot::take(&self.catalog)?.align(window))
    }

    /// Streams one record for each connection end that lived in the aligned window and that the query selects, with
    /// its latest names and end, and its counts inside the window. They come in the order in which they ended, and then
    /// the open ones, oldest first. Now and then `each` gets `None`, so that it can break off a long search.
    /// The caller applies the order and the limit, though records that cannot be among the first may be left out.
    ///
    /// Damage is skipped and becomes a gap, so ask for [`gaps`](Self::gaps) afterwards.
    pub fn flows(
        &self,
        query: &Query,
        mut each: impl FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut snapshot = Snapshot::take(&self.catalog)?;
        let query = Query { window: snapshot.align(query.window), ..query.clone() };
        match flows::list(&mut snapshot, &query, &mut each) {
            Err(Error::Cancelled) => Ok(()),
            listed => listed,
        }
    }

    /// Adds up the same records, and what rollups have of those that were evicted.
    pub fn totals(&self, query: &Query, keep_going: KeepGoing) -> Result<Totals, Error> {
        let mut snapshot = Snapshot::take(&self.catalog)?;
        let query = Query { window: snapshot.align(query.window), ..query.clone() };
        totals::add_up(&mut snapshot, &query, self.spare_core.as_deref(), &cancel_check(keep_going))
    }

    /// The latest record whose owner is `wanted`, which is asked about once for each owner.
    pub fn latest_of(
        &self,
        wanted: &mut dyn FnMut(&Identity) -> bool,
        keep_going: KeepGoing,
    ) -> Result<Option<Record>, Error> {
        latest::find(&mut Snapshot::take(&self.catalog)?, wanted, &cancel_check(keep_going))
    }

    /// The gaps that touch `window` as given, oldest first. They include the time before the
    /// history, and the time after it when nothing is being recorded; those end at the window's edge.
    /// [`Gap::PASSING_UNSEEN`] is not among them, since it bears only on `whois`.
    pub fn gaps(&self, window: Window) -> Result<Vec<Gap>, Error> {
        let snapshot = Snapshot::take(&self.catalog)?;
        let gaps = snapshot.extent().gaps.into_iter().filter(|gap| !gap.is_passing_unseen());
        Ok(gaps::touching(gaps.chain(snapshot.evictions()).collect(), window))
    }

    /// A gap that is still going on reaches to [`Timestamp::MAX`].
    pub fn summary(&self) -> Result<Summary, Error> {
        let snapshot = Snapshot::take(&self.catalog)?;
        let extent = snapshot.extent();
        let mut gaps = gaps::merged(extent.gaps.into_iter().chain(snapshot.evictions()).collect());
        gaps.retain(|gap| gap.to >= extent.from && gap.reason != Gap::BEFORE_HISTORY);
        gaps.drain(..gaps.len().saturating_sub(LATEST_GAPS));
        let disk_bytes = self.catalog.folder.sizes().into_values().sum();
        Ok(Summary { history_from: extent.from, disk_bytes, gaps })
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reader").field(&self.catalog.folder.0).finish()
    }
}

/// The caller's check, in a form that the parts of a query can share.
fn cancel_check(keep_going: KeepGoing) -> impl Fn() -> Result<(), Error> {
    let keep_going = RefCell::new(keep_going);
    move || keep_going.borrow_mut()().continue_value().ok_or(Error::Cancelled)
}
