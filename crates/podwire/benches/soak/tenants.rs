//! Pods that come and go, and what they do meanwhile.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::time::SystemTime;

use podwire_lab::{
    Cluster, ClusterPod, Connection, Flood, FloodKind, Lab, Listen, Serve, Traffic, patience,
    wait_longer_for, wait_until,
};
use serde_json::json;

use crate::ledger::Ledger;
use crate::verdicts::{Sighting, Verdicts};

const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
const AT_ONCE: usize = 4;
/// Every pod uses the same few ports, so that the same tuple has many owners in turn.
const SOURCE_PORTS: std::ops::Range<u16> = 20_000..20_025;
/// In each round. A few rounds use up a tenant's share.
const SCANNED: u32 = 20_000;
const VISITS_BETWEEN_PODS: usize = 200;

pub(crate) struct Tenants<'lab> {
    pub(crate) started: usize,
    pub(crate) ledger: Ledger,
    lab: &'lab Lab,
    cluster: &'lab Cluster,
    pods: VecDeque<(ClusterPod, u8, Traffic)>,
    outside: SocketAddr,
    inside: SocketAddr,
    /// Between two nodes. No kill may break it.
    steady: Connection,
    /// Of a tenant that scans, on n1.
    noisy: Traffic,
    _programs: [Traffic; 3],
}

impl<'lab> Tenants<'lab> {
    pub(crate) fn new(lab: &'lab Lab, cluster: &'lab Cluster) -> Self {
        NAMESPACES.iter().for_each(|name| cluster.create_namespace(name, &[]));
        let (near, far) = (start_pod(cluster, "default", "near", 1), start_pod(cluster, "default", "far", 2));
        let programs = [lab.outside().traffic("server"), far.traffic("server"), near.traffic("steady")];
        let outside = lab.outside().v4(programs[0].serve_tcp(Listen::V4(443), Serve::greet("outside")));
        let inside = far.v4(programs[1].serve_tcp(Listen::V4(80), Serve::greet("far")));
        cluster.create_namespace("loud", &[]);
        lab.outside().ip("route add local 198.51.100.0/24 dev lo");
        // All namespaces share the kernel's table, which a flood must not fill.
        cluster.node(1).sysctl("net.netfilter.nf_conntrack_udp_timeout", "2");
        let noisy = start_pod(cluster, "loud", "noisy", 1).traffic("scanner");
        let steady = programs[2].connect(inside);
        steady.greeting();
        Self {
            started: 0,
            ledger: Ledger::default(),
            lab,
            cluster,
            pods: VecDeque::new(),
            outside,
            inside,
            steady,
            noisy,
            _programs: programs,
        }
    }

    pub(crate) fn replace_one(&mut self) {
        if self.pods.len() == AT_ONCE {
            let (pod, _, program) = self.pods.pop_front().unwrap();
            drop(program);
            self.cluster.delete_pod(&pod);
        }
        self.started += 1;
        let (namespace, name) =
            (NAMESPACES[self.started % NAMESPACES.len()], format!("pod-{}", self.started));
        let node = if self.started.is_multiple_of(2) { 1 } else { 2 };
        let pod = start_pod(self.cluster, namespace, &name, node);
        let program = pod.traffic("client");
        self.pods.push_back((pod, node, program));
    }

    /// Needs none of the parts that are killed.
    pub(crate) fn work(&mut self, verdicts: &mut Verdicts) {
        let target =
            if self.started.is_multiple_of(2) { Ipv4Addr::LOCALHOST } else { Ipv4Addr::new(198, 51, 100, 1) };
        let flood = Flood {
            kind: FloodKind::UdpScan,
            to: SocketAddrV4::new(target, 0),
            count: SCANNED,
            per_second: 20_000,
        };
        self.noisy.flood(flood);
        for (pod, node, program) in &self.pods {
            let from = SystemTime::now();
            let visits = program.visit(self.outside, SOURCE_PORTS.len(), SOURCE_PORTS);
            let (during, uid) = (from..SystemTime::now(), pod.uid());
            for visit in visits {
                let (address, peer) = (visit.greeting.peer, self.outside);
                verdicts.saw(Sighting { address, peer, during: during.clone(), uid: uid.to_owned() });
            }
            program.visit(self.inside, VISITS_BETWEEN_PODS, 0..0);
            self.ledger.made(*node, pod.pod_name(), VISITS_BETWEEN_PODS, from..SystemTime::now());

            let from = SystemTime::now();
            let open = program.connect(self.outside);
            let (address, peer) = (open.greeting().peer, self.outside);
            verdicts.ident_said(self.ask_ident(address), pod.pod_name());
            open.finish();
            verdicts.saw(Sighting { address, peer, during: from..SystemTime::now(), uid: uid.to_owned() });
        }
        self.steady.round_trips(100, 1000);
    }

    /// A kubelet takes a moment to serve again after its runtime or its API server has gone.
    pub(crate) fn reach_one(&self) {
        let (pod, ..) = self.pods.back().unwrap();
        let exec = ["-n", pod.namespace(), "exec", pod.pod_name(), "--", "hostname"];
        let output = wait_longer_for(2, "kubectl exec", || {
            Some(self.cluster.try_kubectl(&exec)).filter(|it| it.status.success())
        });
        assert_eq!(output.stdout.trim(), pod.pod_name());
    }

    /// Each living pod has one of each family, and nothing else has any.
    pub(crate) fn check_addresses(&self) {
        let reserved = |number| {
            let files =
                std::fs::read_dir(self.cluster.node(number).path("/var/lib/cni/networks/lab")).unwrap();
            files
                .filter(|file| {
                    file.as_ref().unwrap().file_name().to_string_lossy().parse::<std::net::IpAddr>().is_ok()
                })
                .count()
        };
        wait_until("dead pods' addresses to be given up", || {
            reserved(1) + reserved(2) == 2 * (self.pods.len() + 3)
        });
        println!("no address is reserved for a pod that has gone");
    }

    /// `None` while that node's agent is down.
    fn ask_ident(&self, seen: SocketAddr) -> Option<String> {
        let mut stream = self.lab.outside().in_netns(|| TcpStream::connect((seen.ip(), 113))).ok()?;
        stream.set_read_timeout(Some(patience())).unwrap();
        write!(stream, "{},{}\r\n", seen.port(), self.outside.port()).unwrap();
        Some(BufReader::new(stream).lines().next().unwrap().unwrap())
    }
}

fn start_pod(cluster: &Cluster, namespace: &str, name: &str, node: u8) -> ClusterPod {
    let containers = json!([{"name": "main", "image": Cluster::IMAGE}]);
    let spec =
        json!({"nodeName": format!("n{node}"), "terminationGracePeriodSeconds": 0, "containers": containers});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec});
    cluster.apply(&pod.to_string());
    cluster.pod(namespace, name)
}
