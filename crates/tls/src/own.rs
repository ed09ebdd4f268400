//! A server's certificate that comes from no file.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::{Error, Pem};

const DAY: Duration = Duration::from_secs(86_400);
const LIFETIME_DAYS: u32 = 3650;

/// A new certificate, its key and its CA, as PEM. The CA's key is gone, so it vouches for nothing else.
pub struct Issued {
    pub ca: String,
    pub cert: String,
    pub key: String,
}

impl Issued {
    pub fn for_server(name: &str) -> Result<Self, Error> {
        let now = SystemTime::now();
        let params = |common_name: &str, names: Vec<String>| {
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, common_name);
            // Other machines' clocks may be behind.
            (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * LIFETIME_DAYS).into());
            Ok::<_, rcgen::Error>(params)
        };
        let issue = || {
            let mut ca = params("podwire", Vec::new())?;
            (ca.is_ca, ca.key_usages) =
                (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
            let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
            let (mut own, key) = (params("podwire hub", vec![name.to_owned()])?, KeyPair::generate()?);
            own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            own.use_authority_key_identifier_extension = true;
            Ok(Self { cert: own.signed_by(&key, &ca)?.pem(), ca: ca.pem(), key: key.serialize_pem() })
        };
        issue().map_err(|cause: rcgen::Error| Error { name: name.to_owned(), problem: cause.to_string() })
    }
}

/// 128 bits in hex. `None` if the system has no random numbers.
pub fn random_token() -> Option<String> {
    let mut bytes = [0; 16];
    crate::provider().secure_random.fill(&mut bytes).ok()?;
    Some(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// A certificate that can be replaced while it is served. Until there is one, handshakes fail.
#[derive(Debug, Default)]
pub struct Replaceable(Mutex<Option<Arc<CertifiedKey>>>);

impl Replaceable {
    pub fn set(&self, chain: &Pem, key: &Pem) -> Result<(), Error> {
        *self.0.lock() = Some(chain.with_key(key)?.into());
        Ok(())
    }

    /// As [`server_config`](crate::server_config).
    pub fn server_config(self: Arc<Self>) -> Result<Arc<ServerConfig>, Error> {
        crate::config::serving(self)
    }
}

impl ResolvesServerCert for Replaceable {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }
}
