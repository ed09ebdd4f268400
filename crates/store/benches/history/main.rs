//! What the history costs, and how quickly it answers, beside a plain scan in the same run.
//!
//! The argument is the number of connections: 500,000, or 10 million with `PODWIRE_FULL` set. `PODWIRE_KEEP` names a
//! folder to leave the history in.

mod heartbeats;
mod insight;
mod traffic;

use std::error::Error;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use podwire_model::{Direction, Endpoint, Query, Question, Record, Scope, Timestamp, Totals, When, Window};
use podwire_store::{Limits, Reader, Writer};
use rustix::time::{ClockId, clock_gettime};

use self::traffic::{NODE, Traffic};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const DEFAULTS: Limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 8 << 30 };
const ALL_TIME: Window = Window { since: Timestamp::MIN, until: Timestamp::MAX };
const HOUR: u64 = 3600;
/// Three days and a part of an hour, so that the run does not end just as a slice begins.
const SECONDS: u64 = 72 * HOUR + 3000;
const SAMPLES: u64 = 2000;

fn main() -> Result<()> {
    let usual = if std::env::var_os("PODWIRE_FULL").is_some() { 10_000_000 } else { 500_000 };
    let size = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let size: u64 = size.map_or(Ok(usual), |size| size.replace(['_', ','], "").parse())?;
    for has_signs in [false, true] {
        costs(tempfile::tempdir()?.path(), (size / 10).clamp(1000, 360_000), has_signs)?;
    }

    heartbeats::measure()?;

    let temporary = tempfile::tempdir()?;
    let dir = &std::env::var_os("PODWIRE_KEEP").map_or_else(|| temporary.path().to_owned(), PathBuf::from);
    if dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(format!("{} is not empty; give PODWIRE_KEEP a new folder", dir.display()).into());
    }
    let mut run = Run::new(dir)?;
    run.record(size, size / 1000, SECONDS, true)?;
    let reader = Reader::new(dir);
    let bytes = reader.summary()?.disk_bytes;
    println!("\n{size} connections in three days, {} of them open for hours", size / 1000);
    println!("  on disk: {} MB, {:.1} bytes each", bytes / 1_000_000, bytes as f64 / size as f64);

    let by_pod = Query { group_by: Some("pod".parse()?), ..Query::default() };
    let (mut scanned, began) = (Totals::new(&by_pod), Instant::now());
    reader.flows(&Query::default(), |record| {
        record.into_iter().for_each(|record| scanned.add_record(&by_pod, record));
        ControlFlow::Continue(())
    })?;
    let scan = began.elapsed();
    println!("  plain scan, adding up by pod: {scan:.2?}");
    if !reader.totals(&by_pod, &mut go_on)?.finish().eq(scanned.finish()) {
        return Err("the totals differ from the scan".into());
    }
    println!("{:56} {:>9} {:>9} {:>12}", "", "median", "worst", "scan/median");
    whois(dir, &run, scan)?;
    insight::measure(&reader, scan)
}

/// Short connections alone, at 100 a second, in each form of a slice.
fn costs(dir: &Path, count: u64, has_signs: bool) -> Result<()> {
    let (mut run, reader) = (Run::new(dir)?, Reader::new(dir));
    run.traffic.jitter = has_signs.then(|| fastrand::Rng::with_seed(2));
    run.record(count, 0, count / 100, false)?;
    let each = |total: f64| total / count as f64;
    println!(
        "{count} short connections at 100 a second, {} their health",
        if has_signs { "with" } else { "without" }
    );
    println!("  writer: {:.1} µs of CPU each", each(run.writing.as_secs_f64() * 1e6));
    run.idle(1)?;
    println!("  as written: {:.1} bytes each", each(reader.summary()?.disk_bytes as f64));
    for (form, hours) in [("packed", 2), ("compacted", 24)] {
        run.idle(hours)?;
        let micros = each(cpu(|| run.compact())?.as_secs_f64() * 1e6);
        let bytes = each(reader.summary()?.disk_bytes as f64);
        println!("  {form}: {bytes:.1} bytes and {micros:.1} µs of CPU each");
    }
    Ok(())
}

