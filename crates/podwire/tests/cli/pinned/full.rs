//! Values with every optional field, and a backend that answers with them.

use std::fmt::Debug;
use std::ops::ControlFlow;
use std::sync::Arc;

use podwire_api::{Backend, Batch, Failure};
use podwire_model::{
    Answer, Gap, GroupId, Interval, Losses, Query, Question, Record, Scope, Status, Sum, Totals, Window,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::broadcast;

pub(super) const TIME: &str = "2026-01-06T09:14:03Z";
pub(super) const LATER: &str = "2026-01-06T09:16:10Z";

/// Fails once the type has a field that `value` leaves empty, since that would not be pinned.
#[track_caller]
pub(super) fn whole<T: DeserializeOwned + Debug>(value: Value) -> T {
    let read: T = serde_json::from_value(value).unwrap();
    let shown = format!("{read:?}");
    for empty in [": None", ": false", ": []", ": {}"] {
        let before = shown.split_once(empty).map(|(before, _)| before);
        assert_eq!(before.and_then(|before| before.rsplit(' ').next()), None, "give this field a value here");
    }
    read
}

fn pod(name: &str, region: &str) -> Value {
    json!({
        "kind": "pod", "namespace": "shop", "name": name, "uid": name, "container": "main", "runtime": "docker",
        "labels": {"KEY": "a"}, "namespace_labels": {"KEY": "b"}, "workload": name, "workload_kind": "Deployment",
        "service": name, "service_namespace": "shop", "zone": "a", "region": region, "host_network": true,
        "ports": [{"name": "http", "port": 8080, "proto": "tcp"}], "served_by_pods": true,
        "image": "cart:1", "user": "1000", "exe": "/bin/node", "pid": 4121, "process": "node", "node": "n1", "watched": true,
    })
}

fn record() -> Value {
    json!({
        "id": "a1", "start": TIME, "end": LATER, "cluster": "east", "node": "n1",
        "proto": "tcp", "direction": "out", "outcome": "established",
        "owner": pod("cart", "east"), "peer": pod("web", "west"), "dns": "web.shop.svc",
        "local": "10.244.1.2:47244", "remote": "10.96.0.80:80",
        "outside": "192.0.2.11:37250", "backend": "10.244.2.2:8080", "origin": "198.51.100.7:443",
        "tx_bytes": 1840, "rx_bytes": 52311, "tx_packets": 21, "rx_packets": 40,
        "unresolved": true, "peer_unresolved": true, "tunnel": true,
        "outside_unknown": true, "backend_unknown": true, "summary": true,
        "connect_us": 120, "rtt_us": 95, "response_us": 4300, "retransmits": 2, "ended_by": "server-reset", "failed": true,
        "sni": "web.shop.svc", "dns_query": "gone.shop.svc", "dns_error": "nxdomain",
    })
}

/// The first has every field, and so counts in no total. Between them, the others have every field of a total.
pub(super) fn records() -> [Record; 3] {
    let mut of_pod = record();
    of_pod["id"] = json!("a2");
    of_pod["tunnel"] = json!(false);
    of_pod["summary"] = json!(false);
    of_pod["owner"]["host_network"] = json!(false);
    let mut of_unit = of_pod.clone();
    of_unit["id"] = json!("a3");
    of_unit["owner"] = json!({"kind": "unit", "name": "ssh.service"});
    [whole(record()), serde_json::from_value(of_pod).unwrap(), serde_json::from_value(of_unit).unwrap()]
}

pub(super) fn interval() -> Interval {
    let [record, ..] = records();
    Interval { seq: 1, from: record.start, to: record.start, is_final: true, record }
}

pub(super) fn gap() -> Gap {
    whole(json!({"from": TIME, "to": LATER, "reason": "agent stopped"}))
}

pub(super) fn status() -> Status {
    whole(json!({
        "node": "n1", "version": "0.1.0", "recording": true, "started": TIME, "history_from": TIME,
        "disk_bytes": 1, "open_connections": 1, "pods": 1, "losses": Losses::default(), "gaps": [gap()],
        "sources": [{"name": "ebpf", "health": "degraded", "detail": "a detail", "fix": "a fix"}],
        "exports": [{
            "name": "file:-", "health": "degraded", "lag_seconds": 1, "records": 1, "refused": 1, "overruns": 1,
            "failures": 1, "problem": "a problem", "fix": "a fix",
        }],
    }))
}

fn answer() -> Answer {
    whole(json!({
        "answer": "ambiguous", "reason": "a reason", "matches": [record()], "matches_omitted": 1, "gaps": [gap()],
        "window": {"since": TIME, "until": LATER}, "candidates_from": 0, "node_address": true, "namespaces": ["shop"],
        "public_address": {"outside": "203.0.113.9", "inside": "192.0.2.11"},
    }))
}

pub(super) struct Full;

impl Backend for Full {
    async fn status(&self) -> Result<Status, Failure> {
        Ok(status())
    }

    async fn whois(&self, _: Question, _: Scope) -> Result<Answer, Failure> {
        Ok(answer())
    }

    async fn token(&self, _: String, _: Scope) -> Result<Answer, Failure> {
        Ok(answer())
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        Ok((window, vec![gap()]))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let _ = records().iter().try_for_each(|record| each(query.select(record).as_deref()));
        Ok(())
    }

    fn totals(&self, query: &Query, _: &mut dyn FnMut() -> ControlFlow<()>) -> Result<Totals, Failure> {
        let mut totals = Totals::of(query, &records());
        totals.add_to(GroupId::OVERFLOW, Sum { connections: 1, ..Sum::default() });
        Ok(totals)
    }

    /// One batch, and then the end.
    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        let (batches, receiver) = broadcast::channel(1);
        batches.send(Arc::new(Batch { intervals: vec![interval()], gaps: vec![gap()] })).unwrap();
        receiver
    }
}
