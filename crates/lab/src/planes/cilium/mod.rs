//! An imitation of Cilium's eBPF data plane. Its two halves are independent.
//!
//! ```no_run
//! # use podwire_lab::{Attach, Lab};
//! # let Some(lab) = Lab::start() else { return };
//! # let node = lab.node().start();
//! # let web = node.guest("web").start();
//! let _packets = node.cilium().masquerade().notrack().start();
//! let mut sockets = node.balance_sockets(Attach::Links).unwrap();
//! sockets.add_service("10.96.0.80:80".parse().unwrap(), &[web.v4(8080)]);
//! ```

mod packets;
mod snat;
mod sockets;

use std::net::{IpAddr, SocketAddr};

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapError};

pub use self::packets::{Cilium, CiliumBuilder, SnatMaps};
pub use self::sockets::{Attach, SocketBalancer};
use crate::Must;

const MOST_BACKENDS: usize = 4;

/// `struct end` of `bpf/common.h`.
type End = [u8; 20];

fn end(address: SocketAddr) -> End {
    bytes(&[&mapped(address.ip()), &address.port().to_be_bytes(), &[0; 2]])
}

fn mapped(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// A struct's fields, end to end.
fn bytes<const SIZE: usize>(fields: &[&[u8]]) -> [u8; SIZE] {
    fields.concat().try_into().expect("the fields fill the struct")
}

fn map<'a, T: TryFrom<&'a mut Map, Error = MapError>>(loaded: &'a mut Ebpf, name: &str) -> T {
    T::try_from(loaded.map_mut(name).expect("the object has this map")).must(format_args!("open {name}"))
}

fn add_service(loaded: &mut Ebpf, address: SocketAddr, backends: &[SocketAddr]) {
    assert!(backends.len() <= MOST_BACKENDS, "a Service has at most {MOST_BACKENDS} backends");
    let mut ends: Vec<_> = backends.iter().copied().map(end).collect();
    ends.resize(MOST_BACKENDS, End::default());
    let service = bytes(&[ends.as_flattened(), &(backends.len() as u32).to_ne_bytes()]);
    map::<HashMap<_, End, [u8; 84]>>(loaded, "services")
        .insert(end(address), service, 0)
        .must("add a Service");
}
