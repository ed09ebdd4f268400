//! What a slice says about itself. Every query reads this of every slice, so it is small.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use podwire_model::{FlowId, Gap, Timestamp};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::connection::Span;
use crate::coverage::IN_FLIGHT;
use crate::error::{Context, Error, Malformed};
use crate::holdings::Held;
use crate::{frame, gaps};

/// The version of the folder and of each file.
pub(crate) const FORMAT: u32 = 2;

/// The stages of a slice's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Form {
    /// As the writer left it: a log, and the parts that its checkpoints made.
    Live,
    /// The same rows in one file, with their corrections made.
    Packed,
    /// One row for each connection and hour.
    Compacted,
}

/// What a commit is the last of. The log has their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Ending {
    Nothing = 0,
    Slice = 1,
    Run = 2,
}

/// The store-wide sequence number of a slice's row. Slice numbers are never used twice, so it
/// rises even where a slice is lost.
pub(crate) fn store_wide(slice: u32, seq: i64) -> i64 {
    (i64::from(slice) << 32) | seq
}

pub(crate) fn slice_of(seq: i64) -> u32 {
    (seq >> 32) as u32
}

/// Ages are milliseconds on the store's own clock, which steps of the wall clock do not move.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub(crate) form: Form,
    /// When the slice was made.
    pub(crate) began: Timestamp,
    /// The time of its last commit.
    pub(crate) covered: Timestamp,
    /// The earliest and the latest time of any of its commits.
    pub(crate) clock_low: Timestamp,
    pub(crate) clock_high: Timestamp,
    pub(crate) age_began: i64,
    pub(crate) age: i64,
    pub(crate) commits: i64,
    /// Any but the newest slice whose last commit ended nothing has lost its end.
    pub(crate) ended: Ending,
    /// Its log has been read up to a damaged frame.
    #[serde(skip)]
    pub(crate) is_damaged: bool,
    /// Which connections were open at its last checkpoint is lost.
    pub(crate) has_lost_the_open: bool,
    /// The number of its last sealed row.
    pub(crate) last_seq: i64,
    /// Holds the spans of all its sealed rows.
    pub(crate) span: Span,
    /// None of them has counts, or ends, before this.
    pub(crate) counted_from: Timestamp,
    /// No connection that has been open since its last checkpoint began before this.
    pub(crate) open_since: Timestamp,
    pub(crate) gaps: Vec<Gap>,
    /// The times of rows that could not be read when it was packed.
    pub(crate) dropped: Vec<Span>,
    /// For the first slice of a folder that was emptied, when the history before it had begun.
    pub(crate) emptied_since: Option<Timestamp>,
    pub(crate) holdings: Vec<Held>,
    /// Each tenant whose rows have been evicted, with their time.
    pub(crate) evictions: BTreeMap<String, Span>,
    pub(crate) corrections: Corrections,
}

/// What has changed about sealed rows, here or in the slice before. Packing applies it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Corrections {
    /// Rows that were sealed as their connection's last, and no longer are.
    pub(crate) superseded: BTreeSet<i64>,
    /// Connections whose sealed rows have names that are not their latest.
    pub(crate) renamed: BTreeSet<FlowId>,
}

impl Corrections {
    pub(crate) fn is_empty(&self) -> bool {
        self.superseded.is_empty() && self.renamed.is_empty()
    }

    pub(crate) fn add(&mut self, more: &Self) {
        self.superseded.extend(&more.superseded);
        self.renamed.extend(&more.renamed);
    }
}

/// What a commit adds to the metadata.
pub(crate) struct Commit {
    pub(crate) now: Timestamp,
    pub(crate) age: i64,
    pub(crate) ends: Ending,
    pub(crate) open_since: Timestamp,
    pub(crate) rows: u32,
    pub(crate) span: Span,
    pub(crate) counted_from: Timestamp,
    pub(crate) notes: Option<Notes>,
}

/// The part of a commit that is seldom there.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Notes {
    pub(crate) gaps: Vec<Gap>,
    /// All of the slice's, if they have changed.
    pub(crate) holdings: Option<Vec<Held>>,
    pub(crate) corrections: Corrections,
}

