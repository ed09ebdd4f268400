//! Turns a written time into one moment, or says why it names none or two.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::ZonedDateTime;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use podwire_model::{Timestamp, When, Window};
use regex_lite::Regex;

use super::written::{Day, Written};
use super::{STARTED, Zone};
use crate::pattern::pattern;
use crate::units;

const FORMS: &str =
    "is not a time such as 2026-01-06T09:14:03Z, 'Jan 6 09:14:03', 'yesterday 14:00' or '2h ago'";
/// Well above a mail header's date with its comment.
pub(super) const MAX_BYTES: usize = 200;
const MILLISECOND: Duration = Duration::from_millis(1);
/// How far a reporter's clock may be ahead of UTC.
const FARTHEST_ZONE: Duration = Duration::from_secs(14 * 3600);
/// Zones differ by multiples of this.
pub(crate) const QUARTER_HOUR_SECONDS: i64 = 900;
/// RFC 2822 gives these their meaning. It reads any other name as UTC, which would be a guess.
const MAIL_ZONES: [&str; 10] = ["ut", "gmt", "est", "edt", "cst", "cdt", "mst", "mdt", "pst", "pdt"];

/// What a time needs beside its text.
#[derive(Clone, Debug)]
pub struct Clock {
    pub now: Timestamp,
    /// For a time that names none.
    pub zone: Zone,
    pub date_order: Option<DateOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Clone, Debug)]
pub struct Moment {
    pub at: Timestamp,
    /// All that the text can mean, which is the whole of its last unit.
    named: Window,
    /// The text's own, or else the clock's.
    pub zone: Zone,
    /// In another zone, the text would be another moment.
    pub zone_is_assumed: bool,
    /// How soon the text comes round again, where a wrong zone could be why it has not yet.
    recurs_in: Option<Duration>,
    /// The text also named a weekday, which is not that of its date.
    pub(crate) has_wrong_weekday: bool,
}

impl Moment {
    pub fn when(&self, within: Duration) -> When {
        When { at: self.named.since, length: self.named.until.since(self.named.since), within }
    }

    /// From the start of this one through all of `last`, so `14:00` through `14:05` lasts six minutes.
    pub fn through(&self, last: &Self) -> anyhow::Result<Self> {
        anyhow::ensure!(
            self.named.since < last.named.until,
            "the range ends at {}, before it begins at {}",
            last.written_out(),
            self.written_out()
        );
        Ok(Self {
            named: Window { since: self.named.since, until: last.named.until },
            zone_is_assumed: self.zone_is_assumed || last.zone_is_assumed,
            ..self.clone()
        })
    }

    /// The shortest range that holds both.
    pub(crate) fn spanning(&self, other: &Self) -> Self {
        let first = if other.named.since < self.named.since { other } else { self };
        Self {
            named: Window { since: first.named.since, until: self.named.until.max(other.named.until) },
            zone_is_assumed: self.zone_is_assumed || other.zone_is_assumed,
            ..first.clone()
        }
    }

    pub(crate) fn weekday_warning(&self) -> Option<String> {
        self.has_wrong_weekday.then(|| {
            format!("the weekday does not fit the date; the date was taken, which is {}", self.written_out())
        })
    }

    pub(crate) fn named(&self) -> Window {
        self.named
    }

    /// Whether both name a second, and are as far apart as two zones can be.
    pub(crate) fn may_be_in_another_zone(&self, other: &Self) -> bool {
        let apart = self.at.millis() / 1000 - other.at.millis() / 1000;
        [self, other].iter().all(|it| it.named.until.since(it.named.since) <= Duration::from_secs(1))
            && apart % QUARTER_HOUR_SECONDS == 0
            && apart.unsigned_abs() <= FARTHEST_ZONE.as_secs()
    }

    /// The name of the zone, where the text had none of its own.
    pub fn assumed_zone(&self) -> Option<String> {
        self.zone_is_assumed.then(|| self.zone.name(self.at))
    }

    /// With its day of the week and its zone, for someone to check against what they typed.
    pub fn written_out(&self) -> String {
        format!("{} {}", self.zone.at(self.at).strftime("%A %-d %B %Y, %T"), self.zone.name(self.at))
    }

