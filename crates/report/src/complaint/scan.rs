//! The general reader: finds a connection in a line of any log, or in a paragraph of prose.

pub(super) mod addresses;
mod chosen;
mod ports;
pub(super) mod times;
pub(super) mod zones;

use std::sync::LazyLock;
use std::time::Duration;

use podwire_model::Proto;
use regex::Regex;

use self::addresses::Spotted;
use self::chosen::ChosenText;
use self::times::Stamp;
use super::event::{Found, MAX_MENTIONS, Mention};
use super::label::{self, Role, Side, has};
use crate::pattern::scanner;
use crate::questions::header;
use crate::time::{Clock, Moment};

/// Bounds the work on one line. An address may be repeated, so this is more than a connection may have.
const MAX_ADDRESSES: usize = 4 * MAX_MENTIONS;
/// Words between an address and the one that tells its side.
const FILLERS: &str =
    "ip ips addr address host ipv4 ipv6 tcp udp af inet inet6 is was the with of outside inside";
const PREPOSITIONS: &str = "on at since between from around about of time was is";

/// Stands in for each byte of an address or a time that has been found.
const BLANK: char = '\u{1}';

static PROTO: LazyLock<Regex> = scanner!(r"\b(?:tcp|udp|icmp|sctp|proto(?:col)?[=: ] ?(?:6|17|1))\b");
/// What follows the name of the machine that wrote a line of syslog.
static PROGRAM: LazyLock<Regex> = scanner!(r"^ [a-z%][\w./-]*(?:\[\d+\]:?|:) ");
/// A client that the log names, and does not give the address of.
static NAMED_CLIENT: LazyLock<Regex> =
    scanner!(r"\b(?:from |rhost=)[a-z][\w-]*(?:\.[\w-]+)*\.[a-z]+(?: port|\s*$| \w)");

/// Only `key=value` or `key: value`, and the flags that a packet filter puts between them.
static PAIRS: LazyLock<regex::bytes::Regex> = scanner!(
    r#"^[ \t,;|]*(?:(?:"?[\w.-]+"?(?:=|: ?)(?:"[^"]*"|[^ \t,;|]*)|(?-i:DF|MF|CE|SYN|ACK|FIN|RST|PSH|URG|CWR|ECE))(?:[ \t,;|]+|$))*$"#
);
/// Times of one line that are further apart are not of one connection.
const MAX_SPAN: Duration = Duration::from_secs(3600);

const DAY: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Scan {
    pub(super) found: Found,
    pub(super) proto: Option<Proto>,
    /// Those that may be the event's.
    pub(super) stamps: Vec<Stamp>,
    /// A program wrote it: its time leads it, or stands in brackets or under a key.
    pub(super) is_log: bool,
    /// How many words are no part of an address or a time.
    pub(super) other_words: usize,
    /// Its first time may be part of a user name or the like.
    is_time_suspect: bool,
}

