//! The core, fed JSON on a made-up clock.

mod lifetimes;
mod naming;
mod simulation;

use podwire_model::{FarEnd, Finding, Proto};
use serde_json::{Value, json};

use super::*;
use crate::objects as api;

/// Seconds since the first list.
fn at(seconds: i64) -> Timestamp {
    Timestamp::from_millis(1_800_000_000_000 + seconds * 1000)
}

fn parse<O: Object>(object: Value) -> O {
    serde_json::from_value(object).unwrap()
}

fn node(number: u8, zone: &str) -> Value {
    json!({
        "metadata": {"name": format!("n{number}"), "uid": format!("node-{number}"),
            "labels": {"topology.kubernetes.io/zone": zone, "topology.kubernetes.io/region": "north"}},
        "spec": {"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")]},
        "status": {"addresses": [
            {"type": "Hostname", "address": "host"},
            {"type": "InternalIP", "address": format!("2001:db8::1{number}")},
            {"type": "InternalIP", "address": format!("192.0.2.1{number}")},
            {"type": "ExternalIP", "address": format!("203.0.113.1{number}")}]},
    })
}

/// A pod on n1, whose UID is its name.
fn pod(name: &str, addresses: &[&str]) -> Value {
    let addresses: Vec<Value> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    json!({"metadata": {"namespace": "shop", "name": name, "uid": name},
        "spec": {"nodeName": "n1"}, "status": {"phase": "Running", "podIPs": addresses}})
}

fn with(mut object: Value, part: &str, field: &str, value: Value) -> Value {
    object[part][field] = value;
    object
}

fn terminating(pod: Value) -> Value {
    with(pod, "metadata", "deletionTimestamp", json!("2027-01-01T00:00:00Z"))
}

impl ClusterState {
    /// Two nodes and a namespace, with every watch open since second 0.
    fn small() -> Self {
        let mut state = Self::new(true, Ranges::new(vec!["10.20.0.0/16=orders-db@c".parse().unwrap()]));
        let labels = json!({"team": "red"});
        state.list::<api::Node>(0, vec![node(1, "a"), node(2, "b")]);
        state.list::<api::Namespace>(0, vec![json!({"metadata": {"name": "shop", "labels": labels}})]);
        state.list::<api::ServiceCidr>(0, vec![json!({"spec": {"cidrs": ["10.96.0.0/24"]}})]);
        state.list::<api::Pod>(0, vec![]);
        state.list::<api::ReplicaSet>(0, vec![]);
        state.list::<api::Job>(0, vec![]);
        state.list::<api::Service>(0, vec![]);
        state.list::<api::EndpointSlice>(0, vec![]);
        state
    }

    fn list<O: Object>(&mut self, seconds: i64, objects: Vec<Value>) {
        let mut relist = Relist::default();
        objects.into_iter().for_each(|object| self.stage(&mut relist, parse::<O>(object), at(seconds)));
        O::table(self).0.swap_in(relist, at(seconds));
        O::table(self).0.coverage.resumed(at(seconds));
    }

    fn put<O: Object>(&mut self, seconds: i64, object: Value) {
        self.apply(parse::<O>(object), false, at(seconds));
    }

    fn delete<O: Object>(&mut self, seconds: i64, object: Value) {
        self.apply(parse::<O>(object), true, at(seconds));
    }

    /// `end` is an address, or `ADDRESS>BACKEND`.
    fn ask(&self, end: &str, seconds: i64, now: i64) -> Finding {
        let mut parts = end.split('>').map(|part| part.parse().unwrap());
        let end = FarEnd { proto: Proto::TCP, address: parts.next().unwrap(), backend: parts.next() };
        self.far_end(&end, at(seconds), at(now))
    }

    /// The answer in a line, such as `pod web-1 via web on n1`, with `?` if it is not final.
    fn says(&self, end: &str, seconds: i64, now: i64) -> String {
        let Finding { peer, is_final, .. } = self.ask(end, seconds, now);
        let part = |word: &str, text: Option<&str>| text.map(|it| format!(" {word}{it}")).unwrap_or_default();
        let (name, service) = (peer.identity.name.as_deref(), peer.identity.service.as_deref());
        let (name, service, node) =
            (part("", name), part("via ", service), part("on ", peer.node.as_deref()));
        format!("{}{name}{service}{node}{}", peer.identity.kind, if is_final { "" } else { "?" })
    }
}