    /// What to tell someone who gave this time, if it is after `now`.
    pub fn future_warning(&self, now: Timestamp) -> Option<String> {
        let cure = match self.assumed_zone() {
            Some(zone) => format!("it was read in {zone}, so name the zone that it was written in with --tz"),
            None => "check its zone, and this machine's clock".to_owned(),
        };
        let ahead = units::duration(self.at.since(now));
        (self.at > now).then(|| format!("{} is {ahead} in the future; {cure}", super::in_full(self.at)))
    }

    /// What to tell someone whose time, lacking its year or its date, only just missed being the next one.
    pub fn recurrence_warning(&self) -> Option<String> {
        let ahead = units::duration(self.recurs_in?);
        Some(format!(
            "a time was taken for {} in {}, as its next occurrence is {ahead} in the future; if it was written \
             in a zone further east, name that zone with --tz, or write the date in full",
            self.zone.at(self.at).strftime("%F %T"),
            self.zone.name(self.at)
        ))
    }
}

impl Clock {
    pub fn new(zone: Option<Zone>, date_order: Option<DateOrder>) -> Self {
        Self { now: *STARTED, zone: zone.unwrap_or_else(Zone::local), date_order }
    }

    /// A date alone is the start of its day.
    pub fn read(&self, typed: &str) -> anyhow::Result<Moment> {
        let moment =
            if typed.len() > MAX_BYTES { Err(FORMS.to_owned()) } else { self.any_form(&tidy(typed)) };
        moment.map_err(|why| anyhow::anyhow!("{} {why}", quoted(typed)))
    }

    fn any_form(&self, text: &str) -> Result<Moment, String> {
        let exact = |at, named, zone| Moment {
            at,
            named,
            zone,
            zone_is_assumed: false,
            recurs_in: None,
            has_wrong_weekday: false,
        };
        if let Some((at, unit)) = self.relative(text) {
            // An age is cut short as a clock's time is, so what is 2h old may be nearly three hours old.
            let named = Window::through(at + MILLISECOND - unit, at);
            return Ok(exact(at, named, self.zone.clone()));
        }
        if let Some(named) = unix(text) {
            return Ok(exact(named.since, named, self.zone.clone()));
        }
        if let Some(time) = text.parse::<ZonedDateTime>().ok().or_else(|| mail(text)) {
            // jiff fills in the seconds, or the whole time of day, without saying so.
            let written = Written::parse(text.trim_start_matches("date:").split('[').next().unwrap_or(text));
            let unless_known = Duration::from_secs(if time.second() == 0 { 60 } else { 1 });
            let unit = written.map_or(Some(unless_known), |written| written.time.map(|(_, unit)| unit));
            let (at, zone) = (time.timestamp().into(), Zone::of(time.time_zone().clone()));
            return Ok(exact(at, all_of(unit, at, &zone), zone));
        }
        match Written::parse(text.trim_start_matches("date: ")) {
            Some(written) => refuse_range(text).and_then(|()| self.resolve(&written)),
            None if text.contains(['.', ',']) && text.replace(',', ".").parse::<f64>().is_ok() => {
                Err("is a spreadsheet's number, not a time: format its column as yyyy-mm-dd hh:mm:ss"
                    .to_owned())
            }
            None => Err(FORMS.to_owned()),
        }
    }

    /// With the last unit of its age.
    fn relative(&self, text: &str) -> Option<(Timestamp, Duration)> {
        let length = text.strip_suffix(" ago").or_else(|| text.strip_prefix('-')).unwrap_or(text);
        let length = match length.split_once(' ') {
            Some(("a" | "an", unit)) => format!("1 {unit}"),
            _ if text == "now" => return Some((self.now, MILLISECOND)),
            _ => length.to_owned(),
        };
        let at = self.now - units::parse_duration(&length)?;
        let number = length.trim_end_matches(char::is_alphabetic);
        let unit = units::parse_duration(&format!("1{}", &length[number.len()..]))?;
        let digits = number.trim_end().trim_end_matches(|c: char| c.is_ascii_digit());
        let decimals = if digits.ends_with(['.', ',']) { number.trim_end().len() - digits.len() } else { 0 };
        Some((at, (unit / 10_u32.saturating_pow(decimals as u32)).max(MILLISECOND)))
    }

