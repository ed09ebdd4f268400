//! Open vSwitch passes a connection through several zones, and each takes it as the one before has left it.

use std::time::Duration;

use podwire_model::Tuple;

use super::{Claim, NatTable, Side, Tracked};

/// OVN's longest way, to a NodePort's backend, translates three times.
const MAX_STEPS: usize = 6;
/// Entries examined for one tuple.
const LATEST: usize = 4;

impl NatTable {
    /// What the connection of a claim's end looks like after every zone.
    pub(crate) fn translated(&self, claim: Claim) -> Option<Tuple> {
        self.chain(claim).last().and_then(|last| Some(self.get(last.id)?.tuples_of(last.side).translated))
    }

    /// The claim, and the same end of each entry that translates its connection further.
    pub(crate) fn chain(&self, claim: Claim) -> impl Iterator<Item = Claim> {
        let next = |claim: &Claim| {
            let from = self.get(claim.id).filter(|from| from.entry.is_translated())?;
            let tuple = from.tuples_of(claim.side).translated;
            let mut further =
                self.latest_with(tuple).filter(|(_, each)| each.tuples_of(claim.side).own == tuple);
            let (id, _) = further.find(|(_, each)| each.entry.is_translated() && each.runs_beside(from))?;
            Some(Claim { id, side: claim.side })
        };
        std::iter::successors(Some(claim), next).take(MAX_STEPS)
    }

    /// Whether an entry only tracks what another zone's has made of a connection.
    pub(crate) fn is_continuation(&self, tracked: &Tracked) -> bool {
        let original = tracked.entry.key.original;
        self.latest_with(original.reversed()).any(|(_, each)| {
            each.entry.is_translated()
                && each.tuples_of(Side::Initiator).translated == original
                && each.runs_beside(tracked)
        })
    }

    /// The end of the latest entry whose packets left conntrack as `tuple` at that time.
    pub(crate) fn leading_to(&self, tuple: Tuple, at: Duration) -> Option<Claim> {
        let ends =
            self.latest_with(tuple.reversed()).flat_map(|(id, each)| Side::BOTH.map(|side| (id, each, side)));
        let (id, _, side) = ends
            .filter(|(_, each, side)| {
                each.tuples_of(*side).translated == tuple && each.died.is_none_or(|died| died >= at)
            })
            .min_by_key(|(_, each, _)| !each.entry.is_translated())?;
        Some(Claim { id, side })
    }

    fn latest_with(&self, tuple: Tuple) -> impl Iterator<Item = (super::EntryId, &Tracked)> {
        self.ids_with(tuple).iter().rev().take(LATEST).filter_map(|id| Some((*id, self.get(*id)?)))
    }
}

impl Tracked {
    /// Whether both are of different zones, and were there at the same time.
    fn runs_beside(&self, other: &Self) -> bool {
        let outlives = |one: &Self, other: &Self| {
            one.died.is_none_or(|died| died >= other.born.unwrap_or(other.noticed))
        };
        self.entry.key.zone != other.entry.key.zone && outlives(self, other) && outlives(other, self)
    }
}
