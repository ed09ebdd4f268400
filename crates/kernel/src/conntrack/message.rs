//! ctnetlink's messages. The constants are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{Counts, Proto, Tuple};

use super::{Key, Progress, Translation};
use crate::netlink::{attribute, attributes, family, field, ip_address, put, put_nested};

pub(super) const NEW: u16 = 0x100;
pub(super) const GET: u16 = 0x101;
pub(super) const DELETE: u16 = 0x102;

/// An `nfgenmsg` that asks for every address family.
pub(super) const ALL_FAMILIES: [u8; 4] = [0; 4];

const TUPLE_ORIG: u16 = 1;
pub(super) const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOINFO: u16 = 4;
const TIMEOUT: u16 = 7;
const COUNTERS_ORIG: u16 = 9;
const COUNTERS_REPLY: u16 = 10;
const ZONE: u16 = 18;
const TIMESTAMP: u16 = 20;

const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const IP_V4_SRC: u16 = 1;
const IP_V4_DST: u16 = 2;
const IP_V6_SRC: u16 = 3;
const IP_V6_DST: u16 = 4;
const PROTO_NUM: u16 = 1;
const PROTO_SRC_PORT: u16 = 2;
const PROTO_DST_PORT: u16 = 3;
/// The type and the code follow each of these.
const PROTO_ICMP_ID: u16 = 4;
const PROTO_ICMPV6_ID: u16 = 7;

const PROTOINFO_TCP: u16 = 1;
const PROTOINFO_TCP_STATE: u16 = 1;
const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;
const COUNTERS_PACKETS: u16 = 1;
const COUNTERS_BYTES: u16 = 2;
const TIMESTAMP_START: u16 = 1;
const TIMESTAMP_STOP: u16 = 2;
const STATUS_SEEN_REPLY: u32 = 1 << 1;
const STATUS_ASSURED: u32 = 1 << 2;
const STATUS_OFFLOAD: u32 = 1 << 14;

const IPPROTO_ICMPV6: u8 = 58;

/// The body of a request for one entry. The kernel matches the tuple in either direction.
pub(super) fn encode_get(key: &Key) -> Vec<u8> {
    let Tuple { src, dst, proto } = key.original;
    let mut request = Vec::with_capacity(128);
    request.extend([family(src.ip), 0, 0, 0]);
    put_nested(&mut request, TUPLE_ORIG, |tuple| {
        put_nested(tuple, TUPLE_IP, |ips| {
            put_address(ips, src.ip, IP_V4_SRC, IP_V6_SRC);
            put_address(ips, dst.ip, IP_V4_DST, IP_V6_DST);
        });
        put_nested(tuple, TUPLE_PROTO, |transport| {
            let [first, second] = key.selector;
            if proto == Proto::ICMP {
                let (number, id) = if src.ip.is_ipv4() {
                    (proto.number(), PROTO_ICMP_ID)
                } else {
                    (IPPROTO_ICMPV6, PROTO_ICMPV6_ID)
                };
                let [kind, code] = second.to_be_bytes();
                put(transport, PROTO_NUM, &[number]);
                put(transport, id, &first.to_be_bytes());
                put(transport, id + 1, &[kind]);
                put(transport, id + 2, &[code]);
            } else {
                put(transport, PROTO_NUM, &[proto.number()]);
                put(transport, PROTO_SRC_PORT, &src.port.unwrap_or(first).to_be_bytes());
                put(transport, PROTO_DST_PORT, &dst.port.unwrap_or(second).to_be_bytes());
            }
        });
    });
    // A kernel without zones refuses the attribute, whatever its value.
    if key.zone != 0 {
        put(&mut request, ZONE, &key.zone.to_be_bytes());
    }
    request
}

fn put_address(request: &mut Vec<u8>, address: IpAddr, v4: u16, v6: u16) {
    match address {
        IpAddr::V4(address) => put(request, v4, &address.octets()),
        IpAddr::V6(address) => put(request, v6, &address.octets()),
    }
}

