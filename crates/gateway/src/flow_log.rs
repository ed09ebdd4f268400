//! The flow log of an AWS NAT gateway's interface. The leg from a node and the leg to the peer are lines apart, which
//! only their peer, time and counts connect.

mod read;
mod sums;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use podwire_model::{AddressClass, Endpoint, Gap, Proto, PublicAddress, Record, Timestamp, Window};

pub(crate) use self::read::Kept;
use crate::Place;
use crate::coverage::Coverage;
use crate::index::Index;
use crate::trace::{Cloud, Lead, MAX_LEADS, Sent, TOO_MANY, Trace, life};
use crate::wanted::{address_of, fits};

/// How long after its packet AWS says that a line's time may be.
const LATE: Duration = Duration::from_secs(60);
/// How far a line's time may be before that of the node's clock.
const SKEW: Duration = Duration::from_secs(10);
/// The most flows at one public port that are followed.
const MAX_AT_PORT: usize = 64;
const SKIPPED: &str = "AWS skipped records of the gateway's flow log";
const NO_INNER_LEG: &str = "the flow log has a connection that fits, but not its leg from a node; \
                            give all the lines of the gateway's interface";

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Gateway {
    /// A hash of its id.
    interface: u64,
    address: IpAddr,
}

/// What went outwards on one leg: a line, and later the sum of a connection's lines.
#[derive(Clone, Copy)]
struct Flow {
    gateway: Gateway,
    source: Endpoint,
    /// The default format does not have it for an inner leg.
    peer: Option<IpAddr>,
    /// The peer's.
    port: Option<u16>,
    proto: Proto,
    start: Timestamp,
    end: Timestamp,
    sent: Sent,
    place: Place,
    /// It may have had other counts on the other leg.
    is_odd: bool,
}

/// What the gateway leaves alone, and every format has on both legs.
type Service = (Gateway, Option<u16>, Proto);

/// The flows on one side of the gateways, in the order of their starts.
struct Leg {
    flows: Vec<Flow>,
    longest: Duration,
    by_service: Index<Service>,
    by_counts: Index<(Service, Sent)>,
    by_source_port: Index<Option<u16>>,
}

pub(crate) struct FlowLog {
    outer: Leg,
    inner: Leg,
    outer_by_peer: Index<Option<IpAddr>>,
    odd_inner: Index<(Service, bool)>,
    skipped: Vec<(u64, Window)>,
    coverage: Coverage,
}

impl Flow {
    fn service(&self) -> Service {
        (self.gateway, self.port, self.proto)
    }

    /// Its packets passed within this.
    fn span(&self) -> Window {
        Window::through(self.start - LATE, self.end + SKEW)
    }

    fn destination(&self) -> Endpoint {
        Endpoint { ip: self.peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port: self.port }
    }

    fn may_reach(&self, peer: Option<IpAddr>) -> bool {
        self.peer.zip(peer).is_none_or(|(own, other)| own == other)
    }
}

impl Leg {
    fn new(mut flows: Vec<Flow>) -> Self {
        flows.sort_unstable_by_key(|flow| (flow.start, flow.place));
        Self {
            longest: flows.iter().map(|flow| flow.end.since(flow.start)).max().unwrap_or_default(),
            by_service: Index::new(&flows, Flow::service),
            by_counts: Index::new(&flows, |flow| (flow.service(), flow.sent)),
            by_source_port: Index::new(&flows, |flow| flow.source.port),
            flows,
        }
    }

    /// The flows with this key that may have had packets in `window`, the latest first.
    fn during<'a, K: std::hash::Hash>(
        &'a self,
        index: &'a Index<K>,
        key: K,
        window: Window,
    ) -> impl Iterator<Item = &'a Flow> {
        let begun = index.back(&self.flows, key, move |flow| flow.span().since < window.until);
        let near = begun.take_while(move |flow| flow.start + self.longest + SKEW >= window.since);
        near.filter(move |flow| flow.span().overlaps(window))
    }
}

impl FlowLog {
    fn new(
        mut outer: Vec<Flow>,
        mut inner: Vec<Flow>,
        skipped: Vec<(u64, Window)>,
        coverage: Coverage,
    ) -> Self {
        sums::add_up(&mut outer);
        sums::add_up(&mut inner);
        sums::mark_the_odd(&mut outer, &mut inner);
        let (outer, inner) = (Leg::new(outer), Leg::new(inner));
        let outer_by_peer = Index::new(&outer.flows, |flow| flow.peer);
        let odd_inner = Index::new(&inner.flows, |flow| (flow.service(), flow.is_odd));
        Self { outer, inner, outer_by_peer, odd_inner, skipped, coverage }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.coverage.is_empty()
    }

