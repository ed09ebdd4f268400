//! What is kept of rows that a slice does not have: summaries for `whois`, and rollups for totals.

mod bloom;
mod rollup;

use podwire_model::{Gap, Identity};

pub(crate) use self::bloom::{Bloom, Summary, SummaryBuilder};
pub(crate) use self::rollup::{Cell, Detail, Rollup};

/// Who shares the disk: each namespace, and each kind of owner that has none.
pub(crate) fn tenant(owner: &Identity) -> String {
    match &owner.namespace {
        Some(namespace) => format!("{}{namespace}", Gap::OF_NAMESPACE),
        None => format!("owners of kind {}", owner.kind),
    }
}
