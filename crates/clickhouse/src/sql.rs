//! SQL from the model's filters, groupings and rule for counting once. No I/O.
//!
//! Each of these mirrors code in `podwire_model`, and the tests hold the two to the same answers.

pub(crate) mod filter;
mod list;
pub(crate) mod order;
pub(crate) mod scope;
pub(crate) mod share;
pub(crate) mod view;
pub(crate) mod vitals;

use std::net::IpAddr;

use podwire_model::Timestamp;

use self::view::RecordSql;
use crate::native::{LAST_MILLIS, mapped};

/// A statement whose values travel beside it. Each method returns what stands for its value.
pub(crate) struct Query {
    pub(crate) text: String,
    pub(crate) needs_database: bool,
    /// By their names in the URL, and escaped as in the TabSeparated format.
    parameters: Vec<(String, String)>,
    /// Those that are too long for a URL: values in hex, with commas between them.
    lists: Vec<String>,
}

impl Default for Query {
    fn default() -> Self {
        Self { text: String::new(), needs_database: true, parameters: Vec::new(), lists: Vec::new() }
    }
}

impl Query {
    pub(crate) fn without_database() -> Self {
        Self { needs_database: false, ..Self::default() }
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn text_parameter(&mut self, text: &str) -> String {
        self.add("String", escaped(text))
    }

    pub(crate) fn texts(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let quoted: Vec<_> = texts.into_iter().map(|text| format!("'{}'", escaped(text.as_ref()))).collect();
        self.add("Array(String)", format!("[{}]", quoted.join(",")))
    }

    /// A table whose one column is `value`.
    pub(crate) fn list(&mut self, values: impl IntoIterator<Item = Vec<u8>>) -> String {
        let hex = |value: Vec<u8>| {
            let digits = value.into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
            String::from_iter(digits.filter_map(|digit| char::from_digit(digit.into(), 16)))
        };
        let list = Vec::from_iter(values.into_iter().map(hex)).join(",");
        let place = self.lists.iter().position(|known| *known == list).unwrap_or(self.lists.len());
        self.lists.extend((place == self.lists.len()).then_some(list));
        format!("list{place}")
    }

    /// The text, after its lists.
    pub(crate) fn statement(&self) -> String {
        let lists = self.lists.iter().enumerate().map(|(place, list)| {
            let lead = if place == 0 { "WITH" } else { "," };
            format!("{lead} list{place} AS (SELECT unhex(arrayJoin(splitByChar(',', '{list}'))) AS value) ")
        });
        String::from_iter(lists) + &self.text
    }

    pub(crate) fn number(&mut self, number: impl Into<u64>) -> String {
        self.add("UInt64", number.into().to_string())
    }

    pub(crate) fn numbers(&mut self, numbers: impl Iterator<Item = u64>) -> String {
        self.add(
            "Array(UInt64)",
            format!("[{}]", numbers.map(|it| it.to_string()).collect::<Vec<_>>().join(",")),
        )
    }

    pub(crate) fn signed(&mut self, number: i64) -> String {
        self.add("Int64", number.to_string())
    }

    pub(crate) fn time(&mut self, time: Timestamp) -> String {
        format!("fromUnixTimestamp64Milli({}, 'UTC')", self.signed(time.millis().min(LAST_MILLIS)))
    }

    pub(crate) fn address(&mut self, ip: IpAddr) -> String {
        self.add("IPv6", mapped(ip).to_string())
    }

    fn add(&mut self, kind: &str, value: String) -> String {
        let place =
            self.parameters.iter().position(|(_, known)| *known == value).unwrap_or(self.parameters.len());
        if place == self.parameters.len() {
            self.parameters.push((format!("param_p{place}"), value));
        }
        format!("{{p{place}:{kind}}}")
    }
}

/// Whether a record passes the filter, and may be seen.
pub(crate) fn included(asked: &podwire_model::Query, view: &RecordSql, query: &mut Query) -> String {
    all([
        scope::shows(&asked.scope, &view.owner["namespace"], query),
        filter::matches(&asked.filter, view, query),
    ])
}

/// True of none.
pub(crate) fn all(conditions: impl IntoIterator<Item = String>) -> String {
    joined(conditions, " AND ", "true")
}

pub(crate) fn any(conditions: impl IntoIterator<Item = String>) -> String {
    joined(conditions, " OR ", "false")
}

fn joined(conditions: impl IntoIterator<Item = String>, operator: &str, of_none: &str) -> String {
    match &Vec::from_iter(conditions)[..] {
        [] => of_none.to_owned(),
        [one] => format!("({one})"),
        many => format!("(({}))", many.join(&format!("){operator}("))),
    }
}

fn escaped(text: &str) -> String {
    let one = |c: char| match c {
        '\\' | '\'' => format!("\\{c}"),
        c if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        c => c.to_string(),
    };
    text.chars().map(one).collect()
}
