//! Which link takes a dial. Nothing here takes longer as agents are added.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::net::IpAddr;

use indexmap::IndexSet;
use ipnet::IpNet;

use crate::relay::CallId;
use crate::wire::identifiers::Identifiers;

/// A way to choose an agent for a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Any agent.
    Default,
    /// One whose identifiers name the host, or else hold it in the narrowest range.
    DestHost,
    /// One that says `default-route=true`.
    DefaultRoute,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Default, Self::DestHost, Self::DefaultRoute];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::DestHost => "destHost",
            Self::DefaultRoute => "defaultRoute",
        }
    }
}

/// A link is chosen only if no strategy finds one in better health.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    Healthy,
    Draining,
    /// It has left a question unanswered.
    Suspect,
}

const HEALTH_LEVELS: [Health; 3] = [Health::Healthy, Health::Draining, Health::Suspect];

/// The links that could take the same dial, by their health.
#[derive(Default)]
struct Pool([IndexSet<CallId>; HEALTH_LEVELS.len()]);

#[derive(Default)]
pub(super) struct Routes {
    strategies: Vec<Strategy>,
    all: Pool,
    default_route: Pool,
    hosts: HashMap<String, Pool>,
    ranges: HashMap<IpNet, Pool>,
    /// How many of the ranges have each prefix length.
    lengths: BTreeMap<u8, usize>,
}

impl Routes {
    pub(super) fn new(strategies: Vec<Strategy>) -> Self {
        Self { strategies, ..Self::default() }
    }

    pub(super) fn add(&mut self, link: CallId, identifiers: &Identifiers, health: Health) {
        let add = |pool: &mut Pool| _ = pool.0[health as usize].insert(link);
        add(&mut self.all);
        if identifiers.is_default_route {
            add(&mut self.default_route);
        }
        for host in &identifiers.hosts {
            add(self.hosts.entry(host.clone()).or_default());
        }
        for range in &identifiers.ranges {
            add(self.ranges.entry(*range).or_insert_with(|| {
                *self.lengths.entry(range.prefix_len()).or_default() += 1;
                Pool::default()
            }));
        }
    }

    pub(super) fn remove(&mut self, link: CallId, identifiers: &Identifiers) {
        self.all.remove(link);
        self.default_route.remove(link);
        for host in &identifiers.hosts {
            remove_from(&mut self.hosts, host, link);
        }
        for range in &identifiers.ranges {
            if remove_from(&mut self.ranges, range, link) {
                self.lengths.entry(range.prefix_len()).and_modify(|count| *count -= 1);
                self.lengths.retain(|_, count| *count > 0);
            }
        }
    }

    pub(super) fn choose(&self, host: &str, worst: Health) -> Option<CallId> {
        let address = host.parse().ok().as_ref().map(IpAddr::to_canonical);
        HEALTH_LEVELS.into_iter().take_while(|health| *health <= worst).find_map(|health| {
            let in_range =
                |length: &u8| self.ranges.get(&IpNet::new(address?, *length).ok()?.trunc())?.pick(health);
            self.strategies.iter().find_map(|strategy| match strategy {
                Strategy::Default => self.all.pick(health),
                Strategy::DefaultRoute => self.default_route.pick(health),
                Strategy::DestHost => (self.hosts.get(host).and_then(|pool| pool.pick(health)))
                    .or_else(|| self.lengths.keys().rev().find_map(in_range)),
            })
        })
    }

    /// Links, or for `destHost` identifiers.
    pub(super) fn count(&self, strategy: Strategy) -> usize {
        match strategy {
            Strategy::Default => self.all.len(),
            Strategy::DestHost => self.hosts.len() + self.ranges.len(),
            Strategy::DefaultRoute => self.default_route.len(),
        }
    }
}

impl Pool {
    fn len(&self) -> usize {
        self.0.iter().map(IndexSet::len).sum()
    }

    fn pick(&self, health: Health) -> Option<CallId> {
        let links = &self.0[health as usize];
        links.get_index(fastrand::usize(..links.len().max(1))).copied()
    }

