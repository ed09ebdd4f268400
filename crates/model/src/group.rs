//! Totals over groups of records, with each byte and each connection counted once.

mod csv;
mod distinct;
mod field;
mod key;
mod step;
#[cfg(test)]
mod tests;
mod vitals;

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub use self::csv::TotalColumns;
use self::distinct::Sketches;
pub use self::distinct::{Distinct, Sketch};
pub use self::field::{Field, FieldValue, GroupBy, Grouping};
use self::key::{KeyWriter, Value};
pub use self::step::Step;
pub use self::vitals::{GroupHealth, Histogram, Measure, Meter, Vitals};
use crate::{
    Counted, Counts, Micros, Order, Query, QueryError, Record, Signs, Timestamp, Unplaced, Window, is_false,
};

/// Adds up records, or others' totals.
#[derive(Debug)]
pub struct Totals {
    by: Option<GroupBy>,
    keys: Vec<String>,
    order: Option<Order>,
    limit: Option<usize>,
    is_partial: bool,
    most: usize,
    /// By [`GroupId`].
    sums: Vec<Sum>,
    ids: HashMap<Values, GroupId>,
    /// Spares a record the writing out of its values.
    ids_by_key: HashMap<Box<[u8]>, GroupId>,
    key_writer: KeyWriter,
    distinct: Vec<Distinct>,
    sketches: Sketches,
    measure: Measure,
    window: Window,
    vitals: HashMap<GroupId, Vitals>,
    unplaced: Unplaced,
    /// One of those that were merged had.
    has_overflowed: bool,
}

type Values = Arc<[Option<FieldValue>]>;

/// A group of one [`Totals`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(u32);

impl GroupId {
    /// For traffic whose group is not known, or found no room.
    pub const OVERFLOW: Self = Self(0);
}

/// One row of totals.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Total {
    /// Stands for all the groups that were first seen after the bound was reached, and for traffic
    /// whose group the history no longer knows. It has no distinct counts.
    #[serde(default, skip_serializing_if = "is_false")]
    pub overflow: bool,
    #[serde(flatten)]
    pub sum: Sum,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peers: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports: Option<u64>,
    /// One of the distinct counts is an estimate. In the overflow of an [internal](Measure::is_internal) measure: the
    /// groups were too many, and are all left out.
    #[serde(default, skip_serializing_if = "is_false")]
    pub estimated: bool,
    /// What a partial result has in the place of its distinct counts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sketches: BTreeMap<Distinct, Sketch>,
    #[serde(flatten)]
    pub health: Option<GroupHealth>,
    /// What a partial result has in the place of its health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vitals: Option<Box<Vitals>>,
    /// By [`GroupBy::keys`], without those that are unknown. It takes the keys that are left, so it
    /// must stay last.
    #[serde(flatten)]
    pub fields: BTreeMap<String, FieldValue>,
}

impl Total {
    pub fn distinct(&self, which: Distinct) -> Option<u64> {
        match which {
            Distinct::Peers => self.peers,
            Distinct::Ports => self.ports,
        }
    }

    pub fn set_distinct(&mut self, which: Distinct, count: u64) {
        match which {
            Distinct::Peers => self.peers = Some(count),
            Distinct::Ports => self.ports = Some(count),
        }
    }
}

/// The traffic of a group. Records that have no counts add to `connections` alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sum {
    pub bytes: u64,
    pub packets: u64,
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub rx_packets: u64,
    pub connections: u64,
}

impl Sum {
    pub fn new(counts: Counts, connections: u64) -> Self {
        let Counts { tx_bytes, rx_bytes, tx_packets, rx_packets, .. } = counts;
        let (bytes, packets) = (counts.bytes(), counts.packets());
        Self { bytes, packets, tx_bytes, rx_bytes, tx_packets, rx_packets, connections }
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, more: Self) {
        for (total, more) in [
            (&mut self.bytes, more.bytes),
            (&mut self.packets, more.packets),
            (&mut self.tx_bytes, more.tx_bytes),
            (&mut self.rx_bytes, more.rx_bytes),
            (&mut self.tx_packets, more.tx_packets),
            (&mut self.rx_packets, more.rx_packets),
            (&mut self.connections, more.connections),
        ] {
            *total = total.saturating_add(more);
        }
    }
}

impl Totals {
    /// Some 25 MB with a few fields.
    pub const MAX_GROUPS: usize = 50_000;

    /// Each has three histograms.
    pub const MAX_GROUPS_WITH_HEALTH: usize = 10_000;

    /// Without a grouping, all is one group.
    pub fn new(query: &Query) -> Self {
        Self {
            by: query.group_by.clone(),
            keys: query.group_by.as_ref().map(GroupBy::keys).unwrap_or_default(),
            order: query.order.clone(),
            limit: query.limit,
            is_partial: query.is_partial,
            most: Self::most_groups(query),
            sums: vec![Sum::default()],
            ids: HashMap::default(),
            ids_by_key: HashMap::default(),
            key_writer: KeyWriter::default(),
            distinct: query.distinct.clone(),
            sketches: Sketches::default(),
            measure: query.measure,
            window: query.window,
            vitals: HashMap::default(),
            unplaced: Unplaced::default(),
            has_overflowed: false,
        }
    }

