//! Beside a noisy pod, a quiet pod's connections are all `exact`, and the agent keeps to its memory.
//!
//! The short form has a sixteenth of the noise, for tables of a sixteenth of the size.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::{Duration, SystemTime};

use podwire_lab::{Flood, FloodKind, Host, Lab, Listen, Node, Pod, Serve, Traffic, full, wait_until};
use podwire_model::Timestamp;
use serde_json::{Value, json};

use crate::support::{Agent, Counters, assert_has, lines, now, tally};

const BUDGET_MIB: u64 = 256;
const QUIET_CONNECTIONS: usize = 1000;
const BURSTS: usize = 20;

struct Stage<'a> {
    lab: &'a Lab,
    node: &'a Node,
    agent: Agent<'a>,
    noisy: Pod,
}

fn scaled(amount: u32) -> u32 {
    if full() { amount } else { amount / 16 }
}

fn on_stage(play: impl FnOnce(&Stage)) {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    // All namespaces share the kernel's table, which a flood must not fill.
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout", "2");
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout_stream", "2");
    let flags: &[&str] = if full() { &[] } else { &["--max-connections=4096", "--table-rows=4096"] };
    let (agent, noisy) = (Agent::start(&node, flags), node.pod("loud", "noisy").start());
    let began = agent.status()["history_from"].as_str().unwrap().parse::<Timestamp>().unwrap();
    wait_until("a history as long as the questions' tolerance", || {
        Timestamp::from(SystemTime::now()) > began + Duration::from_secs(3)
    });
    play(&Stage { lab: &lab, node: &node, agent, noisy });
}

impl Stage<'_> {
    /// Returns the local port and the peer of the flood's last packet, and its time.
    fn beside_a_quiet_pod(&self, sender: &Traffic, flood: Flood) -> (u16, SocketAddr, String) {
        let Self { lab, node, agent, .. } = self;
        let server = lab.outside().traffic("server");
        let to = lab.outside().v4(server.serve_tcp(Listen::V4(2000), Serve::GreetInTurn("outside".into())));
        let quiet = node.pod("shop", "quiet").start();
        let client = quiet.traffic("client");
        let pause = Duration::from_secs(flood.count.into()) / flood.per_second / BURSTS as u32;
        let mut questions = String::from("address,peer,at\n");
        let (port, peer, at) = std::thread::scope(|threads| {
            let noise = threads.spawn(|| (sender.flood(flood), now()));
            for _ in 0..BURSTS {
                std::thread::sleep(pause);
                for visit in client.visit(to, QUIET_CONNECTIONS / BURSTS, 0..0) {
                    writeln!(questions, "{},{to},{}", visit.greeting.peer, now()).unwrap();
                }
            }
            let ((port, peer), at) = noise.join().unwrap();
            (port, peer, at)
        });
        let open = client.connect(to);
        let seen_as = open.greeting().peer;
        // A debug build that shares two cores with the other floods can be seconds behind, and says so.
        wait_until("the agent to catch up", || {
            !agent.output(&["whois", &seen_as.to_string()]).stderr.contains("too busy to answer in time")
        });
        assert_has(&agent.who_is(seen_as, to), json!({"owner": {"name": "quiet"}}));

        std::fs::write(node.path("/run/questions.csv"), questions).unwrap();
        let asked = ["whois", "--file", "/run/questions.csv", "--within", "2s", "-o", "json"];
        let answers = lines(&agent.output(&asked).stdout);
        let is_right = |it: &&Value| it["answer"] == "exact" && it["matches"][0]["owner"]["name"] == "quiet";
        let first_wrong = answers.iter().find(|it| !is_right(it));
        assert_eq!(answers.iter().filter(is_right).count(), QUIET_CONNECTIONS, "{first_wrong:#?}");

        let status = agent.status();
        assert!(
            status["gaps"].to_string().contains("connections of namespace loud were too many"),
            "{status}"
        );
        let peak = std::fs::read_to_string(format!("/proc/{}/status", agent.process.pid())).unwrap();
        let peak = peak.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
        let peak = peak.parse::<u64>().unwrap() / 1024;
        eprintln!("{:?}: the agent took at most {peak} MiB; {}", flood.kind, status["losses"]);
        assert!(peak <= BUDGET_MIB, "{peak} MiB");
        (port, peer, at)
    }

    #[track_caller]
    fn names_the_noisy_pod(&self, address: SocketAddr, peer: SocketAddr, at: &str) {
        let answer = self.agent.whois(address, &["--peer", &peer.to_string(), "--at", at]);
        assert_has(&answer["matches"][0], json!({"owner": {"namespace": "loud", "name": "noisy"}}));
    }

    fn has_every_byte(&self, truth: &Counters) {
        let filter = ["--namespace", "loud", "--proto", "udp", "--group-by", "pod"];
        let sent = || tally(&self.agent.flows(&filter), "tx");
        wait_until("the noisy pod's bytes", || sent() == truth.read("tx"));
    }
}

