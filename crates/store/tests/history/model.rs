//! Random histories, against a model that keeps every change in a list.

use std::collections::BTreeMap;
use std::path::PathBuf;

use podwire_model::{Change, Counts, Direction, Question, Record, Timestamp, Window};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::fixture::*;

#[derive(Clone, Debug)]
enum Event {
    Write {
        touches: Vec<Touch>,
        fails_first: bool,
    },
    /// Moves the clock by this many seconds.
    Pass(i64),
    Restart {
        killed: bool,
    },
    /// Lets this many hours go by, and the compactor do its work.
    Idle(i64),
    /// Seconds back from the time of an earlier write, and a length.
    Ask(prop::sample::Index, i64, i64),
}

/// A change to the connection in one of a few places.
#[derive(Clone, Debug)]
struct Touch {
    place: usize,
    /// The id of a connection that takes the place over, if the old one has ended.
    new_id: Option<u64>,
    seconds_ago: i64,
    bytes: Option<u64>,
    ends: bool,
    unresolved: bool,
    name: u8,
}

fn touch() -> impl Strategy<Value = Touch> {
    let seconds_ago = prop_oneof![4 => 0..3i64, 1 => 0..2 * HOUR];
    let bytes = prop::option::weighted(0.85, prop_oneof![1 => Just(0), 3 => 1..1000u64]);
    let flags = (prop::bool::weighted(0.4), prop::bool::weighted(0.3));
    (0..6usize, prop::option::weighted(0.7, any::<u64>()), seconds_ago, bytes, flags, 0..4u8).prop_map(
        |(place, new_id, seconds_ago, bytes, (ends, unresolved), name)| Touch {
            place,
            new_id,
            seconds_ago,
            bytes,
            ends,
            unresolved,
            name,
        },
    )
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        10 => (prop::collection::vec(touch(), 0..5), prop::bool::weighted(0.1))
            .prop_map(|(touches, fails_first)| Event::Write { touches, fails_first }),
        5 => (0..70i64).prop_map(Event::Pass),
        2 => (HOUR / 2..HOUR).prop_map(Event::Pass),
        1 => prop_oneof![-200..0i64, -5 * HOUR..5 * HOUR].prop_map(Event::Pass),
        1 => any::<bool>().prop_map(|killed| Event::Restart { killed }),
        2 => prop_oneof![8 => Just(0), 1 => Just(25)].prop_map(Event::Idle),
        3 => (any::<prop::sample::Index>(), -100..200i64, prop_oneof![1..200i64, 1..3 * HOUR])
            .prop_map(|(write, back, length)| Event::Ask(write, back, length)),
    ]
}

/// A run of the writer, and a slice.
type Epoch = (u32, PathBuf);

/// Filters and groupings that read each sort of column.
const TOTALS: [(&str, &str); 7] = [
    ("", "pod,direction"),
    ("namespace=n1", "owner,peer-pod"),
    ("not-direction=in to-port=80", "port"),
    ("port=80", "namespace"),
    ("port=1001", "namespace"),
    ("ip=10.0.0.0/31", "remote-ip,peer"),
    ("pid=4121", "pid"),
];

#[derive(Default)]
struct Model {
    changes: BTreeMap<u64, Vec<Change>>,
    /// Each place's connection: its id, its start, and when it ended.
    places: BTreeMap<usize, (u64, i64, Option<Epoch>)>,
}

impl Model {
    fn change(&mut self, touch: &Touch, now: i64, epoch: &Epoch) -> Change {
        let seen = now - touch.seconds_ago;
        let (id, start) = match self.places.get(&touch.place) {
            Some(&(id, start, None)) => (id, start),
            // Corrections after the end are promised only within a run, up to the next slice.
            Some(&(id, start, Some(ref ended))) if ended == epoch && touch.new_id.is_none() => (id, start),
            _ => (touch.new_id.unwrap_or(self.changes.len() as u64), seen - i64::from(touch.name)),
        };
        self.places.insert(touch.place, (id, start, touch.ends.then(|| epoch.clone())));
        let change = if touch.ends { ended(id, start, seen, 0) } else { open(id, start, seen, 0) };
        let mut change = of(&format!("n{}", id % 3), 1000 + touch.place as u16, change);
        change.record.direction = Direction::ALL[(id >> 8) as usize % 4];
        change.record.peer.watched = touch.place.is_multiple_of(2);
        change.record.counts = touch.bytes.and_then(sent);
        change.record.unresolved = touch.unresolved;
        change.record.owner.process = Some(format!("p{}", touch.name).into());
        change.record.backend = format!("10.0.0.{}:80", id % 4).parse().ok();
        self.changes.entry(id).or_default().push(change.clone());
        change
    }

