//! Puts together a log's line that a mail program has broken.

use std::sync::LazyLock;

use regex::Regex;

use super::label::has;
use super::scan::{addresses, is_pairs, times};
use super::{MAX_LINE_BYTES, notice};
use crate::pattern::scanner;

/// How many further lines one may have been broken into.
const MAX_LINES: usize = 5;
/// No mail program breaks a line sooner.
const MIN_BYTES: usize = 50;

/// No line of its own begins so.
static TAIL: LazyLock<Regex> = scanner!(r"^(?-i:port|from|to|on|[-=]>) +\[?[0-9a-f]*[\d:]");
static LETTER: LazyLock<Regex> =
    scanner!(r"(?:^| )(?:please|we|you|your|our|us|thanks|regards)(?:[ ,]|$)|[a-z\d][!?]$");

/// The whole line, and how many of the `next` lines it took. None if it was not broken.
pub(super) fn join(line: &str, has_address: bool, next: &[&str]) -> Option<(String, usize)> {
    let (mut joined, mut last, mut has_address, mut whole) = (line.to_owned(), line, has_address, None);
    for (count, next) in (1..).zip(next.iter().take(MAX_LINES).map(|next| next.trim())) {
        let end = last.rsplit(' ').next().unwrap_or_default();
        let is_cut = has("port from to -> =>", end);
        let may_go_on = is_cut
            || TAIL.is_match(next)
            || joined.len() >= MIN_BYTES
                && (has_more_pairs(&joined, next) || !has_address && !is_new(last, next));
        let is_rest = may_go_on
            && !next.is_empty()
            && joined.len() + next.len() <= MAX_LINE_BYTES
            && !next.starts_with(['#', '{'])
            && times::find(next).is_empty()
            && !LETTER.is_match(next)
            && notice::read(0, next).is_none_or(|_| notice::split(next).is_none());
        if !is_rest {
            break;
        }
        (joined, last) = (format!("{joined} {next}"), next);
        has_address = has_address || addresses::find(next).next().is_some();
        whole = has_address.then_some(count);
    }
    Some((joined, whole?))
}

/// A key that comes again begins another record.
fn has_more_pairs(line: &str, next: &str) -> bool {
    let key = next.split(' ').take(3).find_map(|word| Some(&word[..=word.find('=')?]));
    key.is_some_and(|key| line.contains('=') && !line.contains(&format!(" {key}")) && is_pairs(next))
}

/// Whether `next` begins a sentence. A log's message may too, but only after the name of its program.
fn is_new(last: &str, next: &str) -> bool {
    let first = next.split(' ').next().unwrap_or_default().trim_end_matches([',', ':']);
    let is_capitalised =
        first.starts_with(char::is_uppercase) && first.chars().skip(1).all(char::is_lowercase);
    (is_capitalised || next.ends_with('.')) && !last.ends_with([':', ']'])
}
