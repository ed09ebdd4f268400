//! From edges to policies: one for each workload, with a rule for each of its peers.

mod addresses;
mod selectors;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use podwire_model::{Kind, Profile, Proto};

use self::addresses::Block;
use self::selectors::{Labels, Selectors, doubt};
use super::edges::{Edge, Seen};
use super::evidence::Evidence;
use super::spec::PolicyType;

const DNS_PORT: u16 = 53;
/// Of each sort of traffic that is left out.
const MAX_LISTED: usize = 10;

pub struct Generated {
    pub yaml: String,
    /// They head the file too.
    pub warnings: Vec<String>,
}

type Ports = BTreeSet<(Proto, u16)>;

struct Policy {
    /// Those whose traffic it is for.
    subjects: BTreeSet<Subject>,
    pods: Labels,
    /// By [`PolicyType`].
    rules: [Vec<Rule>; 2],
}

/// A name, and its kind.
type Subject = (String, String);

struct Rule {
    comments: Vec<String>,
    peers: Peers,
    ports: Ports,
}

enum Peers {
    Pods { namespace: String, labels: Labels },
    Blocks(Vec<Block>),
}

pub(super) fn policies(namespace: &str, seen: &Seen, has_gaps: bool) -> Generated {
    let selectors = Selectors::new(seen.edges.keys().flat_map(|edge| [&edge.own, &edge.peer]));
    let mut by_selector = BTreeMap::<Labels, Vec<&Edge>>::new();
    seen.edges.keys().for_each(|edge| by_selector.entry(selectors.of(&edge.own)).or_default().push(edge));
    let policy = |(pods, edges): (Labels, Vec<&Edge>)| Policy {
        subjects: edges.iter().map(|edge| (edge.own.name.clone(), kind_of(&edge.own).to_owned())).collect(),
        pods,
        rules: [PolicyType::Ingress, PolicyType::Egress].map(|way| {
            let (to_pods, others): (Vec<_>, Vec<_>) =
                edges.iter().copied().filter(|edge| edge.way == way).partition(|edge| edge.network.is_none());
            let others: Vec<_> = others.into_iter().filter(|edge| !is_unnamed(edge)).collect();
            pod_rules(&to_pods, &selectors, seen).chain(addresses::rules(&others, seen)).collect()
        }),
    };
    let mut policies: Vec<_> = by_selector.into_iter().map(policy).collect();
    policies.sort_by(|a, b| a.subjects.cmp(&b.subjects));
    let warnings = warnings(seen, has_gaps);
    Generated { yaml: yaml::write(namespace, &policies, &warnings), warnings }
}

/// Its address may be a pod's, which the next pod gets, or a Service's, which no policy sees.
fn is_unnamed(edge: &Edge) -> bool {
    edge.network.is_some()
        && !edge.peer.is_on_host
        && matches!(edge.peer.kind, Kind::Unknown | Kind::Service | Kind::Pod)
}

fn pod_rules<'a>(
    edges: &[&'a Edge],
    selectors: &Selectors<'_>,
    seen: &'a Seen,
) -> impl Iterator<Item = Rule> + use<'a> {
    let mut by_peer = BTreeMap::<_, Vec<&Edge>>::new();
    for edge in edges {
        by_peer.entry((edge.peer.namespace.clone(), selectors.of(&edge.peer))).or_default().push(edge);
    }
    by_peer.into_iter().map(|((namespace, labels), edges)| {
        let ports = edges.iter().flat_map(|edge| ports_of(edge)).collect();
        let peers = edges.iter().map(|edge| format!("{} {}", kind_of(&edge.peer), full_name(&edge.peer)));
        let mut comments = vec![purpose(&edges, peers.collect(), seen)];
        if labels.is_empty() {
            let is_redacted = edges.iter().all(|edge| edge.peer.name.is_empty());
            let cause = if is_redacted {
                "you may not see those pods' labels"
            } else {
                "those pods have no lasting label"
            };
            comments.push(format!("WARNING: {cause}, so this is for all in {namespace}."));
        }
        comments.extend(doubt(&labels));
        Rule { comments, peers: Peers::Pods { namespace, labels }, ports }
    })
}

