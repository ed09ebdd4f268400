//! A large history of made-up traffic.

#[allow(dead_code, reason = "the store's own benchmark uses the rest")]
#[path = "../../../store/benches/history/traffic.rs"]
mod traffic;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use podwire_model::Timestamp;
use podwire_store::{Limits, Writer};

use self::traffic::{NODE, Traffic};

const SECONDS: u64 = 72 * 3600;

/// The number of connections: the benchmark's argument, or 500,000, or 10 million with `PODWIRE_FULL` set.
pub(crate) fn size() -> u64 {
    let usual = if podwire_lab::full() { 10_000_000 } else { 500_000 };
    let size = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    size.map_or(usual, |size| size.replace(['_', ','], "").parse().unwrap())
}

/// Three days up to now, and on at the same rate until it has caught up with the clock. Returns how many that made.
pub(crate) fn record(folder: &Path, size: u64) -> u64 {
    let now = || Timestamp::from(SystemTime::now());
    let (began, mut traffic) = (now() - Duration::from_secs(SECONDS), Traffic::new());
    let limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 8 << 30 };
    let mut writer = Writer::open(folder, limits, began).unwrap();
    writer.set_addresses(&[NODE], &[]);
    let (longs, mut made) = (size / 1000, 0);
    for (second, time) in (0..).map(|second| (second, began + Duration::from_secs(second + 1))) {
        let share = |all: u64| all * second / SECONDS..all * (second + 1) / SECONDS;
        made += share(size - longs).map(|_| traffic.short(time)).count();
        made += share(longs).map(|_| traffic.long(time)).count();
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
    made as u64
}
