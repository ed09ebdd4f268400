//! Tells the directory of cgroups as they come and go. It has a thread of its own, because a
//! cgroup's ID can be read only while it exists, and a busy executor would come too late.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::mirror::{Change, Mirror};
use super::{CgroupTree, Waker};
use crate::Error;
use crate::shared::{Progress, Shared, now};

const MIN_PAUSE: Duration = Duration::from_millis(200);
/// The pause after a scan is at least this many times as long as the scan.
const PAUSE_FACTOR: u32 = 10;
/// How often it looks for misses that came with no request, and scans a tree that it cannot watch.
const PERIOD: Duration = Duration::from_secs(1);

pub(crate) fn spawn(tree: CgroupTree, shared: &Arc<Shared>) -> Result<(), Error> {
    let failed = |cause: std::io::Error| {
        Error::new(
            format!("cannot start watching {}: {cause}", tree.root().display()),
            "raise the agent's limits on open files and threads",
        )
    };
    let waker = Waker::new().map_err(failed)?;
    let origin = format!("the cgroup tree at {}", tree.root().display());
    shared.scans.send_replace(Progress { origin, ..Progress::default() });
    let watcher = Watcher { mirror: Mirror::new(tree.clone()), shared: shared.clone() };
    std::thread::Builder::new().name("cgroups".to_owned()).spawn(|| watcher.run()).map_err(failed)?;
    // The waker's presence says that there is a thread to wait for.
    let _ = shared.waker.set(waker);
    Ok(())
}

struct Watcher {
    mirror: Mirror,
    shared: Arc<Shared>,
}

impl Watcher {
    fn run(mut self) {
        let shared = self.shared.clone();
        let waker = shared.waker.wait();
        let mut scan_due = true;
        let mut rested = Instant::now();
        loop {
            waker.silence();
            if waker.is_stopped() {
                return;
            }
            let began = Instant::now();
            scan_due |= self.follow_changes();
            scan_due |= shared.read().take_cgroup_miss();
            scan_due |= !self.mirror.is_complete() && began >= rested + PERIOD;
            if scan_due && began >= rested {
                self.scan();
                scan_due = false;
                rested = Instant::now() + (began.elapsed() * PAUSE_FACTOR).max(MIN_PAUSE);
            }
            if scan_due {
                self.sleep(waker, rested.saturating_duration_since(Instant::now()));
            } else {
                shared.scans.send_modify(|progress| progress.began = Some(began));
                self.sleep(waker, PERIOD);
            }
        }
    }

    /// Returns whether events were lost.
    fn follow_changes(&mut self) -> bool {
        let changes = self.mirror.changes();
        if changes.is_empty() {
            return false;
        }
        let pods_changed = self.shared.update(|directory, now| {
            changes.iter().fold(false, |changed, change| match change {
                Change::Created { id, path } => directory.cgroup_created(*id, path, now) | changed,
                Change::Removed { id } => directory.cgroup_removed(*id, now) | changed,
                Change::Lost => changed,
            })
        });
        self.announce(pods_changed);
        changes.iter().any(|change| matches!(change, Change::Lost))
    }

    fn scan(&mut self) {
        let began = now();
        let found = self.mirror.scan();
        let status = self.mirror.status();
        let pods_changed = self.shared.update(|directory, now| {
            directory.set_cgroup_status(status);
            directory.cgroups_scanned(began.min(now), found.iter().map(|(id, path)| (*id, path.as_str())))
        });
        self.announce(pods_changed);
    }

    fn announce(&self, pods_changed: bool) {
        self.shared.workloads_wanted.send_replace(());
        if pods_changed {
            self.shared.pod_cgroups_changed.notify_one();
        }
    }

    fn sleep(&self, waker: &Waker, at_most: Duration) {
        let mut waited = vec![PollFd::new(waker, PollFlags::IN)];
        waited.extend(self.mirror.inotify().map(|inotify| PollFd::from_borrowed_fd(inotify, PollFlags::IN)));
        // An interrupted wait is only an early turn of the loop.
        let _ = poll(&mut waited, Some(&Timespec::try_from(at_most).unwrap_or_default()));
    }
}
