//! The eBPF programs that count every socket's traffic, and their loader.
//!
//! [`Probe::attach`] hooks a cgroup and all below it. [`Probe::read`] then returns what was counted
//! since the last call, as rows. The programs go when the [`Probe`] or its process does.
//!
//! Internal to podwire: its items may change in any release.

mod batch;
mod dns;
mod error;
mod layout;
mod load;
mod row;
mod tables;

use std::path::Path;

pub use error::Error;
use podwire_model::sockets::{DnsPiece, Readout};

/// The programs, attached to a cgroup.
pub struct Probe {
    tables: tables::Tables,
    dns: dns::DnsRing,
    _programs: aya::Ebpf,
}

impl Probe {
    /// Each of the two kernel tables holds `table_rows` rows between one read and the next.
    pub fn attach(cgroup: &Path, table_rows: u32) -> Result<Self, Error> {
        let mut programs = load::load(table_rows)?;
        let tables = tables::Tables::start(&mut programs, table_rows)?;
        let dns = dns::DnsRing::take(&mut programs)?;
        load::attach(&mut programs, cgroup)?;
        Ok(Self { tables, dns, _programs: programs })
    }

    /// Takes everything counted since the last call. No packet is missed or returned twice.
    pub fn read(&mut self) -> Result<Readout, Error> {
        self.tables.swap_and_drain()
    }

    /// Takes the DNS answers received since the last call. After [`Probe::read`], this has every answer
    /// that led to one of its rows.
    pub fn read_dns(&mut self, each: impl FnMut(DnsPiece<'_>)) {
        self.dns.drain(each);
    }
}
