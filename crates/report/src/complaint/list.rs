//! Tells a table, or a list of plain questions, from a complaint's text, and reads those two.

use super::event::{Ends, Event, Form};
use super::fields::{self, Field};
use super::label::{self, Role, Side, has};
use super::notice::{self, Labelled};
use super::scan::{Scan, addresses};
use super::{Gathered, Kind};
use crate::questions::table::{self, Rows};
use crate::questions::{Asked, plain, rows};
use crate::time::Clock;

/// How many lines tell what a text is.
const SAMPLE: usize = 200;

pub(super) fn has_address(text: &str) -> bool {
    addresses::find(&text.replace("[.]", ".")).next().is_some()
}

pub(super) fn read_table(
    lines: &[&str],
    clock: &Clock,
    defaults: &Asked,
    gathered: &mut Gathered,
) -> anyhow::Result<Option<Kind>> {
    let is_event = |line: &str| has_address(line) && (is_notices(line) || Scan::of(line).is_log);
    let Some(table) = table::read(lines, clock, defaults, &is_event, &has_address)? else { return Ok(None) };
    // A word such as `Source:` above an address is no header, if the time stands elsewhere in the text.
    let mut above =
        lines.iter().take(table.header_line).chain(lines.iter().skip(table.header_line).take(SAMPLE));
    if table.width == 1 && above.any(|line| Scan::of(line).has_time()) {
        return Ok(None);
    }
    table.notes.into_iter().for_each(|note| gathered.notes.add(note));
    match table.rows {
        Rows::Read(rows) => gathered.add_rows(rows, |_| table.may_turn),
        Rows::Undecided(titles, rows) => {
            for (line, cells) in rows {
                let event = cells.map(|cells| undecided(line, &titles, &cells, clock));
                gathered
                    .events
                    .extend(event.unwrap_or_else(|error| Some(Event::listed(line, Err(error), false))));
            }
        }
    }
    Ok(Some(if table.is_client_list { Kind::List } else { Kind::Table }))
}

/// A row whose titles do not say which address is ours.
fn undecided(line: usize, titles: &[String], cells: &[String], clock: &Clock) -> Option<Event> {
    let field = |(title, cell): (&String, &String)| {
        Field::new(line, title, label::role(title).unwrap_or(Role::Address(Side::Unsaid)), cell)
    };
    let fields = Vec::from_iter(titles.iter().zip(cells).filter_map(field));
    let mut event = fields::event(&fields, Form::Row, clock)?;
    if let Ends::Found(found) = &mut event.ends {
        found.is_pair = found.mentions.len() == 2 && found.mentions.iter().any(|it| it.side == Side::Target);
        let is_pair = found.is_pair;
        for mention in found.mentions.iter_mut().filter(|it| it.side == Side::Source || is_pair) {
            mention.side = Side::Unsaid;
        }
        found.their_port = found.their_port.filter(|_| !is_pair);
    }
    Some(event)
}

/// Whether a person or a script wrote it for us. In such a list a line that cannot be read is a mistake.
pub(super) fn is_plain(lines: &[&str], clock: &Clock) -> bool {
    let (mut questions, mut others) = (0, 0);
    for line in lines.iter().filter(|line| !rows::is_furniture(line)).take(SAMPLE) {
        if is_notices(line) || line.trim_start().starts_with('{') {
            return false;
        } else if plain::read_line(line, clock).is_ok() {
            questions += 1;
        } else {
            let scan = Scan::of(line);
            others += usize::from(is_event(&scan) || scan.other_words >= 4 || line.starts_with('>'));
        }
    }
    others == 0 || questions > others
}

pub(super) fn read_plain(lines: &[&str], clock: &Clock, defaults: &Asked, gathered: &mut Gathered) {
    let mut notes = Vec::new();
    let mut rows = plain::read_all(lines, clock, defaults.moment.is_none(), &mut notes);
    notes.into_iter().for_each(|note| gathered.notes.add(note));
    rows.retain(|(number, asked)| {
        let line = lines[number - 1];
        // A log of `key=value` pairs may have a further address, and the client may have written either.
        let is_sure = |asked: &Option<Asked>| {
            let used = asked.iter().flat_map(|asked| [asked.address, asked.peer]).flatten();
            !line.contains('=')
                || addresses::find(line).all(|found| used.clone().any(|end| end.ip == found.end.ip))
        };
        let Some(scan) = (!asked.as_ref().is_ok_and(is_sure)).then(|| Scan::of(line)).filter(is_event) else {
            return true;
        };
        let moment = scan.moment(clock);
        gathered.events.push(Event {
            proto: scan.proto,
            moment,
            ..Event::new(*number, Form::Row, Ends::Found(scan.found))
        });
        false
    });
    // Someone who writes `peer` has said which end it is.
    let is_said =
        |line: &str| line.split(|c: char| !c.is_alphabetic()).any(|word| has("peer our their laddr", word));
    gathered.add_rows(rows, |number| !is_said(lines[number - 1]));
}

fn is_event(scan: &Scan) -> bool {
    let has_more = scan.other_words > 0 || scan.found.mentions.len() > 1;
    scan.has_address() && has_more && scan.stamps.iter().any(|stamp| stamp.is_whole())
}

/// A labelled line that is no question by itself.
fn is_notices(line: &str) -> bool {
    match notice::read(0, line.trim()) {
        Some(Labelled::Field(Field { role: Role::Address(side), label, .. })) => {
            side == Side::Target && label.contains([' ', '-', '_'])
        }
        Some(Labelled::Field(field)) => !field.label.is_empty() && !line.contains('='),
        _ => false,
    }
}

impl Gathered {
    fn add_rows(&mut self, rows: Vec<crate::questions::Row>, may_turn: impl Fn(usize) -> bool) {
        let (count, before) = (rows.len(), self.events.len());
        let rows = rows
            .into_iter()
            .filter_map(|(line, asked)| Some(Event::listed(line, asked.transpose()?, may_turn(line))));
        self.events.extend(rows);
        if let skipped @ 1.. = count - (self.events.len() - before) {
            self.notes.add(format!("rows left out, as they have no client on the network: {skipped}"));
        }
    }
}
