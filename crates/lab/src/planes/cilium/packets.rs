//! What Cilium does in tc: masquerade, Services for each packet, and NodePorts. It needs tcx, of Linux 6.6.

use std::net::{IpAddr, SocketAddr};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use aya::{Ebpf, include_bytes_aligned};
use serde_json::Value;

use super::snat::{self, Direction};
use super::{End, bytes, end, map, mapped};
use crate::{Host, Must, Node, Proto};

const PINS: &str = "/sys/fs/bpf/tc/globals";

// These mirror the enums of `bpf/packets.c`.
const FROM_NETDEV: u32 = 0;
const TO_NETDEV: u32 = 1;
const NODE: u32 = 1;
const LOCAL_WORKLOAD: u32 = 2;
const CLUSTER: u32 = 3;
const MASQUERADE: u32 = 0;
const RANDOM_PORTS: u32 = 1;
const LIE: u32 = 2;

/// What the node finds in `/sys/fs/bpf/tc/globals`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SnatMaps {
    /// `cilium_snat_v4_external` and `cilium_snat_v6_external`, in Cilium's layout.
    #[default]
    Pinned,
    /// The same with 8 more bytes at the start of each value, as another release might have.
    OtherSizes,
    /// Nothing, not even a bpffs: a data plane that nobody has heard of.
    Hidden,
}

#[must_use = "call start()"]
pub struct CiliumBuilder<'node> {
    node: &'node Node,
    maps: SnatMaps,
    masquerade: bool,
    notrack: bool,
    random_ports: bool,
}

/// Programs on a node's `eth0`, and on the links of the workloads that [`Cilium::balance_packets`] is given.
#[must_use = "dropping this detaches the programs"]
pub struct Cilium {
    node: Host,
    loaded: Ebpf,
    maps: SnatMaps,
}

impl Node {
    /// Describes the imitation's half in tc. With no switch set it translates only what it is told to later.
    pub fn cilium(&self) -> CiliumBuilder<'_> {
        let maps = SnatMaps::default();
        CiliumBuilder { node: self, maps, masquerade: false, notrack: false, random_ports: false }
    }
}

impl CiliumBuilder<'_> {
    /// Masquerades guests and pods in tc, and no longer in netfilter. Conntrack sees them untranslated.
    pub fn masquerade(self) -> Self {
        Self { masquerade: true, ..self }
    }

    /// Keeps all that the node forwards out of conntrack, as eBPF host routing does.
    pub fn notrack(self) -> Self {
        Self { notrack: true, ..self }
    }

    /// Never keeps a workload's source port.
    pub fn random_ports(self) -> Self {
        Self { random_ports: true, ..self }
    }

    pub fn maps(self, maps: SnatMaps) -> Self {
        Self { maps, ..self }
    }

    #[track_caller]
    pub fn start(self) -> Cilium {
        let object = match self.maps {
            SnatMaps::OtherSizes => {
                include_bytes_aligned!(concat!(env!("OUT_DIR"), "/packets-other-sizes.o"))
            }
            _ => include_bytes_aligned!(concat!(env!("OUT_DIR"), "/packets.o")),
        };
        let loaded = Ebpf::load(object).must("load the imitation of Cilium");
        let mut cilium = Cilium { node: Host::clone(self.node), loaded, maps: self.maps };
        cilium.describe_addresses(self.node.number);
        cilium.set(MASQUERADE, self.masquerade);
        cilium.set(RANDOM_PORTS, self.random_ports);
        if self.maps != SnatMaps::Hidden {
            cilium.pin_maps();
        }
        cilium.attach("eth0", ["from_netdev", "to_netdev"]);

        if self.masquerade {
            // The rule on `ct` keeps conntrack going. The bridge plugin appends its rules, so they are never reached.
            self.node.sh("nft 'flush chain inet lab postrouting
                               add chain inet lab track { type filter hook forward priority 0; ct state new accept; }'
                          iptables -t nat -I POSTROUTING -o eth0 -j ACCEPT
                          ip6tables -t nat -I POSTROUTING -o eth0 -j ACCEPT");
        }
        if self.notrack {
            self.node.nft(
                "add chain inet lab untrack { type filter hook prerouting priority raw; fib daddr type != local notrack; }",
            );
        }
        cilium
    }
}

impl Cilium {
    /// While this is on, each new connection of a workload gets a pair of entries that agree with each other,
    /// and another port on the wire.
    pub fn lie(&mut self, is_on: bool) {
        self.set(LIE, is_on);
    }

    /// What the SNAT maps say that a connection from `local` to `remote` leaves as, if its reverse entry agrees.
    pub fn mapping(&mut self, proto: Proto, local: SocketAddr, remote: SocketAddr) -> Option<SocketAddr> {
        let mut maps = snat::Maps::new(&mut self.loaded, self.maps);
        let outside = maps.get(proto, (local, remote), Direction::Outbound)?;
        (maps.get(proto, (remote, outside), Direction::Reverse)? == local).then_some(outside)
    }

