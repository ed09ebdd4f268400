//! Times, as people type and read them.

use std::sync::LazyLock;
use std::time::SystemTime;

use jiff::ZonedDateTime;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use podwire_model::{ParseError, Timestamp};

use crate::units;

const FORMS: &str = "a time such as 5m, '2h ago', now, 09:14, '2026-01-06 09:14' or 2026-01-06T09:14:03Z";
const ONE_MOMENT: &str =
    "one moment here, as the clocks changed then: add an offset, as in 2026-10-25T02:30+02:00";

static LOCAL: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
/// One reading, so that `--since 2h --until 1h` is an hour exactly.
static STARTED: LazyLock<Timestamp> = LazyLock::new(now);

/// What a text says, before a zone is applied.
enum Reading {
    Exact(Timestamp),
    Local(DateTime),
}

/// Each is given the text, the time now, and the local clock's reading of it.
type Form = fn(&str, Timestamp, DateTime) -> Option<Reading>;

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

pub(crate) fn parse(text: &str) -> Result<Timestamp, ParseError> {
    parse_at(text, *STARTED, &LOCAL)
}

/// The local date and time, with the zone.
pub(crate) fn in_full(time: Timestamp) -> String {
    local(time).strftime("%F %T %Z").to_string()
}

/// Both ends, without saying the date or the zone twice.
pub(crate) fn span(from: Timestamp, to: Timestamp) -> String {
    let (from, to) = (local(from), local(to));
    let first = if from.offset() == to.offset() { "%F %T" } else { "%F %T %Z" };
    let second = if from.date() == to.date() { "%T %Z" } else { "%F %T %Z" };
    format!("{} to {}", from.strftime(first), to.strftime(second))
}

/// One word for a table: the local time, with its date unless that is today.
pub(crate) fn in_brief(time: Timestamp) -> String {
    let time = local(time);
    time.strftime(if time.date() == local(*STARTED).date() { "%T" } else { "%FT%T" }).to_string()
}

fn local(time: Timestamp) -> ZonedDateTime {
    jiff::Timestamp::from(time).to_zoned_datetime(LOCAL.clone())
}

fn parse_at(typed: &str, now: Timestamp, zone: &TimeZone) -> Result<Timestamp, ParseError> {
    let text = typed.trim().to_ascii_lowercase();
    let (text, zone) = text.strip_suffix(" utc").map_or((&*text, zone.clone()), |text| (text, TimeZone::UTC));
    let forms: [Form; 4] = [word, dated, time_of_day, relative];
    match forms.iter().find_map(|form| form(text, now, zone.to_datetime(now.into()))) {
        Some(Reading::Exact(time)) => Ok(time),
        Some(Reading::Local(time)) => match zone.to_ambiguous_timestamp(time) {
            // Some zones skip midnight, and a day still has a start.
            moment if moment.is_ambiguous() && time.time() != Time::MIN => {
                Err(ParseError::new(typed, ONE_MOMENT))
            }
            moment => moment.compatible().map(Timestamp::from).map_err(|_| ParseError::new(typed, FORMS)),
        },
        None => Err(ParseError::new(typed, FORMS)),
    }
}

fn word(text: &str, now: Timestamp, clock: DateTime) -> Option<Reading> {
    let day = match text {
        "now" => return Some(Reading::Exact(now)),
        "today" => clock.date(),
        "yesterday" => clock.date().yesterday().ok()?,
        _ => return None,
    };
    Some(Reading::Local(day.to_datetime(Time::MIN)))
}

fn dated(text: &str, _: Timestamp, _: DateTime) -> Option<Reading> {
    if let Ok(time) = text.parse() {
        return Some(Reading::Exact(time));
    }
    // As a plain date and time, a text would lose the zone that it names in brackets.
    match text.contains('[') {
        true => text.parse::<ZonedDateTime>().ok().map(|time| Reading::Exact(time.timestamp().into())),
        false => text.parse().ok().map(Reading::Local),
    }
}

/// Its latest past occurrence.
fn time_of_day(text: &str, _: Timestamp, clock: DateTime) -> Option<Reading> {
    let (hour, _) =
        text.split_once(':').filter(|_| text.chars().all(|c| matches!(c, '0'..='9' | ':' | '.')))?;
    let today =
        clock.date().to_datetime(format!("{}{text}", if hour.len() == 1 { "0" } else { "" }).parse().ok()?);
    Some(Reading::Local(if today <= clock { today } else { today.yesterday().ok()? }))
}

fn relative(text: &str, now: Timestamp, _: DateTime) -> Option<Reading> {
    let length = text.strip_suffix(" ago").or_else(|| text.strip_prefix('-')).unwrap_or(text);
    units::parse_duration(length).map(|length| Reading::Exact(now - length))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_berlin(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let time = parse_at(text, "2026-01-06T12:00:00Z".parse().unwrap(), &zone);
        time.map(|time| time.to_string().replace(":00.000Z", "")).map_err(|error| error.to_string())
    }

    #[test]
    fn every_form_gives_its_moment() {
        for (typed, utc) in [
            (" Now ", "2026-01-06T12:00"),
            ("5m", "2026-01-06T11:55"),
            ("-1h30m", "2026-01-06T10:30"),
            ("2h ago", "2026-01-06T10:00"),
            ("3 days ago", "2026-01-03T12:00"),
            ("yesterday", "2026-01-04T23:00"),
            ("9:14", "2026-01-06T08:14"),
            ("13:01:00", "2026-01-05T12:01"),
            ("2025-07-01", "2025-06-30T22:00"),
            ("2026-01-06 09:14", "2026-01-06T08:14"),
            ("2026-01-06 09:14:00 UTC", "2026-01-06T09:14"),
            ("2026-01-06T09:14:00Z", "2026-01-06T09:14"),
            ("2026-01-06T09:14:00-05:00", "2026-01-06T14:14"),
        ] {
            assert_eq!(in_berlin(typed).as_deref(), Ok(utc), "{typed}");
        }
    }

    #[test]
    fn nothing_is_guessed() {
        for typed in
            ["", "5", "1230", "+5m", "25:00:00", "01/02/2026", "2026-02-30", "09:14+05:00", "1 month"]
        {
            assert!(in_berlin(typed).unwrap_err().contains("is not a time such as"), "{typed}");
        }
        for typed in ["2025-10-26 02:30", "2025-03-30 02:30"] {
            assert!(in_berlin(typed).unwrap_err().contains("add an offset"), "{typed}");
        }
    }
}
