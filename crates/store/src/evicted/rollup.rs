//! An evicted tenant's totals in one slice, by the hour.
//!
//! Counts go to the hour of their bucket. A connection is counted by its final row alone, in a cell that spans its
//! hours, so it counts once however many slices it lived through.

use std::mem;
use std::net::Ipv4Addr;

use foldhash::HashMap;
use podwire_model::{
    Attribute, Column, Counts, Direction, Endpoint, Field, GroupId, Identity, Kind, Party, PeerNetwork,
    Query, Record, Side, Totals,
};
use serde::{Deserialize, Serialize};

use crate::bucket;
use crate::connection::Span;
use crate::dictionary::Interner;
use crate::row::{Row, number_of};

/// With more cells than this, a level is given up while it is being made.
const MAX_CELLS: usize = 16_384;
/// Above every port.
const NO_PORT: u32 = 1 << 16;

#[derive(Serialize, Deserialize)]
pub(crate) struct Rollup {
    pub(crate) tenant: String,
    pub(crate) detail: Detail,
    /// The lowest of the clients' ports, which no level keeps.
    pub(crate) lowest_port: u32,
    /// In the order of their first rows, so that the same rows always make the same bytes.
    pub(crate) cells: Vec<Cell>,
    /// While it is being made: each cell's place, by its columns.
    #[serde(skip)]
    places: (Interner, HashMap<Vec<Option<i64>>, usize>),
}

/// Stands for the rows that are alike in all that its level keeps.
#[derive(Serialize, Deserialize)]
pub(crate) struct Cell {
    /// It starts and ends with the cell's first and last hour.
    pub(crate) like: Record,
    pub(crate) counts: Counts,
    pub(crate) connections: u64,
}

/// What a rollup tells apart. Each level adds to the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Detail {
    /// The owner's identity, the cluster, the node, the protocol, the direction and the outcome. Of the peer, only
    /// what tells whether its own record counts the same bytes.
    Owners,
    /// The owner's process, the peer, and whether its address is a private one.
    Parties,
    /// The ports of the end that accepted the connection, and the peer's network.
    Ports,
    /// The addresses of both ends, and the host name.
    Addresses,
}

impl Rollup {
    pub(crate) fn new(tenant: String, detail: Detail, lowest_port: Option<u32>, cells: Vec<Cell>) -> Self {
        Self {
            tenant,
            detail,
            lowest_port: lowest_port.unwrap_or(NO_PORT),
            cells,
            places: Default::default(),
        }
    }

    pub(crate) fn add(&mut self, row: &Row) {
        let mut like = row.record.clone();
        let clients = ends(&mut like).filter(|(_, is_client)| *is_client).filter_map(|(end, _)| end.port);
        self.lowest_port = clients.map(u32::from).fold(self.lowest_port, Ord::min);

        let connections =
            u64::from(row.is_final && (like.counts_as_connection() || !is_told_by_addresses(&like)));
        let (counts, hour) = (row.counts(), Span::at(bucket::hour(row.last_seen)));
        let life = Span { earliest: bucket::hour(row.span.earliest), latest: bucket::hour(row.span.latest) };
        let during = |span: Span| Record { start: span.earliest, end: Some(span.latest), ..like.clone() };
        if life == hour {
            self.count(Cell { like: during(hour), counts, connections });
        } else {
            self.count(Cell { like: during(hour), counts, connections: 0 });
            self.count(Cell { like: during(life), counts: Counts::default(), connections });
        }
        while self.cells.len() > MAX_CELLS && self.coarsen() {}
    }

    /// A level that is not much smaller than the rows is not worth its room.
    pub(crate) fn fit_to(&mut self, rows: usize) {
        let most = |detail| if detail == Detail::Parties { (rows / 8).max(256) } else { (rows / 32).max(32) };
        while self.cells.len() > most(self.detail) && self.coarsen() {}
    }

    /// False at the coarsest level.
    pub(crate) fn coarsen(&mut self) -> bool {
        self.detail = match self.detail {
            Detail::Owners => return false,
            Detail::Parties => Detail::Owners,
            Detail::Ports => Detail::Parties,
            Detail::Addresses => Detail::Ports,
        };
        self.places = Default::default();
        mem::take(&mut self.cells).into_iter().for_each(|cell| self.count(cell));
        true
    }

