//! Puts together what the parts of a complaint say. A report or a log counts for more than the prose around it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use super::Notes;
use super::event::{Ends, Event, Form, Found, Mention};
use super::label::{Side, has};
use super::scan::{Scan, addresses, times};
use crate::time::{Clock, Moment};

const MAX_HOPS: usize = 256;

#[derive(Default)]
pub(super) struct Gathered {
    /// Some have only an address, or only a time.
    pub(super) events: Vec<Event>,
    pub(super) notes: Notes,
    /// When a quoted mail's `Received` lines say that each address handed it on.
    hops: HashMap<IpAddr, Result<Moment, String>>,
    /// What subjects say, which serves where nothing else has an address.
    subjects: Found,
}

fn has_caller(event: &Event) -> bool {
    !matches!(&event.ends, Ends::Found(found) if !found.mentions.iter().any(Mention::is_caller))
}

fn is_whole(event: &Event) -> bool {
    has_caller(event) && event.is_timed()
}

fn callers(event: &Event) -> impl Iterator<Item = IpAddr> {
    event.mentions().into_iter().filter(Mention::is_caller).map(|mention| mention.end.ip)
}

impl Gathered {
    pub(super) fn add_subject(&mut self, subject: &str) {
        Scan::of(subject).found.mentions.into_iter().for_each(|mention| self.subjects.add(mention));
    }

