//! Certificates and keys as text.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::{Error, provider};

/// Several times a system's whole bundle of roots.
const MAX_BYTES: u64 = 1 << 20;

/// PEM text, and what errors call it. It may be a key, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Pem {
    name: String,
    text: Vec<u8>,
}

impl Pem {
    pub fn new(name: impl Display, text: &[u8]) -> Self {
        let (text, _) = podwire_text::decode_lossy(text);
        // Text that was pasted from YAML keeps its indentation.
        let lines: Vec<_> = text.lines().map(str::trim).collect();
        Self { name: name.to_string(), text: lines.join("\n").into() }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        match File::open(path).and_then(|file| podwire_text::read_bytes(file, MAX_BYTES)) {
            Ok(bytes) => Ok(Self::new(name, &bytes)),
            Err(cause) => Err(Error { name, problem: format!("{cause}; give a PEM file") }),
        }
    }

    pub(crate) fn roots(&self) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        self.certificates()?.into_iter().try_for_each(|root| roots.add(root)).map_err(|e| self.error(e))?;
        Ok(roots)
    }

    pub(crate) fn with_key(&self, key: &Self) -> Result<CertifiedKey, Error> {
        let chain = self.certificates()?;
        let secret = PrivateKeyDer::from_pem_slice(&key.text)
            .map_err(|_| key.error("it holds no private key; give one as PEM, with no passphrase"))?;
        CertifiedKey::from_der(chain, secret, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => key.error(format!("it is not the key of {}", self.name)),
            rustls::Error::InvalidCertificate(cause) => {
                let cause = cause.to_string();
                let cause =
                    if cause.contains("UnsupportedCertVersion") { "it has no extensions" } else { &cause };
                self.error(format!("{cause}; give an X.509 v3 certificate"))
            }
            other => key.error(other),
        })
    }

    pub(crate) fn error(&self, problem: impl Display) -> Error {
        Error { name: self.name.clone(), problem: problem.to_string() }
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.text).collect();
        found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
            self.error("it holds no whole certificate; give PEM, from BEGIN CERTIFICATE to END CERTIFICATE")
        })
    }
}
