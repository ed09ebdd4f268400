//! A fleet's history in ClickHouse: its schema, the exporter that fills it, and the queries over it.
//! `docs/clickhouse.md` has the reference.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod archive;
mod inserter;
mod native;
mod notes;
mod schema;
mod server;
mod sql;
mod storage;
mod tables;

use std::path::PathBuf;

pub use podwire_export::Failure;
use podwire_export::{HttpUrl, Secret};

pub use crate::archive::{Answers, Archive, Listing, NodeCoverage, Survey};
pub use crate::inserter::{HISTORY_FILE, Inserter};
pub use crate::schema::schema;

/// The way to a database.
#[derive(Clone, Debug)]
pub struct Settings {
    pub url: HttpUrl,
    pub password: Secret,
    pub ca: Option<PathBuf>,
}
