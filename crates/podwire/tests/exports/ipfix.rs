//! IPFIX, to nfdump's collector.

use podwire_lab::{Lab, Receivers, wait_until};
use serde_json::{Value, json};

use crate::support::{Agent, Counters, assert_has};
use crate::{exporter_when, greeter, visit};

#[test]
fn nfdump_finds_a_connection_by_its_translated_port_also_after_an_outage() {
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["nfcapd", "nfdump"])) else { return };
    let (node, far, _server) = (lab.node().start(), lab.node().start(), greeter(&lab));
    node.nft("table inet shuffle { chain out { type nat hook postrouting priority 50; tcp dport 80 masquerade to :61000-62000; }; }");
    let (truth, guest) = (Counters::of_port(lab.outside(), 80), node.guest("cart").start());
    let agent = Agent::start(&node, &["--cri=none", "--export", &format!("ipfix://{}", far.v4(4739))]);
    let client = guest.traffic("curl");

    // Nothing listens yet.
    let (local, seen) = visit(&client, lab.outside().v4(80));
    assert_ne!(local.port(), seen.port());
    agent.ended(&["--port", "80"], 1);
    let sent = truth.read("rx");
    assert!(exporter_when(&agent, "unavailable")["problem"].as_str().unwrap().contains("refused"));

    far.sh("mkdir /run/flows");
    let mut collector = receivers.spawn(Some(&far), "nfcapd", &["-p", "4739", "-w", "/run/flows"]);
    exporter_when(&agent, "ok");
    let (local6, seen6) = visit(&client, lab.outside().v6(80));
    agent.ended(&["--port", "80"], 2);
    agent.stop();
    wait_until("the collector to read it all", || {
        far.run("ss", &["-Huln"]).split_whitespace().nth(1) == Some("0")
    });
    collector.terminate();
    assert!(collector.stderr().contains("Sequence Errors: 0, Bad Packets: 0"), "{}", collector.stderr());

    let find = |filter: String| -> Vec<Value> {
        let found = receivers.run(Some(&far), "nfdump", &["-R", "/run/flows", "-o", "json", &filter]);
        serde_json::from_str(&found).unwrap_or_else(|_| panic!("{found}"))
    };
    let found = find(format!("src nip {} and src nport {}", seen.ip(), seen.port()));
    assert_eq!(found.len(), 3, "{found:#?}");
    for record in &found {
        assert_has(
            record,
            json!({"src4_addr": local.ip(), "src_port": local.port(), "dst_port": 80, "proto": 6}),
        );
    }
    assert_has(&found[0], json!({"in_bytes": sent.0, "in_packets": sent.1}));
    assert_eq!([&found[1]["nat_event_id"], &found[2]["nat_event_id"]], ["4", "5"]);

    // nfdump 1.7.1 keeps the translated port of IPv6, but not the address.
    let found = find(format!("inet6 and src nport {}", seen6.port()));
    assert_eq!(found.len(), 3, "{found:#?}");
    found.iter().for_each(|it| assert_has(it, json!({"src6_addr": local6.ip(), "src_port": local6.port()})));
    assert_eq!(find(format!("dst ip {} and dst port {}", seen.ip(), seen.port())).len(), 1);
}
