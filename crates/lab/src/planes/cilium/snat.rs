//! The maps of Cilium's layout, from user space.

use std::net::{IpAddr, SocketAddr};

use aya::Ebpf;
use aya::maps::HashMap;

use super::{SnatMaps, bytes, map};
use crate::{Must, Proto};

pub(super) const NAMES: [&str; 2] = ["cilium_snat_v4_external", "cilium_snat_v6_external"];

/// A packet's source and destination.
type Header = (SocketAddr, SocketAddr);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Outbound = 0,
    Reverse = 1,
}

pub(super) struct Maps<'a> {
    loaded: &'a mut Ebpf,
    has_other_sizes: bool,
}

impl<'a> Maps<'a> {
    pub(super) fn new(loaded: &'a mut Ebpf, kind: SnatMaps) -> Self {
        Self { loaded, has_other_sizes: kind == SnatMaps::OtherSizes }
    }

    pub(super) fn get(&mut self, proto: Proto, header: Header, direction: Direction) -> Option<SocketAddr> {
        self.entry(proto, header, direction, false)
    }

    pub(super) fn remove(&mut self, proto: Proto, header: Header, direction: Direction) {
        self.entry(proto, header, direction, true);
    }

    fn entry(
        &mut self,
        proto: Proto,
        header: Header,
        direction: Direction,
        remove: bool,
    ) -> Option<SocketAddr> {
        let (source, destination) = header;
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let ports = [destination.port().to_be_bytes(), source.port().to_be_bytes()].concat();
        let key =
            [octets(destination), octets(source), ports, vec![protocol(proto), direction as u8]].concat();
        let value = match (source.is_ipv4(), self.has_other_sizes) {
            (true, false) => self.sized::<14, 40>(NAMES[0], &key, remove),
            (true, true) => self.sized::<14, 48>(NAMES[0], &key, remove),
            (false, false) => self.sized::<38, 56>(NAMES[1], &key, remove),
            (false, true) => self.sized::<38, 64>(NAMES[1], &key, remove),
        }?;
        let end = &value[if self.has_other_sizes { 40 } else { 32 }..];
        let (address, port) = match source {
            SocketAddr::V4(_) => (IpAddr::from(bytes::<4>(&[&end[..4]])), &end[4..6]),
            SocketAddr::V6(_) => (IpAddr::from(bytes::<16>(&[&end[..16]])), &end[16..18]),
        };
        Some(SocketAddr::new(address, u16::from_be_bytes(bytes(&[port]))))
    }

    fn sized<const KEY: usize, const VALUE: usize>(
        &mut self,
        name: &str,
        key: &[u8],
        remove: bool,
    ) -> Option<Vec<u8>> {
        let mut entries: HashMap<_, [u8; KEY], [u8; VALUE]> = map(self.loaded, name);
        let key = bytes(&[key]);
        let value = entries.get(&key, 0).ok()?;
        if remove {
            entries.remove(&key).must("delete a mapping");
        }
        Some(value.to_vec())
    }
}

pub(super) fn protocol(proto: Proto) -> u8 {
    if proto == Proto::Tcp { 6 } else { 17 }
}
