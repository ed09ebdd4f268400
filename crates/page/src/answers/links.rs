//! Who talked to whom, for the map and its table, in as few rows as a browser draws at once.
//!
//! Many DNS names, or a port scan, make a link of each. Then the largest keep their details, and a coarser total,
//! less those, gives the rest.

use std::collections::{BTreeMap, HashMap};

use podwire_api::{Event, Search};
use podwire_model::{FieldValue, Filter, GroupBy, Query, Total};
use serde_json::{Value, json};

const ENDS: &str = "profile,peer-profile,direction,outcome,peer-network";
/// From the finest on: the fields beside [`ENDS`], and the most rows. The next is asked only if there are more.
const LEVELS: [(&str, Option<usize>); 3] =
    [(",port,proto,dns", Some(5000)), (",port,proto", Some(20_000)), ("", None)];

pub(super) async fn answer(filter: Filter, search: &mut Search) -> anyhow::Result<Value> {
    let (mut links, mut named) = (Vec::new(), None);
    for (details, limit) in LEVELS {
        let by: GroupBy = format!("{ENDS}{details}").parse()?;
        let (keys, mut totals) = (by.keys(), Vec::new());
        let each = |event| {
            if let Event::Total(total) = event {
                totals.push(total);
            }
        };
        search
            .ask(Query { filter: filter.clone(), group_by: Some(by), limit, ..Query::default() }, each)
            .await?;
        let is_whole = limit.is_none_or(|limit| totals.len() < limit);
        totals.retain(|total| is_whole || !total.overflow);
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