    fn resolve(&self, written: &Written) -> Result<Moment, String> {
        let (time, unit) = written.time.unzip();
        let time = time.unwrap_or(Time::MIN);
        let civil = |zone: &Zone| self.date(written, time, zone).map(|date| date.to_datetime(time));
        let zone = match &written.zone {
            None => self.zone.clone(),
            Some(name) if let Some(zone) = self.explain_abbreviation(name, civil(&self.zone)?) => zone,
            Some(name) => name.parse().map_err(|why| format!("has no sure zone: {why}"))?,
        };
        let civil = civil(&zone)?;
        let moment = zone.rules.to_ambiguous_timestamp(civil);
        let change = match moment.offset() {
            AmbiguousOffset::Unambiguous { .. } => None,
            AmbiguousOffset::Gap { before, after } => Some(("never happened", before, after)),
            AmbiguousOffset::Fold { before, after } => Some(("happened twice", before, after)),
        };
        // Some zones skip midnight, and a day still has a start.
        if let Some((what, before, after)) = change.filter(|_| unit.is_some()) {
            let name = zone.rules.iana_name().unwrap_or("the local zone");
            return Err(format!(
                "{what} in {name}, as the clocks changed: add an offset, {before} or {after}"
            ));
        }
        let at = moment
            .compatible()
            .ok()
            .filter(|_| civil.year() >= 1970)
            .ok_or("has a year that is out of range")?
            .into();
        let recurs_in = self.recurs_in(written, civil, &zone);
        Ok(Moment {
            at,
            named: all_of(unit, at, &zone),
            zone,
            zone_is_assumed: written.zone.is_none(),
            recurs_in,
            has_wrong_weekday: false,
        })
    }

    fn recurs_in(&self, written: &Written, taken: DateTime, zone: &Zone) -> Option<Duration> {
        let is_open = matches!(written.day, None | Some(Day::Date { year: None, .. }));
        let later = is_open.then(|| Self { now: self.now + FARTHEST_ZONE, ..self.clone() })?;
        let next = later.date(written, taken.time(), zone).ok().filter(|date| *date != taken.date())?;
        let next = zone.rules.to_ambiguous_timestamp(next.to_datetime(taken.time())).compatible().ok()?;
        Some(Timestamp::from(next).since(self.now))
    }

    /// `IST` has one meaning beside `--tz Asia/Kolkata`. This machine's zone says nothing about a report's.
    fn explain_abbreviation(&self, name: &str, civil: DateTime) -> Option<Zone> {
        let rules = Some(&self.zone).filter(|zone| !zone.is_local).map(|zone| &zone.rules)?;
        let moment = rules.to_ambiguous_timestamp(civil);
        let readings = [moment.earlier().ok()?, moment.later().ok()?].map(|time| rules.to_offset_info(time));
        let meant = readings.iter().find(|reading| reading.abbreviation().eq_ignore_ascii_case(name))?;
        Some(Zone::of(TimeZone::fixed(meant.offset())))
    }

    /// What is left unsaid is its latest past occurrence.
    fn date(&self, written: &Written, time: Time, zone: &Zone) -> Result<Date, String> {
        let now = zone.at(self.now).datetime();
        let is_past = |date: &Date| date.to_datetime(time) <= now;
        let is_weekday = |date: &Date| written.weekday.is_none_or(|weekday| date.weekday() == weekday);
        let mut days = std::iter::successors(Some(now.date()), |date| date.yesterday().ok());
        let date = match written.day {
            None => days.find(|date| is_past(date) && is_weekday(date)),
            Some(Day::Today) => days.next(),
            Some(Day::Yesterday) => days.nth(1),
            Some(Day::Last) => days.skip(1).find(is_weekday),
            Some(Day::Date { year: Some(year), month, day }) => Date::new(year, month, day).ok(),
            // Leap years can be eight years apart.
            Some(Day::Date { year: None, month, day }) => {
                (0..=8).filter_map(|back| Date::new(now.year() - back, month, day).ok()).find(is_past)
            }
            Some(Day::Unordered(first, second, year)) => self.order(first, second, year, is_weekday)?,
        };
        match date {
            None => Err("names a day that the calendar does not have".to_owned()),
            Some(date) if is_weekday(&date) => Ok(date),
            Some(date) => Err(format!("has the wrong weekday: {}", date.strftime("%-d %B %Y is a %A"))),
        }
    }

