//! `exact` and `none` are earned. Where NAT cannot be seen, the agent says so and gives candidates.

use std::net::SocketAddr;

use podwire_lab::{Guest, Lab, Listen, Node, Serve, SnatMaps, Traffic, Visit, has_programs, wait_until};
use serde_json::{Value, json};

use crate::support::{Agent, PODWIRE, assert_has, lines, now};

/// Their packets are several times what the wire check looks at in a second.
const BURST: usize = 600;

fn tenant(node: &Node, name: &str) -> Guest {
    node.guest(name).cgroup(&format!("system.slice/{name}.service")).start()
}

fn start_server(lab: &Lab) -> (Traffic, SocketAddr) {
    let server = lab.outside().traffic("server");
    let port = server.serve_tcp(Listen::V4(80), Serve::greet("outside"));
    (server, lab.outside().v4(port))
}

fn without_the_wire(node: &Node) -> Agent<'_> {
    Agent::started(node, node.spawn("setpriv", &["--bounding-set", "-net_raw", PODWIRE, "agent"]))
}

fn owners(answer: &Value) -> Vec<&str> {
    answer["matches"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["owner"]["name"].as_str().unwrap())
        .collect()
}

/// The verdicts about every twentieth line of the server's log, each of which must list `owner`.
fn verdicts(agent: &Agent, lab: &Lab, visits: &[Visit], to: SocketAddr, owner: &str) -> Vec<Value> {
    let log: String =
        visits.iter().step_by(20).map(|visit| format!("{} {to}\n", visit.greeting.peer)).collect();
    let file = format!("{}/server.log", lab.files());
    std::fs::write(&file, log).unwrap();
    let answers = lines(
        &agent.output(&["whois", "--file", &file, "--at", &now(), "--within", "2m", "-o", "json"]).stdout,
    );
    assert_eq!(answers.len(), visits.len().div_ceil(20));
    for answer in &answers {
        let is_right = if answer["answer"] == "exact" {
            owners(answer) == [owner]
        } else {
            owners(answer).contains(&owner)
        };
        assert!(is_right, "{answer:#}");
    }
    answers.iter().map(|answer| answer["answer"].clone()).collect()
}

#[test]
fn with_no_sight_of_the_translation_the_tenants_are_ranked_candidates() {
    let Some(lab) = Lab::start().filter(|_| has_programs(&["setpriv"])) else { return };
    let node = lab.node().start();
    let _plane = node.cilium().masquerade().maps(SnatMaps::Hidden).start();
    let (agent, (_server, to)) = (without_the_wire(&node), start_server(&lab));
    assert_has(&agent.source("wire"), json!({"health": "unavailable"}));
    assert!(agent.source("wire")["fix"].as_str().unwrap().contains("CAP_NET_RAW"));

    let tenants = [("red", 40001), ("blue", 40002)].map(|(name, port)| {
        let guest = tenant(&node, name);
        let connection = guest.traffic("client").connect_from(port, to);
        (connection.greeting().peer, connection, guest)
    });
    let (peer, at) = (to.to_string(), now());
    for ((seen, ..), ranking) in
        tenants.iter().zip([["red.service", "blue.service"], ["blue.service", "red.service"]])
    {
        for time in [&[][..], &["--at", &at, "--within", "0s"]] {
            let answer = agent.whois(seen, &[&["--peer", &peer], time].concat());
            assert_eq!(
                (&answer["answer"], owners(&answer)),
                (&json!("ambiguous"), ranking.to_vec()),
                "{answer:#}"
            );
            assert_has(&answer["matches"][0], json!({"outside_unknown": true, "outside": null}));
        }
    }
    // The doubt reaches no further than it must.
    assert_eq!(agent.whois(node.v4(40001), &["--peer", "192.0.2.99:80"])["answer"], "none");
    assert_has(&agent.who_is(tenants[0].1.local(), to), json!({"owner": {"name": "red.service"}}));
}

