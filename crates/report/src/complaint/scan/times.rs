//! Finds times among other words. Reading them is left to the clock.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::{PROGRAM, before, zones};
use crate::complaint::label::has;
use crate::pattern::scanner;
use crate::time::{Clock, DateOrder, Moment};

macro_rules! month {
    () => {
        "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|\
         oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
    };
}

/// A date, a time of day, or a time with no separators. Their order settles a tie.
static PIECE: LazyLock<Regex> = scanner!(concat!(
    r"\b(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)(?:s|r|rs|day|sday|nesday|rsday|urday)?,? +)?(?:",
    r"(?:19|20)\d\d[-/.:]\d\d?[-/.:]\d\d?|\d\d?[-/.]\d\d?[-/.](?:(?:19|20)\d\d|\d\d)",
    r"|\d\d?[-/]",
    month!(),
    r"\.?[-/](?:\d{4}|\d\d)|",
    month!(),
    r"[-/]\d\d?[-/](?:\d{4}|\d\d)",
    r"|\d\d?(?:st|nd|rd|th|\.)? +(?:of )?",
    month!(),
    r"\.?,? +(?:19|20)\d\d\b",
    r"|(?:20\d\d[- /])?",
    month!(),
    r"\.?[-/ ] *\d\d?(?:st|nd|rd|th)?\b(?:,? +(?:19|20)\d\d\b)?",
    r"|(?:^\d\d|20\d\d)[01]\d[0-3]\d[-_ ] ?\d\d?:\d\d:\d\d)|40000000[0-9a-f]{16}\b|20\d{6}t\d{6}(?:\.\d+)?|1\d{9}(?:\d{3}){0,3}(?:\.\d{1,9})?\b|\d\d?:\d\d)"
));
static CLOCK: LazyLock<Regex> = scanner!(r"^\d\d?:\d\d(?::\d\d(?:\.\d{1,9}|,\d{3}\b)?)?(?: ?[ap]\.?m\b\.?)?");
static JOINT: LazyLock<Regex> = scanner!(r"^(?:[t_:-]|,? +(?:(?:at|around|from|between|-|@) +)?|[,;\t|] *)");
static YEAR: LazyLock<Regex> = scanner!(r"^ +(?:19|20)\d\d(?:[\s\],)]|\.?$|: )");
static UNTIL: LazyLock<Regex> = scanner!(r"^\)? *(?:-|–|to|and|until|till|through) *$");
/// `10:00-11` and `10:00-1100` may be a range, or a time and its offset.
static DASHED: LazyLock<Regex> = scanner!(r"^-\d\d?(?::?\d\d)?\b");
static TIME_KEY: LazyLock<Regex> = scanner!(r#"^"?,? time="?$"#);

const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
/// Abbreviations of zones that are likelier to be a host's name.
const HOST_NAMES: &str = "CAT EAT WAT WET WEST PT ET";

#[derive(Clone, Debug, Default)]
pub(in crate::complaint) struct Stamp {
    pub(in crate::complaint) at: Range<usize>,
    pub(in crate::complaint) date: Option<String>,
    pub(in crate::complaint) clock: Option<String>,
    /// A bare number, which is a time only where something else says so.
    pub(in crate::complaint) is_unix: bool,
    zone: Option<String>,
    until: Option<Box<Stamp>>,
    /// Why its zone is not known, unless `--tz` names it.
    doubt: Option<String>,
}

impl Stamp {
    pub(in crate::complaint) fn is_whole(&self) -> bool {
        self.date.is_some() && self.clock.is_some()
    }

    /// This time of day, on the day of `other`.
    pub(in crate::complaint) fn on(&self, other: &Self) -> Self {
        Self { date: other.date.clone(), zone: self.zone.clone().or(other.zone.clone()), ..self.clone() }
    }

    pub(in crate::complaint) fn through(mut self, mut last: Self) -> Self {
        last.date = last.date.or(self.date.clone());
        last.zone = last.zone.or(self.zone.clone());
        self.zone = self.zone.or(last.zone.clone());
        Self { until: Some(Box::new(last)), ..self }
    }

    pub(super) fn lacks_year(&self) -> bool {
        self.date.as_deref().is_some_and(lacks_year)
    }

    pub(super) fn take_keyed_zone(&mut self, zone: &str, is_suspect: bool) {
        match (&self.zone, is_suspect) {
            (None, false) => self.zone = Some(format!("({zone})")),
            (None, true) if !self.is_unix => {
                self.doubt = Some(format!("the zone {zone} may be part of a user name or the like"))
            }
            _ => {}
        }
    }

    /// A date that a program wrote, with its year, the month's name and the seconds, is sure without its weekday.
    fn without_weekday(&self) -> Option<&str> {
        let (weekday, date) = self.date.as_ref()?.split_once(' ')?;
        let is_full = date.contains(char::is_alphabetic)
            && date.split(' ').any(|word| word.len() == 4 && word.parse::<u16>().is_ok())
            && self.clock.as_ref()?.matches(':').count() == 2;
        (is_full && has("mon tue wed thu fri sat sun", weekday.get(..3)?)).then(|| date.trim_start())
    }

    pub(in crate::complaint) fn read(&self, clock: &Clock) -> Result<Moment, String> {
        let Some(date) = &self.date else {
            let time = self.clock.as_deref().unwrap_or_default();
            return Err(format!("{time:?} has no date; ask about it by itself, with --at"));
        };
        if let Some(doubt) = self.doubt.as_ref().filter(|_| clock.zone.is_local) {
            return Err(format!("{doubt}; name the zone with --tz"));
        }
        let read = |date: &str| {
            let parts = [Some(date), self.clock.as_deref(), self.zone.as_deref().filter(|_| !self.is_unix)];
            clock
                .read(Vec::from_iter(parts.into_iter().flatten()).join(" ").trim())
                .map_err(|error| error.to_string())
        };
        let first = read(&with_named_month(date, clock.date_order)?).or_else(|error| {
            let mut moment = self.without_weekday().and_then(|date| read(date).ok()).ok_or(error)?;
            moment.has_wrong_weekday = true;
            Ok::<_, String>(moment)
        })?;
        match &self.until {
            Some(last) => first.through(&last.read(clock)?).map_err(|error| error.to_string()),
            None => Ok(first),
        }
    }
}

/// The clock takes a date with no year only if its month has a name, and not as `01/03`.
fn with_named_month(date: &str, order: Option<DateOrder>) -> Result<Cow<'_, str>, String> {
    let numbers =
        date.split_once('/').and_then(|(a, b)| a.parse::<usize>().ok().zip(b.parse::<usize>().ok()));
    let (month, day) = match (numbers, order) {
        (None, _) => return Ok(date.into()),
        (Some((a, b)), Some(DateOrder::Mdy)) => (a, b),
        (Some((a, b)), Some(DateOrder::Dmy)) => (b, a),
        (Some((a, b)), None) if a == b || a.max(b) > 12 => (a.min(b), a.max(b)),
        _ => return Err(format!("{date:?} is ambiguous: give --date-order dmy or mdy")),
    };
    Ok(MONTHS.get(month.wrapping_sub(1)).map_or(date.into(), |month| format!("{month} {day}").into()))
}

