//! Takes a written date and time apart. Every word must find its place, so that nothing is passed over.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::civil::{Time, Weekday};
use jiff::fmt::temporal::Pieces;
use podwire_model::When;
use regex_lite::{Captures, Regex};

use super::zone;
use crate::pattern::pattern;

const MONTHS: &str = "january february march april may june july august september october november december";
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";

/// What joins a date to its time in ISO 8601 and in Apache's logs.
static JOINT: LazyLock<Regex> = pattern!(r"(?:(\d)[t_]|(/\d{4}):)(\d\d?:\d\d)");
static COMMENT: LazyLock<Regex> = pattern!(r"\(([^()]*)\)");
static TIME_OF_DAY: LazyLock<Regex> =
    pattern!(r"\b(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?(?: ?([ap])\.?m\b\.?)?| ?([ap])\.?m\b\.?)");
static ZONE_NAME: LazyLock<Regex> = pattern!(r"\b[a-z]+/[a-z][-a-z0-9_+/]*");
static OFFSET: LazyLock<Regex> = pattern!(r"(?:^|\s)(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?(?:\s|$)");
static NUMERIC_DATE: LazyLock<Regex> = pattern!(r"\b(\d{4}|\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d?)\b");

/// What a text says, before a clock and a zone are applied.
#[derive(Debug, Default)]
pub(super) struct Written {
    pub(super) day: Option<Day>,
    pub(super) weekday: Option<Weekday>,
    /// With its last unit.
    pub(super) time: Option<(Time, Duration)>,
    pub(super) zone: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Day {
    Date {
        year: Option<i16>,
        month: i8,
        day: i8,
    },
    /// A day and a month, in either order, and a year that may lack its century.
    Unordered(i8, i8, i16),
    Today,
    Yesterday,
    /// The weekday's latest occurrence before today.
    Last,
}

impl Written {
    /// `text` is in lower case, with single spaces.
    pub(super) fn parse(text: &str) -> Option<Self> {
        // Programs mostly write this, and the patterns below cost many times as much.
        if text.ends_with('z')
            && !text.contains(' ')
            && text.get(10..11) == Some("t")
            && let Some(written) = Self::basic(text)
        {
            return Some(Self { zone: Some("z".to_owned()), ..written });
        }
        let mut rest = JOINT.replace(text, "$1$2 $3").into_owned();
        let comment = take(&mut rest, &COMMENT, |found| Some(found[1].to_owned()))?;
        let time = take(&mut rest, &TIME_OF_DAY, time_of_day)?;
        let Some(mut written) = Self::around(rest, time) else { return Self::basic(text) };
        written.zone = written.zone.or(comment);
        (written.day.is_some() || written.weekday.is_some() || time.is_some()).then_some(written)
    }

    /// Reads what stands around the time of day.
    fn around(mut rest: String, time: Option<(Time, Duration)>) -> Option<Self> {
        let whole = |found: &Captures| Some(found[0].trim().to_owned());
        let name = take(&mut rest, &ZONE_NAME, whole)?;
        let offset = take(&mut rest, &OFFSET, whole)?;
        let mut written =
            Self { day: take(&mut rest, &NUMERIC_DATE, numeric_date)?, time, ..Self::default() };
        let (mut month, mut numbers, mut abbreviation, mut day_is_first) = (None, Vec::new(), None, false);
        for word in rest.split([' ', ',', '-', '/', '.']).filter(|word| !word.is_empty()) {
            let digits =
                ["st", "nd", "rd", "th"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word);
            match word {
                "at" | "on" | "of" => {}
                "today" => once(&mut written.day, Day::Today)?,
                "yesterday" => once(&mut written.day, Day::Yesterday)?,
                "last" => once(&mut written.day, Day::Last)?,
                "noon" => once(&mut written.time, (Time::constant(12, 0, 0, 0), Duration::from_secs(60)))?,
                _ if let Some(index) = position(MONTHS, word) => {
                    day_is_first = !numbers.is_empty();
                    once(&mut month, index + 1)?;
                }
                _ if let Some(index) = position(WEEKDAYS, word) => {
                    once(&mut written.weekday, Weekday::from_monday_zero_offset(index).ok()?)?;
                }
                _ if digits.starts_with(|c: char| c.is_ascii_digit()) => numbers.push(digits.parse().ok()?),
                _ if zone::is_abbreviation(word) => once(&mut abbreviation, word.to_owned())?,
                _ => return None,
            }
        }
        if month.is_some() || !numbers.is_empty() {
            let (day, year): (i16, _) = match numbers[..] {
                [day] => (day, None),
                [day, year @ 1000..=9999] | [year @ 1000..=9999, day] => (day, Some(year)),
                // HTTP's older form, `06-Jan-26`.
                [day, year @ 0..100] if day_is_first => (day, Some(2000 + year)),
                _ => return None,
            };
            once(&mut written.day, Day::Date { year, month: month?, day: day.try_into().ok()? })?;
        }
        // `09:14-10:00` could be a range, and `last` needs its weekday.
        let is_range =
            written.day.is_none() && offset.as_ref().is_some_and(|text| text.starts_with(['+', '-']));
        let is_cut_short = matches!(written.day, Some(Day::Last)) && written.weekday.is_none();
        // Go writes an offset and then its abbreviation.
        written.zone = offset.or(name).or(abbreviation);
        (!is_range && !is_cut_short).then_some(written)
    }

