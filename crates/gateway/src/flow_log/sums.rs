//! Adds up each connection's lines, and finds the sums that the other leg does not bear out.

use std::time::Duration;

use podwire_model::Timestamp;

use super::Flow;

/// After this a gateway forgets a connection.
const IDLE: Duration = Duration::from_secs(350);

pub(super) fn add_up(flows: &mut Vec<Flow>) {
    let tuple = |flow: &Flow| (flow.source, flow.peer, flow.service());
    flows.sort_unstable_by_key(|flow| (tuple(flow), flow.start, flow.end, flow.sent, flow.place));
    // Exports overlap.
    flows.dedup_by_key(|flow| (tuple(flow), flow.start, flow.end, flow.sent));
    flows.dedup_by(|next, sum| {
        let goes_on = tuple(next) == tuple(sum) && next.start <= sum.end + IDLE;
        if goes_on {
            // It may also be another connection at the same port.
            sum.is_odd = true;
            sum.end = sum.end.max(next.end);
            sum.sent = (sum.sent.0.saturating_add(next.sent.0), sum.sent.1.saturating_add(next.sent.1));
        }
        goes_on
    });
}

/// Flows with equal counts that follow one another in time are a run. If one leg has more of a run than the other,
/// some of those had other counts on the other leg, and any of them may be the one.
pub(super) fn mark_the_odd(outer: &mut [Flow], inner: &mut [Flow]) {
    let has_peers = inner.iter().all(|flow| flow.peer.is_some());
    let class = |flow: &Flow| (flow.sent, flow.service(), flow.peer.filter(|_| has_peers));
    let mut all: Vec<_> =
        outer.iter_mut().map(|it| (true, it)).chain(inner.iter_mut().map(|it| (false, it))).collect();
    all.sort_unstable_by_key(|(_, flow)| (class(flow), flow.start));
    let mut rest = &mut all[..];
    while let Some((_, first)) = rest.first() {
        let (own, mut until) = (class(first), Timestamp::MAX);
        let length = (0..).zip(rest.iter()).take_while(|(place, (_, flow))| {
            let follows = class(flow) == own && flow.span().since < until;
            until = if *place == 0 { flow.span().until } else { until.max(flow.span().until) };
            follows
        });
        let length = length.count().max(1);
        let (run, later) = rest.split_at_mut(length);
        let outer_count = run.iter().filter(|(is_outer, _)| *is_outer).count();
        // What may be several connections bears nothing out.
        let has_sum = run.iter().any(|(_, flow)| flow.is_odd);
        for (is_outer, flow) in run {
            let own_count = if *is_outer { outer_count } else { length - outer_count };
            flow.is_odd = has_sum || 2 * own_count > length;
        }
        rest = later;
    }
}
