//! An agent that answers from a list of records.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use podwire_api::{Backend, Batch, Failure, Feed, Replay};
use podwire_model::{
    Answer, FlowId, Gap, Holder, Interval, Query, Question, Record, Scope, Status, Timestamp, Totals, Window,
};
use serde_json::{Value, json};
use tokio::sync::broadcast;

static NEXT: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Script {
    pub records: Vec<Record>,
    pub gaps: Vec<Gap>,
    /// Its addresses begin this way. The first is the node's own.
    pub addresses: &'static [&'static str],
    /// It tells its coverage, and then cannot search.
    pub fails: bool,
    pub feed: Feed,
    pub emitted: AtomicU64,
}

impl Script {
    pub(crate) fn new(addresses: &'static [&'static str], records: &[Record]) -> Self {
        Self {
            records: records.to_vec(),
            gaps: vec![],
            addresses,
            fails: false,
            feed: Feed::default(),
            emitted: AtomicU64::new(1),
        }
    }

    pub(crate) fn emit(&self, records: &[Record]) {
        let interval = |record: &Record| Interval {
            seq: self.emitted.fetch_add(1, SeqCst),
            from: record.start,
            to: record.start,
            is_final: false,
            record: record.clone(),
        };
        self.feed.emit(records.iter().map(interval).collect(), vec![]);
    }
}

pub(crate) fn then() -> Timestamp {
    "2026-01-06T09:14:03Z".parse().unwrap()
}

pub(crate) fn pod(namespace: &str, name: &str) -> Value {
    json!({"kind": "pod", "namespace": namespace, "name": name})
}

/// An open connection whose initiator sent 100 bytes and got 5000. It claims a node that is not its own.
pub(crate) fn record(direction: &str, owner: Value, local: &str, remote: &str, more: Value) -> Record {
    let (tx, rx) = if direction == "in" { (5000, 100) } else { (100, 5000) };
    let mut record = json!({
        "id": FlowId(NEXT.fetch_add(1, SeqCst)), "start": then(), "node": "another", "proto": "tcp",
        "direction": direction, "outcome": "established", "owner": owner, "local": local, "remote": remote,
        "peer": {"kind": "external"}, "tx_bytes": tx, "rx_bytes": rx, "tx_packets": 1, "rx_packets": 1
    });
    record.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    serde_json::from_value(record).unwrap()
}

/// A visitor enters n1 by NodePort, and reaches a pod on n2 through masquerade. The hop comes first.
pub(crate) fn visit() -> [Record; 2] {
    let peer = json!({"kind": "pod", "namespace": "shop", "name": "web", "node": "n2"});
    let nat = json!({"outside": "192.0.2.11:4000", "backend": "10.244.2.2:8080", "peer": peer});
    let hop = record("forward", json!({"kind": "unknown"}), "198.51.100.7:5000", "192.0.2.11:30080", nat);
    let from_n1 = json!({"peer": {"kind": "node", "name": "n1", "node": "n1"}});
    [hop, record("in", pod("shop", "web"), "10.244.2.2:8080", "192.0.2.11:4000", from_n1)]
}

impl Backend for Script {
    async fn status(&self) -> Result<Status, Failure> {
        Ok(Status {
            exports: Vec::new(),
            node: "another".to_owned(),
            version: "0".to_owned(),
            recording: true,
            started: then(),
            history_from: then(),
            disk_bytes: 0,
            open_connections: 0,
            pods: 0,
            sources: vec![],
            losses: Default::default(),
            gaps: vec![],
        })
    }

    async fn whois(&self, question: Question, scope: Scope) -> Result<Answer, Failure> {
        let ip = question.address.map(|end| end.ip.to_string());
        let is_held =
            |it: &Record| scope.concerns(it) && question.address.is_some_and(|end| end.ip == it.local.ip);
        let holder = match ip.map(|ip| self.addresses.iter().position(|own| ip.starts_with(own))) {
            Some(Some(0)) => Holder::Node,
            Some(None) => Holder::Unknown,
            Some(_) if !scope.is_everything() && !self.records.iter().any(is_held) => Holder::Unknown,
            _ => Holder::Workload,
        };
        let may_match =
            |record: &&Record| scope.concerns(record) && question.may_match(record, holder == Holder::Node);
        let matches = self.records.iter().filter(may_match).cloned().collect();
        Ok(Answer::judge(
            &question,
            matches,
            self.gaps.iter().filter(|gap| scope.minds(gap)).cloned().collect(),
            holder,
        ))
    }

    async fn token(&self, token: String, scope: Scope) -> Result<Answer, Failure> {
        let matches = self
            .records
            .iter()
            .filter(|record| record.owner.identity.name.as_ref() == Some(&token) && scope.concerns(record));
        Ok(Answer::judge(&Question::default(), matches.cloned().collect(), vec![], Holder::Workload))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        Ok((window, self.gaps.clone()))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let _ = self.records.iter().try_for_each(|record| each(query.select(record).as_deref()));
        if self.fails { Err(Failure::new("disk on fire")) } else { Ok(()) }
    }

    fn totals(&self, query: &Query, _: &mut dyn FnMut() -> ControlFlow<()>) -> Result<Totals, Failure> {
        if self.fails { Err(Failure::new("disk on fire")) } else { Ok(Totals::of(query, &self.records)) }
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        self.feed.follow(Duration::ZERO).next
    }

    fn follow_from(&self, ago: Duration) -> Option<Replay> {
        Some(self.feed.follow(ago))
    }
}