/// `text` has its addresses blanked, since IPv6 holds what look like times.
pub(in crate::complaint) fn find(text: &str) -> Vec<Stamp> {
    /// A line with more is no single event, and the rest change nothing.
    const MAX_STAMPS: usize = 16;
    let (mut stamps, mut from) = (Vec::<Stamp>::new(), 0);
    while let Some(piece) = PIECE.find_at(text, from).filter(|_| stamps.len() < MAX_STAMPS) {
        from = piece.end();
        let is_apart = |stamp: &Stamp| stamps.last().is_none_or(|last| last.at.end <= stamp.at.start);
        let Some(stamp) = stamp(text, piece.range()).filter(is_apart) else { continue };
        from = stamp.at.end;
        let Some(last) = stamps.pop() else {
            stamps.push(stamp);
            continue;
        };
        let (between, at) = (&text[last.at.end..stamp.at.start], last.at.start..stamp.at.end);
        let is_range = match (last.is_unix, stamp.is_unix) {
            (true, true) => between == " ",
            (false, false) => last.clock.is_some() == stamp.clock.is_some() && UNTIL.is_match(between),
            _ => false,
        };
        if is_range && last.until.is_none() {
            stamps.push(Stamp { at, ..last.through(stamp) });
        } else if last.date.is_none() && stamp.clock.is_none() && has("on , ", between.trim()) {
            stamps.push(Stamp { at, ..last.dated(&stamp) });
        } else if last.clock.is_none() && stamp.date.is_none() && TIME_KEY.is_match(between) {
            stamps.push(Stamp { at, ..stamp.dated(&last) });
        } else if last.clock.is_none()
            && stamp.date.is_none()
            && between.len() < 8
            && between.contains(char::is_numeric)
        {
            // The number between them may be the year, so this date is not all of the date.
            stamps.push(stamp);
        } else {
            stamps.extend([last, stamp]);
        }
    }
    stamps
}

