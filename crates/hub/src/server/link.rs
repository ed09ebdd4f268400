//! The life of one link: its look-ups, and the checks of its credential.

use std::convert::Infallible;
use std::net::IpAddr;

use http::StatusCode;
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use podwire_api::Hubs;
use podwire_api::serving::{Ask, Asks, accept_link};
use podwire_http::jittered;
use tokio::time::sleep;

use crate::agents::Agent;
use crate::{Cluster, Credential, Hub, access};

/// An agent whose credential has been admitted for its node.
pub(super) struct Link<'a, C> {
    hub: &'a Hub<C>,
    node: &'a str,
    credential: Mutex<Credential>,
}

impl<'a, C: Cluster> Link<'a, C> {
    pub(super) fn new(hub: &'a Hub<C>, node: &'a str, credential: Credential) -> Self {
        Self { hub, node, credential: Mutex::new(credential) }
    }

    /// The error is why the link ended.
    pub(super) async fn hold(&self, upgrade: OnUpgrade, source: IpAddr) -> Result<Infallible, String> {
        let (client, asks) = accept_link(upgrade).await?;
        let agent = Agent::linked(self.node, client, source);
        let held = self.hub.agents.add(agent).ok_or("too many nodes are linked")?;
        tracing::info!(node = %self.node, %source, "linked");
        tokio::select! {
            ended = self.answer_asks(asks) => ended,
            ended = self.keep_checking() => ended,
            _ = held => Err("newer links of the node took its place".to_owned()),
        }
    }

    async fn answer_asks(&self, mut asks: Asks) -> Result<Infallible, String> {
        loop {
            match asks.next().await? {
                Ask::LookUp(lookups) if lookups.far_ends.len().max(lookups.pods.len()) > Hubs::MAX_BATCH => {
                    asks.reply(Err(format!("a batch holds at most {} look-ups", Hubs::MAX_BATCH))).await?;
                }
                Ask::LookUp(lookups) => asks.reply(Ok(self.hub.cluster.look_up(self.node, &lookups))).await?,
                Ask::Token(token) => *self.credential.lock() = Credential::Token(token),
            }
        }
    }

    async fn keep_checking(&self) -> Result<Infallible, String> {
        loop {
            sleep(jittered(self.hub.timing.recheck_interval)).await;
            let latest = self.credential.lock().clone();
            // Boxed, or every link would hold its room between checks.
            match Box::pin(access::admit(&*self.hub.cluster, &latest, self.node)).await {
                // An outage of the API server must not cut off every node as well.
                Err(refused) if refused.status != StatusCode::SERVICE_UNAVAILABLE => {
                    return Err(refused.reason);
                }
                _ => {}
            }
        }
    }
}
