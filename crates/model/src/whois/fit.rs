//! How a record fits a question: surely, or only as a candidate.

use std::net::IpAddr;

use super::Question;
use crate::{Direction, Endpoint, Record, Window};

/// How a record fits a question. The lesser is the likelier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// The far side would describe it this way.
    Sure,
    /// Its own socket would, before NAT. That counts only if nothing is [`Self::Sure`].
    BySocket,
    Candidate(Doubt),
}

/// Why a record is only a candidate. The fields are in the order in which they rank it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt {
    pub(super) cause: Cause,
    /// The end that the agent believes it had is not the one in question.
    other_end: bool,
    /// NAT tries to keep the socket's port.
    other_port: bool,
    other_peer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Cause {
    HiddenNat,
    /// A proxy inside the pod took it, and went on from a port of its own.
    Redirected,
    /// The address is on the node's interface, and this is a connection of the address that it is mapped to.
    Mapped,
    /// A proxy's leg to its application, which has the client's address as its source.
    Borrowed,
    /// A summary of what passed through the node, where the address is not the node's.
    PassingSummary,
    /// A summary of connections to one address and port.
    Summary,
    /// A summary of connections to any port.
    WideSummary,
}

impl Fit {
    pub fn is_sure(self) -> bool {
        self.cause().is_none()
    }

    /// Whether the record has the address only because a proxy borrowed it from elsewhere.
    pub fn is_borrowed(self) -> bool {
        self.cause() == Some(Cause::Borrowed)
    }

    pub(super) fn cause(self) -> Option<Cause> {
        match self {
            Self::Candidate(doubt) => Some(doubt.cause),
            Self::Sure | Self::BySocket => None,
        }
    }
}

impl Question {
    /// Whether `record` is a sure match or a candidate. [`Answer::judge`](super::Answer::judge) tells which.
    pub fn may_match(&self, record: &Record, address_is_the_nodes: bool) -> bool {
        self.fit(record, address_is_the_nodes).is_some()
    }

    /// `None` if the record cannot be the connection in question.
    pub fn fit(&self, record: &Record, address_is_the_nodes: bool) -> Option<Fit> {
        if !self.fits_proto_and_time(record) {
            return None;
        }
        if record.summary {
            return self.fit_summary(record, address_is_the_nodes);
        }
        // A forwarded connection has two far sides: the backend, and the client that dialled us.
        if record.direction == Direction::Forward && self.fits_ends(record.remote, &[record.local]) {
            return Some(Fit::Sure);
        }
        let is_seen = self.address.is_none_or(|asked| asked.covers(record.seen_as()));
        // A pod's own address is as good as the one outside. The node's is not: NAT hands out its ports too.
        let is_socket = !address_is_the_nodes && self.address.is_some_and(|asked| asked.covers(record.local));
        let may_be_hidden = address_is_the_nodes
            && record.outside_unknown
            && self.address.is_some_and(|asked| may_translate(record.local.ip, asked.ip));
        let is_asked_ip = self.address.is_some_and(|asked| asked.ip == record.local.ip);

        if (is_seen || is_socket || may_be_hidden) && (record.backend_unknown || self.fits_peer(record)) {
            let ours_is_sure = self.address.is_none() || is_socket || !record.outside_unknown;
            let theirs_is_sure =
                !record.backend_unknown || self.peer.is_none_or(|asked| asked.covers_peer(record.remote));
            return Some(if is_asked_ip && record.borrows_its_address() {
                self.candidate(record, Cause::Borrowed)
            } else if !(ours_is_sure && theirs_is_sure) {
                self.candidate(record, Cause::HiddenNat)
            } else if is_seen {
                Fit::Sure
            } else {
                Fit::BySocket
            });
        }
        // The proxy chooses the backend as well as the port, so any peer fits.
        (is_asked_ip && !address_is_the_nodes && record.is_redirected())
            .then(|| self.candidate(record, Cause::Redirected))
    }

