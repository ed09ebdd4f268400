//! Makes an event of labelled values, whether they come from a notice, JSON, XML or a table.

use podwire_model::{Endpoint, Proto};

use super::event::{Ends, Event, Form, Found, Mention};
use super::label::{self, Role, Side, has};
use super::scan::times::{self, Stamp};
use super::scan::{addresses, only_moment};
use crate::address;
use crate::questions::header;
use crate::time::{Clock, Moment};

/// Longer values are sentences.
const MAX_VALUE_BYTES: usize = 200;
/// Where systems take their clients' ports from. A lower one may be the port that was called.
pub(super) const EPHEMERAL_PORTS: u16 = 32768;

#[derive(Clone, Debug)]
pub(super) struct Field {
    pub(super) line: usize,
    pub(super) label: String,
    pub(super) role: Role,
    pub(super) value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Address(Endpoint),
    Port(u16),
    Proto(Proto),
    Time(Stamp),
    Zone(String),
}

impl Field {
    /// None if the value is not what the label led us to expect.
    pub(super) fn new(line: usize, label: &str, role: Role, text: &str) -> Option<Self> {
        let text = Some(text.trim_matches([' ', '\t', '"', '\'', '*', '`', ',', '.', ';']))
            .filter(|text| text.len() <= MAX_VALUE_BYTES)?;
        // A remark may follow, such as a host's name or a service's.
        let bare = text.split_once(" (").map_or(text, |(bare, _)| bare).trim_end();
        let value = match role {
            Role::Address(_) => {
                addresses::find(bare).next()?;
                Value::Address(address::parse(bare).ok().filter(|end| !end.ip.is_unspecified())?)
            }
            Role::Port(_) => Value::Port(address::parse_port(bare.split('/').next()?).ok()??),
            Role::Proto => Value::Proto(bare.parse().ok().filter(|_| has("tcp udp icmp sctp 1 6 17", bare))?),
            Role::Zone => Value::Zone(Some(bare).filter(|zone| !zone.is_empty())?.to_owned()),
            Role::Time | Role::First | Role::Last | Role::Date => {
                let [stamp] = <[Stamp; 1]>::try_from(times::find(text)).ok()?;
                let is_alone = addresses::find(text).next().is_none() && text.len() - stamp.at.len() < 30;
                Value::Time(Some(stamp).filter(|stamp| is_alone && stamp.at.start < 6)?)
            }
            Role::OtherTime => return None,
        };
        Some(Self { line, label: label.to_owned(), role, value })
    }

    pub(super) fn is_caller(&self) -> bool {
        matches!(self.role, Role::Address(Side::Source | Side::Unsaid))
    }

    pub(super) fn stamp(&self) -> Option<&Stamp> {
        if let Value::Time(stamp) = &self.value { Some(stamp) } else { None }
    }
}

/// It stands where its address does.
pub(super) fn event(fields: &[Field], form: Form, clock: &Clock) -> Option<Event> {
    let first = fields.iter().find(|field| field.is_caller()).or(fields.first())?;
    let mut protos =
        fields.iter().filter_map(|it| if let Value::Proto(proto) = it.value { Some(proto) } else { None });
    Some(Event {
        place: (form == Form::Record).then(|| first.label.clone()),
        proto: protos.next().filter(|first| protos.all(|other| other == *first)),
        moment: moment(fields, clock),
        is_time_weak: form == Form::Labels
            && fields.iter().all(|field| field.stamp().is_none() || has("date datum", &field.label)),
        ..Event::new(first.line, form, Ends::Found(ends(fields, form)))
    })
}

