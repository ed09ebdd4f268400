//! Each view of the page in Chromium, from a real agent with a large history, beside a scan of that history.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on has nothing better to do than say so")]

#[path = "../../tests/support/browser.rs"]
mod browser;
#[path = "../support/history.rs"]
mod history;

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use podwire_lab::Lab;
use podwire_model::{Query, Record};
use podwire_store::Reader;
use serde_json::json;

use crate::browser::{Browser, serve_page};

const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");
/// The first is the one that finds nothing cached in the agent.
const ROUNDS: usize = 5;

const TRAFFIC: &[&str] = &[".end", "canvas", "tbody tr"];
const TABLE: &[&str] = &["tbody tr"];
/// Each with the fragment of its URL, and what is on the page once it is drawn.
const VIEWS: &[(&str, &str, &[&str])] = &[
    ("the first view: the last 15 minutes", "", TRAFFIC),
    ("the last hour", "since=1h", TRAFFIC),
    ("the last 24 hours", "since=24h", TRAFFIC),
    ("all history", "since=all", TRAFFIC),
    ("one namespace, in the last 15 minutes", "namespace=team-1", TRAFFIC),
    ("one namespace, in all history", "since=all&namespace=team-1", TRAFFIC),
    ("one DNS name, in all history", "since=all&fqdn=api-1.service.example.com", TRAFFIC),
    ("the newest connections of all history", "since=all&rows=connections", TRAFFIC),
    ("the largest connections of all history", "since=all&rows=connections&sort=-received", TRAFFIC),
    ("whois, a day ago", "tab=whois&ours=192.0.2.11&at=24h", &[".verdict"]),
    ("the bill of all history", "tab=bill", TABLE),
    ("the same by workload", "tab=bill&by=workload", TABLE),
    ("the same by DNS name", "tab=bill&by=dns", TABLE),
    ("the namespaces that can have policies", "tab=policy", &["a.button"]),
    ("one namespace's policies", "tab=policy&for=team-1", &["pre"]),
];

fn main() {
    let (Some(lab), Some(browser)) = (Lab::start(), Browser::find()) else { return };
    let temporary = tempfile::tempdir().unwrap();
    let (folder, made) = history::prepare(temporary.path());

    let (node, desk) = (lab.node().start(), lab.outside());
    let mut agent = node.spawn(PODWIRE, &["agent", "--cri=none", "--data-dir", folder.to_str().unwrap()]);
    agent.wait_for_output("recording;");
    let socket = format!("--socket={}", node.path("/run/podwire/agent.sock").display());
    let (_server, url) = serve_page(desk, PODWIRE, &[&socket]);
    let measure = |(name, view, parts): &(&'static str, &str, &[&str])| {
        let given = json!({"url": format!("{url}#{view}"), "parts": parts, "rounds": ROUNDS});
        let printed = browser.run(desk, "draw-time.js", given);
        let times = printed.lines().filter_map(|line| line.split_once("took ")?.1.parse::<f64>().ok());
        (*name, times.map(|millis| millis / 1000.0).collect::<Vec<_>>())
    };
    let results = Vec::from_iter(VIEWS.iter().map(measure));
    let scan = scan(&folder);
    println!("\n{made} connections in three days; a plain scan takes {scan:.2} s");
    println!("{:40} {:>8} {:>8} {:>8} {:>12}", "", "first", "median", "worst", "scan/median");
    for (name, mut times) in results {
        let first = times[0];
        times.sort_by(f64::total_cmp);
        let (median, worst) = (times[ROUNDS / 2], times[ROUNDS - 1]);
        println!("{name:40} {first:>7.2}s {median:>7.2}s {worst:>7.2}s {:>12.1}", scan / median);
    }
}

/// Reads every connection. In seconds.
fn scan(folder: &Path) -> f64 {
    let began = Instant::now();
    Reader::new(folder).flows(&Query::default(), |_: Option<&Record>| ControlFlow::Continue(())).unwrap();
    began.elapsed().as_secs_f64()
}
