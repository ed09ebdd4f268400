//! The history: flow records in sliced SQLite files, and the queries over them.
//!
//! One [`Writer`] owns a folder, and any number of [`Reader`]s work beside it. Nothing here reads a
//! clock or starts a thread. `docs/history.md` describes the files and the rules.
//!
//! Internal to podwire: its items may change in any release.

mod bucket;
mod connection;
mod coverage;
mod error;
mod flows;
mod folder;
mod gaps;
mod ledger;
mod names;
mod reader;
mod row;
mod schema;
mod shelf;
mod slice;
mod view;
mod writer;

pub use error::Error;
pub use reader::{Reader, Summary};
pub use shelf::Limits;
pub use writer::Writer;