    fn flows(&self, window: Window) -> Vec<Record> {
        let minute = |millis: i64| millis / 60_000;
        let minutes = minute(window.since.millis())..=minute(window.until.millis() - 1);
        let flow = |changes: &Vec<Change>| {
            let mut record = changes.last().unwrap().record.clone();
            record.end = record.end.map(|end| end.max(record.start));
            let inside = changes.iter().filter(|each| minutes.contains(&minute(each.last_seen.millis())));
            let bytes = total(inside);
            record.counts = counts(changes, bytes);
            let (earliest, latest) = span(changes);
            (minute(earliest.millis()) <= *minutes.end() && minute(latest.millis()) >= *minutes.start())
                .then_some(record)
        };
        self.changes.values().filter_map(flow).collect()
    }

    /// Whole connections, with no regard for buckets.
    fn whois(&self, question: &Question) -> Vec<Record> {
        let (window, timeless) = (question.when.unwrap().window(), Question { when: None, ..*question });
        let lived_then = |record: &Record| {
            let (earliest, latest) = span(&self.changes[&record.id.0]);
            earliest < window.until && latest >= window.since
        };
        self.flows(ALL_TIME)
            .into_iter()
            .filter(|record| timeless.matches(record) && lived_then(record))
            .collect()
    }

    fn unfinished(&self) -> Vec<Change> {
        let unfinished = |changes: &Vec<Change>| {
            let mut last = changes.last().unwrap().clone();
            last.record.counts = counts(changes, total(changes.iter()));
            last.record.end.is_none().then_some(last)
        };
        self.changes.values().filter_map(unfinished).collect()
    }
}

/// From the earliest to the latest time that a connection was given.
fn span(changes: &[Change]) -> (Timestamp, Timestamp) {
    let times = || changes.iter().flat_map(|change| [change.record.start, change.last_seen]);
    let is_open = changes.last().unwrap().record.end.is_none();
    (times().min().unwrap(), if is_open { Timestamp::MAX } else { times().max().unwrap() })
}

fn total<'a>(changes: impl Iterator<Item = &'a Change>) -> u64 {
    changes.filter_map(|change| change.record.counts).map(|counts| counts.tx_bytes).sum()
}

fn counts(changes: &[Change], bytes: u64) -> Option<Counts> {
    let is_known = total(changes.iter()) > 0 || changes.iter().all(|change| change.record.counts.is_some());
    sent(bytes).filter(|_| is_known)
}

fn check(history: &History, model: &Model, window: Window) {
    let mut stored = history.flows(window);
    stored.sort_by_key(|record| record.id);
    let expected = model.flows(history.reader.align(window).unwrap());
    assert_eq!(stored, expected, "{window:?}");
    for (conditions, by) in TOTALS {
        let totals = history.totals(window, conditions, by);
        assert_eq!(totals, added_up(&expected, conditions, by), "{conditions} by {by} in {window:?}");
    }
}

fn check_whois(history: &History, model: &Model, time: i64, within: u64) {
    for (address, peer) in [("192.0.2.11:1001", ""), ("192.0.2.11", "192.0.2.1:80"), ("", "10.0.0.2")] {
        let question = question(address, peer, time, within);
        let mut matches = history.ask(&question).matches;
        matches.sort_by_key(|record| record.id);
        assert_eq!(matches, model.whois(&question), "{question:?}");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: if std::env::var_os("PODWIRE_FULL").is_some() { 250 } else { 32 },
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_store_agrees_with_a_list_of_changes(events in prop::collection::vec(event(), 1..100)) {
        let (history, mut writer) = History::started();
        let (mut model, mut now, mut run, mut times) = (Model::default(), 0, 0, vec![0]);
        for event in events {
            match event {
                Event::Write { touches, fails_first } => {
                    let epoch = (run, history.slices().pop().unwrap());
                    let changes: Vec<_> = touches.iter().map(|touch| model.change(touch, now, &epoch)).collect();
                    if fails_first && !changes.is_empty() {
                        history.refusing(|| writer.write(&changes, &[], at(now))).unwrap_err();
                    }
                    writer.write(&changes, &[], at(now)).unwrap();
                    times.push(now);
                }
                Event::Idle(hours) => {
                    now = idle(&mut writer, now, hours);
                    // A new slice may have begun, in which the one before takes no corrections for long.
                    run += 1;
                }
                Event::Pass(seconds) => now += seconds,
                Event::Restart { killed } => {
                    if killed { drop(writer) } else { writer.close(at(now)).unwrap() }
                    (writer, run) = (history.writer(now), run + 1);
                    assert_eq!(writer.unfinished().unwrap(), model.unfinished());
                }
                Event::Ask(write, back, length) => {
                    let since = write.get(&times) - back;
                    check(&history, &model, window(since, since + length));
                    // Open connections are known only up to the present.
                    writer.write(&[], &[], at(now)).unwrap();
                    check_whois(&history, &model, since.min(now), length as u64 / 4);
                }
            }
        }
        check(&history.copy(), &model, ALL_TIME);
        idle(&mut writer, now, 2);
        check(&history, &model, ALL_TIME);
    }
}
