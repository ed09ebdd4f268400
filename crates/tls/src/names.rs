//! All that a certificate calls its holder.

use std::net::IpAddr;

use yasna::{ASN1Result, Tag};

use crate::client_ca::{elements, is_tagged, subject};

/// The DER of 2.5.29.17.
const ALTERNATIVE_NAMES: &[u8] = &[0x06, 0x03, 0x55, 0x1d, 0x11];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub common_name: String,
    pub dns: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub uris: Vec<String>,
}

impl Names {
    /// Checks nothing. A certificate that cannot be read has no names.
    pub fn of(certificate: &[u8]) -> Self {
        read(certificate).unwrap_or_default()
    }
}

/// RFC 5280, sections 4.1 and 4.2.1.6.
fn read(certificate: &[u8]) -> ASN1Result<Names> {
    let mut names = Names { common_name: subject(certificate)?.common_name, ..Names::default() };
    let to_be_signed = yasna::parse_der(certificate, elements)?.into_iter().next().unwrap_or_default();
    let last = yasna::parse_der(&to_be_signed, elements)?.pop().unwrap_or_default();
    if !is_tagged(&last, Tag::context(3))? {
        return Ok(names);
    }
    for extension in yasna::parse_der(&last, |reader| reader.read_tagged(Tag::context(3), elements))? {
        let parts = yasna::parse_der(&extension, elements)?;
        let [kind, .., value] = &parts[..] else { continue };
        if kind != ALTERNATIVE_NAMES {
            continue;
        }
        let list = yasna::parse_der(value, |reader| reader.read_bytes())?;
        for name in yasna::parse_der(&list, |list| list.collect_sequence_of(|name| name.read_tagged_der()))? {
            let text = String::from_utf8(name.value().to_vec());
            match (name.tag().tag_number, name.value()) {
                (2, _) => names.dns.extend(text),
                (6, _) => names.uris.extend(text),
                (7, &[a, b, c, d]) => names.addresses.push([a, b, c, d].into()),
                (7, bytes) => names.addresses.extend(<[u8; 16]>::try_from(bytes).map(IpAddr::from)),
                _ => {}
            }
        }
    }
    Ok(names)
}
