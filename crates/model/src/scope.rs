//! What a caller may see. It is applied before any filter or verdict, so that neither can tell of the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{AddressClass, Direction, Gap, Identity, Kind, Outcome, Party, Record, Timestamp};

/// Every record, or those that some namespaces own. Its JSON has their names alone.
///
/// A name can pass from one tenant to the next, so each counts only from a time on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<BTreeSet<String>>", into = "Option<BTreeSet<String>>")]
pub struct Scope(Option<Arc<BTreeMap<String, Timestamp>>>);

impl Scope {
    pub const EVERYTHING: Self = Self(None);

    pub fn is_everything(&self) -> bool {
        self.0.is_none()
    }

    pub fn namespaces(&self) -> Option<BTreeSet<String>> {
        self.0.as_ref().map(|beginnings| beginnings.keys().cloned().collect())
    }

    pub fn beginnings(&self) -> Option<&BTreeMap<String, Timestamp>> {
        self.0.as_deref()
    }

    pub fn includes(&self, other: &Self) -> bool {
        let has_all =
            |theirs: &BTreeMap<String, _>| theirs.iter().all(|(name, since)| self.has(Some(name), *since));
        self.is_everything() || other.beginnings().is_some_and(has_all)
    }

    /// Of one who had a connection that began `at` that time.
    pub fn shows(&self, who: &Identity, at: Timestamp) -> bool {
        self.has(who.namespace.as_deref(), at)
    }

    pub fn owns(&self, record: &Record) -> bool {
        self.shows(&record.owner.identity, record.start)
    }

    fn has(&self, namespace: Option<&str>, at: Timestamp) -> bool {
        self.beginnings()
            .is_none_or(|all| namespace.and_then(|name| all.get(name)).is_some_and(|since| *since <= at))
    }

    /// Whether the record is hidden only because the runtime has not named its pod. A match then rules out `none`.
    pub fn might_own(&self, record: &Record) -> bool {
        let who = &record.owner.identity;
        !self.is_everything() && who.namespace.is_none() && (who.kind == Kind::Pod || record.unresolved)
    }

    /// Evictions and summaries are by tenant. Those of another say what it did, and hide nothing of the caller's.
    pub fn minds(&self, gap: &Gap) -> bool {
        let Some(tenant) = gap.tenant().filter(|_| !self.is_everything()) else { return true };
        match tenant.strip_prefix(Gap::OF_NAMESPACE) {
            Some(namespace) => self.has(Some(namespace), gap.to),
            // A pod without a name, or a hop on the way to a pod, may be the caller's.
            None => {
                [Kind::Pod, Kind::Unknown, Kind::External].iter().any(|kind| tenant.ends_with(kind.name()))
            }
        }
    }

    /// Whether `whois` may use the record. A hop on the way to one of the caller's pods is not theirs, but leads there.
    pub fn concerns(&self, record: &Record) -> bool {
        self.owns(record)
            || record.direction == Direction::Forward && self.shows(&record.peer.identity, record.start)
    }

    /// The record as the caller may see it, if it is theirs.
    pub fn view(&self, mut record: Record) -> Option<Record> {
        self.owns(&record).then(|| {
            self.redact(&mut record);
            record
        })
    }

    /// Takes out what the caller may not know of an end that is not theirs.
    pub fn redact(&self, record: &mut Record) {
        if !self.shows(&record.peer.identity, record.start) {
            // An address can be sent to at will. Its holder shows only by answering, by sending, or behind a Service.
            let who = &record.peer.identity;
            let is_dialled = who.service.is_some() && (who.kind == Kind::Service || record.backend.is_some());
            let took_part =
                record.outcome == Outcome::Established || record.direction == Direction::In || is_dialled;
            record.peer = stranger(&record.peer, record, took_part);
            record.peer_unresolved &= took_part;
        }
        if !self.owns(record) {
            record.owner = stranger(&record.owner, record, true);
        }
    }
}

impl FromIterator<(String, Timestamp)> for Scope {
    fn from_iter<I: IntoIterator<Item = (String, Timestamp)>>(beginnings: I) -> Self {
        Self(Some(Arc::new(beginnings.into_iter().collect())))
    }
}

/// For all time.
impl FromIterator<String> for Scope {
    fn from_iter<I: IntoIterator<Item = String>>(namespaces: I) -> Self {
        namespaces.into_iter().map(|name| (name, Timestamp::MIN)).collect()
    }
}

impl From<Option<BTreeSet<String>>> for Scope {
    fn from(namespaces: Option<BTreeSet<String>>) -> Self {
        namespaces.map_or(Self::EVERYTHING, Self::from_iter)
    }
}

impl From<Scope> for Option<BTreeSet<String>> {
    fn from(scope: Scope) -> Self {
        scope.namespaces()
    }
}

