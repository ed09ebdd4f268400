//! The lines of a streamed response.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use podwire_model::export::Export;
use podwire_model::{Gap, Interval, Record, Scope, Syntax, Timestamp, Total, Unplaced, Window};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// The longest that a stream stays silent, so that a client can tell a quiet agent from a stuck one.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);
/// Has the scope to which a hub narrows what it asks an agent.
pub(crate) const SCOPE_HEADER: &str = "podwire-namespaces";
/// Has the key of an [`Event::Resume`]. The response has it too if it carries on with that stream.
pub const RESUME_HEADER: &str = "podwire-resume";
/// Asks to follow from so many milliseconds ago. The response has it too, unless its server cannot do that.
pub const REPLAY_HEADER: &str = "podwire-replay-ms";
/// Asks a hub to refuse at once if it is not ready, since the client has another to try.
pub const IF_READY_HEADER: &str = "podwire-if-ready";
/// Asks for records as [`Event::Rows`], with a value of [`rows_header`]. A server may take no notice.
pub(crate) const ROWS_HEADER: &str = "podwire-rows";
/// Takes a line for each question, with the parameters of `/v1/whois`.
pub(crate) const BATCH_PATH: &str = "/v1/whois/batch";
pub(crate) const MAX_BATCH: usize = 32_768;

/// One line of a stream: an object with one key, which says what it holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Comes before a query's records or totals.
    Coverage(Coverage),
    /// Comes before the rows, for a user who may see the records of these namespaces alone.
    Namespaces(BTreeSet<String>),
    Record(Record),
    /// Only for a client that has asked for them.
    Rows(Rows),
    Total(Total),
    /// Comes before the totals that an agent gives a hub.
    Unplaced(Unplaced),
    Interval(Interval),
    Gap(Gap),
    Missed(Missed),
    /// Comes before the error with which a hub pauses a follower whose credential it cannot accept any longer.
    Resume(String),
    /// There is nothing to send yet.
    Alive {},
    /// The stream is whole. [`Events`](crate::Events) gives `None` for it.
    End {},
    /// The stream is not whole. [`Events`](crate::Events) gives an error for it.
    Error(String),
}

impl Event {
    const KEYS: [&str; 13] = [
        "coverage",
        "namespaces",
        "record",
        "rows",
        "total",
        "unplaced",
        "interval",
        "gap",
        "missed",
        "resume",
        "alive",
        "end",
        "error",
    ];

    /// Whether a line has the form of an event, with a key that is none of these.
    pub(crate) fn is_unknown(line: &[u8]) -> bool {
        let object = serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(line).unwrap_or_default();
        object.len() == 1 && object.keys().all(|key| !Self::KEYS.contains(&key.as_str()))
    }
}

/// Whole lines that the client need not parse. They follow the line of their event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rows {
    pub(crate) bytes: usize,
    /// The place in its batch of the question that they answer. Without it they are records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) question: Option<usize>,
    #[serde(skip)]
    pub text: Bytes,
}

/// The client writes the titles, so a release with other columns must not write the rows.
pub(crate) fn rows_header(syntax: Syntax) -> String {
    match syntax {
        Syntax::Json => syntax.to_string(),
        Syntax::Csv => format!("{syntax}; columns={}", Export::Csv.fields().len()),
    }
}

/// The time that a query really covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    #[serde(flatten)]
    pub window: Window,
    pub gaps: Vec<Gap>,
    /// What a query would be narrowed to. A stream has [`Event::Namespaces`] in its place.
    #[serde(default, skip_serializing_if = "Scope::is_everything")]
    pub namespaces: Scope,
}

impl Coverage {
    pub fn new(window: Window, gaps: Vec<Gap>) -> Self {
        Self { window, gaps, namespaces: Scope::EVERYTHING }
    }
}

/// What passed while a follower read too slowly, counted before its filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missed {
    pub batches: u64,
    /// Known where there are intervals on both sides of the hole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intervals: Option<u64>,
}

/// The body of a response whose status is not 200.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub(crate) error: String,
}

/// By [`REPLAY_HEADER`].
pub fn asked_replay(request: &http::HeaderMap) -> Option<Duration> {
    request
        .get(REPLAY_HEADER)?
        .to_str()
        .ok()?
        .parse::<u32>()
        .ok()
        .map(|millis| Duration::from_millis(millis.into()))
}

/// Words of the form `NAMESPACE=MILLISECONDS`. `None` for everything.
pub(crate) fn write_scope(scope: &Scope) -> Option<String> {
    let words = scope.beginnings()?.iter().map(|(name, since)| format!("{name}={}", since.millis()));
    Some(Vec::from_iter(words).join(" "))
}

/// A word that cannot be read shows nothing.
pub(crate) fn read_scope(words: &[u8]) -> Scope {
    let read = |word: &str| {
        let (name, since) = word.split_once('=')?;
        Some((name.to_owned(), Timestamp::from_millis(since.parse().ok()?)))
    };
    String::from_utf8_lossy(words).split_whitespace().filter_map(read).collect()
}
