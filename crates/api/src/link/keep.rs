//! Keeps a link to every address of every hub.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use podwire_http::{Backoff, jittered};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::dial::Dialler;
use super::hubs::{Hubs, Slot};
use crate::server::Routes;
use crate::{Backend, Credentials, HubUrl};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A node is a gap in every answer while it waits, so this is short.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// How soon a new replica behind a name is found.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(10);

/// The links of an agent. Nothing is dialled until they are served.
#[derive(Debug)]
pub struct Links {
    pub(super) hubs: Hubs,
    pub(super) urls: Vec<HubUrl>,
    pub(super) node: String,
    pub(super) credentials: Credentials,
}

impl Links {
    /// Keeps every link up, and answers the hubs from `backend`, until `shutdown`.
    pub async fn serve(self, backend: Arc<impl Backend>, shutdown: impl Future) {
        let Self { hubs, urls, node, credentials } = self;
        let dialler = Arc::new(Dialler { node, credentials, routes: Arc::new(Routes::new(backend)) });
        let mut tasks = JoinSet::new();
        for url in urls {
            tasks.spawn(keep_name(dialler.clone(), hubs.clone(), url));
        }
        shutdown.await;
        tasks.shutdown().await;
    }
}

async fn keep_name(dialler: Arc<Dialler<impl Backend>>, hubs: Hubs, url: HubUrl) {
    let mut kept = HashMap::<SocketAddr, (Arc<Slot>, AbortHandle)>::new();
    let (mut tasks, mut backoff) = (JoinSet::new(), Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
    loop {
        match url.resolve().await {
            Ok(addresses) => {
                // A replica that has left the name may still be answering someone.
                let gone =
                    kept.extract_if(|address, (slot, _)| !addresses.contains(address) && !slot.is_up());
                gone.for_each(|(_, (_, task))| task.abort());
                for address in addresses {
                    kept.entry(address).or_insert_with(|| {
                        let slot = Arc::new(Slot::new(address));
                        (slot.clone(), tasks.spawn(keep_address(dialler.clone(), url.clone(), slot)))
                    });
                }
                hubs.set_slots(&url, Ok(kept.values().map(|(slot, _)| slot.clone()).collect()));
            }
            Err(cause) if kept.is_empty() => hubs.set_slots(&url, Err(cause)),
            Err(cause) => tracing::debug!(hub = %url, %cause, "cannot resolve; its known addresses stay"),
        }
        while tasks.try_join_next().is_some() {}
        sleep(if kept.is_empty() { backoff.pause() } else { jittered(RESOLVE_INTERVAL) }).await;
    }
}

async fn keep_address(dialler: Arc<Dialler<impl Backend>>, url: HubUrl, slot: Arc<Slot>) {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        let began = Instant::now();
        let Err(cause) = dialler.run(&url, slot.address, &slot).await;
        if slot.was_up() && began.elapsed() > LONGEST_PAUSE {
            backoff.reset();
        }
        if slot.set_down(&cause) {
            tracing::warn!(hub = %url, address = %slot.address, "no link: {cause}");
        }
        sleep(backoff.pause()).await;
    }
}
