//! Finds a table's header, and reads the rows under it.

use anyhow::anyhow;

use super::columns::{Columns, Undecided};
use super::rows::{self, Layout};
use super::{Asked, Row, header, plain};
use crate::time::Clock;

/// How far down a header may be, under a title and notes.
const HEADER_LINES: usize = 50;

pub(crate) struct Table {
    pub(crate) header_line: usize,
    pub(crate) width: usize,
    pub(crate) rows: Rows,
    pub(crate) notes: Vec<String>,
    pub(crate) is_client_list: bool,
    /// Its titles say who began each connection, and not which end is ours.
    pub(crate) may_turn: bool,
}

pub(crate) enum Rows {
    Read(Vec<Row>),
    /// Two columns could be our address, so here are the titles and the cells.
    Undecided(Vec<String>, Vec<(usize, anyhow::Result<Vec<String>>)>),
}

/// The header stands above any line that `is_event`. None if there is no table.
pub(crate) fn read(
    lines: &[&str],
    clock: &Clock,
    defaults: &Asked,
    is_event: &dyn Fn(&str) -> bool,
    has_address: &dyn Fn(&str) -> bool,
) -> anyhow::Result<Option<Table>> {
    let Some((index, layout)) = find_header(lines, clock, is_event) else { return Ok(None) };
    let mut rows = layout.rows(lines, index);
    let header = rows.next().and_then(|(_, cells)| cells.ok()).unwrap_or_default();
    // A header may be repeated, and prose may follow the table.
    let is_row = |line: usize, cells: &[String]| {
        cells != header
            && (cells.len() >= header.len().max(2) || header.len() == 1 || has_address(lines[line - 1]))
    };
    let rows: Vec<_> =
        rows.filter(|(line, cells)| cells.as_ref().map_or(true, |cells| is_row(*line, cells))).collect();
    let whole_rows: Vec<_> = rows.iter().filter_map(|(_, cells)| cells.as_deref().ok()).collect();
    let chosen = Columns::choose(&header, &whole_rows)
        .and_then(|columns| columns.check_unused_addresses(&whole_rows).map(|()| columns));
    let is_client_list = chosen.as_ref().is_ok_and(|columns| columns.is_client_list);
    // Prose has commas too, and words such as `server`.
    let is_address = |cell: &String| crate::address::parse(cell.trim_end_matches('.')).is_ok();
    let has_many_titles = header::score(&header) >= Some(2);
    let is_data =
        |cells: &&[String]| (has_many_titles || cells.len() >= header.len()) && cells.iter().any(is_address);
    let has_bad_rows = || has_many_titles && !rows.is_empty() && !lines.iter().any(|line| is_event(line));
    if !is_client_list && !whole_rows.iter().any(is_data) && !has_bad_rows() {
        return Ok(None);
    }
    let (header_line, width) = (index + 1, header.len());
    let mut columns = match chosen {
        Ok(columns) => columns,
        Err(why) if why.is::<Undecided>() => {
            let notes =
                vec![format!("line {header_line}: {why}; until then, the address that was ours is taken")];
            let rows = Rows::Undecided(header, rows);
            return Ok(Some(Table { header_line, width, rows, notes, is_client_list, may_turn: false }));
        }
        Err(why) => return Err(anyhow!("line {header_line}: {why}")),
    };
    let remarks = columns.settle(&whole_rows)?;
    let mut notes = vec![format!("line {header_line} is the header: {}", columns.describe())];
    notes.extend(remarks);
    let needs_time = defaults.moment.is_none();
    if needs_time {
        notes.extend(columns.check_unused_times(&whole_rows)?);
    }
    let read = |cells: Vec<String>| columns.read(&cells, clock, needs_time);
    let rows = Rows::Read(rows.into_iter().map(|(line, cells)| (line, cells.and_then(read))).collect());
    Ok(Some(Table { header_line, width, rows, notes, is_client_list, may_turn: columns.may_turn() }))
}

/// The line above the first question that has the most titles that we know, an address among them.
fn find_header(lines: &[&str], clock: &Clock, is_event: &dyn Fn(&str) -> bool) -> Option<(usize, Layout)> {
    let top = lines.iter().enumerate().take(HEADER_LINES).filter(|(_, line)| !rows::is_furniture(line));
    top.take_while(|(_, line)| plain::read_line(line, clock).is_err() && !is_event(line))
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
