//! A time means all of its last unit.

use std::time::Duration;

use podwire_lab::{Lab, Listen, Serve, full};
use podwire_model::Timestamp;
use serde_json::json;

use crate::routes::Routes;
use crate::support::assert_has;
use crate::{now, time_of, wait_past};

const MINUTE: i64 = 60_000;

fn start_of(time: Timestamp, unit: i64) -> Timestamp {
    Timestamp::from_millis(time.millis() / unit * unit)
}

#[test]
fn a_connection_is_found_by_the_day_hour_minute_or_second_in_which_it_was_made() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let Some(routes) = Routes::start(&lab, &node, None, &[]) else { return };
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(25), Serve::greet("mail")));
    let client = node.in_cgroup("system.slice/mail.service").traffic("exim");

    // Only a history that holds the whole minute can be sure of it.
    let whole = if full() { MINUTE } else { 1000 };
    let first = start_of(now(), whole) + Duration::from_millis(whole.unsigned_abs() + 300);
    std::thread::sleep(first.since(now()));
    wait_past(first);
    // It begins and ends within one second, and well after the start of that.
    let (seen, at) =
        std::iter::repeat_with(|| (now(), client.visit(to, 1, 0..0).remove(0).greeting.peer, now()))
            .take(100)
            .find(|(before, _, after)| {
                start_of(*before, 1000) == start_of(*after, 1000) && before.millis() % 1000 > 100
            })
            .map(|(before, seen, _)| (seen, before))
            .unwrap();
    let text = at.to_string();
    let times = [
        (text[..10].to_owned(), 24 * 60 * MINUTE),
        (text[..13].to_owned(), 60 * MINUTE),
        (text[..16].replace('T', " "), MINUTE),
        (text[..19].to_owned(), 1000),
        ((at.millis() / 1000).to_string(), 1000),
    ];
    let report: String = times.iter().map(|(time, _)| format!("{seen} {time}\n")).collect();
    std::fs::write(node.path("/run/report"), report).unwrap();

    let until = start_of(at, whole) + Duration::from_millis(whole.unsigned_abs());
    std::thread::sleep(until.since(now()));
    routes.check_each(until, |route| {
        let of_the_file = route.whois_all(&["--file=/run/report", "--tz=UTC", "--within=0"]);
        assert_eq!(of_the_file.len(), times.len());
        for ((time, unit), of_its_line) in times.iter().zip(of_the_file) {
            let of_the_flag = route.whois(&[&seen.to_string(), "--at", time, "--tz=UTC", "--within=0"]);
            for answer in [of_the_flag, of_its_line] {
                assert_has(&answer["matches"][0], json!({"owner": {"name": "mail.service"}, "local": seen}));
                assert!(*unit > whole || answer["answer"] == "exact", "{answer}");
                let since = start_of(at, *unit).millis();
                let searched = ["since", "until"].map(|edge| time_of(&answer["window"][edge]).millis());
                assert_eq!(searched, [since, since + unit], "{time}");
            }
        }
    });
}
