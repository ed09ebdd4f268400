//! The CPU time of `flows -o csv`, `flows -o json` and `whois --file`, beside the store's own for the same work.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on has nothing better to do than say so")]

#[path = "../support/history.rs"]
mod history;

use std::fs;
use std::ops::ControlFlow;
use std::process::{Command, Stdio};

use podwire_lab::Lab;
use podwire_model::{Query, Question, Record, Scope, When};
use podwire_store::Reader;

const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");
const QUESTIONS: u64 = 20_000;
const ROUNDS: usize = 3;

fn main() {
    let Some(lab) = Lab::start() else { return };
    let (temporary, files) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (folder, made) = history::prepare(temporary.path());
    let folder = folder.to_str().unwrap();
    let node = lab.node().start();
    let mut agent = node.spawn(PODWIRE, &["agent", "--cri=none", "--data-dir", folder]);
    agent.wait_for_output("recording;");
    let socket = format!("--socket={}", node.path("/run/podwire/agent.sock").display());

    let (records, questions) = sample(&Reader::new(folder), made.div_ceil(QUESTIONS));
    let line = |question: &Question| {
        format!("{} {} {}\n", question.address.unwrap(), question.peer.unwrap(), question.when.unwrap().at)
    };
    let file = files.path().join("questions.txt");
    fs::write(&file, questions.iter().map(line).collect::<String>()).unwrap();
    let scan = cpu_seconds(None, || {
        Reader::new(folder).flows(&Query::default(), |_: Option<&Record>| ControlFlow::Continue(())).unwrap();
    });
    let look_ups = cpu_seconds(None, || {
        let keep_going = &mut || ControlFlow::Continue(());
        Reader::new(folder).whois_many(&questions, &Scope::EVERYTHING, keep_going, &mut |_, _| {}).unwrap();
    });

    println!("\n{records} records, and {} questions in random order", questions.len());
    println!(
        "{:34} {:>12} {:>12} {:>8}",
        "CPU for a record or a question", "all of it", "the store's", "ratio"
    );
    let file = format!("--file={}", file.display());
    time_health(folder, &socket);
    for (command, count, of_store) in
        [(["flows", "--since=4d"], records, scan), (["whois", &file], questions.len() as u64, look_ups)]
    {
        for format in ["csv", "json"] {
            for (name, source) in [("a folder", &format!("--data-dir={folder}")), ("an agent", &socket)] {
                let all = cpu_seconds(Some(agent.pid()), || {
                    let mut podwire = Command::new(PODWIRE);
                    podwire.args(command).args(["-o", format, source]).stdout(Stdio::null());
                    let output = podwire.output().unwrap();
                    // The other codes are verdicts.
                    assert_ne!(output.status.code(), Some(2), "{}", String::from_utf8_lossy(&output.stderr));
                });
                let [micros, stores] = [all, of_store].map(|seconds| seconds * 1e6 / count as f64);
                let what = format!("{} -o {format}, from {name}", command[0]);
                println!("{what:34} {micros:>9.2} µs {stores:>9.2} µs {:>8.1}", all / of_store);
            }
        }
    }
}

fn time_health(folder: &str, socket: &str) {
    for since in ["--since=15m", "--since=4d"] {
        for (name, source) in [("a folder", &*format!("--data-dir={folder}")), ("an agent", socket)] {
            let round = |_| {
                let began = std::time::Instant::now();
                let output =
                    Command::new(PODWIRE).args(["health", since, "-o", "json", source]).output().unwrap();
                assert_ne!(output.status.code(), Some(2), "{}", String::from_utf8_lossy(&output.stderr));
                began.elapsed()
            };
            eprintln!(
                "health {since}, from {name}: {:.2?} by the clock",
                (0..ROUNDS).map(round).min().unwrap()
            );
        }
    }
}

/// Counts the records, and asks about one in `every` as its far side would.
fn sample(reader: &Reader, every: u64) -> (u64, Vec<Question>) {
    let (mut count, mut questions) = (0_u64, Vec::new());
    let each = |record: Option<&Record>| {
        count += u64::from(record.is_some());
        questions.extend(record.filter(|_| count.is_multiple_of(every)).map(|record| Question {
            address: Some(record.seen_as()),
            peer: Some(record.remote),
            proto: None,
            when: Some(When::new(record.start, When::DEFAULT_WITHIN)),
        }));
        ControlFlow::Continue(())
    };
    reader.flows(&Query::default(), each).unwrap();
    fastrand::Rng::with_seed(1).shuffle(&mut questions);
    (count, questions)
}

/// The least that `work` takes in some rounds: in this process, in those that it waits for, and in `agent`.
fn cpu_seconds(agent: Option<u32>, mut work: impl FnMut()) -> f64 {
    let ticks = |pid: u32| -> u64 {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        // utime, stime, cutime and cstime, in hundredths of a second.
        let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
        times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    let all = || agent.into_iter().chain([std::process::id()]).map(ticks).sum::<u64>();
    let round = |_| {
        let before = all();
        work();
        all() - before
    };
    (0..ROUNDS).map(round).min().unwrap() as f64 / 100.0
}
