//! What policies would have done to the connections of the past.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use podwire_model::{Direction, Kind, Locality, Outcome, Party, Proto, Record, Timestamp};
use serde::Serialize;

use super::spec::{Connection, End, Policies, PolicyType};

/// Further kinds of blocked connection are only counted.
const MAX_LISTED: usize = 10_000;

/// The names of both ends, the port, and the end that blocks.
type GroupKey = (String, String, Proto, u16, PolicyType);

pub struct Replay {
    policies: Policies,
    takes_unanswered_udp: bool,
    /// With the connections that clients have recorded, and those that servers have.
    tallies: BTreeMap<GroupKey, (Blocked, [u64; 2])>,
    findings: Findings,
}

/// Connections that are alike, and that would not have been made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Blocked {
    pub from: String,
    pub to: String,
    pub proto: Proto,
    pub port: u16,
    /// `egress` at the client, or `ingress` at the server.
    pub blocked_at: &'static str,
    /// Those that isolate that end.
    pub policies: Vec<String>,
    pub connections: u64,
    pub last_start: Timestamp,
}

/// The numbers are of records.
#[derive(Debug, Default)]
pub struct Findings {
    /// The commonest first.
    pub blocked: Vec<Blocked>,
    pub replayed: u64,
    /// Blocked too, past the bound of the list.
    pub unlisted: u64,
    /// Would have been blocked, and were left out.
    pub unanswered_udp: u64,
    /// Nobody saw which end began them.
    pub undirected: u64,
    /// The outcome turns on labels that the caller may not see, or on those of a peer that has no name.
    pub undecided: u64,
    /// A pod reached itself through a Service, and no rule allows it. Network plugins differ on that.
    pub hairpins: u64,
    /// Allowed only by an `ipBlock` that holds a pod or a node, which Cilium does not match.
    pub allowed_by_address: u64,
}

impl Findings {
    /// Whether an empty list shows that the policies are safe for the records that there were.
    pub fn is_conclusive(&self) -> bool {
        self.replayed > 0 && [self.unanswered_udp, self.undirected, self.undecided, self.hairpins] == [0; 4]
    }
}

impl Policies {
    /// For a client's record: the end at which it is blocked first, and the policies that isolate that end.
    pub(crate) fn forbidding(
        &self,
        record: &Record,
        sees_every_pod: bool,
    ) -> Option<(PolicyType, Vec<String>)> {
        let (client, server) = ends(record);
        let may_allow = |port| self.may_let_out_to_a_pod(&record.owner.identity, port);
        let is_in_doubt = match record.peer.identity.kind {
            Kind::Service => may_allow(None),
            Kind::Unknown => !sees_every_pod && may_allow(record.true_remote().port),
            _ => false,
        };
        if is_in_doubt || is_from_its_own_node(record, &record.owner) {
            return None;
        }
        let connection = Connection {
            client,
            server,
            proto: record.proto,
            port: record.true_remote().port?,
            fits_where_unknown: true,
        };
        [PolicyType::Egress, PolicyType::Ingress]
            .into_iter()
            .map(|way| (way, self.blocking(way, connection)))
            .find(|(_, names)| !names.is_empty())
    }
}

/// No policy keeps a node from its own pods.
fn is_from_its_own_node(record: &Record, client: &Party) -> bool {
    client.identity.is_on_host() && record.locality() == Some(Locality::SameNode)
}

/// Its own, and the far one.
fn ends(record: &Record) -> (End<'_>, End<'_>) {
    let end = |pod, ip| End { pod, ip, may_be_a_pod: false, fits_blocks: true };
    (
        end(record.owner.identity.networked_pod(), record.seen_as().ip),
        end(record.peer.identity.networked_pod(), record.true_remote().ip),
    )
}

impl Replay {
    pub fn new(policies: Policies, takes_unanswered_udp: bool) -> Self {
        Self { policies, takes_unanswered_udp, tallies: BTreeMap::new(), findings: Findings::default() }
    }

