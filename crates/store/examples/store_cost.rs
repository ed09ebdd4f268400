//! Measures what a short connection costs on disk and in time, beside a bare SQLite insert.

use std::error::Error;
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::{
    Change, Counts, Direction, Endpoint, FlowId, Identity, Kind, Outcome, Party, Proto, Record, Timestamp,
    Window,
};
use podwire_store::{Limits, Reader, Writer};
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// 5,000 connections a second, for 40 s.
const PER_WRITE: u64 = 2500;
const WRITES: u64 = 80;
const CONNECTIONS: f64 = (PER_WRITE * WRITES) as f64;

fn main() -> Result<()> {
    let bare = bare_inserts(tempfile::tempdir()?.path())?;
    println!("bare insert of 20 integers: {bare:.1} µs of CPU");
    for in_two in [false, true] {
        let dir = tempfile::tempdir()?;
        let write = record(dir.path(), in_two)?;
        let reader = Reader::new(dir.path());
        let everything = Window { since: Timestamp::MIN, until: Timestamp::MAX };
        let read = micros_each(|| Ok(reader.flows(everything, |_| ControlFlow::Continue(()))?))?;
        println!(
            "a connection in {}: {:.1} bytes, {write:.1} µs to write ({:.1} bare inserts), {read:.1} µs to read",
            if in_two { "two changes" } else { "one change" },
            reader.summary()?.disk_bytes as f64 / CONNECTIONS,
            write / bare,
        );
    }
    Ok(())
}

/// 100 pods call 2,000 addresses through masquerade.
fn record(dir: &Path, in_two: bool) -> Result<f64> {
    let time = |write: u64| Timestamp::from_millis(1_800_000_040_000) + Duration::from_millis(write * 500);
    let pods: Vec<_> = (0..100).map(|n| Arc::new(Identity::named(Kind::Pod, &format!("pod-{n}")))).collect();
    let external = Party::new(Arc::new(Identity::of_kind(Kind::External)));
    let connection = |n: u64, now: Timestamp, has_ended: bool| {
        let random = n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
        let (pod, port) = (random % 100, (random >> 8) as u16 | 0x8000);
        let end = |ip: u64, port| Endpoint::new(Ipv4Addr::from(ip as u32).into(), Some(port));
        let record = Record {
            id: FlowId((1_800_000_000 << 32) + n),
            start: time(n / PER_WRITE) - Duration::from_millis(random % 500),
            end: has_ended.then_some(now),
            node: "n1".into(),
            proto: Proto::TCP,
            direction: Direction::Out,
            outcome: Outcome::Established,
            owner: Party {
                pid: Some(100_000 + pod as u32),
                process: Some("node".into()),
                ..Party::new(pods[pod as usize].clone())
            },
            local: end(0x0af4_0100 + pod, port),
            remote: end(0xc612_0000 + (random >> 24) % 2000, 443),
            outside: Some(end(0xc000_020b, port)),
            backend: None,
            origin: None,
            peer: external.clone(),
            counts: Some(Counts { tx_bytes: 1840, rx_bytes: 52_311, tx_packets: 21, rx_packets: 40 }),
            unresolved: false,
            tunnel: false,
            cluster: None,
            dns: None,
        };
        Change { record, last_seen: now, anchor: Some(random) }
    };

    let mut writer = Writer::open(dir, Limits { retention: Duration::MAX, max_disk: 8 << 30 }, time(0))?;
    let mut micros = 0.0;
    for write in 0..=WRITES {
        let made_in = |write: u64| write * PER_WRITE..(write + 1).min(WRITES) * PER_WRITE;
        let ending = write.checked_sub(1).filter(|_| in_two).into_iter().flat_map(made_in);
        let mut changes: Vec<_> = ending.map(|n| connection(n, time(write), true)).collect();
        changes.extend(made_in(write).map(|n| connection(n, time(write), !in_two)));
        micros += micros_each(|| Ok(writer.write(&changes, &[], time(write))?))?;
    }
    writer.close(time(WRITES))?;
    Ok(micros)
}

fn bare_inserts(dir: &Path) -> Result<f64> {
    let db = rusqlite::Connection::open(dir.join("bare.db"))?;
    let columns: Vec<_> = (0..20).map(|n| format!("c{n}")).collect();
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
    db.execute_batch(&format!("CREATE TABLE bare ({})", columns.join(",")))?;
    let mut insert = db.prepare(&format!("INSERT INTO bare VALUES ({})", ["?"; 20].join(",")))?;
    micros_each(|| {
        for _ in 0..WRITES {
            db.execute_batch("BEGIN")?;
            for n in 0..PER_WRITE as i64 {
                insert.execute([n; 20])?;
            }
            db.execute_batch("COMMIT")?;
        }
        Ok(())
    })
}

/// The CPU time of `work`, shared out over all the connections.
fn micros_each(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = clock_gettime(ClockId::ThreadCPUTime);
    work()?;
    let spent = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime) - before)?;
    Ok(spent.as_secs_f64() * 1e6 / CONNECTIONS)
}
