//! `podwire tunnel agent`.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use podwire_kube::Api;
use podwire_tls::{Connector, KeyPair, ServerName};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::driver::{Driver, MAX_BLOCKING_THREADS};
use super::proxy::Proxy;
use super::sockets::Secured;
use super::{Common, Error, leases, tokens};
use crate::agent::{Agent, AgentRules, DIAL_TIMEOUT, Job};
use crate::metrics::Metrics;
use crate::net::describe;
use crate::relay::Side;
use crate::wire::identifiers::Identifiers;
use crate::wire::split_address;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a server's name, its addresses and the handshake together.
const REACH_TIMEOUT: Duration = Duration::from_secs(20);
/// Some threads stay free for the API server's name.
const MAX_LOOKUPS: usize = MAX_BLOCKING_THREADS - 8;
const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Debug)]
pub struct AgentConfig {
    pub rules: AgentRules,
    pub common: Common,
    pub ca: PathBuf,
    pub own: Option<KeyPair>,
    pub token: Option<PathBuf>,
    /// ALPN names to offer before `h2`.
    pub protocols: Vec<String>,
    /// The namespace and the label selector of the servers' Leases, if they are counted.
    pub leases: Option<(String, String)>,
}

/// What the jobs share.
struct JobContext {
    servers: Vec<(String, Option<Proxy>)>,
    tls: Connector,
    token: Option<PathBuf>,
    protocols: Vec<String>,
    lookups: Arc<Semaphore>,
}

/// Drains on the first SIGTERM or SIGINT, and returns on the second.
pub fn run_agent(config: AgentConfig) -> Result<(), Error> {
    let AgentConfig { rules, common, ca, own, token, protocols, leases } = config;
    check_identifiers(&rules.identifiers)
        .map_err(|it| Error::Setting(format!("--agent-identifiers: {it}")))?;
    token.as_deref().map(tokens::read).transpose().map_err(Error::Setting)?;
    let (tls, lookups) = (Connector::new(&ca, own.as_ref())?, Semaphore::new(MAX_LOOKUPS).into());
    let with_proxy =
        |server: &String| Ok((server.clone(), Proxy::of(server, |name| std::env::var(name).ok())?));
    let servers = rules.servers.iter().map(with_proxy).collect::<Result<_, _>>().map_err(Error::Setting)?;
    let context = Arc::new(JobContext { servers, tls, token, protocols, lookups });
    let (id, servers) = (rules.id.clone(), rules.servers.join(","));
    let agent = Agent::new(rules, std::time::Instant::now());
    let mut driver = Driver::new(Side::Agent, agent, Metrics::new(Side::Agent, &[]), &common)?;
    if let Some((namespace, selector)) = leases {
        let api = driver.runtime.block_on(Api::connect(common.kubeconfig.as_deref()))?;
        count_leases(
            &driver,
            leases::observed(api, &namespace, &selector, Side::Agent, &driver.relay.metrics),
        );
    }
    tracing::info!(%id, servers, "the agent has started");
    for (server, proxy) in &context.servers {
        if let Some(Proxy { host, port, .. }) = proxy {
            tracing::info!(server, host, port, "a server is reached through HTTPS_PROXY");
        }
    }
    let mut is_draining = false;
    while driver.signals < 2 {
        driver.wait(None)?;
        if driver.signals > 0 && !std::mem::replace(&mut is_draining, true) {
            tracing::info!("draining; a second signal stops the agent");
            driver.role.drain(&mut driver.relay);
        }
        driver.work();
        for job in std::mem::take(&mut driver.role.jobs) {
            run_job(&driver, context.clone(), job);
        }
    }
    driver.disconnect("the agent has stopped");
    driver.finish().shutdown_background();
    Ok(())
}

fn check_identifiers(query: &str) -> Result<(), String> {
    let identifiers = Identifiers::parse(query)?;
    for range in identifiers.bad_ranges {
        tracing::warn!(
            "--agent-identifiers: {range:?} is not a range such as 10.244.1.0/24, and will match nothing"
        );
    }
    match identifiers.unknown_keys.first() {
        Some(key) => Err(format!("unknown key {key:?}; use ipv4, ipv6, host, cidr or default-route")),
        None => Ok(()),
    }
}

