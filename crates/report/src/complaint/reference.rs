//! The number under which the other side files its complaint.

use std::sync::LazyLock;

use regex::Regex;

use super::scan::{Scan, addresses, times};
use super::text;
use crate::pattern::scanner;

static REFERENCE: LazyLock<Regex> = scanner!(concat!(
    r#"(?:\b(?:ticket|case|issue|incident|reference|ref|rid)(?:[-_ ]?(?:id|no\.?|number)|>\s*<id)?"#,
    r#"|\b(?:report|reportercase|notice|abuse)[-_ ]?(?:id|no\.?|number))[ \t":#>]+[a-z0-9][\w.@:+-]{2,80}"#,
    r"|\[[a-z ]+#\d{3,40}"
));

static FORWARDED: LazyLock<Regex> = scanner!(r"^(?:[-_ ]*(?:begin )?(?:forwarded|original) message\b)");

/// It is quoted to the sender, so it must not come from the note of a colleague who passed the complaint on.
pub(super) fn find(subject: &str, texts: &[&str]) -> Option<String> {
    let inner = texts.iter().enumerate().rev().find_map(|(index, text)| Some((index, forwarded(text)?)));
    let (first, rest) = match &inner {
        Some((index, inner)) => (inner.as_str(), &texts[index + 1..]),
        None => (subject, texts),
    };
    let mut found = [first].into_iter().chain(rest.iter().copied()).flat_map(candidates);
    found.next().filter(|first| found.all(|other| other.eq_ignore_ascii_case(first)))
}

/// The text from the last header of a forwarded or quoted mail on.
fn forwarded(text: &str) -> Option<String> {
    let raw = Vec::from_iter(text.lines());
    let lines = Vec::from_iter(raw.iter().map(|line| text::unquote(line)));
    let (mut index, mut start) = (0, None);
    while let Some(line) = lines.get(index).map(|line| line.trim()) {
        let (length, is_mails) = text::header(&lines[index..]);
        if is_mails || FORWARDED.is_match(line) || text::is_attribution(line) {
            start = Some(index);
        }
        index += length.max(1);
    }
    // An answer may stand below the quotation, or in it.
    let is_quoted = |line: &&str| line.trim_start().starts_with('>');
    let below = &raw[start?..];
    let is_quotation = below.iter().take(3).any(is_quoted);
    Some(Vec::from_iter(below.iter().copied().filter(|line| !is_quotation || is_quoted(line))).join("\n"))
}

fn candidates(text: &str) -> impl Iterator<Item = String> {
    REFERENCE.find_iter(text).take(100).filter_map(|found| {
        let (_, value) = found
            .as_str()
            .rsplit_once([' ', '\t', '"', '#', '>'])
            .or_else(|| found.as_str().split_once(':'))?;
        let value = value.trim_end_matches(['.', ':', '-']);
        let is_number = value.bytes().filter(u8::is_ascii_digit).count() >= 3
            && addresses::find(value).next().is_none()
            && times::find(value).iter().all(|stamp| stamp.is_unix);
        // In a log's line it may be the client's text, which must not get into our reply.
        let lead = text[..found.start()].rsplit('\n').next().unwrap_or_default();
        let is_logged =
            || !lead.trim_start().starts_with(['{', '<']) && (lead.len() > 1000 || Scan::of(lead).is_log);
        (is_number && !is_logged()).then(|| value.to_owned())
    })
}
