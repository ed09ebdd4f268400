//! From a connection to its pod.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use podwire_kernel::conntrack;
use podwire_model::{Identity, Proto, Tuple};
use tokio::time::{Instant, sleep, timeout};

use crate::pods::Pods;
use crate::sighting::Sighting;
use crate::table::Table;
use crate::{Config, Error, ErrorKind, Pod, Protocol};

/// Watching an entry's seconds tick, or not, dates its latest packet to within one pause.
const WATCH: Duration = Duration::from_millis(1200);
const WATCH_PAUSE: Duration = Duration::from_millis(40);

/// Resolves connections to pods. Keep one, and share it between tasks.
///
/// Until it is dropped it holds a thread, and lists the runtime's pods every 2 s.
pub struct Resolver {
    table: Table,
    pods: Pods,
}

impl Resolver {
    /// Checks that conntrack can be read, and takes a first look at the pods.
    ///
    /// A runtime that is down is no error here, and one that hangs delays this by 2 s.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ConntrackUnavailable`], or [`ErrorKind::DeadlinePassed`] after `deadline`.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime that has I/O and time enabled.
    pub async fn open(config: Config, deadline: Duration) -> Result<Self, Error> {
        let open = async {
            let is_file = config.conntrack_file.is_some();
            let table = Table::open(config.conntrack_file)?;
            if is_file {
                let nowhere = (Ipv4Addr::UNSPECIFIED.into(), 0);
                table.find(Tuple::new(Proto::TCP, nowhere, nowhere)).await?;
            }
            Ok(Self { table, pods: Pods::watch(config.cri_socket).await })
        };
        timeout(deadline, open).await.map_err(|_| late("conntrack or the runtime", deadline))?
    }

    /// The pod behind `ours`, in the live connection that `theirs` has with it, whichever side began that.
    ///
    /// Both ends are as the far side saw them. A mapped IPv4 address counts as IPv4.
    ///
    /// No answer is cached. Each call that finds a connection waits for a new listing of the pods. Calls
    /// share listings, which are 200 ms apart, so make many at once rather than one after another. The
    /// future may be dropped at any point.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`], and [`ErrorKind::DeadlinePassed`] after `deadline`.
    pub async fn resolve(
        &self,
        protocol: Protocol,
        ours: SocketAddr,
        theirs: SocketAddr,
        deadline: Duration,
    ) -> Result<Pod, Error> {
        let proto = match protocol {
            Protocol::Tcp => Proto::TCP,
            Protocol::Udp => Proto::UDP,
        };
        let inbound = Tuple::new(proto, (theirs.ip(), theirs.port()), (ours.ip(), ours.port()));
        let mut awaited = "conntrack";
        let resolve = async {
            let sighting = self.live(inbound).await?;
            let address = sighting.inner_end(inbound);
            awaited = "the runtime";
            let pod = self.pods.holder(address.ip()).await?;
            awaited = "a sign of the connection's age";
            self.check_age(inbound, &sighting, &pod).await?;
            let text = |field: &Option<String>| field.clone().unwrap_or_default();
            Ok(Pod { namespace: text(&pod.namespace), name: text(&pod.name), uid: text(&pod.uid), address })
        };
        let resolved = timeout(deadline, resolve).await;
        resolved.map_err(|_| late(awaited, deadline))?
    }

    async fn live(&self, inbound: Tuple) -> Result<Sighting, Error> {
        let found = self.table.find(inbound).await?;
        found.filter(|sighting| !sighting.entry.progress.closed).ok_or_else(|| no_connection(inbound))
    }

    /// Fails unless the connection is `pod`'s own, and not that of an earlier holder of its address.
    async fn check_age(&self, inbound: Tuple, first: &Sighting, pod: &Identity) -> Result<(), Error> {
        let ip = first.inner_end(inbound).ip();
        if let Some(began) = first.began() {
            let older = || format!("the connection is older than the pod that now holds {ip}");
            let is_its_own = self.pods.held(pod, ip, began);
            return is_its_own.then_some(()).ok_or_else(|| Error::new(ErrorKind::NoPod, older()));
        }
        let (timeouts, until) = (conntrack::timeouts(), Instant::now() + WATCH);
        let mut latest = first.clone();
        while !self.pods.held(pod, ip, latest.active_since(first, timeouts)) {
            if Instant::now() >= until {
                let message = format!(
                    "the connection may be older than the pod that now holds {ip}; \
                     with net.netfilter.nf_conntrack_timestamp=1, netlink can tell"
                );
                return Err(Error::new(ErrorKind::Unsure, message));
            }
            sleep(WATCH_PAUSE).await;
            latest = self.live(inbound).await?;
            if !first.entry.continues_in(&latest.entry) {
                return Err(no_connection(inbound));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolver").finish_non_exhaustive()
    }
}

fn no_connection(Tuple { src, dst, proto }: Tuple) -> Error {
    Error::new(ErrorKind::NoConnection, format!("{dst} has no live {proto} connection with {src}"))
}

fn late(awaited: &str, deadline: Duration) -> Error {
    Error::new(
        ErrorKind::DeadlinePassed,
        format!("the deadline of {deadline:?} passed in waiting for {awaited}"),
    )
}
