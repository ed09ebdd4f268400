//! Who talked to whom around one namespace, from a few questions for totals.
//!
//! The first tells outside peers apart only by their class. Their addresses make a group each, so only edges that
//! could gain by them, and have few enough, are asked for again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use podwire_model::{
    Attribute, Condition, Direction, Distinct, Filter, Locality, Outcome, ParseError, PeerNetwork, Profile,
    Proto, Query, Side, Total, Totals,
};

use super::evidence::{Evidence, Scans};
use super::generate::{self, Generated};
use super::spec::PolicyType;

const FIELDS: &str = "direction,proto,port,locality,profile,peer-profile,peer-network";
/// More of one sort at one port become a range, since the next one is then likely to be new.
pub(super) const MAX_ADDRESSES: usize = 16;
/// Of all the ports that are searched. More would not find room in one answer.
const MAX_TO_SEARCH: u64 = Totals::MAX_GROUPS as u64;
/// With more, a filter on them would be longer than it is worth.
const MAX_PORTS_TO_NAME: usize = 64;

/// Connections that are alike to a policy, as one end saw them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub own: Profile,
    pub way: PolicyType,
    pub peer: Profile,
    /// `None` for a pod that a selector can match.
    pub network: Option<PeerNetwork>,
    pub proto: Proto,
    pub port: u16,
    /// What was asked for, where an address was searched for and had a name.
    pub dns: String,
}

/// An address of an edge, with the name that was asked for.
type Found = (IpAddr, String, Evidence);

/// What was learnt.
#[derive(Default)]
pub(super) struct Seen {
    pub edges: BTreeMap<Edge, Evidence>,
    /// Left out, as too little to tell from a scan.
    pub unanswered_udp: BTreeSet<Edge>,
    /// Left out, as the open ports that a scan found.
    pub probes: BTreeSet<Edge>,
    pub is_filtered: bool,
    /// hostNetwork pods that needed no rule, for as long as they shared their server's node.
    pub host_neighbours: BTreeSet<Profile>,
    pub has_undirected: bool,
    pub is_incomplete: bool,
    /// Some edges were too large to be searched for their addresses, or the search did not find them all.
    pub has_unsearched: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Question {
    Established,
    /// Tells who was scanning.
    Failed,
    /// Only where a wide scan left no room for it in the answer before.
    UnansweredUdp,
    /// Apart from the first, which evicted records can answer without their addresses.
    HowManyAddresses,
    Addresses,
}

pub struct Edges {
    namespace: String,
    filter: Filter,
    /// The user's own.
    narrowing: Filter,
    scans: Scans,
    /// The unanswered UDP that gets a rule.
    one_way: BTreeSet<Edge>,
    takes_unanswered_udp: bool,
    most_to_search: u64,
    to_search: BTreeSet<Edge>,
    asking: Option<Question>,
    seen: Seen,
}

impl Edges {
    pub fn new(namespace: &str, takes_unanswered_udp: bool, searches_all: bool) -> Result<Self, ParseError> {
        let in_namespace = Condition::new(Attribute::Namespace, Side::Either, namespace)?;
        Ok(Self {
            namespace: in_namespace.value().to_owned(),
            filter: vec![in_namespace, "not-direction=forward".parse()?].into(),
            narrowing: Filter::default(),
            scans: Scans::default(),
            one_way: BTreeSet::new(),
            takes_unanswered_udp,
            most_to_search: if searches_all { u64::MAX } else { MAX_TO_SEARCH },
            to_search: BTreeSet::new(),
            asking: Some(Question::Established),
            seen: Seen::default(),
        })
    }

    /// Takes only the traffic that `filter` matches. It must not choose the namespace or an outcome.
    #[must_use]
    pub fn narrowed(mut self, filter: Filter) -> Self {
        filter.conditions().for_each(|condition| self.filter.add(condition.clone()));
        (self.seen.is_filtered, self.narrowing) = (!filter.is_empty(), filter);
        self
    }

