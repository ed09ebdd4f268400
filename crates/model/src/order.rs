//! The order of a query's rows, and its limit.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::fmt;
use std::str::FromStr;

use crate::{
    Counts, Distinct, Endpoint, FieldValue, GroupHealth, Measure, ParseError, Query, QueryError, Record, Sum,
    Timestamp,
};

/// Written `KEY`, `KEY:asc` or `KEY:desc`. Amounts come largest first, and all else smallest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    key: String,
    pub is_descending: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Value {
    Unknown,
    Number(u64),
    Address(Endpoint),
    Text(String),
}

/// A row's place in an order. The smallest comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(Way);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Rising(Value),
    Falling(Reverse<Value>),
}

impl Rank {
    #[inline]
    fn new(value: Value, is_descending: bool) -> Self {
        Self(if is_descending { Way::Falling(Reverse(value)) } else { Way::Rising(value) })
    }
}

type Key<Row, Value> = (&'static str, fn(&Row) -> Value);

const OF_SUMS: [Key<Sum, u64>; 5] = [
    ("bytes", |sum| sum.bytes),
    ("sent", |sum| sum.tx_bytes),
    ("received", |sum| sum.rx_bytes),
    ("packets", |sum| sum.packets),
    ("connections", |sum| sum.connections),
];

const OF_RECORDS: [Key<Record, Value>; 11] = [
    ("bytes", |it| amount(it, Counts::bytes)),
    ("sent", |it| amount(it, |counts| counts.tx_bytes)),
    ("received", |it| amount(it, |counts| counts.rx_bytes)),
    ("packets", |it| amount(it, Counts::packets)),
    ("start", |it| time(it.start)),
    ("end", |it| time(it.end.unwrap_or(Timestamp::MAX))),
    // One that is open may yet be the longest.
    ("duration", |it| Value::Number(it.end.map_or(u64::MAX, |end| end.since(it.start).as_millis() as u64))),
    ("owner", |it| it.owner.full_name().map_or(Value::Unknown, Value::Text)),
    ("process", |it| it.owner.process.as_deref().map_or(Value::Unknown, |name| Value::Text(name.into()))),
    ("remote", |it| Value::Address(it.remote)),
    ("state", |it| Value::Number(it.outcome as u64 * 2 + u64::from(it.end.is_some()))),
];

/// What an order of records looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// More of any count makes its value no less.
    Counts,
    Times,
    Remote,
    /// The columns that many records share, and whether there is an end.
    Names,
}

/// An order of records. Ties go to the one that began first.
#[derive(Clone, Copy, Debug)]
pub struct RecordOrder {
    pub basis: Basis,
    pub is_descending: bool,
    value: fn(&Record) -> Value,
}

impl RecordOrder {
    #[inline]
    pub fn rank(self, record: &Record) -> Rank {
        Rank::new((self.value)(record), self.is_descending)
    }
}

fn amount(record: &Record, of: fn(Counts) -> u64) -> Value {
    Value::Number(record.counts.map_or(0, of))
}

fn time(time: Timestamp) -> Value {
    Value::Number(time.millis().unsigned_abs())
}

fn find<Row, Value>(keys: &[Key<Row, Value>], name: &str) -> Option<fn(&Row) -> Value> {
    keys.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
}

impl Order {
    /// As JSON names a total's field.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// `None` if records have no such key.
    pub fn of_records(&self) -> Option<RecordOrder> {
        let basis = match self.key.as_str() {
            "owner" | "process" | "state" => Basis::Names,
            "remote" => Basis::Remote,
            "start" | "end" | "duration" => Basis::Times,
            _ => Basis::Counts,
        };
        Some(RecordOrder { basis, value: find(&OF_RECORDS, &self.key)?, is_descending: self.is_descending })
    }

    pub(crate) fn check(&self, query: &Query) -> Result<(), QueryError> {
        let (rows, known): (_, Vec<String>) = match &query.group_by {
            None => ("records", OF_RECORDS.map(|(name, _)| name.to_owned()).into()),
            Some(by) => {
                let amounts =
                    OF_SUMS.iter().map(|(name, _)| *name).chain(query.distinct.iter().map(|it| it.name()));
                let health = GroupHealth::KEYS.into_iter().filter(|_| query.measure == Measure::Health);
                ("these totals", amounts.chain(health).map(str::to_owned).chain(by.keys()).collect())
            }
        };
        match known.contains(&self.key) {
            true => Ok(()),
            false => Err(QueryError::NoSuchOrder { rows, key: self.key.clone(), known: known.join(", ") }),
        }
    }

    /// Rows that are alike in the order's key come in time order, and then the largest first.
    pub(crate) fn rank_of_total<'a>(
        order: Option<&'a Self>,
        keys: &[String],
        values: &[Option<FieldValue>],
        sum: &Sum,
        other_amount: impl Fn(&'a str) -> Option<u64>,
    ) -> (Option<Rank>, Value, Reverse<(u64, u64)>) {
        let field = |name: &str| match keys.iter().zip(values).find(|(key, _)| *key == name) {
            Some((_, Some(FieldValue::Number(number)))) => Value::Number((*number).into()),
            Some((_, Some(FieldValue::Text(text)))) => text
                .parse()
                .map_or_else(|_| Value::Text(text.clone()), |ip| Value::Address(Endpoint::new(ip, None))),
            _ => Value::Unknown,
        };
        let rank = order.map(|order| {
            let amount = find(&OF_SUMS, &order.key).map(|of| of(sum));
            let amount = amount.or_else(|| other_amount(&order.key));
            Rank::new(amount.map_or_else(|| field(&order.key), Value::Number), order.is_descending)
        });
        (rank, field("time"), Reverse((sum.bytes, sum.connections)))
    }
}

