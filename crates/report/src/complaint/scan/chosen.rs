//! Where a line holds text that the client chose: its user name, its request, its user agent.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::addresses::Spotted;
use super::before;
use super::times::Stamp;
use crate::complaint::label::{self, Side, has};
use crate::pattern::scanner;

/// What such text follows. Nothing tells where it ends, since it may hold spaces and quotes.
static OPENER: LazyLock<Regex> = scanner!(
    r#"\b(?:r?user(?:_?name|_?id)?|uname|log(?:in)?name|account(?:id)?|acct|helo|ehlo|agent|referr?er|url|uri)\b"#
);
/// In prose these are no such sign.
static LOG_OPENER: LazyLock<Regex> = scanner!(r#"\b(?:for|as|login|query|request)[ :=]|\s'[a-z]"#);
static QUOTED: LazyLock<regex::bytes::Regex> = scanner!(r#""(?:[^"\\]|\\.)*"?"#);

/// An apostrophe opens nothing, and neither does an arrow or a lone word such as `<info>`.
static ENCLOSED: LazyLock<regex::bytes::Regex> = scanner!(r"\B'[^']*'\B|<(?:\w+[^\w<>]|[^\w<>=-])[^<>]*>");

pub(super) struct ChosenText {
    /// All of these is the client's.
    spans: Vec<Range<usize>>,
    /// Where such text begins, in order. From the first on, anything may be the client's.
    starts: Vec<usize>,
    /// The first that is known to be a user's name or the like.
    user_from: usize,
}

impl ChosenText {
    pub(super) fn find(text: &str, addresses: &[Spotted], stamps: &[Stamp], is_log: bool) -> Self {
        let mut spans = Vec::new();
        for quoted in QUOTED.find_iter(text.as_bytes()).chain(ENCLOSED.find_iter(text.as_bytes())) {
            let (at, lead) = (quoted.range(), before(text, quoted.start(), 40).trim_end());
            let key = lead.strip_suffix(['=', ':']).and_then(|key| key.rsplit([' ', ',', '{']).next());
            let is_double = text[at.start..].starts_with('"');
            let is_key = is_double && text[at.end..].starts_with(':');
            let is_chosen = match key {
                Some(key) if label::side(key) == Side::Chosen => true,
                // A mail's envelope.
                Some(key) if has("from to", key) && text[at.start..].starts_with('<') => true,
                Some(key)
                    if !key.is_empty()
                        && (is_double || super::is_pairs(text[at.clone()].trim_matches('\''))) =>
                {
                    false
                }
                // Not a key, a lone address, or a quoted line of a log.
                _ => {
                    !is_key
                        && !addresses
                            .iter()
                            .any(|it| at.contains(&it.at.start) && at.len() <= it.at.len() + 3)
                        && stamps.first().is_none_or(|first| !at.contains(&first.at.start))
                }
            };
            if is_chosen {
                spans.push(at);
            }
        }
        // An access log has the user's name between the client and the time.
        let named = text.split(' ').next().filter(|name| name.contains('.')).map(str::len);
        let user = named
            .into_iter()
            .chain(addresses.first().map(|first| first.at.end))
            .find(|end| text[*end..].starts_with(" - "));
        let time = stamps.iter().find(|stamp| text[..stamp.at.start].ends_with('['));
        let user =
            user.zip(time).map(|(start, time)| start..time.at.start - 1).filter(|user| !user.is_empty());
        spans.extend(user);
        spans.sort_by_key(|span| span.start);
        let mut starts = Vec::from_iter(OPENER.find_iter(text).map(|found| found.start()));
        let user_from = starts.first().copied().unwrap_or(usize::MAX);
        starts.extend(LOG_OPENER.find_iter(text).filter(|_| is_log).map(|found| found.start()));
        starts.extend(spans.iter().map(|span| span.start));
        // What follows `unknown[192.0.2.11]: ` is a message, which may quote the client.
        let is_logger = |it: &Spotted| stamps.iter().any(|stamp| stamp.at.end + 1 == it.at.start);
        let opens = |it: &&Spotted| {
            is_log && !is_logger(it) && text[it.at.end..].trim_start_matches([']', ')']).starts_with(": ")
        };
        starts.extend(addresses.iter().filter(opens).map(|it| it.at.end));
        starts.sort_unstable();
        Self { spans, starts, user_from }
    }

    pub(super) fn opens_in(&self, range: Range<usize>) -> bool {
        let next = self.starts.partition_point(|start| *start < range.start);
        self.starts.get(next).is_some_and(|start| *start < range.end)
    }

    pub(super) fn follows_user(&self, at: usize) -> bool {
        at > self.user_from
    }

    pub(super) fn holds(&self, at: usize) -> bool {
        self.spans.iter().take_while(|span| span.start <= at).any(|span| span.contains(&at))
    }

    pub(super) fn may_hold(&self, at: usize) -> bool {
        self.opens_in(0..at)
    }
}

/// Whether the word that holds an address is a URL, a mail address, a product's version or a mail client's HELO.
pub(super) fn is_in_chosen_word(text: &str, address: &Spotted, next: Option<&Spotted>) -> bool {
    let word =
        before(text, address.at.start, 2000).rsplit([' ', '\t', '"', ',', '|']).next().unwrap_or_default();
    let has_port = address.end.port.or(address.after_slash).is_some();
    let is_helo = |next: &Spotted| matches!(text.get(address.at.end..next.at.start), Some("]) [" | ") ["));
    match word.as_bytes() {
        _ if word.contains("://") && !word.starts_with("tcp") && !word.starts_with("udp") => true,
        [.., last, b'@'] => last.is_ascii_alphanumeric() || matches!(last, b'\'' | b'='),
        [b'/', _, ..] => true,
        [.., last, b'/'] if last.is_ascii_alphabetic() => {
            !has_port
                && !has("tcp udp", word.get(word.len().saturating_sub(4)..word.len() - 1).unwrap_or_default())
        }
        _ => word.contains('(') && next.is_some_and(is_helo),
    }
}