    pub fn add(&mut self, record: &Record) {
        let is_unanswered_udp = (record.proto, record.outcome) == (Proto::UDP, Outcome::NoReply);
        let (own, far) = ends(record);
        let peer = &record.peer.identity;
        let far = End { may_be_a_pod: matches!(peer.kind, Kind::Unknown | Kind::Service), ..far };
        let is_itself = record.owner.same_owner(&record.peer);
        // Through a Service, the packets leave the pod and come back.
        let is_hairpin =
            record.direction == Direction::Out && far.ip == record.local.ip && record.remote.ip != far.ip;
        let is_own_affair = is_itself && !is_hairpin || far.ip.is_loopback();
        if own.pod.is_none()
            || is_own_affair
            || record.tunnel
            || record.summary && (far.ip.is_unspecified() || record.local.port == record.remote.port)
            || !(record.outcome == Outcome::Established || is_unanswered_udp)
        {
            return;
        }
        let (client, server, port, own_way) = match record.direction {
            Direction::Out => (own, far, record.true_remote().port, PolicyType::Egress),
            Direction::In => {
                (far, End { ip: record.local.ip, ..own }, record.local.port, PolicyType::Ingress)
            }
            Direction::Unknown => return self.findings.undirected += 1,
            Direction::Forward => return,
        };
        let Some(port) = port else { return };
        self.findings.replayed += 1;
        if own_way == PolicyType::Ingress && is_from_its_own_node(record, &record.peer) {
            return;
        }
        let (mut is_undecided, mut is_by_address) = (false, false);
        let is_in_cluster = peer.kind == Kind::Pod || peer.is_on_host();
        // The far end's node may be out of reach, so its policies are judged here too.
        for way in [PolicyType::Egress, PolicyType::Ingress] {
            let connection =
                Connection { client, server, proto: record.proto, port, fits_where_unknown: true };
            let policies = self.policies.blocking(way, connection);
            if policies.is_empty() {
                let at_worst = Connection { fits_where_unknown: false, ..connection };
                is_undecided |= (peer.is_redacted() || far.may_be_a_pod)
                    && !self.policies.blocking(way, at_worst).is_empty();
                let [client, server] = [client, server].map(|end| End { fits_blocks: false, ..end });
                is_by_address |= is_in_cluster
                    && !self.policies.blocking(way, Connection { client, server, ..connection }).is_empty();
                continue;
            }
            if is_itself {
                return self.findings.hairpins += 1;
            }
            if is_unanswered_udp && !self.takes_unanswered_udp {
                return self.findings.unanswered_udp += 1;
            }
            let mut names = [name(&record.owner, own.ip), name(&record.peer, far.ip)];
            names.rotate_left(usize::from(own_way == PolicyType::Ingress));
            let [from, to] = names;
            let (proto, blocked_at, last_start) = (record.proto, way.name(), record.start);
            self.note(
                Blocked { from, to, proto, port, blocked_at, policies, connections: 0, last_start },
                way,
                own_way,
            );
        }
        self.findings.undecided += u64::from(is_undecided);
        self.findings.allowed_by_address += u64::from(is_by_address);
    }

    fn note(&mut self, blocked: Blocked, way: PolicyType, witness: PolicyType) {
        let (key, start) = (
            (blocked.from.clone(), blocked.to.clone(), blocked.proto, blocked.port, way),
            blocked.last_start,
        );
        if self.tallies.len() >= MAX_LISTED && !self.tallies.contains_key(&key) {
            return self.findings.unlisted += 1;
        }
        let (known, seen) = self.tallies.entry(key).or_insert((blocked, [0; 2]));
        seen[witness as usize] += 1;
        (known.connections, known.last_start) = (seen[0].max(seen[1]), known.last_start.max(start));
    }

    pub fn finish(self) -> Findings {
        let mut blocked: Vec<_> = self.tallies.into_values().map(|(blocked, _)| blocked).collect();
        blocked.sort_by_key(|blocked| Reverse(blocked.connections));
        Findings { blocked, ..self.findings }
    }
}

/// Replicas share a name. What no selector can match also has the address that a rule would need.
fn name(party: &Party, ip: IpAddr) -> String {
    let who = &party.identity;
    let workload =
        who.namespace.as_ref().zip(who.workload.as_ref()).map(|(space, name)| format!("{space}/{name}"));
    match workload.or_else(|| party.full_name()) {
        Some(name) if who.networked_pod().is_some() => name,
        Some(name) if who.kind != Kind::Process => format!("{ip} ({name})"),
        _ => ip.to_string(),
    }
}
