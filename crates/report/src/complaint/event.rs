//! What a complaint says of one connection, and which of its addresses is our end.

use std::net::IpAddr;

use podwire_model::{AddressClass, Endpoint, Proto};

use super::Ours;
use super::label::Side;
use crate::address;
use crate::questions::Asked;
use crate::time::Moment;

/// More addresses than this in one line or record are a list, and no connection.
pub(super) const MAX_MENTIONS: usize = 16;

#[derive(Clone, Debug)]
pub(super) struct Event {
    pub(super) line: usize,
    pub(super) place: Option<String>,
    /// The part of the complaint, and the form in it. Events of two tellings may be the same event.
    pub(super) telling: (usize, Form),
    pub(super) ends: Ends,
    pub(super) proto: Option<Proto>,
    pub(super) moment: Result<Option<Moment>, String>,
    /// Its time is a notice's bare `Date`, which may be that of the notice.
    pub(super) is_time_weak: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Form {
    /// A row of a table, or a line that holds a question and nothing else.
    Row,
    Log,
    /// JSON or XML.
    Record,
    Labels,
    Prose,
}

#[derive(Clone, Debug)]
pub(super) enum Ends {
    /// In a list, where they have their places. Those that `may_turn` do so if the peer proves to be ours.
    Listed {
        address: Option<Endpoint>,
        peer: Option<Endpoint>,
        may_turn: bool,
    },
    Found(Found),
    Unreadable(String),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Found {
    pub(super) mentions: Vec<Mention>,
    /// Ports that stand apart from any address.
    pub(super) our_port: Option<u16>,
    pub(super) their_port: Option<u16>,
    /// A port that may be ours or theirs.
    pub(super) unused_port: Option<u16>,
    /// The two addresses are the two ends, even if no word says which is which.
    pub(super) is_pair: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mention {
    pub(super) end: Endpoint,
    pub(super) side: Side,
    /// It follows text that the client chose, and so it and its label may be part of that text.
    pub(super) is_suspect: bool,
}

/// What the user should know of how the ends were told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remark {
    Turned,
    ChosenByOurs,
    OursInChosenText,
    PrivatePeer,
}

impl Remark {
    pub(super) fn describe(self, ip: IpAddr) -> String {
        match self {
            Self::Turned => format!("{ip} stands as the destination, but it was ours, so it is our end"),
            Self::ChosenByOurs => format!("of several addresses {ip} was taken, because it was ours"),
            Self::OursInChosenText => {
                format!("{ip} was ours, but it stands in a user name, a URL or the like, and was not used")
            }
            Self::PrivatePeer => {
                format!("{ip} is their inner address, which we would not have seen, so the peer is left open")
            }
        }
    }
}

pub(super) type Remarks = Vec<(Remark, IpAddr)>;
type Sides = (Option<Endpoint>, Option<Endpoint>);

impl Mention {
    pub(super) fn is_caller(&self) -> bool {
        self.side <= Side::Unsaid
    }
}

impl Event {
    pub(super) fn new(line: usize, form: Form, ends: Ends) -> Self {
        Self {
            line,
            place: None,
            telling: (0, form),
            ends,
            proto: None,
            moment: Ok(None),
            is_time_weak: false,
        }
    }

    pub(super) fn listed(line: usize, asked: anyhow::Result<Asked>, may_turn: bool) -> Self {
        match asked {
            Ok(Asked { address, peer, proto, moment }) => Self {
                proto,
                moment: Ok(moment),
                ..Self::new(line, Form::Row, Ends::Listed { address, peer, may_turn })
            },
            Err(error) => Self::new(line, Form::Row, Ends::Unreadable(format!("{error:#}"))),
        }
    }

    pub(super) fn form(&self) -> Form {
        self.telling.1
    }

    pub(super) fn is_timed(&self) -> bool {
        !matches!(self.moment, Ok(None))
    }

    pub(super) fn mentions(&self) -> Vec<Mention> {
        match &self.ends {
            Ends::Found(found) => found.mentions.clone(),
            Ends::Listed { address, peer, .. } => [(*address, Side::Source), (*peer, Side::Target)]
                .into_iter()
                .filter_map(|(end, side)| Some(Mention { end: end?, side, is_suspect: false }))
                .filter(|mention| !mention.end.ip.is_unspecified())
                .collect(),
            Ends::Unreadable(_) => Vec::new(),
        }
    }

    /// Our end, and theirs.
    pub(super) fn sides(&self, ours: &Ours, remarks: &mut Remarks) -> Result<Sides, String> {
        match &self.ends {
            // A private address that is not known may be that of a pod which is gone.
            Ends::Listed { address: Some(address), peer: Some(peer), may_turn: true }
                if ours.contains(peer.ip) && !ours.contains(address.ip) && !is_private(address.ip) =>
            {
                remarks.push((Remark::Turned, peer.ip));
                Ok((Some(*peer), Some(*address)))
            }
            Ends::Listed { address, peer, .. } => Ok((*address, *peer)),
            Ends::Found(found) => found.sides(ours, remarks),
            Ends::Unreadable(why) => Err(why.clone()),
        }
    }
}

impl Found {
    /// Joins the mentions of one address.
    pub(super) fn add(&mut self, new: Mention) {
        let is_same = |old: &&mut Mention| {
            let fit = old.end.port.zip(new.end.port).is_none_or(|(old, new)| old == new);
            old.end.ip == new.end.ip && fit && (old.side == new.side || old.is_caller() && new.is_caller())
        };
        if let Some(old) = self.mentions.iter_mut().find(is_same) {
            if old.is_suspect || !new.is_suspect {
                old.end.port = old.end.port.or(new.end.port);
                old.side = old.side.min(new.side);
                old.is_suspect &= new.is_suspect;
            }
        } else if self.mentions.len() <= MAX_MENTIONS {
            self.mentions.push(new);
        }
    }

