//! What a key, a label or the word before an address says of its value.

use crate::questions::header;

const SOURCE: &str = "source src srcip srcaddr saddr sourceip sport spt srcport rport client clientip remote rip rhost \
                      raddr attacker attacking offender offending abuser abusive infringer infringing infected \
                      orig origin originating from by sender sending your banned";
const TARGET: &str = "destination dest dst dstip destip dstaddr daddr dport dpt dstport lport target targeted \
                      victim attacked local lip laddr server resp to against towards our";
/// Text that the client chose, which may be made to look like anything.
const CHOSEN: &str = "user username uname ruser login logname loginname account acct password agent useragent ua \
                      referer referrer url uri path request query helo ehlo payload input subject";
/// Neither end of the connection.
const BYSTANDER: &str = "via forwarded xff upstream proxy gateway nameserver resolver dns mask netmask range \
                         network route version id reporter reporting complainant sensor mapped download";
const ADDRESS: &str = "ip ips addr address ipaddr ipaddress ipv4 ipv6 host h identifier endpoint adresse";
const PORT: &str = "port spt dpt sport dport srcport dstport rport lport p";
const TIME: &str =
    "time timestamp datetime ts t when at occurred detected observed seen tested epoch zeit uhrzeit";
/// A time of the paperwork, or of something other than the event.
const OTHER_TIME: &str = "report reported notice ticket case opened created creation generated sent wrote updated \
                          update modified changed reg registered registration expires expiry expiration expire \
                          deadline due before respond reply suspended launch build issue issued current response \
                          request ban cert http elapsed";

/// Whose an address is, as far as the words around it tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    /// It began the connection, or is what the complaint is about.
    Source,
    Unsaid,
    Target,
    Bystander,
    /// It is part of a user name, a URL or the like.
    Chosen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Address(Side),
    Port(Side),
    Proto,
    Time,
    First,
    Last,
    /// A label such as `Date`, which gives way to a plainer one.
    Date,
    Zone,
    /// A time that is not the event's.
    OtherTime,
}

pub(super) fn role(label: &str) -> Option<Role> {
    let words = header::words(header::split_zone(label).0);
    let any = |list: &str| words.iter().any(|word| has(list, word));
    let last = words.iter().rev().find(|word| !has("number no v4 v6 s", word))?;
    let is_timed = any(TIME) || any("date datum day");
    Some(match side_of_words(&words) {
        _ if has("tz zone timezone", last)
            && words.iter().all(|word| has("tz zone timezone time log", word)) =>
        {
            Role::Zone
        }
        _ if is_timed && any(OTHER_TIME) => Role::OtherTime,
        _ if (is_timed || words.len() == 1) && any("first start begin since") => Role::First,
        _ if (is_timed || words.len() == 1) && any("last end until") => Role::Last,
        _ if any(TIME) => Role::Time,
        _ if is_timed => Role::Date,
        _ if has("proto protocol transport", last) => Role::Proto,
        // A port with a name of its own, such as `http_port`, is some other service's.
        Side::Unsaid if has(PORT, last) && !words.iter().all(|word| has("port tcp udp number no", word)) => {
            return None;
        }
        side if has(PORT, last) => Role::Port(side),
        Side::Unsaid if !has(ADDRESS, last) => return None,
        side => Role::Address(side),
    })
}

pub(super) fn side(label: &str) -> Side {
    side_of_words(&header::words(label))
}

fn side_of_words(words: &[String]) -> Side {
    let any = |list: &str| words.iter().any(|word| has(list, word));
    let names_an_end = words.last().is_some_and(|last| has("ip addr address port", last));
    // `user_ip` is the user's address, and `referer_ip` is not.
    if any(CHOSEN) && !(names_an_end && any("user login request")) {
        return Side::Chosen;
    }
    if any(BYSTANDER) && !any("orig resp source src destination dst client") || any("forwarded") {
        return Side::Bystander;
    }
    if any("your") {
        return Side::Source;
    }
    let sides = words.iter().rev().map(|word| side_of_word(word));
    sides.into_iter().find(|side| matches!(side, Side::Source | Side::Target)).unwrap_or(Side::Unsaid)
}

pub(super) fn side_of_word(word: &str) -> Side {
    let lists = [
        (SOURCE, Side::Source),
        (TARGET, Side::Target),
        (CHOSEN, Side::Chosen),
        (BYSTANDER, Side::Bystander),
    ];
    lists.iter().find(|(list, _)| has(list, word)).map_or(Side::Unsaid, |(_, side)| *side)
}

pub(super) fn is_other_time(word: &str) -> bool {
    has(OTHER_TIME, word)
}

pub(super) fn has(list: &str, word: &str) -> bool {
    list.as_bytes().split(|c| *c == b' ').any(|known| known.eq_ignore_ascii_case(word.as_bytes()))
}

/// Beside a source, such a key holds the `Host` header, which the client chose.
pub(super) fn is_host(label: &str) -> bool {
    header::words(label).last().is_some_and(|last| has("host vhost hostname authority", last))
}
