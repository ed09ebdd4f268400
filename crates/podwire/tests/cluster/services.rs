//! Every kind of Service, through the rules of the real kube-proxy.

use std::net::SocketAddr;

use podwire_lab::{Cluster, Listen, Serve};
use serde_json::{Value, json};

use crate::shop::{
    BALANCER_IP, BULK, DIRECT, DOOR, EXTERNAL_IP, NODE_PORT, PAY, PUBLIC, Shop, WEB, eventually, look_up,
    record,
};
use crate::steps::{Step, steps};
use crate::support::{Counters, assert_has, tally};

pub(crate) const STEPS: &[Step] = steps![
    one_record_tells_the_whole_story,
    bytes_through_a_service_count_once_in_every_grouping,
    a_node_port_to_another_node_is_one_answer_with_both_hops,
    balancer_and_external_addresses_name_their_service,
    a_headless_service_is_named_with_its_pod,
    a_service_with_no_backend_is_itself_the_peer,
    a_sidecar_makes_one_edge_and_its_inner_leg_is_not_billed,
    an_address_rewritten_at_connect_still_has_its_service,
];

fn one_record_tells_the_whole_story(shop: &Shop) {
    let client = shop.cart.traffic("story");
    for dialled in [WEB.v4(), WEB.v6()] {
        look_up(&shop.cart, Cluster::DNS, &WEB.dns_name(), dialled.ip());
        let connection = client.connect(dialled);
        let (local, backend) = (connection.local(), shop.backend(WEB, dialled));
        assert_eq!(connection.greeting().peer, local);
        connection.round_trips(10, 1000);

        let cart = json!({
            "kind": "pod", "namespace": "shop", "name": shop.cart.pod_name(), "uid": shop.cart.uid(),
            "workload": "cart", "workload_kind": "Deployment", "zone": "a", "region": "lab",
        });
        let story = json!({
            "cluster": "lab", "node": "n1", "proto": "tcp", "direction": "out", "outcome": "established",
            "owner": cart, "outside": null, "backend": backend, "peer": shop.web_behind(WEB),
            "dns": "web.shop.svc.cluster.local",
        });
        let open = record(&shop.n1, local, dialled, story.clone());
        assert_has(
            &open,
            json!({"end": null, "owner": {"container": "main", "pid": client.pid(), "process": "story"}}),
        );
        connection.finish();

        let ended = shop
            .n1
            .flows_when(&["--process", "story"], |flows| flows.iter().all(|flow| flow["end"].is_string()));
        let ended = ended.iter().find(|flow| flow["id"] == open["id"]).unwrap();
        assert_has(ended, story);
        assert!(ended["start"].as_str() <= ended["end"].as_str(), "{ended}");
        let counts = [tally([ended], "tx"), tally([ended], "rx")];
        assert!(counts.iter().all(|&(bytes, packets)| bytes > 10_000 && packets > 10), "{ended}");

        let served = json!({
            "node": "n2", "direction": "in", "peer": cart, "dns": null, "rx_bytes": ended["tx_bytes"],
            "owner": {"name": shop.web.pod_name(), "workload": "web", "zone": "b", "pid": shop.server.pid()},
        });
        assert_eq!(record(&shop.n2, backend, local, served)["peer"]["node"], "n1");
    }

    let filters = ["--workload", "cart", "--service", "web", "--fqdn", "web.shop.*", "--group-by"];
    let row = json!({
        "workload": "cart", "service": "shop/web", "dns": WEB.dns_name(), "zone": "a", "peer_zone": "b",
        "connections": 2,
    });
    let fields = ["workload,service,dns,zone,peer-zone"];
    eventually(json!([row]), || shop.hub.flows(&[&filters[..], &fields].concat()).into());
}

