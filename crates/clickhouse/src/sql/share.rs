//! What a connection adds to a total, and to which group: `podwire_model::Query::count` in SQL.

use podwire_model::{GroupBy, Grouping, Kind, Measure, Step};

use super::view::{Party, RecordSql, choose};
use super::{Query, filter, included, vitals};

/// `Record::adds_to_totals`.
const ADDS: &str =
    "NOT tunnel AND NOT (owner_kind = 'pod' AND peer_kind = 'pod' AND owner_namespace = peer_namespace
                    AND owner_name = peer_name AND owner_uid = peer_uid)";

/// The pieces of a connection whose counts all belong to its start.
const WHOLE_PIECES: &str = "[(start, tx_bytes, rx_bytes, tx_packets, rx_packets, false, retransmits, rtt_us), (start, 0, 0, 0, 0, true, 0, 0)]";

fn is_in_pieces(asked: &podwire_model::Query) -> bool {
    asked.measure != Measure::Traffic || asked.group_by.as_ref().is_some_and(|by| by.step().is_some())
}

/// Whether a total reads each row of a connection.
pub(crate) fn needs_rows(asked: &podwire_model::Query) -> bool {
    is_in_pieces(asked) && !asked.adds_whole_connections()
}

/// When a connection's latest packet counts as having moved.
pub(super) fn moved(asked: &podwire_model::Query) -> &'static str {
    if asked.adds_whole_connections() { "start" } else { "last_seen" }
}

/// [`Step::beginning`], in milliseconds.
pub(super) fn beginning(asked: &podwire_model::Query) -> String {
    let origin = asked.group_by.as_ref().and_then(GroupBy::step).map_or(0, |step| step.origin().millis());
    format!(
        "greatest(toUnixTimestamp64Milli(start), if(toUnixTimestamp64Milli({}) >= {origin}, {origin}, 0))",
        moved(asked)
    )
}

/// The step of a piece, as its group has it.
fn start_of(step: Step, asked: &podwire_model::Query) -> String {
    let (origin, length) = (step.origin().millis(), step.length().as_millis());
    let time = format!("toInt64(if(piece.6, {}, toUnixTimestamp64Milli(piece.1)))", beginning(asked));
    let start = format!(
        "toInt64(if({time} < {origin}, 0, {origin} + intDiv({time} - {origin}, {length}) * {length}))"
    );
    format!("concat(replaceOne(toString(fromUnixTimestamp64Milli({start}, 'UTC')), ' ', 'T'), 'Z')")
}

