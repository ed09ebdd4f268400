//! How far the tables can be believed about connections that were not seen on the wire themselves.
//!
//! Connections that NAT is likely to treat alike share a *route*. A translation that conntrack shows is believed
//! until the wire disagrees. One from the second table, or that there is none, must be seen on the wire first.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use podwire_model::{PRIVATE_RANGES, Proto, Tuple};

/// A sighting speaks for the connections that begin up to this long after it.
pub(super) const HOLD: Duration = Duration::from_secs(600);
/// About 2 MB.
const MAX_ROUTES: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub scope: Scope,
    pub proto: Proto,
    pub is_ipv4: bool,
    pub is_inbound: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    /// Those whose local end conntrack changes.
    Conntrack,
    /// Those that the second table translates.
    Map,
    /// Those of the node's own addresses.
    Node,
    /// The rest are *bare*: they would leave with a workload's address. Those to one private network,
    Network(IpAddr),
    /// those to the internet,
    Internet,
    /// and both together.
    Bare,
}

impl Scope {
    pub(super) fn bare(remote: IpAddr) -> Self {
        let length = if remote.is_ipv4() { 24 } else { 64 };
        match PRIVATE_RANGES.iter().any(|range| range.contains(&remote)) {
            true => Self::Network(IpNet::new_assert(remote, length).network()),
            false => Self::Internet,
        }
    }

    pub(super) fn is_bare(self) -> bool {
        matches!(self, Self::Network(_) | Self::Internet)
    }
}

impl Route {
    /// A table that is wrong once is believed in nothing.
    pub(super) const MAP: Self =
        Self { scope: Scope::Map, proto: Proto::TCP, is_ipv4: true, is_inbound: false };

    /// NAT that is hidden on one bare route may pick and choose on the others, where samples then prove nothing.
    fn with_its_like(self) -> Option<Self> {
        self.scope.is_bare().then_some(Self { scope: Scope::Bare, ..self })
    }
}

/// A packet that left otherwise than the tables say.
#[derive(Clone, Copy, Debug)]
pub struct Disagreement {
    pub believed: Tuple,
    pub seen: Tuple,
    /// On the monotonic clock.
    pub at: Duration,
}

/// When the wire last agreed and disagreed about one end.
#[derive(Clone, Copy, Default)]
struct Agreement {
    agreed: Option<Duration>,
    disagreed: Option<Duration>,
}

impl Agreement {
    fn is_withdrawn(self, first: Duration) -> bool {
        self.disagreed.is_some_and(|at| first <= at + HOLD || self.agreed <= Some(at))
    }

    fn is_confirmed(self, first: Duration) -> bool {
        self.agreed.is_some_and(|at| first <= at + HOLD) && !self.is_withdrawn(first)
    }
}

#[derive(Clone, Copy, Default)]
struct Evidence {
    /// The local end and the remote one.
    ends: [Agreement; 2],
    /// When the first and the last of the connections began that have ended on trust since it was last borne out.
    relied: Option<(Duration, Duration)>,
}

#[derive(Default)]
pub(crate) struct Trust {
    routes: HashMap<Route, Evidence>,
    latest: Option<Disagreement>,
    /// When conntrack last masqueraded a connection, or one was seen to reach the internet bare. By family.
    understood: [Option<Duration>; 2],
    /// When the second table last translated a connection, or a bare one was seen changed.
    hidden_nat: Option<Duration>,
    change: TrustChange,
}

/// How open flows may be judged otherwise now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TrustChange {
    #[default]
    None,
    MoreTrust,
    LessTrust,
}

impl Trust {
    /// Whether each end is in doubt, for a connection that began at `first`.
    pub(super) fn doubts(&self, route: Route, first: Duration, is_presumed: [bool; 2]) -> [bool; 2] {
        let ends = |route| self.routes.get(&route).map(|evidence| evidence.ends).unwrap_or_default();
        let (own, alike) = (ends(route), route.with_its_like().map(ends).unwrap_or_default());
        let is_plain = route.scope.is_bare() && self.is_plain(route.is_ipv4, first);
        [0, 1].map(|end| {
            let is_earned = (is_plain || own[end].is_confirmed(first)) && !alike[end].is_withdrawn(first);
            own[end].is_withdrawn(first) || !(is_presumed[end] || is_earned)
        })
    }

    /// A connection of this route has had traffic.
    pub(super) fn note(&mut self, route: Route, at: Duration) {
        match route.scope {
            Scope::Conntrack if !route.is_inbound => self.understand(route.is_ipv4, at),
            Scope::Map => self.hidden_nat = Some(at),
            _ => {}
        }
    }

    pub(super) fn rely(&mut self, route: Route, first: Duration) {
        let relied = &mut self.evidence(route).relied;
        *relied = Some(relied.map_or((first, first), |(since, until)| (since.min(first), until.max(first))));
    }

