//! Records have nftables' counts, and totals have each byte and each connection once.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::call::Call;
use super::{OUTSIDE_PORT, Suite};
use crate::platform::{BACKEND_PORT, Proxy};
use crate::support::{Counters, assert_has, has, tally};

const CLIENT: &str = "bulk";

pub(super) fn are_counted_once(suite: &Suite) {
    let Suite { platform, agent, .. } = suite;
    let client = &platform.clients[0];
    let mut ports = vec![OUTSIDE_PORT, BACKEND_PORT, Proxy::TUNNEL_PORT];
    ports.extend(platform.service.first().map(|service| service.port()));
    // A leg that is redirected to a proxy has another port by now, and its replies come by loopback.
    let truth = Counters::with(&client.host, |way| {
        let end = if way == "tx" { "th dport" } else { "iifname != lo th sport" };
        format!("meta l4proto {{ tcp, udp }} {end} {{ {} }} counter name {way}", list(&ports))
    });

    let direct = platform.backends.iter().flat_map(|backend| suite.addresses_of(&backend.host, BACKEND_PORT));
    let ways = suite.ways_to(suite.outside_addresses().chain(direct).chain(platform.service.clone()));
    let process = client.host.traffic(CLIENT);
    let (mut connections, mut tunnels) = (0, HashSet::new());
    // Each call has its own port, or one to the Service could repeat the tuple of one to a backend.
    for (port, way) in (19000..).zip(&ways) {
        let call = Call::open(&client.host, &process, port, *way);
        let is_pooled = suite.proxy_of(call.socket).is_some_and(|proxy| proxy.pools)
            && call.dialled.port() != OUTSIDE_PORT;
        if !is_pooled || tunnels.insert((call.greeting.tag.clone(), call.dialled.is_ipv4())) {
            connections += 1;
        }
        call.talk();
        call.close();
    }

    ports.extend(platform.overlay_port.into_iter().chain([Proxy::OUTBOUND_PORT]));
    let ports = list(&ports);
    let leaves_the_client = |flow: &&Value| {
        let is_redirected =
            platform.proxy.is_some() && has(flow, &json!({"proto": "tcp", "owner": {"process": CLIENT}}));
        has(flow, &json!({"direction": "out", "owner": client.identity})) && !is_redirected
    };
    let counted =
        |flows: &[Value]| ["tx", "rx"].map(|way| tally(flows.iter().filter(leaves_the_client), way));
    let flows = agent.flows_when(&["--port", &ports], |flows| {
        let truth = ["tx", "rx"].map(|way| truth.read(way));
        flows.iter().filter(leaves_the_client).count() >= connections && counted(flows) == truth
    });
    assert_eq!(flows.iter().filter(leaves_the_client).count(), connections, "{}", json!(flows));

    // Conntrack's own records of the same traffic, if there are any, come last.
    suite.wait_for_a_later_round();
    let [tx, rx] = counted(&flows);
    let expected = json!({"bytes": tx.0 + rx.0, "packets": tx.1 + rx.1, "connections": connections});
    let total = agent.flows(&["--port", &ports, "--group-by", "node"]).remove(0);
    assert!(
        has(&total, &expected),
        "expected {expected} in {total}, of {}",
        json!(agent.flows(&["--port", &ports]))
    );

    if let Some(port) = platform.overlay_port {
        let outer = agent.flows_when(&["--port", &port.to_string()], |flows| tally(flows, "tx").0 > 10_000);
        outer.iter().for_each(|flow| assert_has(flow, json!({"tunnel": true})));
    }
}

fn list(ports: &[u16]) -> String {
    ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",")
}
