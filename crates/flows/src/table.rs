//! The open flows, and the indexes that find them.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use podwire_model::{Direction, Endpoint, Proto, Tuple};

use crate::fair::Shares;
use crate::flow::{CountSource, Flow};

/// A tuple can be reused thousands of times in a second. Only its latest flows can still be meant.
const RECENT: usize = 16;

/// Rises in the order in which flows were opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FlowKey(u64);

const FIRST: FlowKey = FlowKey(0);
const LAST: FlowKey = FlowKey(u64::MAX);

pub(crate) struct FlowTable {
    /// Summaries have their own.
    pub shares: Shares,
    flows: HashMap<FlowKey, Box<Flow>>,
    /// Under every tuple by which a flow can be asked for.
    by_tuple: BTreeSet<(Tuple, FlowKey)>,
    by_cookie: BTreeSet<(u64, FlowKey)>,
    /// The flows that the next report must look at.
    busy: BTreeSet<FlowKey>,
    /// Those with an end that NAT may have changed unseen, which no tuple can find.
    doubted: BTreeSet<FlowKey>,
    opened: u64,
}

impl FlowTable {
    pub(crate) fn new(limit: usize) -> Self {
        let (flows, by_tuple, by_cookie, busy, doubted) = Default::default();
        Self { shares: Shares::new(limit), flows, by_tuple, by_cookie, busy, doubted, opened: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.flows.len()
    }

    pub(crate) fn insert(&mut self, flow: Flow) -> FlowKey {
        self.opened += 1;
        let key = FlowKey(self.opened);
        if !flow.record.summary {
            self.shares.take(flow.tenant);
        }
        self.by_tuple.extend(tuples_of(&flow).map(|tuple| (tuple, key)));
        self.by_cookie.extend(flow.source.cookie().map(|cookie| (cookie, key)));
        self.flows.insert(key, Box::new(flow));
        self.busy.insert(key);
        key
    }

    pub(crate) fn remove(&mut self, key: FlowKey) -> Option<Box<Flow>> {
        let flow = self.flows.remove(&key)?;
        if !flow.record.summary {
            self.shares.give_back(flow.tenant);
        }
        for tuple in tuples_of(&flow) {
            self.by_tuple.remove(&(tuple, key));
        }
        if let Some(cookie) = flow.source.cookie() {
            self.by_cookie.remove(&(cookie, key));
        }
        self.doubted.remove(&key);
        Some(flow)
    }

    pub(crate) fn get(&self, key: FlowKey) -> Option<&Flow> {
        self.flows.get(&key).map(AsRef::as_ref)
    }

    /// For changes to anything but the addresses and the cookie. The next report looks at the flow.
    pub(crate) fn touch(&mut self, key: FlowKey) -> Option<&mut Flow> {
        self.busy.insert(key);
        self.get_mut(key)
    }

    /// The flow can carry nothing more.
    pub(crate) fn give_up(&mut self, key: Option<FlowKey>) {
        if let Some(flow) = key.and_then(|key| self.touch(key)) {
            flow.closing.gone = true;
        }
    }

    pub(crate) fn get_mut(&mut self, key: FlowKey) -> Option<&mut Flow> {
        self.flows.get_mut(&key).map(AsMut::as_mut)
    }

    /// For changes to the translated addresses.
    pub(crate) fn readdress(&mut self, key: FlowKey, change: impl FnOnce(&mut Flow)) {
        let Some(flow) = self.touch(key) else { return };
        let (own, before) = (flow.tuple(), flow.translated_tuple());
        change(flow);
        let after = flow.translated_tuple();
        if after != before {
            if before != own {
                self.by_tuple.remove(&(before, key));
            }
            self.by_tuple.insert((after, key));
        }
    }

    pub(crate) fn set_doubts(&mut self, key: FlowKey, [outside, backend]: [bool; 2]) {
        let Some(flow) = self.get_mut(key) else { return };
        (flow.record.outside_unknown, flow.record.backend_unknown, flow.reported.stale) =
            (outside, backend, true);
        if outside || backend {
            self.doubted.insert(key);
        } else {
            self.doubted.remove(&key);
        }
    }

    pub(crate) fn doubted(&self) -> impl Iterator<Item = (FlowKey, &Flow)> {
        self.resolve(self.doubted.iter().copied())
    }

    /// The listener has handed a connection to a socket of its own.
    pub(crate) fn accept(&mut self, key: FlowKey, cgroup: u64, cookie: u64) {
        if let Some(flow) = self.touch(key) {
            flow.source = CountSource::Stream { cgroup, cookie };
            self.by_cookie.insert((cookie, key));
        }
    }

    /// The latest flows that have `tuple` before or after NAT, the newest first.
    pub(crate) fn with_tuple(&self, tuple: Tuple) -> impl Iterator<Item = (FlowKey, &Flow)> {
        self.resolve(
            self.by_tuple.range((tuple, FIRST)..=(tuple, LAST)).rev().take(RECENT).map(|(_, key)| *key),
        )
    }

    /// The flows with `tuple` that were opened just before and just after `near`.
    pub(crate) fn with_tuple_near(
        &self,
        tuple: Tuple,
        near: FlowKey,
    ) -> impl Iterator<Item = (FlowKey, &Flow)> {
        let before = self.by_tuple.range((tuple, FIRST)..(tuple, near)).rev().take(RECENT / 2);
        let after = self.by_tuple.range((tuple, near)..=(tuple, LAST)).take(RECENT / 2);
        self.resolve(before.chain(after).map(|(_, key)| *key))
    }

    /// The latest flows whose owner's socket has `tuple`, the newest first.
    pub(crate) fn of_sockets_with(&self, tuple: Tuple) -> impl Iterator<Item = (FlowKey, &Flow)> {
        self.with_tuple(tuple).filter(move |(_, flow)| flow.source.is_socket() && flow.tuple() == tuple)
    }

    /// The flows of a socket, the newest first.
    pub(crate) fn with_cookie(&self, cookie: u64) -> impl Iterator<Item = (FlowKey, &Flow)> {
        self.resolve(self.by_cookie.range((cookie, FIRST)..=(cookie, LAST)).rev().map(|(_, key)| *key))
    }

    /// At least the flows that have `ours` as an end, with `theirs` as the other if that is given.
    pub(crate) fn around(
        &self,
        ours: Endpoint,
        theirs: Option<Endpoint>,
    ) -> impl Iterator<Item = (FlowKey, &Flow)> {
        let theirs = theirs.filter(|_| ours.port.is_some());
        let lowest = Endpoint { ip: IpAddr::V4(Ipv4Addr::UNSPECIFIED), port: None };
        let from = Tuple { src: ours, dst: theirs.unwrap_or(lowest), proto: Proto::from_number(0) };
        let in_range =
            move |tuple: &Tuple| ours.covers(tuple.src) && theirs.is_none_or(|end| end.covers(tuple.dst));
        let keys: BTreeSet<_> = self
            .by_tuple
            .range((from, FIRST)..)
            .take_while(|(tuple, _)| in_range(tuple))
            .map(|(_, key)| *key)
            .collect();
        self.resolve(keys.into_iter())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (FlowKey, &Flow)> {
        self.flows.iter().map(|(key, flow)| (*key, flow.as_ref()))
    }

    /// Has the next report look at the flows that `wanted` picks.
    pub(crate) fn wake(&mut self, wanted: impl Fn(&mut Flow) -> bool) {
        self.busy.extend(self.flows.iter_mut().filter_map(|(key, flow)| wanted(flow).then_some(*key)));
    }

    /// The flows that need attention, oldest first. Each is left alone until it is touched again.
    pub(crate) fn take_busy(&mut self) -> BTreeSet<FlowKey> {
        std::mem::take(&mut self.busy)
    }

    fn resolve(&self, keys: impl Iterator<Item = FlowKey>) -> impl Iterator<Item = (FlowKey, &Flow)> {
        keys.filter_map(|key| Some((key, self.get(key)?)))
    }
}

fn tuples_of(flow: &Flow) -> impl Iterator<Item = Tuple> {
    let own = flow.tuple();
    let translated = Some(flow.translated_tuple()).filter(|tuple| *tuple != own);
    // A client knows a forwarded connection by the address that it dialled.
    let dialled = (flow.record.direction == Direction::Forward).then(|| own.reversed());
    let is_indexed = !flow.record.summary;
    [Some(own), translated, dialled].into_iter().flatten().filter(move |_| is_indexed)
}