impl FromStr for Order {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let typed = text.trim();
        let (key, is_descending) = match typed.rsplit_once(':') {
            Some((key, way)) if way.eq_ignore_ascii_case("asc") => (key, Some(false)),
            Some((key, way)) if way.eq_ignore_ascii_case("desc") => (key, Some(true)),
            _ => typed.strip_prefix('-').map_or((typed, None), |key| (key, Some(true))),
        };
        let key = if key.starts_with("label") { key.to_owned() } else { key.to_ascii_lowercase() };
        // The names of the table's columns and of JSON's keys will do too.
        let key = match key.replace(|c: char| !c.is_ascii_alphanumeric(), "_").as_str() {
            "" => return Err(ParseError::new(text, "an order such as bytes, start:desc or sent:asc")),
            "tx_bytes" => "sent",
            "rx_bytes" | "recv" => "received",
            "conns" => "connections",
            "failed" => "failures",
            "retrans" => "retransmit_share",
            time @ ("connect_p50" | "connect_p99" | "rtt_p50" | "rtt_p99" | "response_p50"
            | "response_p99") => {
                return Ok(Self { key: format!("{time}_us"), is_descending: is_descending.unwrap_or(true) });
            }
            step if step.starts_with("time_") => "time",
            other => other,
        }
        .to_owned();
        let is_amount = find(&OF_SUMS, &key).is_some()
            || key.parse::<Distinct>().is_ok()
            || key == "duration"
            || GroupHealth::KEYS.contains(&key.as_str());
        Ok(Self { key, is_descending: is_descending.unwrap_or(is_amount) })
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.key, if self.is_descending { "desc" } else { "asc" })
    }
}

/// Applies a query's order and limit to records, and holds no more of them than its limit.
#[derive(Debug)]
pub struct Ranking {
    order: Option<RecordOrder>,
    limit: Option<usize>,
    passed: usize,
    /// The last in the order is on top.
    held: BinaryHeap<Ranked>,
}

#[derive(Debug, PartialEq, Eq)]
struct Ranked(Rank, Box<Record>);

impl Ranking {
    /// The most records that are sorted.
    pub const MAX: usize = 20_000;

    pub fn new(query: &Query) -> Self {
        let order = query.order.as_ref().and_then(Order::of_records);
        Self { order, limit: query.limit, passed: 0, held: BinaryHeap::new() }
    }

    /// Whether `record` is to be given out at once, as it is where there is no order.
    pub fn offer(&mut self, record: &Record) -> bool {
        let Some(order) = self.order else {
            self.passed += 1;
            return self.limit.is_none_or(|limit| self.passed <= limit);
        };
        let rank = order.rank(record);
        if self.held.len() >= self.limit.unwrap_or(Self::MAX) {
            if self.held.peek().is_none_or(|last| place(&last.0, &last.1) <= place(&rank, record)) {
                return false;
            }
            self.held.pop();
        }
        self.held.push(Ranked(rank, record.clone().into()));
        false
    }

    /// Whether further records can change nothing.
    pub fn is_done(&self) -> bool {
        match self.limit {
            Some(limit) => self.passed >= limit,
            None => self.held.len() >= Self::MAX,
        }
    }

    /// The records that were held back. With no limit that must be all of them.
    pub fn finish(self) -> Result<impl Iterator<Item = Record> + use<>, QueryError> {
        if self.limit.is_none() && self.is_done() {
            return Err(QueryError::TooManyToSort);
        }
        Ok(self.held.into_sorted_vec().into_iter().map(|ranked| *ranked.1))
    }
}

/// Ties are broken alike everywhere, so that the first of each node's first are the first of all.
fn place<'a>(rank: &'a Rank, record: &'a Record) -> (&'a Rank, Timestamp, u64, &'a str) {
    (rank, record.start, record.id.0, &record.node)
}

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        place(&self.0, &self.1).cmp(&place(&other.0, &other.1))
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FlowId;
    use crate::record::tests::example;

    /// The ids of the records that come out, of those that have sent so many bytes.
    fn listed(order: &str, limit: Option<usize>, sent: &[u64]) -> Result<Vec<u64>, QueryError> {
        let query = Query { order: order.parse().ok(), limit, ..Query::default() };
        query.check()?;
        let (mut ranking, mut record, mut ids) = (Ranking::new(&query), example(), Vec::new());
        for (id, tx_bytes) in (0..).zip(sent.iter().copied()) {
            (record.id, record.counts) = (FlowId(id), Some(Counts { tx_bytes, ..Counts::default() }));
            ids.extend(ranking.offer(&record).then_some(id));
        }
        Ok(ids.into_iter().chain(ranking.finish()?.map(|record| record.id.0)).collect())
    }

    #[test]
    fn the_first_records_in_any_order_are_kept() {
        for (order, limit, ids) in [
            ("", Some(2), &[0, 1][..]),
            ("bytes", Some(3), &[1, 3, 4]),
            ("TX_BYTES:asc", Some(2), &[2, 0]),
            ("-sent", None, &[1, 3, 4, 0, 2]),
        ] {
            assert_eq!(listed(order, limit, &[5, 9, 1, 9, 7]).unwrap(), ids, "{order}");
        }
    }

    #[test]
    fn a_sort_that_cannot_be_whole_is_refused() {
        assert_eq!(listed("bytes", None, &[1; Ranking::MAX]), Err(QueryError::TooManyToSort));
        assert_eq!(listed("bytes", Some(Ranking::MAX + 1), &[]), Err(QueryError::TooManyToSort));
        assert!(listed("peers", None, &[]).unwrap_err().to_string().contains("use one of bytes, sent"));
    }
}