/// A resolver that has answered over UDP will one day need TCP for a long answer.
fn ports_of(edge: &Edge) -> impl Iterator<Item = (Proto, u16)> + use<> {
    let is_dns = (edge.proto, edge.port) == (Proto::UDP, DNS_PORT);
    [(edge.proto, edge.port)].into_iter().chain(is_dns.then_some((Proto::TCP, DNS_PORT)))
}

/// Says what a rule is for, and how much traffic it rests on.
fn purpose(edges: &[&Edge], peers: BTreeSet<String>, seen: &Seen) -> String {
    let is_dns = edges.iter().all(|edge| edge.port == DNS_PORT);
    let is_egress = edges.iter().any(|edge| edge.way == PolicyType::Egress);
    let opening = [["From", "To"], ["DNS from", "DNS to"]][usize::from(is_dns)][usize::from(is_egress)];
    // A total tells a Service that the server is an endpoint of, and not whether it was dialled.
    let services = edges.iter().filter(|_| is_egress).map(|edge| &edge.peer.service);
    let services: BTreeSet<_> = services.filter(|name| !name.is_empty()).cloned().collect();
    let through = if services.is_empty() {
        String::new()
    } else {
        format!(", behind the Service {}", some_of(services))
    };
    let evidence: Evidence = edges.iter().filter_map(|edge| seen.edges.get(edge)).copied().sum();
    let connections = match evidence.connections() {
        0 => String::new(),
        1 => ": 1 connection".to_owned(),
        many => format!(": {many} connections"),
    };
    format!("{opening} {}{through}{connections}.", some_of(peers))
}

fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    if names.len() > 4 {
        let rest = names.split_off(3).len();
        names.push(format!("{rest} more"));
    }
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

fn kind_of(profile: &Profile) -> &str {
    if profile.workload_kind.is_empty() { Kind::Pod.name() } else { &profile.workload_kind }
}

fn full_name(profile: &Profile) -> String {
    if profile.namespace.is_empty() {
        profile.name.clone()
    } else if profile.name.is_empty() {
        format!("{}/*", profile.namespace)
    } else {
        format!("{}/{}", profile.namespace, profile.name)
    }
}

fn warnings(seen: &Seen, has_gaps: bool) -> Vec<String> {
    let general = [
        (has_gaps, "the window has gaps, so traffic that is needed may have no rule"),
        (seen.is_filtered, "traffic that the filters leave out has no rule, and would be blocked"),
        (seen.is_incomplete, "some traffic could not be told apart, and has no rule; try a shorter window"),
        (seen.has_undirected, "nobody saw which end began some connections, so they have no rule"),
        (
            seen.has_unsearched,
            "some rules allow any outside address; --thorough or a shorter window may narrow them",
        ),
    ];
    let left_out = [
        list(
            seen.edges.keys().filter(|edge| is_unnamed(edge)),
            "has no rule, since no pod is known for the address",
        ),
        list(seen.probes.iter(), "looks like part of a port scan, and has no rule"),
        list(seen.unanswered_udp.iter(), "got no answer and has no rule; see --unanswered-udp"),
    ];
    let general = general.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
    let neighbours = (!seen.host_neighbours.is_empty()).then(|| {
        let names = some_of(seen.host_neighbours.iter().map(full_name).collect::<BTreeSet<_>>());
        format!("the hostNetwork pods of {names} came from their servers' own nodes; from another they would need a rule")
    });
    general.chain(neighbours).chain(left_out.into_iter().flatten()).collect()
}

/// A warning for each of the first edges, and one for the rest.
fn list<'a>(edges: impl Iterator<Item = &'a Edge>, fate: &str) -> Vec<String> {
    let describe = |edge: &Edge| {
        let far = edge.network.map_or_else(|| full_name(&edge.peer), |network| network.to_string());
        let own = full_name(&edge.own);
        let (from, to) = if edge.way == PolicyType::Egress { (own, far) } else { (far, own) };
        format!("{} from {from} to {to}, port {}, {fate}", edge.proto.to_string().to_uppercase(), edge.port)
    };
    let all: BTreeSet<_> = edges.map(describe).collect();
    let rest = (all.len() > MAX_LISTED).then(|| format!("the same goes for {} more", all.len() - MAX_LISTED));
    all.into_iter().take(MAX_LISTED).chain(rest).collect()
}
