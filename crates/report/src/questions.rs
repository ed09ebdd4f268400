//! Reads many `whois` questions from one text: plain lines, CSV, or a database's list of its clients.

mod columns;
mod header;
mod plain;
mod rows;

use std::io::{ErrorKind, Read};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use podwire_model::{Endpoint, Proto, Question};
use regex_lite::Regex;

use self::columns::Columns;
use self::rows::Layout;
use crate::pattern::pattern;
use crate::time::{self, Clock, Moment};

const MAX_BYTES: u64 = 32 << 20;
const MAX_LINES: usize = 100_000;
/// Room for `SELECT * FROM pg_stat_activity`, which pads every row to its longest query.
const MAX_LINE_BYTES: usize = 64 << 10;
/// How far down a header may be, under a title and notes.
const HEADER_LINES: usize = 50;

/// What was said of one connection.
#[derive(Clone, Debug, Default)]
pub struct Asked {
    pub address: Option<Endpoint>,
    pub peer: Option<Endpoint>,
    pub proto: Option<Proto>,
    pub moment: Option<Moment>,
}

impl Asked {
    pub fn question(&self, within: Duration) -> Question {
        // Reports put ICMP's type and code where the ports would be.
        let has_ports = self.proto.is_none_or(Proto::has_ports);
        let end = |end: Endpoint| Endpoint { port: end.port.filter(|_| has_ports), ..end };
        let when = self.moment.as_ref().map(|moment| moment.when(within));
        Question { address: self.address.map(end), peer: self.peer.map(end), proto: self.proto, when }
    }

    /// If all of the time that is asked about is still to come.
    pub fn future_warning(&self, within: Duration) -> Option<String> {
        let now = time::now();
        self.moment.as_ref().filter(|moment| moment.at - within > now)?.future_warning(now)
    }

    fn or(self, defaults: &Self) -> Self {
        Self {
            peer: self.peer.or(defaults.peer),
            proto: self.proto.or(defaults.proto),
            moment: self.moment.or_else(|| defaults.moment.clone()),
            ..self
        }
    }
}

/// The questions of a text, in its order.
#[derive(Debug, Default)]
pub struct Questions {
    /// With the number of the line on which each begins.
    pub lines: Vec<(usize, anyhow::Result<Asked>)>,
    /// How the text was understood, for the user to check.
    pub notes: Vec<String>,
}

impl Questions {
    pub fn read(input: impl Read, clock: &Clock, defaults: &Asked) -> anyhow::Result<Self> {
        let bytes = podwire_text::read_bytes(input, MAX_BYTES).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => anyhow!("{error}; split it"),
            _ => error.into(),
        })?;
        // Addresses and times are ASCII, so a report in a legacy encoding loses only words that are not read.
        let (text, _) = podwire_text::decode_lossy(&bytes);
        // A log may have a stray NUL. Archives and workbooks have many.
        ensure!(
            text.matches('\0').count() < 3 && !["%PDF-", "PK\x03"].iter().any(|mark| text.starts_with(mark)),
            "it is not text in UTF-8; if it is a workbook such as .xlsx or .ods, save it as CSV"
        );
        let text = tidy(&text);
        let lines: Vec<_> = text.lines().take(MAX_LINES + 1).collect();
        ensure!(lines.len() <= MAX_LINES, "it has more than {MAX_LINES} lines; split it");
        if let Some(index) = lines.iter().position(|line| line.len() > MAX_LINE_BYTES) {
            bail!("line {} is longer than 64KiB; put each question on a line of its own", index + 1);
        }
        ensure!(
            !lines.iter().any(|line| line.contains("[ RECORD 1 ]") || line.contains("* 1. row *")),
            "it has a line for each field; print it as a table, without psql's \\x or MySQL's \\G"
        );
        let mut questions = Self::default();
        let rows = match find_header(&lines, clock) {
            Some((index, layout)) => questions.read_table(&lines, index, &layout, clock, defaults)?,
            None => plain::read_all(&lines, clock, defaults.moment.is_none(), &mut questions.notes),
        };
        questions.notes.extend(recurrence_warning(&rows));
        let count = rows.len();
        let kept = rows.into_iter().filter_map(|(line, asked)| Some((line, asked.transpose()?)));
        questions.lines = kept
            .map(|(line, asked)| (line, asked.map(|asked| asked.or(defaults)).map_err(blame_encoding)))
            .collect();
        if let skipped @ 1.. = count - questions.lines.len() {
            questions.notes.push(format!("rows left out, as they have no client on the network: {skipped}"));
        }
        ensure!(!questions.lines.is_empty(), "it has no question; write an address on each line");
        Ok(questions)
    }

    fn read_table(
        &mut self,
        lines: &[&str],
        header_index: usize,
        layout: &Layout,
        clock: &Clock,
        defaults: &Asked,
    ) -> anyhow::Result<Vec<Row>> {
        let mut rows = layout.rows(lines, header_index);
        let header = rows.next().and_then(|(_, cells)| cells.ok()).unwrap_or_default();
        let rows: Vec<_> =
            rows.filter(|(_, cells)| !cells.as_ref().is_ok_and(|cells| *cells == header)).collect();
        let mut columns =
            Columns::choose(&header).map_err(|why| anyhow!("line {}: {why}", header_index + 1))?;
        let whole_rows: Vec<_> = rows.iter().filter_map(|(_, cells)| cells.as_deref().ok()).collect();
        let remarks = columns.settle(&whole_rows)?;
        self.notes.push(format!("line {} is the header: {}", header_index + 1, columns.describe()));
        self.notes.extend(remarks);
        let needs_time = defaults.moment.is_none();
        if needs_time {
            self.notes.extend(columns.check_unused_times(&whole_rows)?);
        }
        let read = |cells: Vec<String>| columns.read(&cells, clock, needs_time);
        Ok(rows.into_iter().map(|(line, cells)| (line, cells.and_then(read))).collect())
    }
}

