//! Conntrack's side of the kernel: the table from wherever it can be had, and recovery from its faults.

use std::path::{Path, PathBuf};
use std::time::Duration;

use podwire_flows::Tracker;
use podwire_kernel::conntrack::{self, Conntrack, PROCFS_TABLE};
use podwire_kernel::{Error, read_clock};
use podwire_model::nat::{Event, Key, Source, Translation};
use podwire_model::{Clock, Gap, SourceStatus, Tuple};

use crate::flowtables::Flowtables;

const SOURCE: &str = "conntrack";
const ALLOW_NETLINK: &str = "load the module nf_conntrack_netlink, and give the agent CAP_NET_ADMIN";

/// Listing a large table takes a quarter of a second, and the flood that lost events may still be on.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);
/// While summaries are kept open for entries, of which some may end with no event.
const RELIST_INTERVAL: Duration = Duration::from_secs(120);
/// How long a failed request shows in the status.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);

pub(crate) struct Translator {
    table: Option<Conntrack>,
    pub flowtables: Flowtables,
    netlink_refusal: Option<Error>,
    accounting_refusal: Option<Error>,
    failure: Option<(Error, Duration)>,
    /// Events have been missed, so the tracker's picture is wrong until the table is listed.
    is_behind: bool,
    next_resync: Duration,
    next_relisting: Duration,
}

impl Translator {
    /// Only a file that was asked for and cannot be read is an error.
    pub(crate) fn open(file: Option<PathBuf>, settings: Option<&Path>) -> Result<Self, Error> {
        let (table, netlink_refusal) = match file {
            Some(file) => (Some(Conntrack::from_file(file)?), None),
            None => match Conntrack::over_netlink() {
                Ok(table) => (Some(table), None),
                Err(refusal) => (Conntrack::from_file(PROCFS_TABLE.into()).ok(), Some(refusal)),
            },
        };
        let accounting_refusal = conntrack::switch_on_accounting(settings).err();
        Ok(Self {
            table,
            flowtables: Flowtables::default(),
            netlink_refusal,
            accounting_refusal,
            failure: None,
            is_behind: false,
            next_resync: Duration::ZERO,
            next_relisting: Duration::ZERO,
        })
    }

    pub(crate) fn is_available(&self) -> bool {
        self.table.is_some()
    }

    /// Whether what it says is true at the moment of asking, as a copy of a file is not.
    pub(crate) fn is_exact(&self) -> bool {
        self.table.as_ref().is_some_and(|table| table.file().is_none()) && !self.is_behind
    }

