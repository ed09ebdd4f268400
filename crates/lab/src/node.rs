//! A node: a host with its own files and cgroup tree, so that an agent with no flags sees it alone.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::cgroup::Cgroup;
use crate::host::Namespaces;
use crate::runtime::PodNetwork;
use crate::{GuestBuilder, Host, Lab, PodBuilder, Process, Runtime, RuntimeKind};

/// What a node finds under `/sys/fs/cgroup`. It gets the machine's v1 hierarchies, which may be none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CgroupView {
    #[default]
    V2,
    /// The v1 hierarchies, and cgroup2 in `unified`.
    Hybrid,
    /// No cgroup2 mount.
    V1Only,
}

#[must_use = "call start()"]
pub struct NodeBuilder<'lab> {
    lab: &'lab Lab,
    number: u8,
    view: CgroupView,
    runtime: Option<RuntimeKind>,
    network: PodNetwork,
}

/// A node, whose link to the switch is `eth0`. Its programs run in the root of its cgroup tree.
pub struct Node {
    host: Host,
    runtime: Option<Arc<Runtime>>,
    _anchor: Process,
    pub(crate) number: u8,
    pub(crate) view: CgroupView,
    /// A cgroup of the lab that is not under the node's.
    pub(crate) elsewhere: Cgroup,
    guests: AtomicU8,
}

impl<'lab> NodeBuilder<'lab> {
    pub fn cgroups(self, view: CgroupView) -> Self {
        Self { view, ..self }
    }

    /// Runs containerd on the node. Make the lab with [`Lab::start_with_containerd`].
    pub fn with_containerd(self) -> Self {
        self.with_runtime(RuntimeKind::Containerd)
    }

    /// The same with any runtime that [is available](RuntimeKind::is_available).
    pub fn with_runtime(self, kind: RuntimeKind) -> Self {
        Self { runtime: Some(kind), ..self }
    }

    /// Replaces a setting of the bridge plugin, such as `ipMasq` or `mtu`.
    pub fn bridge_setting(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        self.network.settings.insert(key.into(), value.into());
        self
    }

    /// Has the runtime use this `podwire` binary as its only CNI plugin, in place of `bridge` and `portmap`.
    pub fn built_in_driver(mut self, podwire: Option<&Path>) -> Self {
        self.network.driver = podwire.map(Path::to_owned);
        self
    }

    /// Leaves pods only `count` addresses of each family. With one, each pod gets that of the last.
    pub fn pod_addresses(mut self, count: u8) -> Self {
        assert!((1..=253).contains(&count), "a node has 1 to 253 pod addresses");
        self.network.addresses = count;
        self
    }

    pub fn start(self) -> Node {
        let Self { lab, number, view, .. } = self;
        let name = format!("n{number}");
        let (cgroup, cgroup2_mount) = match view {
            CgroupView::V2 => (lab.cgroup.without_v1(), "/sys/fs/cgroup"),
            CgroupView::Hybrid => (lab.cgroup.clone(), "/sys/fs/cgroup/unified"),
            CgroupView::V1Only => (lab.cgroup.clone(), ""),
        };
        let args: Vec<_> =
            [&name, lab.files(), cgroup2_mount].into_iter().chain(cgroup.v1_controllers()).collect();
        let addresses = (
            Ipv4Addr::new(192, 0, 2, 10 + number),
            Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10 + u16::from(number)),
        );
        let (host, anchor) = Host::create(
            name.clone(),
            cgroup.child(&name).created(),
            Namespaces::Node,
            addresses,
            (include_str!("shell/node.sh"), &args),
        );
        plug_in(&host, lab.outside());
        make_router(&host);
        masquerade_guests(&host, number);

        Node {
            runtime: self.runtime.map(|kind| Arc::new(Runtime::start(&host, kind, view, &self.network))),
            host,
            _anchor: anchor,
            number,
            view,
            elsewhere: lab.cgroup.without_v1().child("elsewhere").created(),
            guests: AtomicU8::new(0),
        }
    }

    pub(crate) fn new(lab: &'lab Lab, number: u8) -> Self {
        let network = PodNetwork { number, addresses: 253, driver: None, settings: serde_json::Map::new() };
        Self { lab, number, view: CgroupView::default(), runtime: None, network }
    }
}

impl Node {
    /// The node, with programs running in a cgroup that is made by hand, such as `system.slice/a.service`.
    pub fn in_cgroup(&self, path: &str) -> Host {
        self.with_cgroup(self.cgroup.child(path).created())
    }

    pub fn command_in_cgroup(&self, path: &str, program: impl AsRef<OsStr>) -> Command {
        self.in_cgroup(path).command(program)
    }

    /// Describes a plain network namespace behind the node.
    pub fn guest(&self, name: &str) -> GuestBuilder<'_> {
        let number = self.guests.fetch_add(1, Ordering::Relaxed) + 1;
        assert!(number < 100, "a node has addresses for 99 guests");
        GuestBuilder::new(self, name, number)
    }

    /// Describes a pod with one container.
    #[track_caller]
    pub fn pod(&self, namespace: &str, name: &str) -> PodBuilder<'_> {
        PodBuilder::new(self, Arc::clone(self.shared_runtime()), namespace, name)
    }

    #[track_caller]
    pub fn runtime(&self) -> &Runtime {
        self.shared_runtime()
    }

    #[track_caller]
    fn shared_runtime(&self) -> &Arc<Runtime> {
        self.runtime.as_ref().expect("this node is bare: make it with `lab.node().with_containerd()`")
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

pub(crate) fn plug_in(node: &Host, outside: &Host) {
    let Host { name, addresses: (ipv4, ipv6), .. } = node;
    outside.ip(&format!(
        "link add {name} type veth peer name eth0 netns {}
         link set {name} master br0 up",
        node.netns().display()
    ));
    node.ip(&format!(
        "link set lo up
         address add {ipv4}/24 dev eth0
         address add {ipv6}/64 dev eth0 nodad
         link set eth0 up"
    ));
    node.wait_for_link("eth0");
    outside.wait_for_link(name);
    outside.wait_for_link("br0");
}

fn make_router(node: &Host) {
    node.sysctl("net.ipv4.ip_forward", "1");
    node.sysctl("net.ipv6.conf.all.forwarding", "1");
    node.filter_bridges(true);
    // A Service's address needs a route before DNAT gets to see it.
    node.ip("route add 10.96.0.0/24 dev eth0\nroute add fd00:96::/112 dev eth0");
}

/// These rules also switch on conntrack, which a network namespace does without until a rule needs it.
fn masquerade_guests(node: &Host, number: u8) {
    node.nft(&format!(
        "table inet lab {{
            chain ports {{ }}
            chain prerouting {{
                type nat hook prerouting priority -100
                fib daddr type local jump ports
            }}
            chain postrouting {{
                type nat hook postrouting priority 100
                oifname eth0 ip saddr 10.10{number}.0.0/16 masquerade
                oifname eth0 ip6 saddr fd00:10{number}::/32 masquerade
            }}
        }}"
    ));
}
