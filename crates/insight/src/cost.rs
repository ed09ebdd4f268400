//! The network bill: totals, sorted into the classes that clouds charge for.

mod prices;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use podwire_model::{Direction, Field, FieldValue, GroupBy, Locality, ParseError, Total};
use serde::Serialize;

pub use self::prices::Prices;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    SameNode,
    SameZone,
    CrossZone,
    CrossRegion,
    InternetOut,
    InternetIn,
    NatGatewayOut,
    NatGatewayIn,
    Unclassified,
}

impl Class {
    pub fn name(self) -> &'static str {
        match self {
            Self::SameNode => "same-node",
            Self::SameZone => "same-zone",
            Self::CrossZone => "cross-zone",
            Self::CrossRegion => "cross-region",
            Self::InternetOut => "internet-out",
            Self::InternetIn => "internet-in",
            Self::NatGatewayOut => "nat-gateway-out",
            Self::NatGatewayIn => "nat-gateway-in",
            Self::Unclassified => "unclassified",
        }
    }
}

impl Serialize for Class {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// What one group moved in one class.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Line {
    #[serde(flatten)]
    pub fields: BTreeMap<String, FieldValue>,
    pub class: Class,
    pub bytes: u64,
    /// Absent for a class that has no price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
}

pub struct Bill {
    keys: Vec<String>,
    prices: Prices,
    bytes: BTreeMap<(BTreeMap<String, FieldValue>, Class), u64>,
}

impl Bill {
    /// With the grouping of the totals that it must be given.
    pub fn new(by: &GroupBy, prices: Prices) -> Result<(Self, GroupBy), ParseError> {
        let wider = format!("{by},{},{}", Field::Locality, Field::Direction).parse();
        let wider = wider.map_err(|_| ParseError::new(&by.to_string(), "a list of at most 12 fields"))?;
        Ok((Self { keys: by.keys(), prices, bytes: BTreeMap::new() }, wider))
    }

    pub fn add(&mut self, Total { sum, mut fields, .. }: Total) {
        let text = |field: Field| fields.get(field.name()).map(ToString::to_string).unwrap_or_default();
        // A gateway is the way out for what is begun inside. What comes in takes a load balancer.
        let takes_gateway = self.prices.has_nat_gateway() && text(Field::Direction) != Direction::In.name();
        let (sent, received) = match text(Field::Locality).parse() {
            Ok(Locality::SameNode) => (Class::SameNode, Class::SameNode),
            Ok(Locality::SameZone) => (Class::SameZone, Class::SameZone),
            Ok(Locality::CrossZone) => (Class::CrossZone, Class::CrossZone),
            Ok(Locality::CrossRegion) => (Class::CrossRegion, Class::CrossRegion),
            Ok(Locality::Internet) if takes_gateway => (Class::NatGatewayOut, Class::NatGatewayIn),
            Ok(Locality::Internet) => (Class::InternetOut, Class::InternetIn),
            Err(_) => (Class::Unclassified, Class::Unclassified),
        };
        fields.retain(|key, _| self.keys.contains(key));
        for (class, bytes) in [(sent, sum.tx_bytes), (received, sum.rx_bytes)] {
            if bytes > 0 {
                let total = self.bytes.entry((fields.clone(), class)).or_default();
                *total = total.saturating_add(bytes);
            }
        }
    }

    /// In time order, then the dearest first, and then the largest.
    pub fn finish(self) -> Vec<Line> {
        let line =
            |((fields, class), bytes)| Line { fields, class, bytes, cost: self.prices.of(class, bytes) };
        let mut lines: Vec<_> = self.bytes.into_iter().map(line).collect();
        lines.sort_by_key(|line| Reverse(line.bytes));
        lines.sort_by(|a, b| b.cost.unwrap_or(0.0).total_cmp(&a.cost.unwrap_or(0.0)));
        lines.sort_by(|a, b| a.fields.get("time").cmp(&b.fields.get("time")));
        lines
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::{Query, Record, Totals};
    use serde_json::{Value, json};

    use super::*;

    const GIB: u64 = 1 << 30;

    /// Each connection of a pod in zone a sends 1 GiB and gets 2.
    fn bill(prices: &str, connections: &[(&str, &str, Value)]) -> Value {
        let (mut bill, by) = Bill::new(&"namespace".parse().unwrap(), Prices::read(prices).unwrap()).unwrap();
        let query = Query { group_by: Some(by), ..Query::default() };
        let mut totals = Totals::new(&query);
        for (direction, remote, peer) in connections {
            let record = json!({
                "id": "1", "start": "2026-01-06T09:14:03Z", "node": "n1", "proto": "tcp", "direction": direction,
                "outcome": "established", "local": "10.244.1.2:1", "remote": format!("{remote}:2"), "peer": peer,
                "owner": {"kind": "pod", "namespace": "shop", "name": "cart", "zone": "a", "region": "north"},
                "tx_bytes": GIB, "rx_bytes": 2 * GIB, "tx_packets": 1, "rx_packets": 1
            });
            totals.add_record(&query, &serde_json::from_value::<Record>(record).unwrap());
        }
        totals.finish().for_each(|total| bill.add(total));
        bill.finish().iter().map(|line| json!([line.class, line.bytes / GIB, line.cost])).collect()
    }

    #[test]
    fn every_byte_is_in_one_class() {
        let placed = |zone, region| json!({"kind": "pod", "zone": zone, "region": region});
        let connections = [
            ("out", "10.244.1.3", json!({"kind": "pod", "node": "n1", "watched": true})),
            ("out", "10.244.2.2", placed("a", "north")),
            ("in", "10.244.3.2", placed("b", "north")),
            ("out", "10.20.0.1", json!({"kind": "range", "name": "db", "zone": "c"})),
            ("out", "10.244.4.2", placed("a", "south")),
            ("out", "203.0.113.5", json!({"kind": "external"})),
            ("out", "10.30.0.1", json!({"kind": "external"})),
            ("out", "10.244.5.2", json!({"kind": "unknown"})),
        ];
        let expected = json!([
            ["cross-zone", 6, 0.12],
            ["internet-out", 1, 0.09],
            ["unclassified", 6, null],
            ["same-zone", 3, null],
            ["cross-region", 3, null],
            ["internet-in", 2, null],
            ["same-node", 1, null],
        ]);
        assert_eq!(bill("cross-zone = 0.02\ninternet-out = 0.09", &connections), expected);
    }

    #[test]
    fn a_gateway_adds_its_price_to_what_is_begun_inside() {
        let connections = ["out", "in"].map(|way| (way, "203.0.113.5", json!({"kind": "external"})));
        let expected = json!([
            ["nat-gateway-out", 1, 0.13],
            ["internet-out", 1, 0.09],
            ["nat-gateway-in", 2, 0.08],
            ["internet-in", 2, null],
        ]);
        assert_eq!(bill("internet-out = 0.09\nnat-gateway = 0.04", &connections), expected);
    }
}
