//! Whom an entry is charged to. Conntrack knows no owners, so that is the one of its addresses that is on this node.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use podwire_model::nat::Translation;
use podwire_model::{Direction, Endpoint};

use super::NatTable;
use crate::fair::Tenant;

/// Far more than a node has. Past it they are forgotten, and the busy ones are soon learnt again.
const MAX_KNOWN: usize = 8192;

#[derive(Default)]
pub(super) struct Locals {
    /// With whether a socket has been seen at each.
    addresses: HashMap<IpAddr, bool>,
    /// The servers that NAT leads to from an address of the node.
    published: HashSet<Endpoint>,
}

impl NatTable {
    pub(crate) fn note_local(&mut self, ip: IpAddr, has_a_socket: bool) {
        if self.locals.addresses.len() >= MAX_KNOWN {
            self.locals.addresses.clear();
        }
        *self.locals.addresses.entry(ip).or_default() |= has_a_socket;
    }

    pub(crate) fn note_published(&mut self, server: Endpoint) {
        if self.locals.published.len() < MAX_KNOWN {
            self.locals.published.insert(server);
        }
    }

    pub(crate) fn is_published(&self, server: Endpoint) -> bool {
        self.locals.published.len() >= MAX_KNOWN || self.locals.published.contains(&server)
    }

    pub(crate) fn has_sockets(&self, ip: IpAddr) -> bool {
        self.locals.addresses.get(&ip) == Some(&true)
    }

    /// With the direction that the connection has for that tenant.
    pub(crate) fn tenant_of(&self, entry: &Translation) -> (Tenant, Direction) {
        let ends = [(entry.key.original.src.ip, Direction::Out), (entry.reply.src.ip, Direction::In)];
        let local = ends.into_iter().find(|(ip, _)| self.locals.addresses.contains_key(ip));
        let dialled = entry.key.original.dst;
        let passing =
            dialled.port.filter(|_| dialled != entry.reply.src).map_or(Tenant::PASSING, Tenant::Port);
        local.map_or((passing, Direction::Forward), |(ip, direction)| (Tenant::Address(ip), direction))
    }
}
