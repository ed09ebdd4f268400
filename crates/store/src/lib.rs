//! The history: flow records in a log and in Parquet files, and the queries over them.
//!
//! One [`Writer`] owns a folder. Its [`Compactor`] and any number of [`Reader`]s and [`Tail`]s work beside it.
//! Nothing here reads a clock or starts a thread. `docs/history.md` has the files and the rules.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod bucket;
mod buffers;
mod catalog;
pub mod checked_line;
mod chunk;
mod compactor;
mod connection;
mod copy;
mod corrector;
mod coverage;
mod dictionary;
mod error;
mod evicted;
mod extent;
mod folder;
mod format1;
mod frame;
mod gaps;
mod holdings;
mod in_order;
mod live;
mod log;
mod memtable;
mod metadata;
mod query;
mod reader;
mod recovery;
mod row;
mod row_group;
mod shelf;
mod slice;
mod snapshot;
mod table;
mod tail;
mod varint;
mod writer;

pub use compactor::Compactor;
pub use copy::{CopiedFile, Files, Inventory, Update};
pub use error::Error;
pub use holdings::Held;
pub use reader::{KeepGoing, Reader, Summary};
pub use shelf::Limits;
pub use tail::{Compacted, Portion, Sealed, Start, Tail};
pub use writer::Writer;
