//! Reads a complaint as it arrives, or a list of questions, into `whois` questions.
//!
//! It takes two steps, since telling our end from theirs needs to know which addresses were ours, and asking that
//! is I/O: [`Complaint::read`], and then [`Complaint::questions`].

mod event;
mod fields;
mod gathered;
mod html;
mod label;
mod list;
mod mail;
mod notice;
mod records;
mod reference;
mod repeats;
mod scan;
mod stated_zone;
mod text;
mod tree;
mod wrapped;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{anyhow, ensure};
use podwire_model::When;
use regex::Regex;

use self::event::{Ends, Event, Form};
use self::gathered::Gathered;
use self::label::Side;
use self::mail::{Lines, Part, Unpacked};

use crate::pattern::scanner;
use crate::questions::{Asked, Entry, Questions};
use crate::time::{Clock, Moment};

/// Of the input, and of all that is unpacked from it.
const MAX_BYTES: u64 = 32 << 20;
/// With room for the letter around a log of 100,000 lines.
const MAX_MAIL_LINES: usize = MAX_LINES + 1000;
const MAX_LINES: usize = 100_000;
/// Room for `SELECT * FROM pg_stat_activity`, which pads every row to its longest query.
const MAX_LINE_BYTES: usize = 64 << 10;
/// Each costs a question to the agents.
const MAX_ADDRESSES: usize = 256;
const MAX_NOTES: usize = 20;

/// A complaint or a list of questions, read as far as it can be without knowing our addresses.
#[derive(Debug)]
pub struct Complaint {
    pub kind: Kind,
    /// The sender's ticket, case or report number.
    pub reference: Option<String>,
    events: Vec<Event>,

    notes: Notes,
    defaults: Asked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Plain questions or a database's clients, which need not be about one matter.
    List,
    /// CSV by itself, which may be a list or a report.
    Table,
    /// A mail, a report, a notice or a log.
    Complaint,
}

/// Addresses that are known to have been ours. Others may have been too.
#[derive(Clone, Debug, Default)]
pub struct Ours(HashSet<IpAddr>);

impl Ours {
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&ip)
    }

    pub fn insert(&mut self, ip: IpAddr) {
        self.0.insert(ip.to_canonical());
    }
}

impl FromIterator<IpAddr> for Ours {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(ips: I) -> Self {
        Self(ips.into_iter().map(|ip| ip.to_canonical()).collect())
    }
}

