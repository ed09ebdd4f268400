//! One line of the table, as procfs and `conntrack -L` write it.

use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{Counts, Proto, Tuple};

use super::{Key, Progress, Translation};

/// The fields of one direction.
#[derive(Default)]
struct Half {
    src: Option<IpAddr>,
    dst: Option<IpAddr>,
    ports: [Option<u16>; 2],
    icmp: [u16; 3],
    packets: Option<u64>,
    bytes: Option<u64>,
}

impl Half {
    fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let gre_key = || u16::from_str_radix(value.strip_prefix("0x")?, 16).ok();
        match name {
            "src" => self.src = Some(value.parse().ok()?),
            "dst" => self.dst = Some(value.parse().ok()?),
            "sport" => self.ports[0] = Some(value.parse().ok()?),
            "dport" => self.ports[1] = Some(value.parse().ok()?),
            "srckey" => self.ports[0] = gre_key(),
            "dstkey" => self.ports[1] = gre_key(),
            // `conntrack -o id` ends a line with another, larger "id".
            "id" => self.icmp[0] = value.parse().unwrap_or(self.icmp[0]),
            "type" => self.icmp[1] = value.parse::<u8>().ok()?.into(),
            "code" => self.icmp[2] = value.parse::<u8>().ok()?.into(),
            "packets" => self.packets = Some(value.parse().ok()?),
            "bytes" => self.bytes = Some(value.parse().ok()?),
            _ => {}
        }
        Some(())
    }

    fn key(&self, proto: Proto, zone: u16) -> Option<Key> {
        if proto.has_ports() && self.ports.contains(&None) {
            return None;
        }
        let ports = self.ports.map(Option::unwrap_or_default);
        let [id, kind, code] = self.icmp;
        let selector = match proto {
            Proto::TCP | Proto::UDP => [0; 2],
            Proto::ICMP => [id, kind << 8 | code],
            _ => ports,
        };
        Some(Key {
            original: Tuple::new(proto, (self.src?, ports[0]), (self.dst?, ports[1])),
            zone,
            selector,
        })
    }
}

pub(super) fn parse(line: &str) -> Option<Translation> {
    let mut words = line.split_whitespace();
    // The family, where it is given, and then the protocol each come as a name and a number.
    if matches!(words.next()?, "ipv4" | "ipv6") {
        words.nth(1)?;
    }
    let proto = Proto::from_number(words.next()?.parse().ok()?);

    let mut halves = [Half::default(), Half::default()];
    let mut progress = Progress { answered: true, ..Progress::default() };
    let (mut zone, mut expires_in) = (0, Duration::ZERO);
    for word in words {
        match word.split_once('=') {
            Some(("zone" | "zone-orig", value)) => zone = value.parse().ok()?,
            // Several lines that ran together.
            Some(("src", _)) if halves[1].src.is_some() => return None,
            Some((name, value)) => {
                let in_reply = halves[1].src.is_some() || (name == "src" && halves[0].src.is_some());
                halves[usize::from(in_reply)].set(name, value)?;
            }
            None => match word {
                "[UNREPLIED]" => progress.answered = false,
                "[ASSURED]" => progress.assured = true,
                "[OFFLOAD]" | "[HW_OFFLOAD]" => (progress.assured, progress.offloaded) = (true, true),
                "TIME_WAIT" | "CLOSE" => progress.closed = true,
                _ => {
                    expires_in =
                        word.parse().map_or(expires_in, |seconds: u32| Duration::from_secs(seconds.into()))
                }
            },
        }
    }
    let [original, reply] = halves;
    let counts = || {
        Some(Counts {
            tx_bytes: original.bytes?,
            rx_bytes: reply.bytes?,
            tx_packets: original.packets?,
            rx_packets: reply.packets?,
            retransmits: 0,
        })
    };
    Some(Translation {
        key: original.key(proto, zone)?,
        reply: reply.key(proto, zone)?.original,
        progress,
        expires_in,
        counts: counts(),
        started: None,
        stopped: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_masqueraded_connection_with_counters_and_a_zone() {
        let entry = parse(
            "ipv6     10 tcp      6 117 TIME_WAIT src=fd00:0009:0000:0000:0000:0000:0000:0002 dst=2001:db8::1 \
             sport=50100 dport=443 packets=6 bytes=480 src=2001:db8::1 dst=2001:db8::11 sport=443 dport=61000 \
             packets=4 bytes=9000 [ASSURED] mark=0 zone=7 delta-time=3 use=2",
        )
        .unwrap();
        assert_eq!(entry.key.original.to_string(), "tcp [fd00:9::2]:50100 > [2001:db8::1]:443");
        assert_eq!(entry.reply.to_string(), "tcp [2001:db8::1]:443 > [2001:db8::11]:61000");
        assert_eq!((entry.key.zone, entry.expires_in), (7, Duration::from_secs(117)));
        assert_eq!(
            entry.counts,
            Some(Counts { tx_bytes: 480, rx_bytes: 9000, tx_packets: 6, rx_packets: 4, retransmits: 0 })
        );
        assert_eq!(
            entry.progress,
            Progress { answered: true, assured: true, closed: true, offloaded: false }
        );
    }

    #[test]
    fn reads_an_unanswered_ping_without_the_family() {
        let entry = parse(
            "icmp 1 29 src=10.9.0.2 dst=192.0.2.1 type=8 code=0 id=77 [UNREPLIED] \
             src=192.0.2.1 dst=192.0.2.11 type=0 code=0 id=78 mark=0 use=1 id=3735928559",
        )
        .unwrap();
        assert_eq!(entry.key.original.to_string(), "icmp 10.9.0.2 > 192.0.2.1");
        assert_eq!((entry.key.selector, entry.progress.answered, entry.counts), ([77, 0x0800], false, None));
    }

    #[test]
    fn a_line_cut_short_or_damaged_is_no_entry() {
        let start = "ipv4 2 udp 17 29 src=10.9.0.2 dst=192.0.2.1 sport=5000 dport=53";
        for end in [
            "",
            " src=192.0.2.1 dst=192.0.2.11 sport=53",
            " src=192.0.2.1 dst=192.0.2.11 sport=53 dport=70000",
        ] {
            assert_eq!(parse(&format!("{start}{end}")), None);
        }
    }
}
