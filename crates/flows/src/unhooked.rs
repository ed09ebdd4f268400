//! No hook tells when a socket of the root cgroup itself is closed, so the kernel is asked about each in turn.

use podwire_model::sockets::{Release, SocketState};
use podwire_model::{Clock, Direction, Proto, Tuple};

use crate::Tracker;

/// About 5 ms of look-ups. More sockets than this take turns.
const POLLS_PER_ROUND: usize = 1000;

impl Tracker {
    /// `held` gives the cookie of the socket in the node's network namespace that a process holds with a tuple.
    /// Its outer `None` is a failure.
    pub fn poll_unhooked(&mut self, mut held: impl FnMut(Tuple) -> Option<Option<u64>>, now: Clock) {
        for _ in 0..self.unhooked.len().min(POLLS_PER_ROUND) {
            let Some(key) = self.unhooked.pop_front() else { return };
            let Some(flow) = self.flows.get(key).filter(|flow| !flow.is_closed() && !flow.closing.released)
            else {
                continue;
            };
            let is_in_reach = match flow.netns.zip(self.settings.netns) {
                Some((its, nodes)) => its == nodes,
                None => self.is_node_address(flow.record.local.ip),
            };
            if !is_in_reach || !flow.record.proto.has_ports() {
                continue;
            }
            // Until it closes, a connection's packets say all that its socket could.
            if flow.record.proto == Proto::TCP && flow.is_established() && !flow.closing.fin_sent {
                self.unhooked.push_back(key);
                continue;
            }
            // Several sockets can serve one UDP port.
            let may_share = flow.record.proto == Proto::UDP && flow.record.direction != Direction::Out;
            let is_gone = |cookie: &u64| {
                held(flow.tuple()).is_some_and(|it| it.is_none_or(|it| it != *cookie && !may_share))
            };
            let Some(cookie) = flow.witness.cookie().filter(is_gone) else {
                self.unhooked.push_back(key);
                continue;
            };
            let state =
                if flow.is_established() { SocketState::Synchronized } else { SocketState::Connecting };
            if let Some(flow) = self.flows.touch(key) {
                flow.release(Release { cookie, at: now.monotonic, state });
            }
        }
    }
}