    /// If it cannot tell the groups apart, its sum goes to the overflow. If it cannot apply the filter, it adds nothing.
    pub(crate) fn add_to(&self, totals: &mut Totals, query: &Query) {
        if !self.can_filter(query) || query.measure.is_internal() {
            return;
        }
        let (hours, can_group) = (bucket::align_to_hours(query.window), self.can_group(query));
        for Cell { like, counts, connections } in
            self.cells.iter().filter(|it| Span::of(&it.like).touches(hours))
        {
            let Some(mut counted) = query.count(like) else { continue };
            counted.share.connection |= is_told_by_addresses(like);
            counted.unplaced.take_if(|_| self.detail < Detail::Addresses);
            counted.call.take_if(|_| self.detail < Detail::Addresses);
            if can_group {
                totals.add_many(&counted, *counts, like.start, *connections);
            } else {
                totals.add_to(GroupId::OVERFLOW, counted.share.of(*counts, *connections));
            }
        }
    }

    fn can_filter(&self, query: &Query) -> bool {
        query.filter.clauses().iter().all(|clause| match clause.subject() {
            (Attribute::Proto | Attribute::Direction | Attribute::Outcome, _) => true,
            (Attribute::Port, side) => {
                let is_below_clients =
                    clause.number_ranges().iter().all(|(_, last)| *last < self.lowest_port);
                self.detail >= Detail::Ports && (side == Side::To || is_below_clients)
            }
            (Attribute::Ip | Attribute::Fqdn, _) => self.detail >= Detail::Addresses,
            (Attribute::Pid | Attribute::Sni | Attribute::DnsError, _) => false,
            (attribute, _) if attribute.is_of_the_whole_life() => false,
            // These match either end.
            _ => self.detail >= Detail::Parties,
        })
    }

    fn can_group(&self, query: &Query) -> bool {
        let is_kept = |field| match field {
            Field::Namespace
            | Field::Workload
            | Field::Pod
            | Field::Container
            | Field::Unit
            | Field::Kind => true,
            Field::Node | Field::Zone | Field::Region | Field::Profile => true,
            Field::Proto | Field::Direction | Field::Outcome => true,
            Field::Port | Field::PeerNetwork => self.detail >= Detail::Ports,
            Field::LocalIp | Field::RemoteIp | Field::Peer | Field::Dns => self.detail >= Detail::Addresses,
            Field::Pid | Field::Sni | Field::EndedBy | Field::DnsQuery | Field::DnsError | Field::Host => {
                false
            }
            _ => self.detail >= Detail::Parties,
        };
        let by = query.group_by.iter();
        by.clone()
            .flat_map(|by| by.fields())
            .chain(query.distinct.iter().map(|which| which.field()))
            .all(is_kept)
    }

    fn count(&mut self, Cell { mut like, counts, connections }: Cell) {
        if !like.adds_to_totals() || counts == Counts::default() && connections == 0 {
            return;
        }
        // Then only the number of owners makes more of them.
        if self.detail == Detail::Owners && self.cells.len() >= MAX_CELLS {
            let nobody = Party::new(Identity::of_kind(Kind::Unknown).into());
            like.peer = Party { watched: like.peer.watched, ..nobody };
        }
        let (like, (names, places)) = (self.detail.reduce(like), &mut self.places);
        let values = Column::ALL.iter().map(|column| column.get(&like));
        let key = values.map(|value| number_of(&value).or_else(|| Some(names.code(&value).into()))).collect();
        let place = *places.entry(key).or_insert(self.cells.len());
        match self.cells.get_mut(place) {
            Some(cell) => {
                cell.counts += counts;
                cell.connections += connections;
            }
            None => self.cells.push(Cell { like, counts, connections }),
        }
    }
}

