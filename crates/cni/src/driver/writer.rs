//! The right to change the driver's rules, and what they were when every attachment last had its own.

use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Kernel;
use crate::files::{Access, Lock, SHORT_LOCK};
use crate::nftables::{Batch, Nftables};
use crate::{Context, Result};

/// Elements are looked at and then changed, so writers take turns. The file holds the [`Summary`].
const LOCK: &str = "/run/podwire-driver.lock";
/// A longer one counts as none. This has room for 800 samples.
const MAX_SUMMARY: usize = 16 << 10;

pub(super) struct Writer {
    pub(super) nftables: Nftables,
    /// `None` until the rules of all attachments have been compared again.
    pub(super) summary: Option<Summary>,
    /// The ruleset's, if only we have changed it since the lock was taken.
    generation: Option<u32>,
    lock: Lock,
}

/// Shows that nothing needs restoring, without a look at each attachment.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    /// The last one of the ruleset at which this was known to hold.
    generation: Option<u32>,
    /// Of all elements that the maps should have.
    pub(super) checksum: u64,
    /// The veth of one attachment of each kind. The others need the same chains, and the same of their bridge.
    pub(super) samples: Vec<String>,
}

impl Summary {
    pub(super) fn new(checksum: u64, samples: Vec<String>) -> Self {
        Self { generation: None, checksum, samples }
    }
}

impl Writer {
    pub(super) fn lock() -> Result<Self> {
        let lock = Lock::take(Path::new(LOCK), Access::Exclusive, SHORT_LOCK)?;
        let mut text = [0; MAX_SUMMARY];
        let length = lock.file().read_at(&mut text, 0).cannot("read", Path::new(LOCK))?;
        let summary = serde_json::from_slice(&text[..length]).ok();
        let mut nftables = Nftables::open().kernel()?;
        Ok(Self { generation: nftables.generation(), summary, nftables, lock })
    }

    pub(super) fn commit(&mut self, batch: Batch) -> Result<()> {
        let was_unchanged = self.is_unchanged();
        self.generation = self.generation.map(|before| before.wrapping_add((!batch.is_empty()).into()));
        if was_unchanged {
            self.vouch();
        }
        self.nftables.commit(batch).kernel()
    }

    /// Whether no other program has changed nftables since the last [`Writer::vouch`].
    pub(super) fn is_unchanged(&self) -> bool {
        self.generation.is_some() && self.summary.as_ref().is_some_and(|it| it.generation == self.generation)
    }

    /// The summary has been seen to hold.
    pub(super) fn vouch(&mut self) {
        self.summary.iter_mut().for_each(|summary| summary.generation = self.generation);
    }

    /// Before a change that a crash could leave half done. [`Writer::finish`] comes after it.
    pub(super) fn retract(&self) -> Result<()> {
        self.lock.file().set_len(0).cannot("write", Path::new(LOCK))
    }

    /// Leaves the summary for the next writer.
    pub(super) fn finish(self) -> Result<()> {
        let write = || {
            let text = serde_json::to_vec(&self.summary)?;
            self.lock.file().write_all_at(&text, 0).and_then(|()| self.lock.file().set_len(text.len() as u64))
        };
        write().cannot("write", Path::new(LOCK))
    }
}
