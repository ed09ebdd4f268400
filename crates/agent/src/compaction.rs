//! The thread that compacts old slices, with whatever CPU the node has to spare.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use podwire_store::Compactor;

const IDLE_PAUSE: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// Below the workloads, yet not starved by them: it is what keeps a flood from evicting others' history.
const NICENESS: i32 = 5;

/// Stops the thread when it is dropped, and waits for it.
pub(crate) struct Compaction {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Compaction {
    pub(crate) fn spawn(mut compactor: Compactor) -> std::io::Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let is_stopping = stop.clone();
        let thread = thread::Builder::new().name("podwire-compact".into()).spawn(move || {
            // On Linux this applies to the calling thread alone. Without it the work is merely sooner.
            let _ = rustix::process::nice(NICENESS);
            while !is_stopping.load(Ordering::Acquire) {
                match compactor.step(&is_stopping) {
                    Ok(true) => {}
                    Ok(false) => thread::park_timeout(IDLE_PAUSE),
                    Err(_) if is_stopping.load(Ordering::Acquire) => {}
                    Err(error) => {
                        tracing::warn!("the history could not be compacted: {error}");
                        thread::park_timeout(PAUSE_AFTER_FAILURE);
                    }
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Compaction {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has already been printed.
            let _ = thread.join();
        }
    }
}
