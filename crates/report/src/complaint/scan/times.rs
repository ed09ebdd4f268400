//! Finds times among other words. Reading them is left to the clock.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::{after, before};
use crate::complaint::label::has;
use crate::pattern::scanner;
use crate::time::{Clock, Moment, Zone, is_abbreviation};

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
static ZONE: LazyLock<Regex> = scanner!(concat!(
    r"^ *[(\[]?(?:(?:utc|gmt) ?[-+]\d\d?(?::?\d\d)?\b|[-+]\d\d(?::?(?:00|30|45))?\b|[a-z]+/[a-z_/-]+",
    r"|(?:us )?(?:pacific|mountain|central|eastern)(?: european)?(?: standard| daylight| summer)? time|[a-z]{1,4}\b)"
));
static YEAR: LazyLock<Regex> = scanner!(r"^ +(?:19|20)\d\d(?:[\s\],)]|\.?$|: )");
static UNTIL: LazyLock<Regex> = scanner!(r"^\)? *(?:-|–|to|and|until|till|through) *$");
static STATES_ZONE: LazyLock<Regex> = scanner!(
    r"\b(?:time ?zone|tz\b|(?:all|log) (?:dates and )?time(?:stamp)?s|time(?:stamp)?s (?:\w+ )?(?:are|in)\b)"
);

/// Capitals that end as a zone's abbreviation does, and often follow a log's time.
const NOT_ZONES: &str =
    "GET PUT POST NOT OUT NAT SNAT DNAT TEST CRIT HOST PORT RST SET LIST EXIT QUIT INIT ROOT";

#[derive(Clone, Debug, Default)]
pub(in crate::complaint) struct Stamp {
    pub(in crate::complaint) at: Range<usize>,
    pub(in crate::complaint) date: Option<String>,
    pub(in crate::complaint) clock: Option<String>,
    /// A bare number, which is a time only where something else says so.
    pub(in crate::complaint) is_unix: bool,
    zone: Option<String>,
    until: Option<Box<Stamp>>,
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

    pub(in crate::complaint) fn read(&self, clock: &Clock) -> Result<Moment, String> {
        let Some(date) = &self.date else {
            let time = self.clock.as_deref().unwrap_or_default();
            return Err(format!("{time:?} has no date; ask about it by itself, with --at"));
        };
        let parts = [Some(date), self.clock.as_ref(), self.zone.as_ref().filter(|_| !self.is_unix)];
        let text = Vec::from_iter(parts.into_iter().flatten().map(String::as_str)).join(" ");
        let first = clock.read(text.trim()).map_err(|error| error.to_string())?;
        match &self.until {
            Some(last) => first.through(&last.read(clock)?).map_err(|error| error.to_string()),
            None => Ok(first),
        }
    }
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
    if stamp.clock.is_some() {
        take_zone_and_year(text, &mut stamp);
    }
    let is_version = stamp.clock.is_none() && written.contains('.') && !written.contains("20");
    Some(stamp).filter(|_| !goes_on && !is_version)
}

fn take_zone_and_year(text: &str, stamp: &mut Stamp) {
    let lacks_year = |date: &str| {
        date.contains(' ') && !date.split(' ').any(|word| word.parse::<u16>().is_ok_and(|n| n > 31))
    };
    for _ in 0..2 {
        let rest = &text[stamp.at.end..];
        if let Some((length, zone)) = zone(rest).filter(|_| stamp.zone.is_none()) {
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
        stamp.zone = zone(word).map(|(_, zone)| zone);
    }
    // The zone of `CET 2026` or `+0100` may be followed by its other name.
    if let Some((length, _)) = zone(&text[stamp.at.end..]).filter(|_| stamp.zone.is_some()) {
        stamp.at.end += length;
    }
}

/// The zone that `text` begins with, and its length. One that is not known is kept, for the clock to refuse.
fn zone(text: &str) -> Option<(usize, String)> {
    let found = ZONE.find(after(text, 0, 60))?;
    let (name, rest) = (found.as_str().trim_start_matches([' ', '(', '[']), &text[found.end()..]);
    let lower = name.to_ascii_lowercase();
    let is_capitals = name.bytes().all(|c| c.is_ascii_uppercase());
    let named = [
        ("european", "Europe/Berlin"),
        ("pacific", "America/Los_Angeles"),
        ("mountain", "America/Denver"),
        ("central", "America/Chicago"),
        ("eastern", "America/New_York"),
    ];
    let zone = match lower.as_str() {
        "pt" if is_capitals => "America/Los_Angeles",
        "et" if is_capitals => "America/New_York",
        _ if lower.contains("eastern european") => "Europe/Athens",
        _ if lower.ends_with(" time") => named.iter().find(|(word, _)| lower.contains(word))?.1,
        _ if name.contains('/') => name.parse::<Zone>().ok().map(|_| name)?,
        // The end of a range, or of a longer number.
        _ if name.contains(['+', '-']) => {
            let goes_on = matches!(rest.as_bytes(), [b':' | b'.', next, ..] if next.is_ascii_digit());
            Some(name).filter(|_| !goes_on)?
        }
        _ if rest.starts_with(['=', '_']) => return None,
        // A host may be called `west` or `cat`.
        "utc" | "gmt" => name,
        "z" if found.len() == 1 => name,
        _ if is_capitals && is_abbreviation(&lower) => name,
        _ if is_capitals && name.len() > 2 && name.ends_with('T') && !has(NOT_ZONES, name) => {
            return Some((found.end(), format!("({name})")));
        }
        _ => return None,
    };
    Some((found.end(), zone.replace(' ', "")))
}

/// The zone of `Note: all times are in UTC`, as it is written.
pub(in crate::complaint) fn stated_zone(line: &str) -> Option<String> {
    let rest = after(line, STATES_ZONE.find(line)?.end(), 80);
    let starts = rest.match_indices([' ', '\t', ':', '=', '(']).map(|(at, _)| at + 1);
    let zones = starts.filter_map(|at| Some(zone(&rest[at..])?.1));
    zones.into_iter().next()
}