impl Scan {
    pub(super) fn of(text: &str) -> Self {
        let mut addresses = Vec::from_iter(addresses::find(text).take(MAX_ADDRESSES));
        let mut rest = text.to_owned();
        addresses.iter().for_each(|address| blank(&mut rest, &address.at));
        let mut stamps = times::find(&rest);
        stamps.retain(|stamp| !stamp.is_unix || is_unix_time(text, stamp));
        stamps.iter().for_each(|stamp| blank(&mut rest, &stamp.at));
        let first = stamps.iter().find(|stamp| stamp.clock.is_some());
        let is_log = first.is_some_and(|first| is_logs_time(&rest[..first.at.start]));
        let chosen = ChosenText::find(text, &addresses, &stamps, is_log);
        // A quote in a user's name must not hide an access log's true time, which is in brackets.
        let is_chosen = |at: usize| chosen.holds(at) && !text[..at].ends_with('[');
        stamps.retain(|stamp| !is_chosen(stamp.at.start) && !is_paperwork(&rest, stamp, is_log));
        if let Some((at, zone)) = zones::keyed(text).filter(|(at, _)| !chosen.holds(*at)) {
            // Syslog's own time in front of the pairs may be in another zone.
            let is_keyed = |stamp: &Stamp| !stamp.is_unix && text[..stamp.at.start].ends_with(['=', '"']);
            let has_keyed = stamps.iter().any(is_keyed);
            for stamp in stamps.iter_mut().filter(|stamp| !has_keyed || is_keyed(stamp)) {
                stamp.take_keyed_zone(zone, chosen.may_hold(at));
            }
        }
        let proto = protocol(&rest, &chosen);
        let is_flow = proto.is_some() || stamps.iter().any(|stamp| stamp.is_unix);
        ports::by_position(&rest, &mut addresses, is_flow);
        addresses.retain(|it| it.after_slash.is_none_or(|n| n == if it.end.ip.is_ipv4() { 32 } else { 128 }));
        let mut sides = sides(text, &rest, &addresses, &chosen);
        let mut found = ports::by_name(&rest, &mut addresses, &sides, &chosen, is_log);
        distrust(text, &addresses, &mut sides, &chosen);
        for (index, (address, side)) in
            addresses.iter().zip(sides).enumerate().filter(|(_, (it, _))| !it.end.ip.is_unspecified())
        {
            let is_suspect = chosen.may_hold(address.at.start)
                || index > 0 && side == Side::Unsaid && is_under_host(&rest, address)
                || is_log && side == Side::Target && follows_free_text(&rest, &addresses[..index], address);
            found.add(Mention { end: address.end, side, is_suspect });
        }
        found.is_pair = is_pair(text, &addresses, &found);
        let is_time_suspect = stamps.first().is_some_and(|first| chosen.may_hold(first.at.start));
        if is_log && !is_time_suspect {
            stamps.retain(|stamp| !chosen.may_hold(stamp.at.start));
        }
        let other_words = words(&rest).filter(|word| word.starts_with(char::is_alphabetic)).count();
        Self { found, proto, stamps, is_log, other_words, is_time_suspect }
    }

    pub(super) fn has_address(&self) -> bool {
        !self.found.mentions.is_empty()
    }

    pub(super) fn has_time(&self) -> bool {
        self.stamps.iter().any(|stamp| stamp.clock.is_some())
    }

    pub(super) fn moment(&self, clock: &Clock) -> Result<Option<Moment>, String> {
        let mut whole = self.stamps.iter().filter(|stamp| stamp.is_whole());
        let Some(first) = whole.next().filter(|_| self.is_log && !self.is_time_suspect) else {
            return only_moment(&self.stamps, clock);
        };
        let mut read = vec![(first, first.read(clock)?)];
        read.extend(whole.filter_map(|stamp| Some((stamp, stamp.read(clock).ok()?))));
        // Syslog's time has no year, and takes that of another on its line.
        if let Some(now) = read.iter().find(|(stamp, _)| !stamp.lacks_year()).map(|(_, it)| it.at + DAY) {
            for (stamp, moment) in read.iter_mut().filter(|(stamp, _)| stamp.lacks_year()) {
                *moment = stamp.read(&Clock { now, ..clock.clone() })?;
            }
        }
        let (_, sure) = read.iter().find(|(_, moment)| !moment.zone_is_assumed).unwrap_or(&read[0]);
        let mut all = sure.clone();
        for (stamp, moment) in &read {
            // A program may repeat the time that syslog gave its line, and name the zone.
            let is_open = moment.zone_is_assumed && !sure.zone_is_assumed;
            if is_open && moment.may_be_in_another_zone(sure) || moment.named().overlaps(sure.named()) {
                continue;
            }
            let distance = |it: &Moment| it.at.millis().abs_diff(sure.at.millis());
            let there =
                is_open.then(|| stamp.read(&Clock { zone: sure.zone.clone(), ..*clock }).ok()).flatten();
            let moment = there.as_ref().filter(|there| distance(there) < distance(moment)).unwrap_or(moment);
            if Duration::from_millis(distance(moment)) > MAX_SPAN {
                return Err(two_times(sure, moment));
            }
            all = all.spanning(moment);
        }
        Ok(Some(all))
    }
}

fn two_times(first: &Moment, second: &Moment) -> String {
    format!(
        "it gives two times, {} and {}; ask about the right one by itself, with --at",
        first.written_out(),
        second.written_out()
    )
}

