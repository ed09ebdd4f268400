//! One event that a complaint tells twice, as in its text and its attachment, is one question.

use std::collections::BTreeMap;
use std::net::IpAddr;

use podwire_model::{Endpoint, Timestamp};

use super::Notes;
use super::event::Form;
use crate::questions::{Asked, Entry};
use crate::time::{Moment, QUARTER_HOUR_SECONDS};

/// How many events of one address and time are tried as the repeat of another.
const MAX_TRIED: usize = 32;

type Told = ((usize, Form), Entry);

/// Lines of one log stay apart, however alike: each is an attempt of its own.
pub(super) fn merge(told: Vec<Told>, notes: &mut Notes) -> Vec<Entry> {
    if told.iter().all(|(telling, _)| *telling == told[0].0) {
        return told.into_iter().map(|(_, entry)| entry).collect();
    }
    let mut told = Vec::from_iter(told.into_iter().map(Some));
    // The most exact come first, so that a summary finds the lines that it sums up.
    let mut order =
        Vec::from_iter(told.iter().flatten().enumerate().filter_map(|(index, (telling, entry))| {
            let (ip, moment) = key(entry)?;
            Some((moment.named().until.since(moment.named().since), telling.1, index, ip, moment.named()))
        }));
    order.sort_by_key(|(length, form, index, ..)| (*length, *form, *index));
    let mut by_time = BTreeMap::<(IpAddr, Timestamp, usize), ()>::new();
    let mut by_minute = BTreeMap::<(IpAddr, i64, usize), ()>::new();
    for (.., index, ip, named) in order {
        let Some((telling, entry)) = told[index].take() else { continue };
        let minute = named.since.millis() / 1000 % QUARTER_HOUR_SECONDS;
        let during = by_time
            .range((ip, named.since, 0)..=(ip, named.last().max(named.since), usize::MAX))
            .map(|(key, ())| key.2);
        let elsewhere = by_minute.range((ip, minute, 0)..=(ip, minute, usize::MAX)).map(|(key, ())| key.2);
        let is_repeated = during.take(MAX_TRIED).chain(elsewhere.take(MAX_TRIED)).any(|other| {
            match (&mut told[other], &entry.asked) {
                (Some((theirs, Entry { asked: kept, .. })), Ok(asked))
                    if *theirs != telling
                        && let Some(doubt) = kept.as_ref().ok().and_then(|kept| zone_doubt(kept, asked)) =>
                {
                    *kept = Err(anyhow::anyhow!("{doubt}; ask about the right one by itself, with --at"));
                    true
                }
                (Some((theirs, Entry { asked: Ok(kept), .. })), Ok(asked)) if *theirs != telling => {
                    absorb(kept, asked, notes)
                }
                _ => false,
            }
        });
        if !is_repeated {
            by_time.insert((ip, named.since, index), ());
            by_minute.insert((ip, minute, index), ());
            told[index] = Some((telling, entry));
        }
    }
    told.into_iter().flatten().map(|(_, entry)| entry).collect()
}

fn key(entry: &Entry) -> Option<(IpAddr, &Moment)> {
    let asked = entry.asked.as_ref().ok()?;
    Some((asked.address?.ip, asked.moment.as_ref()?))
}

/// Two parts give one connection at times that are a zone apart, and neither names its zone.
fn zone_doubt(first: &Asked, second: &Asked) -> Option<String> {
    let (a, b) = (first.moment.as_ref()?, second.moment.as_ref()?);
    let is_one_connection = first.address == second.address && first.address?.port.is_some();
    let differ = a.zone_is_assumed && b.zone_is_assumed && !a.named().overlaps(b.named());
    (is_one_connection && differ && a.may_be_in_another_zone(b))
        .then(|| format!("it is told twice with no zone, as {} and as {}", a.written_out(), b.written_out()))
}

/// Adds what `repeat` knows to `kept`, if nothing in them differs.
fn absorb(kept: &mut Asked, repeat: &Asked, notes: &mut Notes) -> bool {
    let (Some(first), Some(second)) = (&kept.moment, &repeat.moment) else { return false };
    let is_same_time = first.named().overlaps(second.named());
    let is_other_zone =
        first.zone_is_assumed != second.zone_is_assumed && first.may_be_in_another_zone(second);
    let (Some(address), Some(peer), Some(proto)) = (
        either(kept.address, repeat.address, end),
        either(kept.peer, repeat.peer, end),
        either(kept.proto, repeat.proto, |a, b| (a == b).then_some(a)),
    ) else {
        return false;
    };
    if !is_same_time && !is_other_zone {
        return false;
    }
    let (assumed, sure) = if first.zone_is_assumed { (first, second) } else { (second, first) };
    if !is_same_time {
        notes.add(format!(
            "a time with no zone was read as {}, but the same event is also given as {}, which was taken; if other \
             times lack their zone, name it with --tz",
            assumed.written_out(),
            sure.written_out()
        ));
    }
    let moment = Some(if is_same_time { first } else { sure }.clone());
    *kept = Asked { address, peer, proto, moment };
    true
}

/// None if both are known, and differ.
fn either<T>(a: Option<T>, b: Option<T>, both: impl Fn(T, T) -> Option<T>) -> Option<Option<T>> {
    match (a, b) {
        (Some(a), Some(b)) => both(a, b).map(Some),
        (a, b) => Some(a.or(b)),
    }
}

fn end(a: Endpoint, b: Endpoint) -> Option<Endpoint> {
    let ip = [a.ip, b.ip].into_iter().find(|ip| !ip.is_unspecified()).unwrap_or(a.ip);
    let port = either(a.port, b.port, |a, b| (a == b).then_some(a))?;
    [a.ip, b.ip].iter().all(|it| *it == ip || it.is_unspecified()).then_some(Endpoint { ip, port })
}
