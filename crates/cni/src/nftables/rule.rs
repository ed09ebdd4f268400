//! Rules, built from the kernel's expressions. Within one, attributes are numbered as in `nf_tables.h`.

use ipnet::IpNet;
use podwire_kernel::netlink::{octets, put_nested, put_text};

use super::{Ip, LIST_ITEM, protocol_family, put_value, put_words};

pub(super) const EXPRESSION_NAME: u16 = 1;
pub(super) const EXPRESSION_DATA: u16 = 2;
const VERDICT_REGISTER: u32 = 0;
/// The first of the 32-bit registers. A longer value runs on into the next.
const REGISTER: u32 = 8;
const META_MARK: u32 = 3;
const RTN_LOCAL: u32 = 2;
const NAME_LENGTH: usize = 16;

/// Something about a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Family,
    Protocol,
    InputName,
    OutputName,
    Mark,
    Source(Ip),
    Destination(Ip),
    DestinationPort,
    DestinationType,
    ConnectionState,
    ConnectionStatus,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict<'a> {
    Accept,
    Drop,
    Return,
    Jump(&'a str),
}

/// Conditions and then actions, in the order of the calls.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(super) expressions: Vec<u8>,
    comment: String,
}

impl Field {
    /// The bits of [`Field::ConnectionState`] for established and related packets.
    pub(crate) const ESTABLISHED_OR_RELATED: u32 = 2 | 4;
    /// Its bit for a packet that fits no connection, and that NAT therefore passes over.
    pub(crate) const INVALID: u32 = 1;
    /// The bit of [`Field::ConnectionStatus`] for a destination that NAT has changed.
    pub(crate) const DNAT: u32 = 0x20;

    /// A link's name, as a key or for a comparison.
    pub(crate) fn name(name: &str) -> Vec<u8> {
        name.bytes().chain(std::iter::repeat(0)).take(NAME_LENGTH).collect()
    }

    /// The type by which `nft` prints these fields together, and their length, each in whole registers.
    pub(super) fn concatenation(fields: &[Self]) -> (u32, u32) {
        fields.iter().map(|field| field.shape()).fold((0, 0), |(kinds, total), (kind, length)| {
            (kinds << 6 | kind, total + length.next_multiple_of(4))
        })
    }

    fn shape(self) -> (u32, u32) {
        match self {
            Self::Family => (2, 1),
            Self::Protocol => (12, 1),
            Self::InputName | Self::OutputName => (41, NAME_LENGTH as u32),
            Self::Source(Ip::V4) | Self::Destination(Ip::V4) => (7, 4),
            Self::Source(Ip::V6) | Self::Destination(Ip::V6) => (8, 16),
            Self::DestinationPort => (13, 2),
            Self::Mark | Self::DestinationType | Self::ConnectionState | Self::ConnectionStatus => (4, 4),
        }
    }
}

impl Verdict<'_> {
    pub(super) fn put(self, data: &mut Vec<u8>) {
        let code: i32 = match self {
            Self::Drop => 0,
            Self::Accept => 1,
            Self::Jump(_) => -3,
            Self::Return => -5,
        };
        put_nested(data, 2, |verdict| {
            put_words(verdict, &[(1, code.cast_unsigned())]);
            if let Self::Jump(chain) = self {
                put_text(verdict, 2, chain);
            }
        });
    }
}

impl Rule {
    pub(crate) fn new(comment: impl Into<String>) -> Self {
        Self { expressions: Vec::new(), comment: comment.into() }
    }

    pub(crate) fn comment(&self) -> &str {
        &self.comment
    }

    pub(crate) fn family(self, ip: Ip) -> Self {
        self.is(Field::Family, &[protocol_family(Some(ip))])
    }

    pub(crate) fn is(self, field: Field, value: &[u8]) -> Self {
        self.load(&[field]).compare(true, value)
    }

    /// `end` is [`Field::Source`] or [`Field::Destination`].
    pub(crate) fn within(self, end: fn(Ip) -> Field, net: IpNet) -> Self {
        let (ip, mask) = (Ip::of(net.addr()), octets(net.netmask()));
        self.family(ip)
            .load(&[end(ip)])
            .bitwise(&mask, &vec![0; mask.len()])
            .compare(true, &octets(net.network()))
    }