    /// Why a connection that is not found may exist all the same.
    pub(crate) fn blind_spot(&self) -> Option<&'static str> {
        match self.table.as_ref().map(Conntrack::file) {
            None => Some("conntrack is unavailable, so NAT cannot be followed"),
            Some(Some((_, 1..))) => Some("the conntrack file has lines that are not entries"),
            Some(_) => None,
        }
    }

    pub(crate) fn problem(&self) -> String {
        self.netlink_refusal.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    pub(crate) fn status(&self, now: Clock) -> SourceStatus {
        let Some(table) = &self.table else {
            let detail = format!("{}: no NAT is seen, and no connection without a socket", self.problem());
            return SourceStatus::unavailable(SOURCE, detail, ALLOW_NETLINK);
        };
        let failure = self.failure.as_ref().filter(|(_, at)| now.monotonic < *at + FAILURE_MEMORY);
        match (failure, table.file(), &self.accounting_refusal) {
            (Some((error, _)), None, _) => SourceStatus::degraded(SOURCE, error.to_string(), ALLOW_NETLINK),
            (Some((error, _)), Some(_), _) => {
                SourceStatus::degraded(SOURCE, error.to_string(), "restore the file")
            }
            (None, Some((path, bad_lines)), _) => {
                let mut detail = format!(
                    "reading {}, which misses entries that come and go between two reads",
                    path.display()
                );
                if bad_lines > 0 {
                    detail += &format!("; {bad_lines} of its lines are not entries");
                }
                match &self.netlink_refusal {
                    Some(refusal) => {
                        SourceStatus::degraded(SOURCE, format!("{refusal}: {detail}"), ALLOW_NETLINK)
                    }
                    None => SourceStatus::degraded(
                        SOURCE,
                        detail,
                        "leave out --conntrack-file wherever netlink is allowed",
                    ),
                }
            }
            (None, None, Some(refusal)) => SourceStatus::degraded(
                SOURCE,
                format!("{refusal}: connections without a socket may have no counts"),
                "set net.netfilter.nf_conntrack_acct, nf_conntrack_timestamp and nf_conntrack_events to 1 on the node",
            ),
            (None, None, None) => SourceStatus::ok(SOURCE, "events and look-ups over netlink"),
        }
    }

    /// Passes on the events that are waiting.
    pub(crate) fn catch_up(&mut self, tracker: &mut Tracker) {
        let Some(changes) = self.attempt(tracker, Conntrack::changes) else { return };
        let now = read_clock();
        if changes.lost {
            self.is_behind = true;
            tracker.on_events_lost(now);
        }
        self.flowtables.look(now);
        for mut event in changes.events {
            let (Event::New(entry) | Event::Appeared(entry) | Event::Destroyed(entry)) = &mut event;
            self.flowtables.vet(entry);
            tracker.on_event(event, now);
        }
    }

    /// Lists the whole table if events were lost, or may have been.
    pub(crate) fn resync_if_behind(&mut self, tracker: &mut Tracker, now: Clock) {
        if !tracker.holds_entries() {
            self.next_relisting = now.monotonic + RELIST_INTERVAL;
        } else if now.monotonic >= self.next_relisting {
            self.next_relisting = now.monotonic + RELIST_INTERVAL;
            self.list(tracker);
        }
        if !self.is_behind {
            return;
        }
        tracker.add_gap(Gap::EVENTS_LOST, now);
        if now.monotonic >= self.next_resync {
            tracing::warn!("conntrack events were dropped; reading the whole table again");
            self.next_resync = now.monotonic + RESYNC_INTERVAL;
            self.list(tracker);
        }
    }

    pub(crate) fn list(&mut self, tracker: &mut Tracker) {
        let (Some(table), began) = (&mut self.table, read_clock()) else { return };
        let listed = table.list(|mut entry| {
            self.flowtables.vet(&mut entry);
            tracker.on_listed(entry, read_clock());
        });
        if self.attempt(tracker, |_| listed).is_some() {
            self.is_behind = false;
            tracker.on_listing_ended(began, read_clock());
        }
    }

    /// The outer `None` is a failure; the inner one says that there is no such entry.
    pub(crate) fn get(&mut self, tracker: &mut Tracker, key: &Key) -> Option<Option<Translation>> {
        let mut found = self.attempt(tracker, |table| table.get(key))?;
        found.iter_mut().for_each(|entry| self.flowtables.vet(entry));
        Some(found)
    }

    /// False also if the kernel cannot say.
    pub(crate) fn has_no_open_entry(&mut self, tracker: &mut Tracker, tuple: Tuple) -> bool {
        self.attempt(tracker, |table| table.find(tuple))
            .is_some_and(|found| found.is_none_or(|entry| entry.progress.closed))
    }

    /// Looks for entries that no event has told of.
    pub(crate) fn find(&mut self, tracker: &mut Tracker, tuples: &[Tuple]) {
        let now = read_clock();
        for tuple in tuples.iter().filter(|tuple| tuple.proto.has_ports()) {
            if let Some(Some(mut entry)) = self.attempt(tracker, |table| table.find(*tuple)) {
                self.flowtables.vet(&mut entry);
                tracker.on_found(entry, now);
            }
        }
    }

    /// Something was not in the table. A copy of a file is read again; netlink is never out of date.
    pub(crate) fn missed(&mut self, tracker: &mut Tracker) {
        self.attempt(tracker, Conntrack::missed);
        self.catch_up(tracker);
    }

    fn attempt<T>(
        &mut self,
        tracker: &mut Tracker,
        request: impl FnOnce(&mut Conntrack) -> Result<T, Error>,
    ) -> Option<T> {
        let error = match request(self.table.as_mut()?) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let now = read_clock();
        if self.failure.as_ref().is_none_or(|(_, at)| now.monotonic > *at + FAILURE_MEMORY) {
            tracing::warn!("{error}");
        }
        tracker.add_gap("conntrack could not be read", now);
        self.failure = Some((error, now.monotonic));
        None
    }
}
