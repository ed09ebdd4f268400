//! A hub answers a server's log of what a tenant did.

use std::time::Duration;

use podwire_lab::{Listen, Serve};
use serde_json::json;

use crate::insight::start;
use crate::shop::{Shop, eventually};
use crate::steps::{Step, steps};
use crate::support::{lines, now};

pub(crate) const STEPS: &[Step] = steps![a_victims_log_leads_to_a_customers_workload];

fn a_victims_log_leads_to_a_customers_workload(shop: &Shop) {
    let pod = start(shop, "trial", &[("brute", "n2")]).remove(0);
    shop.cluster.kubectl(&["label", "namespace", "trial", "customer=c-4711"]);
    let (server, client) = (shop.outside.traffic("victim"), pod.traffic("hydra"));
    let victim = shop.outside.v4(server.serve_tcp(Listen::V4(7422), Serve::greet("victim")));
    // The victim's own end stands first, so only the hub can tell which is ours.
    let visit = || format!("{} blocked {victim} {}\n", now(), client.visit(victim, 1, 0..0)[0].greeting.peer);
    eventually(json!({"customer": "c-4711"}), || {
        visit();
        let flows = shop.hub.flows(&["-n", "trial", "--to-port", "7422"]);
        flows.last().map(|flow| flow["owner"]["namespace_labels"].clone()).unwrap_or_default()
    });
    let log = format!("{}/victim.log", shop.files);
    std::fs::write(&log, [visit(), visit()].concat()).unwrap();
    client.scan(shop.outside.ipv6(), &[7422], Duration::from_secs(1));

    let owner = json!({"name": "Deployment trial/brute", "owner": {"namespace_labels": {"customer": "c-4711"}}, "activity": [{"port": 7422, "other_addresses": 1}]});
    eventually(json!({"verdict": "exact", "lines": 2, "owners": [owner]}), || {
        let output = shop.hub.output(&["whois", "--file", &log, "--within", "1s", "--verdict"]);
        lines(&output.stdout).pop().unwrap_or(output.stderr.into())
    });
    let since = lines(&shop.hub.output(&["whois", "--file", &log]).stdout).remove(0);
    let by_port = shop.hub.output(&[
        "whois",
        since["question"]["address"].as_str().unwrap(),
        "--peer",
        ":7422",
        "--since",
        since["at"].as_str().unwrap(),
        "--within",
        "1s",
    ]);
    assert!(by_port.status.success() && by_port.stdout.contains(pod.pod_name()), "{by_port:?}");
}
