//! One cgroup path, across the hierarchies that a host uses.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Must, tools};

#[derive(Clone, Debug)]
pub(crate) struct Cgroup {
    v2: PathBuf,
    /// Each v1 hierarchy's controllers, as `/proc/self/cgroup` lists them, and the directory there.
    v1: Vec<(String, PathBuf)>,
}

impl Cgroup {
    /// The calling process's cgroup. Labs go below it, so that its limits hold for them.
    pub(crate) fn own() -> Option<Self> {
        let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let (v2, v1): (Vec<_>, Vec<_>) = memberships
            .lines()
            .filter_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let dir = mounts.lines().rev().find_map(|mount| locate(mount, controllers, path))?;
                Some((controllers.to_owned(), dir))
            })
            .partition(|(controllers, _)| controllers.is_empty());
        Some(Self { v2: v2.into_iter().next()?.1, v1 })
    }

    /// The cgroup2 directory.
    pub(crate) fn dir(&self) -> &Path {
        &self.v2
    }

    pub(crate) fn dirs(&self) -> impl Iterator<Item = &Path> {
        [self.dir()].into_iter().chain(self.v1.iter().map(|(_, dir)| dir.as_path()))
    }

    pub(crate) fn v1_controllers(&self) -> impl Iterator<Item = &str> {
        self.v1.iter().map(|(controllers, _)| controllers.as_str())
    }

    pub(crate) fn without_v1(&self) -> Self {
        Self { v2: self.v2.clone(), v1: Vec::new() }
    }

    pub(crate) fn child(&self, path: &str) -> Self {
        assert!(path.split('/').all(|part| part != ".."), "the cgroup {path} would lie outside the lab");
        let path = path.trim_start_matches('/');
        let v1 = self.v1.iter().map(|(controllers, dir)| (controllers.clone(), dir.join(path))).collect();
        Self { v2: self.v2.join(path), v1 }
    }

    pub(crate) fn created(self) -> Self {
        self.dirs().for_each(create);
        self
    }

    /// A command whose arguments are the program to become, once inside this cgroup.
    pub(crate) fn enter(&self) -> Command {
        let mut command = tools::script(include_str!("shell/enter.sh"));
        command.args(self.dirs()).arg("--");
        command
    }

    /// Kills the processes that are directly in this cgroup, and waits until they have left it.
    pub(crate) fn kill(&self) {
        crate::wait_until(&format!("{} to empty", self.v2.display()), || {
            let listed = fs::read_to_string(self.v2.join("cgroup.procs")).unwrap_or_default();
            for pid in listed.lines().filter_map(|pid| rustix::process::Pid::from_raw(pid.parse().ok()?)) {
                // It may have just exited.
                let _ = rustix::process::kill_process(pid, crate::Signal::KILL);
            }
            listed.is_empty()
        });
    }

    /// Removes the directories that are empty. The end of the lab takes the rest.
    pub(crate) fn remove(&self) {
        for dir in self.dirs() {
            let _ = fs::remove_dir(dir);
        }
    }
}

fn create(dir: &Path) {
    let Some(parent) = dir.parent().filter(|_| !dir.exists()) else { return };
    create(parent);
    fs::create_dir_all(dir).must(format_args!("make the cgroup {}", dir.display()));
    // A new v1 cpuset is empty, and takes no process until it is filled.
    if dir.join("tasks").exists() {
        for file in ["cpuset.cpus", "cpuset.mems"] {
            if let Ok(inherited) = fs::read(parent.join(file)) {
                fs::write(dir.join(file), inherited).must(format_args!("fill {file} in {}", dir.display()));
            }
        }
    }
}

/// The directory of the cgroup `path`, if this line of `mountinfo` mounts the hierarchy of `controllers`.
fn locate(mount: &str, controllers: &str, path: &str) -> Option<PathBuf> {
    let (place, filesystem) = mount.split_once(" - ")?;
    let mut place = place.split(' ').skip(3);
    let (root, mount_point) = (place.next()?, place.next()?);
    let mut filesystem = filesystem.split(' ');
    let matches = match (filesystem.next()?, filesystem.nth(1)?) {
        ("cgroup2", _) => controllers.is_empty(),
        ("cgroup", options) => controllers.split(',').all(|name| options.split(',').any(|o| o == name)),
        _ => false,
    };
    let below = Path::new(path).strip_prefix(root).ok()?;
    matches.then(|| Path::new(mount_point).join(below))
}
