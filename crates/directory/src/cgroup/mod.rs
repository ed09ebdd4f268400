//! The cgroup2 file system as a source.

mod mirror;
mod tree;
mod waker;
mod watcher;

pub use tree::CgroupTree;
pub(crate) use waker::Waker;
pub(crate) use watcher::spawn;
