//! Which pods and namespaces were relabelled of late, so that agents need ask again about no others.

use std::collections::VecDeque;
use std::time::Duration;

use podwire_model::{Relabelled, Timestamp};

use super::ClusterState;

/// Bounds every reply, at about 5 KB.
const MAX_RECENT: usize = 512;

#[derive(Default)]
pub(super) struct Recent {
    /// The oldest first.
    changes: VecDeque<(Timestamp, Relabelled)>,
    /// The time of the latest that was dropped.
    dropped: Timestamp,
}

impl ClusterState {
    /// Dates the changes that the tables have taken. A list shows an earlier moment, but is news only now.
    pub(super) fn note_relabelled(&mut self, now: Timestamp) {
        let Recent { changes, dropped } = &mut self.relabelled;
        let (pods, namespaces) = (self.pods.take_relabelled(), self.namespaces.take_relabelled());
        for each in pods.into_iter().chain(namespaces) {
            if changes.len() == MAX_RECENT {
                *dropped = changes.pop_front().map_or(now, |(at, _)| at);
            }
            changes.push_back((now, each));
        }
    }

    pub(super) fn relabelled_within(&self, period: Duration, now: Timestamp) -> Vec<Relabelled> {
        let (since, Recent { changes, dropped }) = (now - period, &self.relabelled);
        let watched = [&self.pods.coverage, &self.namespaces.coverage];
        let mut watched = watched.into_iter().take(if self.is_whole { 2 } else { 1 });
        let is_complete =
            *dropped < since && watched.all(|it| it.known_since().is_some_and(|at| at <= since));
        let recent = changes.iter().rev().take_while(|(at, _)| *at >= since).map(|(_, each)| *each);
        recent.chain((!is_complete).then_some(Relabelled::ANY)).collect()
    }
}
