//! Which lines of a log can bear on the questions.

use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use podwire_model::{Endpoint, Question, Window};

use crate::coverage::merged;

pub(crate) struct Wanted {
    ours: HashSet<Endpoint>,
    addresses: HashSet<IpAddr>,
    by_peer: HashMap<(Option<IpAddr>, Option<u16>), Vec<Window>>,
    by_peers_port: HashMap<Option<u16>, Vec<Window>>,
}

impl Wanted {
    pub(crate) fn new(questions: &[Question]) -> Self {
        let asked = || questions.iter().filter_map(|it| Some((it.address?, it.peer, it.when?.window())));
        let port = |peer: Option<Endpoint>| peer.and_then(|peer| peer.port);
        Self {
            ours: asked().map(|(ours, ..)| ours).collect(),
            addresses: asked().map(|(ours, ..)| ours.ip).collect(),
            by_peer: grouped(asked().map(|(_, peer, window)| ((address_of(peer), port(peer)), window))),
            by_peers_port: grouped(asked().map(|(_, peer, window)| (port(peer), window))),
        }
    }

    pub(crate) fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses.contains(&ip)
    }

    pub(crate) fn has_end(&self, ours: Endpoint) -> bool {
        self.ours.contains(&ours) || self.ours.contains(&Endpoint { port: None, ..ours })
    }

    /// How long after `span` the next question about this peer begins. Zero if they overlap.
    pub(crate) fn wait(&self, ip: Option<IpAddr>, port: Option<u16>, span: Window) -> Option<Duration> {
        let wait = |windows: Option<&Vec<Window>>| {
            let next = windows?.get(windows?.partition_point(|window| window.until <= span.since))?;
            Some(next.since.since(span.until))
        };
        let for_port = |port| match ip {
            Some(_) => [ip, None].map(|ip| wait(self.by_peer.get(&(ip, port)))),
            None => [wait(self.by_peers_port.get(&port)), None],
        };
        [port, None].into_iter().flat_map(for_port).flatten().min()
    }
}

/// A peer may be a port alone.
pub(crate) fn address_of(peer: Option<Endpoint>) -> Option<IpAddr> {
    peer.map(|peer| peer.ip).filter(|ip| !ip.is_unspecified())
}

/// Whether `end` is among those that `asked` stands for.
pub(crate) fn fits(asked: Option<Endpoint>, end: Endpoint) -> bool {
    asked.is_none_or(|it| Endpoint { ip: address_of(asked).unwrap_or(end.ip), ..it }.covers(end))
}

fn grouped<K: Eq + Hash>(windows: impl Iterator<Item = (K, Window)>) -> HashMap<K, Vec<Window>> {
    let mut groups = HashMap::<K, Vec<Window>>::default();
    windows.for_each(|(key, window)| groups.entry(key).or_default().push(window));
    groups.into_iter().map(|(key, windows)| (key, merged(windows, Duration::ZERO))).collect()
}