fn bytes_through_a_service_count_once_in_every_grouping(shop: &Shop) {
    let truth = Counters::of_port(&shop.web, BULK.target());
    let client = shop.cart.traffic("bulk");
    for dialled in [BULK.v4(), BULK.v6()] {
        let connection = client.connect(dialled);
        connection.greeting();
        // Messages of one packet, because nftables counts an offloaded buffer as one.
        connection.round_trips(200, 1000);
        connection.finish();
    }
    let port = BULK.target().to_string();
    for agent in [&shop.n1, &shop.n2] {
        agent.ended(&["--port", &port], 2);
    }
    let (up, down) = (truth.read("rx").0, truth.read("tx").0);
    let totals = |fields| shop.hub.flows(&["--port", &port, "--group-by", fields]);

    let sorted = |mut rows: Vec<Value>| {
        rows.sort_by_key(|row| row["zone"].to_string());
        rows.into()
    };
    let crossings = json!([
        {"zone": "a", "peer_zone": "b", "service": "shop/bulk", "bytes": up},
        {"zone": "b", "peer_zone": "a", "service": "shop/bulk", "bytes": down},
    ]);
    eventually(crossings, || sorted(totals("zone,peer-zone,service")));
    for fields in ["proto", "node", "namespace", "workload", "pod", "service", "dns", "zone", "peer"] {
        let rows = totals(fields);
        assert_eq!((sum(&rows, "bytes"), sum(&rows, "connections")), (up + down, 2), "{fields}: {rows:?}");
    }

    // Only the client's record has these, so it has to speak for both directions.
    let dialled = format!("{},{}", BULK.v4().ip(), BULK.v6().ip());
    for filter in [["--ip", &dialled], ["--process", "bulk"], ["--service", "shop/bulk"]] {
        let rows = shop.hub.flows(&[&filter[..], &["--group-by", "proto"]].concat());
        assert_eq!((sum(&rows, "bytes"), sum(&rows, "connections")), (up + down, 2), "{filter:?}: {rows:?}");
    }

    let rows = shop.hub.flows(&["--to-service", "shop/bulk", "--group-by", "service"]);
    assert_eq!((sum(&rows, "tx_bytes"), sum(&rows, "rx_bytes")), (up, down), "{rows:?}");

    // Asked alone, an agent is the only witness within reach, and counts both ways.
    let alone = shop.n1.flows(&["--port", &port, "--group-by", "node"]);
    assert_eq!(sum(&alone, "bytes"), up + down, "{alone:?}");
}

fn a_node_port_to_another_node_is_one_answer_with_both_hops(shop: &Shop) {
    let (truth, n1) = (Counters::of_port(shop.outside, NODE_PORT), shop.cluster.node(1));
    let client = shop.outside.traffic("visitor");
    for dialled in [n1.v4(NODE_PORT), n1.v6(NODE_PORT)] {
        let connection = client.connect(dialled);
        let (visitor, seen) = (connection.local(), connection.greeting().peer);
        assert_eq!(seen.ip(), dialled.ip(), "kube-proxy hides the visitor behind the first node");
        connection.round_trips(50, 1000);

        let backend = shop.backend(DOOR, dialled);
        let hops = json!([
            {"node": "n1", "direction": "forward", "local": visitor, "remote": dialled, "outside": seen,
             "backend": backend, "peer": shop.web_behind(DOOR)},
            {"node": "n2", "direction": "in", "local": backend, "remote": seen,
             "owner": {"name": shop.web.pod_name(), "workload": "web"}},
        ]);
        eventually(json!({"answer": "exact", "matches": hops, "gaps": []}), || {
            let mut answer = shop.hub.whois(dialled, visitor);
            answer["matches"].as_array_mut().unwrap().sort_by_key(|hop| hop["node"].to_string());
            answer
        });
        connection.finish();
    }
    let port = DOOR.target().to_string();
    for agent in [&shop.n1, &shop.n2] {
        agent.ended(&["--port", &port], 2);
    }
    let total = json!([{"bytes": truth.read("tx").0 + truth.read("rx").0, "connections": 2}]);
    eventually(total, || shop.hub.flows(&["--port", &port, "--group-by", "proto"]).into());
}

fn balancer_and_external_addresses_name_their_service(shop: &Shop) {
    let (inside, outside) = (shop.cart.traffic("insider"), shop.outside.traffic("customer"));
    let mut visits = Vec::new();
    for address in [BALANCER_IP, EXTERNAL_IP] {
        shop.outside.ip(&format!("route add {address} via {}", shop.cluster.node(1).ipv4()));
        let dialled = SocketAddr::from((address, 80));
        for (client, direction) in [(&inside, "out"), (&outside, "forward")] {
            visits.push((client.visit(dialled, 1, 0..0).remove(0), dialled, direction));
        }
    }
    for (visit, dialled, direction) in visits {
        let expected = json!({
            "direction": direction, "outside": visit.greeting.peer, "backend": shop.backend(PUBLIC, dialled),
            "peer": shop.web_behind(PUBLIC),
        });
        record(&shop.n1, visit.local, dialled, expected);
    }
}

