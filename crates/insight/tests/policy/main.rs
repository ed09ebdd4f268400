#![cfg(test)]

mod files;
mod generated;
mod tables;
mod unsure;

use podwire_insight::policy::{Blocked, Policies, Replay};
use podwire_model::Record;
use serde_json::{Value, json};

/// An end of a connection: a party, with its `address`.
fn pod(namespace: &str, name: &str, labels: Value) -> Value {
    json!({"kind": "pod", "namespace": namespace, "name": name, "labels": labels, "node": "n1", "address": "10.244.1.2"})
}

fn outside(address: &str) -> Value {
    json!({"kind": "external", "address": address})
}

/// The record of each end that is a pod. `port` is as in `tcp/80`.
fn records(from: &Value, to: &Value, port: &str) -> Vec<Record> {
    let (proto, port) = port.split_once('/').unwrap();
    let end = |party: &Value, port: &str| {
        std::net::SocketAddr::new(party["address"].as_str().unwrap().parse().unwrap(), port.parse().unwrap())
    };
    let (client, server) = (end(from, "40000"), end(to, port));
    let views = [("out", from, client, to, server), ("in", to, server, from, client)];
    let record = |(direction, owner, local, peer, remote): (_, &Value, _, &Value, _)| {
        let record = json!({
            "id": "1", "start": "2026-01-06T09:14:03Z", "node": owner["node"], "proto": proto, "direction": direction,
            "outcome": "established", "owner": owner, "local": local, "peer": peer, "remote": remote,
            "tx_bytes": 100, "rx_bytes": 100, "tx_packets": 1, "rx_packets": 1
        });
        serde_json::from_value(record).unwrap()
    };
    views.into_iter().filter(|view| view.1["kind"] == "pod").map(record).collect()
}

fn blocked(policies: &str, history: &[Record]) -> Vec<Blocked> {
    blocked_by(Policies::read(policies, "default").unwrap(), history)
}

fn blocked_by(policies: Policies, history: &[Record]) -> Vec<Blocked> {
    let mut replay = Replay::new(policies, false);
    history.iter().for_each(|record| replay.add(record));
    replay.finish().blocked
}