/// An error that quotes bytes which were not UTF-8 gets their cure.
fn blame_encoding(error: anyhow::Error) -> anyhow::Error {
    match format!("{error:#}") {
        message if message.contains(char::REPLACEMENT_CHARACTER) => {
            anyhow!("{message}; save the file as UTF-8")
        }
        _ => error,
    }
}

/// Said once, since a wrong zone is wrong for the whole text.
fn recurrence_warning(rows: &[Row]) -> Option<String> {
    let mut warnings = rows.iter().filter_map(|(line, asked)| {
        Some((line, asked.as_ref().ok()?.as_ref()?.moment.as_ref()?.recurrence_warning()?))
    });
    let (line, warning) = warnings.next()?;
    Some(match warnings.count() {
        0 => format!("line {line}: {warning}"),
        more => format!("line {line} and {more} more: {warning}"),
    })
}

/// Undoes what copying from a terminal, a page or an East Asian keyboard does to text.
fn tidy(text: &str) -> String {
    static COLOUR: LazyLock<Regex> = pattern!(r"\x1b\[[0-9;]*[mK]");
    let text = if text.contains('\x1b') { COLOUR.replace_all(text, "") } else { text.into() };
    let plain = |c: char| match c {
        '\u{feff}' | '\u{200b}' | '\u{1a}' => None,
        '\0' | '\u{a0}' | '\u{202f}' => Some(' '),
        // Other full-width signs stay, since they would turn into separators.
        '０'..='：' | 'Ａ'..='Ｚ' | 'ａ'..='ｚ' | '．' => char::from_u32(u32::from(c) - 0xFEE0),
        _ => Some(c),
    };
    text.chars().filter_map(plain).collect()
}

/// A line's number, and its question. It has none if it is a database's client on a Unix socket.
type Row = (usize, anyhow::Result<Option<Asked>>);

/// The line above the first question that has the most titles that we know, an address among them.
fn find_header(lines: &[&str], clock: &Clock) -> Option<(usize, Layout)> {
    let top = lines.iter().enumerate().take(HEADER_LINES).filter(|(_, line)| !rows::is_furniture(line));
    top.take_while(|(_, line)| !plain::is_question(line, clock))
        .flat_map(|(index, _)| {
            Layout::candidates(lines, index).into_iter().map(move |layout| (index, layout))
        })
        .filter_map(|(index, layout)| {
            let (_, cells) = layout.rows(lines, index).next()?;
            Some((header::score(&cells.ok()?)?, index, layout))
        })
        .max_by_key(|(score, ..)| *score)
        .map(|(_, index, layout)| (index, layout))
}
