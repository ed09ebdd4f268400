//! What the title of a column says that it holds.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::time::Zone;

const MAX_TITLE_BYTES: usize = 200;
const MAX_KNOWN: usize = 1024;

/// Whoever began the connection is us: an abuse report's source, and a database's client.
const OURS: &str = "source src s client c our outside public nat external attacker attacking offender \
                    offending abuser reported origin originating from sender";
const THEIRS: &str = "destination dest dst d peer their target victim server l to recipient foreign";
const ADDRESS: &str = "ip addr address ipaddr ipaddress ipv4 ipv6 ipv4address ipport addrport addressport \
                       endpoint adresse ipadresse";
const PORT: &str = "port portnumber portno pt";
const PROTO: &str = "proto protocol transport transportprotocol ipproto ipprotocol l4proto protokoll";
const TIME: &str = "time timestamp datetime dateandtime ts at when now eventtime eventtimestamp timeofday \
                    incidenttime attacktime logtime timesource epoch unixtime zeit uhrzeit";
/// These lie within the connection's life, and serve where there is nothing plainer.
const START: &str = "start starttime firstseen seen seenat observed observedat occurred occurredat";
const END: &str = "end endtime lastseen";
/// CEF's time of receipt, which may be after the connection.
const RECEIPT: &str = "rt";
const DATE: &str = "date day eventdate incidentdate datum";
const ZONE: &str = "tz zone timezone offset utcoffset";
/// Words that say nothing of whose port it is.
const PORT_FILLERS: &str = "tcp udp sctp l4 transport number num no of the";
const NOT_PORTS: &str = "report transport support export import airport passport viewport teleport";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Ours,
    Theirs,
    /// Us in the other side's log, and them in ours.
    Remote,
    Local,
    Unsaid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Address(Side),
    Port(Side),
    Proto,
    Time,
    Date,
    Zone,
}

/// The role, and its rank among titles of that role: the lowest is taken.
pub(super) fn role(title: &str) -> Option<(Role, u8)> {
    // Lines of `key=value` pairs repeat their keys, and finding a role takes longer than all else.
    thread_local!(static KNOWN: RefCell<HashMap<String, Option<(Role, u8)>>> = RefCell::default());
    if title.len() > MAX_TITLE_BYTES {
        return None;
    }
    KNOWN.with_borrow_mut(|known| {
        if let Some(role) = known.get(title) {
            return *role;
        }
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        let role = by_words(title).or_else(|| by_name(&letters(split_zone(title).0)));
        known.insert(title.to_owned(), role);
        role
    })
}

/// What a title that has no role, or lost it to another, seems to be about.
pub(super) fn hint(title: &str) -> Option<Role> {
    words(title).iter().find_map(|word| {
        match word.trim_end_matches(|c: char| c == 's' || c.is_ascii_digit()) {
            word if word == "tz" || word.contains("zone") || word.contains("offset") => Some(Role::Zone),
            word if word.ends_with("port") && !NOT_PORTS.split(' ').any(|other| word.ends_with(other)) => {
                Some(Role::Port(Side::Unsaid))
            }
            "date" | "datum" => Some(Role::Date),
            _ => None,
        }
    })
}

/// `Source TCP Port`, `IP (destination)` and `Time Zone Offset`.
fn by_words(title: &str) -> Option<(Role, u8)> {
    let mut words = Some(words(title)).filter(|words| words.len() > 1)?;
    let is_zone = |word: &String| has(ZONE, word);
    if words.iter().any(is_zone) && words.iter().all(|word| is_zone(word) || has("time utc gmt from", word)) {
        return Some((Role::Zone, 0));
    }
    if words.iter().any(|word| word.ends_with("port")) {
        words.retain(|word| !has(PORT_FILLERS, word));
    }
    let in_order = words.concat();
    // The `s` of `Port(s)` is no side.
    if words.last()?.len() > 1 {
        words.rotate_right(1);
    }
    let is_end = |(role, _): &(Role, u8)| matches!(role, Role::Address(_) | Role::Port(_));
    by_name(&in_order).or_else(|| by_name(&words.concat())).filter(is_end)
}

fn by_name(name: &str) -> Option<(Role, u8)> {
    let plain = [
        (ADDRESS, Role::Address(Side::Unsaid), 1),
        ("host", Role::Address(Side::Unsaid), 3),
        (PORT, Role::Port(Side::Unsaid), 1),
        (PROTO, Role::Proto, 0),
        (TIME, Role::Time, 0),
        (START, Role::Time, 1),
        (END, Role::Time, 2),
        (RECEIPT, Role::Time, 3),
        (DATE, Role::Date, 0),
        (ZONE, Role::Zone, 0),
    ];
    let sides =
        [(OURS, Side::Ours), (THEIRS, Side::Theirs), ("remote", Side::Remote), ("local", Side::Local)];
    let mut prefixes = sides.iter().flat_map(|(words, side)| words.split(' ').map(|word| (word, *side)));
    let sided = |(prefix, side): (&str, Side)| match name.strip_prefix(prefix).or(name.strip_suffix(prefix))?
    {
        rest if has(ADDRESS, rest) && (prefix.len() > 1 || name.starts_with(prefix)) => {
            Some((Role::Address(side), 0))
        }
        rest if has(PORT, rest) && name.starts_with(prefix) => Some((Role::Port(side), 0)),
        // `source` alone may also be the name of a feed.
        "" | "host" if prefix.len() > 1 => Some((Role::Address(side), 2)),
        _ => None,
    };
    let found = plain.iter().find(|(words, ..)| has(words, name));
    found.map(|(_, role, rank)| (*role, *rank)).or_else(|| prefixes.find_map(sided))
}

/// How many titles of a row are known, if one is an address's and none is itself an address.
pub(super) fn score(cells: &[String]) -> Option<usize> {
    let roles: Vec<_> = cells.iter().filter_map(|cell| role(cell)).collect();
    let has_address = roles.iter().any(|(role, _)| matches!(role, Role::Address(_)));
    (has_address && cells.iter().all(|cell| crate::address::parse(cell).is_err())).then_some(roles.len())
}

/// The zone of `Time (UTC)` or `timestamp_utc`. It is an error if it names no zone for sure.
pub(crate) fn zone(title: &str) -> Option<Result<Zone, String>> {
    let is_format = |note: &&str| {
        let note = letters(note);
        ["yy", "hh", "iso", "unix", "epoch"].iter().any(|word| note.contains(word)) || has("s ms", &note)
    };
    split_zone(title).1.filter(|note| !is_format(note)).map(str::parse)
}

pub(super) fn letters(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// In lower case. A capital after a small letter begins a word.
pub(crate) fn words(title: &str) -> Vec<String> {
    let (mut spaced, mut follows_small) = (String::new(), false);
    for c in title.chars() {
        if follows_small && c.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(c);
        follows_small = c.is_lowercase();
    }
    spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(letters).collect()
}

pub(crate) fn split_zone(title: &str) -> (&str, Option<&str>) {
    if let Some((name, note)) = title.split_once(['(', '[']) {
        return (name, Some(note.trim_end_matches([')', ']'])));
    }
    match title.len().checked_sub(3).and_then(|at| title.split_at_checked(at)) {
        Some((name, zone)) if has("utc gmt", &letters(zone)) => (name, Some(zone)),
        _ => (title, None),
    }
}

fn has(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}
