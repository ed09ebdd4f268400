//! A record whose fields are SQL expressions.

use std::collections::BTreeMap;
use std::ops::Index;

use podwire_model::{Attribute, Field, Kind, Locality, PASSING_LABELS, PRIVATE_RANGES};

use crate::tables::{ENDS, party_fields};

const NO_ADDRESS: &str = "toIPv6('::')";
pub(super) const HAS_PORTS: &str = "proto IN ('tcp', 'udp')";

pub(super) const HAS_FAILED: &str = "toBool(failed OR outcome = 'refused')";

/// Its protocol, outcome and signs are always the columns of those names.
#[derive(Clone)]
pub(crate) struct RecordSql {
    pub(crate) node: String,
    pub(crate) direction: String,
    pub(crate) dns: String,
    pub(crate) dns_query: String,
    pub(crate) dns_error: String,
    pub(crate) sni: String,
    pub(crate) owner: Party,
    pub(crate) peer: Party,
    pub(crate) local: End,
    pub(crate) remote: End,
    pub(crate) outside: End,
    pub(crate) backend: End,
    pub(crate) origin: End,
}

/// By the names of its columns, without `owner_` or `peer_`.
#[derive(Clone)]
pub(crate) struct Party(BTreeMap<&'static str, String>);

#[derive(Clone)]
pub(crate) struct End {
    pub(crate) ip: String,
    pub(crate) port: String,
    pub(crate) is_there: String,
}

/// `if`, without the branches that cannot matter: a view of a view would otherwise be very long.
pub(crate) fn choose(condition: &str, then: &str, otherwise: &str) -> String {
    match condition {
        _ if then == otherwise => then.to_owned(),
        "true" => then.to_owned(),
        "false" => otherwise.to_owned(),
        _ => format!("if({condition}, {then}, {otherwise})"),
    }
}

impl RecordSql {
    /// The row itself.
    pub(crate) fn stored() -> Self {
        let [local, remote, outside, backend, origin] = ENDS.map(|name| End {
            ip: format!("{name}_ip"),
            port: format!("{name}_port"),
            is_there: if ENDS[..2].contains(&name) {
                "true".into()
            } else {
                format!("({name}_ip != {NO_ADDRESS})")
            },
        });
        let [owner, peer] = ["owner", "peer"].map(|prefix| Party::with(|field| format!("{prefix}_{field}")));
        let [node, direction, dns, dns_query, dns_error, sni] =
            ["node", "direction", "dns", "dns_query", "dns_error", "sni"].map(String::from);
        Self {
            node,
            direction,
            dns,
            dns_query,
            dns_error,
            sni,
            owner,
            peer,
            local,
            remote,
            outside,
            backend,
            origin,
        }
    }

    pub(crate) fn host_name(&self, attribute: Attribute) -> &str {
        if attribute == Attribute::Sni { &self.sni } else { &self.dns }
    }

    pub(crate) fn seen_as(&self) -> End {
        self.outside.or(&self.local)
    }

    pub(crate) fn true_remote(&self) -> End {
        self.backend.or(&self.origin.or(&self.remote))
    }

    /// The record of the other end, as far as this one can tell.
    pub(crate) fn far_end(&self) -> Self {
        let Self { node, direction, owner, peer, .. } = self;
        let knows_nat = format!("({direction} = 'in' OR {})", peer["watched"]);
        let is_hidden = format!("({} AND NOT {knows_nat})", self.outside.is_there);
        let mut ours =
            Party::choose(&is_hidden, &Party::of_kind(Kind::Node).set("name", node), owner).set("node", node);
        for (field, unknown) in [
            ("container", "''"),
            ("process", "''"),
            ("pid", "0"),
            ("user", "''"),
            ("exe", "''"),
            ("image", "''"),
        ] {
            ours.0.insert(field, choose(&peer["watched"], &ours[field], unknown));
        }
        Self {
            node: choose(&format!("{} != ''", peer["node"]), &peer["node"], node),
            direction: format!(
                "transform({direction}, ['out', 'forward', 'in'], ['in', 'in', 'out'], 'unknown')"
            ),
            dns: "''".into(),
            dns_query: "''".into(),
            dns_error: "''".into(),
            sni: self.sni.clone(),
            owner: peer.clone(),
            peer: ours,
            local: self.true_remote(),
            remote: self.seen_as(),
            outside: End { is_there: knows_nat.clone(), ..self.remote.clone() },
            backend: End { is_there: knows_nat, ..self.local.clone() },
            origin: End { is_there: "false".into(), ..self.local.clone() },
        }
    }

    /// For a [`far_end`](Self::far_end): where `condition` holds, that of a pod behind its Service.
    pub(crate) fn behind_the_service(&self, condition: &str) -> Self {
        let pod = self.owner.clone().set("kind", "'pod'").set("workload", &self.owner["name"]);
        let its_end = End { ip: self.remote.ip.clone(), port: "-1".into(), is_there: condition.into() };
        let local = End { is_there: "true".into(), ..its_end.or(&self.local) };
        Self { owner: Party::choose(condition, &pod, &self.owner), local, ..self.clone() }
    }

    /// `NULL` where it is unknown.
    pub(crate) fn field(&self, field: Field) -> String {
        let (owner, peer) = (&self.owner, &self.peer);
        let text = match field {
            Field::Pid => return format!("nullIf(toUInt32({}), 0)", owner["pid"]),
            Field::Port => {
                let (direction, dialled) = (&self.direction, self.backend.or(&self.remote).port);
                let port = choose(&format!("{direction} = 'in'"), &self.local.port, &dialled);
                return format!("if({HAS_PORTS} AND {direction} != 'unknown', {port}, NULL)");
            }
            Field::Namespace => owner["namespace"].clone(),
            Field::Workload => owner["workload"].clone(),
            Field::Pod => owner.name_if(Kind::Pod),
            Field::Container => first_known(&owner["container"], &owner.name_if(Kind::Container)),
            Field::Unit => owner.name_if(Kind::Unit),
            Field::Owner => owner.full_name(),
            Field::Kind => owner["kind"].clone(),
            Field::Process => owner["process"].clone(),
            Field::Node => self.node.clone(),
            Field::Zone => owner["zone"].clone(),
            Field::Region => owner["region"].clone(),
            Field::Service => first_known(&peer.service_name(), &owner.service_name()),
            Field::Dns => self.dns.clone(),
            Field::Proto => "proto".into(),
            Field::Direction => self.direction.clone(),
            Field::Outcome => "outcome".into(),
            Field::LocalIp => self.local.address_text(),
            Field::RemoteIp => self.remote.address_text(),
            Field::Peer => first_known(&peer.full_name(), &self.true_remote().address_text()),
            Field::PeerKind => peer["kind"].clone(),
            Field::PeerNamespace => peer["namespace"].clone(),
            Field::PeerWorkload => peer["workload"].clone(),
            Field::PeerPod => peer.name_if(Kind::Pod),
            Field::PeerNode => peer["node"].clone(),
            Field::PeerZone => peer["zone"].clone(),
            Field::PeerRegion => peer["region"].clone(),
            Field::OwnerNode => owner["node"].clone(),
            Field::Locality => self.locality(),
            Field::User => owner["user"].clone(),
            Field::Exe => owner["exe"].clone(),
            Field::Image => owner["image"].clone(),
            Field::Sni => self.sni.clone(),
            Field::EndedBy => "ended_by".into(),
            Field::DnsQuery => self.dns_query.clone(),
            Field::DnsError => self.dns_error.clone(),
            Field::Host => choose(
                &format!("{} = 'out' AND {} IN ('external', 'unknown')", self.direction, peer["kind"]),
                &first_known(&self.dns, &self.true_remote().address_text()),
                "''",
            ),
            Field::Profile => owner.profile(),
            Field::PeerProfile => peer.profile(),
            Field::PeerEndpoints => choose(&peer.is_served_by_pods(), "'pods'", "''"),
            Field::PeerNetwork => self.peer_network(),
        };
        format!("nullIf({text}, '')")
    }

    fn locality(&self) -> String {
        let Self { node, owner, peer, .. } = self;
        let differ = |field| format!("{0} != '' AND {1} != '' AND {0} != {1}", owner[field], peer[field]);
        let cases = [
            (format!("{} OR {} = {node}", peer["watched"], peer["node"]), Locality::SameNode),
            (differ("region"), Locality::CrossRegion),
            (differ("zone"), Locality::CrossZone),
            (format!("{0} != '' AND {0} = {1}", peer["zone"], owner["zone"]), Locality::SameZone),
            (
                format!(
                    "{} = '' AND {} IN ('external', 'range') AND NOT {}",
                    peer["zone"],
                    peer["kind"],
                    self.true_remote().is_private()
                ),
                Locality::Internet,
            ),
        ];
        format!(
            "multiIf({}'')",
            cases.map(|(condition, locality)| format!("{condition}, '{locality}', ")).concat()
        )
    }

    fn peer_network(&self) -> String {
        let (Self { direction, peer, .. }, end) = (self, self.true_remote());
        let (kind, is_private) = (&peer["kind"], end.is_private());
        format!(
            "multiIf({kind} = 'pod' AND {} != '' AND NOT {}, '',
                     {kind} = 'external' AND ({direction} != 'out' OR NOT {is_private}),
                     concat(if({is_private}, 'private', 'public'), if({}, '-ipv4', '-ipv6')), {})",
            peer["namespace"],
            peer.is_on_host(),
            end.is_ipv4(),
            end.address_text()
        )
    }
}

