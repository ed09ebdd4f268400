//! The eBPF programs that count every socket's traffic, their loader, and the reader of Cilium's maps.
//!
//! [`Probe::attach`] hooks a cgroup and all below it. [`Probe::read`] then returns what was counted
//! since the last call, as rows. The programs go when the [`Probe`] or its process does.
//!
//! Internal to podwire: its items may change in any release.

mod batch;
mod cilium;
mod error;
mod executables;
mod hooks;
mod layout;
mod load;
mod pieces;
mod row;
mod tables;
mod wire;
mod worker;

use std::path::Path;
use std::sync::Arc;

pub use cilium::{CILIUM_PINS, CiliumNat};
pub use error::Error;
pub use hooks::MissingHook;
use parking_lot::Mutex;
use podwire_model::sockets::{Piece, Readout};

const PACKET_HOOKS: [&str; 2] = ["pw_ingress", "pw_egress"];
const CREATE_HOOK: &str = "pw_create";

/// The programs, attached to a cgroup.
pub struct Probe {
    tables: tables::Tables,
    rings: pieces::Rings,
    executables: executables::Executables,
    wire: wire::Wire,
    hooks: hooks::Hooks,
    create_hook: Result<load::Link, Error>,
    _packet_hooks: [load::Link; 2],
}

impl Probe {
    /// `root` is the cgroup2 `mount`, or a cgroup below it. Each of the two kernel tables holds `table_rows`
    /// rows between one read and the next.
    ///
    /// Only the hooks on packets are needed. Any other that fails is among the [`Probe::missing_hooks`].
    pub fn attach(root: &Path, mount: &Path, table_rows: u32) -> Result<Self, Error> {
        let mut programs = load::create_maps(table_rows)?;
        let tables = tables::Tables::start(&mut programs, table_rows)?;
        let rings = pieces::Rings::take(&mut programs)?;
        let executables = executables::Executables::watch(&mut programs)?;
        PACKET_HOOKS.iter().try_for_each(|name| load::load(&mut programs, name))?;
        // The hooks that sign sockets come first, so that no new socket sends a packet unsigned.
        let create_hook = load::load(&mut programs, CREATE_HOOK)
            .and_then(|()| load::attach(&mut programs, CREATE_HOOK, root));
        let programs = Arc::new(Mutex::new(programs));
        let hooks = hooks::Hooks::attach(programs.clone(), root, mount)?;
        let [ingress, egress] = PACKET_HOOKS.map(|name| load::attach(&mut programs.lock(), name, root));
        let _packet_hooks = [ingress?, egress?];
        Ok(Self {
            tables,
            rings,
            executables,
            wire: wire::Wire::start(&programs)?,
            hooks,
            create_hook,
            _packet_hooks,
        })
    }

    /// Takes everything counted since the last call. No packet is missed or returned twice.
    pub fn read(&mut self) -> Result<Readout, Error> {
        let readout = self.tables.swap_and_drain()?;
        Ok(Readout {
            executables: self.executables.of(&readout.rows),
            sightings: self.wire.drain(),
            saw_every_packet: self.wire.saw_everything(),
            ..readout
        })
    }

    /// Takes the DNS answers and the hellos since the last call. After [`Probe::read`], this has all those that
    /// belong or led to one of its rows.
    pub fn read_pieces(&mut self, each: impl FnMut(Piece<'_>)) {
        self.rings.drain(each);
    }

    pub fn missing_hooks(&self) -> Vec<MissingHook> {
        let create = self.create_hook.as_ref().err().map(|error| MissingHook {
            problem: error.to_string(),
            cost: "a socket has no process until it connects, accepts or addresses a datagram",
        });
        create.into_iter().chain(self.hooks.missing()).collect()
    }

    /// Why the wire is not being checked.
    pub fn wire_problem(&self) -> Option<String> {
        self.wire.problem()
    }
}