impl Complaint {
    /// `defaults` stand in for a peer, a protocol or a time that an event lacks.
    pub fn read(input: impl Read, clock: &Clock, defaults: &Asked) -> anyhow::Result<Self> {
        let bytes = podwire_text::read_bytes(input, MAX_BYTES).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => anyhow!("{error}; split it"),
            _ => error.into(),
        })?;
        let Unpacked { mut parts, mails, notes, .. } = Unpacked::of(&bytes)?;
        drop(bytes);
        let max_lines = if mails.is_empty() { MAX_LINES } else { MAX_MAIL_LINES };
        let mut lines = parts.iter().flat_map(|part| part.text.lines());
        ensure!(lines.nth(max_lines).is_none(), "it has more than {max_lines} lines; split it");
        parts.iter_mut().for_each(|part| part.text = tidy(&part.text));

        let mut gathered = Gathered::default();
        gathered.notes = notes;
        let (mut kind, mut holder, mut reference) = (Kind::Complaint, 0, None);
        for index in 0..mails.len().max(1) {
            let own = || parts.iter().enumerate().filter(|(_, part)| part.mail == index);
            let subject = mails.get(index).and_then(|it| it.subject.as_deref()).unwrap_or_default();
            if let Some(enclosed) = mails.get(index).filter(|mail| mail.depth > 0) {
                gathered.add_header(&Vec::from_iter(enclosed.header.lines()), clock);
                if enclosed.depth > mails[holder].depth && gathered.has_event() {
                    if own().any(|(_, part)| list::has_address(&part.text)) {
                        gathered.notes.add(format!(
                            "line {}: the enclosed mail was taken for evidence, and its body was not read; if it is \
                             the complaint, give it by itself",
                            enclosed.line
                        ));
                    }
                    continue;
                }
            }
            gathered.add_subject(subject);
            let clock = stated_zone::clock(own().map(|(_, part)| part), clock, &mut gathered.notes)?;
            for (number, part) in own() {
                let is_whole_input = mails.is_empty() && parts.len() == 1;
                let read = read_part(part, number, is_whole_input, &clock, defaults, &mut gathered);
                let read = read.map_err(|error| match (&part.name, is_whole_input) {
                    (_, true) => error,
                    (name, _) => anyhow!(
                        "{} at line {}: {error:#}",
                        name.as_deref().unwrap_or("the part"),
                        part.lines.of(1)
                    ),
                })?;
                kind = if is_whole_input { read } else { kind };
                ensure!(gathered.events.len() <= max_lines, "it has more than {max_lines} events; split it");
            }
            if index == 0 || own().next().is_some() && gathered.has_event() {
                holder = index;
                let texts = Vec::from_iter(own().map(|(_, part)| part.text.as_str()));
                reference = (kind == Kind::Complaint).then(|| reference::find(subject, &texts)).flatten();
            }
        }
        let (events, notes) = gathered.finish();
        let unread = notes.0.iter().find(|note| note.contains("not read")).map(|note| format!(" ({note})"));
        ensure!(
            !events.is_empty(),
            match kind {
                Kind::Complaint => format!(
                    "it has no question, as no address of a source was found in it{}; ask the sender for the address, the port \
                     and the time",
                    unread.unwrap_or_default()
                ),
                _ => "it has no question; write an address on each line".to_owned(),
            }
        );

        Ok(Self { kind, reference, events, notes, defaults: defaults.clone() })
    }

    /// The addresses of which `questions` would like to know whether they were ours, the likeliest first. Each has
    /// a time at which it is named, or none for now.
    pub fn addresses(&self) -> Vec<(IpAddr, Option<When>)> {
        let mut found = BTreeMap::<IpAddr, (Side, Reverse<usize>, Option<When>)>::new();

        let matters = |event: &&Event| {
            !matches!(event.ends, Ends::Listed { may_turn: false, .. })
                && (self.kind == Kind::Complaint || event.mentions().len() > 1)
        };
        for event in self.events.iter().filter(matters) {
            let moment =
                event.moment.as_ref().ok().and_then(Option::as_ref).or(self.defaults.moment.as_ref());
            let when = moment.map(|moment| moment.when(When::DEFAULT_WITHIN));

            for mention in event.mentions().iter().filter(|mention| mention.side != Side::Bystander) {
                let (side, count, time) =
                    found.entry(mention.end.ip).or_insert((mention.side, Reverse(0), when));
                (*side, count.0, *time) = (mention.side.min(*side), count.0 + 1, time.or(when));
            }
        }

        let mut found = Vec::from_iter(found);
        // Ours is in most lines of a complaint, on whichever side.
        found.sort_by_key(|(_, (side, count, _))| (*side > Side::Target, *count, *side));
        found.into_iter().take(MAX_ADDRESSES).map(|(ip, (.., when))| (ip, when)).collect()
    }

    pub fn questions(&self, ours: &Ours) -> anyhow::Result<Questions> {
        let mut remarks = BTreeMap::new();
        let mut told = Vec::with_capacity(self.events.len());
        for event in &self.events {
            let mut own = Vec::new();
            let asked = self.question(event, ours, &mut own).map_err(blame_encoding);
            for (remark, ip) in own {
                remarks.entry(remark).or_insert((event.line, ip, 0_usize)).2 += 1;
            }
            told.push((event.telling, Entry { line: event.line, place: event.place.clone(), asked }));
        }
        let mut notes = self.notes.clone();
        for (remark, (line, ip, count)) in remarks {
            notes.0.push(format!("{}: {}", lines(line, count - 1), remark.describe(ip)));
        }
        let mut lines = repeats::merge(told, &mut notes);
        for asked in lines.iter_mut().filter_map(|entry| entry.asked.as_mut().ok()) {
            asked.fill_in(&self.defaults);
        }
        notes.0.extend(warning(&lines, Moment::recurrence_warning));
        notes.0.extend(warning(&lines, Moment::weekday_warning));
        Ok(Questions { lines, notes: notes.0 })
    }

    fn question(&self, event: &Event, ours: &Ours, remarks: &mut event::Remarks) -> Result<Asked, String> {
        let (address, mut peer) = event.sides(ours, remarks)?;
        // A list by itself may be our own, and ask about an inner peer.
        if let (Some(address), Some(theirs)) = (address, peer)
            && (self.kind == Kind::Complaint || matches!(event.ends, Ends::Found(_)))
            && event::is_behind_nat(theirs.ip, address.ip, ours)
        {
            remarks.push((event::Remark::PrivatePeer, theirs.ip));
            peer = None;
        }
        let moment = event.moment.clone()?;
        // A complaint is never about now.
        let may_be_live = self.kind != Kind::Complaint && event.form() == Form::Row;
        if let (None, None, Some(end), false) =
            (&moment, &self.defaults.moment, address.or(peer), may_be_live)
        {
            return Err(format!(
                "it names {end}, but no time of the event; give --at, or --since and --until"
            ));
        }
        Ok(Asked { address, peer, proto: event.proto, moment })
    }
}