impl Detail {
    /// What this level keeps of `record`.
    fn reduce(self, mut record: Record) -> Record {
        let peer_address = match (self, record.peer_network()) {
            (Self::Addresses, _) => record.true_remote().ip,
            (Self::Ports, Some(PeerNetwork::Address(ip))) => ip,
            (Self::Ports | Self::Parties, _) => record.typical_peer_address(),
            (Self::Owners, _) => Ipv4Addr::UNSPECIFIED.into(),
        };
        for (end, is_client) in ends(&mut record) {
            end.port = end.port.filter(|_| self >= Self::Ports && !is_client);
            if self < Self::Addresses {
                end.ip = Ipv4Addr::UNSPECIFIED.into();
            }
        }
        if self < Self::Ports {
            (record.outside, record.backend, record.origin) = (None, None, None);
        }
        record.backend.as_mut().or(record.origin.as_mut()).unwrap_or(&mut record.remote).ip = peer_address;
        if self < Self::Parties {
            let Identity { kind, ref namespace, served_by_pods, .. } = *record.peer.identity;
            let kept = Identity { namespace: namespace.clone(), served_by_pods, ..Identity::of_kind(kind) };
            record.peer.identity = kept.into();
            (record.owner.process, record.peer.process) = (None, None);
            (record.owner.program, record.peer.program) = Default::default();
        }
        let Record { start, end, cluster, node, proto, direction, outcome, owner, peer, .. } = record;
        let Record { local, remote, outside, backend, origin, dns, tunnel, summary, .. } = record;
        let (owner, peer) = (Party { pid: None, ..owner }, Party { pid: None, ..peer });
        let dns = dns.filter(|_| self == Self::Addresses);
        let kept =
            Record { start, end, cluster, proto, direction, outcome, ..Record::between(node, owner, peer) };
        Record { local, remote, outside, backend, origin, dns, tunnel, summary, ..kept }
    }
}

/// Whether it takes both addresses to tell which end's record counts the connection. A cell has only those that do.
fn is_told_by_addresses(record: &Record) -> bool {
    record.direction == Direction::Unknown && record.peer.watched
}

/// Each with whether it belongs to the side that began the connection, or may do so.
fn ends(record: &mut Record) -> impl Iterator<Item = (&mut Endpoint, bool)> {
    let Record { local, outside, remote, backend, origin, direction, .. } = record;
    let (we_began, they_began) =
        (*direction != Direction::In, matches!(direction, Direction::In | Direction::Unknown));
    let ours = [Some(local), outside.as_mut()].into_iter().flatten().map(move |end| (end, we_began));
    ours.chain(
        [Some(remote), backend.as_mut(), origin.as_mut()]
            .into_iter()
            .flatten()
            .map(move |end| (end, they_began)),
    )
}

#[cfg(test)]
mod tests {
    use podwire_model::Reach;

    use super::*;

    #[test]
    fn every_level_leaves_to_the_peer_what_the_peer_sent() {
        let pod = |name| {
            Party::new(Identity { namespace: Some("shop".into()), ..Identity::named(Kind::Pod, name) }.into())
        };
        let counts = Some(Counts { tx_bytes: 100, rx_bytes: 5000, ..Counts::default() });
        let service = Identity { served_by_pods: true, ..Identity::named(Kind::Service, "api") };
        let peers = [
            Party { node: Some("there".into()), ..pod("db") },
            Party { watched: true, ..pod("cache") },
            Party::new(service.into()),
        ];
        let mut rollup = Rollup::new("shop".into(), Detail::Addresses, None, Vec::new());
        for peer in peers {
            let record = Record {
                counts,
                direction: Direction::Out,
                outcome: podwire_model::Outcome::Established,
                ..Record::between("here".into(), pod("cart"), peer)
            };
            rollup.add(&Row { record, is_final: true, ..Row::blank() });
        }
        let bytes = |rollup: &Rollup, nodes: &[&str]| {
            let query = Query { reach: Reach::from_iter(nodes.iter().copied()), ..Query::default() };
            let mut totals = Totals::new(&query);
            rollup.add_to(&mut totals, &query);
            totals.finish().map(|total| total.sum.bytes).sum::<u64>()
        };
        while rollup.coarsen() {
            assert_eq!([bytes(&rollup, &["here", "there"]), bytes(&rollup, &["here"])], [300, 10_300]);
        }
    }
}