fn whois(dir: &Path, run: &Run, scan: Duration) -> Result<()> {
    let reader = Reader::new(dir);
    reader.summary()?;
    let aged = |hours: std::ops::Range<f64>| -> Vec<&Record> {
        let age = |record: &Record| run.now.since(record.start).as_secs_f64() / HOUR as f64;
        run.shorts.iter().filter(|record| hours.contains(&age(record))).take(20).collect()
    };
    let longs = run.longs.iter().step_by(run.longs.len() / 20 + 1).collect();
    let parts = [
        ("newest", aged(0.02..0.8)),
        ("packed", aged(2.0..20.0)),
        ("compacted", aged(30.0..70.0)),
        ("open for hours", longs),
    ];
    for (part, records) in parts {
        let forms = [
            ("both ends", true, true, false),
            ("address and port", true, false, false),
            ("peer alone", false, true, false),
            ("both ends, new reader", true, true, true),
        ];
        for (form, by_address, by_peer, is_new) in forms {
            let times = records.iter().map(|record| {
                let at = record.end.unwrap_or(record.start + Duration::from_secs(HOUR)).min(run.now);
                let question = Question {
                    address: by_address.then(|| record.seen_as()),
                    peer: by_peer.then(|| Endpoint {
                        port: record.remote.port.filter(|_| by_address),
                        ..record.remote
                    }),
                    proto: None,
                    when: Some(When::new(at, When::DEFAULT_WITHIN)),
                };
                let (reader, began) =
                    (if is_new { Reader::new(dir) } else { reader.clone() }, Instant::now());
                let answer = reader.whois(&question, &Scope::EVERYTHING, &mut go_on)?;
                let is_found = answer.matches.iter().any(|each| each.id == record.id);
                if is_found {
                    Ok(began.elapsed())
                } else {
                    Err(format!("{question:?} missed its record").into())
                }
            });
            report(&format!("whois, {part}: {form}"), times.collect::<Result<_>>()?, scan);
        }
    }
    Ok(())
}

fn report(what: &str, mut times: Vec<Duration>, scan: Duration) {
    times.sort_unstable();
    if let (Some(median), Some(worst)) = (times.get(times.len() / 2), times.last()) {
        println!("  {what:54} {median:>9.1?} {worst:>9.1?} {:>12.0}", scan.div_duration_f64(*median));
    }
}

/// An agent's writes, one each second.
struct Run {
    writer: Writer,
    traffic: Traffic,
    now: Timestamp,
    writing: Duration,
    /// Some connections through masquerade, to ask about.
    shorts: Vec<Record>,
    longs: Vec<Record>,
}

impl Run {
    fn new(dir: &Path) -> Result<Self> {
        let now = Timestamp::from_millis(1_800_000_000_000);
        let mut writer = Writer::open(dir, DEFAULTS, now)?;
        writer.set_addresses(&[NODE], &[]);
        Ok(Self {
            writer,
            traffic: Traffic::new(),
            now,
            writing: Duration::ZERO,
            shorts: Vec::new(),
            longs: Vec::new(),
        })
    }

    fn record(&mut self, count: u64, longs: u64, seconds: u64, compacts: bool) -> Result<()> {
        let is_masqueraded = |record: &Record| record.direction == Direction::Out && record.outside.is_some();
        for second in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            let share = |all: u64| all * second / seconds..all * (second + 1) / seconds;
            for nth in share(count - longs) {
                let record = Some(self.traffic.short(self.now));
                self.shorts.extend(
                    record.filter(|record| nth % (count / SAMPLES + 1) == 0 && is_masqueraded(record)),
                );
            }
            for _ in share(longs) {
                self.longs.extend(Some(self.traffic.long(self.now)).filter(is_masqueraded));
            }
            let changes = self.traffic.take_due(self.now);
            self.writing += cpu(|| Ok(self.writer.write(&changes, &[], self.now)?))?;
            if compacts && second % 60 == 0 {
                self.compact()?;
                eprint!("\rrecording: {}% ", second * 100 / seconds);
            }
        }
        Ok(())
    }

    /// Writes what is still due, and lets `hours` go by.
    fn idle(&mut self, hours: u64) -> Result<()> {
        self.writer.write(&self.traffic.take_due(Timestamp::MAX), &[], self.now)?;
        for _ in 0..hours {
            self.now = self.now + Duration::from_secs(HOUR);
            self.writer.write(&[], &[], self.now)?;
        }
        Ok(())
    }

    fn compact(&mut self) -> Result<()> {
        let mut compactor = self.writer.compactor();
        while compactor.step(&AtomicBool::new(false))? {}
        Ok(())
    }
}

fn cpu(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let before = clock_gettime(ClockId::ThreadCPUTime);
    work()?;
    Ok(Duration::try_from(clock_gettime(ClockId::ThreadCPUTime) - before)?)
}

fn go_on() -> ControlFlow<()> {
    ControlFlow::Continue(())
}
