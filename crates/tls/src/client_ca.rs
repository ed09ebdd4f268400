//! Who a client's certificate says that it is.

use std::sync::Arc;

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use yasna::{ASN1Result, BERReader, Tag};

use crate::{Error, Pem, provider};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION: &[u64] = &[2, 5, 4, 10];

/// The authorities that vouch for clients.
#[derive(Debug)]
pub struct ClientCa(Arc<dyn ClientCertVerifier>);

/// The parts of a subject that Kubernetes reads as a user and its groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    pub common_name: String,
    pub organizations: Vec<String>,
}

impl ClientCa {
    pub fn new(pem: &Pem) -> Result<Self, Error> {
        let verifier = WebPkiClientVerifier::builder_with_provider(pem.roots()?.into(), provider()).build();
        verifier.map(Self).map_err(|error| pem.error(error))
    }

    /// Checks a chain as of now. The error completes "the certificate …".
    pub fn verify(&self, chain: &[CertificateDer<'_>]) -> Result<Subject, String> {
        let (own, intermediates) = chain.split_first().ok_or("is missing")?;
        self.0.verify_client_cert(own, intermediates, UnixTime::now()).map_err(|error| match error {
            rustls::Error::InvalidCertificate(
                CertificateError::Expired | CertificateError::ExpiredContext { .. },
            ) => "has expired".to_owned(),
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => "is not from a trusted authority".to_owned(),
            other => format!("is not valid: {other}"),
        })?;
        let subject = subject(own).ok().filter(|subject| !subject.common_name.is_empty());
        subject.ok_or_else(|| "has no common name".to_owned())
    }
}

/// RFC 5280, section 4.1.
pub(crate) fn subject(certificate: &[u8]) -> ASN1Result<Subject> {
    let to_be_signed = yasna::parse_der(certificate, elements)?.into_iter().next().unwrap_or_default();
    let fields = yasna::parse_der(&to_be_signed, elements)?;
    let has_version =
        fields.first().is_some_and(|first| is_tagged(first, Tag::context(0)).unwrap_or_default());
    let name = fields.get(4 + usize::from(has_version)).map_or(&[][..], Vec::as_slice);
    let mut subject = Subject::default();
    let mut attribute = |reader: BERReader| {
        reader.read_sequence(|pair| {
            let (kind, value) = (pair.next().read_oid()?, pair.next().read_tagged_der()?);
            let text = String::from_utf8(value.value().to_vec()).ok().filter(|text| !text.contains('\0'));
            match (kind.components().as_slice(), text) {
                (COMMON_NAME, text) => subject.common_name = text.unwrap_or_default(),
                (ORGANIZATION, text) => subject.organizations.extend(text),
                _ => {}
            }
            Ok(())
        })
    };
    // As BER, since some issuers do not sort a set.
    yasna::parse_ber(name, |name| name.read_sequence_of(|set| set.read_set_of(&mut attribute)))?;
    Ok(subject)
}

pub(crate) fn elements(sequence: BERReader) -> ASN1Result<Vec<Vec<u8>>> {
    sequence.collect_sequence_of(|element| element.read_der())
}

pub(crate) fn is_tagged(element: &[u8], tag: Tag) -> ASN1Result<bool> {
    Ok(yasna::parse_der(element, |reader| reader.read_tagged_der())?.tag() == tag)
}