#[test]
fn on_a_busy_node_an_unknown_masquerade_is_noticed_and_every_connection_has_its_owner_listed() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let _plane = node.cilium().masquerade().notrack().random_ports().maps(SnatMaps::Hidden).start();
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));
    assert_has(&agent.source("wire"), json!({"health": "ok"}));

    let visits = tenant(&node, "red").traffic("client").visit(to, BURST, 0..0);
    let flows = agent.ended(&["--port", "80"], BURST);
    let (unseen, seen): (Vec<_>, Vec<_>) = flows.iter().partition(|flow| flow["outside_unknown"] == true);
    assert!(!unseen.is_empty() && !seen.is_empty(), "{} of {BURST} were seen", seen.len());
    for flow in seen {
        let is_it = |visit: &&Visit| {
            flow["local"] == json!(visit.local) && flow["outside"] == json!(visit.greeting.peer)
        };
        assert!(visits.iter().any(|visit| is_it(&visit)), "{flow}");
    }
    assert!(verdicts(&agent, &lab, &visits, to, "red.service").contains(&json!("ambiguous")));
    assert_has(&agent.source("wire"), json!({"health": "degraded"}));
}

#[test]
fn cilium_s_maps_give_what_the_wire_check_misses_until_they_disagree_with_it() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let mut cilium = node.cilium().masquerade().notrack().random_ports().start();
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));
    let (red, blue) = (tenant(&node, "red"), tenant(&node, "blue"));

    let visits = red.traffic("honest").visit(to, BURST, 20000..20000 + BURST as u16);
    for (visit, flow) in visits.iter().zip(by_port(agent.ended(&["--process", "honest"], BURST))) {
        assert_has(&flow, json!({"outside": visit.greeting.peer, "outside_unknown": null}));
    }
    assert_has(&agent.source("cilium"), json!({"health": "ok"}));

    cilium.lie(true);
    let client = blue.traffic("belied");
    wait_until("the lie to be noticed", || {
        client.visit(to, 1, 0..0);
        agent.source("cilium")["health"] == "degraded"
    });
    let visits = blue.traffic("doubted").visit(to, BURST, 21000..21000 + BURST as u16);
    for (visit, flow) in visits.iter().zip(by_port(agent.ended(&["--process", "doubted"], BURST))) {
        assert!(flow["outside"] == json!(visit.greeting.peer) || flow["outside_unknown"] == true, "{flow}");
    }
    assert!(verdicts(&agent, &lab, &visits, to, "blue.service").contains(&json!("ambiguous")));
}

fn by_port(mut flows: Vec<Value>) -> Vec<Value> {
    flows.sort_by_key(|flow| flow["local"].as_str().map(str::to_owned));
    flows
}

#[test]
fn maps_of_another_size_are_not_read() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let _cilium = node.cilium().masquerade().maps(SnatMaps::OtherSizes).start();
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));

    let cilium = agent.source("cilium");
    assert!(
        cilium["health"] == "degraded" && cilium["detail"].as_str().unwrap().contains("size"),
        "{cilium}"
    );
    let connection = tenant(&node, "red").traffic("client").connect(to);
    assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": {"name": "red.service"}}));
}

#[test]
fn routed_workloads_earn_a_none_once_the_wire_has_shown_no_nat() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    node.nft("flush chain inet lab postrouting");
    lab.outside().ip(&format!("route add 10.101.0.0/16 via {}", node.ipv4()));
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));
    let red = tenant(&node, "red");

    let visits = red.traffic("client").visit(to, BURST, 0..0);
    assert_eq!(visits[0].greeting.peer.ip(), red.ipv4());
    agent
        .ended(&["--port", "80"], BURST)
        .iter()
        .for_each(|flow| assert_has(flow, json!({"outside_unknown": null})));
    let open = red.traffic("client").connect(to);
    assert_eq!(agent.whois(node.v4(open.local().port()), &["--peer", &to.to_string()])["answer"], "none");
}

