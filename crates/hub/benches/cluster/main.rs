//! The memory and speed of a hub that watches a synthetic cluster, with a link over TLS to every node.
//!
//! Runs at 500 and at 5,000 nodes, or at the number given.
#![allow(clippy::unwrap_used, reason = "a broken fixture must fail the benchmark")]

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/hub/agent.rs"]
mod agent;
mod api_server;
#[path = "../../../kube/tests/support/http.rs"]
mod http;
#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/hub/pki.rs"]
mod pki;
mod process;
mod synthetic;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, stream};
use podwire_api::{Client, Credentials, Hubs};
use podwire_model::{Endpoint, FarEnd, Health, Lookups, Proto};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::agent::Script;
use crate::api_server::ApiServer;
use crate::pki::Pki;
use crate::process::{AS_HUB, Hub};
use crate::synthetic::Synthetic;

/// A hub takes 128 connections at once from one address.
const DIALLED_AT_ONCE: usize = 100;
const ASKING_AT_ONCE: usize = 16;
const BATCH: usize = 64;
const BATCHES: usize = 10_000;
/// As long as a service account's.
const TOKEN_BYTES: usize = 1200;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Some(rest) = arguments.strip_prefix(&[AS_HUB.to_owned()]) {
        return Hub::run(rest.try_into().unwrap());
    }
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let asked = arguments.iter().find_map(|argument| argument.parse().ok());
    for nodes in asked.map_or(vec![500, 5000], |nodes| vec![nodes]) {
        tokio::runtime::Runtime::new().unwrap().block_on(measure(Synthetic { nodes }));
    }
}

async fn measure(synthetic: Synthetic) {
    println!("{} nodes, {} pods", synthetic.nodes, synthetic.pods());
    let (pki, api) = (Pki::new(), ApiServer::start(synthetic));
    let hub = Hub::start(&pki, api.kubeconfig.path());
    wait_until(|| api.has_been_listed()).await;
    hub.report("the first list");

    let links = stream::iter(0..synthetic.nodes).map(|node| link(&hub, &pki, node));
    let agents: Vec<Hubs> = links.buffer_unordered(DIALLED_AT_ONCE).collect().await;
    hub.report("linking every node");

    look_up(&hub, &agents, synthetic).await;
    hub.report("those look-ups");

    let user = Client::of_hub(hub.address.to_string().parse().unwrap(), &pki.token("admin")).unwrap();
    assert_eq!(user.cluster_status().await.unwrap().nodes.len(), agents.len());
    hub.report("a question to every node");

    api.expire_watches();
    wait_until(|| api.has_been_listed()).await;
    hub.report("listing everything again");
}

async fn link(hub: &Hub, pki: &Pki, number: u32) -> Hubs {
    let node = format!("node-{number}");
    let token_file = Some(pki.write(&node, format!("{node}.{}", "x".repeat(TOKEN_BYTES))));
    let (url, credentials) =
        (hub.address.to_string().parse().unwrap(), Credentials { token_file, ..pki.anonymous() });
    let (hubs, links) = Hubs::dial(&[url], &node, credentials).unwrap();
    tokio::spawn(links.serve(Arc::new(Script::new(&[], &[])), std::future::pending::<()>()));
    wait_until(|| hubs.status().health == Health::Ok).await;
    hubs
}

/// The agents take turns, and ask about pods chosen at random, so that the processor's caches help no more
/// than in life.
async fn look_up(hub: &Hub, agents: &[Hubs], synthetic: Synthetic) {
    let (began, cpu_before) = (Instant::now(), hub.cpu_seconds());
    let ask = |(seed, agent): (u64, &Hubs)| {
        let agent = agent.clone();
        tokio::spawn(async move {
            let (mut random, at) = (fastrand::Rng::with_seed(seed), SystemTime::now().into());
            let questions = (0..BATCH).map(|_| question(synthetic, &mut random));
            let (far_ends, expected): (Vec<_>, Vec<_>) =
                questions.map(|(end, name)| ((end, at), name)).unzip();
            let findings = agent.look_up(&Lookups { far_ends, ..Lookups::default() }).await.unwrap();
            assert_eq!(
                Vec::from_iter(findings.far_ends.iter().map(|it| it.peer.identity.name.clone())),
                expected
            );
        })
    };
    let batches = stream::iter((0..).zip(agents.iter().cycle()).take(BATCHES)).map(ask);
    batches.buffer_unordered(ASKING_AT_ONCE).for_each(async |batch| batch.unwrap()).await;
    let answered = (BATCHES * BATCH) as f64;
    println!(
        "  {:.0} look-ups a second of the hub's CPU; {:.0} by the clock, with the agents on the same cores",
        answered / (hub.cpu_seconds() - cpu_before),
        answered / began.elapsed().as_secs_f64(),
    );
}

/// Four in ten go through a Service, two straight to a pod, two come from one, and two leave the cluster.
fn question(synthetic: Synthetic, random: &mut fastrand::Rng) -> (FarEnd, Option<String>) {
    let pod = random.u32(..synthetic.pods());
    let (v4, v6) = synthetic.pod_addresses(pod);
    let end = |ip: IpAddr, port| Endpoint::new(ip, port);
    let name = Some(Synthetic::pod_name(pod));
    let (address, backend, name) = match random.u8(..10) {
        0..4 => {
            (end(Synthetic::service_address(pod).into(), Some(80)), Some(end(v4.into(), Some(8080))), name)
        }
        4..6 => (end(v6.into(), Some(8080)), None, name),
        6..8 => (end(v4.into(), None), None, name),
        _ => (end(Ipv4Addr::new(198, 51, 100, random.u8(..)).into(), Some(443)), None, None),
    };
    (FarEnd { proto: Proto::TCP, address, backend }, name)
}

async fn wait_until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(600), "the hub is stuck");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
