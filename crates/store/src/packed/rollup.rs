//! A tenant's totals in one slice, by the hour, in up to four levels of detail.
//!
//! A rollup is a block of *cells*. A cell is a row that stands for many: its record has only what the
//! level keeps, its times are whole hours, its counts are already counted once, and its id is its
//! number of connections. Counts go to the hour of their bucket. A connection is counted by its final
//! row alone, in a cell that spans its hours, so it counts once however many slices it lived through.

use std::collections::HashMap;
use std::mem;
use std::net::Ipv4Addr;
use std::sync::Arc;

use podwire_model::{
    Attribute, Counts, Direction, Endpoint, Field, Filter, FlowId, GroupBy, Identity, Kind, Party,
    PeerNetwork, Record, Side, Sum,
};
use rusqlite::{Connection as Db, Result};

use super::block::{BlockWriter, ends, ends_mut};
use crate::bucket;
use crate::connection::Span;
use crate::error::malformed;
use crate::names::{Interner, Numbers};
use crate::row::{self, Row};

/// With more cells than this, a level is given up while it is being made.
const MAX_CELLS: usize = 16_384;
/// Above every port.
const NO_PORT: u32 = 1 << 16;

/// What a rollup tells apart. Each level adds to the one before. Their numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detail {
    /// The owner's identity, the cluster, the node, the protocol, the direction and the outcome.
    Owners = 0,
    /// The owner's process, the peer, and whether its address is a private one.
    Parties = 1,
    /// The ports of the end that accepted the connection, and the peer's network.
    Ports = 2,
    /// The addresses of both ends, and the host name.
    Addresses = 3,
}

impl Detail {
    const ALL: [Self; 4] = [Self::Owners, Self::Parties, Self::Ports, Self::Addresses];

    pub(crate) fn numbered(number: u8) -> Result<Self> {
        Self::ALL.get(usize::from(number)).copied().ok_or_else(|| malformed("rollup"))
    }

    fn coarser(self) -> Option<Self> {
        Self::ALL.into_iter().rfind(|other| *other < self)
    }

    /// A level that is not much smaller than the rows is not worth its room.
    fn is_worth_keeping(self, cells: usize, rows: usize) -> bool {
        match self {
            Self::Owners => true,
            Self::Parties => cells <= (rows / 8).max(256),
            Self::Ports | Self::Addresses => cells <= (rows / 32).max(32),
        }
    }

    /// Leaves out of `record` what this level does not keep.
    fn reduce(self, record: &mut Record) {
        let peer_address = match (self, record.peer_network()) {
            (Self::Addresses, _) => record.true_remote().ip,
            (Self::Ports, Some(PeerNetwork::Address(ip))) => ip,
            (Self::Ports | Self::Parties, _) => record.typical_peer_address(),
            (Self::Owners, _) => Ipv4Addr::UNSPECIFIED.into(),
        };
        let clients = client_ends(record.direction);
        for (end, is_client) in ends_mut(record).into_iter().zip(clients) {
            let Some(end) = end else { continue };
            end.port = end.port.filter(|_| self >= Self::Ports && !is_client);
            if self < Self::Addresses {
                end.ip = Ipv4Addr::UNSPECIFIED.into();
            }
        }
        record.dns.take_if(|_| self < Self::Addresses);
        if self < Self::Ports {
            (record.outside, record.backend, record.origin) = (None, None, None);
        }
        record.backend.as_mut().or(record.origin.as_mut()).unwrap_or(&mut record.remote).ip = peer_address;
        if self < Self::Parties {
            thread_local!(static NOBODY: Arc<Identity> = Arc::new(Identity::of_kind(Kind::Unknown)));
            record.owner = Party::new(record.owner.identity.clone());
            record.peer = Party::new(NOBODY.with(Arc::clone));
        }
        (record.owner.pid, record.peer.pid) = (None, None);
        (record.unresolved, record.peer_unresolved) = (false, false);
        (record.outside_unknown, record.backend_unknown) = (false, false);
    }
}