impl Notes {
    pub(crate) fn is_empty(&self) -> bool {
        self.gaps.is_empty() && self.holdings.is_none() && self.corrections.is_empty()
    }
}

impl Metadata {
    pub(crate) fn new(number: u32, began: Timestamp, age: i64) -> Self {
        Self {
            form: Form::Live,
            began,
            covered: began,
            clock_low: began,
            clock_high: began,
            age_began: age,
            age,
            commits: 0,
            ended: Ending::Nothing,
            is_damaged: false,
            has_lost_the_open: false,
            last_seq: store_wide(number, 0),
            span: Span::EMPTY,
            counted_from: Timestamp::MAX,
            open_since: Timestamp::MAX,
            gaps: Vec::new(),
            dropped: Vec::new(),
            emptied_since: None,
            holdings: Vec::new(),
            evictions: BTreeMap::new(),
            corrections: Corrections::default(),
        }
    }

    /// The writer and the log's readers both call this, and so agree.
    pub(crate) fn apply(&mut self, commit: Commit) {
        let Commit { now, age, ends, open_since, rows, span, counted_from, notes } = commit;
        (self.covered, self.age, self.ended) = (now, age, ends);
        (self.clock_low, self.clock_high) = (self.clock_low.min(now), self.clock_high.max(now));
        self.open_since = self.open_since.min(open_since);
        self.commits = self.commits.wrapping_add(1);
        self.last_seq = self.last_seq.wrapping_add(rows.into());
        (self.span, self.counted_from) = (self.span.joined(span), self.counted_from.min(counted_from));
        if let Some(Notes { gaps, holdings, corrections }) = notes {
            gaps.iter().for_each(|gap| gaps::store(&mut self.gaps, gap));
            holdings.into_iter().for_each(|holdings| self.holdings = holdings);
            self.corrections.add(&corrections);
        }
    }

    /// Whether it may have counts on both sides of `edge`.
    pub(crate) fn is_cut_at(&self, edge: Timestamp) -> bool {
        self.counted_from < edge && edge <= self.span.latest
    }

    /// Holds every connection that it knows of.
    pub(crate) fn reach(&self) -> Span {
        self.span.with(self.covered).with(self.open_since.min(self.covered))
    }

    /// Notes that its log is lost from the checkpoint on.
    pub(crate) fn lose_the_open(&mut self) {
        (self.is_damaged, self.ended, self.has_lost_the_open) = (true, Ending::Nothing, true);
    }

    /// The times of what it has lost to damage. Connections that began before it are known to the slice before.
    pub(crate) fn damage(&self) -> impl Iterator<Item = Gap> {
        let open = Span::at(self.covered).with(self.open_since.max(self.began - IN_FLIGHT).min(self.covered));
        self.dropped.iter().copied().chain(self.has_lost_the_open.then_some(open)).map(gaps::damaged)
    }

    pub(crate) fn eviction_gaps(&self) -> impl Iterator<Item = Gap> {
        self.evictions.iter().map(|(tenant, span)| Gap::evicted(tenant, span.earliest, span.latest))
    }
}

/// A file's first frame, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Versioned<T> {
    pub(crate) format: u32,
    pub(crate) header: T,
}

impl<T: Serialize + DeserializeOwned> Versioned<T> {
    pub(crate) fn put(header: &T, bytes: &mut Vec<u8>) {
        frame::put(bytes, &serde_json::to_vec(&Versioned { format: FORMAT, header }).unwrap_or_default());
    }

    pub(crate) fn read(payload: &[u8], path: &Path) -> Result<T, Error> {
        match serde_json::from_slice::<Self>(payload) {
            Ok(Self { format: FORMAT, header }) => Ok(header),
            _ => match serde_json::from_slice::<Versioned<IgnoredAny>>(payload) {
                Ok(Versioned { format: found, .. }) if found > FORMAT => {
                    Err(Error::NewerFormat { path: path.to_owned(), found })
                }
                _ => Err(Malformed("header")).during("read", path),
            },
        }
    }
}
