//! Accepts connections, and gives each a slot and a task.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::limits::{Admission, Pacer, Slots};
use crate::policy::Policy;
use crate::session::{Log, Session, Shared};
use crate::{Error, Owners, Settings, StatusHandle, Tokens, listen};

/// Accepting fails again at once while the process has no descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Bound sockets, whose clients wait until [`Server::serve`] runs.
pub struct Server {
    listeners: Vec<std::net::TcpListener>,
    addresses: Vec<SocketAddr>,
    shared: Arc<Shared>,
}

impl Server {
    /// Needs no runtime.
    pub fn bind(settings: Settings, tokens: Tokens) -> Result<Self, Error> {
        let Settings { listen, reply, rules, timeout, max_connections, max_per_source } = settings;
        for (is_zero, flag) in [
            (timeout.is_zero(), "--ident-timeout"),
            (max_connections == 0, "--ident-max-connections"),
            (max_per_source == 0, "--ident-max-per-source"),
        ] {
            if is_zero {
                return Err(Error(format!("{flag} is 0, so no query could be answered; raise it")));
            }
        }
        let listeners = listen::bind_all(&listen)?;
        let addresses: Vec<_> = listeners.iter().filter_map(|each| each.local_addr().ok()).collect();
        let shared = Shared {
            policy: Policy { reply, rules, tokens },
            timeout,
            slots: Mutex::new(Slots::new(max_connections, max_per_source)),
            pacer: Mutex::new(Pacer::new()),
            log: Mutex::new(Log::default()),
            status: StatusHandle::new(&addresses),
            started: Instant::now(),
        };
        Ok(Self { listeners, addresses, shared: Arc::new(shared) })
    }

    /// Where it listens, with the port that the kernel chose for a 0.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub fn status(&self) -> StatusHandle {
        self.shared.status.clone()
    }

    /// Answers until `shutdown`, and then closes every connection, which a client reads as `UNKNOWN-ERROR`.
    pub async fn serve(self, owners: Arc<impl Owners>, shutdown: impl Future) {
        let mut acceptors = JoinSet::new();
        for listener in self.listeners {
            match TcpListener::from_std(listener) {
                Ok(listener) => drop(acceptors.spawn(accept(listener, self.shared.clone(), owners.clone()))),
                Err(cause) => self.shared.status.update(|now| now.cannot_accept = Some(cause.to_string())),
            }
        }
        shutdown.await;
        acceptors.shutdown().await;
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>, owners: Arc<impl Owners>) {
    let mut sessions = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while sessions.try_join_next().is_some() {}
        let (stream, asker) = match accepted {
            Ok(accepted) => accepted,
            Err(cause) if cause.kind() == std::io::ErrorKind::ConnectionAborted => continue,
            Err(cause) => {
                shared.status.update(|counters| counters.cannot_accept = Some(cause.to_string()));
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let Ok(dialled) = stream.local_addr() else { continue };
        let (holder, evicted) = oneshot::channel();
        let admission = shared.slots.lock().admit(asker.ip().into(), holder);
        shared.status.update(|counters| {
            counters.cannot_accept = None;
            counters.evicted += u64::from(matches!(admission, Admission::Replaced(_)));
            counters.refused += u64::from(admission == Admission::Refused);
        });
        if let Admission::Admitted(slot) | Admission::Replaced(slot) = admission {
            let (ours, theirs) = (dialled.ip().to_canonical(), asker.ip().to_canonical());
            let session = Session { shared: shared.clone(), slot, ours, theirs };
            sessions.spawn(session.run(stream, evicted, owners.clone()));
        }
        // In a burst, a connection whose query has come gets to show that it is not idle.
        tokio::task::yield_now().await;
    }
}
