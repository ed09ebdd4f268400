//! The tracker on a virtual clock, fed what the kernel would report.

mod clock;
mod cluster;
mod limits;
mod network;
mod noise;
mod paths;
mod reuse;
mod rules;
mod unseen_sends;
mod verdicts;

use std::collections::BTreeMap;
use std::time::Duration;

use podwire_directory::Directory;
use podwire_model::nat::{Event, Progress, Timeouts, Translation};
use podwire_model::sockets::{Flags, ProcessName, Readout, Release, Role, Row, RowKind, SocketState};
use podwire_model::{Clock, Counts, FlowId, Gap, Interval, Proto, Ranges, Record, Timestamp, Tuple};

use crate::{Flush, Settings, Tracker};

const BOOT: Duration = Duration::from_secs(1_767_000_000);
const START: Duration = Duration::from_secs(1000);
const ROUND: Duration = Duration::from_millis(500);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const CGROUP: u64 = 7;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

struct Node {
    tracker: Tracker,
    directory: Directory,
    now: Clock,
    /// As a store would have them: the latest fields, and the sum of the counts.
    stored: BTreeMap<FlowId, Record>,
    intervals: Vec<Interval>,
    store: Option<podwire_store::Writer>,
}

impl Node {
    fn new() -> Self {
        Self::with(false)
    }

    fn with(has_cluster: bool) -> Self {
        let now = Clock { monotonic: START, wall: BOOT + START };
        let settings = Settings {
            cluster_name: None,
            node: "n1".into(),
            has_cluster,
            ranges: Ranges::new(Vec::new()),
            idle_timeout: IDLE_TIMEOUT,
            report_interval: Duration::from_secs(2),
            max_connections: 10_000,
            sees_sockets: true,
            unhooked_cgroup: None,
            netns: None,
            boot_id: 1,
            timeouts: Timeouts::default(),
        };
        let mut tracker = Tracker::new(settings, now);
        tracker.set_addresses(["192.0.2.11".parse().unwrap()].into());
        let mut directory = Directory::new();
        directory.cgroup_created(CGROUP, "/system.slice/app.service", Timestamp::MIN);
        Self { tracker, directory, now, stored: BTreeMap::new(), intervals: Vec::new(), store: None }
    }

    /// Half a second passes, in which the kernel saw this.
    fn round(&mut self, events: Vec<Event>, mut rows: Vec<Row>, releases: Vec<Release>) {
        self.now = Clock { monotonic: self.now.monotonic + ROUND, wall: self.now.wall + ROUND };
        events.into_iter().for_each(|event| self.tracker.on_event(event, self.now));
        rows.sort_by_key(|row| row.first);
        self.tracker.on_readout(Readout { rows, releases, ..Readout::default() }, &self.directory, self.now);
        self.report();
    }

    /// Returns the new gaps.
    fn report(&mut self) -> Vec<Gap> {
        let report = self.tracker.report(&self.directory, self.now, Flush::None);
        if let Some(store) = &mut self.store {
            store.write(&report.changes, &report.gaps, self.now.timestamp()).unwrap();
        }
        for change in report.changes {
            let mut record = change.record;
            if let (Some(total), Some(before)) = (&mut record.counts, self.stored.get(&record.id)) {
                *total += before.counts.unwrap_or_default();
            }
            self.stored.insert(record.id, record);
        }
        self.intervals.extend(report.intervals);
        report.gaps
    }

    fn rows(&mut self, rows: impl IntoIterator<Item = Row>) {
        self.round(Vec::new(), rows.into_iter().collect(), Vec::new());
    }

    fn wait(&mut self, time: Duration) {
        (0..time.as_millis().div_ceil(ROUND.as_millis())).for_each(|_| self.rows([]));
    }

    /// A time in the round that comes next.
    fn soon(&self, millis: u64) -> Duration {
        self.now.monotonic + ms(millis)
    }

    fn records(&self) -> Vec<&Record> {
        self.stored.values().collect()
    }
}

fn list(tracker: &mut Tracker, entries: Vec<Translation>, now: Clock) {
    entries.into_iter().for_each(|entry| tracker.on_listed(entry, now));
    tracker.on_listing_ended(now, now);
}

fn tuple(proto: Proto, src: &str, dst: &str) -> Tuple {
    Tuple { src: src.parse().unwrap(), dst: dst.parse().unwrap(), proto }
}

/// One packet each way.
fn row(kind: RowKind, cookie: u64, tuple: Tuple, first: Duration, last: Duration) -> Row {
    let plain = Flags { plain: true, ..Flags::default() };
    Row {
        kind,
        cookie,
        cgroup: CGROUP,
        netns: None,
        tuple,
        process: Some(ProcessName {
            pid: 42,
            comm: *b"app\0\0\0\0\0\0\0\0\0\0\0\0\0",
            of_thread: false,
            uid: 1000,
        }),
        first,
        last,
        counts: Counts { tx_bytes: 100, rx_bytes: 1000, tx_packets: 1, rx_packets: 1, retransmits: 0 },
        sent: plain,
        received: plain,
        sent_first: true,
        fin_unanswered: false,
        released: false,
        timing: Default::default(),
    }
}

fn connecting(cookie: u64, tuple: Tuple, first: Duration, last: Duration) -> Row {
    let syn = Flags { syn: true, plain: true, ..Flags::default() };
    let kind = RowKind::Stream { role: Role::Connecting, state: SocketState::Connecting };
    Row { sent: syn, received: syn, ..row(kind, cookie, tuple, first, last) }
}

fn connected(cookie: u64, tuple: Tuple, first: Duration, last: Duration) -> Row {
    row(
        RowKind::Stream { role: Role::Connected, state: SocketState::Synchronized },
        cookie,
        tuple,
        first,
        last,
    )
}

fn with_fins(row: Row) -> Row {
    Row { sent: Flags { fin: true, ..row.sent }, received: Flags { fin: true, ..row.received }, ..row }
}

fn entry(original: Tuple, reply: Tuple) -> Translation {
    let progress = Progress::default();
    Translation {
        key: original.into(),
        reply,
        progress,
        expires_in: ms(120_000),
        counts: None,
        started: None,
        stopped: None,
    }
}