    fn order(&self, a: i8, b: i8, year: i16, fits: impl Fn(&Date) -> bool) -> Result<Option<Date>, String> {
        let full_year = if year < 100 { 2000 + year } else { year };
        let (dmy, mdy) = (Date::new(full_year, b, a).ok(), Date::new(full_year, a, b).ok());
        match (self.date_order, dmy.filter(&fits), mdy.filter(&fits)) {
            (Some(DateOrder::Dmy), ..) => Ok(dmy),
            (Some(DateOrder::Mdy), ..) => Ok(mdy),
            (None, Some(dmy), Some(mdy)) if dmy != mdy => Err(format!(
                "is ambiguous: {} or {}; write one of those, or give --date-order dmy or mdy",
                dmy.strftime("%F (%-d %B)"),
                mdy.strftime("%F (%-d %B)")
            )),
            _ if year < 100 => Err("is ambiguous: write the year in full, or give --date-order".to_owned()),
            (None, first, second) => Ok(first.or(second).or(dmy).or(mdy)),
        }
    }
}

/// With no unit, the day that begins `at`, which a change of the clocks makes longer or shorter.
fn all_of(unit: Option<Duration>, at: Timestamp, zone: &Zone) -> Window {
    let next_day = || {
        let midnight = zone.at(at).date().tomorrow().ok()?.to_datetime(Time::MIN);
        zone.rules.to_ambiguous_timestamp(midnight).compatible().ok().map(Timestamp::from)
    };
    Window { since: at, until: unit.map(|unit| at + unit).or_else(next_day).unwrap_or(Timestamp::MAX) }
}

/// Programs write an offset after seconds or a `T`. Without either, a person may have meant "until".
fn refuse_range(text: &str) -> Result<(), String> {
    static RANGE: LazyLock<Regex> =
        pattern!(r"(?:^|[^\dt:]|/\d{4}:)(\d\d?:\d\d)(?: ?[ap]m)?(?: ?-(\d\d?:\d\d)|-(\d\d?))(?:\s|$)");
    let has_a_dash = text.split_once(':').is_some_and(|(_, rest)| rest.contains('-'));
    let Some(found) = has_a_dash.then(|| RANGE.captures(text)).flatten() else { return Ok(()) };
    let (start, end) = (&found[1], found.get(2).or(found.get(3)).map_or("", |end| end.as_str()));
    Err(format!(
        "is ambiguous: {start} at the offset -{end}, or the range from {start} to {end}; write \
         {start}:00-{end} for the offset, or give the range's middle with --within"
    ))
}

fn quoted(typed: &str) -> String {
    format!("{:?}", typed.trim().chars().take(80).collect::<String>())
}

/// Lower case, with single spaces and plain dashes, and without the brackets or quotes around it.
pub(super) fn tidy(typed: &str) -> String {
    let words = typed.split_whitespace().collect::<Vec<_>>().join(" ");
    let text = words.to_lowercase().replace(['\u{2212}', '\u{2010}', '\u{2011}', '\u{2013}'], "-");
    let text = text.trim_matches(['"', '\'', '“', '”', '‘', '’']);
    text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text).trim().to_owned()
}

/// The number of digits tells the unit, for any time from 2001 to 2286. Gives all of its last digit.
pub(super) fn unix(text: &str) -> Option<Window> {
    let number = text.strip_prefix('@').unwrap_or(text);
    let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((number, ""));
    let digits =
        Some(format!("{whole}{fraction}000")).filter(|all| all.bytes().all(|c| c.is_ascii_digit()))?;
    let millis = match whole.len() {
        10 | 13 | 16 | 19 => digits.get(..13),
        1..10 if text.starts_with('@') => digits.get(..whole.len() + 3),
        _ => None,
    };
    let since = Timestamp::from_millis(millis?.parse().ok()?);
    let unwritten = millis?.len().saturating_sub(whole.len() + fraction.len());
    Some(Window { since, until: since + MILLISECOND * 10_u32.pow(unwritten as u32) })
}

/// A mail header's date, known by its name or by the weekday and comma that it begins with.
fn mail(text: &str) -> Option<ZonedDateTime> {
    let date = text.strip_prefix("date:").or(Some(text).filter(|text| text.find(',') == Some(3)))?.trim();
    let zone = date.split('(').next()?.split_whitespace().next_back()?;
    (zone.starts_with(['+', '-']) || MAIL_ZONES.contains(&zone))
        .then(|| jiff::fmt::rfc2822::parse(date).ok())?
}