    /// The totals that [`Self::take_answer`] needs next.
    pub fn next_question(&self) -> Option<Query> {
        let unanswered = if self.one_way.is_empty() { "" } else { " outcome=no-reply" };
        let outside = format!("kind=external outcome=established{unanswered}");
        let (conditions, more_fields) = match self.asking? {
            Question::Established => ("outcome=established".to_owned(), ""),
            Question::Failed => ("outcome=refused outcome=no-reply".to_owned(), ",outcome"),
            Question::UnansweredUdp => ("outcome=no-reply proto=udp".to_owned(), ""),
            Question::HowManyAddresses => (outside, ",outcome"),
            Question::Addresses => {
                let way = self.to_search.first()?.way;
                let edges = self.to_search.iter().filter(|edge| edge.way == way);
                let ports: BTreeSet<_> = edges.map(|edge| format!(" to-port={}", edge.port)).collect();
                let ports: String =
                    if ports.len() > MAX_PORTS_TO_NAME { String::new() } else { ports.into_iter().collect() };
                // One at a time, or a crowd of clients would leave no room for the few servers that are called.
                let direction = if way == PolicyType::Ingress { Direction::In } else { Direction::Out };
                (format!("{outside} direction={direction}{ports}"), ",peer,dns,outcome")
            }
        };
        let mut filter = self.filter.clone();
        // Another value for one of the user's flags would widen it.
        let is_free = |ours: &Condition| self.narrowing.conditions().all(|it| it.key() != ours.key());
        conditions
            .split(' ')
            .flat_map(str::parse)
            .filter(is_free)
            .for_each(|condition| filter.add(condition));
        let distinct =
            Vec::from_iter((self.asking? == Question::HowManyAddresses).then_some(Distinct::Peers));
        Some(Query {
            filter,
            group_by: format!("{FIELDS}{more_fields}").parse().ok(),
            distinct,
            ..Query::default()
        })
    }

    pub fn take_answer(&mut self, mut totals: Vec<Total>) {
        self.asking = match self.asking {
            Some(Question::Established) => {
                self.seen.has_undirected =
                    totals.iter().any(|total| text(total, "direction") == Direction::Unknown.name());
                let is_neighbour = |edge: &Edge, total| {
                    edge.peer.is_on_host && edge.own.is_networked_pod() && is_from_own_node(edge, total)
                };
                let neighbours = totals
                    .iter()
                    .filter_map(|total| read_edge(total).filter(|edge| is_neighbour(edge, total)));
                self.seen.host_neighbours = neighbours
                    .filter(|edge| edge.own.namespace == self.namespace)
                    .map(|edge| edge.peer)
                    .collect();
                self.seen.is_incomplete |= totals.iter().any(|total| total.overflow);
                self.seen.edges = self.gather(&totals);
                Some(Question::Failed)
            }
            Some(Question::Failed) => {
                self.scans = Scans::among(&self.gather(&totals));
                self.seen.probes = self.scans.probes(&self.seen.edges);
                self.seen.edges.retain(|edge, _| !self.seen.probes.contains(edge));
                if totals.iter().any(|total| total.overflow) {
                    Some(Question::UnansweredUdp)
                } else {
                    totals.retain(|total| text(total, "outcome") == Outcome::NoReply.name());
                    self.add_unanswered_udp(&totals);
                    self.seen.edges.keys().any(is_vague).then_some(Question::HowManyAddresses)
                }
            }
            Some(Question::UnansweredUdp) => {
                self.add_unanswered_udp(&totals);
                self.seen.edges.keys().any(is_vague).then_some(Question::HowManyAddresses)
            }
            Some(Question::HowManyAddresses) => {
                self.choose_what_to_search(&totals);
                self.to_search.first().map(|_| Question::Addresses)
            }
            Some(Question::Addresses) | None => {
                self.add_addresses(&totals);
                self.to_search.first().map(|_| Question::Addresses)
            }
        };
    }