/// The one moment that all of `stamps` give.
pub(super) fn only_moment(stamps: &[Stamp], clock: &Clock) -> Result<Option<Moment>, String> {
    let with = |wanted: fn(&Stamp) -> bool| Vec::from_iter(stamps.iter().filter(|it| wanted(it)).cloned());
    let mut stamps = with(Stamp::is_whole);
    if stamps.is_empty() {
        let (days, times) = (with(|stamp| stamp.clock.is_none()), with(|stamp| stamp.date.is_none()));
        let dated = days.iter().flat_map(|day| times.iter().map(|time| time.dated(day)));
        stamps = if days.is_empty() || times.is_empty() {
            [days.clone(), times.clone()].concat()
        } else {
            dated.collect()
        };
    }
    let Some(first) = stamps.first().map(|stamp| stamp.read(clock)).transpose()? else { return Ok(None) };
    for other in &stamps[1..] {
        let other = other.read(clock)?;
        if !other.named().overlaps(first.named()) {
            return Err(two_times(&first, &other));
        }
    }
    Ok(Some(first))
}

/// A number of ten digits is as likely a ticket's.
fn is_unix_time(text: &str, stamp: &Stamp) -> bool {
    let (lead, written) = (before(text, stamp.at.start, 30), &text[stamp.at.clone()]);
    let key = lead
        .trim_end_matches([' ', '"'])
        .strip_suffix(['=', ':'])
        .and_then(|it| it.rsplit([' ', ',']).next());
    let is_keyed =
        |key: &str| has("rt", key) || matches!(label::role(key), Some(Role::Time | Role::First | Role::Date));
    lead.trim_matches([' ', '[', '"', '@']).is_empty()
        || written.contains(['.', ' '])
        || key.is_some_and(is_keyed)
}

fn is_logs_time(lead: &str) -> bool {
    let is_plain = |word: &&str| word.trim_end_matches([',', '.']).chars().all(char::is_alphabetic);
    let has_preposition = lead.split_whitespace().next_back().is_some_and(|last| has(PREPOSITIONS, last));
    let plain = || lead.split_whitespace().filter(is_plain);
    let is_sentence = has_preposition || plain().count() >= 3 || plain().any(label::is_other_time);
    lead.ends_with(['[', '=', '"', '(']) || !is_sentence
}

/// A deadline, or the time of the report. In prose a date alone is the event's only in `on 12 December`.
fn is_paperwork(rest: &str, stamp: &Stamp, is_log: bool) -> bool {
    let lead = before(rest, stamp.at.start, 60);
    if is_log {
        let key =
            lead.trim_end_matches('"').strip_suffix('=').and_then(|lead| lead.rsplit([' ', ',']).next());
        return key.is_some_and(|key| {
            label::side(key) == Side::Chosen
                || words(key).any(|word| label::is_other_time(word) && !has("request", word))
        });
    }
    let sentence = lead.rsplit(". ").next().and_then(|lead| lead.rsplit(BLANK).next()).unwrap_or(lead);
    let last = words(sentence).next_back().unwrap_or_default();
    let is_other = |word: &str| label::is_other_time(word) && !has("request http response report", word);
    has("by until", last)
        || stamp.clock.is_none() && !has("on between from", last)
        || words(sentence).rev().take(6).any(is_other)
}

fn protocol(rest: &str, chosen: &ChosenText) -> Option<Proto> {
    let named = PROTO.find_iter(rest).filter(|found| !chosen.may_hold(found.start()));
    let mut protos = named.filter_map(|found| words(found.as_str()).next_back()?.parse::<Proto>().ok());
    protos.next().filter(|first| protos.all(|other| other == *first))
}