fn ends(fields: &[Field], form: Form) -> Found {
    let port = |wanted: Side| {
        let mut ports = fields.iter().filter_map(|field| match (field.role, &field.value) {
            (Role::Port(side), Value::Port(port)) if side == wanted => Some(*port),
            _ => None,
        });
        ports.next().filter(|first| ports.all(|other| other == *first))
    };
    let (mut ours, mut theirs) = (port(Side::Source), port(Side::Target));
    let mut found = Found::default();
    if let Some(bare) = port(Side::Unsaid) {
        let before = fields.iter().take_while(|field| field.role != Role::Port(Side::Unsaid));
        let last =
            before.filter_map(|it| if let Role::Address(side) = it.role { Some(side) } else { None }).last();
        match (ours, theirs, last) {
            (Some(_), Some(_), _) => {}
            (None, Some(_), _) => ours = Some(bare),
            (Some(_), None, _) | (None, None, Some(Side::Target)) => theirs = Some(bare),
            _ if bare >= EPHEMERAL_PORTS => ours = Some(bare),
            _ => found.unused_port = Some(bare),
        }
    }
    let is_source = |field: &Field| field.role == Role::Address(Side::Source);
    let has_source = fields.iter().any(is_source);
    for field in fields {
        if let (Role::Address(side), Value::Address(end)) = (field.role, &field.value) {
            let is_header =
                form != Form::Labels && has_source && side == Side::Unsaid && label::is_host(&field.label);
            found.add(Mention {
                end: *end,
                side: if is_header { Side::Chosen } else { side },
                is_suspect: false,
            });
        }
    }

    let callers = found.mentions.iter().filter(|mention| mention.is_caller()).count();
    let is_owner =
        |it: &&mut Mention| it.side == Side::Source || it.is_caller() && !has_source && callers == 1;
    if let [owner] = &mut Vec::from_iter(found.mentions.iter_mut().filter(is_owner))[..] {
        owner.end.port = owner.end.port.or(ours);
    }
    for target in found.mentions.iter_mut().filter(|mention| mention.side == Side::Target) {
        target.end.port = target.end.port.or(theirs);
    }
    Found { our_port: ours.filter(|_| callers == 0), their_port: theirs, ..found }
}

fn moment(fields: &[Field], clock: &Clock) -> Result<Option<Moment>, String> {
    let timed = || fields.iter().filter_map(|field| Some((field, field.stamp()?)));
    let with =
        |role: Role| Vec::from_iter(timed().filter(|(it, _)| it.role == role).map(|(_, it)| it.clone()));
    let (times, dates) = (with(Role::Time), with(Role::Date));
    let stamps = match (with(Role::First).first(), with(Role::Last).first()) {
        _ if times.iter().any(Stamp::is_whole) => times,
        _ if times.iter().any(|stamp| stamp.clock.is_some()) => [times, dates].concat(),
        (Some(first), last) => {
            let span = last.map_or(first.clone(), |last| first.clone().through(last.clone()));
            if span.date.is_some() { vec![span] } else { [vec![span], dates].concat() }
        }
        (None, Some(last)) => vec![last.clone()],
        (None, None) => [times, dates].concat(),
    };
    let named = fields
        .iter()
        .find_map(|it| if let Value::Zone(zone) = &it.value { Some(zone.parse()) } else { None });
    let titled = || timed().find_map(|(field, _)| header::zone(&field.label)?.ok());
    let read =
        |stamps: &[Stamp]| match (only_moment(stamps, clock), named.clone().or_else(|| titled().map(Ok))) {
            (Ok(Some(moment)), _) if !moment.zone_is_assumed => Ok(Some(moment)),
            (_, Some(zone)) if !stamps.is_empty() => only_moment(stamps, &Clock { zone: zone?, ..*clock }),
            (moment, _) => moment,
        };
    let Some(moment) = read(&stamps)? else { return Ok(None) };
    // A record's own time may be that of its writing, long after the connection's start and end.
    let bound = |role: Role| {
        let is_bound = |it: &Field| it.role == role && !it.label.to_ascii_lowercase().contains("seen");
        let (_, stamp) = timed().find(|(it, stamp)| is_bound(it) && stamp.is_whole())?;
        read(std::slice::from_ref(stamp)).ok()?
    };
    Ok(Some(match (bound(Role::First), bound(Role::Last)) {
        (Some(first), Some(last)) if first.spanning(&last).named().overlaps(moment.named()) => moment,
        (first, last) => first.iter().chain(&last).fold(moment, |all, bound| all.spanning(bound)),
    }))
}
