//! A question on a line of its own: words in any order, or `key=value` pairs.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use podwire_model::{Endpoint, Proto, Timestamp};
use regex_lite::Regex;

use super::columns::{Columns, mentions_time};
use super::header::{self, Role, Side};
use super::{Asked, Row, rows};
use crate::address;
use crate::pattern::{pattern, scanner};
use crate::time::{self, Clock};

static PAIR: LazyLock<regex::Regex> = scanner!(r#"[a-z][\w.-]*=(?u-i:"[^"]*"|[^ \t]*)"#);
/// A comma before a second's fraction is part of its word.
static WORD: LazyLock<Regex> =
    pattern!(r#"[^\s,;|"]*:\d\d:\d\d,\d{3,9}(?:[Zz]|[-+][\d:]+|\s|$)|[^\s,;|"“”]+"#);
static LOOKS_LIKE_ADDRESS: LazyLock<Regex> = pattern!(r"^\d+\.\d+\.\d+[.:]|::|^[a-z][\w.-]*:\d+$");

/// The title of what stands outside a line's pairs.
const OUTSIDE_PAIRS: &str = "the rest of the line";
/// Each line may have keys of its own to remark on.
const MAX_NOTES: usize = 10;
/// Two ends and a time, however widely they are spaced.
const MAX_WORDS_BYTES: usize = 2048;
/// The start of 2100. A number that would be a later year is a port.
const LAST_YEAR_MILLIS: i64 = 4_102_444_800_000;

/// `needs_time` says that no `--at` stands in for a missing time.
pub(crate) fn read_all(lines: &[&str], clock: &Clock, needs_time: bool, notes: &mut Vec<String>) -> Vec<Row> {
    let lines = (1..).zip(lines).filter(|(_, line)| !rows::is_furniture(line));
    let (mut rows, mut first_timed) = (Vec::new(), None);
    for (number, line) in lines {
        let asked = read(line, clock, needs_time, notes);
        let is_timed = match &asked {
            Ok(asked) => asked.as_ref().is_some_and(|asked| asked.moment.is_some()),
            Err(_) => mentions_time(without_comment(line)),
        };
        first_timed = first_timed.or(is_timed.then_some(number));
        rows.push((number, asked));
    }
    if let Some(timed) = first_timed.filter(|_| needs_time) {
        for (_, asked) in &mut rows {
            if matches!(asked, Ok(Some(Asked { moment: None, .. }))) {
                *asked = Err(anyhow!(
                    "it has no time, though line {timed} has; add one, or give --at for such lines"
                ));
            }
        }
    }
    rows
}

pub(crate) fn read_line(line: &str, clock: &Clock) -> anyhow::Result<Option<Asked>> {
    read(line, clock, false, &mut Vec::new())
}

fn read(
    line: &str,
    clock: &Clock,
    needs_time: bool,
    notes: &mut Vec<String>,
) -> anyhow::Result<Option<Asked>> {
    let line = without_comment(line);
    let Some((mut keys, mut values)) = pairs(line) else { return sure_words(line, clock).map(Some) };
    let rest = PAIR.replace_all(line, "");
    let rest = Some(rest.trim()).filter(|rest| !rest.is_empty());
    if let Some(rest) = rest {
        clock.read(rest)?;
        keys.push(OUTSIDE_PAIRS.to_owned());
        values.push(rest.to_owned());
    }
    let mut columns = Columns::choose(&keys, &[&values])?;
    if rest.is_some() {
        columns.fall_back_on_last(&values);
    }
    let remarks = columns.settle(&[&values])?;
    if notes.is_empty() {
        notes.push(format!("of the keys, {}", columns.describe()));
    }
    for remark in remarks {
        if notes.len() < MAX_NOTES && !notes.contains(&remark) {
            notes.push(remark);
        }
    }
    if needs_time {
        columns.check_unused_times(&[&values])?;
    }
    columns.read(&values, clock, needs_time)
}

/// The number after the address is no port in `192.0.2.11 6 Jan 09:14`, and may be in `192.0.2.11 6 Jan 26 09:14`.
fn sure_words(line: &str, clock: &Clock) -> anyhow::Result<Asked> {
    let mut is_doubtful = false;
    let with_port = words(line, clock, &mut || {
        is_doubtful = true;
        true
    });
    if !is_doubtful {
        return with_port;
    }
    let without = words(line, clock, &mut || false);
    let question = |asked: &Asked| asked.question(Duration::ZERO);
    match (with_port, without) {
        (Ok(ref with_port), Ok(ref without))
            if let (Some(first), Some(second)) = (&with_port.moment, &without.moment)
                && second.at < Timestamp::from_millis(LAST_YEAR_MILLIS)
                && question(with_port) != question(without) =>
        {
            bail!(
                "the number after the address is a port, at {}, or part of the date, at {}; write ADDR:PORT, or \
                 the date as in 2026-01-06",
                time::in_full(first.at),
                time::in_full(second.at)
            )
        }
        (Err(_), Ok(without)) => Ok(without),
        (with_port, _) => with_port,
    }
}

/// `192.0.2.11#4431` and `192.0.2.11 #4431` have a port, not a comment.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices('#').map(|(at, _)| line.split_at(at));
    let comment = marks.find(|(before, after)| {
        before.ends_with([' ', '\t']) && !after[1..].starts_with(|c: char| c.is_ascii_digit())
    });
    comment.map_or(line, |(before, _)| before)
}

/// Redis's `CLIENT LIST`, and other lines whose keys name an address.
fn pairs(line: &str) -> Option<(Vec<String>, Vec<String>)> {
    let pairs = PAIR.find_iter(line.contains('=').then_some(line)?).filter_map(|pair| {
        let (key, value) = pair.as_str().split_once('=')?;
        let unquoted = value.strip_prefix('"').and_then(|inner| inner.strip_suffix('"'));
        Some((key.to_owned(), unquoted.unwrap_or(value).to_owned()))
    });
    let (keys, values): (Vec<_>, Vec<_>) = pairs.unzip();
    header::score(&keys).map(|_| (keys, values))
}

/// Takes the addresses, their ports and the protocol. What is left must be a time. `is_port` decides on a number
/// between an address and a word.
fn words(line: &str, clock: &Clock, is_port: &mut dyn FnMut() -> bool) -> anyhow::Result<Asked> {
    ensure!(
        line.trim().len() <= MAX_WORDS_BYTES,
        "it is too long for a question; give the address and the time alone"
    );
    let all = split(line);
    let mut words = all.iter().copied().peekable();
    let (mut asked, mut time, mut unlabelled, mut label) = (Asked::default(), Vec::new(), Vec::new(), None);
    while let Some(word) = words.next() {
        // The commonest word, which would otherwise be tried as everything else.
        if word.split_once('-').is_some_and(|(year, _)| year.len() == 4 && year.parse::<u16>().is_ok()) {
            time.push(word);
            continue;
        }
        let bare = word.trim_matches('\'').trim_end_matches('.');
        let parse = if label == Some(Side::Theirs) { address::parse_peer } else { address::parse };
        let parsed = parse(bare).or_else(|error| parse(bare.trim_end_matches(':')).or(Err(error)));
        let role = parsed.is_err().then(|| header::role(word)).flatten().map(|(role, _)| role);
        match (parsed, role) {
            (Ok(mut end), _) => {
                let mut ahead = words.clone();
                let is_named = ahead.next_if(|word| header::letters(word) == "port").is_some();
                if let (None, Some(port)) = (end.port, ahead.next())
                    && let Ok(port) = address::parse_port(port.trim_matches(['#', '(', ')']))
                    && (is_named || !ahead.peek().is_some_and(|next| may_be_part_of_time(next)) || is_port())
                {
                    (end.port, words) = (port, ahead);
                }
                match label.take() {
                    Some(Side::Ours) => place(&mut [&mut asked.address], end)?,
                    Some(Side::Theirs) => place(&mut [&mut asked.peer], end)?,
                    _ => unlabelled.push(end),
                }
            }
            (Err(error), _) if LOOKS_LIKE_ADDRESS.is_match(word) => return Err(error.into()),
            _ if let Some(proto) = protocol(word) => {
                ensure!(asked.proto.replace(proto).is_none(), "it names two protocols");
            }
            _ if matches!(word, "->" | ">" | "=>" | "→") => label = Some(Side::Theirs),
            (_, Some(Role::Address(side @ (Side::Ours | Side::Theirs | Side::Unsaid)))) => label = Some(side),
            _ if matches!(word, "-" | "at" | "--at" | "--proto") => {}
            _ => time.push(word),
        }
    }
    unlabelled.into_iter().try_for_each(|end| place(&mut [&mut asked.address, &mut asked.peer], end))?;
    ensure!(
        asked.address.or(asked.peer).is_some(),
        "it has no address, such as 192.0.2.11:37250; in a header, call our address's column \"address\""
    );
    // A mail header's date is known by the comma after its weekday.
    let comma = time.first().is_some_and(|first| first.len() == 3 && line.contains(&format!("{first},")));
    let time = time.join(" ").replacen(' ', if comma { ", " } else { " " }, 1);
    asked.moment = (!time.is_empty()).then(|| clock.read(&time)).transpose()?;
    Ok(asked)
}

/// The pattern costs more than all the rest of a question, and only a comma before a digit needs it.
fn split(line: &str) -> Vec<&str> {
    if line.split(',').skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit())) {
        return WORD.find_iter(line).map(|word| word.as_str().trim_end()).collect();
    }
    let parts = line.split([' ', '\t', '\n', '\x0b', '\x0c', '\r', ',', ';', '|', '"', '“', '”']);
    parts.filter(|word| !word.is_empty()).map(str::trim_end).collect()
}

fn may_be_part_of_time(word: &str) -> bool {
    word.starts_with(char::is_alphabetic)
        && protocol(word).is_none()
        && header::role(word).is_none_or(|(role, _)| !matches!(role, Role::Address(_)))
        && address::parse(word).is_err()
}

/// Into the first place that is free.
fn place(places: &mut [&mut Option<Endpoint>], end: Endpoint) -> anyhow::Result<()> {
    let free = places.iter_mut().find(|place| place.is_none());
    **free.context("it has too many addresses; give ours, and then the peer's")? = Some(end);
    Ok(())
}

/// By name alone, since a number could be part of the time.
fn protocol(word: &str) -> Option<Proto> {
    let name = word.trim_matches(['(', ')']);
    name.starts_with(char::is_alphabetic).then(|| name.parse().ok())?
}