fn sides(text: &str, rest: &str, addresses: &[Spotted], chosen: &ChosenText) -> Vec<Side> {
    let mut sides = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        let previous = index.checked_sub(1).map(|index| addresses[index].at.end);
        let gap = &text[previous.unwrap_or(0).min(address.at.start)..address.at.start];
        let lead = before(rest, address.at.start, 80);
        let is_logger = index == 0 && lead.trim_end().ends_with(BLANK) && address.end.port.is_none();
        let side = match sides.last_mut() {
            _ if chosen.holds(address.at.start) => Side::Chosen,
            _ if chosen::is_in_chosen_word(text, address, addresses.get(index + 1)) => Side::Chosen,
            _ if is_logger && PROGRAM.is_match(&text[address.at.end..]) => Side::Bystander,
            // The same end, before or after NAT.
            Some(Side::Target) if gap.trim() == "(" => Side::Target,
            Some(last)
                if is_joint(gap)
                    && let Some(is_forward) = arrow(gap) =>
            {
                if *last == Side::Unsaid {
                    *last = if is_forward { Side::Source } else { Side::Target };
                }
                if is_forward { Side::Target } else { Side::Source }
            }
            Some(Side::Source) if words(gap).next_back().is_some_and(|word| has("on i", word)) => {
                Side::Target
            }
            Some(_) if gap.ends_with(" I=[") => Side::Target,
            // HTTP's header, as nginx quotes it.
            Some(_) if gap.ends_with(" host: \"") => Side::Bystander,
            _ => side_by_words(lead.rsplit(BLANK).next().unwrap_or(lead)),
        };
        sides.push(side);
    }
    if sides.contains(&Side::Source) {
        for (address, side) in addresses.iter().zip(&mut sides).filter(|(_, side)| **side == Side::Unsaid) {
            if is_under_host(rest, address) {
                *side = Side::Chosen;
            }
        }
    }
    sides
}

fn is_under_host(rest: &str, address: &Spotted) -> bool {
    let lead = before(rest, address.at.start, 30).trim_end_matches([' ', '"']);
    lead.strip_suffix(['=', ':']).is_some_and(label::is_host)
}

/// Whether the word that makes an address the destination may be part of a message, and not of the log's layout.
fn follows_free_text(rest: &str, earlier: &[Spotted], address: &Spotted) -> bool {
    let Some(last) = earlier.last() else {
        return words(before(rest, address.at.start, 30))
            .rev()
            .take(2)
            .any(|word| has("to towards against", word));
    };
    let is_layout = |word: &str| {
        has(FILLERS, word)
            || has("port on i", word)
            || label::side_of_word(word) == Side::Target
            || word.parse::<u16>().is_ok()
    };
    let is_joined = rest.get(last.at.end..address.at.start).is_none_or(|gap| words(gap).all(is_layout));
    !is_joined && !ports::is_one_run(rest, last, address.at.start)
}

pub(super) fn is_pairs(text: &str) -> bool {
    PAIRS.is_match(text.as_bytes())
}

fn arrow(gap: &str) -> Option<bool> {
    let (is_forward, is_back) = (gap.contains(['>', '→']), gap.contains("<-") || gap.contains("<="));
    (is_forward != is_back && (is_back || !gap.contains('<'))).then_some(is_forward)
}

/// `lead` is the text before an address.
fn side_by_words(lead: &str) -> Side {
    let token = lead.rsplit([' ', '\t', ',', ';']).next().unwrap_or_default();
    if let Some((key, _)) = token.rsplit_once('=').or_else(|| token.rsplit_once("\":")) {
        return label::side(key);
    }
    let clause = lead.trim_end().rsplit([',', ';', '=', ')', '@']).next().unwrap_or_default();
    // The client chose its host's name.
    if clause.trim_end_matches(['[', ' ']).rsplit(' ').next().is_some_and(|last| last.contains('.')) {
        return Side::Unsaid;
    }
    let words = header::words(clause.rsplit(". ").next().unwrap_or(clause));
    let is_last = |word: &String| words.last().is_some_and(|last| std::ptr::eq(last, word));
    let mut telling = words.iter().rev().filter(|word| !has(FILLERS, word));
    let Some(word) = telling.next() else { return Side::Unsaid };
    // A machine may be called `my-lb` or `web-server`.
    let is_known = |word: &str| has(FILLERS, word) || label::side_of_word(word) != Side::Unsaid;
    let name = clause.rsplit(' ').next().filter(|last| last.trim_matches('-').contains('-'));
    if name.is_some_and(|name| !self::words(name).all(is_known)) && label::side_of_word(word) != Side::Chosen
    {
        return Side::Unsaid;
    }
    // `your server` and `one of our hosts`.
    let owner = std::iter::once(word).chain(telling.take(2)).find(|word| has("your our my to from", word));
    match (owner.map(String::as_str), label::side_of_word(word)) {
        (_, side @ (Side::Chosen | Side::Bystander))
            if is_last(word) && !has("login request network", word) =>
        {
            side
        }
        (Some("your"), _) => Side::Source,
        (Some("our" | "my"), _) => Side::Target,
        (owner, _) if word == "server" && !lead.trim_end().ends_with(':') => {
            owner.map_or(Side::Unsaid, label::side_of_word)
        }
        (_, side @ (Side::Source | Side::Target)) => side,
        _ => Side::Unsaid,
    }
}

