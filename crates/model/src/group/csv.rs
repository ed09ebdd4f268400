//! Totals as CSV.

use super::{Distinct, FieldValue, GroupBy, GroupHealth, Measure, Sum, Total};
use crate::Query;
use crate::render::push_number;
use crate::text::push_csv_cell;

type Amount = (&'static str, fn(&Sum) -> u64);

/// Programs may count on their order.
const AMOUNTS: [Amount; 7] = [
    ("bytes", |sum| sum.bytes),
    ("packets", |sum| sum.packets),
    ("tx_bytes", |sum| sum.tx_bytes),
    ("rx_bytes", |sum| sum.rx_bytes),
    ("tx_packets", |sum| sum.tx_packets),
    ("rx_packets", |sum| sum.rx_packets),
    ("connections", |sum| sum.connections),
];

/// The columns of one query's totals.
#[derive(Clone, Debug, Default)]
pub struct TotalColumns {
    pub keys: Vec<String>,
    pub distinct: Vec<Distinct>,
    pub has_health: bool,
}

impl TotalColumns {
    pub fn of(query: &Query) -> Self {
        let keys = query.group_by.as_ref().map(GroupBy::keys).unwrap_or_default();
        Self { keys, distinct: query.distinct.clone(), has_health: query.measure == Measure::Health }
    }

    pub fn csv_titles(&self) -> impl Iterator<Item = String> {
        let amounts = AMOUNTS.iter().map(|(title, _)| *title).chain(["overflow"]);
        let distinct =
            self.distinct.iter().map(|it| it.name()).chain(self.distinct.first().map(|_| "estimated"));
        let health = GroupHealth::KEYS.into_iter().filter(|_| self.has_health);
        self.keys.iter().cloned().chain(amounts.chain(distinct).chain(health).map(str::to_owned))
    }

    /// Appends a line, without its line feed.
    pub fn write_csv(&self, total: &Total, out: &mut Vec<u8>) {
        let flag = |is_set| if is_set { &b"true"[..] } else { b"false" };
        for key in &self.keys {
            match total.fields.get(key) {
                Some(FieldValue::Text(text)) => push_csv_cell(out, text),
                Some(FieldValue::Number(number)) => push_number(out, *number),
                None => {}
            }
            out.push(b',');
        }
        for (_, amount) in AMOUNTS {
            push_number(out, amount(&total.sum));
            out.push(b',');
        }
        out.extend(flag(total.overflow));
        for which in &self.distinct {
            out.push(b',');
            total.distinct(*which).into_iter().for_each(|count| push_number(out, count));
        }
        if !self.distinct.is_empty() {
            out.push(b',');
            out.extend(flag(total.estimated));
        }
        if let Some(health) = total.health.filter(|_| self.has_health) {
            let share = health.retransmit_share.map(|share| f64::from(share).to_string()).unwrap_or_default();
            out.extend(format!(",{},{},{share}", health.failures, health.retransmits).bytes());
            for time in health.times() {
                out.push(b',');
                time.into_iter().for_each(|time| push_number(out, time));
            }
        }
    }
}
