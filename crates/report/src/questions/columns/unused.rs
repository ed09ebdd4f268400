//! Looks at the columns that no title gave a use. Passing over one may ask another question than was meant.

use std::sync::LazyLock;

use anyhow::{bail, ensure};
use regex_lite::Regex;

use super::{Columns, Undecided, is_blank, lacks_date};
use crate::address;
use crate::pattern::pattern;
use crate::questions::header::{self, Role, Side};
use crate::time::{Shape, Zone};

/// How many of a column's values tell what it holds.
const SAMPLE: usize = 50;

/// The role of each title, less those that its column's values or a plainer title deny.
pub(super) fn roles(titles: &[String], rows: &[&[String]]) -> Vec<Option<(Role, u8)>> {
    let mut roles = Vec::from_iter(titles.iter().map(|title| header::role(title)));
    let names = Vec::from_iter(titles.iter().map(|title| header::letters(title)));
    let has = |name: &str| names.iter().any(|other| other == name);
    let our_port = roles.iter().position(|role| matches!(role, Some((Role::Port(Side::Ours), _))));
    let bare_port = names.iter().position(|name| name == "port");
    // A scan's report begins with `ip` and `port`. Much later columns are what the host said of itself.
    let is_scan = has("ip") && bare_port.is_some_and(|bare| our_port.is_none_or(|ours| ours > bare + 3));
    let holds_addresses =
        |index| sample(rows, index).any(|cell| address::parse(cell.trim_end_matches('.')).is_ok());
    let is_plain =
        |role: &Option<(Role, u8)>| matches!(role, Some((Role::Address(side), ..2)) if *side != Side::Theirs);
    let has_plain_address =
        roles.iter().enumerate().any(|(index, role)| is_plain(role) && holds_addresses(index));
    for (index, (role, name)) in roles.iter_mut().zip(&names).enumerate() {
        let is_denied = match role {
            // `server` may be a program's name, `source` a feed's, and `sip` a protocol's version.
            Some((Role::Address(side), rank))
                if !holds_addresses(index) && (*rank >= 2 || *side == Side::Ours) =>
            {
                has_plain_address
            }
            Some((Role::Address(Side::Unsaid), _)) => is_scan && name != "ip",
            Some((Role::Address(Side::Ours), _)) => is_scan && name.starts_with("external"),
            Some((Role::Port(Side::Ours), _)) => is_scan,
            Some((Role::Time, _)) => name == "time" && has("timestamp"),
            // NTP's offset is in seconds.
            Some((Role::Zone, _)) => name == "offset" && !sample(rows, index).any(is_zone),
            _ => false,
        };
        role.take_if(|_| is_denied);
    }
    roles
}

/// A small number is as likely something else.
fn is_zone(cell: &str) -> bool {
    let is_offset = cell.trim_start_matches(['+', '-']).len() >= 4 || cell.starts_with('+');
    (is_offset || cell.contains(char::is_alphabetic)) && cell.parse::<Zone>().is_ok()
}

impl Columns {
    /// Finds the date of times that have none, refuses to drop a zone or a time of day, and returns notes.
    pub(in crate::questions) fn settle(&mut self, rows: &[&[String]]) -> anyhow::Result<Vec<String>> {
        let has_bare_times = self.time.is_some_and(|time| sample(rows, time).any(lacks_date));
        if has_bare_times && self.date.is_none() {
            self.date = self.find_date(rows)?;
            self.read_title_zone()?;
        }
        let holds = |index, shape| sample(rows, index).any(|cell| Shape::of(cell) == Some(shape));
        let has_bare_dates = self.time.or(self.date).is_some_and(|index| holds(index, Shape::Date));
        let mut notes = Vec::new();
        for (index, title) in self.unused(rows) {
            match header::hint(title) {
                _ if has_bare_dates && holds(index, Shape::TimeOfDay) => bail!(
                    "{title:?} holds times of day: call it \"time\" and their date \"date\", or remove it to \
                     search whole days"
                ),
                Some(Role::Port(_)) if self.port.is_none() => notes.push(format!(
                    "{title:?} was not used: call our port \"source port\" and the peer's \"destination port\""
                )),
                Some(Role::Zone) if self.time.or(self.date).is_some() && self.zone.is_none() => {
                    ensure!(
                        !sample(rows, index).any(is_zone),
                        "{title:?} would not be used: call it \"zone\" if it is the time's zone, or else remove it"
                    );
                    notes.push(format!("{title:?} was not used: call it \"zone\" if it is the time's zone"));
                }
                _ => {}
            }
        }
        if let Some(name) =
            self.proto.and_then(|index| sample(rows, index).find(|cell| super::protocol(cell).is_none()))
        {
            let name: String = name.chars().take(40).collect();
            notes.push(format!("{name:?} is no IP protocol, such as tcp, so its rows ask about any"));
        }
        let is_lone = |row: &&[String]| value(row, self.port).is_some() && value(row, self.address).is_none();
        // A client on a Unix socket has a port of -1, and is left out whole.
        if let Some(port) = self.port.filter(|_| !self.is_client_list && rows.iter().any(is_lone)) {
            let title = &self.titles[port];
            notes.push(format!(
                "{title:?} was not used where there is no address of ours: our port needs its address"
            ));
        }
        Ok(notes)
    }

