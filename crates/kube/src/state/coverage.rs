//! When a watch was seeing the cluster, and what that means for a question.

use std::collections::VecDeque;
use std::time::Duration;

use podwire_model::{Timestamp, Window};

/// How far a working watch, and a node's clock, may be from the truth.
pub(crate) const LAG: Duration = Duration::from_secs(2);
/// How late a kubelet may show a pod's address. Under the minute after which agents stop asking.
pub(crate) const LATE: Duration = Duration::from_secs(30);
/// Past this, the two oldest become one.
const MAX_OUTAGES: usize = 64;

/// A question about one moment, which gathers how far its answer can be trusted.
pub(crate) struct Lookup {
    pub at: Timestamp,
    pub now: Timestamp,
    pub since: Timestamp,
    pub is_final: bool,
}

impl Lookup {
    pub(crate) fn new(at: Timestamp, now: Timestamp) -> Self {
        Self { at, now, since: Timestamp::MIN, is_final: true }
    }

    /// Whether `time` has come. The answer may have been different before it.
    pub(crate) fn is_past(&mut self, time: Timestamp) -> bool {
        if time <= self.at {
            self.since = self.since.max(time);
        }
        time <= self.at
    }
}

/// What a watch saw of a moment.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Visibility {
    Clear,
    /// Only the two sides of this outage.
    Around(Window),
    Blind,
}

#[derive(Default)]
pub(crate) struct Coverage {
    first_list: Option<Timestamp>,
    /// Since when nothing has been heard, while no watch is open.
    broken: Option<Timestamp>,
    /// Whether events were lost in the present interruption, and not just held up.
    relisted: bool,
    outages: VecDeque<Window>,
}

impl Coverage {
    pub(crate) fn known_since(&self) -> Option<Timestamp> {
        self.first_list
    }

    pub(crate) fn listed(&mut self, at: Timestamp) {
        self.relisted = self.first_list.is_some();
        self.first_list.get_or_insert(at);
        self.broke(at);
    }

    pub(crate) fn broke(&mut self, at: Timestamp) {
        if self.first_list.is_some() {
            self.broken.get_or_insert(at);
        }
    }

    pub(crate) fn resumed(&mut self, now: Timestamp) {
        let (Some(broken), Some(first_list)) = (self.broken.take(), self.first_list) else { return };
        if !std::mem::take(&mut self.relisted) && now.since(broken) < LAG {
            return;
        }
        // Events were on their way when it broke, and the backlog takes a moment to arrive.
        let mut outage = Window { since: (broken - LAG).max(first_list), until: now + LAG };
        if let Some(last) = self.outages.pop_back_if(|last| last.until >= outage.since) {
            outage.since = outage.since.min(last.since);
        }
        self.outages.push_back(outage);
        if self.outages.len() > MAX_OUTAGES
            && let Some(oldest) = self.outages.pop_front()
            && let Some(next) = self.outages.front_mut()
        {
            next.since = oldest.since;
        }
    }

    /// The moment up to which every event has arrived.
    pub(crate) fn heard(&self, now: Timestamp) -> Timestamp {
        let catching_up = self.outages.back().filter(|last| now < last.until).map(|last| last.since);
        self.first_list.map_or(Timestamp::MIN, |_| catching_up.or(self.broken).unwrap_or(now))
    }

    /// The answer is not final until this watch has run for `delay` past the moment.
    pub(crate) fn wait(&self, asked: &mut Lookup, delay: Duration) {
        asked.is_final &= self.heard(asked.now) >= asked.at + delay;
    }

    pub(crate) fn visibility(&self, asked: &mut Lookup) -> Visibility {
        self.wait(asked, LAG);
        if !self.first_list.is_some_and(|first| asked.is_past(first)) {
            return Visibility::Blind;
        }
        if self.broken.is_some_and(|broken| asked.now.since(broken) >= LAG && asked.is_past(broken)) {
            return Visibility::Blind;
        }
        match self.outages.iter().rev().find(|outage| asked.is_past(outage.since)) {
            Some(outage) if !asked.is_past(outage.until) => Visibility::Around(*outage),
            _ => Visibility::Clear,
        }
    }
}