    /// ISO 8601 without separators, `20260106T091403Z`, and the like that only jiff knows.
    fn basic(text: &str) -> Option<Self> {
        let (stamp, zone) = text.split_once(' ').map_or((text, None), |(stamp, zone)| (stamp, Some(zone)));
        let pieces = Pieces::parse(stamp).ok().filter(|pieces| pieces.time_zone_annotation().is_none())?;
        let (date, offset) = (pieces.date(), pieces.to_numeric_offset());
        // jiff fills in the minutes and the seconds without saying so.
        let unit = When::last_unit(stamp.split_once('t').map_or("", |(_, clock)| clock));
        (zone.is_none() || offset.is_none()).then(|| Self {
            day: Some(Day::Date { year: Some(date.year()), month: date.month(), day: date.day() }),
            weekday: None,
            time: pieces.time().map(|time| (time, unit)),
            zone: offset.map(|offset| offset.to_string()).or(zone.map(str::to_owned)),
        })
    }
}

/// Cuts the first match out of `text`. Fails if there is one and `read` refuses it.
fn take<T>(text: &mut String, pattern: &Regex, read: impl Fn(&Captures) -> Option<T>) -> Option<Option<T>> {
    let Some(found) = pattern.captures(text) else { return Some(None) };
    let (value, place) = (read(&found)?, found.get(0)?.range());
    text.replace_range(place, " ");
    Some(Some(value))
}

fn once<T>(place: &mut Option<T>, value: T) -> Option<()> {
    place.replace(value).is_none().then_some(())
}

/// Of the name that begins with `word`, which has three letters at least.
fn position(names: &str, word: &str) -> Option<i8> {
    names.split(' ').position(|name| word.len() >= 3 && name.starts_with(word))?.try_into().ok()
}

fn time_of_day(found: &Captures) -> Option<(Time, Duration)> {
    let number = |group| found.get(group).map_or(Some(0), |digits| digits.as_str().parse::<i8>().ok());
    let hour = match (number(1)?, found.get(5).or(found.get(6))) {
        (hour, None) => hour,
        (hour @ 1..=12, Some(half)) => hour % 12 + if half.as_str() == "p" { 12 } else { 0 },
        _ => return None,
    };
    let nanoseconds = format!("{:0<9}", found.get(4).map_or("", |digits| digits.as_str())).parse().ok()?;
    // A leap second counts as the one before it.
    let second = number(3).map(|second| if second == 60 { 59 } else { second })?;
    let unit = When::last_unit(&format!("{:0>2}{}", &found[1], &found[0][found[1].len()..]));
    Some((Time::new(hour, number(2)?, second, nanoseconds).ok()?, unit))
}

fn numeric_date(found: &Captures) -> Option<Day> {
    let small = |group: usize| found[group].parse::<i8>().ok();
    match found[1].len() {
        4 => Some(Day::Date { year: found[1].parse().ok(), month: small(2)?, day: small(3)? }),
        _ => Some(Day::Unordered(small(1)?, small(2)?, found[3].parse().ok()?)),
    }
}
