//! Finds the file that a process runs. Only /proc tells, and `curl` is gone long before the next round, so a thread
//! looks as soon as the process has made a socket.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::Ebpf;
use parking_lot::Mutex;
use podwire_model::Program;
use podwire_model::sockets::Row;

use crate::Error;
use crate::pieces::ring;
use crate::worker::Worker;

/// Longer than a round, and too short for a pid to be used again.
const MEMORY: Duration = Duration::from_secs(3);
/// Further processes are looked for with their rows.
const MAX_REMEMBERED: usize = 8192;

/// By pid: its file, and when that was read.
type Sightings = HashMap<u32, (Arc<str>, Instant)>;

pub(crate) struct Executables {
    early: Arc<Mutex<Sightings>>,
    _worker: Worker,
}

impl Executables {
    pub(crate) fn watch(programs: &mut Ebpf) -> Result<Self, Error> {
        let (mut pids, early) = (ring(programs, "processes")?, Arc::new(Mutex::new(HashMap::new())));
        let found = early.clone();
        let worker = Worker::spawn("podwire-exe", move |waiter| {
            while waiter.wait(Some(pids.as_fd()), Duration::from_secs(60)) {
                let next = || Some(u32::from_ne_bytes(*pids.next()?.first_chunk()?));
                for pid in std::iter::from_fn(next).take(MAX_REMEMBERED) {
                    let has_room = found.lock().len() < MAX_REMEMBERED;
                    if let Some(path) = has_room.then(|| executable(pid)).flatten() {
                        found.lock().insert(pid, (path, Instant::now()));
                    }
                }
            }
        });
        Ok(Self {
            early,
            _worker: worker.map_err(|error| Error::new("start the thread that finds programs", &error))?,
        })
    }

    pub(crate) fn of(&self, rows: &[Row]) -> HashMap<u32, Arc<str>> {
        let mut known = HashMap::new();
        for process in rows.iter().filter_map(|row| row.process) {
            known.entry(process.pid).or_insert_with(|| {
                let early = self.early.lock().get(&process.pid).map(|(path, _)| path.clone());
                early.or_else(|| executable(process.pid))
            });
        }
        self.early.lock().retain(|_, (_, at)| at.elapsed() < MEMORY);
        known.into_iter().filter_map(|(pid, path)| Some((pid, path?))).collect()
    }
}

fn executable(pid: u32) -> Option<Arc<str>> {
    std::fs::read_link(format!("/proc/{pid}/exe")).ok().map(|path| Program::exe_of(&path))
}