impl Stamp {
    /// As `on`, for both ends of a range.
    pub(in crate::complaint) fn dated(&self, day: &Self) -> Self {
        Self { until: self.until.as_ref().map(|last| Box::new(last.on(day))), ..self.on(day) }
    }
}

fn stamp(text: &str, piece: Range<usize>) -> Option<Stamp> {
    let written = &text[piece.clone()];
    let mut stamp = Stamp { at: piece.clone(), ..Stamp::default() };
    let mut clock_at = Some(piece.start);
    if text[..piece.start].ends_with('@') && written.len() == 24 {
        // TAI64N, which daemontools keeps ten seconds ahead of Unix time.
        let seconds = u64::from_str_radix(&written[8..16], 16).ok()?.checked_sub(10)?;
        return Some(Stamp {
            date: Some(format!("@{seconds}")),
            clock: Some(String::new()),
            is_unix: true,
            ..stamp
        });
    } else if let Some((day, time)) =
        written.split_once([' ', '-', '_']).filter(|(day, _)| day.len() >= 6 && day.parse::<u32>().is_ok())
    {
        // With no separators the year comes first, even without its century.
        let day = format!("{}{day}", if day.len() == 6 { "20" } else { "" });
        stamp.date = Some(format!("{}-{}-{}", day.get(..4)?, day.get(4..6)?, day.get(6..)?));
        clock_at = Some(piece.end - time.trim_start().len());
    } else if written.bytes().take(10).filter(u8::is_ascii_digit).count() == 10 {
        let whole =
            Stamp { date: Some(written.to_owned()), clock: Some(String::new()), is_unix: true, ..stamp };
        return Some(whole).filter(|_| !text[..piece.start].ends_with(['-', '.', '+', '/', '#']));
    } else if written.len() >= 15 && written.bytes().take(8).all(|c| c.is_ascii_digit()) {
        (stamp.date, stamp.clock, clock_at) = (Some(written.to_owned()), Some(String::new()), None);
    } else if let Some((day, hour)) = written.split_once('-')
        && day.contains('/')
        && hour.len() == 2
        && text[piece.end..].starts_with(':')
    {
        // In `01/03-10:00:00` the 10 is no year.
        (stamp.date, clock_at) = (Some(day.to_owned()), Some(piece.end - hour.len()));
    } else if written.len() > 5 || !written.contains(':') {
        // In `12 Dec 11:06` the 11 is no day.
        if written.ends_with(|c: char| c.is_ascii_digit())
            && text[piece.end..].starts_with(':')
            && let Some((month, _)) =
                written.rsplit_once(' ').filter(|(month, _)| !month.contains(char::is_numeric))
        {
            let day = before(text, piece.start, 3).trim();
            day.parse::<u8>().ok()?;
            stamp.date = Some(format!("{day} {month}"));
            stamp.at = text[..piece.start].rfind(day)?..piece.start + month.len();
        } else {
            // The clock takes a short year only where the day comes first, and not in `Dec-12-26`.
            stamp.date = Some(match Vec::from_iter(written.split(['-', '/']))[..] {
                [month, day, year] if month.ends_with(char::is_alphabetic) => {
                    format!("{month} {day} {}{year}", if year.len() == 2 { "20" } else { "" })
                }
                _ => written.replace(':', "-"),
            });
        }
        clock_at = JOINT.find(&text[stamp.at.end..]).map(|joint| stamp.at.end + joint.end());
    } else if text[..piece.start].ends_with(':') {
        return None;
    }
    if let Some((start, clock)) = clock_at.and_then(|at| Some((at, CLOCK.find(&text[at..])?))) {
        (stamp.clock, stamp.at.end) = (Some(clock.as_str().to_owned()), start + clock.end());
    }
    // Part of a longer number, a version or a hardware address.
    let goes_on = match text.as_bytes()[stamp.at.end..] {
        [next, ..] if next.is_ascii_digit() => true,
        [b':' | b'.', next, ..] => !stamp.is_whole() && next.is_ascii_hexdigit(),
        _ => false,
    };
    if stamp.clock.is_some() && !take_range(text, &mut stamp) {
        take_zone_and_year(text, &mut stamp);
    }
    let is_version = stamp.clock.is_none() && written.contains('.') && !written.contains("20");
    Some(stamp).filter(|_| !goes_on && !is_version)
}

