//! Finds addresses among other words, each with a port that is joined to it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::LazyLock;

use podwire_model::Endpoint;
use regex::Regex;

use crate::pattern::scanner;

/// IPv4, which may be mapped, and what may be IPv6.
static ADDRESS: LazyLock<Regex> = scanner!(r"(?:::ffff:)?\d+\.\d+\.\d+\.\d+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*");
static PORT: LazyLock<Regex> = scanner!(r"^(?:\]?[:#./]\d+|\(\d+\))");

pub(in crate::complaint) struct Spotted {
    pub(in crate::complaint) at: Range<usize>,
    pub(in crate::complaint) end: Endpoint,
    /// The length of a range's prefix, or a port as Cisco writes it.
    pub(super) after_slash: Option<u16>,
}

pub(in crate::complaint) fn find(text: &str) -> impl Iterator<Item = Spotted> {
    let mut from = 0;
    std::iter::from_fn(move || {
        loop {
            let found = ADDRESS.find_at(text, from)?;
            from = found.end();
            let host = match found.as_str().contains('.') {
                true => v4(text, found.range()),
                false => v6(text, found.range(), &mut from),
            };
            if let Some(spotted) = host.and_then(|(at, ip)| with_port(text, at, ip)) {
                from = from.max(spotted.at.end);
                return Some(spotted);
            }
        }
    })
}

fn v4(text: &str, at: Range<usize>) -> Option<(Range<usize>, IpAddr)> {
    let (before, written) = (&text.as_bytes()[..at.start], &text[at.clone()]);
    let is_in_word = match before {
        _ if written.starts_with(':') => false,
        [.., last] if last.is_ascii_alphanumeric() => true,
        [.., last, b'.' | b'-'] => last.is_ascii_alphanumeric(),
        _ => false,
    };
    let ip = written.rsplit(':').next()?.parse::<Ipv4Addr>().ok().filter(|_| !is_in_word)?;
    Some((at, ip.into()))
}

fn v6(text: &str, mut at: Range<usize>, from: &mut usize) -> Option<(Range<usize>, IpAddr)> {
    let is_dotted = matches!(text.as_bytes()[at.end..], [b'.', next, ..] if next.is_ascii_digit());
    let last_group = at.start + text[at.clone()].rfind(':')? + 1;
    // Its last group begins an IPv4 address, as in `eth0:a:192.0.2.11`.
    if is_dotted && ADDRESS.find(super::after(text, last_group, 20)).is_some_and(|next| next.start() == 0) {
        *from = last_group;
        return None;
    }
    // The label of `src:2001:db8::1` ends in what looks like a group.
    if text[..at.start].ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_') {
        at.start += text[at.clone()].find(':')? + 1;
    }
    let written = &text[at.clone()];
    let ends = [Some(written.len()), written.rfind(':')].into_iter().flatten();
    let (length, ip) =
        ends.into_iter().find_map(|end| Some((end, written[..end].parse::<Ipv6Addr>().ok()?)))?;
    let is_likely =
        ip.is_loopback() || ip.segments()[0] >= 0x1000 && written.contains(|c: char| c.is_ascii_digit());
    is_likely.then(|| (at.start..at.start + length, ip.into()))
}

fn with_port(text: &str, mut at: Range<usize>, ip: IpAddr) -> Option<Spotted> {
    let (mut port, mut after_slash) = (None, None);
    let joined = PORT.find(&text[at.end..]).map(|found| found.as_str());
    if let Some(joined) = joined {
        let number = joined.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u16>().ok();
        let is_next_address = ADDRESS
            .find(super::after(text, at.end + 1, 20))
            .is_some_and(|next| !joined.starts_with('.') && next.start() <= 1 && next.as_str().contains('.'));
        if !is_next_address {
            *if joined.contains('/') { &mut after_slash } else { &mut port } =
                number.filter(|port| *port != 0);
            at.end += joined.len();
        }
    }
    // The start of a host's name, or of a longer version.
    let goes_on = match text.as_bytes()[at.end..] {
        [next, ..] if next.is_ascii_alphanumeric() => true,
        [b'.', next, ..] => next.is_ascii_lowercase() || next.is_ascii_digit(),
        _ => false,
    };
    (!goes_on).then(|| Spotted { at, end: Endpoint::new(ip, port), after_slash })
}