    /// A connection that began at `first` left as `seen`. If that is not as `believed`, returns since when
    /// ended records may be wrong.
    pub(super) fn weigh(
        &mut self,
        route: Route,
        [believed, seen]: [Tuple; 2],
        first: Duration,
        at: Duration,
    ) -> Option<Duration> {
        let agrees = [believed.src == seen.src, believed.dst == seen.dst];
        if believed != seen {
            self.latest = Some(Disagreement { believed, seen, at });
        }
        self.credit(route, agrees, at);
        let mut casts_doubt = route
            .with_its_like()
            .is_some_and(|alike| self.credit(alike, agrees, at) == TrustChange::LessTrust);
        if believed != seen && route.scope.is_bare() {
            casts_doubt |= self.is_plain(route.is_ipv4, at);
            self.hidden_nat = Some(at);
        } else if route.scope == Scope::Internet && !route.is_inbound {
            self.understand(route.is_ipv4, at);
        }

        let relied = &mut self.evidence(route).relied;
        if believed == seen {
            // NAT is decided as a connection begins, so an old one says nothing of younger ones.
            *relied =
                relied.filter(|(_, until)| *until > first).map(|(since, until)| (since.max(first), until));
            return None;
        }
        let own = relied.take();
        if !casts_doubt {
            return own.map(|(since, _)| since);
        }
        self.change = TrustChange::LessTrust;
        let bare = self.routes.iter_mut().filter(|(other, _)| other.scope.is_bare());
        bare.filter_map(|(_, evidence)| evidence.relied.take()).chain(own).map(|(since, _)| since).min()
    }

    pub(crate) fn has_hidden_nat(&self) -> bool {
        self.hidden_nat.is_some()
    }

    pub(super) fn take_change(&mut self) -> TrustChange {
        std::mem::take(&mut self.change)
    }

    pub(super) fn distrusts_the_map(&self, now: Duration) -> bool {
        self.doubts(Route::MAP, now, [true; 2]).contains(&true)
    }

    pub(super) fn latest_disagreement(&self, now: Duration) -> Option<Disagreement> {
        self.latest.filter(|latest| now <= latest.at + HOLD)
    }

    /// Whether the node's way to the internet is known, and nothing points to other NAT. A bare connection then needs
    /// no sample of its own route, which one that a firewall drops could never have.
    fn is_plain(&self, is_ipv4: bool, first: Duration) -> bool {
        let holds = |at: Option<Duration>| at.is_some_and(|at| first <= at + HOLD);
        holds(self.understood[usize::from(is_ipv4)]) && !holds(self.hidden_nat)
    }

    fn understand(&mut self, is_ipv4: bool, at: Duration) {
        if self.understood[usize::from(is_ipv4)].replace(at).is_none_or(|before| at > before + HOLD) {
            self.change = self.change.max(TrustChange::MoreTrust);
        }
    }

    fn credit(&mut self, route: Route, agrees: [bool; 2], at: Duration) -> TrustChange {
        let mut change = TrustChange::None;
        for (end, agrees) in self.evidence(route).ends.iter_mut().zip(agrees) {
            let before = *end;
            *if agrees { &mut end.agreed } else { &mut end.disagreed } = Some(at);
            change = change.max(match () {
                () if end.is_withdrawn(at) && !before.is_withdrawn(at) => TrustChange::LessTrust,
                () if end.is_confirmed(at) && !before.is_confirmed(at) => TrustChange::MoreTrust,
                () => TrustChange::None,
            });
        }
        self.change = self.change.max(change);
        change
    }

    fn evidence(&mut self, route: Route) -> &mut Evidence {
        if self.routes.len() >= MAX_ROUTES && !self.routes.contains_key(&route) {
            // A bare route that is forgotten has to be seen again.
            self.routes.retain(|route, _| !matches!(route.scope, Scope::Network(_)));
        }
        self.routes.entry(route).or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_route_too_many_has_the_private_ones_sampled_again() {
        let (mut trust, at) = (Trust::default(), Duration::ZERO);
        let end = "10.0.0.2:80".parse().unwrap();
        let tuple = Tuple { src: end, dst: end, proto: Proto::TCP };
        let route = |ip: u32| Route { scope: Scope::bare(Ipv4Addr::from(ip).into()), ..Route::MAP };
        let (public, private) = (Route { is_inbound: true, ..route(0xc633_6401) }, |number: u32| {
            route(0x0a00_0000 | number << 8)
        });
        for route in std::iter::once(public).chain((0..16_382).map(private)) {
            trust.weigh(route, [tuple; 2], at, at);
        }
        let is_doubted = |route| trust.doubts(route, at, [false; 2])[0];
        assert_eq!([public, private(0), private(16_381)].map(is_doubted), [false, true, false]);
    }
}
