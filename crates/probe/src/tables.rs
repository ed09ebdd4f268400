//! Swaps the halves of the kernel's tables, and empties the one that has gone quiet.

use std::io;

use aya::Ebpf;
use aya::maps::{Array, ArrayOfMaps, Map, MapData, MapError};
use podwire_model::sockets::Readout;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;
use crate::batch::BatchMap;
use crate::layout::{Key, Ledger, RawRow};

type EmptyMap = Array<MapData, u32>;

pub(crate) struct Tables {
    epoch: u32,
    rows_per_half: u32,
    /// Each half's epoch, and the half in use.
    current: Array<MapData, [u32; 3]>,
    fence: (ArrayOfMaps<MapData, EmptyMap>, EmptyMap),
    ledgers: BatchMap<u32, Ledger>,
    page: BatchMap<u32, RawRow>,
    shared: [BatchMap<Key, RawRow>; 2],
}

impl Tables {
    /// Takes the maps, and begins the first epoch.
    pub(crate) fn start(programs: &mut Ebpf, rows_per_half: u32) -> Result<Self, Error> {
        let failed = |error: MapError| Error::new("set up the eBPF epoch", &error);
        let mut take_map = |name| programs.take_map(name).ok_or(MapError::KeyNotFound);
        let current = take_map(".data").and_then(TryInto::try_into).map_err(failed)?;
        let fence = take_map("fence").and_then(TryInto::try_into).map_err(failed)?;
        let mut tables = Self {
            epoch: 0,
            rows_per_half,
            current,
            fence: (fence, EmptyMap::create(1, 0).map_err(failed)?),
            ledgers: take(programs, "ledgers")?,
            page: take(programs, "page")?,
            shared: [take(programs, "shared_even")?, take(programs, "shared_odd")?],
        };
        tables.begin_epoch().map_err(failed)?;
        Ok(tables)
    }

    pub(crate) fn swap_and_drain(&mut self) -> Result<Readout, Error> {
        let quiet_half = self.epoch & 1;
        self.begin_epoch().map_err(|error| Error::new("swap the eBPF tables", &error))?;
        self.drain(quiet_half).map_err(|error| Error::new("read the eBPF tables", &error))
    }

    /// Returns once no program can still be running in the previous epoch.
    fn begin_epoch(&mut self) -> Result<(), MapError> {
        // Zero means "not begun", and the halves must go on alternating.
        let epoch = self.epoch.checked_add(1).unwrap_or(2);
        let (old, new) = (self.epoch & 1, epoch & 1);
        let [even, odd] = if new == 0 { [epoch, self.epoch] } else { [self.epoch, epoch] };
        for half in [old, new] {
            self.current.set(0, [even, odd, half], 0)?;
        }
        self.epoch = epoch;
        self.fence.0.set(0, &self.fence.1, 0)?;
        Ok(())
    }

    fn drain(&self, half: u32) -> io::Result<Readout> {
        let mut readout = Readout::default();
        let (mut rows_used, mut shared_used) = (0, false);
        self.ledgers.drain_array(half, 1, |ledger| {
            rows_used = ledger.rows_used.min(self.rows_per_half);
            shared_used = ledger.shared_used != 0;
            readout.was_full = ledger.refused != 0;
            readout.dns_dropped = ledger.dns_dropped;
            readout.overflow_bytes = ledger.overflow_bytes;
            readout.overflow_packets = ledger.overflow_packets;
        })?;

        let mut keep = |raw: &RawRow| {
            readout.rows.extend(raw.as_row());
            readout.releases.extend(raw.as_release());
            readout.rewrites.extend(raw.as_rewrite());
        };
        self.page.drain_array(half * self.rows_per_half, rows_used, &mut keep)?;
        if shared_used {
            self.shared[half as usize].drain_hash(&mut keep)?;
        }
        readout.rows.sort_by_cached_key(|row| row.first);
        Ok(readout)
    }
}

fn take<K, V>(programs: &mut Ebpf, name: &str) -> Result<BatchMap<K, V>, Error>
where
    K: FromBytes + IntoBytes + Clone,
    V: FromBytes + IntoBytes + Immutable + Clone,
{
    let map = match programs.take_map(name) {
        Some(Map::Array(map) | Map::HashMap(map)) => BatchMap::new(map),
        _ => Err(io::ErrorKind::NotFound.into()),
    };
    map.map_err(|error| Error::new(format!("use the eBPF map {name}"), &error))
}