fn udp_of(host: &Host) -> Counters<'_> {
    Counters::with(host, |name| format!("meta l4proto udp counter name {name}"))
}

#[test]
fn a_busy_resolver() {
    on_stage(|stage| {
        let resolver = stage.noisy.traffic("resolver");
        let to = SocketAddrV4::new(stage.noisy.ipv4(), resolver.serve_udp(Listen::V4(5353), Serve::Echo));
        let (outside, first) = (stage.lab.outside(), Ipv4Addr::new(198, 51, 100, 1));
        outside.ip(&format!(
            "route add local 198.51.100.0/24 dev lo\nroute add {} via {}",
            to.ip(),
            stage.node.ipv4()
        ));
        let flood =
            Flood { kind: FloodKind::UdpClients(first), to, count: scaled(240_000), per_second: 6000 };
        let (port, _, at) = stage.beside_a_quiet_pod(&outside.traffic("clients"), flood);
        let client = Ipv4Addr::from(first.to_bits() + (flood.count - 1) / 60_000);
        stage.names_the_noisy_pod(to.into(), (client, port).into(), &at);
    });
}

#[test]
fn a_flood_on_a_pods_own_loopback() {
    on_stage(|stage| {
        let to = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0);
        let flood =
            Flood { kind: FloodKind::UdpScan, to, count: scaled(220_000), per_second: scaled(100_000) };
        let sender = stage.noisy.traffic("flood");
        let (port, peer, at) = stage.beside_a_quiet_pod(&sender, flood);
        stage.names_the_noisy_pod((Ipv4Addr::LOCALHOST, port).into(), peer, &at);

        // What matters more still has room.
        let server = stage.lab.outside().traffic("server");
        let to = stage.lab.outside().v4(server.serve_udp(Listen::V4(53), Serve::greet("outside")));
        let socket = sender.udp(Listen::V4(0));
        assert_has(&stage.agent.who_is(socket.ask(to).peer, to), json!({"owner": {"name": "noisy"}}));
    });
}

#[test]
fn a_udp_scan() {
    on_stage(|stage| {
        let truth = udp_of(&stage.noisy);
        stage.lab.outside().ip("route add local 198.51.100.0/24 dev lo");
        let to = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 1), 0);
        let flood = Flood {
            kind: FloodKind::UdpScan,
            to,
            count: scaled(450_000),
            per_second: if full() { 18_000 } else { 6000 },
        };
        let (port, peer, at) = stage.beside_a_quiet_pod(&stage.noisy.traffic("scanner"), flood);
        stage.names_the_noisy_pod(stage.node.v4(port), peer, &at);
        stage.has_every_byte(&truth);
    });
}

#[test]
fn a_tcp_scan_of_the_quiet_pods_own_server() {
    on_stage(|stage| {
        stage.node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_syn_sent", "2");
        // Unanswered attempts are remembered for longest.
        stage.lab.outside().nft(
            "table inet deaf { chain in { type filter hook input priority 0; tcp dport != 2000 drop; }; }",
        );
        let to = SocketAddrV4::new(stage.lab.outside().ipv4(), 0);
        let flood = Flood {
            kind: FloodKind::TcpScan,
            to,
            count: scaled(240_000),
            per_second: if full() { 40_000 } else { 6000 },
        };
        let (port, peer, at) = stage.beside_a_quiet_pod(&stage.noisy.traffic("scanner"), flood);
        stage.names_the_noisy_pod(stage.node.v4(port), peer, &at);
    });
}
