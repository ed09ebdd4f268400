//! TLS that checks its peer in the handshake, and takes every file as it is at that moment.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedCipherSuite};

use crate::config::unsupported;
use crate::{Error, Pem, Reloading, provider};

/// The files of a certificate and of its key.
#[derive(Clone, Debug)]
pub struct KeyPair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// What a server agrees to.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub only_tls13: bool,
    /// IANA's names. They limit TLS 1.2 alone, and an empty list does not.
    pub suites: Vec<String>,
}

pub struct Acceptor {
    own: Arc<Reloading<CertifiedKey, 2>>,
    clients: Option<Reloading<Arc<dyn ClientCertVerifier>, 1>>,
    provider: Arc<CryptoProvider>,
}

pub struct Connector {
    roots: Reloading<RootCertStore, 1>,
    own: Option<Reloading<CertifiedKey, 2>>,
    provider: Arc<CryptoProvider>,
}

impl Policy {
    pub fn allows_tls12(&self) -> bool {
        self.provider().cipher_suites.iter().any(|suite| suite.tls13().is_none())
    }

    fn provider(&self) -> CryptoProvider {
        let name = |suite: &SupportedCipherSuite| suite.suite().as_str().unwrap_or_default();
        let is_listed = |suite: &_| self.suites.is_empty() || self.suites.iter().any(|it| it == name(suite));
        let mut provider = Arc::unwrap_or_clone(provider());
        provider
            .cipher_suites
            .retain(|suite| suite.tls13().is_some() || !self.only_tls13 && is_listed(suite));
        // As Go orders them. It is the fastest where the processor knows AES.
        provider.cipher_suites.sort_by_key(|suite| !name(suite).contains("AES_128"));
        provider
    }
}

impl Acceptor {
    /// With a `client_ca`, a client must show a certificate from it.
    pub fn new(own: &KeyPair, client_ca: Option<&Path>, policy: &Policy) -> Result<Self, Error> {
        let verifier = |[ca]: &[Pem; 1]| {
            let verifier = WebPkiClientVerifier::builder_with_provider(ca.roots()?.into(), provider());
            verifier.build().map_err(|error| ca.error(error))
        };
        let clients = client_ca.map(|path| Reloading::new([path.into()], verifier)).transpose()?;
        Ok(Self { own: own.follow()?.into(), clients, provider: policy.provider().into() })
    }

    /// For one connection. No session is resumed, since that would outlive a change of CA.
    pub fn config(&self, protocols: &[&str]) -> Result<Arc<ServerConfig>, Error> {
        let clients = self.clients.as_ref().map(|verifier| Arc::clone(&*verifier.get()));
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(unsupported)?
            .with_client_cert_verifier(clients.unwrap_or_else(WebPkiClientVerifier::no_client_auth))
            .with_cert_resolver(self.own.clone());
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Ok(config.into())
    }
}

impl Connector {
    pub fn new(ca: &Path, own: Option<&KeyPair>) -> Result<Self, Error> {
        Ok(Self {
            roots: Reloading::new([ca.into()], |[ca]| ca.roots())?,
            own: own.map(KeyPair::follow).transpose()?,
            provider: Policy::default().provider().into(),
        })
    }

    /// For one connection.
    pub fn config(&self, protocols: &[&str]) -> Result<Arc<ClientConfig>, Error> {
        let config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(unsupported)?
            .with_root_certificates(self.roots.get());
        let mut config = match &self.own {
            Some(own) => config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.get()))),
            None => config.with_no_client_auth(),
        };
        config.resumption = rustls::client::Resumption::disabled();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Ok(config.into())
    }
}

impl KeyPair {
    fn follow(&self) -> Result<Reloading<CertifiedKey, 2>, Error> {
        Reloading::new([self.certificate.clone(), self.key.clone()], |[chain, key]| chain.with_key(key))
    }
}
