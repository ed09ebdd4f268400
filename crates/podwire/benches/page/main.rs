//! The page's first view in Chromium, from a real agent with a large history, beside a scan of that history.
//!
//! The argument is the number of connections: 500,000, or 10 million with `PODWIRE_FULL` set.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on has nothing better to do than say so")]

#[path = "../../tests/support/browser.rs"]
mod browser;
#[path = "../../../store/benches/history/traffic.rs"]
mod traffic;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use podwire_lab::Lab;
use podwire_model::{Query, Record, Timestamp, Totals};
use podwire_store::{Limits, Reader, Writer};
use serde_json::json;

use crate::browser::{Browser, serve_page};
use crate::traffic::{NODE, Traffic};

const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");
const SECONDS: u64 = 72 * 3600;
/// The first is the one that finds nothing cached in the agent.
const ROUNDS: usize = 5;

fn main() {
    let usual = if podwire_lab::full() { 10_000_000 } else { 500_000 };
    let size = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let size: u64 = size.map_or(usual, |size| size.replace(['_', ','], "").parse().unwrap());
    let (Some(lab), Some(browser)) = (Lab::start(), Browser::find()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let made = record(folder.path(), size);

    let (node, desk) = (lab.node().start(), lab.outside());
    let mut agent =
        node.spawn(PODWIRE, &["agent", "--cri=none", "--data-dir", folder.path().to_str().unwrap()]);
    agent.wait_for_output("recording;");
    let socket = format!("--socket={}", node.path("/run/podwire/agent.sock").display());
    let (_server, url) = serve_page(desk, PODWIRE, &[&socket]);
    let measure = |(name, view): (&'static str, &str)| {
        let printed =
            browser.run(desk, "first-view.js", json!({"url": format!("{url}#{view}"), "rounds": ROUNDS}));
        let times = printed.lines().filter_map(|line| line.split_once("took ")?.1.parse::<f64>().ok());
        (name, times.map(|millis| millis / 1000.0).collect::<Vec<_>>())
    };
    let views = [
        ("the first view: the last 15 minutes", ""),
        ("the last hour", "since=1h"),
        ("the last 24 hours", "since=24h"),
        ("all history", "since=all"),
        ("one namespace, in the last 15 minutes", "namespace=team-1"),
    ];
    let (results, scan) = (views.map(measure), scan(folder.path()));
    println!("\n{made} connections in three days; a plain scan takes {scan:.2} s");
    println!("{:40} {:>8} {:>8} {:>8} {:>12}", "", "first", "median", "worst", "scan/median");
    for (name, mut times) in results {
        let first = times[0];
        times.sort_by(f64::total_cmp);
        let (median, worst) = (times[ROUNDS / 2], times[ROUNDS - 1]);
        println!("{name:40} {first:>7.2}s {median:>7.2}s {worst:>7.2}s {:>12.1}", scan / median);
    }
}

/// Three days up to now, and on at the same rate until it has caught up with the clock. Returns how many that made.
fn record(folder: &Path, size: u64) -> u64 {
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

/// Lists every connection and adds up by pod. In seconds.
fn scan(folder: &Path) -> f64 {
    let query = Query { group_by: "pod".parse().ok(), ..Query::default() };
    let (mut totals, began) = (Totals::new(&query), Instant::now());
    let each = |record: Option<&Record>| {
        record.into_iter().for_each(|record| totals.add_record(&query, record));
        ControlFlow::Continue(())
    };
    Reader::new(folder).flows(&query, each).unwrap();
    began.elapsed().as_secs_f64()
}
