//! Cuts the lines of a table into cells.

use std::sync::LazyLock;

use anyhow::anyhow;
use regex::bytes::Regex;
use unicode_width::UnicodeWidthChar;

use crate::pattern::scanner;

/// The most lines that one quoted cell may span. A quote that is never closed must not swallow the rest.
const MAX_CELL_LINES: usize = 100;
const BARS: [char; 2] = ['|', '│'];

/// What psql, mysql and redis-cli print around a table, a chat's code fence, and Excel's first line.
static FURNITURE: LazyLock<Regex> = scanner!(
    r#"^(?-i:```\w*|\(\d+ rows?\)|\d+ rows? in set.*|Time: [\d.]+ ms.*|\w+[=-]\*?[#>](?: .*)?|(?:mysql|MariaDB \S+|\S+:\d+(?:\[\d+\])?)>(?: +[A-Za-z]{4}.*)?|"?sep=."?[,;\t]*)$"#
);

#[derive(Clone, Debug)]
pub(super) enum Layout {
    /// CSV, with its separator.
    Separated(char),
    /// Drawn with bars, at these screen columns. Nothing in it is quoted.
    Drawn(Vec<usize>),
}

/// Blank lines, empty rows, comments, rules, prompts and footers.
pub(crate) fn is_furniture(line: &str) -> bool {
    let line = line.trim();
    let is_comment = line.strip_prefix('#').is_some_and(|rest| !rest.starts_with([',', ';', '\t', '|']));
    is_comment
        || line.chars().all(|c| is_rule(c) || ",;\t\"".contains(c))
        || FURNITURE.is_match(line.as_bytes())
}

fn is_rule(c: char) -> bool {
    "-+=|: ".contains(c) || ('\u{2500}'..='\u{257f}').contains(&c)
}

impl Layout {
    /// The ways to read a table whose header is at `index`.
    pub(super) fn candidates(lines: &[&str], index: usize) -> Vec<Self> {
        let declared = lines.first().and_then(|line| line.trim_start_matches('"').strip_prefix("sep="));
        let is_underlined =
            lines.get(index + 1).is_some_and(|line| line.contains(['-', '─']) && line.chars().all(is_rule));
        match (declared.and_then(|rest| rest.chars().next()), lines.get(index)) {
            (Some(separator), _) => vec![Self::Separated(separator)],
            (None, Some(header)) if is_underlined && header.contains(BARS) => {
                vec![Self::Drawn(bars(header).map(|(_, column)| column).collect())]
            }
            // Of equals the last is taken, so a header of one column keeps a time's comma in its cell.
            _ => ['|', ',', ';', '\t'].map(Self::Separated).into(),
        }
    }

    /// The rows from `index` on, with their line numbers. Cells are trimmed.
    pub(super) fn rows(
        &self,
        lines: &[&str],
        mut index: usize,
    ) -> impl Iterator<Item = (usize, anyhow::Result<Vec<String>>)> {
        std::iter::from_fn(move || {
            index += lines.get(index..)?.iter().position(|line| !is_furniture(line))?;
            let (number, rest) = (index + 1, &lines[index..]);
            let (length, cells) = match self {
                Self::Drawn(columns) => (1, Ok(drawn(rest[0], columns))),
                Self::Separated(separator) => match separated(rest, *separator) {
                    Some((length, cells)) => (length, Ok(cells)),
                    None => (1, Err(anyhow!("a quote is never closed"))),
                },
            };
            index += length;
            Some((number, cells))
        })
    }
}

/// Each bar's place in the text and on the screen.
fn bars(line: &str) -> impl Iterator<Item = (usize, usize)> {
    let columns =
        line.chars().scan(0, |next, c| Some(std::mem::replace(next, *next + c.width().unwrap_or(1))));
    line.char_indices()
        .zip(columns)
        .filter(|((_, c), _)| BARS.contains(c))
        .map(|((at, _), column)| (at, column))
}

/// A client chooses its own name and query, so bars beyond the header's count only where the header has them.
fn drawn(line: &str, columns: &[usize]) -> Vec<String> {
    let mut cuts: Vec<_> = bars(line).collect();
    if cuts.iter().filter(|(_, column)| columns.binary_search(column).is_ok()).count() == columns.len() {
        cuts.retain(|(_, column)| columns.binary_search(column).is_ok());
    }
    let starts = [0].into_iter().chain(cuts.iter().map(|(at, _)| *at));
    let ends = cuts.iter().map(|(at, _)| *at).chain([line.len()]);
    starts.zip(ends).map(|(from, to)| line[from..to].trim_start_matches(BARS).trim().to_owned()).collect()
}

/// One record, and how many lines it takes. Unlike the `csv` crate, this allows a space before a quote,
/// and notices a quote that is left open.
fn separated(lines: &[&str], separator: char) -> Option<(usize, Vec<String>)> {
    let (mut cells, mut cell, mut is_quoted) = (Vec::new(), String::new(), false);
    for (index, line) in lines.iter().take(MAX_CELL_LINES).enumerate() {
        let mut chars = line.chars().peekable();
        while let Some(c) = chars.next() {
            match c {
                '"' if is_quoted && chars.next_if_eq(&'"').is_some() => cell.push('"'),
                // Text after it means that it opens another row's cell.
                '"' if is_quoted && index > 0 && chars.peek().is_some_and(|c| c.is_alphanumeric()) => {
                    return None;
                }
                '"' if is_quoted || cell.trim_start().is_empty() => is_quoted = !is_quoted,
                _ if c == separator && !is_quoted => cells.push(std::mem::take(&mut cell)),
                _ => cell.push(c),
            }
        }
        if !is_quoted {
            return Some((index + 1, cells.iter().chain([&cell]).map(|cell| unguard(cell)).collect()));
        }
        cell.push(' ');
    }
    None
}

/// Without the `'text` or `="text"` that keeps a spreadsheet from changing a value.
fn unguard(cell: &str) -> String {
    let cell = cell.trim();
    let formula = cell.strip_prefix("=\"").and_then(|inner| inner.strip_suffix('"'));
    formula.unwrap_or(cell).trim_matches('\'').trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_cell_spans_only_so_many_lines() {
        for (count, is_read) in [(100, true), (101, false)] {
            let mut lines = vec!["more"; count];
            (lines[0], lines[count - 1]) = ("192.0.2.11,\"first", "last\"");
            let (_, cells) = Layout::Separated(',').rows(&lines, 0).next().unwrap();
            assert_eq!(cells.is_ok(), is_read, "{cells:?}");
        }
    }
}
