//! Rewrites the slices that are no longer written.

use std::sync::atomic::AtomicBool;

use crate::error::Error;

/// Works beside the [`Writer`](crate::Writer) that made it, on any thread.
pub struct Compactor(pub(crate) ());

impl Compactor {
    /// Does one piece of work, and says whether there was any. No slice is rewritten yet.
    pub fn step(&mut self, _stop: &AtomicBool) -> Result<bool, Error> {
        Ok(false)
    }
}
