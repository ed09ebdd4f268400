//! Conntrack, for async callers. An exact request takes microseconds and is made in place. Whatever reads the
//! whole table runs on a thread of its own.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use podwire_kernel::conntrack::Conntrack;
use podwire_model::nat::Source;
use podwire_model::{Timestamp, Tuple};
use tokio::sync::{mpsc, oneshot};

use crate::sighting::Sighting;
use crate::{Error, ErrorKind};

/// Further callers wait for room, within their deadlines.
const QUEUE: usize = 1024;
const MIN_ZONE_PAUSE: Duration = Duration::from_secs(1);
/// However many calls miss, looking for zones takes at most this part of a core.
const ZONE_PAUSE_PER_LISTING: u32 = 20;

type Found = Result<Option<Sighting>, Error>;
type Request = (Tuple, oneshot::Sender<Found>);

pub(crate) struct Table {
    default_zone: Option<Mutex<Conntrack>>,
    /// The thread ends when this is dropped.
    reader: mpsc::Sender<Request>,
}

enum Reader {
    Zones { table: Conntrack, due: Instant },
    File(PathBuf),
}

impl Table {
    pub(crate) fn open(file: Option<PathBuf>) -> Result<Self, Error> {
        let netlink = || Conntrack::for_lookups().map_err(netlink_failed);
        let (default_zone, mut reader) = match file {
            Some(path) => (None, Reader::File(path)),
            None => (Some(netlink()?.into()), Reader::Zones { table: netlink()?, due: Instant::now() }),
        };
        let (sender, mut requests) = mpsc::channel(QUEUE);
        let serve = move || {
            let mut batch = Vec::new();
            while requests.blocking_recv_many(&mut batch, QUEUE) > 0 {
                reader.answer(std::mem::take(&mut batch));
            }
        };
        std::thread::Builder::new()
            .name("podwire-whois".to_owned())
            .spawn(serve)
            .map_err(|cause| unavailable(format!("cannot start a thread to read conntrack: {cause}")))?;
        Ok(Self { default_zone, reader: sender })
    }

    /// The entry that has `tuple` in either direction, as of some time during this call.
    pub(crate) async fn find(&self, tuple: Tuple) -> Found {
        if let Some(table) = &self.default_zone
            && let Some(sighting) = ask_kernel(&mut table.lock(), tuple)?
            && !sighting.entry.progress.closed
        {
            return Ok(Some(sighting));
        }
        let (sender, answer) = oneshot::channel();
        // A failure drops the sender, and so shows below.
        let _ = self.reader.send((tuple, sender)).await;
        answer
            .await
            .map_err(|_| unavailable("the thread that reads conntrack has ended; open a new resolver"))?
    }
}

impl Reader {
    fn answer(&mut self, mut batch: Vec<Request>) {
        batch.retain(|(_, caller)| !caller.is_closed());
        if batch.is_empty() {
            return;
        }
        match self {
            Self::Zones { table, due } => {
                for (tuple, caller) in batch {
                    let _ = caller.send(search_zones(table, due, tuple));
                }
            }
            Self::File(path) => {
                let mut reading = read(path);
                for (tuple, caller) in batch {
                    let found = reading.as_mut().map(|(table, from, to)| {
                        table.find(tuple).ok().flatten().map(|entry| Sighting { entry, from: *from, to: *to })
                    });
                    let _ = caller.send(found.map_err(|error| error.clone()));
                }
            }
        }
    }
}

fn ask_kernel(table: &mut Conntrack, tuple: Tuple) -> Found {
    let from = now();
    Ok(table.find(tuple).map_err(netlink_failed)?.map(|entry| Sighting { entry, from, to: now() }))
}

fn search_zones(table: &mut Conntrack, due: &mut Instant, tuple: Tuple) -> Found {
    let (found, began) = (ask_kernel(table, tuple)?, Instant::now());
    if found.is_some() || began < *due {
        return Ok(found);
    }
    let learnt = table.learn_zones();
    *due = Instant::now() + MIN_ZONE_PAUSE.max(began.elapsed() * ZONE_PAUSE_PER_LISTING);
    learnt.map_err(netlink_failed)?;
    ask_kernel(table, tuple)
}

/// The file's table, and the times between which it was true.
fn read(path: &Path) -> Result<(Conntrack, Timestamp, Timestamp), Error> {
    // The kernel's own file has no size, and is written as it is read.
    let copied = path.metadata().ok().filter(|file| file.len() > 0).and_then(|file| file.modified().ok());
    let from = now();
    let table = Conntrack::from_file(path.to_owned()).map_err(|cause| {
        unavailable(format!("{cause}; name another conntrack file, or none to use netlink"))
    })?;
    Ok(match copied.map(Timestamp::from) {
        Some(copied) => (table, copied.min(from), copied.min(from)),
        None => (table, from, now()),
    })
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

fn netlink_failed(cause: podwire_kernel::Error) -> Error {
    unavailable(format!(
        "{cause}; grant CAP_NET_ADMIN and load nf_conntrack_netlink, or name a conntrack file"
    ))
}

fn unavailable(message: impl ToString) -> Error {
    Error::new(ErrorKind::ConntrackUnavailable, message)
}
