//! All that a certificate calls its holder.

use std::net::IpAddr;

use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::Subject;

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
        let Ok((_, certificate)) = X509Certificate::from_der(certificate) else { return Self::default() };
        let mut names = Self { common_name: Subject::of(&certificate).common_name, ..Self::default() };
        let extension = certificate.subject_alternative_name().ok().flatten();
        for name in extension.iter().flat_map(|extension| &extension.value.general_names) {
            match *name {
                GeneralName::DNSName(name) => names.dns.push(name.to_owned()),
                GeneralName::URI(uri) => names.uris.push(uri.to_owned()),
                GeneralName::IPAddress(&[a, b, c, d]) => names.addresses.push([a, b, c, d].into()),
                GeneralName::IPAddress(bytes) => {
                    names.addresses.extend(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
                }
                _ => {}
            }
        }
        names
    }
}
