//! An nftables flowtable, which forwards established connections past conntrack.

use std::time::{Duration, Instant};

use podwire_lab::{Guest, Lab, Listen, Node, Proto, Serve, Traffic, wait_until};
use serde_json::{Value, json};

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload, unit};
use crate::support::{Agent, Counters, add_service, assert_has, tally};

const IDLE_TIMEOUT: Duration = Duration::from_secs(8);

fn offload(node: &Node, guests: u8, flags: &str) {
    let links: String = (1..=guests).map(|number| format!(", guest{number}")).collect();
    node.nft(&format!(
        "table inet fast {{
             flowtable path {{ hook ingress priority 0; devices = {{ eth0{links} }}; {flags} }}
             chain forward {{ type filter hook forward priority 0; ct state established flow add @path; }}
         }}"
    ));
}

fn offloaded(node: &Node) -> usize {
    node.sh("cat /proc/net/nf_conntrack").matches("[OFFLOAD]").count()
}

#[test]
#[ignore = "needs flowtables: make test-data-planes"]
fn sockets_are_counted_whatever_the_flowtable_does() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let agent = Agent::start(&node, &[]);
    let [red, blue, spare] = ["red", "blue", "spare"].map(|name| unit(&node, name).start());
    let web = unit(&node, "web").port(NODE_PORT, MAPPED_PORT, Proto::Tcp);
    let web = web.port(NODE_PORT, MAPPED_PORT, Proto::Udp).start();
    add_service(&node, &[(&web, BACKEND_PORT), (&spare, BACKEND_PORT)]);
    offload(&node, 4, "");
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(7), Serve::Echo));

    let clients = [&red, &blue].map(|guest| Workload::unit(&agent, guest));
    let backends = [&web, &spare].map(|guest| Workload::unit(&agent, guest));
    let mapped = Some(backends[0].clone());
    Platform { mapped, degraded: &["flowtables"], ..Platform::new(&lab, clients, &backends) }.check();

    let connection = red.traffic("proof").connect(to);
    connection.round_trips(3, 100);
    assert!(offloaded(&node) > 0, "the flowtable must have been in use");
}

/// A node that sees a guest's connections in conntrack alone.
struct Router<'a> {
    agent: Agent<'a>,
    guest: Guest,
    lab: &'a Lab,
    _server: Traffic,
}

impl<'a> Router<'a> {
    fn start(lab: &'a Lab, node: &'a Node) -> Self {
        let server = lab.outside().traffic("server");
        for port in [80, 81] {
            server.serve_tcp(Listen::Dual(port), Serve::greet("outside"));
            server.serve_udp(Listen::Dual(port), Serve::greet("outside"));
        }
        let guest = node.guest("behind").forwarded().start();
        let agent = Agent::start(node, &["--idle-timeout", &format!("{}s", IDLE_TIMEOUT.as_secs())]);
        Self { agent, guest, lab, _server: server }
    }

    /// Keeps three connections offloaded for longer than the idle time-out, and ends each in its own way.
    fn talk(&self, node: &Node, port: u16) -> Vec<Value> {
        for proto in ["tcp", "udp"] {
            node.sysctl(&format!("net.netfilter.nf_flowtable_{proto}_timeout"), "5");
        }
        // Conntrack cannot check a reset's sequence number after an offload, so it keeps the entry this long.
        node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_unacknowledged", "10");
        let (client, outside) = (self.guest.traffic("client"), self.lab.outside());
        let [closed, reset] = [outside.v4(port), outside.v6(port)].map(|to| client.connect(to));
        let socket = client.udp(Listen::V4(0));
        let seen = [closed.greeting().peer, reset.greeting().peer, socket.ask(outside.v4(port)).peer];
        let until = Instant::now() + IDLE_TIMEOUT * 2;
        wait_until("the idle time-out to have passed", || {
            [&closed, &reset].iter().for_each(|connection| _ = connection.round_trips(1, 500));
            socket.ask(outside.v4(port));
            std::thread::sleep(Duration::from_millis(200));
            Instant::now() > until
        });
        assert!(offloaded(node) >= 3);
        let filter = ["--port", &port.to_string()];
        let flows = self.agent.flows(&filter);
        assert_eq!(flows.iter().map(|flow| &flow["end"]).collect::<Vec<_>>(), [&Value::Null; 3], "{flows:?}");

        closed.finish();
        reset.reset();
        let flows = self.agent.ended(&filter, 3);
        for seen in seen {
            let flow = flows.iter().find(|flow| flow["outside"] == seen.to_string()).unwrap();
            assert_has(flow, json!({"direction": "forward", "outcome": "established"}));
        }
        flows
    }

    fn source(&self) -> Option<Value> {
        let sources = self.agent.status()["sources"].take();
        sources.as_array().unwrap().iter().find(|source| source["name"] == "flowtables").cloned()
    }
}

#[test]
#[ignore = "needs flowtables: make test-data-planes"]
fn forwarded_connections_have_whole_counts_or_none() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let router = Router::start(&lab, &node);
    let (agent, guest) = (&router.agent, &router.guest);
    let (truth, older_truth) = (Counters::of_port(guest, 81), Counters::of_port(guest, 82));
    let echo = lab.outside().traffic("echo");
    let older = guest.traffic("older").connect(lab.outside().v4(echo.serve_tcp(Listen::V4(82), Serve::Echo)));
    older.round_trips(5, 500);
    agent.flows_when(&["--port", "82"], |flows| tally(flows, "tx") == older_truth.read("tx"));

    offload(&node, 1, "");
    wait_until("the status to name the flowtable", || router.source().is_some());
    let source = router.source().unwrap();
    assert_has(&source, json!({"health": "degraded", "fix": "add `counter` to the flowtable"}));
    assert!(source["detail"].as_str().unwrap().contains("inet fast path"), "{source}");
    older.round_trips(5, 500);
    for flow in router.talk(&node, 80) {
        assert_has(&flow, json!({"tx_bytes": null, "rx_bytes": null}));
    }
    // The record that has counts has ended, and one without any goes on.
    let mut flows = agent.flows(&["--port", "82"]);
    flows.sort_by_key(|flow| flow["id"].to_string());
    let told: Vec<_> =
        flows.iter().map(|flow| (flow["tx_bytes"].is_u64(), flow["end"].is_string())).collect();
    assert_eq!(told, [(true, true), (false, false)], "{flows:?}");

    node.nft("delete table inet fast");
    offload(&node, 1, "counter;");
    wait_until("the status to be well", || router.source().is_none());
    let flows = router.talk(&node, 81);
    assert_eq!((tally(&flows, "tx"), tally(&flows, "rx")), (truth.read("tx"), truth.read("rx")));
}
