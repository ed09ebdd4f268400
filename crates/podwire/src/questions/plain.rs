//! A question on a line of its own: words in any order, or `key=value` pairs.

use std::sync::LazyLock;

use anyhow::{Context, ensure};
use podwire_model::{Endpoint, Proto};
use regex_lite::Regex;

use super::columns::Columns;
use super::header::{self, Role, Side};
use super::{Asked, Row, rows};
use crate::time::Clock;
use crate::{address, pattern};

static PAIR: LazyLock<Regex> = pattern!(r#"([A-Za-z][\w.-]*)=(?:"([^"]*)"|(\S*))"#);
/// A comma before a second's fraction is part of its word.
static WORD: LazyLock<Regex> =
    pattern!(r#"[^\s,;|"]*:\d\d:\d\d,\d{3,9}(?:[Zz]|[-+][\d:]+|\s|$)|[^\s,;|"“”]+"#);
static LOOKS_LIKE_ADDRESS: LazyLock<Regex> = pattern!(r"^\d+\.\d+\.\d+[.:]|::|^[a-z][\w.-]*:\d+$");

pub(super) fn read_all(lines: &[&str], clock: &Clock, notes: &mut Vec<String>) -> Vec<Row> {
    let lines = (1..).zip(lines).filter(|(_, line)| !rows::is_furniture(line));
    let first_keys = lines.clone().find_map(|(_, line)| Columns::choose(&pairs(line)?.0).ok());
    notes.extend(first_keys.map(|columns| format!("of the keys, {}", columns.describe())));
    lines.map(|(number, line)| (number, read(line, clock))).collect()
}

pub(super) fn read(line: &str, clock: &Clock) -> anyhow::Result<Option<Asked>> {
    let line = without_comment(line);
    if let Some((keys, values)) = pairs(line) {
        let asked = Columns::choose(&keys)?.read(&values, clock, false)?;
        let rest = PAIR.replace_all(line, "");
        let moment = Some(rest.trim()).filter(|rest| !rest.is_empty()).map(|rest| clock.read_instant(rest));
        let moment = moment.transpose()?;
        return Ok(asked.map(|asked| Asked { moment: asked.moment.or(moment), ..asked }));
    }
    // In `192.0.2.11 6 Jan 09:14`, the number after the address is no port.
    words(line, clock, true).or_else(|error| words(line, clock, false).map_err(|_| error)).map(Some)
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
    let pairs = PAIR.captures_iter(line.contains('=').then_some(line)?).map(|pair| {
        (pair[1].to_owned(), pair.get(2).or(pair.get(3)).map_or("", |value| value.as_str()).to_owned())
    });
    let (keys, values): (Vec<_>, Vec<_>) = pairs.unzip();
    header::score(&keys).map(|_| (keys, values))
}

/// Takes the addresses, their ports and the protocol. What is left must be a time.
fn words(line: &str, clock: &Clock, ports_may_precede_words: bool) -> anyhow::Result<Asked> {
    let all: Vec<_> = WORD.find_iter(line).map(|word| word.as_str().trim_end()).collect();
    let mut words = all.iter().copied().peekable();
    let (mut asked, mut time, mut unlabelled, mut label) = (Asked::default(), Vec::new(), Vec::new(), None);
    while let Some(word) = words.next() {
        let bare = word.trim_matches('\'').trim_end_matches('.');
        let parsed =
            address::parse(bare).or_else(|error| address::parse(bare.trim_end_matches(':')).or(Err(error)));
        match (parsed, header::role(word).map(|(role, _)| role)) {
            (Ok(mut end), _) => {
                let mut ahead = words.clone();
                let is_named = ahead.next_if(|word| header::letters(word) == "port").is_some();
                let port = ahead.next().map(|port| address::parse_port(port.trim_matches(['#', '(', ')'])));
                let precedes_word = ahead.peek().is_some_and(|next| next.starts_with(char::is_alphabetic));
                if let (None, Some(Ok(port))) = (end.port, port)
                    && (is_named || ports_may_precede_words || !precedes_word)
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
    asked.moment = (!time.is_empty()).then(|| clock.read_instant(&time)).transpose()?;
    Ok(asked)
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