/// Corrects the sides that a client could have brought about, once the ports are known.
fn distrust(text: &str, addresses: &[Spotted], sides: &mut [Side], chosen: &ChosenText) {
    let gap = |index: usize| text.get(addresses.get(index)?.at.end..addresses.get(index + 1)?.at.start);
    let is_keyed =
        |at: usize| before(text, at, 24).rsplit([' ', ',']).next().is_some_and(|it| it.contains('='));
    let has_keyed_caller =
        addresses.iter().zip(&*sides).any(|(it, side)| *side <= Side::Unsaid && is_keyed(it.at.start));
    let named_client = NAMED_CLIENT.find_iter(text).last().map_or(0, |found| found.start());
    for (index, address) in addresses.iter().enumerate() {
        let (at, has_port) = (address.at.start, address.end.port.is_some());
        let follows_suspect = addresses
            .iter()
            .zip(&sides[..index])
            .any(|(it, side)| *side <= Side::Unsaid && chosen.may_hold(it.at.start));
        let is_before_source = gap(index).is_some_and(|gap| gap.trim().eq_ignore_ascii_case("from"));
        sides[index] = match sides[index] {
            // sshd, when the user's name is empty.
            Side::Chosen if has_port && text[..at].ends_with("user  ") && !chosen.holds(at) => Side::Unsaid,
            // A user name that ends in a quote or in `user` would otherwise hide the true address after it.
            Side::Chosen if follows_suspect && !chosen::is_in_chosen_word(text, address, None) => {
                Side::Unsaid
            }
            Side::Bystander if follows_suspect && has_port => Side::Unsaid,
            Side::Unsaid if is_before_source && !has_port => Side::Chosen,
            Side::Source | Side::Unsaid if chosen.may_hold(at) && at < named_client => Side::Chosen,
            Side::Target if chosen.may_hold(at) && addresses.len() > 1 => {
                let caller =
                    sides[..index].iter().position(|side| *side <= Side::Unsaid).map(|it| &addresses[it].at);

                match caller {
                    // No name of a user stands between the two, and none can hold the first of them.
                    Some(caller)
                        if !chosen.opens_in(caller.end..at) && (is_keyed(at) || !chosen.follows_user(at)) =>
                    {
                        Side::Target
                    }
                    None if has_keyed_caller && is_keyed(at) => Side::Chosen,
                    _ => Side::Unsaid,
                }
            }
            side => side,
        };
    }
}

fn is_pair(text: &str, addresses: &[Spotted], found: &Found) -> bool {
    let ends = Vec::from_iter(found.mentions.iter().filter(|mention| mention.side <= Side::Target));
    let [first, second] = ends[..] else { return false };
    let are_joined = addresses.windows(2).any(|two| {
        (two[0].end.ip, two[1].end.ip) == (first.end.ip, second.end.ip)
            && text.get(two[0].at.end..two[1].at.start).is_some_and(is_joint)
    });
    (first.side == Side::Unsaid || second.side == Side::Unsaid)
        && !second.is_suspect
        && (are_joined || first.end.port.and(second.end.port).is_some())
}

/// Whether only signs, an interface or a protocol stand between two addresses.
fn is_joint(gap: &str) -> bool {
    gap.len() < 40
        && words(gap).all(|word| has("tcp udp inside outside", word) || word.parse::<u16>().is_ok())
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// So that nothing is read twice, and offsets still hold.
fn blank(text: &mut String, at: &std::ops::Range<usize>) {
    text.replace_range(at.clone(), &BLANK.to_string().repeat(at.len()));
}

/// At most `length` bytes that end at `at`.
fn before(text: &str, at: usize, length: usize) -> &str {
    &text[text.ceil_char_boundary(at.saturating_sub(length))..at]
}

fn after(text: &str, at: usize, length: usize) -> &str {
    &text[at..text.floor_char_boundary(at + length)]
}