    /// Deletes a connection's mapping, as Cilium's collector would. Its next packet makes a new one.
    #[track_caller]
    pub fn forget(&mut self, proto: Proto, local: SocketAddr, remote: SocketAddr) {
        let outside = self.mapping(proto, local, remote).expect("the connection has a mapping");
        let mut maps = snat::Maps::new(&mut self.loaded, self.maps);
        maps.remove(proto, (local, remote), Direction::Outbound);
        maps.remove(proto, (remote, outside), Direction::Reverse);

        let protocol = u32::from(snat::protocol(proto)).to_ne_bytes();
        let outbound: [u8; 48] = bytes(&[&end(local), &end(remote), &protocol, &TO_NETDEV.to_ne_bytes()]);
        let restored: [u8; 44] = bytes(&[&end(remote), &end(local), &protocol]);
        let mut sessions: HashMap<_, [u8; 48], [u8; 44]> = map(&mut self.loaded, "sessions");
        let is_reply =
            |(key, value): &([u8; 48], _)| *value == restored && key.ends_with(&FROM_NETDEV.to_ne_bytes());
        let replies: Vec<_> = sessions.iter().flatten().filter(is_reply).map(|(key, _)| key).collect();
        for key in replies.iter().chain([&outbound]) {
            sessions.remove(key).must("delete a session");
        }
    }

    /// Sends TCP and UDP for `address` to one of `backends`, which are of its family.
    ///
    /// With an address of the node it is a NodePort, and a backend beyond the node is reached by SNAT. Any
    /// other address works only for the workloads that were given to [`Cilium::balance_packets`].
    pub fn add_service(&mut self, address: SocketAddr, backends: &[SocketAddr]) {
        super::add_service(&mut self.loaded, address, backends);
    }

    /// Translates Services on the node's end of a guest's or a pod's veth, before conntrack sees its packets.
    #[track_caller]
    pub fn balance_packets(&mut self, workload: &Host) {
        let links = |host: &Host| -> Vec<Value> {
            serde_json::from_str(&host.run("ip", &["-json", "link"])).must("read a list of links")
        };
        let inner =
            links(workload).into_iter().find(|link| link["ifname"] == "eth0").expect("it has an eth0");
        let outer = links(&self.node).into_iter().find(|link| link["ifindex"] == inner["link_index"]);
        let outer = outer.expect("its veth ends on this node");
        self.attach(outer["ifname"].as_str().expect("a link has a name"), ["from_workload", "to_workload"]);
    }

    fn set(&mut self, setting: u32, is_on: bool) {
        let mut settings: Array<_, u32> = map(&mut self.loaded, "settings");
        settings.set(setting, u32::from(is_on), 0).must("change a setting");
    }

    fn describe_addresses(&mut self, number: u8) {
        let mut ends: Array<_, End> = map(&mut self.loaded, "node_ends");
        for (index, address) in (0..).zip([self.node.v6(0), self.node.v4(0)]) {
            ends.set(index, end(address), 0).must("give the node's address");
        }
        let mut places: LpmTrie<_, [u8; 16], u32> = map(&mut self.loaded, "places");
        for (address, length, place) in [
            (self.node.ipv4().to_string(), 32, NODE),
            (self.node.ipv6().to_string(), 128, NODE),
            (format!("10.10{number}.0.0"), 16, LOCAL_WORKLOAD),
            (format!("fd00:10{number}::"), 32, LOCAL_WORKLOAD),
            (format!("10.244.{number}.0"), 24, LOCAL_WORKLOAD),
            (format!("fd00:244:{number}::"), 64, LOCAL_WORKLOAD),
            ("10.0.0.0".into(), 8, CLUSTER),
            ("fd00::".into(), 16, CLUSTER),
        ] {
            let address: IpAddr = address.parse().must("read a range");
            let length = if address.is_ipv4() { 96 + length } else { length };
            places.insert(&Key::new(length, mapped(address)), place, 0).must("add a range");
        }
    }

    /// The bpffs is the node's own. One that an earlier imitation left loses that one's maps.
    fn pin_maps(&self) {
        self.node.sh(&format!(
            "mountpoint -q /sys/fs/bpf || mount -n -t bpf bpf /sys/fs/bpf
             mkdir -p {PINS}
             rm -f {PINS}/cilium_snat_*"
        ));
        for name in snat::NAMES {
            let map = self.loaded.map(name).expect("the object has this map");
            map.pin(self.node.path(PINS).join(name)).must(format_args!("pin {name}"));
        }
    }

    /// `programs` are for the link's ingress and its egress.
    fn attach(&mut self, link: &str, programs: [&str; 2]) {
        for (name, side) in programs.into_iter().zip([TcAttachType::Ingress, TcAttachType::Egress]) {
            let program = self.loaded.program_mut(name).expect("the object has this program");
            let program: &mut SchedClassifier = program.try_into().must(format_args!("take {name} for tc"));
            if program.fd().is_err() {
                program.load().must(format_args!("load {name}"));
            }
            // Never a netlink filter: dropping one would act in the network of whichever thread did so.
            let last = TcAttachOptions::TcxOrder(LinkOrder::last());
            let attached = self.node.in_netns(|| program.attach_with_options(link, side, last));
            attached.must(format_args!("attach {name} to {link} with tcx, which needs Linux 6.6"));
        }
    }
}
