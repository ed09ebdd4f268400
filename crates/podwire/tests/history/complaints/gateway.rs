//! A second NAT hop, which writes what its own kernel saw in the formats of the clouds' logs.

use std::net::{IpAddr, SocketAddr};

use podwire_lab::{Host, Lab, Listen, Node, Process, wait_until};
use serde_json::{Value, json};

pub(super) const PRIVATE: &str = "10.0.0.220";
pub(super) const NODE: &str = "10.0.0.11";

pub(super) struct Gateway {
    pub(super) node: Node,
    events: Process,
}

/// One of conntrack's events.
struct Translation {
    at: jiff::Timestamp,
    inside: SocketAddr,
    peer: SocketAddr,
    outside: SocketAddr,
}

impl Gateway {
    /// `client` then reaches `peer` from a private address, by way of it.
    pub(super) fn start(lab: &Lab, client: &Host, peer: &Host) -> Self {
        let node = lab.node().start();
        node.ip(&format!("address add {PRIVATE}/24 dev eth0"));
        for link in ["all", "eth0"] {
            node.sysctl(&format!("net.ipv4.conf.{link}.send_redirects"), "0");
        }
        let tuple = "ip saddr . tcp sport . ip daddr . tcp dport";
        node.nft(&format!(
            "table ip gateway {{
                 set came {{ typeof {tuple}; flags dynamic; size 1000; }}
                 set went {{ typeof {tuple}; flags dynamic; size 1000; }}
                 chain before {{ type filter hook prerouting priority -300; update @came {{ {tuple} counter }}; }}
                 chain after {{ type filter hook postrouting priority 300; update @went {{ {tuple} counter }}; }}
                 chain translate {{
                     type nat hook postrouting priority 90
                     ip saddr {NODE} meta l4proto tcp snat to {}:1024-65535 fully-random
                 }}
             }}",
            node.ipv4()
        ));
        client.ip(&format!("address add {NODE}/24 dev eth0\nroute add {} via {PRIVATE}", peer.ipv4()));

        let events = node.spawn("conntrack", &["-E", "-e", "NEW", "-o", "timestamp"]);
        let probe = node.traffic("probe");
        wait_until("conntrack to listen", || {
            probe.udp(Listen::V4(0)).send(peer.v4(9), 1);
            events.stdout().contains("udp")
        });
        Self { node, events }
    }

    pub(super) fn wait_for_entry(&self, outside: SocketAddr) {
        wait_until("conntrack's event", || self.translations().iter().any(|it| it.outside == outside));
    }

    pub(super) fn cloud_nat_entries(&self) -> Vec<Value> {
        let entry = |Translation { at, inside, peer, outside }| {
            json!({
                "jsonPayload": {
                    "allocation_status": "OK",
                    "connection": {
                        "src_ip": inside.ip(), "src_port": inside.port(), "protocol": 6,
                        "nat_ip": outside.ip(), "nat_port": outside.port(),
                        "dest_ip": peer.ip(), "dest_port": peer.port(),
                    },
                    "endpoint": {"vm_name": "n1"},
                },
                "resource": {"type": "nat_gateway"},
                "timestamp": at.to_string(),
            })
        };
        self.translations().into_iter().map(entry).collect()
    }

    /// Four lines for each connection, from nftables' counters. Only a custom format has the packets' own addresses.
    pub(super) fn flow_log(&self, is_custom: bool) -> String {
        let (came, went, end) =
            (self.counters("came"), self.counters("went"), jiff::Timestamp::now().as_second());
        let own: IpAddr = PRIVATE.parse().unwrap();
        let mut log = String::from(
            "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end action log-status",
        );
        log += if is_custom { " pkt-srcaddr pkt-dstaddr\n" } else { "\n" };
        for Translation { at, inside, peer, outside } in self.translations() {
            let legs = [
                (&came, inside, peer, [inside.ip(), own, inside.ip(), peer.ip()]),
                (&went, outside, peer, [own, peer.ip(), own, peer.ip()]),
                (&came, peer, outside, [peer.ip(), own, peer.ip(), own]),
                (&went, peer, inside, [own, inside.ip(), peer.ip(), inside.ip()]),
            ];
            for (counters, from, to, [source, destination, first, last]) in legs {
                let tuple = json!([from.ip(), from.port(), to.ip(), to.port()]);
                let counter = &counters.iter().find(|it| it["elem"]["val"]["concat"] == tuple).unwrap()["elem"]
                    ["counter"];
                let (ports, start) = (format!("{} {}", from.port(), to.port()), at.as_second());
                let (packets, bytes, version) =
                    (&counter["packets"], &counter["bytes"], 2 + u8::from(is_custom));
                log += &format!(
                    "{version} 111122223333 eni-0a1b2c3d {source} {destination} {ports} 6 {packets} {bytes} {start} {end} ACCEPT OK"
                );
                log += &if is_custom { format!(" {first} {last}\n") } else { "\n".to_owned() };
            }
        }
        log
    }

    fn counters(&self, set: &str) -> Vec<Value> {
        let listing = self.node.run("nft", &["-j", "list", "set", "ip", "gateway", set]);
        serde_json::from_str::<Value>(&listing).unwrap()["nftables"][1]["set"]["elem"]
            .as_array()
            .unwrap()
            .clone()
    }

    fn translations(&self) -> Vec<Translation> {
        let read = |line: &str| {
            let value =
                |key: &str, nth| line.split(' ').filter_map(|word| word.strip_prefix(key)).nth(nth).unwrap();
            let end =
                |ip, port, nth| format!("{}:{}", value(ip, nth), value(port, nth).trim()).parse().unwrap();
            let (seconds, micros) = line[1..line.find(']').unwrap()].split_once('.').unwrap();
            let nanos = 1000 * micros.trim().parse::<i32>().unwrap();
            Translation {
                at: jiff::Timestamp::new(seconds.parse().unwrap(), nanos).unwrap(),
                inside: end("src=", "sport=", 0),
                peer: end("dst=", "dport=", 0),
                outside: end("dst=", "dport=", 1),
            }
        };
        let events = self.events.stdout();
        events
            .split_inclusive('\n')
            .filter(|line| line.contains(" tcp ") && line.ends_with('\n'))
            .map(read)
            .collect()
    }
}
