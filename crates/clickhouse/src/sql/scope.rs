//! What a caller may see: `podwire_model::Scope` in SQL.

use podwire_model::Scope;
use podwire_model::export::{Field, Role};

use super::Query;
use super::view::RecordSql;
use crate::tables::{empty, party_fields};

pub(crate) fn shows(scope: &Scope, namespace: &str, query: &mut Query) -> String {
    let Some(beginnings) = scope.beginnings() else { return "true".into() };
    let names = query.texts(beginnings.keys());
    let times = query.numbers(beginnings.values().map(|since| since.millis().max(0).cast_unsigned()));
    format!(
        "(has({names}, {namespace}) AND toUnixTimestamp64Milli(start) >= {times}[indexOf({names}, {namespace})])"
    )
}

pub(crate) fn concerns(scope: &Scope, query: &mut Query) -> String {
    let [owner, peer] = ["owner_namespace", "peer_namespace"].map(|column| shows(scope, column, query));
    format!("({owner} OR direction = 'forward' AND {peer})")
}

pub(crate) const MIGHT_OWN: &str = "(owner_namespace = '' AND (owner_kind = 'pod' OR unresolved))";

/// A subquery: `connections`, without what the caller may not know of their peers.
pub(crate) fn redacted(connections: String, scope: &Scope, query: &mut Query) -> String {
    if scope.is_everything() {
        return connections;
    }
    let stored = RecordSql::stored();
    let facts = format!(
        "NOT {} AS is_stranger,
         outcome = 'established' OR direction = 'in' OR peer_service != '' AND (peer_kind = 'service' OR {}) AS took_part,
         multiIf({} OR peer_kind IN ('node', 'unit', 'process'), 'node',
                 took_part OR peer_kind IN ('external', 'range') AND ({}) AND NOT {}, toString(peer_kind),
                 'unknown') AS shown_kind,
         if(shown_kind IN ('node', 'service'), toString(if(peer_node = '' AND peer_watched, node, peer_node)), '') AS shown_node",
        shows(scope, "peer_namespace", query),
        stored.backend.is_there,
        stored.peer.is_on_host(),
        stored.true_remote().is_ipv4(),
        stored.true_remote().is_private(),
    );
    let kept = |field: &str, condition: &str| format!("if({condition}, toString(c.peer_{field}), '')");
    let keeps_its_name = "c.shown_kind IN ('range', 'service') OR c.peer_kind = 'node'";
    let names = [
        ("kind", "c.shown_kind".to_owned()),
        ("name", format!("if({keeps_its_name}, toString(c.peer_name), c.shown_node)")),
        ("namespace", kept("namespace", "c.took_part AND c.shown_kind != 'node'")),
        ("service", kept("service", "c.took_part")),
        ("service_namespace", kept("service_namespace", "c.took_part")),
        ("zone", kept("zone", "c.shown_kind != 'unknown'")),
        ("region", kept("region", "c.shown_kind != 'unknown'")),
    ];
    let pairs = Vec::from_iter(names.iter().map(|(field, shown)| format!("'{field}', {shown}"))).join(", ");
    let identity = format!(
        r#"concat(if(JSONExtractBool(c.peer_identity, 'host_network') AND c.direction = 'in', '{{"host_network":true,', '{{'),
                  substring(toJSONString(mapFilter((key, value) -> value != '', map({pairs}))), 2))"#
    );
    let others = [
        ("identity", identity),
        ("node", "c.shown_node".to_owned()),
        ("unresolved", "toBool(c.peer_unresolved AND c.took_part)".to_owned()),
    ];
    let shown: Vec<_> = names.into_iter().chain(others).collect();
    // Whatever is not named above is hidden, and so is a field of a later release.
    let hidden = party_fields().filter(|field| shown.iter().all(|(name, _)| *name != field.name()));
    let hidden = hidden.map(|field| (field.name(), empty(Field::OfParty(Role::Peer, field)).to_owned()));
    let columns = shown.iter().cloned().chain(hidden);
    let columns =
        columns.map(|(field, shown)| format!("if(c.is_stranger, {shown}, c.peer_{field}) AS peer_{field}"));
    format!(
        "(SELECT * REPLACE ({}) FROM (SELECT *, {facts} FROM {connections}) AS c)",
        Vec::from_iter(columns).join(", ")
    )
}
