//! A throw-away history, and changes to put in it.

use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use podwire_model::{
    Answer, Change, Counts, Filter, FlowId, Identity, Query, Question, Record, Scope, Timestamp, Total,
    Totals, When, Window,
};
use podwire_store::{Compactor, Limits, Reader, Writer};
use serde_json::json;
use tempfile::TempDir;

pub(crate) const HOUR: i64 = 3600;
pub(crate) const DAY: i64 = 24 * HOUR;
pub(crate) const ROOMY: Limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 8 << 30 };
pub(crate) const ALL_TIME: Window = Window { since: Timestamp::MIN, until: Timestamp::MAX };

/// Seconds after 2027-01-15T08:00:00Z.
pub(crate) fn at(seconds: i64) -> Timestamp {
    Timestamp::from_millis((1_800_000_000 + seconds) * 1000)
}

pub(crate) fn window(since: i64, until: i64) -> Window {
    Window { since: at(since), until: at(until) }
}

pub(crate) fn sent(tx_bytes: u64) -> Option<Counts> {
    Some(Counts { tx_bytes, ..Counts::default() })
}

/// A change to a pod's open connection through masquerade.
pub(crate) fn open(id: u64, start: i64, last_seen: i64, tx_bytes: u64) -> Change {
    let record = serde_json::from_value(json!({
        "id": FlowId(id), "start": at(start), "node": "n1",
        "proto": "tcp", "direction": "out", "outcome": "established",
        "owner": {"kind": "pod", "namespace": "shop", "name": "cart", "pid": 4121, "process": "node"},
        "local": "10.244.1.2:47244", "remote": "192.0.2.1:80", "outside": "192.0.2.11:37250",
        "peer": {"kind": "external"},
    }));
    let record = Record { counts: sent(tx_bytes), ..record.unwrap() };
    Change { record, last_seen: at(last_seen), anchor: Some(!id) }
}

pub(crate) fn ended(id: u64, start: i64, end: i64, tx_bytes: u64) -> Change {
    let mut change = open(id, start, end, tx_bytes);
    change.record.end = Some(at(end));
    change
}

/// The same connection, of a pod in another namespace and from another port.
pub(crate) fn of(namespace: &str, port: u16, mut change: Change) -> Change {
    let record = &mut change.record;
    record.owner.identity =
        Arc::new(Identity { namespace: Some(namespace.into()), ..(*record.owner.identity).clone() });
    record.outside.as_mut().unwrap().port = Some(port);
    change
}

/// Rows that are all alike would take next to no room. This one takes some 20 bytes, as real ones do.
pub(crate) fn bulky(mut change: Change) -> Change {
    let (mut random, counts) =
        (fastrand::Rng::with_seed(change.record.id.0), change.record.counts.as_mut().unwrap());
    [counts.tx_packets, counts.rx_packets] = [(); 2].map(|()| random.u64(..1 << 45));
    (change.record.peer.pid, change.record.local.port) = (Some(random.u32(..)), Some(random.u16(32_768..)));
    change
}

/// An empty text leaves an end out.
pub(crate) fn question(address: &str, peer: &str, time: i64, within: u64) -> Question {
    let end = |text: &str| (!text.is_empty()).then(|| text.parse().unwrap());
    let when = Some(When::new(at(time), Duration::from_secs(within)));
    Question { address: end(address), peer: end(peer), proto: None, when }
}

/// The verdict, and the matches' ids.
pub(crate) fn told(answer: &Answer) -> String {
    answer.matches.iter().fold(answer.answer.to_string(), |text, record| format!("{text} {}", record.id.0))
}

pub(crate) fn filter(conditions: &str) -> Filter {
    conditions.split_whitespace().map(|condition| condition.parse().unwrap()).collect::<Vec<_>>().into()
}

pub(crate) fn query(window: Window, conditions: &str, by: &str) -> Query {
    Query { filter: filter(conditions), group_by: Some(by.parse().unwrap()), ..Query::new(window) }
}

/// What `totals` must equal.
pub(crate) fn added_up(records: &[Record], conditions: &str, by: &str) -> Vec<Total> {
    Totals::of(&query(ALL_TIME, conditions, by), records).finish().collect()
}

pub(crate) fn go_on() -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub(crate) fn catch_up(compactor: &mut Compactor) {
    assert!((0..10_000).any(|_| !compactor.step(&AtomicBool::new(false)).unwrap()), "it never rests");
}

/// Lets `hours` go by from `now`, and the compactor do its work. Returns the new time.
pub(crate) fn idle(writer: &mut Writer, now: i64, hours: i64) -> i64 {
    (1..=hours).for_each(|hour| writer.write(&[], &[], at(now + hour * HOUR)).unwrap());
    catch_up(&mut writer.compactor());
    now + hours * HOUR
}

pub(crate) fn flows(reader: &Reader, window: Window) -> Vec<Record> {
    let mut records = Vec::new();
    let read = reader.flows(&Query::new(window), |record| {
        records.extend(record.cloned());
        ControlFlow::Continue(())
    });
    read.unwrap();
    records
}

pub(crate) struct History {
    pub(crate) dir: PathBuf,
    pub(crate) reader: Reader,
    _parent: TempDir,
}