/// Which of a record's [`ends`] belong to the side that began it, or may do so.
fn client_ends(direction: Direction) -> [bool; 5] {
    let (ours, theirs) =
        (direction != Direction::In, matches!(direction, Direction::In | Direction::Unknown));
    [ours, ours, theirs, theirs, theirs]
}

/// What a filter or a grouping asks of a rollup.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// `None` if only rows will do.
    detail: Option<Detail>,
    /// The highest port that it looks for at a client's end.
    client_port: Option<u32>,
}

impl Needs {
    pub(crate) const ROWS: Self = Self { detail: None, client_port: None };

    pub(crate) fn of_filter(filter: &Filter) -> Self {
        let details = filter.conditions().map(|condition| match condition.subject().0 {
            Attribute::Proto | Attribute::Direction | Attribute::Outcome => Some(Detail::Owners),
            // These match either end.
            Attribute::Namespace | Attribute::Pod | Attribute::Label | Attribute::Container => {
                Some(Detail::Parties)
            }
            Attribute::Process | Attribute::Unit | Attribute::Kind | Attribute::Node => Some(Detail::Parties),
            Attribute::Workload | Attribute::Service => Some(Detail::Parties),
            Attribute::Port => Some(Detail::Ports),
            Attribute::Ip | Attribute::Fqdn => Some(Detail::Addresses),
            // A pid, and whatever else no level is known to keep.
            _ => None,
        });
        let ports = filter
            .conditions()
            .filter(|each| matches!(each.subject(), (Attribute::Port, Side::Either | Side::From)));
        Self {
            detail: finest(details),
            client_port: ports.map(|port| port.value().parse().unwrap_or(NO_PORT)).max(),
        }
    }

    pub(crate) fn of_grouping(by: &GroupBy) -> Self {
        let details = by.fields().map(|field| match field {
            Field::Namespace | Field::Pod | Field::Container | Field::Unit | Field::Kind => {
                Some(Detail::Owners)
            }
            Field::Node | Field::Proto | Field::Direction | Field::Outcome => Some(Detail::Owners),
            Field::Workload | Field::Zone | Field::Region | Field::Profile => Some(Detail::Owners),
            // An owner that is a bare process goes by the process's name.
            Field::Owner | Field::Process => Some(Detail::Parties),
            Field::PeerKind | Field::PeerNamespace | Field::PeerPod | Field::PeerEndpoints => {
                Some(Detail::Parties)
            }
            Field::PeerWorkload | Field::PeerNode | Field::PeerZone | Field::PeerRegion => {
                Some(Detail::Parties)
            }
            Field::Service | Field::OwnerNode | Field::Locality | Field::PeerProfile => Some(Detail::Parties),
            Field::Port | Field::PeerNetwork => Some(Detail::Ports),
            Field::LocalIp | Field::RemoteIp | Field::Peer | Field::Dns => Some(Detail::Addresses),
            _ => None,
        });
        let sides = (!by.names_an_end()).then_some(Some(Detail::Parties));
        Self { detail: finest(details.chain(sides)), client_port: None }
    }

    pub(crate) fn are_met(self, detail: Detail, lowest_port: u32) -> bool {
        self.detail.is_some_and(|needed| needed <= detail)
            && self.client_port.is_none_or(|port| port < lowest_port)
    }
}

fn finest(mut details: impl Iterator<Item = Option<Detail>>) -> Option<Detail> {
    details.try_fold(Detail::Owners, |finest, detail| Some(finest.max(detail?)))
}

pub(crate) fn sum_of(cell: &Row) -> Sum {
    Sum::new(cell.in_bucket, cell.record.id.0)
}

/// Names, flags, ends, host name and hours.
type CellKey = (Numbers, i64, [Option<Endpoint>; 5], Option<Arc<str>>, Span);