    fn fit_summary(&self, record: &Record, address_is_the_nodes: bool) -> Option<Fit> {
        let is_ours = |asked: Endpoint| {
            stands_for(record.local, asked)
                || record.outside.is_some_and(|end| stands_for(end, asked))
                || address_is_the_nodes && record.outside_unknown && may_translate(record.local.ip, asked.ip)
        };
        let is_theirs = |asked: Endpoint| {
            let ip = if asked.is_a_port_alone() { record.remote.ip } else { asked.ip };
            stands_for(record.remote, Endpoint { ip, ..asked }) || record.backend_unknown
        };
        let has_one_peer = !record.remote.ip.is_unspecified()
            && record.remote.port != Some(0)
            && self.peer.is_none_or(|asked| asked.covers_peer(record.remote));
        let cause = match record.direction {
            Direction::Forward if self.address.is_some() && !address_is_the_nodes => Cause::PassingSummary,
            _ if has_one_peer => Cause::Summary,
            _ => Cause::WideSummary,
        };
        (self.address.is_none_or(is_ours) && self.peer.is_none_or(is_theirs))
            .then(|| self.candidate(record, cause))
    }

    /// For a question about the address behind a public one that the node also has on an interface. The node
    /// then sends from the public address itself, unless that is only there for show and the cloud translates.
    pub(super) fn fit_behind_own(&self, record: &Record) -> Option<Fit> {
        let passes_the_cloud = || !record.peer_class().is_private();
        (self.may_match(record, true) && passes_the_cloud()).then(|| self.candidate(record, Cause::Mapped))
    }

    pub(super) fn candidate(&self, record: &Record, cause: Cause) -> Fit {
        let has_end = |asked: Endpoint| asked.covers(record.seen_as()) || asked.covers(record.local);
        Fit::Candidate(Doubt {
            cause,
            other_end: !self.address.is_none_or(has_end),
            other_port: self
                .address
                .and_then(|asked| asked.port)
                .is_some_and(|it| Some(it) != record.local.port),
            other_peer: !self.fits_peer(record),
        })
    }

    fn fits_peer(&self, record: &Record) -> bool {
        self.peer
            .is_none_or(|asked| asked.covers_peer(record.remote) || asked.covers_peer(record.true_remote()))
    }
}

/// Whether one of the ends behind an end of a summary may be `asked`.
fn stands_for(end: Endpoint, asked: Endpoint) -> bool {
    let has_address = match end.ip {
        ip if ip.is_unspecified() => may_translate(ip, asked.ip),
        ip if ip.is_loopback() => asked.ip.is_loopback(),
        ip => ip == asked.ip,
    };
    has_address && (end.port == Some(0) || asked.port.is_none_or(|port| end.port == Some(port)))
}

fn may_translate(from: IpAddr, to: IpAddr) -> bool {
    from.is_ipv4() == to.is_ipv4() && !to.is_loopback()
}

impl Record {
    /// Whether it is a mesh proxy's leg to its application, whose local address is the client's.
    pub fn borrows_its_address(&self) -> bool {
        let (local, remote) = (self.local.ip, self.true_remote().ip);
        self.direction == Direction::Out
            && self.peer.watched
            && !self.summary
            && local != remote
            && !local.is_loopback()
            && !remote.is_loopback()
            && self.has_its_own_network()
            && self.owner.same_owner(&self.peer)
    }

    /// Whether it was sent to a proxy inside its pod, in the place of the address that it dialled.
    pub fn is_redirected(&self) -> bool {
        self.backend.is_some_and(|backend| backend.ip.is_loopback())
            && !self.remote.ip.is_loopback()
            && self.has_its_own_network()
    }

    /// Whether a record that lived in `around` shows that `ip` was in use on its node then.
    pub fn shows_use_of(&self, ip: IpAddr, around: Window) -> bool {
        // An idle connection can outlive the node's hold on its address. A pod keeps its own for life.
        let is_new = self.start >= around.since;
        let is_local = self.local.ip == ip && (is_new || self.has_its_own_network());
        let is_outside = self.outside.is_some_and(|end| end.ip == ip) && is_new && !self.outside_unknown;
        (is_local || is_outside) && self.direction != Direction::Forward && !self.borrows_its_address()
    }

    fn has_its_own_network(&self) -> bool {
        self.owner.identity.kind.is_contained() && !self.owner.identity.host_network
    }
}
