//! `whois` questions, and the lists that hold many: plain lines, CSV, or a database's list of its clients.

mod columns;
pub(crate) mod header;
pub(crate) mod plain;
pub(crate) mod rows;
pub(crate) mod table;

use std::time::Duration;

use podwire_model::{Endpoint, Proto, Question};

use crate::time::{self, Moment};

/// What was said of one connection.
#[derive(Clone, Debug, Default)]
pub struct Asked {
    pub address: Option<Endpoint>,
    pub peer: Option<Endpoint>,
    pub proto: Option<Proto>,
    pub moment: Option<Moment>,
}

impl Asked {
    pub fn question(&self, within: Duration) -> Question {
        // Reports put ICMP's type and code where the ports would be.
        let has_ports = self.proto.is_none_or(Proto::has_ports);
        let end = |end: Endpoint| Endpoint { port: end.port.filter(|_| has_ports), ..end };
        let peer = self
            .peer
            .map(end)
            .filter(|peer| peer.port.is_some() || !peer.ip.is_unspecified() || self.address.is_none());
        let when = self.moment.as_ref().map(|moment| moment.when(within));
        Question { address: self.address.map(end), peer, proto: self.proto, when }
    }

    /// If all of the time that is asked about is still to come.
    pub fn future_warning(&self, within: Duration) -> Option<String> {
        let now = time::now();
        self.moment.as_ref().filter(|moment| moment.at - within > now)?.future_warning(now)
    }

    pub(crate) fn fill_in(&mut self, defaults: &Self) {
        // Their port alone and their address alone make one peer.
        self.peer = match (self.peer, defaults.peer) {
            (Some(own), Some(given)) if own.ip.is_unspecified() => Some(Endpoint { port: own.port, ..given }),
            (own, given) => own.or(given),
        };
        self.proto = self.proto.or(defaults.proto);
        self.moment = self.moment.take().or_else(|| defaults.moment.clone());
    }
}

/// The questions of a text, in its order.
#[derive(Debug, Default)]
pub struct Questions {
    pub lines: Vec<Entry>,
    /// How the text was understood, for the user to check.
    pub notes: Vec<String>,
}

#[derive(Debug)]
pub struct Entry {
    /// In the file as the user sees it. For an encoded attachment, the line on which it begins.
    pub line: usize,
    /// An attachment's name, the line in it, or a field's path. It has no control characters.
    pub place: Option<String>,
    pub asked: anyhow::Result<Asked>,
}

/// A line's number, and its question. It has none if it is a database's client on a Unix socket.
pub(crate) type Row = (usize, anyhow::Result<Option<Asked>>);