#[test]
fn a_socket_in_a_pods_namespace_is_that_pods_and_one_that_only_takes_its_address_is_not() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let [cart, proxy, forger] = ["cart", "proxy", "forger"].map(|name| node.pod("shop", name).start());
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));

    // The pod itself has sent nothing.
    let visitor = cart.in_cgroup_of(&proxy).traffic("ztunnel");
    let connection = visitor.connect(to);
    let owner = json!({"name": "cart", "container": null, "process": "ztunnel", "pid": visitor.pid()});
    assert_has(&agent.who_is(connection.greeting().peer, to), json!({"owner": owner}));

    forger.ip(&format!("address add {}/32 dev lo", cart.ipv4()));
    let socket = forger.traffic("forger").udp(Listen::At(cart.v4(5000)));
    socket.send(lab.outside().v4(9), 1);
    assert_has(&agent.flow_at(cart.v4(5000)), json!({"owner": {"name": "forger"}}));
}

#[test]
fn beside_cilium_a_burst_rules_out_none_but_not_exact() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let _cilium = node.cilium().masquerade().notrack().start();
    let (agent, (_server, to), red) = (Agent::start(&node, &[]), start_server(&lab), tenant(&node, "red"));
    assert_eq!(agent.whois(node.v4(9), &[])["answer"], "none");

    let client = red.traffic("client");
    let seen = client.connect_from(20000, to).greeting().peer;
    wait_until("the wire check to fall behind", || {
        client.visit(to, BURST / 2, 0..0);
        agent.whois(node.v4(9), &[])["answer"] == "not-recorded"
    });
    assert_has(&agent.whois(seen, &[]), json!({"answer": "exact"}));
}

#[test]
fn under_netfilter_an_attempt_that_a_firewall_drops_casts_no_doubt() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (agent, (_server, to)) = (Agent::start(&node, &[]), start_server(&lab));
    let (red, blue) = (tenant(&node, "red"), tenant(&node, "blue"));
    node.nft(&format!(
        "table ip wall {{ chain pods {{ type filter hook forward priority 0; ip saddr {} drop; }}; }}",
        blue.ipv4()
    ));

    let connection = red.traffic("client").connect(to);
    let (seen, attempts) = (connection.greeting().peer, blue.traffic("client").udp(Listen::V4(0)));
    attempts.send(to, 1);
    assert_has(
        &agent.flow_at(blue.v4(attempts.port())),
        json!({"outside_unknown": null, "backend_unknown": null}),
    );
    assert_has(&agent.whois(seen, &["--at", &now(), "--within", "0s"]), json!({"answer": "exact"}));
}

#[test]
fn a_packet_that_a_load_balancer_sends_back_has_still_left_as_it_did() {
    let Some(lab) = Lab::start() else { return };
    let (node, balancer) = (lab.node().start(), lab.node().start());
    let (web, red) =
        (node.guest("web").port(30080, 80, podwire_lab::Proto::Tcp).start(), tenant(&node, "red"));
    balancer.nft(&format!(
        "add rule inet lab ports tcp dport 80 dnat ip to {}
         add rule inet lab postrouting ct status dnat masquerade",
        node.v4(30080)
    ));
    let (agent, server) = (Agent::start(&node, &[]), web.traffic("server"));
    server.serve_tcp(Listen::V4(80), Serve::greet("web"));

    let connection = red.traffic("client").connect_from(40000, balancer.v4(80));
    let relayed = connection.greeting().peer;
    assert!(balancer.run("conntrack", &["-L"]).contains(&format!(
        "src={} dst={} sport=40000",
        node.ipv4(),
        balancer.ipv4()
    )));
    assert_has(
        &agent.who_is(node.v4(40000), balancer.v4(80)),
        json!({"owner": {"name": "red.service"}, "backend": null}),
    );
    assert_has(&agent.who_is(node.v4(30080), relayed), json!({"owner": {"process": "server"}}));
    assert_has(&agent.source("wire"), json!({"health": "ok"}));
}
