use std::fs;

use super::*;

/// How many inotify watches of this process are on that inode.
fn watches_on(id: u64) -> usize {
    let infos = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    let infos = infos.filter_map(|entry| fs::read_to_string(entry.path()).ok());
    infos.filter(|info| info.contains("inotify wd:") && info.contains(&format!(" ino:{id:x} "))).count()
}

#[test]
fn a_cgroup_is_learnt_unasked_and_remembered_once_it_is_gone() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let watched = Watched::start(&node);
    for round in 0..20 {
        let folder = node.cgroup_dir().join(format!("jobs{round}.slice/deep.slice/job.service"));
        fs::create_dir_all(&folder).unwrap();
        let id = inode(&folder);
        // A question about an ID that is not known yet would bring on a scan.
        wait_until("the folder to be watched", || watches_on(id) == 1);
        fs::remove_dir(&folder).unwrap();
        wait_until("the watch to be given back", || watches_on(id) == 0);
        assert_eq!(watched.owner(id), Some(Identity::named(Kind::Unit, "job.service")));
    }
}

#[test]
fn cgroups_made_while_events_overflow_are_found_unasked() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let events: usize = limit.trim().parse().unwrap();
    if events > 100_000 {
        return podwire_lab::skip("fs.inotify.max_queued_events is too high to overflow quickly");
    }
    let watched = Watched::start(&node);
    let [first, churn, last] = ["first", "churn", "last.service"].map(|name| node.cgroup_dir().join(name));
    // The watcher stalls at its next update, and reads no more events.
    let guard = watched.directory.read();
    fs::create_dir(&first).unwrap();
    for _ in 0..events / 2 + 2000 {
        fs::create_dir(&churn).unwrap();
        fs::remove_dir(&churn).unwrap();
    }
    fs::create_dir(&last).unwrap();
    drop(guard);
    wait_until("the folder to be watched", || watches_on(inode(&last)) == 1);
    assert_eq!(watched.owner(inode(&last)).unwrap().name.unwrap(), "last.service");
}

#[test]
fn a_cgroup_outside_the_tree_settles_as_unknown() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let watched = Watched::start(&node);
    assert_eq!(watched.owner(inode(lab.outside().cgroup_dir())).unwrap().kind, Kind::Unknown);
}

#[test]
fn paths_are_read_from_the_mount_when_only_a_part_is_watched() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let inner = node.in_cgroup("kubepods/pod1234/inner");
    let watched = Watched::with_cgroups(&node, inner.cgroup_dir());
    let owner = watched.directory.read().cgroup(inode(inner.cgroup_dir()), now()).into_inner().unwrap();
    assert_eq!(owner.uid.as_deref(), Some("1234"));
}

#[test]
fn processes_are_listed_with_their_cgroups() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let unit = node.in_cgroup("system.slice/sleeper.service");
    let sleeper = unit.spawn("sleep", &["600"]);
    let tree = CgroupTree::find(Some(node.cgroup_dir())).unwrap();
    let expected = (sleeper.pid(), inode(unit.cgroup_dir()));
    wait_until("the process to enter its cgroup", || tree.processes().contains(&expected));
    assert!(tree.processes().iter().all(|(pid, _)| *pid != std::process::id()));
}

#[test]
fn dropping_the_watchers_gives_back_every_watch() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut watched = Watched::start(&node);
    let root = inode(node.cgroup_dir());
    wait_until("the tree to be watched", || watches_on(root) == 1);
    watched.watchers.take();
    wait_until("the watcher to end", || watches_on(root) == 0);
}
