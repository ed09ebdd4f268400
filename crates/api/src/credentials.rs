//! How an agent or a user knows a hub, and proves itself to it.

mod kubeconfig;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwire_tls::{ClientConfig, Pem};

use self::kubeconfig::Kubeconfig;
use crate::Error;
use crate::kubectl::PortForward;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Enough for a kubeconfig of hundreds of clusters.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The files that the flags name. The hub's CA and our own credentials each come from their flags, or
/// else from the kubeconfig, or else from the pod's service account.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    /// `--hub-ca`
    pub ca: Option<PathBuf>,
    /// `--hub-token-file`
    pub token_file: Option<PathBuf>,
    /// `--hub-cert`
    pub cert: Option<PathBuf>,
    /// `--hub-key`
    pub key: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
}

/// What the files held at one time.
pub(crate) struct Access {
    pub(crate) tls: Arc<ClientConfig>,
    pub(crate) token: Option<String>,
    /// Taken in place of the hub's own address.
    pub(crate) through: Option<Arc<PortForward>>,
}

#[derive(Default)]
struct ClientAuth {
    token: Option<String>,
    certificate: Option<(Pem, Pem)>,
}

impl ClientAuth {
    fn trusting(self, ca: &Pem) -> Result<Access, Error> {
        Ok(Access {
            tls: podwire_tls::client_config(ca, self.certificate.as_ref())?,
            token: self.token,
            through: None,
        })
    }
}

impl Credentials {
    /// Blocks.
    pub(crate) fn load(&self) -> Result<Access, Error> {
        let has_auth = self.has_auth();
        let kubeconfig = self.kubeconfig.as_deref().filter(|_| !has_auth || self.ca.is_none());
        let kubeconfig = kubeconfig.map(Kubeconfig::read).transpose()?;
        let of_pod = |name| Some(Path::new(SERVICE_ACCOUNT).join(name)).filter(|path| path.exists());
        let ca = match (&self.ca, &kubeconfig) {
            (Some(path), _) => Pem::read(path)?,
            (None, Some(kubeconfig)) => kubeconfig.ca()?,
            (None, None) => Pem::read(&of_pod("ca.crt").ok_or_else(|| {
                problem("nothing vouches for the hub's certificate: give --hub-ca or --kubeconfig")
            })?)?,
        };
        let auth = match &kubeconfig {
            _ if has_auth => self.auth()?,
            Some(kubeconfig) => kubeconfig.auth()?,
            None => ClientAuth {
                token: of_pod("token").as_deref().map(read_token).transpose()?,
                certificate: None,
            },
        };
        auth.trusting(&ca)
    }

    /// With what kubectl gave, where no flag says otherwise. Blocks.
    pub(crate) fn load_with(&self, ca: Pem, kubeconfig: &str) -> Result<Access, Error> {
        let auth = if self.has_auth() {
            self.auth()
        } else {
            Kubeconfig::parse("the kubeconfig".as_ref(), kubeconfig)?.merged_auth()
        };
        auth?.trusting(&self.ca.as_deref().map_or(Ok(ca), Pem::read)?)
    }

    fn has_auth(&self) -> bool {
        self.token_file.is_some() || self.cert.is_some() || self.key.is_some()
    }

    pub(crate) async fn reload(&self) -> Result<Access, String> {
        let credentials = self.clone();
        let loaded = tokio::task::spawn_blocking(move || credentials.load()).await;
        loaded.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }

    fn auth(&self) -> Result<ClientAuth, Error> {
        let certificate = match (&self.cert, &self.key) {
            // A kubelet keeps both in one file.
            (Some(cert), key) => Some((Pem::read(cert)?, Pem::read(key.as_ref().unwrap_or(cert))?)),
            (None, Some(_)) => return Err(problem("--hub-key needs --hub-cert")),
            (None, None) => None,
        };
        Ok(ClientAuth { token: self.token_file.as_deref().map(read_token).transpose()?, certificate })
    }
}

fn read_token(path: &Path) -> Result<String, Error> {
    checked_token(&read_text(path)?, path)
}

fn checked_token(text: &str, from: &Path) -> Result<String, Error> {
    let token = text.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(problem(format!("{} holds no token: one is a single word of ASCII", from.display())));
    }
    Ok(token.to_owned())
}

fn read_text(path: &Path) -> Result<String, Error> {
    podwire_text::read(path, MAX_FILE_BYTES)
        .map_err(|cause| problem(format!("cannot read {}: {cause}", path.display())))
}

fn problem(text: impl Into<String>) -> Error {
    Error::Credentials(text.into())
}
