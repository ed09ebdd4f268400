//! nftables over netlink, with no `nft` program. The constants are those of `linux/netfilter/nf_tables.h`.

mod batch;
mod jumps;
mod rule;
pub(crate) mod selector;

use std::io;
use std::net::IpAddr;

use podwire_kernel::netlink::{Netlink, attribute, attributes, field, put, put_nested, put_text, text};
use podwire_kernel::{Context, Error};
use rustix::net::netlink::NETFILTER;

pub(crate) use self::batch::{Batch, Hook, SetData};
pub(crate) use self::rule::{Field, Rule, Verdict};
pub(crate) use self::selector::Selector;

const SUBSYSTEM: u16 = 10;
const GETTABLE: u16 = SUBSYSTEM << 8 | 1;
const GETCHAIN: u16 = SUBSYSTEM << 8 | 4;
const GETRULE: u16 = SUBSYSTEM << 8 | 7;
const GETSET: u16 = SUBSYSTEM << 8 | 10;
const GETSETELEM: u16 = SUBSYSTEM << 8 | 13;
const GETGEN: u16 = SUBSYSTEM << 8 | 16;
const NFGENMSG: usize = 4;

/// The first attribute of every object.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USERDATA: u16 = 7;
const SET_NAME: u16 = 2;
const ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_USERDATA: u16 = 6;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CHAIN: u16 = 2;
const GENERATION_ID: u16 = 1;
const FORWARD_HOOK: u32 = 2;
/// The longest comment that `nft` reads back from its own listing.
pub(crate) const MAX_COMMENT: usize = 127;

/// The ruleset of the caller's network namespace.
pub(crate) struct Nftables(Netlink);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Ip {
    V4,
    V6,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Table {
    /// `None` is the family `inet`, which sees both.
    pub ip: Option<Ip>,
    pub name: String,
}

pub(crate) struct ListedRule {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
    /// The whole message, in which iptables' comments and the names of its matches are plain text.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Element {
    pub key: Vec<u8>,
    /// Empty in a plain set, and in a map to chains.
    pub value: Vec<u8>,
    /// Where it leads, in a map to chains.
    pub chain: Option<String>,
    pub comment: String,
}

impl Ip {
    pub(crate) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl Table {
    pub(crate) fn new(ip: Option<Ip>, name: &str) -> Self {
        Self { ip, name: name.to_owned() }
    }

    /// As `nft` spells it.
    pub(crate) fn family(&self) -> &'static str {
        self.ip.map_or("inet", |ip| if ip == Ip::V4 { "ip" } else { "ip6" })
    }

    /// The start of a message about the table, or about something in it.
    fn request(&self) -> Vec<u8> {
        let mut request = vec![protocol_family(self.ip), 0, 0, 0];
        put_text(&mut request, TABLE, &self.name);
        request
    }

    fn request_for(&self, kind: u16, name: &str) -> Vec<u8> {
        let mut request = self.request();
        put_text(&mut request, kind, name);
        request
    }
}

impl Nftables {
    pub(crate) fn open() -> Result<Self, Error> {
        Netlink::open(Some(NETFILTER), 0).map(Self).while_trying_to("reach nftables over netlink")
    }

    /// The tables that see IP packets. A kernel without nftables has none.
    pub(crate) fn tables(&mut self) -> Result<Vec<Table>, Error> {
        self.list_all(GETTABLE, table_of).while_trying_to("list the tables of nftables")
    }

    /// Counts the transactions of all programs. A kernel without nftables has no count.
    pub(crate) fn generation(&mut self) -> Option<u32> {
        let mut id = None;
        let read = |reply: &[u8]| field(attribute(reply.get(NFGENMSG..)?, GENERATION_ID)?, 0);
        self.0.get(GETGEN, &[0; NFGENMSG], |reply| id = read(reply)).ok()?;
        id.map(u32::from_be_bytes)
    }

    /// Whether there is such a chain, on the forward hook, with the policy drop.
    pub(crate) fn drops_forwarded(&mut self, table: &Table, chain: &str) -> Result<bool, Error> {
        let word = |nest: &[u8], kind| field(attribute(nest, kind)?, 0).map(u32::from_be_bytes);
        let mut drops = false;
        let asked = self.0.get(GETCHAIN, &table.request_for(CHAIN_NAME, chain), |reply| {
            let chain = reply.get(NFGENMSG..).unwrap_or_default();
            let hook = attribute(chain, CHAIN_HOOK).and_then(|hook| word(hook, HOOK_NUMBER));
            drops = hook == Some(FORWARD_HOOK) && word(chain, CHAIN_POLICY) == Some(0);
        });
        found(asked).map(|_| drops).while_trying_to(format!("look up the nftables chain {chain}"))
    }

    /// The rules of one chain or of all, in order. What does not exist has none.
    pub(crate) fn rules(&mut self, table: &Table, chain: Option<&str>) -> Result<Vec<ListedRule>, Error> {
        let request = chain.map_or_else(|| table.request(), |chain| table.request_for(RULE_CHAIN, chain));
        let listed = self.0.dump(GETRULE, &request, |reply| {
            let rule = reply.get(NFGENMSG..).unwrap_or_default();
            let chain = attribute(rule, RULE_CHAIN).map(text).unwrap_or_default();
            let handle = u64::from_be_bytes(field(attribute(rule, RULE_HANDLE)?, 0)?);
            Some(ListedRule { chain, handle, comment: comment(rule, RULE_USERDATA), bytes: rule.to_vec() })
        });
        none_if_absent(listed).while_trying_to(format!("list the nftables table {}", table.name))
    }