fn count_leases(driver: &Driver<Agent>, leases: podwire_kube::Leases) {
    let ((sender, mut counts), remote) = (watch::channel(0), driver.remote.clone());
    driver.runtime.spawn(async move { leases.count(|count| _ = sender.send(count)).await });
    driver.runtime.spawn(async move {
        while counts.changed().await.is_ok() {
            let count = *counts.borrow_and_update();
            remote.run(move |driver| driver.role.set_leases(count)).await;
        }
    });
}

fn run_job(driver: &Driver<Agent>, context: Arc<JobContext>, job: Job) {
    let remote = driver.remote.clone();
    match job {
        Job::Reach(address) => driver.handshakes.spawn(async move {
            let (server, proxy) = &context.servers[address];
            let outcome = timeout(REACH_TIMEOUT, context.reach(server, proxy.as_ref())).await;
            let outcome = outcome.unwrap_or_else(|_| Err("no TLS handshake within 20 s".to_owned()));
            let report = move |Driver { role, relay, .. }: &mut Driver<Agent>| {
                let adopt =
                    |(secured, token)| Ok((relay.net.adopt_tls(secured).map_err(|it| describe(&it))?, token));
                let outcome = outcome.and_then(adopt);
                role.reached(relay, address, outcome);
            };
            remote.run(report).await;
        }),
        Job::Resolve(id, name) => driver.runtime.spawn(async move {
            if let Ok(outcome) = timeout(DIAL_TIMEOUT, context.resolve(name.clone())).await {
                let outcome = outcome.map_err(|error| describe_lookup(&error));
                remote.run(move |driver| driver.role.resolved(&mut driver.relay, id, &name, outcome)).await;
            }
        }),
    };
}

impl JobContext {
    async fn reach(&self, server: &str, proxy: Option<&Proxy>) -> Result<(Secured, Option<String>), String> {
        let (host, port) = split_address(server).ok_or("that is not HOST:PORT")?;
        let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
        let protocols: Vec<_> = self.protocols.iter().map(String::as_str).chain(["h2"]).collect();
        let tls = tokio_rustls::TlsConnector::from(self.tls.config(&protocols).map_err(|it| it.to_string())?);
        let stream = match proxy {
            Some(proxy) => (connect_through(proxy, server).await)
                .map_err(|problem| format!("the proxy {}, port {}: {problem}", proxy.host, proxy.port))?,
            None => connect(host, port).await?,
        };
        let (stream, connection) = tls.connect(name, stream).await.map_err(|it| describe(&it))?.into_inner();
        if connection.alpn_protocol() != Some(b"h2") {
            return Err("the server did not agree to HTTP/2; is that its --agent-port?".to_owned());
        }
        let socket = stream.into_std().map_err(|error| describe(&error))?;
        Ok((
            Secured { socket, connection: connection.into() },
            self.token.as_deref().map(tokens::read).transpose()?,
        ))
    }

    async fn resolve(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let place = self.lookups.clone().acquire_owned().await;
        let lookup = tokio::task::spawn_blocking(move || {
            let _place = place;
            Ok((name, 0).to_socket_addrs()?.take(MAX_ADDRESSES).map(|address| address.ip()).collect())
        });
        lookup.await?
    }
}

/// The server's name is left to the proxy, which may be alone in knowing it.
async fn connect_through(proxy: &Proxy, server: &str) -> Result<TcpStream, String> {
    let mut stream = connect(&proxy.host, proxy.port).await?;
    proxy.ask(&mut stream, server).await.map(|()| stream)
}

async fn connect(host: &str, port: u16) -> Result<TcpStream, String> {
    let found = tokio::net::lookup_host((host, port)).await;
    let mut addresses: Vec<SocketAddr> = found.map_err(|error| describe_lookup(&error))?.collect();
    // A name with an address for each server must lead to all of them in time.
    fastrand::shuffle(&mut addresses);
    let mut problem = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                return stream.set_nodelay(true).map(|()| stream).map_err(|error| describe(&error));
            }
            Ok(Err(error)) => problem = error,
            Err(elapsed) => problem = elapsed.into(),
        }
    }
    Err(describe(&problem))
}

fn describe_lookup(error: &io::Error) -> String {
    let text = describe(error);
    match text.trim_start_matches("failed to lookup address information: ") {
        "Name or service not known" | "Name does not resolve" => "no such host".to_owned(),
        other => other.to_owned(),
    }
}
