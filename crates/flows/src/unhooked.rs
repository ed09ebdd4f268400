//! No hook tells when a socket of the root cgroup itself is closed, so the kernel is asked about each in turn.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use podwire_model::sockets::{Release, SocketState};
use podwire_model::{Clock, Direction, Proto, Tuple};

use crate::Settings;
use crate::flow::CountSource;
use crate::table::{FlowKey, FlowTable};
use crate::tracker::NodeAddresses;

/// About 5 ms of look-ups. More sockets than this take turns.
const POLLS_PER_ROUND: usize = 1000;

/// The flows of [`Settings::unhooked_cgroup`], in their turn to be asked about.
pub(crate) struct Unhooked {
    queue: VecDeque<FlowKey>,
    cgroup: Option<u64>,
    netns: Option<NonZeroU64>,
    limit: usize,
}

impl Unhooked {
    pub(crate) fn new(settings: &Settings) -> Self {
        let Settings { unhooked_cgroup: cgroup, netns, max_connections: limit, .. } = *settings;
        Self { queue: VecDeque::new(), cgroup, netns, limit }
    }

    pub(crate) fn on_open(&mut self, key: FlowKey, source: CountSource) {
        if source.is_socket() && source.cgroup() == self.cgroup && self.queue.len() < self.limit {
            self.queue.push_back(key);
        }
    }

    pub(crate) fn poll(
        &mut self,
        flows: &mut FlowTable,
        node: &NodeAddresses,
        mut held: impl FnMut(Tuple) -> Option<Option<u64>>,
        now: Clock,
    ) {
        for _ in 0..self.queue.len().min(POLLS_PER_ROUND) {
            let Some(key) = self.queue.pop_front() else { return };
            let Some(flow) = flows.get(key).filter(|flow| !flow.is_closed() && !flow.closing.released) else {
                continue;
            };
            let is_in_reach = match flow.netns.zip(self.netns) {
                Some((its, nodes)) => its == nodes,
                None => node.contains(flow.record.local.ip),
            };
            if !is_in_reach || !flow.record.proto.has_ports() {
                continue;
            }
            // Until it closes or its peer falls silent, a connection's packets say all that its socket could.
            if flow.record.proto == Proto::TCP
                && flow.is_established()
                && !flow.closing.fin_sent
                && !flow.symptoms.is_unheard()
            {
                self.queue.push_back(key);
                continue;
            }
            // Several sockets can serve one UDP port.
            let may_share = flow.record.proto == Proto::UDP && flow.record.direction != Direction::Out;
            let is_gone = |cookie: &u64| {
                held(flow.tuple()).is_some_and(|it| it.is_none_or(|it| it != *cookie && !may_share))
            };
            let Some(cookie) = flow.source.cookie().filter(is_gone) else {
                self.queue.push_back(key);
                continue;
            };
            let state = match (flow.is_established(), flow.closing.fin_sent) {
                (true, true) => SocketState::Synchronized,
                (true, false) => SocketState::Closed,
                (false, _) => SocketState::Connecting,
            };
            if let Some(flow) = flows.touch(key) {
                flow.release(Release { cookie, at: now.monotonic, state });
            }
        }
    }
}
