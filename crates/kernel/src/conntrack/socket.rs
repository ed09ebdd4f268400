//! The table over netlink: events as they come, and exact look-ups.

use std::collections::BTreeSet;
use std::io;

use podwire_model::Tuple;
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use super::{Changes, Event, Key, Translation, message};
use crate::netlink::Netlink;
use crate::{Context, Error};

const GROUP_NEW: u32 = 1;
const GROUP_DESTROY: u32 = 1 << 2;

/// The kernel doubles this, and charges about 1.3 KiB for an event: room for 50,000 of them.
const EVENT_BUFFER: usize = 32 << 20;
/// One call returns no more than this, however quickly events arrive.
const MAX_EVENTS: usize = 100_000;
/// A look-up by tuple alone costs a request for each zone. Entries in further zones are known by their events.
const MAX_ZONES: usize = 8;

pub(super) struct NetlinkTable {
    events: Option<Netlink>,
    requests: Netlink,
    zones: Vec<u16>,
}

impl NetlinkTable {
    pub(super) fn open() -> Result<Self, Error> {
        let subscribe = || {
            let events = Netlink::open(Some(NETFILTER), GROUP_NEW | GROUP_DESTROY)?;
            events.set_receive_buffer(EVENT_BUFFER)?;
            io::Result::Ok(events)
        };
        let events = subscribe().while_trying_to("subscribe to conntrack over netlink")?;
        Ok(Self { events: Some(events), ..Self::without_events()? })
    }

    pub(super) fn without_events() -> Result<Self, Error> {
        let requests = Netlink::open(Some(NETFILTER), 0).while_trying_to("reach conntrack over netlink")?;
        let mut table = Self { events: None, requests, zones: vec![0] };
        let nowhere = (std::net::Ipv4Addr::UNSPECIFIED.into(), 0);
        table.find(Tuple::new(podwire_model::Proto::TCP, nowhere, nowhere))?;
        Ok(table)
    }

    pub(super) fn changes(&mut self) -> Result<Changes, Error> {
        let mut changes = Changes::default();
        let Some(events) = &mut self.events else { return Ok(changes) };
        while changes.events.len() < MAX_EVENTS {
            match events.notifications() {
                Ok(None) => break,
                Ok(Some(messages)) => changes.events.extend(messages.filter_map(|each| match each.kind {
                    message::NEW => message::decode(each.payload).map(Event::New),
                    message::DELETE => message::decode(each.payload).map(Event::Destroyed),
                    _ => None,
                })),
                Err(Errno::NOBUFS) => changes.lost = true,
                Err(errno) => return Err(errno).while_trying_to("read conntrack events"),
            }
        }
        for event in &changes.events {
            if let Event::New(entry) = event {
                self.note_zone(entry.key.zone);
            }
        }
        Ok(changes)
    }

    pub(super) fn get(&mut self, key: &Key) -> Result<Option<Translation>, Error> {
        // No packet has ends of two families, and the kernel would refuse the request.
        if key.original.src.ip.is_ipv4() != key.original.dst.ip.is_ipv4() {
            return Ok(None);
        }
        let mut found = None;
        match self
            .requests
            .get(message::GET, &message::encode_get(key), |reply| found = message::decode(reply))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(|()| found).while_trying_to("look up a connection in conntrack"),
        }
    }

    pub(super) fn find(&mut self, tuple: Tuple) -> Result<Option<Translation>, Error> {
        for index in 0..self.zones.len() {
            if let Some(entry) = self.get(&Key { zone: self.zones[index], ..tuple.into() })? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    pub(super) fn list(&mut self, mut each: impl FnMut(Translation)) -> Result<(), Error> {
        let mut zones = BTreeSet::new();
        let visit = |reply: &[u8]| {
            if let Some(entry) = message::decode(reply) {
                zones.insert(entry.key.zone);
                each(entry);
            }
            None::<()>
        };
        self.requests
            .dump(message::GET, &message::ALL_FAMILIES, visit)
            .while_trying_to("list the conntrack table")?;
        zones.into_iter().for_each(|zone| self.note_zone(zone));
        Ok(())
    }

    pub(super) fn learn_zones(&mut self) -> Result<(), Error> {
        let before = std::mem::replace(&mut self.zones, vec![0]);
        self.list(drop).inspect_err(|_| self.zones = before)
    }

    fn note_zone(&mut self, zone: u16) {
        if self.zones.len() < MAX_ZONES && !self.zones.contains(&zone) {
            self.zones.push(zone);
        }
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::Proto;

    use super::*;
    use crate::netlink::tests::{answered_with, not_found};

    #[test]
    fn a_look_up_by_tuple_searches_only_eight_zones() {
        let (requests, kernel) = answered_with(&(1..=9).map(not_found).collect::<Vec<_>>());
        let mut table = NetlinkTable { events: None, requests, zones: vec![0] };
        (0..9).for_each(|zone| table.note_zone(zone));
        let (src, dst) = ("10.0.0.2:40000".parse().unwrap(), "192.0.2.1:80".parse().unwrap());
        assert_eq!(table.find(Tuple { src, dst, proto: Proto::TCP }).unwrap(), None);
        kernel.set_nonblocking(true).unwrap();
        assert_eq!(std::iter::from_fn(|| kernel.recv(&mut [0; 1024]).ok()).count(), 8);
    }
}
