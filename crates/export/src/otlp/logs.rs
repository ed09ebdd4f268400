//! Rows as log records, with the attribute names of OpenTelemetry's semantic conventions.
//!
//! The owner is the resource. What the conventions have no name for, such as NAT, begins `podwire.`.

use std::collections::HashMap;
use std::time::Duration;

use podwire_model::export::{Export, Field, Role};
use podwire_model::{Column, Direction, Interval, Kind, Proto, Record, Timestamp};
use podwire_store::Sealed;

use super::wire::{Attributes, Fields};

const SEVERITY_INFO: u64 = 9;
/// Those that have a `k8s.KIND.name`.
const CONTROLLERS: [&str; 7] =
    ["deployment", "statefulset", "daemonset", "cronjob", "job", "replicaset", "replicationcontroller"];

/// A receiver may refuse records for being older than this.
pub(super) const OLD: Duration = Duration::from_secs(600);

/// The times of a delivery. They stay the same in each of its requests, so that a record's copies do not differ.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    pub(super) observed: Timestamp,
    /// Old records bear that time, and not the end of their interval.
    pub(super) renews: bool,
}

impl Stamp {
    pub(super) fn is_old(self, interval: &Interval) -> bool {
        interval.to + OLD < self.observed
    }
}

/// An `ExportLogsServiceRequest`.
pub(super) fn request(rows: &[&Sealed], stamp: Stamp) -> Vec<u8> {
    let (mut places, mut by_owner) = (HashMap::new(), Vec::<Vec<&Interval>>::new());
    for Sealed { interval, .. } in rows {
        let Record { owner, node, cluster, .. } = &interval.record;
        let place = *places.entry((&owner.identity, node, cluster)).or_insert(by_owner.len());
        match by_owner.get_mut(place) {
            Some(intervals) => intervals.push(interval),
            None => by_owner.push(vec![interval]),
        }
    }
    let mut request = Fields::default();
    for intervals in by_owner {
        request.nested(1, |resource_logs| {
            resource_logs
                .nested(1, |resource| describe_owner(&mut resource.attributes(1), &intervals[0].record));
            resource_logs.nested(2, |scope_logs| {
                scope_logs.nested(1, |scope| {
                    scope.text(1, "podwire");
                    scope.text(2, env!("CARGO_PKG_VERSION"));
                });
                intervals
                    .iter()
                    .for_each(|interval| scope_logs.nested(2, |log| log_record(log, interval, stamp)));
            });
        });
    }
    request.0
}

/// The same with one record that says nothing, and that any working receiver takes.
pub(super) fn probe(node: &str, now: Timestamp) -> Vec<u8> {
    let mut request = Fields::default();
    request.nested(1, |resource_logs| {
        resource_logs.nested(1, |resource| {
            let attributes = &mut resource.attributes(1);
            attributes.text("service.name", Some("podwire"));
            attributes.text("host.name", Some(node));
        });
        resource_logs.nested(2, |scope_logs| {
            scope_logs.nested(2, |log| {
                log.fixed64(1, nanos(now));
                log.varint(2, SEVERITY_INFO);
                log.nested(5, |body| {
                    body.text(1, "a record was refused; this tests whether others are taken")
                });
                log.text(12, "podwire.probe");
            });
        });
    });
    request.0
}

fn nanos(time: Timestamp) -> u64 {
    time.millis().cast_unsigned().saturating_mul(1_000_000)
}

/// What a request groups its records by.
fn is_of_resource(field: Field) -> bool {
    match field {
        Field::OfParty(role, field) => role == Role::Owner && field.is_of_identity(),
        _ => matches!(field, Field::Column(Column::Node | Column::Cluster)),
    }
}

fn describe_owner(attributes: &mut Attributes, record: &Record) {
    let who = &*record.owner.identity;
    attributes.text("service.name", Some("podwire"));
    for (name, field) in Export::Otlp.fields().iter().filter(|(_, field)| is_of_resource(*field)) {
        attributes.cell(name, &field.get(record));
    }
    if who.kind == Kind::Pod {
        attributes.text("k8s.node.name", Some(record.owner.node.as_ref().unwrap_or(&record.node)));
        attributes.text("k8s.namespace.name", who.namespace.as_ref());
        attributes.text("k8s.pod.name", who.name.as_ref());
        attributes.text("k8s.pod.uid", who.uid.as_ref());
        attributes.text("k8s.container.name", who.container.as_ref());
        let kind = who.workload_kind.as_deref().unwrap_or_default().to_ascii_lowercase();
        attributes.text(
            &format!("k8s.{kind}.name"),
            who.workload.as_ref().filter(|_| CONTROLLERS.contains(&&*kind)),
        );
        who.labels
            .iter()
            .for_each(|(key, value)| attributes.text(&format!("k8s.pod.label.{key}"), Some(value)));
    } else if who.kind == Kind::Container {
        attributes.text("container.name", who.name.as_ref());
        attributes.text("container.id", who.uid.as_ref());
    }
}