/// Adds one tenant's rows up, at the finest level that stays within bounds.
pub(crate) struct RollupBuilder {
    detail: Detail,
    /// In the order of their first rows, so that the same rows always make the same bytes.
    cells: Vec<(Row, Numbers)>,
    places: HashMap<CellKey, usize>,
    rows: usize,
    lowest_port: u32,
}

impl RollupBuilder {
    pub(crate) fn new() -> Self {
        Self {
            detail: Detail::Addresses,
            cells: Vec::new(),
            places: HashMap::new(),
            rows: 0,
            lowest_port: NO_PORT,
        }
    }

    pub(crate) fn add(&mut self, row: &Row, db: &Db, names: &mut Interner) -> Result<()> {
        self.rows += 1;
        let (counts, connections) = row::counted_once(&row.record, row.in_bucket, row.is_final);
        let clients = ends(&row.record).into_iter().zip(client_ends(row.record.direction));
        let ports = clients.filter_map(|(end, is_client)| end.filter(|_| is_client)?.port);
        self.lowest_port = ports.map(u32::from).fold(self.lowest_port, Ord::min);

        let hour = Span::at(bucket::hour(row.last_seen));
        let life = Span { earliest: bucket::hour(row.span.earliest), latest: bucket::hour(row.span.latest) };
        if life == hour {
            self.count(&row.record, (hour, counts, connections), db, names)?;
        } else {
            self.count(&row.record, (hour, counts, 0), db, names)?;
            self.count(&row.record, (life, Counts::default(), connections), db, names)?;
        }
        while self.cells.len() > MAX_CELLS && self.coarsen(db, names)? {}
        Ok(())
    }

    pub(crate) fn store(mut self, tenant: &str, db: &Db, names: &mut Interner) -> Result<()> {
        let mut insert = db.prepare_cached("INSERT INTO rollups VALUES (?, ?, ?, ?)")?;
        loop {
            if self.detail.is_worth_keeping(self.cells.len(), self.rows) {
                let mut block = BlockWriter::default();
                self.cells.iter().for_each(|(cell, numbers)| block.push(cell, *numbers, names));
                insert.execute((tenant, self.detail as u8, self.lowest_port, block.finish()))?;
            }
            if !self.coarsen(db, names)? {
                return Ok(());
            }
        }
    }

    /// False at the coarsest level, which the number of owners bounds.
    fn coarsen(&mut self, db: &Db, names: &mut Interner) -> Result<bool> {
        let Some(coarser) = self.detail.coarser() else { return Ok(false) };
        self.detail = coarser;
        self.places.clear();
        for (cell, _) in mem::take(&mut self.cells) {
            self.count(&cell.record, (cell.span, cell.in_bucket, cell.record.id.0), db, names)?;
        }
        Ok(true)
    }

    fn count(
        &mut self,
        like: &Record,
        what: (Span, Counts, u64),
        db: &Db,
        names: &mut Interner,
    ) -> Result<()> {
        let (span, counts, connections) = what;
        if counts == Counts::default() && connections == 0 {
            return Ok(());
        }
        let (start, end) = (span.earliest, Some(span.latest));
        let mut record = Record { id: FlowId(0), start, end, counts: None, ..like.clone() };
        self.detail.reduce(&mut record);
        let numbers = names.numbers(db, &record)?;
        let key = (numbers, row::flags(&record, true), ends(&record), record.dns.clone(), span);
        let place = *self.places.entry(key).or_insert_with(|| {
            let in_bucket = Counts::default();
            self.cells.push((
                Row { seq: 0, record, last_seen: span.latest, in_bucket, is_final: true, span },
                numbers,
            ));
            self.cells.len() - 1
        });
        let (cell, _) = &mut self.cells[place];
        cell.in_bucket += counts;
        cell.record.id.0 += connections;
        Ok(())
    }
}
