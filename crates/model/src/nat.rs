//! What NAT makes of a connection, whichever part of the node does it.

mod timeouts;

use std::time::Duration;

pub use self::timeouts::Timeouts;
use crate::{Counts, Tuple};

/// A table of translations that can be asked about one connection.
pub trait Source {
    type Error;

    /// The translation whose first packet had this tuple, or whose answer has.
    fn find(&mut self, tuple: Tuple) -> Result<Option<Translation>, Self::Error>;
}

/// Identifies an entry. At any moment the table has at most one for each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// The first packet, as its sender addressed it.
    pub original: Tuple,
    pub zone: u16,
    /// What tells entries apart where the tuple has no ports: ICMP's id, then its type and code; SCTP's
    /// ports; GRE's keys.
    pub selector: [u16; 2],
}

impl From<Tuple> for Key {
    fn from(original: Tuple) -> Self {
        Self { original, zone: 0, selector: [0; 2] }
    }
}

/// One connection in a source's table, at one moment. NAT may have left it as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    pub key: Key,
    /// The answer to the first packet, as its sender addresses it.
    pub reply: Tuple,
    pub progress: Progress,
    /// When it goes if no packet comes. Each packet sets this anew.
    pub expires_in: Duration,
    /// As the initiator sees them. Absent in a new entry's event, and if accounting was off at its birth.
    pub counts: Option<Counts>,
    /// Since the Unix epoch. Absent likewise.
    pub started: Option<Duration>,
    pub stopped: Option<Duration>,
}

impl Translation {
    pub fn is_translated(&self) -> bool {
        self.key.original != self.reply.reversed()
    }

    /// Whether a later sighting of this key is still the same connection.
    pub fn continues_in(&self, later: &Self) -> bool {
        let restarted = matches!((self.started, later.started), (Some(a), Some(b)) if a != b);
        let recounted =
            matches!((self.counts, later.counts), (Some(a), Some(b)) if b.packets() < a.packets());
        self.key == later.key && self.reply == later.reply && !restarted && !recounted
    }
}

/// How far a connection has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// A packet has come back. A reset in answer to a SYN does not count.
    pub answered: bool,
    /// TCP has completed its handshake.
    pub assured: bool,
    /// TCP has been closed in both directions, or reset.
    pub closed: bool,
    /// A flowtable carries its packets. The entry then shows neither TCP's state nor the time that it has left.
    pub offloaded: bool,
}

/// A change to the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The kernel has just made this entry.
    New(Translation),
    /// This entry has appeared since the table was last read. Others with its key may have come and gone.
    Appeared(Translation),
    Destroyed(Translation),
}
