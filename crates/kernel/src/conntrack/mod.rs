//! The kernel's table of connections and their translations.

mod file;
mod forget;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod line;
mod message;
mod settings;
mod socket;

use std::path::{Path, PathBuf};

pub use forget::{UdpFlow, forget_udp};
use podwire_model::Tuple;
use podwire_model::nat::{self, Event, Key, Progress, Translation};
pub use settings::{switch_on_accounting, timeouts};

use crate::{Error, read_clock};

/// Where every kernel that has conntrack in procfs shows the caller's table.
pub const PROCFS_TABLE: &str = "/proc/net/nf_conntrack";

/// The table of the caller's network namespace.
pub struct Conntrack(Source);

enum Source {
    Netlink(socket::NetlinkTable),
    File(file::FileTable),
}

/// What has happened to the table since it was last asked.
#[derive(Debug, Default)]
pub struct Changes {
    pub events: Vec<Event>,
    /// Some events were dropped. Only [`Conntrack::list`] can tell what the table holds now.
    pub lost: bool,
}

impl Conntrack {
    /// Subscribes to the table's events, and checks that look-ups are allowed.
    pub fn over_netlink() -> Result<Self, Error> {
        socket::NetlinkTable::open().map(|table| Self(Source::Netlink(table)))
    }

    /// Like [`Conntrack::over_netlink`], but it gets no events, and so costs nothing while it is idle.
    pub fn for_lookups() -> Result<Self, Error> {
        socket::NetlinkTable::without_events().map(|table| Self(Source::Netlink(table)))
    }

    /// Reads the table from a file in the form of [`PROCFS_TABLE`].
    pub fn from_file(path: PathBuf) -> Result<Self, Error> {
        file::FileTable::open(path, read_clock().monotonic).map(|table| Self(Source::File(table)))
    }

    /// The file that is read, and how many of its lines could not be understood.
    pub fn file(&self) -> Option<(&Path, usize)> {
        match &self.0 {
            Source::Netlink(_) => None,
            Source::File(table) => Some((table.path(), table.bad_lines())),
        }
    }

    /// Never waits. A file is read again only once its copy has expired.
    pub fn changes(&mut self) -> Result<Changes, Error> {
        match &mut self.0 {
            Source::Netlink(table) => table.changes(),
            Source::File(table) => table.changes(read_clock().monotonic),
        }
    }

    /// Tells the table that a connection was not found in it, so that a copy of a file is read again.
    /// What that finds comes with the next [`Conntrack::changes`].
    pub fn missed(&mut self) -> Result<(), Error> {
        match &mut self.0 {
            Source::Netlink(_) => Ok(()),
            Source::File(table) => table.read_again(read_clock().monotonic),
        }
    }

    /// The entry that has this key.
    pub fn get(&mut self, key: &Key) -> Result<Option<Translation>, Error> {
        let found = match &mut self.0 {
            Source::Netlink(table) => table.get(key)?,
            Source::File(table) => table.get(key).cloned(),
        };
        Ok(found.filter(|entry| entry.key == *key))
    }

    /// Has a look-up by tuple search the zones that are in use now. Takes as long as [`Conntrack::list`].
    pub fn learn_zones(&mut self) -> Result<(), Error> {
        match &mut self.0 {
            Source::Netlink(table) => table.learn_zones(),
            Source::File(_) => Ok(()),
        }
    }

    /// Visits every entry, and holds none. This takes a quarter of a second for 100,000.
    pub fn list(&mut self, each: impl FnMut(Translation)) -> Result<(), Error> {
        match &mut self.0 {
            Source::Netlink(table) => table.list(each),
            Source::File(table) => {
                table.entries().cloned().for_each(each);
                Ok(())
            }
        }
    }
}

impl nat::Source for Conntrack {
    type Error = Error;

    /// The entry that has this TCP or UDP tuple in either direction, in any zone seen so far.
    fn find(&mut self, tuple: Tuple) -> Result<Option<Translation>, Error> {
        match &mut self.0 {
            Source::Netlink(table) => table.find(tuple),
            Source::File(table) => Ok(table.find(tuple).cloned()),
        }
    }
}
