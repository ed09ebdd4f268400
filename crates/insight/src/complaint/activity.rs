//! What else an owner did at the time of a complaint.

use std::cmp::Reverse;
use std::time::Duration;

use podwire_model::{Attribute, Condition, Distinct, Kind, Proto, Query, Side, Total, Window};
use serde::Serialize;

use super::Suspect;

/// On each side of the lines' times.
const AROUND: Duration = Duration::from_secs(10 * 60);
const MAX_PORTS: usize = 3;
/// Further peers of its matches count among the others.
pub(super) const MAX_OWN_PEERS: usize = 1000;

/// The connections that it began to one port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Activity {
    pub proto: Proto,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Beside those of its matches.
    pub other_addresses: u64,
    pub connections: u64,
}

impl Suspect {
    /// `None` if its lines have no time, or no filter can name it.
    pub fn activity_query(&self) -> Option<Query> {
        let (Window { since, until }, who) = (self.window?, &*self.owner.identity);
        let qualified = |name: &String| Some(format!("{}/{name}", who.namespace.as_ref()?));
        let (attribute, name) = match (who.kind, &who.workload) {
            (Kind::Pod, Some(workload)) => (Attribute::Workload, qualified(workload)?),
            (Kind::Pod, None) => (Attribute::Pod, qualified(who.name.as_ref()?)?),
            (Kind::Container, _) => (Attribute::Container, who.name.clone()?),
            (Kind::Unit, _) => (Attribute::Unit, who.name.clone()?),
            (Kind::Process, _) => (Attribute::Process, self.owner.process.as_deref()?.to_owned()),
            _ => return None,
        };
        let mut conditions =
            vec![Condition::new(attribute, Side::From, &name).ok()?, "direction=out".parse().ok()?];
        // Only a pod's name means the same on every node.
        let nodes = self.nodes.iter().filter(|_| who.kind != Kind::Pod);
        conditions.extend(nodes.filter_map(|node| Condition::new(Attribute::Node, Side::From, node).ok()));
        Some(Query {
            filter: conditions.into(),
            group_by: "proto,port".parse().ok(),
            distinct: vec![Distinct::Peers],

            ..Query::new(Window { since: since - AROUND, until: until + AROUND })
        })
    }

    /// Keeps, of the answer to [`Self::activity_query`], the ports at which it called the most others.
    pub fn take_activity(&mut self, totals: &[Total]) {
        let read = |total: &Total| {
            let field = |key| total.fields.get(key).map(ToString::to_string);
            let (proto, port) =
                (field("proto")?.parse().ok()?, field("port").and_then(|port| port.parse().ok()));
            let own = self.peers.iter().filter(|peer| (peer.0, peer.1) == (proto, port)).count() as u64;
            Some(Activity {
                proto,
                port,
                other_addresses: total.peers?.checked_sub(own).filter(|count| *count > 0)?,
                connections: total.sum.connections,
            })
        };
        let mut all = Vec::from_iter(totals.iter().filter_map(read));
        all.sort_by_key(|it| (Reverse((it.other_addresses, it.connections)), it.port));
        all.truncate(MAX_PORTS);
        self.activity = all;
    }
}