impl History {
    pub(crate) fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("data");
        Self { reader: Reader::new(&dir), dir, _parent: parent }
    }

    /// A new history, with a writer that began at 0.
    pub(crate) fn started() -> (Self, Writer) {
        let history = Self::new();
        let writer = history.writer(0);
        (history, writer)
    }

    pub(crate) fn writer(&self, now: i64) -> Writer {
        Writer::open(&self.dir, ROOMY, at(now)).unwrap()
    }

    pub(crate) fn flows(&self, window: Window) -> Vec<Record> {
        flows(&self.reader, window)
    }

    pub(crate) fn ask(&self, question: &Question) -> Answer {
        self.reader.whois(question, &Scope::EVERYTHING, &mut go_on).unwrap()
    }

    pub(crate) fn whois(&self, address: &str, peer: &str, time: i64) -> String {
        told(&self.ask(&question(address, peer, time, 30)))
    }

    pub(crate) fn totals(&self, window: Window, conditions: &str, by: &str) -> Vec<Total> {
        self.reader.totals(&query(window, conditions, by), &mut go_on).unwrap().finish().collect()
    }

    /// Runs `check` on what has been written by `now`: as it is, packed, and compacted.
    pub(crate) fn in_each_form(&self, writer: &mut Writer, mut now: i64, check: impl Fn()) {
        let newest = self.slices().pop().unwrap();
        check();
        for (hours, form) in [(2, "packed"), (24, "compacted")] {
            now = idle(writer, now, hours);
            assert_eq!(form_of(&newest.with_extension("parquet")), form);
            check();
        }
    }

    pub(crate) fn bytes_on_disk(&self) -> u64 {
        self.files().iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }

    /// Each connection's id and bytes sent, by id.
    pub(crate) fn bytes(&self, window: Window) -> Vec<(u64, u64)> {
        let pair = |record: &Record| (record.id.0, record.counts.unwrap().tx_bytes);
        let mut pairs: Vec<_> = self.flows(window).iter().map(pair).collect();
        pairs.sort_unstable();
        pairs
    }

    /// Each gap's ends in seconds, and its reason.
    pub(crate) fn gaps(&self, since: i64, until: i64) -> Vec<String> {
        let second = |time: Timestamp| (time.millis() - at(0).millis()) / 1000;
        let gaps = self.reader.gaps(window(since, until)).unwrap();
        gaps.iter().map(|gap| format!("{}..{} {}", second(gap.from), second(gap.to), gap.reason)).collect()
    }

    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = fs::read_dir(&self.dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    /// Those that are not packed.
    pub(crate) fn slices(&self) -> Vec<PathBuf> {
        self.with_extension("log")
    }

    pub(crate) fn packed(&self) -> Vec<PathBuf> {
        self.with_extension("parquet")
    }

    pub(crate) fn with_extension(&self, extension: &str) -> Vec<PathBuf> {
        self.files().into_iter().filter(|path| path.extension().is_some_and(|end| end == extension)).collect()
    }

    /// The folder as a kill would leave it.
    pub(crate) fn copy(&self) -> Self {
        Self::copy_of(&self.dir)
    }

    pub(crate) fn copy_of(dir: &Path) -> Self {
        let copy = Self::new();
        fs::create_dir(&copy.dir).unwrap();
        for file in fs::read_dir(dir).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.dir.join(file.file_name())).unwrap();
        }
        copy
    }

    /// Runs `ask` as a user who may write nothing in the folder.
    pub(crate) fn read_only<T: Send>(&self, ask: impl FnOnce(&Self) -> T + Send) -> T {
        let allow = |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        self.files().iter().for_each(|file| allow(file, 0o444));
        allow(&self.dir, 0o555);
        allow(self.dir.parent().unwrap(), 0o755);
        let ask = || {
            // Root may write anywhere. On Linux this changes the one thread alone.
            if rustix::process::geteuid().is_root() {
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65_534)).unwrap();
            }
            ask(self)
        };
        let answer = std::thread::scope(|scope| scope.spawn(ask).join());
        allow(&self.dir, 0o700);
        answer.unwrap()
    }

    /// Runs `write` while the disk refuses: no file can be made, and the writer's descriptor of its log is read-only.
    pub(crate) fn refusing<T>(&self, write: impl FnOnce() -> T) -> T {
        let (log, obstacle) = (self.slices().pop().unwrap(), self.dir.join("draft"));
        let is_the_writers = |link: &PathBuf| {
            let is_writable = link.symlink_metadata().is_ok_and(|it| it.permissions().mode() & 0o200 != 0);
            is_writable && fs::read_link(link).is_ok_and(|target| target == log)
        };
        let link =
            fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path()).find(is_the_writers);
        let number = link.unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
        #[allow(unsafe_code, reason = "nothing else makes one file's writes fail, without root")]
        // SAFETY: the writer holds it open throughout, since it can make no other log, and it is not closed here.
        let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        let writable = descriptor.try_clone().unwrap();
        rustix::io::dup2(File::open(&log).unwrap(), &mut descriptor).unwrap();
        fs::create_dir(&obstacle).unwrap();
        let result = write();
        fs::remove_dir(&obstacle).unwrap();
        rustix::io::dup2(writable, &mut descriptor).unwrap();
        result
    }
}

/// As its header has it.
pub(crate) fn form_of(slice: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(slice).unwrap()).into_owned();
    text.split_once("\"form\":\"").unwrap().1.split('"').next().unwrap().to_owned()
}

pub(crate) fn flip(file: &Path, bit: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[bit / 8] ^= 1 << (bit % 8);
    fs::write(file, bytes).unwrap();
}

/// Flips a bit in the last place where `file` has `text`.
pub(crate) fn garble(file: &Path, text: &str) {
    let place = fs::read(file).unwrap().windows(text.len()).rposition(|bytes| bytes == text.as_bytes());
    flip(file, 8 * place.unwrap());
}
