//! Tells a time from other text, even one that is too ambiguous to read.

use super::clock::{MAX_BYTES, tidy, unix};
use super::written::{Day, Written};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Date,
    TimeOfDay,
    Instant,
}

impl Shape {
    /// What is as likely something else has none: `5m`, `sun`, the version `1.2.26`, most long numbers.
    pub fn of(typed: &str) -> Option<Self> {
        if typed.len() > MAX_BYTES || !typed.contains(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let text = tidy(typed);
        if text.ends_with(" ago") || (text.starts_with(['1', '@']) && unix(&text).is_some()) {
            return Some(Self::Instant);
        }
        if text.len() != "20260106".len() && text.bytes().all(|c| c.is_ascii_digit()) {
            return None;
        }
        let written = Written::parse(text.trim_start_matches("date: ").split('[').next()?)?;
        match (written.day, written.time) {
            (None, time) => time.map(|_| Self::TimeOfDay),
            (Some(_), Some(_)) => Some(Self::Instant),
            (Some(Day::Date { year: Some(..1970 | 2100..), .. }), None) => None,
            (Some(Day::Unordered(_, _, ..100)), None) if text.contains('.') => None,
            (Some(_), None) => Some(Self::Date),
        }
    }
}