    /// With only the peer known, a column of other addresses may hold ours.
    pub(in crate::questions) fn check_unused_addresses(&self, rows: &[&[String]]) -> anyhow::Result<()> {
        let holds_addresses =
            |(index, _): &(usize, &str)| sample(rows, *index).any(|cell| address::parse(cell).is_ok());
        match self.unused(rows).find(holds_addresses).filter(|_| self.address.is_none() && self.may_turn()) {
            Some((_, title)) => {
                bail!(Undecided(format!("{title:?} holds addresses; call it \"address\" if they are ours")))
            }
            None => Ok(()),
        }
    }

    /// Without a time the questions are about now, which must not surprise someone whose rows have times.
    pub(in crate::questions) fn check_unused_times(
        &self,
        rows: &[&[String]],
    ) -> anyhow::Result<Option<String>> {
        if self.time.or(self.date).is_some() {
            return Ok(None);
        }
        let is_timed = |cell: &str| Shape::of(cell).is_some() || mentions_time(cell);
        let timed = self.unused(rows).find(|(index, _)| sample(rows, *index).any(is_timed));
        let live = "so these are questions about now; --at asks about another time";
        Ok(Some(match timed {
            None => format!("no column is a time, {live}"),
            Some((_, title)) if self.is_client_list => {
                format!("{title:?} is not when the list was made, {live}")
            }
            Some((_, title)) => {
                bail!("column {title:?} holds times: call it \"time\" to ask about them, or give --at")
            }
        }))
    }

    /// The one column of dates. A column of whole times may be about something else, such as the report.
    fn find_date(&self, rows: &[&[String]]) -> anyhow::Result<Option<usize>> {
        let holds =
            |index, shape| sample(rows, index).any(|cell| Shape::of(super::date_alone(cell)) == Some(shape));
        let is_dated = |(index, title): &(usize, &str)| {
            header::hint(title) == Some(Role::Date)
                || holds(*index, Shape::Date)
                || holds(*index, Shape::Instant)
        };
        match self.unused(rows).filter(is_dated).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [(index, _)] if !holds(index, Shape::Instant) => Ok(Some(index)),
            ref dated => {
                let titles: Vec<_> = dated.iter().map(|(_, title)| format!("{title:?}")).collect();
                bail!(
                    "the time has no date, and there are dates in {}: call the one that goes with it \"date\"",
                    titles.join(" and ")
                )
            }
        }
    }

    /// Those that are not empty, with their titles.
    fn unused(&self, rows: &[&[String]]) -> impl Iterator<Item = (usize, &str)> {
        let is_taken = |index| self.meanings().iter().any(|(column, _)| *column == Some(index));
        let titles = self.titles.iter().map(String::as_str).enumerate();
        titles.filter(move |(index, _)| !is_taken(*index) && sample(rows, *index).next().is_some())
    }
}

/// Finds a time of day also in text that cannot be read as a time.
pub(in crate::questions) fn mentions_time(text: &str) -> bool {
    static TIME: LazyLock<Regex> = pattern!(r#"(?:^|[\s,;|"=T_]|\d{4}:)\d\d?:\d\d\b"#);
    text.contains(':') && TIME.is_match(text) && address::parse(text).is_err()
}

fn value(row: &[String], index: Option<usize>) -> Option<&str> {
    row.get(index?).map(String::as_str).filter(|cell| !is_blank(cell))
}

fn sample<'a>(rows: &[&'a [String]], index: usize) -> impl Iterator<Item = &'a str> {
    rows.iter().filter_map(move |row| value(row, Some(index))).take(SAMPLE)
}