/// A subquery over `connections`, with their counts: `sends`, `receives` and `connects` say which counts belong in the total,
/// `is_turned` whether they change places, and `is_unplaced` whether its far end may count them too. `g0`, `g1` and so
/// on give its group, and `d0` and `d1` the values that are counted.
/// Over time a connection has several rows, of which one `is_whole`.
///
/// `reach` is a subquery for the nodes whose records go into the total. Only a connection that `is_new` counts as one.
pub(crate) fn shares(
    connections: &str,
    asked: &podwire_model::Query,
    reach: &str,
    is_new: &str,
    query: &mut Query,
) -> String {
    let (stored, by, scope) = (RecordSql::stored(), asked.group_by.as_ref(), &asked.scope);
    let far_end = stored.far_end();
    let has_far_end = included(asked, &far_end.behind_the_service("reached_an_unknown_pod"), query);
    let has_near_end = included(asked, &far_end.far_end(), query);
    // A NodePort may hide the client from its server.
    let [blind_far_end, blind_self] = [&far_end, &stored].map(|server| {
        let node = Party::of_kind(Kind::Node).set("name", &server.node).set("node", &server.node);
        let blind = RecordSql { peer: node, ..server.clone() };
        format!("({}) AND NOT ({})", included(asked, &blind, query), included(asked, &blind.far_end(), query))
    });
    let connections = format!(
        "(SELECT *, direction = 'out' AND outcome = 'established' AND peer_kind = 'service' AND peer_node = ''
                    AND NOT peer_watched AND {} AS reached_an_unknown_pod FROM {connections})",
        stored.peer.is_served_by_pods()
    );
    let (has_outside, has_backend) = (&stored.outside.is_there, &stored.backend.is_there);
    // In a subquery of their own, since the server would analyse an alias anew at each use.
    let facts = format!(
        "toBool({has_far_end}) AS has_far_end, toBool({has_near_end}) AS has_near_end,
         if(reached_an_unknown_pod, ifNull((SELECT uniqExact(node) FROM ({reach})), 0) > (node GLOBAL IN ({reach})),
            peer_node != node AND peer_node GLOBAL IN ({reach})) AS reaches_peer,
         owner_node != node AND owner_node GLOBAL IN ({reach}) AS from_watched"
    );
    let facts = format!(
        "{facts},
         toBool(direction = 'out' AND peer_kind = 'service' AND peer_node != '' AND {blind_far_end}) AS may_be_hidden,
         toBool(direction = 'in' AND {has_outside} AND owner_service != '' AND {blind_self}) AS might_have_been_blind"
    );
    let with_facts = format!("(SELECT *, {facts} FROM {connections})");
    let is_picked_twice =
        if asked.picks_by_what_runs() { is_picked_twice(&with_facts) } else { "false".into() };
    // A namespace's user is never told who left an attempt unanswered.
    let could_be_known = if scope.is_everything() { "true" } else { "outcome = 'established'" };
    let shares = format!(
        "direction = 'forward' AS is_hop,
         has_far_end AND reaches_peer AND NOT might_have_been_blind AS to_watched,

         {ADDS} AS adds,
         peer_watched AND (is_hop OR has_far_end AND NOT (reaches_peer AND might_have_been_blind)) AS has_twin,
         adds AND NOT has_twin AS own_received,
         adds AND (NOT has_twin OR direction IN ('out', 'forward')
                   OR (direction = 'unknown' AND (local_ip, local_port) > (remote_ip, remote_port))) AS own_connection,

         to_watched AND direction = 'out' AND {has_outside} AND peer_kind != 'service' AND NOT has_near_end
             OR to_watched AND may_be_hidden OR {is_picked_twice} AS is_left_to_server,
         NOT from_watched AND NOT (to_watched AND NOT {has_outside}) AS onward,
         is_hop AND to_watched AS stands_in,

         adds AND if(is_hop, onward, NOT is_left_to_server) AS sends,
         own_received AND NOT to_watched AND NOT is_left_to_server AND NOT (is_hop AND from_watched AND NOT {has_backend}) AS receives,
         own_connection AND multiIf(is_hop, onward, is_left_to_server, false, NOT to_watched, true,
                                    direction = 'out' OR (direction = 'unknown' AND node > peer_node)) AS speaks_for_both,
         {is_new} AND speaks_for_both AS connects,
         receives AND peer_node = '' AND peer_kind = 'unknown' AND {could_be_known} AS is_unplaced"
    );
    // The hop only stands in for the target, which could not see who sent this.
    let peer = Party::choose("owner_node != ''", &stored.owner, &Party::of_kind(Kind::External));
    let target = RecordSql {
        owner: far_end.owner.clone().set("node", "''"),
        peer,
        remote: stored.local.clone(),
        ..far_end
    };
    let groups = by.into_iter().flat_map(GroupBy::groupings).enumerate().map(|(place, grouping)| {
        let [hops, others] = [&target, &stored].map(|view| match grouping {
            Grouping::Field(field) => view.field(*field),
            Grouping::Label(key) => view.owner.label(&query.text_parameter(key)),
            Grouping::Time(step) => start_of(*step, asked),
        });
        format!("{} AS g{place}", choose("stands_in", &hops, &others))
    });
    let distinct = asked.distinct.iter().enumerate().map(|(place, which)| {
        format!(
            "{} AS d{place}",
            choose("stands_in", &target.field(which.field()), &stored.field(which.field()))
        )
    });
    let groups = Vec::from_iter(groups.chain(distinct)).join(", ");
    let takes_the_peers_side = if by.is_none_or(GroupBy::names_an_end) {
        "false".to_owned()
    } else {
        let [hops, others] = [&target, &stored].map(|view| filter::asks_about(&asked.filter, view, query));
        let [owner, peer] =
            [0, 1].map(|end| format!("toBool({})", choose("stands_in", &hops[end], &others[end])));
        let keeps_its_side = !asked.is_about_calls();
        format!(
            "multiIf({owner} != {peer}, {peer}, sends AND receives AND {keeps_its_side}, false, direction = 'unknown', NOT (speaks_for_both OR (sends AND receives)),
                     direction = 'in' OR stands_in)"
        )
    };
    let of_a_piece = "piece.2 AS tx_bytes, piece.3 AS rx_bytes, piece.4 AS tx_packets, piece.5 AS rx_packets, piece.6 AS is_whole";
    let (counts, pieces) = match (is_in_pieces(asked), needs_rows(asked)) {
        (false, _) => ("tx_bytes, rx_bytes, tx_packets, rx_packets, true AS is_whole", ""),
        (true, true) => (of_a_piece, "ARRAY JOIN pieces AS piece"),
        (true, false) => (of_a_piece, "ARRAY JOIN whole_pieces AS piece"),
    };
    let signs = vitals::signs(asked, query);
    let with_facts = format!("(SELECT *, {WHOLE_PIECES} AS whole_pieces FROM {with_facts})");
    format!(
        "(SELECT {counts}, {signs}{shares}, xor(stands_in, {takes_the_peers_side}) AS is_turned, {groups}
          FROM {with_facts} {pieces})"
    )
}

/// Whether the row is a client's, and its server is among `rows` though neither could tell.
fn is_picked_twice(rows: &str) -> String {
    let stored = RecordSql::stored();
    let (called, outside) = (stored.true_remote(), stored.seen_as());
    let is_client = "(direction = 'out' OR direction = 'unknown' AND node < peer_node)";
    let alone = format!(
        "{ADDS} AND direction != 'forward' AND reaches_peer AND NOT reached_an_unknown_pod
         AND (NOT has_far_end OR might_have_been_blind)"
    );
    format!(
        "({alone} AND {is_client} AND (toString(proto), {}, toInt32({}), toString({})) GLOBAL IN
          (SELECT DISTINCT toString(proto), listener.1, toInt32(listener.2), toString(listener.3) FROM {rows}
           ARRAY JOIN [(local_ip, local_port, {}), (local_ip, local_port, ''), ({}, {}, '')] AS listener
           WHERE {alone} AND NOT {is_client}))",
        called.ip,
        called.port,
        stored.peer.name_if(Kind::Pod),
        stored.owner.name_if(Kind::Pod),
        outside.ip,
        outside.port
    )
}
