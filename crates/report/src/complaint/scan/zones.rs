//! Finds the zone that follows a time, or that a sentence, a heading or a key states.

use std::sync::LazyLock;

use regex::Regex;

use super::after;
use crate::complaint::label::has;
use crate::pattern::scanner;
use crate::time::{Zone, is_abbreviation};

static ZONE: LazyLock<Regex> = scanner!(concat!(
    r"^ *[(\[]?(?:(?:utc|gmt) ?[-+] ?\d\d?(?::?\d\d)?\b|[-+]\d\d(?::?(?:00|30|45))?\b|\+\d(?::?(?:00|30|45))?\b",
    r"|[a-z]+/[a-z_/-]+|[a-z]{1,4}\b)"
));
static PHRASE: LazyLock<Regex> = scanner!(r"^ *[(\[]?(?:[a-z]+ ){1,4}?time\b");
/// What may follow a zone's name. In `Connection time out` something else does.
static PHRASE_END: LazyLock<Regex> = scanner!(r"^(?: *$|[.,;)\]]| [-(]| (?:zone|from|on|to|and|by|until)\b)");
static STATEMENT: LazyLock<Regex> = scanner!(concat!(
    r"(?:^|[.;:!] |[(\[])[-*# ]*(?:(?:please )?note,? (?:that )?)?",
    r"(?:(?:all|of|the|these|our|my|local|log|logs|log's|server|server's|system|following|above|listed|event) )*",
    r"(?:(?:time ?zone|tz)(?: (?:of|for|in|used)(?: \w+){0,3}?)?(?: is\b| ?[:=]| )",
    r"|(?:dates and )?(?:time ?stamps|times|logs)(?:(?: \w+){0,4}? are\b| in\b|:))",
    r"(?: +(?:given|shown|listed|expressed|reported|recorded|logged|set|to|in|the)\b)* *"
));
static HOURS_APART: LazyLock<Regex> = scanner!(r"^\d\d? hours? (?:behind|ahead of) (?:utc|gmt)\b");
static ZONE_WORD: LazyLock<Regex> = scanner!(r"\b(?:utc|gmt|ahead|behind)\b|^[-+] ?\d|^[a-z]+/[a-z]");
static BRACKET: LazyLock<Regex> = scanner!(r"[(\[](?:(?:all|times|time|timestamps|are|in) )*");
static KEY: LazyLock<Regex> = scanner!(r#"\b(?:tz|time_?zone|utc_?offset)="?[\w/:+-]+"#);

/// Capitals that end as a zone's abbreviation does, and often follow a log's time.
const NOT_ZONES: &str =
    "GET PUT POST NOT OUT NAT SNAT DNAT TEST CRIT HOST PORT RST SET LIST EXIT QUIT INIT ROOT";

/// The words before `time`. Others are tried as a city's name.
#[rustfmt::skip]
const PHRASES: [(&str, &str); 19] = [
    ("pacific", "America/Los_Angeles"), ("mountain", "America/Denver"), ("central", "America/Chicago"),
    ("eastern", "America/New_York"), ("central european", "Europe/Berlin"), ("eastern european", "Europe/Athens"),
    ("western european", "Europe/Lisbon"), ("british", "Europe/London"), ("uk", "Europe/London"),
    ("greenwich mean", "UTC"), ("coordinated universal", "UTC"), ("universal", "UTC"), ("japan", "Asia/Tokyo"),
    ("korea", "Asia/Seoul"), ("china", "Asia/Shanghai"), ("beijing", "Asia/Shanghai"), ("india", "Asia/Kolkata"),
    ("australian eastern standard", "AEST"), ("australian eastern daylight", "AEDT"),
];

/// The zone that `text` begins with, and its length. One that is not known is kept in brackets, for the clock to
/// refuse.
pub(super) fn leading(text: &str) -> Option<(usize, String)> {
    abbreviated(text)
        .filter(|(_, zone)| !zone.starts_with('('))
        .or_else(|| phrase(text))
        .or_else(|| abbreviated(text))
}

fn abbreviated(text: &str) -> Option<(usize, String)> {
    let found = ZONE.find(after(text, 0, 60))?;
    let (name, rest) = (found.as_str().trim_start_matches([' ', '(', '[']), &text[found.end()..]);
    let lower = name.to_ascii_lowercase();
    let is_capitals = name.bytes().all(|c| c.is_ascii_uppercase());
    let is_in_name = match rest.as_bytes() {
        [b'=' | b'_', ..] => true,
        [b'-', _, b':', ..] | [b'-', _, _, b':', ..] => false,
        [b'-' | b'.', next, ..] => next.is_ascii_alphanumeric(),
        _ => false,
    };
    let zone = match (lower.as_str(), rest.as_bytes()) {
        _ if name.contains('/') => name.parse::<Zone>().ok().map(|_| name)?,
        (_, [b'.', next, ..]) if name.contains('+') && next.is_ascii_digit() => {
            return Some((found.end() + 2, format!("({name}{})", &rest[..2])));
        }
        // The end of a range, or of a longer number.
        (_, [b':' | b'.', next, ..]) if name.contains(['+', '-']) && next.is_ascii_digit() => {
            return has("utc gmt", name.get(..3)?).then(|| (found.end() - name.len() + 3, "UTC".to_owned()));
        }
        _ if name.contains(['+', '-']) => name,
        ("utc" | "gmt", _) if !rest.starts_with(['=', '_']) => name,
        _ if is_in_name => return None,
        ("pt", _) if is_capitals => "America/Los_Angeles",
        ("et", _) if is_capitals => "America/New_York",
        ("z", _) if found.len() == 1 => name,
        // A host may be called `west` or `cat`.
        _ if is_capitals && is_abbreviation(&lower) => name,
        _ if is_capitals && name.len() > 2 && name.ends_with('T') && !has(NOT_ZONES, name) => {
            return Some((found.end(), format!("({name})")));
        }
        _ => return None,
    };
    Some((found.end(), zone.replace(' ', "")))
}

/// `Moscow time`, `(Japan Standard Time)`.
fn phrase(text: &str) -> Option<(usize, String)> {
    let found = PHRASE.find(after(text, 0, 60))?;
    let (name, rest) = (found.as_str().trim_start_matches([' ', '(', '[']), &text[found.end()..]);
    let lower = name.to_ascii_lowercase();
    let full = lower.trim_start_matches("us ").strip_suffix(" time")?;
    let place = [" standard", " daylight", " summer"].iter().find_map(|end| full.strip_suffix(end));
    let known = PHRASES.iter().find(|(words, _)| [Some(full), place].contains(&Some(words)));
    let is_name = name.split(' ').rev().skip(1).all(|word| word.starts_with(char::is_uppercase));
    let is_phrase = place.is_some() || is_name && PHRASE_END.is_match(rest);
    let city = || {
        let city = place.unwrap_or(full).replace(' ', "_");
        let areas = ["Europe", "Asia", "America", "Australia", "Africa", "Pacific"];
        let zone = areas.iter().find_map(|area| format!("{area}/{city}").parse::<Zone>().ok())?;
        Some(zone.name(podwire_model::Timestamp::from_millis(0)))
    };
    let zone = match known {
        _ if rest.starts_with('=') || has("local server system", full) => None,
        Some((_, zone)) => Some((*zone).to_owned()),
        None if is_phrase => city().or_else(|| Some(format!("({name})"))),
        None => (!full.contains(' ')).then(city).flatten(),
    };
    Some((found.end(), zone?))
}

/// The zone of `Note: all times are in UTC`. A sentence that only mentions a zone states none.
pub(in crate::complaint) fn stated(line: &str) -> Option<String> {
    STATEMENT.find_iter(line).take(8).find_map(|found| {
        let rest = after(line, found.end(), 80);
        if let Some(apart) = HOURS_APART.find(rest) {
            let sign = if apart.as_str().to_ascii_lowercase().contains("behind") { '-' } else { '+' };
            return Some(format!("UTC{sign}{}", rest.split(' ').next()?));
        }
        let clause = rest.split(". ").next()?.trim_end_matches(['.', ' ']);
        let is_qualified = |length: usize| {
            rest[length..].split_whitespace().next().is_some_and(|next| has("plus minus + -", next))
                && rest[length..].contains(char::is_numeric)
        };
        match leading(rest).or_else(|| leading(&rest[rest.find('(')?..])) {
            Some((length, zone)) if !rest.is_char_boundary(length) || !is_qualified(length) => Some(zone),
            _ => ZONE_WORD.is_match(clause).then(|| clause.to_owned()),
        }
    })
}

/// The zone of `Log excerpt (UTC+2):` or `Time (CET)  Source`, if it stands above a log.
pub(in crate::complaint) fn of_heading(line: &str) -> Option<String> {
    // The titles of CSV are read with their columns.
    if !line.ends_with(':') && line.contains([',', ';', '|', '\t']) {
        return None;
    }
    BRACKET.find_iter(line).take(8).find_map(|found| {
        let rest = &line[found.end()..];
        let (length, zone) = leading(rest)?;
        // An unknown word in capitals is more likely something else here.
        let is_known = !zone.starts_with('(') || zone.contains([' ', '+']);
        (is_known && rest[length..].starts_with([')', ']', ',', ' '])).then_some(zone)
    })
}

/// The value of `tz="+0100"`, and where its key stands.
pub(super) fn keyed(text: &str) -> Option<(usize, &str)> {
    let found = KEY.find(text)?;
    Some((found.start(), found.as_str().rsplit(['=', '"']).next()?))
}