    pub(crate) fn has_any_bit(self, field: Field, bits: u32) -> Self {
        self.load(&[field]).bitwise(&bits.to_ne_bytes(), &[0; 4]).compare(false, &[0; 4])
    }

    pub(crate) fn for_this_host(self) -> Self {
        self.is(Field::DestinationType, &RTN_LOCAL.to_ne_bytes())
    }

    pub(crate) fn in_set(self, key: &[Field], set: &str) -> Self {
        self.load(key).look_up(set, None)
    }

    /// Jumps to the chain that the map has for the key, if any.
    pub(crate) fn jump_by(self, key: &[Field], map: &str) -> Self {
        self.load(key).look_up(map, Some(VERDICT_REGISTER))
    }

    /// Sends the connection to the address and port that the map has for the key, if any.
    pub(crate) fn dnat_by(self, ip: Ip, key: &[Field], map: &str) -> Self {
        let port = REGISTER + Field::Destination(ip).shape().1 / 4;
        let words = [(1, 1), (2, protocol_family(Some(ip)).into()), (3, REGISTER), (5, port)];
        self.family(ip).load(key).look_up(map, Some(REGISTER)).expression("nat", &words, |_| {})
    }

    pub(crate) fn set_mark_bits(self, bits: u32, on: bool) -> Self {
        self.load(&[Field::Mark])
            .bitwise(&(!bits).to_ne_bytes(), &if on { bits } else { 0 }.to_ne_bytes())
            .expression("meta", &[(2, META_MARK), (3, REGISTER)], |_| {})
    }

    pub(crate) fn masquerade(self) -> Self {
        self.expression("masq", &[], |_| {})
    }

    pub(crate) fn then(self, verdict: Verdict<'_>) -> Self {
        self.expression("immediate", &[(1, VERDICT_REGISTER)], |more| {
            put_nested(more, 2, |data| verdict.put(data))
        })
    }

    fn load(mut self, fields: &[Field]) -> Self {
        let mut register = REGISTER;
        for field in fields {
            let length = field.shape().1;
            let payload = |header, offset| ("payload", vec![(2, header), (3, offset), (4, length)]);
            let (name, mut words) = match field {
                Field::Mark => ("meta", vec![(2, META_MARK)]),
                Field::InputName => ("meta", vec![(2, 6)]),
                Field::OutputName => ("meta", vec![(2, 7)]),
                Field::Family => ("meta", vec![(2, 15)]),
                Field::Protocol => ("meta", vec![(2, 16)]),
                Field::Source(Ip::V4) => payload(1, 12),
                Field::Destination(Ip::V4) => payload(1, 16),
                Field::Source(Ip::V6) => payload(1, 8),
                Field::Destination(Ip::V6) => payload(1, 24),
                Field::DestinationPort => payload(2, 2),
                Field::DestinationType => ("fib", vec![(2, 3), (3, 2)]),
                Field::ConnectionState => ("ct", vec![(2, 0)]),
                Field::ConnectionStatus => ("ct", vec![(2, 2)]),
            };
            words.push((1, register));
            self = self.expression(name, &words, |_| {});
            register += length.div_ceil(4);
        }
        self
    }

    fn compare(self, equal: bool, value: &[u8]) -> Self {
        self.expression("cmp", &[(1, REGISTER), (2, (!equal).into())], |more| put_value(more, 3, value))
    }

    fn bitwise(self, and: &[u8], xor: &[u8]) -> Self {
        self.expression("bitwise", &[(1, REGISTER), (2, REGISTER), (3, and.len() as u32)], |more| {
            put_value(more, 4, and);
            put_value(more, 5, xor);
        })
    }

    fn look_up(self, set: &str, into: Option<u32>) -> Self {
        let words: Vec<_> = [(2, REGISTER)].into_iter().chain(into.map(|register| (3, register))).collect();
        self.expression("lookup", &words, |more| put_text(more, 1, set))
    }

    fn expression(mut self, name: &str, words: &[(u16, u32)], more: impl FnOnce(&mut Vec<u8>)) -> Self {
        put_nested(&mut self.expressions, LIST_ITEM, |expression| {
            put_text(expression, EXPRESSION_NAME, name);
            put_nested(expression, EXPRESSION_DATA, |data| {
                put_words(data, words);
                more(data);
            });
        });
        self
    }
}
