//! Histories in object storage. Each agent keeps a copy of its own there, and a hub or a command reads those of the
//! nodes that cannot answer. `docs/bucket.md` has the layout.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod blocks;
mod bucket;
mod history;
mod layout;
mod manifest;
mod sweep;
mod uploader;

pub use bucket::Bucket;
pub use history::History;
pub use layout::Listed;
pub use podwire_export::{BucketUrl, Failure};
pub use uploader::Uploader;