    /// `None` if no pod of the namespace was seen.
    pub fn into_policies(self, has_gaps: bool) -> Option<Generated> {
        (!self.seen.edges.is_empty()).then(|| generate::policies(&self.namespace, &self.seen, has_gaps))
    }

    fn gather(&self, totals: &[Total]) -> BTreeMap<Edge, Evidence> {
        let mut edges = BTreeMap::<_, Evidence>::new();
        for total in totals {
            let is_clients = text(total, "direction") == Direction::Out.name();
            let witness = if is_clients { PolicyType::Egress } else { PolicyType::Ingress };
            for edge in self.edges_of(total) {
                *edges.entry(edge).or_default() += Evidence::new(witness, total.sum);
            }
        }
        edges
    }

    fn add_unanswered_udp(&mut self, totals: &[Total]) {
        self.seen.is_incomplete |= totals.iter().any(|total| total.overflow);
        let mut unanswered = self.gather(totals);
        unanswered.retain(|edge, _| edge.proto == Proto::UDP);
        self.one_way = if self.takes_unanswered_udp {
            unanswered.keys().cloned().collect()
        } else {
            self.scans.streams(&unanswered)
        };
        for (edge, evidence) in unanswered {
            if self.one_way.contains(&edge) {
                *self.seen.edges.entry(edge).or_default() += evidence;
            } else {
                self.seen.unanswered_udp.insert(edge);
            }
        }
    }

    /// A question can leave out ports, but not single edges. The ports with the fewest addresses go first. An edge
    /// with few of its own is tried wherever it is.
    fn choose_what_to_search(&mut self, totals: &[Total]) {
        let (mut at_port, mut of_edge) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (edge, total) in totals.iter().filter_map(|total| Some((read_edge(total)?, total))) {
            let addresses = total.peers.unwrap_or(0);
            *at_port.entry((edge.way, edge.port)).or_default() += addresses;
            if is_allowed(total) {
                of_edge.entry(edge).and_modify(|most| *most = addresses.max(*most)).or_insert(addresses);
            }
        }
        let has_few =
            |edge: &Edge| of_edge.get(edge).is_none_or(|addresses| *addresses <= MAX_ADDRESSES as u64);
        let mut wanted = BTreeMap::<_, Vec<&Edge>>::new();
        for edge in
            self.seen.edges.keys().filter(|edge| is_vague(edge) && (has_few(edge) || !is_public(edge)))
        {
            let port = (edge.way, edge.port);
            wanted.entry((at_port.get(&port).copied().unwrap_or(0), port)).or_default().push(edge);
        }
        let mut room = Some(self.most_to_search);
        for ((addresses, _), edges) in wanted {
            room = room.and_then(|room| room.checked_sub(addresses));
            for edge in edges {
                if room.is_some() || has_few(edge) {
                    self.to_search.insert(edge.clone());
                } else {
                    self.seen.has_unsearched = true;
                }
            }
        }
    }

