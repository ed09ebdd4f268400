//! The templates, and a row as their records. Elements are IANA's, as `[number, length]`.

use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{Direction, Endpoint, Proto, Query, Record, Share, Timestamp};
use podwire_store::Sealed;

const FIRST_ID: u16 = 256;
const VARIABLE: u16 = u16::MAX;
/// What fits the short form of a variable length.
const MAX_NAME_BYTES: usize = 254;
const ICMP_V6: u8 = 58;

/// Values of `flowEndReason`.
const IDLE_TIMEOUT: u8 = 1;
const ACTIVE_TIMEOUT: u8 = 2;
const END_DETECTED: u8 = 3;
/// Values of `natEvent`, to create and to delete. The RFC has none for NAT66, so that gets the two
/// older ones, which name no family.
const NAT44_SESSION: [u8; 2] = [4, 5];
const NAT_TRANSLATION: [u8; 2] = [1, 2];

#[derive(Clone, Copy)]
pub(super) struct Template {
    is_event: bool,
    is_v6: bool,
}

impl Template {
    /// In the order of their indexes.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..4).map(|index| Self { is_event: index & 2 != 0, is_v6: index & 1 != 0 })
    }

    pub(super) fn index(self) -> usize {
        usize::from(self.is_event) * 2 + usize::from(self.is_v6)
    }

    pub(super) fn id(self) -> u16 {
        FIRST_ID + self.index() as u16
    }

    pub(super) fn fields(self) -> Vec<[u16; 2]> {
        // flowStartMilliseconds, flowEndMilliseconds, flowId and protocolIdentifier.
        let common = [[152, 8], [153, 8], [148, 8], [4, 1]];
        // The source and the destination, and both after NAT, each with its port.
        let (addresses, length) = if self.is_v6 { ([27, 28, 281, 282], 16) } else { ([8, 12, 225, 226], 4) };
        let ends =
            addresses.into_iter().zip([7, 11, 227, 228]).flat_map(|(ip, port)| [[ip, length], [port, 2]]);
        // observationTimeMilliseconds and natEvent; or octetDeltaCount, packetDeltaCount, flowDirection and flowEndReason.
        let own: &[_] =
            if self.is_event { &[[323, 8], [230, 1]] } else { &[[1, 8], [2, 8], [61, 1], [136, 1]] };
        // Last comes userName.
        common.into_iter().chain(ends).chain(own.iter().copied()).chain([[371, VARIABLE]]).collect()
    }
}

/// A flow record for each direction that this node counts, and the events of a connection through NAT.
pub(super) fn of(row: &Sealed, each: &mut dyn FnMut(Template, &[u8])) {
    let (interval, record) = (&row.interval, &row.interval.record);
    let outward = [record.local, record.remote, record.seen_as(), record.true_remote()];
    let inward = [record.true_remote(), record.seen_as(), record.remote, record.local];
    let is_v6 = outward.iter().any(|end| end.ip.is_ipv6());
    let name = record.owner.full_name().unwrap_or_default();
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    let mut bytes = Vec::with_capacity(256);
    let mut emit = |is_event, times: [Timestamp; 2], ends: [Endpoint; 4], own: &[&[u8]]| {
        bytes.clear();
        put_common(&mut bytes, record, times, ends, is_v6);
        own.iter().for_each(|field| bytes.extend(*field));
        bytes.push(name.len() as u8);
        bytes.extend(name.as_bytes());
        each(Template { is_event, is_v6 }, &bytes);
    };

    let times = [interval.from, (interval.to - Duration::from_millis(1)).max(interval.from)];
    let is_inbound = record.direction == Direction::In;
    let share = Query::of_every_node().count(record).map(|counted| counted.share).unwrap_or_default();
    // These records are in the name of the hop, even where it counts for its target.
    let share = Share { is_turned: false, ..share }.of(record.counts.unwrap_or_default(), 1);
    let counts = [(share.tx_bytes, share.tx_packets), (share.rx_bytes, share.rx_packets)];
    let reason = match (interval.is_final, record.proto) {
        (false, _) => ACTIVE_TIMEOUT,
        (true, Proto::TCP) => END_DETECTED,
        (true, _) => IDLE_TIMEOUT,
    };
    for (is_sent, ends, (octets, packets)) in [(true, outward, counts[0]), (false, inward, counts[1])] {
        // With no counts, one record shows the connection.
        let stands_for_it =
            record.counts.is_none() && row.is_first && share.connections > 0 && is_sent != is_inbound;
        if packets > 0 || stands_for_it {
            emit(
                false,
                times,
                ends,
                &[&octets.to_be_bytes(), &packets.to_be_bytes(), &[is_sent.into(), reason]],
            );
        }
    }

    if outward[..2] != outward[2..] && !(is_inbound && record.peer.watched) {
        let [create, delete] = if is_v6 { NAT_TRANSLATION } else { NAT44_SESSION };
        let begun = row.is_first.then_some((create, record.start));
        let ended = record.end.filter(|_| !row.is_correction).map(|end| (delete, end));
        for (event, time) in begun.into_iter().chain(ended) {
            let ends = if is_inbound { inward } else { outward };
            emit(true, [record.start, time], ends, &[&time.millis().to_be_bytes(), &[event]]);
        }
    }
}

fn put_common(bytes: &mut Vec<u8>, record: &Record, times: [Timestamp; 2], ends: [Endpoint; 4], is_v6: bool) {
    bytes.extend(times.map(|time| time.millis().to_be_bytes()).as_flattened());
    bytes.extend(record.id.0.to_be_bytes());
    bytes.push(if is_v6 && record.proto == Proto::ICMP { ICMP_V6 } else { record.proto.number() });
    for end in ends {
        match end.ip {
            IpAddr::V4(ip) if is_v6 => bytes.extend(ip.to_ipv6_mapped().octets()),
            IpAddr::V4(ip) => bytes.extend(ip.octets()),
            IpAddr::V6(ip) => bytes.extend(ip.octets()),
        }
        bytes.extend(end.port.unwrap_or(0).to_be_bytes());
    }
}
