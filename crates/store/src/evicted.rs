//! What is kept of rows that a slice does not have: summaries for `whois`, and rollups for totals.

mod bloom;
mod rollup;

pub(crate) use self::bloom::{Bloom, Summary, SummaryBuilder};
pub(crate) use self::rollup::{Cell, Detail, Rollup};