    /// An edge gives way to its addresses only if they account for all its connections.
    fn add_addresses(&mut self, totals: &[Total]) {
        let way = self.to_search.first().map(|edge| edge.way);
        let asked = self.to_search.extract_if(.., |edge| Some(edge.way) == way);
        let mut found: BTreeMap<Edge, (Vec<Found>, u64)> =
            asked.map(|edge| (edge, Default::default())).collect();
        // Thousands of addresses can share an edge, which is read once for them all.
        let mut alike = HashMap::<Vec<_>, Vec<&Total>>::new();
        for total in totals.iter().filter(|total| is_allowed(total)) {
            let shared = total.fields.iter().filter(|(key, _)| !matches!(key.as_str(), "peer" | "dns"));
            alike.entry(shared.collect()).or_default().push(total);
        }
        for totals in alike.values() {
            for edge in totals.first().into_iter().flat_map(|total| self.edges_of(total)) {
                let Some((addresses, connections)) = found.get_mut(&edge) else { continue };
                for total in
                    totals.iter().filter(|total| is_established(total) || self.one_way.contains(&edge))
                {
                    let Ok(address) = text(total, "peer").parse() else { continue };
                    addresses.push((address, text(total, "dns"), Evidence::new(edge.way, total.sum)));
                    *connections += total.sum.connections;
                }
            }
        }
        for (edge, (addresses, connections)) in found {
            let distinct: BTreeSet<_> = addresses.iter().map(|(address, ..)| address).collect();
            if is_public(&edge) && distinct.len() > MAX_ADDRESSES {
                continue;
            }
            if addresses.is_empty()
                || self.seen.edges.get(&edge).is_some_and(|all| connections < all.connections())
            {
                self.seen.has_unsearched = true;
            } else {
                self.seen.edges.remove(&edge);
                for (address, dns, evidence) in addresses {
                    let exact = Edge { network: Some(PeerNetwork::Address(address)), dns, ..edge.clone() };
                    *self.seen.edges.entry(exact).or_default() += evidence;
                }
            }
        }
    }

    /// One for each end that is a pod of the namespace, since the far end's node may be out of reach.
    fn edges_of(&self, total: &Total) -> Vec<Edge> {
        let Some(edge) = read_edge(total) else { return Vec::new() };
        if !edge.own.is_networked_pod()
            || is_from_own_node(&edge, total)
            || matches!(edge.network, Some(PeerNetwork::Address(ip)) if ip.is_loopback())
        {
            return Vec::new();
        }
        let way = if edge.way == PolicyType::Ingress { PolicyType::Egress } else { PolicyType::Ingress };
        let mirrored = Edge { own: edge.peer.clone(), way, peer: edge.own.clone(), ..edge.clone() };
        let edges = [edge].into_iter().chain(Some(mirrored).filter(|edge| edge.network.is_none()));
        edges.filter(|edge| edge.own.namespace == self.namespace).collect()
    }
}

/// Kubernetes always allows that.
fn is_from_own_node(edge: &Edge, total: &Total) -> bool {
    edge.way == PolicyType::Ingress
        && (edge.peer.is_on_host || edge.peer.kind.is_of_the_host())
        && text(total, "locality") == Locality::SameNode.name()
}

fn is_vague(edge: &Edge) -> bool {
    matches!(edge.network, Some(PeerNetwork::Any(_)))
}

/// An unanswered attempt gets a rule only over UDP.
fn is_allowed(total: &Total) -> bool {
    is_established(total) || text(total, "proto") == "udp"
}

fn is_established(total: &Total) -> bool {
    text(total, "outcome") == Outcome::Established.name()
}

fn is_public(edge: &Edge) -> bool {
    matches!(edge.network, Some(PeerNetwork::Any(class)) if !class.is_private())
}

fn text(total: &Total, key: &str) -> String {
    total.fields.get(key).map(ToString::to_string).unwrap_or_default()
}

fn read_edge(total: &Total) -> Option<Edge> {
    let way = match text(total, "direction").parse().ok()? {
        Direction::In => PolicyType::Ingress,
        Direction::Out => PolicyType::Egress,
        Direction::Forward | Direction::Unknown => return None,
    };
    let network = text(total, "peer_network").parse().ok();
    // A summary of many peers.
    if matches!(network, Some(PeerNetwork::Address(ip)) if ip.is_unspecified()) {
        return None;
    }
    Some(Edge {
        // A pod's own record names a Service that it is an endpoint of, whether or not that was dialled.
        own: Profile { service: String::new(), ..text(total, "profile").parse().ok()? },
        way,
        peer: text(total, "peer_profile").parse().ok()?,
        network,
        proto: text(total, "proto").parse().ok()?,
        port: text(total, "port").parse().ok().filter(|port| *port != 0)?,
        dns: String::new(),
    })
}