    pub fn most_groups(query: &Query) -> usize {
        if query.measure == Measure::Health { Self::MAX_GROUPS_WITH_HEALTH } else { Self::MAX_GROUPS }
    }

    /// A plain scan of whole records.
    pub fn of<'a>(query: &Query, records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut totals = Self::new(query);
        records.into_iter().for_each(|record| totals.add_record(query, record));
        totals
    }

    /// Its bytes count at its start, since a record does not say when they moved.
    pub fn add_record(&mut self, query: &Query, record: &Record) {
        if let Some(counted) = query.count(record) {
            self.add(query, &counted, record.counts.unwrap_or_default(), record.start, true);
        }
    }

    /// Adds `counts` in the step in which they `moved`. One row of each connection `is_whole`, and adds the
    /// connection in the step of its start.
    pub fn add(
        &mut self,
        query: &Query,
        counted: &Counted,
        counts: Counts,
        moved: Timestamp,
        is_whole: bool,
    ) {
        self.add_many(counted, counts, moved, is_whole.into());
        let (Some(meter), like) = (Meter::of(query, counted), &*counted.like) else { return };
        let Signs { connect_us, rtt_us, response_us, .. } = like.signs;
        let times = [connect_us, rtt_us, response_us].map(|time| time.map_or(0, Micros::get));
        let group = self.group_of(like, moved);
        meter.add_traffic(
            self.vitals_of(group),
            [counts.tx_packets, counts.rx_packets, counts.retransmits],
            times[1],
        );
        if is_whole {
            let beginning = self.beginning(like, moved);
            let (group, is_new) =
                (self.group_of(like, beginning), beginning == like.start && beginning >= self.window.since);
            meter.add_outcome(self.vitals_of(group), like.start, moved);
            if is_new {
                meter.add_opening(self.vitals_of(group), times);
            }
        }
    }

    fn beginning(&self, like: &Record, moved: Timestamp) -> Timestamp {
        self.by.as_ref().and_then(GroupBy::step).map_or(like.start, |step| step.beginning(like.start, moved))
    }

    pub fn vitals_of(&mut self, group: GroupId) -> &mut Vitals {
        self.vitals.entry(group).or_default()
    }

    /// The same for several connections that are alike.
    pub fn add_many(&mut self, counted: &Counted, counts: Counts, moved: Timestamp, connections: u64) {
        let (like, sum) = (&*counted.like, counted.share.of(counts, connections));
        if let Some(sighting) = &counted.unplaced {
            self.unplaced.note(sighting, like.start, counts.rx_bytes);
        }
        if let Some(call) = &counted.call {
            self.unplaced.note_call(call, sum.bytes);
        }
        let step = self.by.as_ref().and_then(GroupBy::step);
        let beginning = self.beginning(like, moved);
        if step.is_none_or(|step| step.start(moved) == step.start(beginning)) {
            return self.add_in_step(like, beginning, sum);
        }
        self.add_in_step(like, moved, Sum { connections: 0, ..sum });
        self.add_in_step(like, beginning, Sum { connections: sum.connections, ..Sum::default() });
    }

    /// A row's peer and port count wherever it adds something.
    fn add_in_step(&mut self, like: &Record, time: Timestamp, sum: Sum) {
        if sum == Sum::default() {
            return;
        }
        let group = self.group_of(like, time);
        self.add_to(group, sum);
        for which in &self.distinct {
            if let Some(value) = which.field().value_of(like) {
                self.sketches.note(group, *which, value.fingerprint());
            }
        }
    }

    /// The group of a record's traffic at some time.
    pub fn group_of(&mut self, like: &Record, time: Timestamp) -> GroupId {
        let values = || self.by.iter().flat_map(|by| by.values(like, time));
        let key = self.key_writer.write(values());
        if let Some(known) = self.ids_by_key.get(key) {
            return *known;
        }
        let (key, values) = (Box::from(key), Vec::from_iter(values().map(|it| it.map(Value::written_out))));
        let group = self.group(&values);
        if self.ids_by_key.len() < self.most {
            self.ids_by_key.insert(key, group);
        }
        group
    }

    /// The group that has these values, in the order of [`GroupBy::keys`]. Once there is no room, the overflow.
    pub fn group(&mut self, values: &[Option<FieldValue>]) -> GroupId {
        if let Some(known) = self.ids.get(values) {
            return *known;
        }
        if self.ids.len() >= self.most {
            return GroupId::OVERFLOW;
        }
        let group = GroupId(self.sums.len() as u32);
        self.sums.push(Sum::default());
        self.ids.insert(values.into(), group);
        group
    }

    #[inline]
    pub fn add_to(&mut self, group: GroupId, sum: Sum) {
        self.sums[group.0 as usize] += sum;
    }

    /// Takes the [fingerprint](FieldValue::fingerprint) of a value of [`Distinct::field`].
    pub fn note_distinct(&mut self, group: GroupId, which: Distinct, fingerprint: u64) {
        self.sketches.note(group, which, fingerprint);
    }

    /// Adds a row of another's result. Distinct counts that come without their sketches are added as they are.
    pub fn merge(&mut self, mut total: Total) {
        let values = Vec::from_iter(self.keys.iter().map(|key| total.fields.remove(key)));
        let group = if total.overflow { GroupId::OVERFLOW } else { self.group(&values) };
        self.add_to(group, total.sum);
        self.has_overflowed |= total.overflow && total.estimated;
        total.vitals.iter().for_each(|vitals| self.vitals_of(group).merge(vitals));
        for which in &self.distinct {
            let sketch = total.sketches.remove(which).or_else(|| total.distinct(*which).map(Sketch::counted));
            sketch.into_iter().for_each(|sketch| self.sketches.merge(group, *which, sketch));
        }
    }

    /// The peers that were counted as if no other node had their records.
    pub fn take_unplaced(&mut self) -> Unplaced {
        std::mem::take(&mut self.unplaced)
    }

    /// Refuses an order among groups of which some found no room. The first could be one of those.
    pub fn check(&self) -> Result<(), QueryError> {
        if self.has_overflowed() && self.order.is_some() {
            Err(QueryError::TooManyGroupsToSort(self.most))
        } else {
            Ok(())
        }
    }

    /// For an [internal](Measure::is_internal) measure: says that `groups` are to come, and whether that is too many.
    pub fn gives_up_at(&mut self, groups: impl FnOnce() -> usize) -> bool {
        if self.measure.is_internal() && (self.has_overflowed() || groups() > self.most) {
            self.has_overflowed = true;
            self.add_to(GroupId::OVERFLOW, Sum { connections: 1, ..Sum::default() });
        }
        self.has_overflowed && self.measure.is_internal()
    }

    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
            || self.ids.len() >= self.most && self.sums[GroupId::OVERFLOW.0 as usize] != Sum::default()
    }

    /// In the query's order, up to its limit, and then the overflow. A partial result has every group.
    pub fn finish(mut self) -> impl Iterator<Item = Total> {
        // Its asker tries fewer fields, and has no use for some of the groups.
        let estimated = self.measure.is_internal() && self.has_overflowed();
        if estimated {
            self.ids.clear();
        }
        let Self { keys, sums, distinct, mut sketches, mut vitals, measure, is_partial, .. } = self;
        let sum_of = |group: GroupId| sums[group.0 as usize];
        let with_health = move |total: Total, vitals: Option<Vitals>| match measure {
            Measure::Traffic => total,
            Measure::Health if !is_partial => {
                Total { health: Some((&vitals.unwrap_or_default()).into()), ..total }
            }
            _ => Total { vitals: vitals.map(Box::new), ..total },
        };
        let overflow =
            Total { overflow: true, estimated, sum: sum_of(GroupId::OVERFLOW), ..Total::default() };
        let overflow = with_health(overflow, vitals.remove(&GroupId::OVERFLOW));
        let groups = self.ids.into_iter().map(|(values, group)| (values, sum_of(group), group));
        let mut groups = Vec::from_iter(groups.filter(|(_, sum, _)| *sum != Sum::default()));
        if !is_partial {
            groups.sort_by_cached_key(|(values, sum, group)| {
                let health = |key| {
                    let health = vitals.get(group).map(GroupHealth::from).unwrap_or_default();
                    GroupHealth::KEYS
                        .into_iter()
                        .zip(health.values())
                        .find(|(known, _)| *known == key)
                        .map(|(_, value)| value.unwrap_or(0))
                };
                let count = |key| {
                    str::parse(key).ok().map(|which| sketches.count(*group, which)).or_else(|| health(key))
                };
                (Order::rank_of_total(self.order.as_ref(), &keys, values, sum, count), values.clone())
            });
            groups.truncate(self.limit.unwrap_or(usize::MAX));
        }
        let rows = groups.into_iter().map(move |(values, sum, group)| {
            let known =
                keys.iter().zip(&*values).filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
            let mut total = with_health(
                Total { sum, fields: known.collect(), ..Total::default() },
                vitals.remove(&group),
            );
            for which in &distinct {
                let sketch = sketches.take(group, *which);
                if is_partial {
                    total.sketches.insert(*which, sketch);
                } else {
                    total.set_distinct(*which, sketch.count());
                    total.estimated |= sketch.is_estimate();
                }
            }
            total
        });
        rows.chain(Some(overflow).filter(|row| row.sum != Sum::default()))
    }
}