    fn remove(&mut self, link: CallId) {
        self.0.iter_mut().for_each(|links| _ = links.swap_remove(&link));
    }
}

/// Whether that was the key's last link.
fn remove_from<K: Eq + Hash>(pools: &mut HashMap<K, Pool>, key: &K, link: CallId) -> bool {
    let Some(pool) = pools.get_mut(key) else { return false };
    pool.remove(link);
    pool.len() == 0 && pools.remove(key).is_some()
}

#[cfg(test)]
mod tests {
    use super::Health::{Draining, Healthy, Suspect};
    use super::Strategy::{DefaultRoute, DestHost};
    use super::*;
    use crate::net::Socket;

    fn link(number: usize) -> CallId {
        CallId { socket: Socket(number), stream: 1 }
    }

    fn routes(strategies: &[Strategy], agents: &[(&str, Health)]) -> Routes {
        let mut routes = Routes::new(strategies.to_vec());
        for (number, (identifiers, health)) in agents.iter().enumerate() {
            routes.add(link(number), &Identifiers::parse(identifiers).unwrap(), *health);
        }
        routes
    }

    #[test]
    fn a_name_goes_before_a_range_and_a_narrow_range_before_a_wide_one() {
        let agents = ["cidr=10.0.0.0/8", "cidr=10.244.1.9/24&cidr=fd00::/64", "ipv4=10.244.1.7&host=n1"];
        let routes = routes(&[DestHost], &agents.map(|identifiers| (identifiers, Healthy)));
        let hosts = ["10.9.9.9", "10.244.1.8", "fd00::1", "::ffff:10.244.1.8", "10.244.1.7", "n1"];
        assert_eq!(
            hosts.map(|host| routes.choose(host, Suspect)),
            [0, 1, 1, 1, 2, 2].map(|it| Some(link(it)))
        );
        assert_eq!(["N1", "192.0.2.1", "fd01::1"].map(|host| routes.choose(host, Suspect)), [None; 3]);
    }

    #[test]
    fn a_later_strategy_with_a_better_link_goes_first() {
        let both = [DestHost, DefaultRoute];
        let choice = |first, second, worst| {
            routes(&both, &[("host=n1", first), ("default-route=true", second)]).choose("n1", worst)
        };
        assert_eq!(choice(Healthy, Healthy, Suspect), Some(link(0)));
        assert_eq!(choice(Draining, Healthy, Suspect), Some(link(1)));
        assert_eq!(choice(Draining, Draining, Suspect), Some(link(0)));
        assert_eq!(choice(Suspect, Draining, Suspect), Some(link(1)));
        assert_eq!(choice(Suspect, Suspect, Suspect), Some(link(0)));
        assert_eq!(choice(Suspect, Suspect, Draining), None);
    }

    #[test]
    fn five_thousand_agents_come_and_go_without_a_trace() {
        let identifiers =
            |n: usize| format!("host=n{n}&host=n{n}&cidr=10.{}.{}.0/24&default-route=1", n / 256, n % 256);
        let all: Vec<_> = (0..5000).map(identifiers).collect();
        let mut routes =
            routes(&[DestHost], &all.iter().map(|it| (it.as_str(), Healthy)).collect::<Vec<_>>());
        assert_eq!(Strategy::ALL.map(|strategy| routes.count(strategy)), [5000, 10_000, 5000]);
        for (n, identifiers) in all.iter().enumerate() {
            let pod = format!("10.{}.{}.5", n / 256, n % 256);
            assert_eq!(routes.choose(&pod, Suspect), Some(link(n)));
            routes.remove(link(n), &Identifiers::parse(identifiers).unwrap());
            assert_eq!(routes.choose(&pod, Suspect), None);
        }
        assert_eq!(Strategy::ALL.map(|strategy| routes.count(strategy)), [0; 3]);
        assert!(routes.lengths.is_empty());
    }
}
