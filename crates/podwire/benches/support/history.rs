//! A large history of made-up traffic.

#[allow(dead_code, reason = "the store's own benchmark uses the rest")]
#[path = "../../../store/benches/history/traffic.rs"]
mod traffic;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use podwire_model::{Query, Timestamp};
use podwire_store::{Limits, Reader, Writer};

use self::traffic::{NODE, Traffic};

const SECONDS: u64 = 72 * 3600;

/// Its folder, which is `PODWIRE_KEEP` or else `temporary`, and its connections. One that was kept is used again.
pub(crate) fn prepare(temporary: &Path) -> (PathBuf, u64) {
    let folder = std::env::var_os("PODWIRE_KEEP").map_or_else(|| temporary.to_owned(), PathBuf::from);
    if !folder.join("format").exists() {
        record(&folder, size());
    }
    let totals = Reader::new(&folder).totals(&Query::default(), &mut || ControlFlow::Continue(())).unwrap();
    (folder, totals.finish().map(|total| total.sum.connections).sum())
}

/// The number of connections: the benchmark's argument, or 500,000, or 10 million with `PODWIRE_FULL` set.
fn size() -> u64 {
    let usual = if podwire_lab::full() { 10_000_000 } else { 500_000 };
    let size = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    size.map_or(usual, |size| size.replace(['_', ','], "").parse().unwrap())
}

/// Three days up to now, and on at the same rate until it has caught up with the clock.
fn record(folder: &Path, size: u64) {
    let now = || Timestamp::from(SystemTime::now());
    let (began, mut traffic) = (now() - Duration::from_secs(SECONDS), Traffic::new());
    let limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 8 << 30 };
    let mut writer = Writer::open(folder, limits, began).unwrap();
    writer.set_addresses(&[NODE], &[]);
    let longs = size / 1000;
    for (second, time) in (0..).map(|second| (second, began + Duration::from_secs(second + 1))) {
        let share = |all: u64| all * second / SECONDS..all * (second + 1) / SECONDS;
        share(size - longs).for_each(|_| drop(traffic.short(time)));
        share(longs).for_each(|_| drop(traffic.long(time)));
        let (changes, is_last) = (traffic.take_due(time), time >= now());
        if !changes.is_empty() || is_last {
            writer.write(&changes, &[], time).unwrap();
        }
        if second % 600 == 0 || is_last {
            let mut compactor = writer.compactor();
            while compactor.step(&AtomicBool::new(false)).unwrap() {}
            eprint!("\rrecording: {}% ", second * 100 / SECONDS);
        }
        if is_last {
            writer.close(time).unwrap();
            break;
        }
    }
}
