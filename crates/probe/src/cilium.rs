//! Cilium's masquerade, which happens in tc and leaves nothing in conntrack.
//!
//! Its maps are no stable interface and often have no BTF. So a map is read only if its sizes fit, and an entry
//! is believed only if the one for the other direction leads back.

use std::convert::Infallible;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use aya::maps::{HashMap, Map, MapData};
use podwire_model::nat::{Progress, Source, Translation};
use podwire_model::{Endpoint, Tuple};

/// Where Cilium pins its maps.
pub const CILIUM_PINS: &str = "/sys/fs/bpf/tc/globals";

/// The last byte of a key.
const OUTBOUND: u8 = 0;
const INBOUND: u8 = 1;
/// A value has this much before its address and port.
const VALUE_HEAD: usize = 32;

/// The SNAT maps of both families, as far as they exist.
pub struct CiliumNat {
    ipv4: SnatMap<4, 14, 40>,
    ipv6: SnatMap<16, 38, 56>,
}

impl Default for CiliumNat {
    fn default() -> Self {
        Self { ipv4: SnatMap::new("cilium_snat_v4_external"), ipv6: SnatMap::new("cilium_snat_v6_external") }
    }
}

impl CiliumNat {
    /// Cilium may start later than we do, and makes its maps anew when their size changes.
    pub fn refresh(&mut self) {
        self.ipv4.refresh();
        self.ipv6.refresh();
    }

    /// Whether there is a map to read.
    pub fn is_open(&self) -> bool {
        matches!(self.ipv4.pinned, Some((_, Ok(_)))) || matches!(self.ipv6.pinned, Some((_, Ok(_))))
    }

    /// Why a map that exists is not read.
    pub fn problem(&self) -> Option<&str> {
        self.ipv4.problem().or(self.ipv6.problem())
    }
}

impl Source for CiliumNat {
    type Error = Infallible;

    /// Finds a translation by its outbound tuple alone. The maps tell nothing of a connection's progress.
    fn find(&mut self, tuple: Tuple) -> Result<Option<Translation>, Infallible> {
        let reply =
            if tuple.src.ip.is_ipv4() { self.ipv4.reply_to(tuple) } else { self.ipv6.reply_to(tuple) };
        Ok(reply.map(|reply| Translation {
            key: tuple.into(),
            reply,
            progress: Progress::default(),
            expires_in: Duration::ZERO,
            counts: None,
            started: None,
            stopped: None,
        }))
    }
}

type Entries<const KEY: usize, const VALUE: usize> = HashMap<MapData, [u8; KEY], [u8; VALUE]>;

/// With the sizes of an address, a key and a value.
struct SnatMap<const IP: usize, const KEY: usize, const VALUE: usize> {
    name: &'static str,
    /// The pin's inode, and what came of opening it.
    pinned: Option<(u64, Result<Entries<KEY, VALUE>, String>)>,
}

impl<const IP: usize, const KEY: usize, const VALUE: usize> SnatMap<IP, KEY, VALUE>
where
    IpAddr: From<[u8; IP]>,
{
    fn new(name: &'static str) -> Self {
        Self { name, pinned: None }
    }

    fn refresh(&mut self) {
        let path = Path::new(CILIUM_PINS).join(self.name);
        let inode = fs::metadata(&path).ok().map(|pin| pin.ino());
        if inode != self.pinned.as_ref().map(|(known, _)| *known) {
            let open = || {
                let entries =
                    MapData::from_pin(&path).and_then(Map::from_map_data).and_then(TryInto::try_into);
                entries.map_err(|error| format!("cannot read {}: {error}", path.display()))
            };
            self.pinned = inode.map(|inode| (inode, open()));
        }
    }

    fn problem(&self) -> Option<&str> {
        self.pinned.as_ref()?.1.as_ref().err().map(String::as_str)
    }

    fn reply_to(&self, sent: Tuple) -> Option<Tuple> {
        let reply = Tuple { src: sent.dst, dst: self.get(sent, OUTBOUND)?, proto: sent.proto };
        (self.get(reply, INBOUND)? == sent.src).then_some(reply)
    }

    /// What the node's end of a packet with this header is changed to.
    fn get(&self, header: Tuple, direction: u8) -> Option<Endpoint> {
        let entries = self.pinned.as_ref()?.1.as_ref().ok()?;
        let mut key = Vec::with_capacity(KEY);
        for end in [header.dst, header.src] {
            match end.ip {
                IpAddr::V4(ip) => key.extend(ip.octets()),
                IpAddr::V6(ip) => key.extend(ip.octets()),
            }
        }
        key.extend([header.dst.port?, header.src.port?].into_iter().flat_map(u16::to_be_bytes));
        key.extend([header.proto.number(), direction]);
        let value = entries.get(&key.try_into().ok()?, 0).ok()?;
        let (ip, rest) = value.get(VALUE_HEAD..)?.split_first_chunk::<IP>()?;
        Some(Endpoint::new((*ip).into(), Some(u16::from_be_bytes(*rest.first_chunk()?))))
    }
}
