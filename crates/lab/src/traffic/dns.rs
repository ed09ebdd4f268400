//! Just enough of RFC 1035 for a workload to learn an address by its name.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use socket2::Type;

use super::program::bind;
use super::protocol::Listen;
use crate::patience;

const A: u8 = 1;
const AAAA: u8 = 28;

pub(super) fn look_up(resolver: SocketAddr, name: &str) -> io::Result<()> {
    let labels = name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    let header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let end = [0, 0, record_type(resolver.ip()), 0, 1];
    let question: Vec<_> = header.into_iter().chain(labels).chain(end).collect();

    let socket = UdpSocket::from(bind(Listen::Dual(0), Type::DGRAM)?);
    socket.set_read_timeout(Some(patience()))?;
    socket.send_to(&question, resolver)?;
    socket.recv(&mut [0; 512]).map(drop)
}

/// The answer to a question of [`look_up`], with those of `addresses` that are of the type asked for.
pub(super) fn answer(question: &[u8], addresses: &[IpAddr]) -> Vec<u8> {
    let wanted = question[question.len() - 3];
    let mut message = question.to_vec();
    message[2..4].copy_from_slice(&[0x81, 0x80]);
    for address in addresses.iter().filter(|address| record_type(**address) == wanted) {
        let octets = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        message[7] += 1;
        // A pointer to the question's name, the type, the class IN, a TTL of 30 s, and the length.
        message.extend([0xc0, 12, 0, wanted, 0, 1, 0, 0, 0, 30, 0, octets.len() as u8]);
        message.extend(octets);
    }
    message
}

fn record_type(address: IpAddr) -> u8 {
    if address.is_ipv4() { A } else { AAAA }
}
