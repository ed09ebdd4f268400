//! `make bench-bucket`: what `podwire whois --bucket` takes, with one day kept and with fourteen.
//!
//! The argument is the number of nodes: 1,000 by default.
#![allow(clippy::unwrap_used, reason = "a benchmark that breaks should stop")]

#[path = "../../tests/support/fleet.rs"]
mod fleet;

use std::time::{Duration, Instant, SystemTime};

use podwire_lab::{Lab, Receivers, S3};
use podwire_model::Timestamp;

use crate::fleet::{DAY, HOUR, MadeUpNode, Turnstile};

const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");
/// The nodes that are asked about have a slice for every hour. The others have one a day.
const BUSY_NODES: u32 = 2;
const QUESTIONS: u32 = 20;
/// About what a request to S3 takes within its region.
const FAR: Duration = Duration::from_millis(25);

fn main() {
    podwire_lab::helper_main(&[]);
    let nodes = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(1000);
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["weed"])) else {
        std::process::exit(1)
    };
    let (host, until) = (lab.outside(), Timestamp::from(SystemTime::now()) - HOUR);
    let s3 = S3::start(&receivers, host);
    let turnstiles = [Duration::ZERO, FAR].map(|delay| Turnstile::before(host, s3.address(), delay));
    for days in [1, 14] {
        let node = |number| {
            let (busy_hours, connections) = if number < BUSY_NODES { (24, 10_000) } else { (1, 20) };
            MadeUpNode { number, until, days, retention: DAY * 15, busy_hours, connections }
        };
        let (prefix, server) = (&format!("days-{days}"), s3.address());
        std::thread::scope(|threads| {
            for first in 0..4 {
                threads.spawn(move || {
                    for number in (first..nodes).step_by(4) {
                        node(number).upload(host, server, prefix);
                        if number % 100 == 99 {
                            eprintln!("{} of {nodes} nodes are in the bucket", number + 1);
                        }
                    }
                });
            }
        });

        println!("{nodes} nodes and {days} days:");
        for (turnstile, place) in turnstiles.iter().zip(["beside the server", "25 ms from it"]) {
            let ask = |nth: u32| {
                let record =
                    node(nth % BUSY_NODES).connection(nth * days * 24 / QUESTIONS, 400 * nth + nth % 5);
                let address = if nth % 4 < 2 { record.seen_as() } else { record.local };
                let question = format!(
                    "whois {address} --at {} --within 1s --bucket s3://podwire/{prefix} -o json",
                    record.end.unwrap() + Duration::from_millis(1)
                );
                let began = Instant::now();
                let output = S3::spawn(
                    host,
                    (turnstile.address, S3::READER),
                    PODWIRE,
                    &Vec::from_iter(question.split(' ')),
                )
                .finish();
                let (took, [requests, bytes]) = (began.elapsed(), turnstile.take());
                assert!(output.stdout.contains(record.owner.identity.name.as_deref().unwrap()), "{output:?}");
                [took.as_millis() as usize, requests, bytes >> 10]
            };
            let costs = Vec::from_iter((0..QUESTIONS).map(ask));
            let [time, requests, size] = [0, 1, 2].map(|figure| {
                let mut all = Vec::from_iter(costs.iter().map(|it| it[figure]));
                all.sort_unstable();
                format!("{} (at most {})", all[all.len() / 2], all[all.len() - 1])
            });
            println!("  {place:18} {time} ms, {requests} requests, {size} KiB");
        }
    }
}