fn first_known(one: &str, other: &str) -> String {
    choose(&format!("{one} != ''"), one, other)
}

impl Party {
    fn with(expression: impl Fn(&str) -> String) -> Self {
        let fields = party_fields().map(|field| field.name());
        Self(fields.chain(["identity"]).map(|field| (field, expression(field))).collect())
    }

    pub(crate) fn of_kind(kind: Kind) -> Self {
        Self::with(|field| match field {
            "kind" => format!("'{kind}'"),
            "pid" => "0".into(),
            "watched" => "false".into(),
            _ => "''".into(),
        })
    }

    pub(crate) fn choose(condition: &str, then: &Self, otherwise: &Self) -> Self {
        Self::with(|field| choose(condition, &then[field], &otherwise[field]))
    }

    #[must_use]
    pub(crate) fn set(mut self, field: &'static str, expression: &str) -> Self {
        self.0.insert(field, expression.to_owned());
        self
    }

    pub(crate) fn name_if(&self, kind: Kind) -> String {
        choose(&format!("{} = '{kind}'", self["kind"]), &self["name"], "''")
    }

    /// `NULL` where neither it nor its namespace has one with that key.
    pub(crate) fn label(&self, key: &str) -> String {
        let [own, inherited] = ["labels", "namespace_labels"]
            .map(|set| format!("JSONExtract({}, '{set}', {key}, 'Nullable(String)')", self["identity"]));
        format!("coalesce({own}, {inherited})")
    }

