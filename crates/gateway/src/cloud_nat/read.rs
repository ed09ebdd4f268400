//! Cloud Logging's entries: one a line, or in one array.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::io;
use std::net::IpAddr;

use foldhash::quality::FixedState;
use memchr::memmem::Finder;
use podwire_model::{Endpoint, Proto, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use super::{CloudNat, Entry, Named};
use crate::coverage::{Coverage, widen};
use crate::input::Input;
use crate::trace::MAX_ASKED;
use crate::wanted::Wanted;
use crate::{MAX_KEPT, Place};

/// Far more than any project's gateways have.
const MAX_ADDRESSES: usize = 65_536;
const NOT_CLOUD_NAT: &str = "it is JSON, but no entry has Cloud NAT's jsonPayload.connection.nat_ip; \
                             export the entries with resource.type=\"nat_gateway\"";

/// The entries that can bear on the questions. A connection may be old, so that takes in all earlier ones.
pub(crate) struct Kept<'a> {
    wanted: &'a Wanted,
    entries: Vec<Entry>,
    /// Entries of this rank and beyond have had to make room.
    cut: u32,
    named: Named,
    coverage: Coverage,
}

impl<'a> Kept<'a> {
    pub(crate) fn new(wanted: &'a Wanted) -> Self {
        Self {
            wanted,
            entries: Vec::new(),
            cut: u32::MAX,
            named: Named::default(),
            coverage: Coverage::default(),
        }
    }

    pub(crate) fn read(&mut self, input: &mut Input) -> io::Result<()> {
        let (mut span, mut has_others) = (None, false);
        while input.skip(|byte| byte.is_ascii_whitespace() || matches!(byte, b'[' | b',' | b']'))?.is_some() {
            let (place, rest) = (input.place(), input.rest()?);
            let mut stream = serde_json::Deserializer::from_slice(rest).into_iter::<Logged>();
            let read = match stream.next().transpose() {
                Ok(logged) => logged.map_or(Ok(Read::Other), |logged| logged.read(place)),
                Err(error) if error.is_eof() && Input::is_full(rest.len()) => return Err(input.too_long()),
                Err(error) if error.is_eof() => {
                    Err("the file ends inside this entry; fetch it again".to_owned())
                }
                Err(error) => {
                    Err(format!("the entry that begins here is not Cloud Logging's JSON: {error} of it"))
                }
            };
            let length = stream.byte_offset();
            match read.map_err(|problem| input.mistake(problem))? {
                Read::Other => has_others = true,
                Read::Dropped(at) => widen(&mut span, at, at),
                Read::Translated(entry) => {
                    widen(&mut span, entry.at, entry.at);
                    self.keep(entry)?;
                }
            }
            input.consume(length);
        }
        self.coverage.add(span);
        if has_others && span.is_none() { Err(io::Error::other(NOT_CLOUD_NAT)) } else { Ok(()) }
    }

    pub(crate) fn finish(self) -> CloudNat {
        CloudNat::new(self.entries, self.named, self.coverage)
    }

    fn keep(&mut self, entry: Entry) -> io::Result<()> {
        if self.wanted.has_address(entry.outside.ip) {
            let behind = self.named.entry(entry.outside.ip).or_default();
            // One too many is enough to tell.
            behind.extend((behind.len() <= MAX_ASKED).then_some(entry.inside.ip));
        }
        let Some(wait) = self.wanted.wait(Some(entry.peer.ip), entry.peer.port, entry.span()) else {
            return Ok(());
        };
        // Without any of the later ranks an answer is less sure, but never wrong.
        let age = wait.as_secs().min(1 << 30) as u32;
        let rank = match (self.wanted.has_end(entry.outside), wait.is_zero()) {
            (true, true) => 0,
            (false, true) => 1,
            (true, false) => 2 + age,
            (false, false) => (1 << 31) + age,
        };
        if rank < self.cut {
            self.entries.push(Entry { rank, ..entry });
        }
        if self.entries.len() == MAX_KEPT {
            self.cut = self.entries.select_nth_unstable_by_key(MAX_KEPT / 2, |entry| entry.rank).1.rank;
            self.entries.retain(|entry| entry.rank < self.cut);
        }
        if self.cut == 0 {
            let most = MAX_KEPT / 2;
            return Err(io::Error::other(format!(
                "over {most} entries fit the questions; ask about a shorter time, or give a port or --peer"
            )));
        }
        Ok(())
    }
}