    pub(crate) fn follow(&self, trace: &mut Trace, public: &[PublicAddress]) {
        let (question, address, window) = (trace.question, trace.address, trace.when.window());
        let peer = address_of(question.peer);
        let mapped = public.iter().find(|pair| pair.outside == address.ip).map(|pair| pair.inside);
        let gateway = mapped.or(Some(address.ip).filter(|ip| AddressClass::of(*ip).is_private()));
        (trace.cloud, trace.doubt) = (Some(Cloud::Aws), self.coverage.lack(trace.when));
        trace.peers.extend(question.peer.filter(|_| peer.is_some()));

        let outer: Box<dyn Iterator<Item = &Flow>> = match (address.port, peer) {
            (Some(_), _) => Box::new(self.outer.during(&self.outer.by_source_port, address.port, window)),
            (None, Some(_)) => Box::new(self.outer.during(&self.outer_by_peer, peer, window)),
            (None, None) => Box::new(self.outer.flows.iter().filter(|flow| flow.span().overlaps(window))),
        };
        let mut outer: Vec<_> = outer
            .filter(|flow| gateway.is_none_or(|ip| ip == flow.gateway.address))
            .filter(|flow| fits(question.peer, flow.destination()))
            .filter(|flow| question.proto.is_none_or(|proto| proto == flow.proto))
            .collect();
        if address.port.is_none() {
            outer.sort_by_key(|flow| flow.service());
            outer.dedup_by_key(|flow| flow.service());
        } else if outer.len() > MAX_AT_PORT {
            outer.truncate(MAX_AT_PORT);
            trace.doubt(TOO_MANY);
        }
        for (group, flow) in (0..).zip(&outer) {
            self.add_leads(trace, flow, group);
        }

        let is_used =
            |interface: u64| outer.is_empty() || outer.iter().any(|it| it.gateway.interface == interface);
        let around = Window { since: window.since - SKEW, until: window.until + LATE };
        let mut skipped =
            self.skipped.iter().filter(|(interface, span)| span.overlaps(around) && is_used(*interface));
        if let Some((_, span)) = skipped.next() {
            trace.gaps.push(Gap { from: span.since, to: span.last(), reason: SKIPPED.to_owned() });
            trace.doubt(SKIPPED);
        }
        // Each zone has a gateway, and all of them use the same ports. With the peer too, that is no coincidence.
        if gateway.is_none() && (address.port.is_none() || peer.is_none()) {
            trace.is_unconfirmed = true;
            if let Some(lead) = trace.leads.first() {
                let pair = format!("{}={}", address.ip, lead.outside.ip);
                trace.doubt(format!(
                    "a flow log does not say which Elastic IP is its gateway's; if this one is, add --public-address {pair}"
                ));
            }
        }
    }

    /// With no port in the question, `outer` stands for all the flows of its service.
    fn add_leads(&self, trace: &mut Trace, outer: &Flow, group: u64) {
        let has_port = trace.address.port.is_some();
        let inner = if has_port {
            self.origins(outer)
        } else {
            let all = self.inner.during(&self.inner.by_service, outer.service(), trace.when.window());
            let peer = address_of(trace.question.peer);
            all.filter(|flow| flow.may_reach(peer)).take(MAX_LEADS + 1).collect()
        };
        if inner.is_empty() || has_port && outer.is_odd && self.lacks_origins(outer, &inner) {
            trace.strays.push((outer.source.ip, NO_INNER_LEG));
            trace.peers.push(outer.destination());
        }
        trace.sent.push(outer.sent);
        let room = MAX_LEADS - trace.leads.len();
        if inner.len() > room {
            trace.doubt(TOO_MANY);
        }
        let is_telling = has_port && (!outer.is_odd || self.alike(outer, outer.peer, true) == 1);
        trace.leads.extend(inner.into_iter().take(room).map(|inner| Lead {
            outer: if has_port { outer.place } else { inner.place },
            inner: has_port.then_some(inner.place),
            at: inner.start,
            outside: Endpoint { port: outer.source.port.filter(|_| has_port), ..outer.source },
            inside: inner.source,
            peer: if has_port { outer.destination() } else { inner.destination() },
            proto: inner.proto,
            span: inner.span(),
            is_certain: has_port && inner.peer.is_some(),
            group,
            sent: is_telling.then_some(outer.sent),
            is_twin: inner.sent == outer.sent,
        }));
    }

    /// The inner flows of which one became `outer`.
    fn origins(&self, outer: &Flow) -> Vec<&Flow> {
        let (leg, service, span) = (&self.inner, outer.service(), outer.span());
        let flows: Box<dyn Iterator<Item = &Flow>> = if outer.is_odd {
            Box::new(leg.during(&leg.by_service, service, span))
        } else {
            let twins = leg.during(&leg.by_counts, (service, outer.sent), span).filter(|flow| !flow.is_odd);
            Box::new(twins.chain(leg.during(&self.odd_inner, (service, true), span)))
        };
        flows.filter(|flow| flow.may_reach(outer.peer)).take(MAX_LEADS + 1).collect()
    }

    fn lacks_origins(&self, outer: &Flow, inner: &[&Flow]) -> bool {
        inner.first().is_none_or(|first| self.alike(outer, first.peer, false) > inner.len())
    }

    /// How many flows left for the same service at about the same time, `outer` among them.
    fn alike(&self, outer: &Flow, peer: Option<IpAddr>, has_same_counts: bool) -> usize {
        let count = |flows: &mut dyn Iterator<Item = &Flow>| {
            flows.filter(|flow| flow.may_reach(peer)).take(MAX_LEADS + 1).count()
        };
        let leg = &self.outer;
        match has_same_counts {
            true => count(&mut leg.during(&leg.by_counts, (outer.service(), outer.sent), outer.span())),
            false => count(&mut leg.during(&leg.by_service, outer.service(), outer.span())),
        }
    }

    /// Whether the connection has an inner leg in the log, and so would be a lead if it fitted.
    pub(crate) fn has(&self, record: &Record) -> bool {
        let (source, peer) = (record.seen_as(), record.true_remote());
        let mut flows = self.inner.during(&self.inner.by_source_port, source.port, life(record));
        flows.any(|flow| {
            flow.source == source && flow.proto == record.proto && fits(Some(flow.destination()), peer)
        })
    }
}
