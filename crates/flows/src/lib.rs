//! Joins socket counts, conntrack entries and owners into flow records.
//!
//! The [`Tracker`] does no I/O and reads no clock. Its caller runs this round about twice a second:
//!
//! 1. Look up the entries that are [`Tracker::due_for_polling`].
//! 2. Read the probe, and then pass on conntrack's events: [`Tracker::on_event`].
//! 3. Look up the tuples that are still [`Tracker::unmatched`]: [`Tracker::on_found`].
//! 4. [`Tracker::on_readout`], and then [`Tracker::on_polled`] with the results of step 1.
//! 5. [`Tracker::consult`] any second table of translations.
//! 6. [`Tracker::report`].
//!
//! In this order a packet that conntrack has counted has also been seen by the probe, if it ever
//! will be, and a socket's conntrack entry is known by the time that its row is.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod claims;
mod dns;
mod fair;
mod flow;
mod hello;
mod lookup;
mod naming;
mod nat;
mod nested;
mod path;
mod preexisting;
mod report;
mod signs;
mod sockets;
mod stand_ins;
mod summaries;
mod table;
#[cfg(test)]
mod tests;
mod tracker;
mod unhooked;
mod unseen_sends;

pub use hello::{NoName, server_name};
pub use lookup::Candidate;
pub use path::Disagreement;
pub use report::{Flush, Report};
pub use tracker::{Settings, Tracker};
