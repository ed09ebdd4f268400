//! The table over netlink: events as they come, and exact look-ups.

use std::io;

use podwire_model::Tuple;
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use super::{Changes, Entry, Event, Key, message};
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
    events: Netlink,
    requests: Netlink,
    zones: Vec<u16>,
}

impl NetlinkTable {
    pub(super) fn open() -> Result<Self, Error> {
        let open = || {
            let events = Netlink::open(Some(NETFILTER), GROUP_NEW | GROUP_DESTROY)?;
            events.set_receive_buffer(EVENT_BUFFER)?;
            io::Result::Ok(Self { events, requests: Netlink::open(Some(NETFILTER), 0)?, zones: vec![0] })
        };
        let mut table = open().while_trying_to("subscribe to conntrack over netlink")?;
        let nowhere = (std::net::Ipv4Addr::UNSPECIFIED.into(), 0);
        table.find(Tuple::new(podwire_model::Proto::TCP, nowhere, nowhere))?;
        Ok(table)
    }

    pub(super) fn changes(&mut self) -> Result<Changes, Error> {
        let mut changes = Changes::default();
        while changes.events.len() < MAX_EVENTS {
            match self.events.notifications() {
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

    pub(super) fn get(&mut self, key: &Key) -> Result<Option<Entry>, Error> {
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

    pub(super) fn find(&mut self, tuple: Tuple) -> Result<Option<Entry>, Error> {
        for index in 0..self.zones.len() {
            if let Some(entry) = self.get(&Key { zone: self.zones[index], ..tuple.into() })? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    pub(super) fn list(&mut self) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        self.requests
            .dump(message::GET, &message::ALL_FAMILIES, |reply| entries.extend(message::decode(reply)))
            .while_trying_to("list the conntrack table")?;
        entries.iter().for_each(|entry| self.note_zone(entry.key.zone));
        Ok(entries)
    }

    fn note_zone(&mut self, zone: u16) {
        if self.zones.len() < MAX_ZONES && !self.zones.contains(&zone) {
            self.zones.push(zone);
        }
    }
}