    /// The header of a quoted or enclosed mail. Its dates are no event's, unless it is the spam in question.
    pub(super) fn add_header(&mut self, lines: &[&str], clock: &Clock) {
        let is_folded = |next: &str| {
            next.starts_with([' ', '\t'])
                && !next.split_whitespace().next().is_some_and(|it| it.ends_with(':'))
        };
        for field in lines.chunk_by(|_, next| is_folded(next)).take(MAX_HOPS) {
            let field =
                Vec::from_iter(field.iter().flat_map(|line| line.split_whitespace()).take(200)).join(" ");
            match field.split_once(':') {
                Some((name, subject)) if has("subject", name) => self.add_subject(subject),
                Some((name, trace)) if has("received", name) && self.hops.len() < MAX_HOPS => {
                    let (Some((from, _)), Some((_, date))) =
                        (trace.split_once(" by "), trace.rsplit_once(';'))
                    else {
                        continue;
                    };
                    let Some(stamp) = times::find(date).into_iter().find(|stamp| stamp.is_whole()) else {
                        continue;
                    };
                    // The topmost was written last, by the receiver. Those below may be forged.
                    for address in addresses::find(from) {
                        self.hops.entry(address.end.ip).or_insert_with(|| stamp.read(clock));
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether there is an address with a time, so that an enclosed mail is only evidence.
    pub(super) fn has_event(&self) -> bool {
        self.events
            .iter()
            .any(|event| is_whole(event) || callers(event).any(|ip| self.hops.contains_key(&ip)))
    }

    pub(super) fn finish(mut self) -> (Vec<Event>, Notes) {
        let mut events = std::mem::take(&mut self.events);
        self.note_unused_ports(&events);
        Self::weigh_labelled_times(&mut events);
        self.weigh_prose(&mut events);
        let timed: HashSet<_> = events.iter().filter(|event| is_whole(event)).flat_map(callers).collect();
        // A row or a record without its time is a bad one. A sentence or a label only repeats the address.
        let is_loose = |event: &Event| event.form() >= Form::Labels && !is_whole(event);
        let (mut loose, mut events): (Vec<_>, Vec<_>) = events.into_iter().partition(is_loose);
        loose.retain(|event| !callers(event).any(|ip| timed.contains(&ip)));

        if events.iter().any(is_whole) {
            let prose = loose.iter().filter(|event| event.form() == Form::Prose);
            let mut aside = prose.filter_map(|event| Some((event.line, callers(event).next()?)));
            if let Some((line, ip)) = aside.next() {
                let lines = super::lines(line, aside.count());
                self.notes.add(format!(
                    "{lines}: {ip} is named with no time that could be read, and was not asked about"
                ));
            }
            events
                .extend(loose.into_iter().filter(|event| event.form() == Form::Labels && has_caller(event)));
        } else {
            events.extend(self.join(loose));
        }
        events.sort_by_key(|event| event.line);
        (events, self.notes)
    }

    fn note_unused_ports(&mut self, events: &[Event]) {
        let mut unused = events.iter().filter_map(|event| match &event.ends {
            Ends::Found(found) => Some((event.line, found.unused_port?)),
            _ => None,
        });
        if let Some((line, port)) = unused.next() {
            let lines = super::lines(line, unused.count());
            self.notes.add(format!(
                "{lines}: port {port} was not used, as nothing says whether it is ours or theirs"
            ));
        }
    }

    /// A sentence about an address that a log or a report has too is an event only with a port and a time of its own.
    fn weigh_prose(&mut self, events: &mut Vec<Event>) {
        if events.iter().all(|event| event.form() != Form::Prose) {
            return;
        }
        let (mut ips, mut ends, mut times) = (HashSet::new(), HashSet::new(), BTreeMap::new());
        for event in events.iter().filter(|event| event.form() != Form::Prose && is_whole(event)) {
            for Mention { end, .. } in event.mentions() {
                ips.insert(end.ip);
                ends.insert(end);
                if let Ok(Some(moment)) = &event.moment {
                    times.insert((end.ip, moment.named().since), moment.named());
                }
            }
        }
        // With its date in doubt, a sentence is no match for a report.
        let is_shaky = |event: &Event| matches!(&event.moment, Ok(Some(moment)) if moment.has_wrong_weekday);
        for event in
            events.iter_mut().filter(|it| it.form() == Form::Prose && !ips.is_empty() && is_shaky(it))
        {
            if !callers(event).any(|ip| ips.contains(&ip)) {
                event.moment = Err("its weekday does not fit its date, and the report names another address; ask about it by itself, with --at".to_owned());
            }
        }
        let mut aside = Vec::new();
        events.retain(|event| {
            let mentions = if event.form() == Form::Prose { event.mentions() } else { Vec::new() };
            let Some(Mention { end, .. }) =
                mentions.iter().find(|it| it.is_caller() && ips.contains(&it.end.ip))
            else {
                return true;
            };
            let is_told = match &event.moment {
                Ok(None) => return false,
                _ if end.port.is_some() && !ends.contains(end) => return true,
                Ok(Some(moment)) => times
                    .range(..(end.ip, moment.named().until))
                    .next_back()
                    .is_some_and(|((ip, _), told)| *ip == end.ip && told.overlaps(moment.named())),
                Err(_) => false,
            };
            aside.extend((!is_told).then_some((event.line, *end)));
            false
        });
        if let Some((line, end)) = aside.first() {
            self.notes.add(format!(
   "{}: a sentence gives {end} another time than the log or the report does; if that is an event too, ask about it by itself, with --at",
   super::lines(*line, aside.len() - 1)
  ));
        }
    }

    /// Labelled lines say more than a sentence, but their time may be that of the letter.
    fn weigh_labelled_times(events: &mut Vec<Event>) {
        let is_logged = |event: &&Event| event.form() < Form::Labels && is_whole(event);
        let logged: HashSet<_> = events.iter().filter(is_logged).flat_map(callers).collect();
        events.retain(|event| !event.is_time_weak || !callers(event).any(|ip| logged.contains(&ip)));
        let is_labelled = |event: &Event| event.form() == Form::Labels && event.is_timed();
        let sentence = events.iter().find(|event| event.form() == Form::Prose && is_whole(event)).cloned();
        let Some(Event { line, moment: Ok(Some(told)), .. }) = sentence.filter(|_| logged.is_empty()) else {
            return;
        };
        let is_only_time = !events.iter().any(|event| is_labelled(event) && has_caller(event));
        let mut labelled = events.iter_mut().filter(|event| is_labelled(event));
        let Some(first) = labelled.next() else { return };
        if let Ok(Some(moment)) = &first.moment
            && labelled.next().is_none()
            && (first.is_time_weak || is_only_time)
            && !moment.named().overlaps(told.named())
        {
            first.moment = Err(format!(
                "line {} gives the time as {}, and line {line} as {}; ask about the right one by itself, with --at",
                first.line,
                moment.written_out(),
                told.written_out()
            ));
        }
        for event in events.iter_mut().filter(|event| is_only_time && event.form() == Form::Prose) {
            event.moment = Ok(None);
        }
    }

    /// Where no line or record has both an address and a time, the complaint as a whole may have one of each.
    fn join(&self, loose: Vec<Event>) -> Vec<Event> {
        let (named, unnamed): (Vec<_>, Vec<_>) = loose.into_iter().partition(has_caller);
        let (mut named, prose): (Vec<_>, Vec<_>) =
            named.into_iter().partition(|event| event.form() == Form::Labels);
        if named.is_empty() {
            let subject = Event::new(1, Form::Prose, Ends::Found(self.subjects.clone()));
            let subject = Some(Event { place: Some("Subject".to_owned()), ..subject }).filter(has_caller);
            named.extend(prose.into_iter().reduce(|all, next| combine(all, &next)).or(subject));
        }
        let labelled = Vec::from_iter(unnamed.iter().filter(|event| event.form() == Form::Labels));
        match &named[..] {
            [] => return unnamed.into_iter().filter(|event| !event.mentions().is_empty()).collect(),
            [only] if labelled.iter().any(|event| event.is_timed()) => {
                let with_address =
                    |event: &&Event| Event { moment: event.moment.clone(), ..combine(only.clone(), event) };
                return labelled.iter().filter(|event| event.is_timed()).map(with_address).collect();
            }
            [only] => named = vec![unnamed.iter().fold(only.clone(), combine)],
            _ => {}
        }
        let mut moments =
            unnamed.iter().filter(|event| event.is_timed()).map(|event| (event.line, &event.moment));
        let named_by =
            |moment: &Result<Option<Moment>, String>| moment.clone().ok().flatten().map(|it| it.named());
        let moment = moments.next().map_or(Ok(None), |(line, first)| {
            match moments.find(|(_, other)| named_by(other) != named_by(first)) {
                Some((other, _)) => Err(format!(
                    "it has no time, and lines {line} and {other} give different ones; ask about it by itself, with --at"
                )),
                None => first.clone(),
            }
        });
        for event in &mut named {
            let hop = callers(event).find_map(|ip| self.hops.get(&ip));
            event.moment = hop.map_or_else(|| moment.clone(), |hop| hop.clone().map(Some));
        }
        named
    }
}

fn combine(mut event: Event, other: &Event) -> Event {
    if let (Ends::Found(found), Ends::Found(more)) = (&mut event.ends, &other.ends) {
        more.mentions.iter().filter(|it| it.side <= Side::Target).for_each(|mention| found.add(*mention));
        found.our_port = found.our_port.or(more.our_port);
        found.their_port = found.their_port.or(more.their_port);
    }
    Event { proto: event.proto.or(other.proto), ..event }
}