/// What is left is what a network policy and a bill need: the namespace, the Service and the zone.
fn stranger(party: &Party, record: &Record, took_part: bool) -> Party {
    let who = &*party.identity;
    let kind = match who.kind {
        // Its address is the node's, whatever runs there.
        _ if who.is_on_host() => Kind::Node,
        kind if took_part => kind,
        // An unused pod address can count as either, and must look like one in use.
        kind @ (Kind::External | Kind::Range) if record.peer_class() == AddressClass::PublicV4 => kind,
        _ => Kind::Unknown,
    };
    let node = party.node.clone().or_else(|| party.watched.then(|| record.node.clone()));
    let node = node.filter(|_| matches!(kind, Kind::Node | Kind::Service));
    let kept = |text: &Option<String>, is_kept: bool| text.clone().filter(|_| is_kept);
    let identity = Identity {
        name: match (kind, who.kind) {
            (Kind::Range | Kind::Service, _) | (_, Kind::Node) => who.name.clone(),
            _ => node.as_deref().map(str::to_owned),
        },
        namespace: kept(&who.namespace, took_part && kind != Kind::Node),
        service: kept(&who.service, took_part),
        service_namespace: kept(&who.service_namespace, took_part),
        zone: kept(&who.zone, kind != Kind::Unknown),
        region: kept(&who.region, kind != Kind::Unknown),
        // A policy must know that this one could come from another node next time.
        host_network: who.host_network && record.direction == Direction::In,
        ..Identity::of_kind(kind)
    };
    Party { node, ..Party::new(identity.into()) }
}

impl Identity {
    /// Whether it is a pod of a namespace that the caller may not see, whose name and labels were left out.
    pub fn is_redacted(&self) -> bool {
        self.networked_pod().is_some() && self.name.is_none()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::record::tests::example;

    /// The peer of a connection that `shop` began, as `shop` sees it.
    fn seen(outcome: Outcome, backend: Option<&str>, peer: &Value) -> Value {
        let (remote, backend) = ("10.244.2.9:80".parse().unwrap(), backend.map(|it| it.parse().unwrap()));
        let peer = serde_json::from_value(peer.clone()).unwrap();
        let scope = Scope::from_iter(["shop".to_owned()]);
        let record = scope.view(Record { outcome, remote, backend, peer, ..example() }).unwrap();
        assert_eq!(scope.view(record.clone()).as_ref(), Some(&record));
        json!(record.peer)
    }

    fn teller() -> Value {
        json!({
            "kind": "pod", "namespace": "bank", "name": "teller-1", "uid": "u2", "container": "main", "workload": "teller",
            "workload_kind": "Deployment", "labels": {"customer": "acme"}, "namespace_labels": {"tier": "gold"},
            "ports": [{"name": "http", "port": 80, "proto": "tcp"}], "service": "api", "service_namespace": "bank",
            "zone": "b", "node": "n2", "pid": 7, "process": "java", "watched": true
        })
    }

    #[test]
    fn an_attempt_that_got_no_answer_tells_nothing_of_who_holds_the_address() {
        for outcome in [Outcome::Refused, Outcome::NoReply] {
            for peer in [
                teller(),
                json!({"kind": "unknown", "node": "n2"}),
                json!({"kind": "external"}),
                json!({"kind": "range", "name": "vpc"}),
            ] {
                assert_eq!(seen(outcome, None, &peer), json!({"kind": "unknown"}));
            }
        }
    }

    #[test]
    fn a_pod_that_took_part_keeps_its_namespace_service_and_zone_alone() {
        let left = json!({"kind": "pod", "namespace": "bank", "service": "api", "service_namespace": "bank", "zone": "b"});
        assert_eq!(seen(Outcome::Established, None, &teller()), left);
        assert_eq!(seen(Outcome::Refused, Some("10.244.2.3:80"), &teller()), left);
    }

    #[test]
    fn whatever_runs_in_a_nodes_network_is_that_node() {
        let unit =
            json!({"kind": "unit", "name": "vault.service", "pid": 7, "process": "vault", "watched": true});
        let pod =
            json!({"kind": "pod", "namespace": "bank", "name": "agent", "host_network": true, "node": "n1"});
        for peer in [unit, pod] {
            assert_eq!(
                seen(Outcome::Established, None, &peer),
                json!({"kind": "node", "name": "n1", "node": "n1"})
            );
        }
    }

    #[test]
    fn ones_own_pods_and_named_ranges_stay_whole_and_others_records_go() {
        let mut own = teller();
        own["namespace"] = json!("shop");
        for peer in [own, json!({"kind": "range", "name": "orders-db", "zone": "a"})] {
            assert_eq!(seen(Outcome::Established, None, &peer), peer);
        }
        assert_eq!(Scope::from_iter(["bank".to_owned()]).view(example()), None);
        assert_eq!(Scope::EVERYTHING.view(example()), Some(example()));
    }

    #[test]
    fn a_name_that_is_used_again_shows_nothing_of_its_earlier_tenant() {
        let since = |later_ms| example().start + std::time::Duration::from_millis(later_ms);
        let owns = |since| Scope::from_iter([("shop".to_owned(), since)]).owns(&example());
        assert_eq!([0, 1].map(since).map(owns), [true, false]);
    }
}