pub(super) fn decode(payload: &[u8]) -> Option<Translation> {
    let (mut key, mut reply, mut zone, mut sent, mut received, mut started, mut stopped) = Default::default();
    let (mut progress, mut expires_in) = (Progress::default(), Duration::ZERO);
    for (kind, value) in attributes(payload, ALL_FAMILIES.len()) {
        match kind {
            TUPLE_ORIG => key = decode_tuple(value),
            TUPLE_REPLY => reply = decode_tuple(value),
            ZONE => zone = be16(value),
            COUNTERS_ORIG => sent = be64(value, COUNTERS_BYTES).zip(be64(value, COUNTERS_PACKETS)),
            COUNTERS_REPLY => received = be64(value, COUNTERS_BYTES).zip(be64(value, COUNTERS_PACKETS)),
            TIMESTAMP => {
                let time = |kind| be64(value, kind).filter(|nanos| *nanos != 0).map(Duration::from_nanos);
                (started, stopped) = (time(TIMESTAMP_START), time(TIMESTAMP_STOP));
            }
            TIMEOUT => expires_in = Duration::from_secs(u32::from_be_bytes(field(value, 0)?).into()),
            STATUS => {
                let status = u32::from_be_bytes(field(value, 0)?);
                progress.answered = status & STATUS_SEEN_REPLY != 0;
                progress.assured = status & STATUS_ASSURED != 0;
                progress.offloaded = status & STATUS_OFFLOAD != 0;
            }
            PROTOINFO => {
                let state =
                    attribute(value, PROTOINFO_TCP).and_then(|tcp| attribute(tcp, PROTOINFO_TCP_STATE));
                progress.closed = matches!(state, Some([TCP_TIME_WAIT | TCP_CLOSE]));
            }
            _ => {}
        }
    }
    let key = key?;
    let counts = sent.zip(received).map(|((tx_bytes, tx_packets), (rx_bytes, rx_packets))| Counts {
        tx_bytes,
        rx_bytes,
        tx_packets,
        rx_packets,
        retransmits: 0,
    });
    Some(Translation {
        key: Key { zone: zone.unwrap_or(key.zone), ..key },
        reply: reply?.original,
        progress,
        expires_in,
        counts,
        started,
        stopped,
    })
}

fn decode_tuple(tuple: &[u8]) -> Option<Key> {
    let (ips, transport) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTO)?);
    let address = |v4, v6| ip_address(attribute(ips, v4).or_else(|| attribute(ips, v6))?);
    let number = *attribute(transport, PROTO_NUM)?.first()?;
    let proto = Proto::from_number(number);
    let short = |kind| attribute(transport, kind).and_then(be16).unwrap_or(0);
    let byte = |kind| attribute(transport, kind).and_then(|value| value.first().copied()).unwrap_or(0);
    let [first, second] = if proto == Proto::ICMP {
        let id = if number == IPPROTO_ICMPV6 { PROTO_ICMPV6_ID } else { PROTO_ICMP_ID };
        [short(id), u16::from_be_bytes([byte(id + 1), byte(id + 2)])]
    } else {
        [short(PROTO_SRC_PORT), short(PROTO_DST_PORT)]
    };
    Some(Key {
        original: Tuple::new(
            proto,
            (address(IP_V4_SRC, IP_V6_SRC)?, first),
            (address(IP_V4_DST, IP_V6_DST)?, second),
        ),
        // A zone that applies to one direction only is given inside that direction's tuple.
        zone: attribute(tuple, TUPLE_ZONE).and_then(be16).unwrap_or(0),
        selector: if proto.has_ports() { [0; 2] } else { [first, second] },
    })
}

fn be16(value: &[u8]) -> Option<u16> {
    field(value, 0).map(u16::from_be_bytes)
}

fn be64(nest: &[u8], kind: u16) -> Option<u64> {
    field(attribute(nest, kind)?, 0).map(u64::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn key() -> Key {
        let original =
            Tuple::new(Proto::TCP, ("fd00::2".parse().unwrap(), 40000), ("2001:db8::1".parse().unwrap(), 80));
        Key { zone: 7, ..original.into() }
    }

    /// A request has the shape of a reply, less the second tuple.
    fn message() -> Vec<u8> {
        let mut message = encode_get(&key());
        let reply = encode_get(&key().original.reversed().into());
        put(&mut message, TUPLE_REPLY, attribute(&reply[4..], TUPLE_ORIG).unwrap());
        message
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_message_cut_short_is_never_misread(length in 0..message().len()) {
            prop_assert_eq!(decode(&message()).map(|entry| entry.key), Some(key()));
            prop_assert_eq!(decode(&message()[..length]), None);
        }

        #[test]
        fn one_damaged_byte_spares_the_other_tuple(at in 4..76_usize, byte: u8) {
            let mut damaged = message();
            damaged[at] = byte;
            if let Some(entry) = decode(&damaged) {
                prop_assert_eq!(entry.reply, key().original.reversed());
            }
        }
    }
}