fn read_part(
    part: &Part,
    number: usize,
    is_whole_input: bool,
    clock: &Clock,
    defaults: &Asked,
    gathered: &mut Gathered,
) -> anyhow::Result<Kind> {
    let (lines, first) = (Vec::from_iter(part.text.lines()), gathered.events.len());
    let mut kind = None;
    if !text::begins_with_document(&part.text) {
        (1..).zip(&lines).try_for_each(|(number, line)| check_length(number, line))?;
        ensure!(
            !is_whole_input
                || !lines.iter().any(|line| line.contains("[ RECORD 1 ]") || line.contains("* 1. row *")),
            "it has a line for each field; print it as a table, without psql's \\x or MySQL's \\G"
        );
        kind = list::read_table(&lines, clock, defaults, gathered)?;
        if kind.is_none() && is_whole_input && list::is_plain(&lines, clock) {
            list::read_plain(&lines, clock, defaults, gathered);
            kind = Some(Kind::List);
        }
    }
    if kind.is_none() {
        text::read(&part.text, clock, gathered)?;
    }
    for event in &mut gathered.events[first..] {
        let inner = matches!(part.lines, Lines::Packed(_)).then(|| format!("line {}", event.line));
        let inner =
            inner.map(|line| if part.name.is_some() { line } else { format!("{line} of the decoded text") });
        let place = Vec::from_iter(
            [part.name.clone(), inner, event.place.as_deref().map(mail::short)].into_iter().flatten(),
        );
        event.place = (!place.is_empty()).then(|| place.join(", "));
        event.line = part.lines.of(event.line);
        event.telling.0 = number;
    }
    Ok(kind.unwrap_or(Kind::Complaint))
}

fn check_length(number: usize, line: &str) -> anyhow::Result<()> {
    ensure!(
        line.len() <= MAX_LINE_BYTES,
        "line {number} is longer than 64KiB; put each question on a line of its own"
    );
    Ok(())
}

/// How the text was understood. Each thing is said once.
#[derive(Clone, Debug, Default)]
struct Notes(Vec<String>);

impl Notes {
    fn add(&mut self, note: String) {
        if self.0.len() < MAX_NOTES && !self.0.contains(&note) {
            self.0.push(note);
        }
    }
}

fn lines(first: usize, more: usize) -> String {
    if more == 0 { format!("line {first}") } else { format!("line {first} and {more} more") }
}

/// An error that quotes bytes which were not UTF-8 gets their cure.
fn blame_encoding(message: String) -> anyhow::Error {
    match message.contains(char::REPLACEMENT_CHARACTER) {
        true => anyhow!("{message}; save the file as UTF-8"),
        false => anyhow!(message),
    }
}

/// Said once, since a wrong zone is wrong for the whole text.
fn warning(entries: &[Entry], of: fn(&Moment) -> Option<String>) -> Option<String> {
    let mut warnings = entries
        .iter()
        .filter_map(|entry| Some((entry.line, of(entry.asked.as_ref().ok()?.moment.as_ref()?)?)));
    let (line, warning) = warnings.next()?;
    Some(format!("{}: {warning}", lines(line, warnings.count())))
}

/// Undoes what copying from a terminal, a page or an East Asian keyboard does to text.
fn tidy(text: &str) -> String {
    static COLOUR: LazyLock<Regex> = scanner!(r"\x1b\[[0-9;]*[mK]");
    let text = if text.contains('\x1b') { COLOUR.replace_all(text, "") } else { text.into() };
    let plain = |c: char| match c {
        '\u{feff}' | '\u{200b}' | '\u{1a}' => None,
        '\0' | '\u{1}' | '\u{a0}' | '\u{202f}' => Some(' '),
        '\u{2212}' | '\u{2010}' | '\u{2011}' | '\u{2013}' => Some('-'),
        // Other full-width signs stay, since they would turn into separators.
        '０'..='：' | 'Ａ'..='Ｚ' | 'ａ'..='ｚ' | '．' => char::from_u32(u32::from(c) - 0xFEE0),
        _ => Some(c),
    };
    text.chars().filter_map(plain).collect()
}
