//! Who a client's certificate says that it is.

use std::sync::Arc;

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

use crate::{Error, Pem, provider};

/// The CAs that vouch for clients.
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
            ) => "is not from a trusted CA".to_owned(),
            other => format!("is not valid: {other}"),
        })?;
        let (_, own) = X509Certificate::from_der(own).map_err(|cause| format!("is not valid: {cause}"))?;
        let subject = Some(Subject::of(&own)).filter(|subject| !subject.common_name.is_empty());
        subject.ok_or_else(|| "has no common name".to_owned())
    }
}

impl Subject {
    /// Of several common names the last counts, as it does for Kubernetes.
    pub(crate) fn of(certificate: &X509Certificate) -> Self {
        let text = |attribute: &AttributeTypeAndValue| {
            str::from_utf8(attribute.as_slice()).ok().filter(|text| !text.contains('\0')).map(str::to_owned)
        };
        let name = certificate.subject();
        Self {
            common_name: name.iter_common_name().last().and_then(text).unwrap_or_default(),
            organizations: name.iter_organization().filter_map(text).collect(),
        }
    }
}
