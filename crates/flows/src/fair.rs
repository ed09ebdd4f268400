//! Shares a table between tenants. One may take more while it holds less than a multiple of what is still free, so
//! however many are noisy, room is left for the others. Switches share their buffers so, as *dynamic thresholds*.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

/// Whom a flow or an entry is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tenant {
    Cgroup(u64),
    /// For conntrack, which knows no cgroups.
    Address(IpAddr),
    /// What passes through the node after dialling this port, such as a NodePort.
    Port(u16),
}

impl Tenant {
    /// Has what neither comes from this node nor goes to it.
    pub(crate) const PASSING: Self = Self::Address(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
}

/// How much of an empty table one tenant can fill, in the order in which detail is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// A sixth.
    Low,
    /// Over two fifths.
    Normal,
    /// Seven tenths.
    High,
}

/// One part in this many is kept for the tenants that hold little.
const RESERVE: usize = 8;
/// A tenant may always take more while it holds less than one part in this many of what is free.
const FLOOR: usize = 6;
/// A tenant is heavy from one part in this many of the table on.
const HEAVY: usize = 32;

#[derive(Clone)]
pub(crate) struct Shares {
    held: HashMap<Tenant, usize>,
    total: usize,
    limit: usize,
}

impl Shares {
    pub(crate) fn new(limit: usize) -> Self {
        Self { held: HashMap::new(), total: 0, limit }
    }

    pub(crate) fn has_room(&self, tenant: Tenant, priority: Priority) -> bool {
        let free = self.limit.saturating_sub(self.total);
        let spare = free.saturating_sub(self.limit / RESERVE);
        let most = match priority {
            Priority::Low => spare / 4,
            Priority::Normal => spare,
            Priority::High => spare.saturating_mul(4),
        };
        let most = most.max(free / FLOOR);
        self.total < most || self.held(tenant) < most
    }

    pub(crate) fn held(&self, tenant: Tenant) -> usize {
        self.held.get(&tenant).copied().unwrap_or(0)
    }

    pub(crate) fn is_heavy(&self, tenant: Tenant) -> bool {
        self.held(tenant) > self.limit / HEAVY
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.total >= self.limit / 2
    }

    pub(crate) fn take(&mut self, tenant: Tenant) {
        *self.held.entry(tenant).or_default() += 1;
        self.total += 1;
    }

    pub(crate) fn give_back(&mut self, tenant: Tenant) {
        let Some(held) = self.held.get_mut(&tenant) else { return };
        *held -= 1;
        self.total -= 1;
        if *held == 0 {
            self.held.remove(&tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(shares: &mut Shares, cgroup: u64, priority: Priority) -> usize {
        while shares.has_room(Tenant::Cgroup(cgroup), priority) {
            shares.take(Tenant::Cgroup(cgroup));
        }
        shares.held(Tenant::Cgroup(cgroup))
    }

    #[test]
    fn a_noisy_tenant_leaves_room_for_the_next() {
        let alone =
            [Priority::Low, Priority::Normal, Priority::High].map(|it| fill(&mut Shares::new(1000), 1, it));
        assert_eq!(alone, [175, 438, 700]);
        let mut shares = Shares::new(1000);
        assert_eq!([1, 2, 3].map(|cgroup| fill(&mut shares, cgroup, Priority::Normal)), [438, 219, 109]);
        (0..438).for_each(|_| shares.give_back(Tenant::Cgroup(1)));
        assert_eq!(fill(&mut shares, 4, Priority::Normal), 274);

        let mut shares = Shares::new(65_536);
        let noisy: usize = (1..=10).map(|cgroup| fill(&mut shares, cgroup, Priority::High)).sum();
        assert!(noisy > 60_000 && fill(&mut shares, 11, Priority::Low) > 300);
    }
}