/// Programs write an offset after seconds or a `T`, and with no other zone after it.
fn take_range(text: &str, stamp: &mut Stamp) -> bool {
    let clock = stamp.clock.as_deref().unwrap_or_default();
    let is_typed =
        (4..=5).contains(&clock.len()) && !text[..stamp.at.end - clock.len()].ends_with(['T', 't']);
    let Some(dashed) = is_typed.then(|| DASHED.find(&text[stamp.at.end..])).flatten() else { return false };
    let (end, digits) = (stamp.at.end + dashed.end(), dashed.as_str()[1..].replace(':', ""));
    if text[end..].starts_with(':') {
        return false;
    }
    let (hour, minute) =
        if digits.len() > 2 { digits.split_at(digits.len() - 2) } else { (digits.as_str(), "00") };
    let zone = zones::leading(&text[end..]);
    let is_offset = |zone: &str| {
        let offset =
            |zone: &str| Some(Clock::new(None, None).read(&format!("2026-01-01 00:00:00 {zone}")).ok()?.at);
        offset(zone) == offset(dashed.as_str())
    };
    match zone {
        Some((length, zone)) if !is_offset(&zone) => {
            let last =
                Stamp { clock: Some(format!("{hour}:{minute}")), zone: Some(zone), ..Stamp::default() };
            *stamp = Stamp { at: stamp.at.start..end + length, ..stamp.clone().through(last) };
        }
        // With a colon in it, the clock refuses it, and names both meanings.
        _ => (stamp.zone, stamp.at.end) = (Some(format!("-{hour}:{minute}")), end),
    }
    true
}

/// The zone after a time, where a host's name or a dash between words may stand too.
fn zone_after(text: &str, stamp: &mut Stamp, is_syslog: bool) -> Option<(usize, String)> {
    let rest = &text[stamp.at.end..];
    let (length, zone) = zones::leading(rest)?;
    let (written, next) = (rest[..length].trim_start(), &rest[length..]);
    if let Some((name, number)) = written.split_once(" - ") {
        let has_seconds = stamp.clock.as_ref().is_some_and(|clock| clock.matches(':').count() == 2);
        let is_offset = match number.contains(':') {
            true => has_seconds && zones::leading(next).is_none(),
            false => number.starts_with('0') || next.is_empty() || next.starts_with([')', ']', '.', ',']),
        };
        return Some(if is_offset {
            (length, zone)
        } else {
            (length - written.len() + name.len(), "UTC".to_owned())
        });
    }
    if written.bytes().all(|c| c.is_ascii_uppercase()) && !has("utc gmt z", written) && PROGRAM.is_match(next)
    {
        if has(HOST_NAMES, written) || is_syslog && zone.starts_with('(') {
            return None;
        } else if is_syslog {
            stamp.doubt = Some(format!("{written} may be a zone or the name of a host"));
            return None;
        }
    }
    Some((length, zone))
}

fn lacks_year(date: &str) -> bool {
    date.contains(' ') && !date.split(' ').any(|word| word.parse::<u16>().is_ok_and(|n| n > 31))
}

fn take_zone_and_year(text: &str, stamp: &mut Stamp) {
    for _ in 0..2 {
        let rest = &text[stamp.at.end..];
        let is_syslog = stamp.lacks_year();
        if stamp.zone.is_none()
            && let Some((length, zone)) = zone_after(text, stamp, is_syslog)
        {
            (stamp.zone, stamp.at.end) = (Some(zone), stamp.at.end + length);
        } else if let Some(date) = stamp.date.as_mut().filter(|date| lacks_year(date))
            && YEAR.is_match(rest)
        {
            let length = rest.len() - rest.trim_start().len() + 4;
            *date = format!("{date} {}", rest[..length].trim());
            stamp.at.end += length;
        } else {
            break;
        }
    }
    // `[PDT Apr 16 21:05:29]`
    if let (None, Some((_, word))) = (&stamp.zone, before(text, stamp.at.start, 6).rsplit_once('[')) {
        stamp.zone = zones::leading(word).map(|(_, zone)| zone);
    }
    // The zone of `CET 2026` or `+0100` may be followed by its other name.
    if stamp.zone.is_some()
        && !text[stamp.at.end..].starts_with('-')
        && let Some((length, _)) = zones::leading(&text[stamp.at.end..])
    {
        stamp.at.end += length;
    }
}