fn log_record(log: &mut Fields, interval: &Interval, stamp: Stamp) {
    let record = &interval.record;
    let (source, destination) = if record.direction == Direction::In {
        (record.remote, record.local)
    } else {
        (record.local, record.remote)
    };
    let is_renewed = stamp.renews && stamp.is_old(interval);
    // A store may take a connection's intervals for copies if they have the same time.
    let renewed = nanos(stamp.observed).saturating_add(interval.seq % 1_000_000);
    log.fixed64(1, if is_renewed { renewed } else { nanos(interval.to) });
    log.varint(2, SEVERITY_INFO);
    log.nested(5, |body| body.text(1, format_args!("{} {source} -> {destination}", record.proto)));

    let attributes = &mut log.attributes(6);
    attributes.text("log.record.uid", Some(format_args!("{}-{}", record.id, interval.seq)));
    attributes.text(
        "network.transport",
        Some(record.proto).filter(|proto| [Proto::TCP, Proto::UDP].contains(proto)),
    );
    attributes.text("network.type", Some(if record.local.ip.is_ipv4() { "ipv4" } else { "ipv6" }));
    attributes.text("source.address", Some(source.ip));
    attributes.int("source.port", source.port);
    attributes.text("destination.address", Some(destination.ip));
    attributes.int("destination.port", destination.port);
    for (name, field) in Export::Otlp.fields().iter().filter(|(_, field)| !is_of_resource(*field)) {
        attributes.cell(name, &field.get(record));
        if *field == Field::Column(Column::Start) {
            attributes.text("podwire.from", Some(interval.from));
            attributes.text("podwire.to", Some(interval.to).filter(|_| is_renewed));
        } else if *field == Field::Column(Column::End) {
            attributes.flag("podwire.final", interval.is_final);
        }
    }

    log.fixed64(11, nanos(stamp.observed));
    log.text(12, "podwire.flow");
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A release's names may be added to, but never removed or changed.
    const NAMES: &str = "
        service.name host.name cloud.region cloud.availability_zone container.name container.id
        k8s.cluster.name k8s.node.name k8s.namespace.name k8s.pod.name k8s.pod.uid k8s.pod.label.app
        k8s.container.name k8s.deployment.name
        source.address source.port destination.address destination.port network.transport network.type
        process.pid process.executable.name dns.question.name log.record.uid
        podwire.flow podwire.id podwire.proto podwire.direction podwire.outcome podwire.start podwire.from
        podwire.to podwire.end podwire.final podwire.unresolved podwire.peer_unresolved podwire.tunnel
        podwire.outside_unknown podwire.backend_unknown podwire.summary
        podwire.tx_bytes podwire.rx_bytes podwire.tx_packets podwire.rx_packets
        podwire.outside.address podwire.outside.port podwire.backend.address podwire.backend.port
        podwire.origin.address podwire.origin.port podwire.owner.kind podwire.owner.name podwire.owner.workload
        podwire.peer.kind podwire.peer.namespace podwire.peer.name podwire.peer.workload podwire.peer.service
        podwire.peer.service_namespace podwire.peer.node podwire.peer.zone podwire.peer.watched";

    #[test]
    fn the_attributes_keep_their_names() {
        let mut written = Fields::default();
        for kind in ["pod", "container"] {
            let party = json!({
                "kind": kind, "namespace": "shop", "name": "cart-1", "uid": "u", "container": "main",
                "labels": {"app": "cart"}, "workload": "cart", "workload_kind": "Deployment",
                "service": "cart", "service_namespace": "shop", "zone": "a", "region": "east",
                "pid": 7, "process": "node", "node": "n1", "watched": true,
            });
            let (time, end) = ("2026-01-06T09:14:03Z", "192.0.2.1:80");
            let record: Record = serde_json::from_value(json!({
                "id": "a1", "start": time, "end": time, "cluster": "east", "node": "n1",
                "proto": "tcp", "direction": "out", "outcome": "established", "owner": party, "peer": party,
                "dns": "web.example", "local": end, "remote": end, "outside": end, "backend": end, "origin": end,
                "tx_bytes": 1, "rx_bytes": 1, "tx_packets": 1, "rx_packets": 1,
                "unresolved": true, "peer_unresolved": true, "tunnel": true,
                "outside_unknown": true, "backend_unknown": true, "summary": true,
            }))
            .unwrap();
            describe_owner(&mut written.attributes(1), &record);
            let at = record.start;
            let interval = Interval { seq: 1, from: at, to: at, is_final: true, record };
            log_record(&mut written, &interval, Stamp { observed: at + OLD * 2, renews: true });
        }
        for name in NAMES.split_whitespace() {
            let with_length = [&[name.len() as u8], name.as_bytes()].concat();
            assert!(written.0.windows(with_length.len()).any(|bytes| bytes == with_length), "{name}");
        }
    }
}