    fn sides(&self, ours: &Ours, remarks: &mut Remarks) -> Result<Sides, String> {
        if self.mentions.len() > MAX_MENTIONS {
            return Err(format!(
                "it names more than {MAX_MENTIONS} addresses; give each a line, with its time"
            ));
        }
        let with =
            |wanted: fn(&Mention) -> bool| Vec::from_iter(self.mentions.iter().copied().filter(wanted));
        let (callers, mut targets) = (with(Mention::is_caller), with(|mention| mention.side == Side::Target));
        let is_ours = |mention: &Mention| ours.contains(mention.end.ip);
        let our_targets = Vec::from_iter(targets.iter().copied().filter(is_ours));
        if let (false, [target, others @ ..]) = (callers.iter().any(is_ours), &our_targets[..]) {
            if target.is_suspect || !others.is_empty() || callers.len() > 1 {
                return Err(doubt(&with(|mention| mention.side <= Side::Target), ours));
            }
            remarks.push((Remark::Turned, target.end.ip));
            return Ok((Some(target.end), callers.first().map(|caller| caller.end)));
        }
        let caller = match callers[..] {
            [] => return Err(self.without_caller()),
            [only] => only,
            _ => self.choose(&callers, ours, remarks).ok_or_else(|| doubt(&callers, ours))?,
        };
        let is_lure = |it: &&Mention| it.side == Side::Chosen && is_ours(it) && it.end.ip != caller.end.ip;
        remarks.extend(self.mentions.iter().find(is_lure).map(|it| (Remark::OursInChosenText, it.end.ip)));
        if self.is_pair {
            targets.extend(callers.iter().filter(|other| **other != caller));
        }
        let is_hidden = |target: &Mention| is_behind_nat(target.end.ip, caller.end.ip, ours);
        let (hidden, seen): (Vec<_>, Vec<_>) = targets.into_iter().partition(is_hidden);
        let peer = match (&seen[..], &hidden[..]) {
            ([target], _) => Some(Endpoint { port: target.end.port.or(self.their_port), ..target.end }),
            // NAT on their side may have changed the port too.
            ([], [target, ..]) => {
                remarks.push((Remark::PrivatePeer, target.end.ip));
                None
            }
            _ => self.their_port.map(address::any_host),
        };
        let is_same_family =
            |peer: &Endpoint| peer.ip.is_unspecified() || peer.ip.is_ipv4() == caller.end.ip.is_ipv4();
        Ok((
            Some(Endpoint { port: caller.end.port.or(self.our_port), ..caller.end }),
            peer.filter(is_same_family),
        ))
    }

    /// Being ours decides only for an address that the client cannot have written.
    fn choose(&self, callers: &[Mention], ours: &Ours, remarks: &mut Remarks) -> Option<Mention> {
        let only = |wanted: &dyn Fn(&Mention) -> bool| {
            let mut found = callers.iter().copied().filter(wanted);
            found.next().filter(|_| found.next().is_none())
        };
        let is_ours = |mention: &Mention| ours.contains(mention.end.ip);
        let by_words = only(&|it| it.side == Side::Source && !it.is_suspect).or_else(|| {
            only(&|it| !it.is_suspect).filter(|_| callers.iter().all(|it| it.side != Side::Source))
        });
        if !callers.iter().any(is_ours) || by_words.as_ref().is_some_and(is_ours) {
            return by_words;
        }
        let mine = only(&is_ours).filter(|mine| !mine.is_suspect)?;
        let has_rival = callers.iter().any(|other| *other != mine && other.side == Side::Source);
        (self.is_pair || !has_rival).then(|| {
            remarks.push((Remark::ChosenByOurs, mine.end.ip));
            mine
        })
    }

    fn without_caller(&self) -> String {
        match self.mentions.iter().min_by_key(|mention| mention.side) {
            Some(Mention { end, side: Side::Target, .. }) => {
                format!("it names only {end}, as the other end; if our side called it, ask with --peer {end}")
            }
            Some(Mention { end, .. }) => format!(
                "{end} stands in a user name, a URL or the like, and no other address is the source; if it is \
                 ours, ask about it by itself"
            ),
            None => "it has no address".to_owned(),
        }
    }
}

fn doubt(mentions: &[Mention], ours: &Ours) -> String {
    let names = Vec::from_iter(mentions.iter().map(|mention| mention.end.to_string())).join(" or ");
    let why = match mentions.iter().filter(|mention| ours.contains(mention.end.ip)).count() {
        _ if mentions.iter().any(|mention| mention.is_suspect) => {
            "one may be part of a user name or the like"
        }
        0 => "none is known to have been ours",
        _ => "the words around them do not tell",
    };
    format!("our end may be {names}, and {why}; ask about the right one by itself")
}

/// Whether their end is an address of their inner network, which our end cannot have called.
pub(super) fn is_behind_nat(theirs: IpAddr, our_end: IpAddr, ours: &Ours) -> bool {
    !theirs.is_unspecified() && is_private(theirs) && !is_private(our_end) && !ours.contains(theirs)
}

fn is_private(ip: IpAddr) -> bool {
    ip.is_loopback() || AddressClass::of(ip).is_private()
}
