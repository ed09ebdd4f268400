//! Notices changes in a folder that may not exist yet.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

pub(super) struct Folder {
    path: PathBuf,
    /// Without one, every look counts as a change.
    inotify: Option<AsyncFd<OwnedFd>>,
    /// On the folder, or else on the nearest above it.
    watch: Option<i32>,
}

impl Folder {
    #[allow(
        deprecated,
        reason = "`AsyncFd::new` is sound for a descriptor that it owns, and its successor is unsafe"
    )]
    pub(super) fn watch(path: PathBuf) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { path, inotify: inotify.and_then(|inotify| AsyncFd::new(inotify).ok()), watch: None }
    }

    /// Whether it may have changed since the last call. Read the folder after this, and not before.
    pub(super) fn take_change(&mut self) -> bool {
        let Some(inotify) = &self.inotify else { return true };
        let mut events = [0; 4096];
        // The kernel's queue is bounded, and holds fewer than this many buffers.
        let reads = (0..4096).take_while(|_| rustix::io::read(inotify, &mut events).is_ok()).count();
        if reads == 0 && self.watch.is_some() {
            return false;
        }
        let entries =
            WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        let contents = WatchFlags::MODIFY | WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        let add = |folder: &std::path::Path| {
            inotify::add_watch(
                inotify,
                folder,
                if folder == self.path { entries | contents } else { entries },
            )
            .ok()
        };
        // The folder may be made between the look for it and the watch on its parent.
        let watch = self.path.ancestors().find_map(add).and_then(|first| {
            let second = self.path.ancestors().find_map(add);
            if second != Some(first) {
                let _ = inotify::remove_watch(inotify, first);
            }
            second
        });
        if let Some(old) = self.watch.filter(|old| Some(*old) != watch) {
            let _ = inotify::remove_watch(inotify, old);
        }
        self.watch = watch;
        true
    }

    /// Ends when [`Folder::take_change`] may have news.
    pub(super) async fn changed(&self) {
        if let Some(inotify) = &self.inotify
            && let Ok(mut ready) = inotify.readable().await
        {
            return ready.clear_ready();
        }
        std::future::pending().await
    }
}
