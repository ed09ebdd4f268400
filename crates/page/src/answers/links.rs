//! Who talked to whom, for the map and its table, in as few rows as a browser draws at once.
//!
//! Many DNS names, or a port scan, make a link of each. Then the largest keep their details, and a coarser total,
//! less those, gives the rest.

use std::collections::{BTreeMap, HashMap};

use podwire_api::Search;
use podwire_model::{
    Attribute, Clause, Condition, FieldValue, Filter, GroupBy, Kind, Profile, Query, Side, Total,
};
use serde_json::{Value, json};

const ENDS: &str = "profile,peer-profile,direction,outcome,peer-network";
/// From the finest on: the fields beside [`ENDS`], and the most rows. The next is asked only if there are more.
const LEVELS: [(&str, Option<usize>); 3] =
    [(",port,proto,dns", Some(2000)), (",port,proto", Some(20_000)), ("", None)];
/// With more DNS names, their links would be far more than are kept, and slow to add up.
const MAX_NAMES: usize = 1000;
/// So many of them keep their links then.
const BUSIEST_NAMES: usize = 50;

/// Those in `rest` lack their DNS names, or their ports too.
pub(super) async fn answer(filter: Filter, search: &mut Search) -> anyhow::Result<Value> {
    let mut busiest = busiest_names(&filter, search).await?;
    let (mut links, mut named) = (Vec::new(), None);
    for (details, limit) in LEVELS {
        let (by, narrowed): (GroupBy, _) = (format!("{ENDS}{details}").parse()?, busiest.take());
        let keys = by.keys();
        let mut totals = search.rows_of(largest(narrowed.as_ref().unwrap_or(&filter), by, limit)).await?;
        let is_whole = narrowed.is_none() && limit.is_none_or(|limit| totals.len() < limit);
        // A filter by name changes which end of an inner connection counts it.
        totals.retain(|total| is_whole || !total.overflow && (narrowed.is_none() || leads_outside(total)));
        subtract(&mut totals, &links, &keys);
        links.append(&mut totals);
        if is_whole {
            break;
        }
        named.get_or_insert(links.len());
    }
    let rest = links.split_off(named.unwrap_or(links.len()));
    Ok(json!({"totals": links, "rest": rest}))
}

/// `filter`, narrowed to the busiest names outside the cluster. `None` unless there are too many.
async fn busiest_names(filter: &Filter, search: &mut Search) -> anyhow::Result<Option<Filter>> {
    let lists_few = |clause: &Clause| {
        let (conditions, is_of_names) = (clause.conditions(), clause.subject().0 == Attribute::Fqdn);
        is_of_names
            && !clause.is_negated()
            && conditions.len() <= MAX_NAMES
            && !conditions.iter().any(|it| is_pattern(it.value()))
    };
    if filter.clauses().iter().any(lists_few) {
        return Ok(None);
    }
    // Names inside the cluster are not drawn. A filter by kind of the user's own must stay as it is.
    let has_kind = filter.conditions().any(|condition| condition.key() == "kind");
    let outside = Condition::new(Attribute::Kind, Side::Either, Kind::External.name())?;
    let outside = filter.with(Vec::from_iter(Some(outside).filter(|_| !has_kind)));
    let totals = search.rows_of(largest(&outside, "dns".parse()?, Some(MAX_NAMES + 1))).await?;
    let names = totals.iter().filter_map(|total| total.fields.get("dns")).map(FieldValue::to_string);
    // As a pattern, such a name could match more than `filter` does.
    let plain = names.filter(|name| !is_pattern(name));
    let conditions = plain.filter_map(|name| Condition::new(Attribute::Fqdn, Side::Either, &name).ok());
    Ok((totals.len() > MAX_NAMES).then(|| filter.with(conditions.take(BUSIEST_NAMES).collect())))
}

fn is_pattern(name: &str) -> bool {
    name.contains('*')
}

fn largest(filter: &Filter, by: GroupBy, limit: Option<usize>) -> Query {
    Query { filter: filter.clone(), group_by: Some(by), limit, ..Query::default() }
}

fn leads_outside(total: &Total) -> bool {
    let peer = total.fields.get("peer_profile").and_then(|text| text.to_string().parse::<Profile>().ok());
    peer.is_some_and(|peer| peer.kind == Kind::External)
}

/// Takes from `totals`, which are grouped by `keys`, the bytes and connections that the `finer` ones have.
fn subtract(totals: &mut Vec<Total>, finer: &[Total], keys: &[String]) {
    let mut shown = HashMap::<BTreeMap<String, FieldValue>, (u64, u64)>::new();
    for Total { fields, sum, .. } in finer {
        let mut group = fields.clone();
        group.retain(|key, _| keys.contains(key));
        let (bytes, connections) = shown.entry(group).or_default();
        *bytes = bytes.saturating_add(sum.bytes);
        *connections = connections.saturating_add(sum.connections);
    }
    totals.retain_mut(|Total { fields, sum, .. }| {
        let Some((bytes, connections)) = shown.get(fields) else { return true };
        sum.bytes = sum.bytes.saturating_sub(*bytes);
        sum.connections = sum.connections.saturating_sub(*connections);
        sum.bytes > 0 || sum.connections > 0
    });
}
