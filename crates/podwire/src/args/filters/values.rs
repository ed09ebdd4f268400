//! A filter flag's values: as typed, or from the file that `@FILE` names.

use std::fs::File;

use anyhow::{Context, anyhow, bail, ensure};
use podwire_model::{Attribute, Condition, Filter, QueryError, Side};

/// Room for the longest list, with comments, in UTF-16.
const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) fn read(attribute: Attribute, side: Side, typed: &str) -> anyhow::Result<Vec<Condition>> {
    let path = match typed.strip_prefix('@') {
        Some(path) if !path.starts_with('@') => path,
        escaped => return Ok(Condition::list(&attribute.flag(side), escaped.unwrap_or(typed))?),
    };
    let bytes = match path {
        "-" => podwire_text::read_bytes(std::io::stdin(), MAX_FILE_BYTES),
        _ => File::open(path).and_then(|file| podwire_text::read_bytes(file, MAX_FILE_BYTES)),
    };
    let text = bytes.and_then(|bytes| podwire_text::decode(&bytes));
    let text = text.map_err(|cause| anyhow!("cannot read {path}: {cause}"))?;
    let mut conditions = Vec::new();
    let lines = || (1..).zip(text.lines()).filter(|(_, line)| values(attribute, line).next().is_some());
    // The other columns of a table would pass for values.
    if let Some((number, _)) =
        lines().nth(1).and_then(|_| lines().find(|(_, line)| values(attribute, line).count() > 1))
    {
        bail!("{path}:{number}: a line has several values; keep one column, and put # before a remark");
    }
    for (number, line) in lines() {
        for value in values(attribute, line) {
            ensure!(conditions.len() < Filter::MAX_VALUES, "{path}: {}", QueryError::TooManyValues);
            let cure = if conditions.is_empty() { "; if it is a heading, put # before it" } else { "" };
            let condition = Condition::new(attribute, side, value);
            conditions.push(condition.map_err(|cause| anyhow!("{path}:{number}: {cause}{cure}"))?);
        }
    }
    // A flag with no value would match everything.
    Some(conditions)
        .filter(|all| !all.is_empty())
        .with_context(|| format!("{path} has no value; write one on each line"))
}

/// A comment begins at `#`, or at a `;` that follows a space, as in lists of addresses to block.
fn values(attribute: Attribute, line: &str) -> impl Iterator<Item = &str> {
    let line =
        ["#", " ;"].iter().fold(line, |line, mark| line.split_once(mark).map_or(line, |(before, _)| before));
    let line = if line.starts_with("; ") { "" } else { line };
    let is_separator = |c: char| c == ',' || c == ';' || c.is_whitespace();
    // A selector, or a process's name or file, can have commas and spaces in it.
    let splits = !matches!(attribute, Attribute::Label | Attribute::Process | Attribute::Exe);
    let values = line.split(move |c| splits && is_separator(c));
    let is_around = move |c: char| is_separator(c) || "\"'“”‘’\u{200b}\u{feff}".contains(c);
    values.map(move |value| value.trim_matches(is_around)).filter(|value| !value.is_empty())
}
