//! Each connection gets the name that its own workload asked the real CoreDNS for.

use std::time::{Duration, Instant};

use podwire_lab::{Cluster, wait_until};
use serde_json::{Value, json};

use crate::shop::{CACHED, SEARCH, STREAM, Shop, eventually, look_up, record};
use crate::steps::{Step, steps};
use crate::support::{Counters, lines, tally};

pub(crate) const STEPS: &[Step] = steps![
    a_name_that_leads_through_a_cname_outlasts_its_ttl,
    a_short_name_is_recorded_as_the_search_path_completed_it,
    a_node_local_resolver_is_counted_and_its_answers_learnt,
];

fn a_name_that_leads_through_a_cname_outlasts_its_ttl(shop: &Shop) {
    let (alias, dialled) = ("alias.shop.svc.cluster.local", STREAM.v4());
    let neighbour = shop.cluster.pod("shop", "neighbour");
    let (client, follower) = (shop.cart.traffic("streamer"), shop.n1.follow(&["--process", "streamer"]));
    look_up(&shop.cart, Cluster::DNS, alias, dialled.ip());
    let expiry = Instant::now() + Duration::from_secs(Cluster::DNS_TTL + 1);
    let connection = client.connect(dialled);
    let local = connection.local();
    connection.greeting();

    // Other owners on the node asked for nothing, and must not get this one's name.
    for host in [&*neighbour, shop.cluster.node(1)] {
        let visit = host.traffic("stranger").visit(dialled, 1, 0..0).remove(0);
        record(&shop.n1, visit.local, dialled, json!({"peer": shop.web_behind(STREAM), "dns": null}));
    }

    wait_until("the answer to expire", || {
        connection.round_trips(1, 100);
        Instant::now() > expiry
    });
    // Nor does a later answer for the same address rename the connection.
    look_up(&shop.cart, Cluster::DNS, &STREAM.dns_name(), dialled.ip());
    connection.round_trips(1, 100);
    connection.finish();

    wait_until("the last interval", || {
        lines(&follower.stdout()).iter().any(|interval| interval["final"] == true)
    });
    let intervals = lines(&follower.stdout());
    assert!(
        intervals.len() > 1 && intervals.iter().all(|interval| interval["dns"] == alias),
        "{intervals:#?}"
    );
    shop.n1.ended(&["--process", "streamer"], 1);
    record(&shop.n1, local, dialled, json!({"dns": alias, "peer": shop.web_behind(STREAM)}));
}

fn a_short_name_is_recorded_as_the_search_path_completed_it(shop: &Shop) {
    // The container's own program, with the C library's resolver and the kubelet's resolv.conf.
    let exec = ["-n", "shop", "exec", shop.cart.pod_name(), "--", "nc", "search.shop", "80"];
    let greeting = shop.cluster.kubectl(&exec);
    assert!(greeting.ends_with(" search\n"), "{greeting}");
    let local = greeting.split(' ').next().unwrap();

    let expected = json!([{
        "local": local, "dns": SEARCH.dns_name(), "owner": {"workload": "cart", "process": "nc"},
        "peer": shop.web_behind(SEARCH),
    }]);
    eventually(expected, || shop.n1.flows(&["--service", "shop/search"]).into());
    // Its questions are flows too, to the Service of CoreDNS.
    shop.n1.flows_when(&["--process", "nc", "--service", "kube-system/kube-dns"], |flows| !flows.is_empty());
}

fn a_node_local_resolver_is_counted_and_its_answers_learnt(shop: &Shop) {
    let (_resolver, address) = (shop.cluster.start_node_resolver(1), Cluster::NODE_DNS);
    let truth = Counters::with(&shop.cart, |name| {
        format!("ip {} {address} counter name {name}", if name == "tx" { "daddr" } else { "saddr" })
    });
    let client = shop.cart.traffic("cached");
    look_up(&shop.cart, address, &CACHED.dns_name(), CACHED.v4().ip());
    let visit = client.visit(CACHED.v4(), 1, 0..0).remove(0);
    let filter = ["--orig-src", &shop.cart.ipv4().to_string(), "--orig-dst", &address.to_string()];
    assert_eq!(shop.cluster.node(1).run("conntrack", &[&["-L"], &filter[..]].concat()), "");

    record(&shop.n1, visit.local, CACHED.v4(), json!({"dns": CACHED.dns_name()}));
    eventually(json!([truth.read("tx"), truth.read("rx")]), || {
        let mut flows = shop.n1.flows(&["--ip", &address.to_string()]);
        flows.retain(|flow: &Value| flow["owner"]["workload"] == "cart");
        json!([tally(&flows, "tx"), tally(&flows, "rx")])
    });
}
