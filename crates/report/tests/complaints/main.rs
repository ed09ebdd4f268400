//! Complaints and lists, from their bytes to their questions.

#![expect(clippy::unwrap_used, reason = "the tests' helpers fail as the tests do")]

mod chosen;
mod limits;
mod lists;
mod logs;
mod mails;
mod notices;
mod records;
mod times;

use std::time::Duration;

use podwire_report::complaint::{Complaint, Ours};
use podwire_report::questions::{Asked, Entry, Questions};
use podwire_report::time::Clock;

const US: &str = "192.0.2.11";
/// What most of the tests' complaints come to.
const HOST: &str = "192.0.2.11 at 11:06:49";
const END: &str = "192.0.2.11:40112 at 11:06:49";
const BOTH: &str = "192.0.2.11:40112 to 198.51.100.7:22 at 11:06:49";

fn clock() -> Clock {
    let zone = "UTC".parse::<podwire_report::time::Zone>().unwrap().unchosen();
    Clock { now: "2027-01-04T12:00:00Z".parse().unwrap(), zone, date_order: None }
}

fn read(text: impl AsRef<[u8]>) -> anyhow::Result<Complaint> {
    Complaint::read(text.as_ref(), &clock(), &Asked::default())
}

/// As the command does it, only addresses that the complaint asks about can be ours.
fn questions(text: impl AsRef<[u8]>, ours: &[&str]) -> anyhow::Result<Questions> {
    let complaint = read(text)?;
    let asked = complaint.addresses().into_iter().map(|(ip, _)| ip);
    complaint.questions(&Ours::from_iter(asked.filter(|ip| ours.contains(&ip.to_string().as_str()))))
}

/// In UTC, without the date if that is 12 December 2026, and with the length if that is over a second.
fn describe(entry: &Entry) -> String {
    let question = match &entry.asked {
        Ok(asked) => asked.question(Duration::ZERO),
        Err(error) => return format!("refused: {error:#}"),
    };
    let when = question.when.map(|when| {
        let at = when.at.to_string()[..19].replace("2026-12-12T", "");
        if when.length.as_secs() > 1 { format!("at {at} for {:?}", when.length) } else { format!("at {at}") }
    });
    let parts =
        [question.address.map(|end| end.to_string()), question.peer.map(|end| format!("to {end}")), when];
    Vec::from_iter(parts.into_iter().flatten()).join(" ")
}

fn answer(text: impl AsRef<[u8]>, ours: &[&str]) -> String {
    match questions(text, ours) {
        Ok(questions) => Vec::from_iter(questions.lines.iter().map(describe)).join("; "),
        Err(error) => format!("refused: {error:#}"),
    }
}

/// An expectation that begins with `!` is words of a refusal. All failures are told at once.
#[track_caller]
fn check_with(ours: &[&str], cases: &[(&str, &str)]) {
    let failures = cases.iter().filter_map(|(text, expected)| {
        let got = answer(text, ours);
        let is_right = match expected.strip_prefix('!') {
            Some(words) => got.starts_with("refused: ") && got.contains(words),
            None => got == *expected,
        };
        (!is_right)
            .then(|| format!("{text}\n  ours:     {ours:?}\n  expected: {expected}\n  got:      {got}\n"))
    });
    let failures = Vec::from_iter(failures);
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

/// For texts whose words tell the ends apart, whether or not our address is known.
#[track_caller]
fn check(cases: &[(&str, &str)]) {
    check_with(&[], cases);
    check_with(&[US], cases);
}

#[track_caller]
fn check_note(text: &str, words: &str) {
    let notes = questions(text, &[US]).unwrap().notes;
    assert!(notes.iter().any(|note| note.contains(words)), "{text}: {notes:?}");
}
