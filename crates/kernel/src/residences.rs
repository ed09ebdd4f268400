//! Finds out whose some network namespaces are.

use std::collections::HashMap;
use std::fs;
use std::num::NonZeroU64;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use podwire_model::survey::Residence;

use crate::{Error, Namespace};

/// Of the `wanted` namespaces, by cookie, those that some of `processes` are in. Each of those is a pid and a
/// cgroup id. Also returns why any namespace could not be entered.
pub fn residences(wanted: &[NonZeroU64], processes: &[(u32, u64)]) -> (Vec<Residence>, Option<Error>) {
    let mut residents = HashMap::<u64, (PathBuf, Vec<u64>)>::new();
    for (pid, cgroup) in processes {
        let path = PathBuf::from(format!("/proc/{pid}/ns/net"));
        if let Ok(namespace) = fs::metadata(&path) {
            residents.entry(namespace.ino()).or_insert((path, Vec::new())).1.push(*cgroup);
        }
    }
    let visit = |(inode, (path, mut cgroups)): (u64, (PathBuf, Vec<u64>))| {
        // The pid may be another process's by now.
        let Some(mut namespace) = Namespace::open(&path)?.filter(|it| it.id().inode == inode) else {
            return Ok(None);
        };
        let Some(netns) = namespace.id().cookie.and_then(NonZeroU64::new).filter(|it| wanted.contains(it))
        else {
            return Ok(None);
        };
        cgroups.dedup();
        let addresses = namespace.links().addresses()?.iter().map(|address| address.net.addr()).collect();
        Ok(Some(Residence { netns, addresses, cgroups }))
    };
    let mut trouble = None;
    let visited =
        residents.into_iter().map(visit).filter_map(|it| it.map_err(|error| trouble = Some(error)).ok()?);
    (visited.collect(), trouble)
}