fn a_headless_service_is_named_with_its_pod(shop: &Shop) {
    let db = shop.cluster.pod("shop", "db-0");
    let server = db.traffic("postgres");
    server.serve_tcp(Listen::V4(5432), Serve::greet("db"));
    let name = "db-0.db.shop.svc.cluster.local";
    look_up(&shop.cart, Cluster::DNS, name, db.ipv4().into());

    let visit = shop.cart.traffic("psql").visit(db.v4(5432), 1, 0..0).remove(0);
    let peer = json!({
        "kind": "pod", "name": "db-0", "workload": "db", "workload_kind": "StatefulSet",
        "service": "db", "service_namespace": "shop",
    });
    record(&shop.n1, visit.local, db.v4(5432), json!({"backend": null, "peer": peer, "dns": name}));
}

fn a_service_with_no_backend_is_itself_the_peer(shop: &Shop) {
    let attempt = shop.cart.traffic("hopeful").scan([10, 96, 0, 99], &[80], podwire_lab::patience())[0];
    assert_eq!(attempt.outcome, podwire_lab::Outcome::Refused);
    let peer = json!({"kind": "service", "service": "deserted", "service_namespace": "shop", "uid": null});
    record(
        &shop.n1,
        attempt.local,
        attempt.remote,
        json!({"backend": null, "peer": peer, "outcome": "refused"}),
    );
}

fn a_sidecar_makes_one_edge_and_its_inner_leg_is_not_billed(shop: &Shop) {
    let pod = shop.cluster.pod("shop", "meshed");
    // As in Istio, whatever is not the proxy's own goes to the proxy.
    pod.nft(
        "table ip mesh {
             chain out { type nat hook output priority -100; meta skuid != 1337 tcp dport 80 redirect to :15001; }
         }",
    );
    let truth = Counters::with(&pod, |name| match name {
        "tx" => "tcp dport 80 counter name tx".into(),
        _ => "iifname eth0 tcp sport 80 counter name rx".into(),
    });
    let relay = format!("--reuid=1337 socat -d -d -t 30 TCP4-LISTEN:15001 TCP4:{}", PAY.v4());
    let mut proxy = shop.cluster.container(&pod, 1).spawn("setpriv", &relay.split(' ').collect::<Vec<_>>());
    proxy.wait_for_output("listening on");

    let connection = pod.traffic("app").connect(PAY.v4());
    let edge = connection.greeting().peer;
    assert_ne!(edge, connection.local());
    connection.round_trips(50, 1000);
    connection.finish();
    proxy.wait();

    let expected = json!({"owner": {"container": "proxy", "process": "socat"}, "peer": shop.web_behind(PAY)});
    record(&shop.n1, edge, PAY.v4(), expected);
    shop.n1.ended(&["--pod", "meshed", "--proto", "tcp"], 3);
    let bytes = truth.read("tx").0 + truth.read("rx").0;
    let filters = ["--pod", "meshed", "--proto", "tcp", "--group-by"];
    let edges = json!([{"peer_workload": "web", "bytes": bytes}]);
    eventually(edges, || shop.n1.flows(&[&filters[..], &["peer-workload"]].concat()).into());
    let total = json!([{"bytes": bytes, "connections": 1}]);
    eventually(total, || shop.hub.flows(&[&filters[..], &["namespace"]].concat()).into());
}

fn an_address_rewritten_at_connect_still_has_its_service(shop: &Shop) {
    let backend = shop.backend(DIRECT, DIRECT.v4());
    let mut balancer = shop.cluster.node(1).balance_sockets(podwire_lab::Attach::Links).unwrap();
    balancer.add_service(DIRECT.v4(), &[backend]);
    let visit = shop.cart.traffic("rewritten").visit(DIRECT.v4(), 1, 0..0).remove(0);
    assert_eq!(visit.greeting.tag, DIRECT.name);
    let translated =
        shop.cluster.node(1).run("conntrack", &["-L", "--orig-dst", &DIRECT.v4().ip().to_string()]);
    assert_eq!(translated, "", "netfilter must not have seen the Service's address");

    record(&shop.n1, visit.local, DIRECT.v4(), json!({"backend": backend, "peer": shop.web_behind(DIRECT)}));
}

pub(crate) fn sum(rows: &[Value], field: &str) -> u64 {
    rows.iter().filter_map(|row| row[field].as_u64()).sum()
}
