//! The node's own addresses and its public ones, with their lifetimes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use podwire_model::{PublicAddress, Tenure, Timestamp, Window};
use serde::{Deserialize, Serialize};

/// An address, and for a public one the node's own that it leads to.
pub(crate) type Holding = (IpAddr, Option<IpAddr>);

/// An address of the node, from one time to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Held {
    pub address: IpAddr,
    /// For a public address, the node's own that it leads to.
    pub inside: Option<IpAddr>,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
}

/// A mapping counts only while the node has the address that it leads to: every node may be given the same list.
pub(crate) fn listed(own: &[IpAddr], public: &[PublicAddress]) -> BTreeSet<Holding> {
    let public = public.iter().map(|pair| (pair.outside.to_canonical(), Some(pair.inside.to_canonical())));
    let own: BTreeSet<Holding> = own.iter().map(|ip| (ip.to_canonical(), None)).collect();
    let public = public.filter(|(_, inside)| inside.is_some_and(|inside| own.contains(&(inside, None))));
    own.iter().copied().chain(public).collect()
}

/// Those that have not been given up.
pub(crate) fn current(holdings: &[Held]) -> Vec<Held> {
    holdings.iter().filter(|held| held.until.is_none()).copied().collect()
}

/// What a slice's holdings become at `now`, if that differs. A clock stepped back takes the beginnings with it.
pub(crate) fn changed(
    before: &[Held],
    wanted: Option<&BTreeSet<Holding>>,
    now: Timestamp,
) -> Option<Vec<Held>> {
    if wanted.is_none() && before.iter().all(|held| held.until.is_some() || held.since <= now) {
        return None;
    }
    let (mut after, mut new) = (before.to_vec(), wanted.cloned().unwrap_or_default());
    for held in after.iter_mut().filter(|held| held.until.is_none()) {
        if wanted.is_none() || new.remove(&(held.address, held.inside)) {
            held.since = held.since.min(now);
        } else {
            held.until = Some(now);
        }
    }
    after.extend(new.into_iter().map(|(address, inside)| Held { address, inside, since: now, until: None }));
    Some(after).filter(|after| after != before)
}

/// When a slice says that `address` was held, and what it led to. `end` is the slice's own.
pub(crate) fn tenures(holdings: &[Held], address: IpAddr, end: Timestamp) -> impl Iterator<Item = Tenure> {
    holdings.iter().filter(move |held| held.address == address).map(move |held| {
        let until = held.until.unwrap_or(end);
        Tenure { window: Window::through(held.since.min(until), held.since.max(until)), inside: held.inside }
    })
}
