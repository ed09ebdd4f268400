//! The newest part of a slice: a file that is only ever appended to.
//!
//! It is a series of [frames](crate::frame). The first is the [`Header`], the second has the connections that
//! were open when the log began, and each further one is a commit:
//!
//! ```text
//! checkpoint = names entry*
//! commit     = now age ending open_since notes rows [earliest latest counted_from] names sealed* entry*
//! entry      = (slot << 2 | RECORD) (anchor row) | (slot << 2 | STATE) state | (slot << 2 | CLOSED)
//! state      = last_seen earliest latest gauges has_counts counts (last_seen first_written counts)*
//! ```
//!
//! All are [varints](crate::varint), and what is nested follows its length. Times are differences from the header's
//! `covered`. A text is written once, among `names`, and then given by its code. A row is a bit for each column, and
//! the values of those that are not null. An open connection's record is written once, unless it changes, so a
//! heartbeat costs only a `state`.

mod read;
mod write;

use serde::{Deserialize, Serialize};

pub(crate) use self::read::Log;
pub(crate) use self::write::Encoder;
use crate::metadata::Metadata;
use crate::row_group::Bounds;

const RECORD: u64 = 0;
const STATE: u64 = 1;
const CLOSED: u64 = 2;
/// A commit has its rows in runs of this many, so that a query about one moment, and an exporter that has caught up,
/// decode few.
const SEALED_IN_A_GROUP: u32 = 2048;

/// Above the number of any sealed row. To a query, open connections are rows from here on, the oldest first.
pub(crate) const OPEN_SEQ: i64 = 1 << 62;

#[derive(Serialize, Deserialize)]
struct Header {
    metadata: Metadata,
    /// The slice's earlier rows, in Parquet files.
    parts: Vec<Bounds>,
    /// The names of a row's columns, in order.
    columns: Vec<String>,
}
