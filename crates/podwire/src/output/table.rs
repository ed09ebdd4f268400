//! Aligned columns, written a page at a time.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::layout::{self, Column, GUTTER};
use super::{Screen, Style, text};

/// Enough rows to find widths that last.
const PAGE_ROWS: usize = 1000;
/// About a screenful: how long a wide cell shapes the layout on a terminal, at least.
const MEMORY_ROWS: usize = 50;

pub(crate) struct Table {
    columns: Vec<Column>,
    page: Vec<Vec<Cell>>,
    /// The widths under the latest header.
    widths: Vec<Option<usize>>,
    rows_remembered: usize,
}

/// Escaped text. An empty cell is shown as `-`.
pub(crate) struct Cell {
    text: String,
    may_cut: bool,
    style: Style,
}

impl Cell {
    /// Shown in full or not at all: part of an address or a number is another address or number.
    pub(crate) fn whole(value: impl ToString) -> Self {
        Self { text: text::escape(&value.to_string()).into_owned(), may_cut: false, style: Style::Plain }
    }

    pub(crate) fn name(name: impl ToString) -> Self {
        Self { may_cut: true, ..Self::whole(name) }
    }

    pub(crate) fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }
}

impl Table {
    pub(crate) fn new(columns: Vec<Column>) -> Self {
        Self { columns, page: Vec::new(), widths: Vec::new(), rows_remembered: 0 }
    }

    pub(crate) fn push(&mut self, row: Vec<Cell>, out: &mut impl Write) -> io::Result<()> {
        for (column, cell) in self.columns.iter_mut().zip(&row) {
            column.measure(cell.text.width(), cell.may_cut);
        }
        self.page.push(row);
        if self.page.len() >= PAGE_ROWS { self.write_page(out) } else { Ok(()) }
    }

    /// On a terminal a new layout gets a new header. A pipe has one header, and the same columns always.
    pub(crate) fn write_page(&mut self, out: &mut impl Write) -> io::Result<()> {
        if self.page.is_empty() {
            return Ok(());
        }
        let screen = Screen::detect();
        let widths = layout::fit(&self.columns, screen.width);
        let needs_header = self.widths.is_empty() || (screen.width.is_some() && widths != self.widths);
        self.widths = widths;
        self.rows_remembered += self.page.len();
        if screen.width.is_some() && self.rows_remembered >= MEMORY_ROWS {
            self.columns.iter_mut().for_each(Column::forget_old);
            self.rows_remembered = 0;
        }
        if needs_header {
            let titles = self.columns.iter().map(|column| Cell::whole(&column.title).styled(Style::Bold));
            writeln!(out, "{}", self.line(&titles.collect::<Vec<_>>(), screen))?;
        }
        std::mem::take(&mut self.page).iter().try_for_each(|row| writeln!(out, "{}", self.line(row, screen)))
    }

    fn line(&self, row: &[Cell], screen: Screen) -> String {
        let (mut line, mut owed) = (String::new(), 0);
        for ((cell, column), width) in row.iter().zip(&self.columns).zip(&self.widths) {
            let Some(width) = *width else { continue };
            let text = if cell.text.is_empty() { "-".into() } else { text::shorten(&cell.text, width) };
            let spare = width.saturating_sub(text.width());
            let before = if column.is_number { spare } else { 0 };
            line.extend(std::iter::repeat_n(' ', owed + before));
            line.push_str(&screen.paint(cell.style, &text));
            owed = spare - before + GUTTER;
        }
        // A cell past the last column is a remark, which gets a line of its own.
        row.get(self.columns.len()).into_iter().for_each(|remark| line += &format!("\n  {}", remark.text));
        line
    }
}
