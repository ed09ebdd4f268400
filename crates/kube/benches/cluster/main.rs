//! The memory and speed of a hub's view of a synthetic cluster, listed over HTTP as a real one is.
//!
//! Runs at 500 and at 5,000 nodes, each in a process of its own, or at the number given.
#![allow(clippy::unwrap_used, reason = "a broken fixture must fail the benchmark")]

#[path = "../../tests/support/http.rs"]
mod http;
mod synthetic;

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use podwire_kube::{Cluster, Scope};
use podwire_model::{Endpoint, FarEnd, Findings, Lookups, Proto};
use synthetic::Synthetic;

const WATCHES: usize = 8;
const BATCH: usize = 256;

fn main() {
    match std::env::args().find_map(|argument| argument.parse().ok()) {
        Some(nodes) => tokio::runtime::Runtime::new().unwrap().block_on(measure(Synthetic { nodes })),
        None => {
            for nodes in ["500", "5000"] {
                assert!(
                    Command::new(std::env::current_exe().unwrap()).arg(nodes).status().unwrap().success()
                );
            }
        }
    }
}

async fn measure(synthetic: Synthetic) {
    let watches = Arc::new(Mutex::new(Vec::<TcpStream>::new()));
    let opened = watches.clone();
    let api = http::serve(move |request, mut stream| {
        if request.is_watch() {
            http::answer(&mut stream, 200, "");
            opened.lock().push(stream);
        } else {
            http::answer(&mut stream, 200, &page(synthetic, &request));
        }
    })
    .await;
    let listed = async |what: &str| {
        let began = Instant::now();
        while watches.lock().len() < WATCHES {
            assert!(began.elapsed() < Duration::from_secs(600), "the lists did not end");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let (resident, peak) = (mebibytes("VmRSS:"), mebibytes("VmHWM:"));
        println!("  {what}: {:.1?}, {resident} MiB resident, {peak} MiB at the peak", began.elapsed());
    };

    println!(
        "{} nodes, {} pods ({} MiB resident when empty)",
        synthetic.nodes,
        synthetic.pods(),
        mebibytes("VmRSS:")
    );
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, Vec::new());
    listed("first list").await;
    for mut watch in std::mem::take(&mut *watches.lock()) {
        writeln!(watch, r#"{{"type":"ERROR","object":{{"code":410}}}}"#).unwrap();
    }
    listed("relist of everything").await;
    tokio::task::block_in_place(|| look_up(&cluster, synthetic));
}

fn page(synthetic: Synthetic, request: &http::Request) -> String {
    let number = |key: &str| request.query.get(key).map_or(0, |text| text.parse::<u32>().unwrap());
    let (first, count) = (number("continue"), synthetic.count(request.resource()));
    let end = count.min(first + number("limit"));
    let items: Vec<String> = (first..end).map(|item| synthetic.object(request.resource(), item)).collect();
    let next = if end < count { end.to_string() } else { String::new() };
    format!(r#"{{"metadata":{{"resourceVersion":"1","continue":"{next}"}},"items":[{}]}}"#, items.join(","))
}

/// On one thread, about pods chosen at random, so that the processor's caches help no more than in life.
fn look_up(cluster: &Cluster, synthetic: Synthetic) {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut answered, mut hub, mut agent) = (0, Duration::ZERO, Duration::ZERO);
    while hub < Duration::from_secs(2) {
        let at = SystemTime::now().into();
        let (far_ends, expected): (Vec<_>, Vec<_>) =
            (0..BATCH).map(|_| question(synthetic, &mut random)).map(|(end, name)| ((end, at), name)).unzip();
        let request = serde_json::to_vec(&Lookups { far_ends, pods: Vec::new() }).unwrap();

        let began = Instant::now();
        let reply =
            serde_json::to_vec(&cluster.look_up("node-0", &serde_json::from_slice(&request).unwrap()));
        hub += began.elapsed();

        let began = Instant::now();
        let findings: Findings = serde_json::from_slice(&reply.unwrap()).unwrap();
        agent += began.elapsed();
        assert!(findings.far_ends.iter().map(|found| &found.peer.identity.name).eq(&expected));
        answered += BATCH;
    }
    let rate = |spent: Duration| answered as f64 / spent.as_secs_f64();
    println!("  {:.0} look-ups a second on one thread, reading and writing JSON", rate(hub));
    println!("  {:.0} a second with the agent's reading of the answers too", rate(hub + agent));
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

fn mebibytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}