    pub(crate) fn is_served_by_pods(&self) -> String {
        format!("JSONExtractBool({}, 'served_by_pods')", self["identity"])
    }

    pub(crate) fn is_on_host(&self) -> String {
        format!("JSONExtractBool({}, 'host_network')", self["identity"])
    }

    fn profile(&self) -> String {
        let passing = PASSING_LABELS.map(|key| format!("'{key}'")).join(", ");
        let labels = format!("JSONExtract({}, 'labels', 'Map(String, String)')", self["identity"]);
        let fields = [
            self["kind"].clone(),
            self["namespace"].clone(),
            first_known(&self["workload"], &self["name"]),
            self["workload_kind"].clone(),
            format!("mapFilter((key, value) -> NOT has([{passing}], key), {labels})"),
            self.service_name(),
            format!("toBool({})", self.is_on_host()),
        ];
        // Tuples of columns may have names, and would then be written as objects.
        let fields = fields.map(|field| format!("toJSONString({field})")).join(", ',', ");
        format!(r"replaceAll(concat('[', {fields}, ']'), '\\/', '/')")
    }

    fn service_name(&self) -> String {
        let (namespace, name) = (&self["service_namespace"], &self["service"]);
        format!("if({namespace} != '' AND {name} != '', concat({namespace}, '/', {name}), '')")
    }

    fn full_name(&self) -> String {
        let (namespace, name, kind, process) =
            (&self["namespace"], &self["name"], &self["kind"], &self["process"]);
        format!(
            "multiIf({name} = '' AND {kind} = 'pod' AND {namespace} != '', concat({namespace}, '/*'),
                     {name} = '', if({kind} = 'process', {process}, ''), {namespace} = '', {name}, concat({namespace}, '/', {name}))"
        )
    }
}

impl Index<&str> for Party {
    type Output = String;

    fn index(&self, field: &str) -> &String {
        &self.0[field]
    }
}

impl End {
    fn or(&self, other: &Self) -> Self {
        let either = |ours: &str, theirs: &str| choose(&self.is_there, ours, theirs);
        Self {
            ip: either(&self.ip, &other.ip),
            port: either(&self.port, &other.port),
            is_there: either("true", &other.is_there),
        }
    }

    pub(crate) fn has_port(&self, port: &str) -> String {
        format!("{HAS_PORTS} AND {} = {port}", self.port)
    }

    pub(crate) fn is_ipv4(&self) -> String {
        format!("{} BETWEEN toIPv6('0.0.0.0') AND toIPv6('255.255.255.255')", self.ip)
    }

    pub(crate) fn is_private(&self) -> String {
        let holds = |range: ipnet::IpNet| {
            format!("{} BETWEEN toIPv6('{}') AND toIPv6('{}')", self.ip, range.network(), range.broadcast())
        };
        format!("({})", PRIVATE_RANGES.map(holds).join(" OR "))
    }

    fn address_text(&self) -> String {
        format!("substring(toString({}), if({}, 8, 1))", self.ip, self.is_ipv4())
    }
}
