//! A thread that waits on one descriptor, and ends with its owner.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::BorrowedFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) struct Worker(Option<(PipeWriter, JoinHandle<()>)>);

/// How a worker waits.
pub(crate) struct Waiter(PipeReader);

impl Worker {
    pub(crate) fn spawn(name: &str, work: impl FnOnce(&Waiter) + Send + 'static) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || work(&Waiter(stopped)))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Waiter {
    /// Waits for `readable`, or for the time to pass. Returns false once the worker is to stop.
    pub(crate) fn wait(&self, readable: Option<BorrowedFd<'_>>, at_most: Duration) -> bool {
        let mut waited = vec![PollFd::new(&self.0, PollFlags::IN)];
        waited.extend(readable.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        // An interrupted wait is only an early turn of the caller's loop.
        let _ = poll(&mut waited, Some(&Timespec::try_from(at_most).unwrap_or_default()));
        waited[0].revents().is_empty()
    }
}
