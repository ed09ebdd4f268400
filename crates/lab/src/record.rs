//! The record of what a lab made, and its removal however the owner ends.
//!
//! The owner holds a lock on the record. A watchdog waits for that lock and then removes the lab, so a normal
//! end, a panic and a SIGKILL take one path. If the watchdog is killed too, the next lab does its work.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Once;

use crate::cgroup::Cgroup;
use crate::{Must, tools};

/// Only root can write here, so nobody else can choose what gets removed.
const RECORDS: &str = "/run/podwire-lab";

pub(crate) struct Record {
    dir: PathBuf,
    lock: File,
    watchdog: Child,
}

impl Record {
    /// Records `cgroup` as the lab's own. Call this before making it.
    pub(crate) fn create(name: &str, cgroup: &Cgroup) -> Self {
        static REAP: Once = Once::new();
        REAP.call_once(reap_abandoned);

        let dir = Path::new(RECORDS).join(name);
        fs::create_dir_all(&dir).must(format_args!("make {}", dir.display()));
        let lock = File::open(&dir).must("open its record");
        lock.lock().must("lock its record");
        // Reapers pass over a record without this file, so none can take it before it is locked.
        let list: String = cgroup.dirs().map(|dir| format!("{}\n", dir.display())).collect();
        fs::write(dir.join("cgroups"), list).must("record its cgroups");
        let watchdog = reaper(&dir).must("start its watchdog");
        Self { dir, lock, watchdog }
    }

    /// A folder that is removed with the lab.
    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn watchdog_pid(&self) -> u32 {
        self.watchdog.id()
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
        let _ = self.watchdog.wait();
        if self.dir.exists() {
            let _ = reaper(&self.dir).and_then(|mut reaper| reaper.wait());
        }
        if self.dir.exists() {
            let _ = writeln!(std::io::stderr(), "the lab in {} could not be removed", self.dir.display());
        }
    }
}

fn reap_abandoned() {
    for entry in fs::read_dir(RECORDS).into_iter().flatten().flatten() {
        let dir = entry.path();
        let is_free = || File::open(&dir).is_ok_and(|file| file.try_lock().is_ok() && file.unlock().is_ok());
        if dir.join("cgroups").exists() && is_free() {
            let _ = reaper(&dir).and_then(|mut reaper| reaper.wait());
        }
    }
}

/// In a session of its own, where a Ctrl-C or a hang-up that is meant for the owner does not reach it.
fn reaper(record: &Path) -> std::io::Result<Child> {
    tools::script(r#"exec setsid sh -c "$1" podwire-lab-watchdog "$2""#)
        .arg(include_str!("shell/reap.sh"))
        .arg(record)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}
