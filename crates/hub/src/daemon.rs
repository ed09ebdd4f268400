//! The hub as a process.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use podwire_api::serving::Site;
use podwire_bucket::{Bucket, BucketUrl};
use podwire_clickhouse::Archive;
use podwire_kube::{Api, ObjectName};
use podwire_model::{NamedRange, Selector};
use podwire_tls::ServerConfig;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::kubernetes::Kubernetes;
use crate::standalone::read_client_ca;
use crate::{Cluster, Server, Standalone, Timing, TlsSecret};

/// Set in every pod.
const IN_A_POD: &str = "KUBERNETES_SERVICE_HOST";
/// A resolver's thread may be stuck, and is not worth waiting for.
const STOP_TIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub certificate: Certificate,
    pub metrics_secret: Option<ObjectName>,
    pub viewers_bindings: Vec<ObjectName>,
    pub roster: ObjectName,
    pub agent_nodes: Vec<Selector>,
    pub kubeconfig: Option<PathBuf>,
    pub client_ca: Option<PathBuf>,
    pub ranges: Vec<NamedRange>,
    pub timing: Timing,
    pub clickhouse: Option<podwire_clickhouse::Settings>,
    pub bucket: Option<BucketUrl>,
    pub site: Option<Arc<dyn Site>>,
}

#[derive(Debug)]
pub enum Certificate {
    Files { cert: PathBuf, key: PathBuf },
    Secret(TlsSecret),
}

/// Why a hub cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("nothing can tell who a client is: give --kubeconfig, or outside Kubernetes --client-ca")]
    NoAuthority,
    #[error("--tls-secret, --metrics-secret and --viewers-binding need a cluster: give --kubeconfig")]
    NoCluster,
    #[error(transparent)]
    Tls(#[from] podwire_tls::Error),
    #[error(transparent)]
    Kubernetes(#[from] podwire_kube::Error),
    #[error(transparent)]
    Past(#[from] podwire_clickhouse::Failure),
    #[error("cannot listen at {0}: {1}; choose another --listen")]
    Listen(SocketAddr, io::Error),
    #[error("cannot start: {0}")]
    Runtime(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT.
pub fn run(config: Config) -> Result<(), Error> {
    // Each link is a descriptor, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let kubeconfig = config.kubeconfig.as_deref();
        let is_in_a_cluster = kubeconfig.is_some() || std::env::var_os(IN_A_POD).is_some();
        let api = if is_in_a_cluster { Some(Api::connect(kubeconfig).await?) } else { None };
        let tls = match (&config.certificate, &api) {
            (_, None) if config.metrics_secret.is_some() || !config.viewers_bindings.is_empty() => {
                return Err(Error::NoCluster);
            }
            (_, None) if config.client_ca.is_none() => return Err(Error::NoAuthority),
            (Certificate::Files { cert, key }, _) => podwire_tls::server_config(cert, key)?,
            (Certificate::Secret(secret), api) => {
                secret.clone().serve(api.clone().ok_or(Error::NoCluster)?).await?
            }
        };
        let Some(api) = api else {
            let client_ca = config.client_ca.as_deref().ok_or(Error::NoAuthority)?;
            return serve(&config, tls, Standalone::new(client_ca, config.ranges.clone())?).await;
        };
        if let Some(secret) = &config.metrics_secret {
            tokio::spawn(crate::secrets::keep_token(api.clone(), secret.clone()));
        }
        if !config.viewers_bindings.is_empty() {
            tokio::spawn(podwire_kube::keep_viewers(api.clone(), config.viewers_bindings.clone()));
        }
        let extra_ca = config.client_ca.as_deref().map(read_client_ca).transpose()?;
        serve(&config, tls, Kubernetes::watch(api, extra_ca, &config)).await
    });
    runtime.shutdown_timeout(STOP_TIME);
    result
}

async fn serve(config: &Config, tls: Arc<ServerConfig>, cluster: impl Cluster) -> Result<(), Error> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let server = Server::bind(config.listen, tls).map_err(|cause| Error::Listen(config.listen, cause))?;
    let server = server.with_archive(config.clickhouse.clone().map(Archive::new).transpose()?);
    let server = server.with_bucket(config.bucket.as_ref().map(Bucket::open).transpose()?);
    let server = server.with_site(config.site.clone());
    tracing::info!("listening at {}", server.address()?);
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    };
    server.serve(Arc::new(cluster), config.timing, stop).await;
    Ok(())
}
