//! The cgroup2 file system as a source.

mod bell;
mod mirror;
mod tree;
mod watcher;

pub(crate) use bell::Bell;
pub use tree::CgroupTree;
pub(crate) use watcher::spawn;
