//! JSON as editors save it, and JSON that must reach a plugin unchanged.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

/// The error has the place, and a cure for what people type that JSON lacks.
pub(crate) fn parse(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|error| {
        let (line, column) = (error.line(), error.column().max(1));
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let rest = text.lines().nth(line.saturating_sub(1)).and_then(|line| line.get(column - 1..));
        let hint = match rest.and_then(|rest| rest.chars().next()) {
            _ if text.trim().is_empty() => "; the file is empty",
            _ if error.is_eof() => "; the file is cut short",
            Some('/' | '#') => "; JSON has no comments",
            Some('\'' | '“' | '”' | '‘') => "; JSON takes only plain double quotes",
            Some(blank) if blank.is_whitespace() && !blank.is_ascii() => "; that is not a plain space",
            _ => "",
        };
        format!("line {line}, column {column}: {cause}{hint}")
    })
}

/// Where `part`, a slice of `text`, begins.
pub(crate) fn place_of(text: &str, part: &str) -> String {
    let offset = part.as_ptr().addr().saturating_sub(text.as_ptr().addr());
    let before = text.get(..offset).unwrap_or_default();
    let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
    format!("line {}, column {column}", before.matches('\n').count() + 1)
}

/// The items of a valid array, or the keys and values of a valid object in turn, as they were written. A
/// [`Value`] would round large numbers.
pub(crate) fn parts(container: &str) -> Vec<&str> {
    let mut rest = container.trim_start().get(1..).unwrap_or_default();
    let next = || {
        rest = rest.trim_start_matches([' ', '\t', '\n', '\r', ',', ':']);
        let mut values = Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (part, after) = rest.split_at_checked(values.byte_offset())?;
        rest = after;
        Some(part)
    };
    std::iter::from_fn(next).collect()
}

/// The keys of a valid object, and their values as they were written.
pub(crate) fn members(object: &str) -> Vec<(String, &str)> {
    let parts = parts(object);
    parts
        .as_chunks()
        .0
        .iter()
        .filter_map(|[key, value]| Some((serde_json::from_str(key).ok()?, *value)))
        .collect()
}

/// The reference plugins match keys without regard to case, and files count on it.
pub(crate) fn lower_keys(value: Value) -> Value {
    match value {
        Value::Object(object) => {
            let present = object.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(key, value)| (key.to_ascii_lowercase(), lower_keys(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(lower_keys).collect(),
        other => other,
    }
}