pub(crate) fn find_addresses(input: &mut Input, addresses: &mut BTreeSet<IpAddr>) -> io::Result<()> {
    const KEY: &[u8] = b"\"nat_ip\"";
    /// Holds the key, a colon and any address.
    const OVERLAP: usize = 128;
    let finder = Finder::new(KEY);
    loop {
        let rest = input.rest()?;
        let value = |start: usize| {
            let quoted = rest[start + KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
            serde_json::Deserializer::from_slice(quoted).into_iter::<IpAddr>().next()?.ok()
        };
        addresses.extend(finder.find_iter(rest).filter_map(value));
        let length = rest.len();
        if addresses.len() > MAX_ADDRESSES {
            return Err(io::Error::other(format!("it names over {MAX_ADDRESSES} public addresses")));
        }
        if !Input::is_full(length) {
            return Ok(());
        }
        input.consume(length - OVERLAP);
    }
}

enum Read {
    Translated(Entry),
    /// No port was free, so nothing left.
    Dropped(Timestamp),
    /// Of another log.
    Other,
}

/// Borrows from the buffer, unless it has an escape.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Logged<'a> {
    #[serde(borrow)]
    timestamp: Option<Text<'a>>,
    #[serde(borrow, default, rename = "jsonPayload")]
    payload: Payload<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Payload<'a> {
    #[serde(borrow)]
    allocation_status: Option<Text<'a>>,
    connection: Connection<'a>,
    endpoint: Vm<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Connection<'a> {
    #[serde(borrow)]
    src_ip: Option<Text<'a>>,
    nat_ip: Option<Text<'a>>,
    dest_ip: Option<Text<'a>>,
    src_port: Value,
    nat_port: Value,
    dest_port: Value,
    protocol: Value,
}

#[derive(Default, Deserialize)]
struct Vm<'a> {
    #[serde(borrow)]
    vm_name: Option<Text<'a>>,
}

impl Logged<'_> {
    fn read(&self, place: Place) -> Result<Read, String> {
        let Payload { allocation_status, connection, endpoint } = &self.payload;
        if allocation_status.is_none() && connection.nat_ip.is_none() {
            return Ok(Read::Other);
        }
        let at = parse(&self.timestamp, "timestamp", "a time with its zone")?;
        if allocation_status.as_ref().is_some_and(|status| status.0.trim().eq_ignore_ascii_case("DROPPED")) {
            return Ok(Read::Dropped(at));
        }
        let proto = Proto::from_number(number(&connection.protocol, "protocol")?);
        let end = |ip, ip_name, port, port_name| {
            let port = proto.has_ports().then(|| number(port, port_name)).transpose()?;
            Ok::<_, String>(Endpoint::new(parse(ip, ip_name, "an address")?, port))
        };
        let inside = end(&connection.src_ip, "src_ip", &connection.src_port, "src_port")?;
        let outside = end(&connection.nat_ip, "nat_ip", &connection.nat_port, "nat_port")?;
        let peer = end(&connection.dest_ip, "dest_ip", &connection.dest_port, "dest_port")?;
        let hasher = FixedState::default();
        let vm =
            endpoint.vm_name.as_ref().map_or_else(|| hasher.hash_one(inside.ip), |it| hasher.hash_one(&it.0));
        Ok(Read::Translated(Entry { at, inside, outside, peer, proto, vm, place, rank: 0 }))
    }
}

fn parse<T: std::str::FromStr>(text: &Option<Text>, name: &str, form: &str) -> Result<T, String> {
    let parsed = text.as_ref().and_then(|text| text.0.trim().parse().ok());
    parsed.ok_or_else(|| format!("the entry's {name} is missing, or is not {form}"))
}

/// Cloud Logging keeps numbers as doubles, and some exports write them so, or as text.
fn number<T: TryFrom<i64>>(value: &Value, name: &str) -> Result<T, String> {
    let double = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    let whole = double.filter(|it| it.fract() == 0.0).and_then(|it| T::try_from(it as i64).ok());
    whole.ok_or_else(|| format!("the entry's {name} is missing, or is not a whole number in its range"))
}
