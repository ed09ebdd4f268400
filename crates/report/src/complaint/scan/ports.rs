//! Gives addresses the ports that stand apart from them.

use std::sync::LazyLock;

use regex::Regex;

use super::addresses::Spotted;
use super::chosen::ChosenText;
use super::{BLANK, before, is_pairs, words};
use crate::complaint::event::Found;
use crate::complaint::fields::EPHEMERAL_PORTS;
use crate::complaint::label::{self, Side, has};
use crate::pattern::scanner;

static NAMED: LazyLock<Regex> = scanner!(r#"\b(?:[a-z]+[-_.]?)?(?:port|[sd]pt)"?(?: ?[:=] *| +)"?\d{1,5}\b"#);
static NUMBER: LazyLock<Regex> = scanner!(r#"^"?[ \t,;|]+"?\d{1,5}(?:"?[ \t,;|]|"?$)"#);
/// Clients do not call from these, so one that no word explains is as likely the port that was called.
const SYSTEM_PORTS: u16 = 1024;

/// `192.0.2.11 40112 -> 198.51.100.7 22`. After a lone address, a number may be a count or a status.
pub(super) fn by_position(text: &str, addresses: &mut [Spotted], has_proto: bool) {
    let is_port_style = addresses.iter().any(|it| it.after_slash.is_some_and(|number| number > 128));
    for address in addresses.iter_mut().filter(|_| is_port_style) {
        address.end.port = address.end.port.or(address.after_slash.take());
    }
    let number = |at: usize| {
        let found = NUMBER.find(&text[at..])?.as_str().trim_end_matches(|c: char| !c.is_ascii_digit());
        Some((found.trim_start_matches(|c: char| !c.is_ascii_digit()).parse::<u16>().ok()?, at + found.len()))
    };
    let [first, second, ..] = addresses else { return };
    if first.end.port.is_some() || second.end.port.is_some() {
        return;
    }
    let is_next = |from: usize, to: usize| text.get(from..to).is_some_and(super::is_joint);
    let ports = match (number(first.at.end), number(second.at.end)) {
        (Some((port, end)), other) if is_next(end, second.at.start) => {
            let has_arrow = text[end..second.at.start].contains(['>', '<', '→']);
            (other.is_some() || has_arrow).then(|| {
                first.at.end = end;
                (port, other.map_or(0, |(port, _)| port))
            })
        }
        // Both addresses and then both ports, as in a flow log.
        (None, Some((port, end))) if has_proto && is_next(first.at.end, second.at.start) => {
            number(end).map(|(other, _)| (port, other))
        }
        _ => None,
    };
    if let Some((port, other)) = ports {
        (first.end.port, second.end.port) =
            (Some(port).filter(|it| *it != 0), Some(other).filter(|it| *it != 0));
    }
}

/// `port 40112`, `SPT=40112` and `to port 22`. Returns the ports that no address took.
pub(super) fn by_name(
    text: &str,
    addresses: &mut [Spotted],
    sides: &[Side],
    chosen: &ChosenText,
    is_log: bool,
) -> Found {
    let (mut ours, mut theirs, mut unused_port) = (Vec::new(), Vec::new(), None);
    for found in NAMED.find_iter(text).take(super::MAX_ADDRESSES) {
        let name = found.as_str().trim_end_matches(|c: char| c.is_ascii_digit());
        let port = found.as_str()[name.len()..].parse::<u16>().ok().filter(|port| *port != 0);
        let Some(port) = port.filter(|_| !chosen.holds(found.start())) else { continue };
        let Some(label::Role::Port(own_side)) = label::role(name) else { continue };
        let index = addresses.iter().rposition(|address| address.at.end <= found.start());
        let gap = index.map(|index| &text[addresses[index].at.end..found.start()]);
        let is_after = |fillers: &str| {
            gap.is_some_and(|gap| !gap.contains(": ") && words(gap).all(|word| has(fillers, word)))
        };
        let lead = before(text, found.start(), 30).rsplit(BLANK).next().unwrap_or_default();
        let lead = words(lead).rev().find(|word| !has("tcp udp", word));
        let side = match (own_side, lead.unwrap_or_default()) {
            // Whether a port is remote or local depends on who speaks.
            (Side::Unsaid, lead) if has("remote local by", lead) => Side::Unsaid,
            (Side::Unsaid, lead) => label::side_of_word(lead),
            (side, _) => side,
        };
        // The client's text may hold a port too, so one must follow the caller with no such text between.
        let caller = sides.iter().position(|side| *side <= Side::Unsaid).map(|index| &addresses[index]);
        let is_trusted = !chosen.may_hold(found.start())
            || caller
                .is_some_and(|it| it.at.end <= found.start() && !chosen.opens_in(it.at.end..found.start()));
        match (index, side) {
            (Some(index), Side::Unsaid)
                if sides[index] == Side::Target && is_after("on at remote local tcp udp") =>
            {
                addresses[index].end.port.get_or_insert(port);
                addresses[index].at.end = found.end();
            }
            (Some(index), Side::Unsaid) if is_after("tcp udp") => {
                // `Host: 192.0.2.11 Port: 3389` and `your host 192.0.2.11 port 3389` may name the port that was called.
                let address = &addresses[index];
                let is_other = |other: &&Spotted| other.end.ip != address.end.ip;
                let has_other_port = addresses.iter().find(is_other).is_some_and(|other| {
                    is_log || other.end.port.is_some() || NAMED.find_at(text, found.end()).is_some()
                });
                let lead = before(text, address.at.start, 30);
                let is_called_source =
                    sides[index] == Side::Source && !words(lead).any(|word| has("your", word));
                let is_clients = match is_log {
                    true => {
                        is_called_source
                            || port >= SYSTEM_PORTS
                                && (chosen.may_hold(address.at.start) || text[found.end()..].starts_with(':'))
                    }
                    false => is_called_source && port >= SYSTEM_PORTS,
                };
                if port >= EPHEMERAL_PORTS || has_other_port || is_clients && !name.contains([':', '=']) {
                    addresses[index].end.port.get_or_insert(port);
                    addresses[index].at.end = found.end();
                } else {
                    unused_port = Some(port);
                }
            }
            (_, Side::Source)
                if is_trusted
                    && (!is_log && !name.contains('=')
                        || is_after("source src with using tcp udp")
                        || caller.is_some_and(|it| is_one_run(text, it, found.start()))) =>
            {
                ours.push(port)
            }
            (_, Side::Target) if is_trusted => theirs.push(port),
            _ => {}
        }
    }
    let sure = |ports: &[u16]| ports.first().copied().filter(|first| ports.iter().all(|port| port == first));
    let mut give = |wanted: &[Side], port: Option<u16>| {
        let mut takers = addresses.iter_mut().zip(sides).filter(|(_, side)| wanted.contains(side));
        match (takers.next(), takers.next()) {
            (Some((address, _)), None) => address.end.port = address.end.port.or(port),
            _ => return port,
        }
        None
    };
    let left = give(&[Side::Source], sure(&ours));
    give(&[Side::Source, Side::Unsaid], left);
    Found { their_port: give(&[Side::Target], sure(&theirs)), unused_port, ..Found::default() }
}

/// Whether the address and the key at `at` stand in one unbroken run of pairs.
pub(super) fn is_one_run(text: &str, address: &Spotted, at: usize) -> bool {
    let start = |at: usize| text[..at].rfind([' ', '\t', ',', ';', '|']).map_or(0, |gap| gap + 1);
    let (own, other) = (start(address.at.start), start(at));
    let is_keyed = text[own..address.at.start].contains(['=', ':']) || text[..own].ends_with(": ");
    let between = &text[own.min(other)..own.max(other)];
    let between = between.trim_start_matches(|c: char| !" \t,;|".contains(c));
    is_keyed && !text[address.at.end..].trim_start_matches([']', ')']).starts_with(": ") && is_pairs(between)
}