    pub(crate) fn has_chain(&mut self, table: &Table, chain: &str) -> Result<bool, Error> {
        let asked = self.0.get(GETCHAIN, &table.request_for(CHAIN_NAME, chain), |_| {});
        found(asked).while_trying_to(format!("look up the nftables chain {chain}"))
    }

    pub(crate) fn has_set(&mut self, table: &Table, set: &str) -> Result<bool, Error> {
        let asked = self.0.get(GETSET, &table.request_for(SET_NAME, set), |_| {});
        found(asked).while_trying_to(format!("look up the nftables set {set}"))
    }

    pub(crate) fn element(&mut self, table: &Table, set: &str, key: &[u8]) -> Result<Option<Element>, Error> {
        let mut element = None;
        let request = element_request(table, set, key, |_| {});
        let asked = self.0.get(GETSETELEM, &request, |reply| element = decode_elements(reply).next());
        found(asked).map(|_| element).while_trying_to(format!("look in the nftables set {set}"))
    }

    /// A set that does not exist has none. One that the kernel is resizing can repeat or omit some.
    pub(crate) fn elements(&mut self, table: &Table, set: &str) -> Result<Vec<Element>, Error> {
        let request = table.request_for(SET_NAME, set);
        let listed = self.0.dump(GETSETELEM, &request, |reply| decode_elements(reply).collect::<Vec<_>>());
        none_if_absent(listed).while_trying_to(format!("list the nftables set {set}"))
    }

    /// Makes all of the changes, or none.
    pub(crate) fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        batch
            .finish()
            .map_or(Ok(()), |datagram| self.0.send_all(&datagram))
            .while_trying_to("change nftables")
    }

    fn list_all<T>(&mut self, kind: u16, decode: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        match self.0.dump(kind, &[0; NFGENMSG], decode) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Vec::new()),
            other => other,
        }
    }
}

/// The table that a message is about, or that holds its object.
fn table_of(reply: &[u8]) -> Option<Table> {
    let mut families = [None, Some(Ip::V4), Some(Ip::V6)].into_iter();
    let ip = families.find(|ip| reply.first() == Some(&protocol_family(*ip)))?;
    Some(Table { ip, name: text(attribute(reply.get(NFGENMSG..)?, TABLE)?) })
}

fn protocol_family(ip: Option<Ip>) -> u8 {
    ip.map_or(1, |ip| if ip == Ip::V4 { 2 } else { 10 })
}

fn none_if_absent<T>(listed: io::Result<Vec<T>>) -> io::Result<Vec<T>> {
    listed.or_else(|error| found(Err(error)).map(|_| Vec::new()))
}

fn found(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|()| true),
    }
}

fn element_request(table: &Table, set: &str, key: &[u8], more: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut request = table.request_for(SET_NAME, set);
    put_nested(&mut request, ELEMENTS, |list| {
        put_nested(list, LIST_ITEM, |element| {
            put_value(element, ELEMENT_KEY, key);
            more(element);
        });
    });
    request
}

fn decode_elements(reply: &[u8]) -> impl Iterator<Item = Element> {
    let list = reply.get(NFGENMSG..).and_then(|message| attribute(message, ELEMENTS)).unwrap_or_default();
    attributes(list, 0).filter_map(|(_, element)| {
        let value = |kind| attribute(attribute(element, kind)?, DATA_VALUE).map(<[u8]>::to_vec);
        let verdict = attribute(element, ELEMENT_DATA).and_then(|data| attribute(data, DATA_VERDICT));
        Some(Element {
            chain: verdict.and_then(|verdict| attribute(verdict, VERDICT_CHAIN)).map(text),
            key: value(ELEMENT_KEY)?,
            value: value(ELEMENT_DATA).unwrap_or_default(),
            comment: comment(element, ELEMENT_USERDATA),
        })
    })
}

/// User data is a list of a type, a length and a value. `nft` keeps comments under the type 0.
fn comment(object: &[u8], kind: u16) -> String {
    let mut rest = attribute(object, kind).unwrap_or_default();
    while let [kind, length, tail @ ..] = rest
        && let Some((value, tail)) = tail.split_at_checked((*length).into())
    {
        if *kind == 0 {
            return text(value);
        }
        rest = tail;
    }
    String::new()
}

fn put_comment(request: &mut Vec<u8>, kind: u16, comment: &str) {
    let comment = &comment.as_bytes()[..comment.len().min(MAX_COMMENT)];
    if !comment.is_empty() {
        put(request, kind, &[&[0, comment.len() as u8 + 1], comment, &[0]].concat());
    }
}

fn put_value(request: &mut Vec<u8>, kind: u16, value: &[u8]) {
    put_nested(request, kind, |data| put(data, DATA_VALUE, value));
}

fn put_words(request: &mut Vec<u8>, words: &[(u16, u32)]) {
    words.iter().for_each(|(kind, word)| put(request, *kind, &word.to_be_bytes()));
}
