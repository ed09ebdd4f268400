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

impl<C: Cluster> Hub<C> {
    /// `credential` has been admitted for `node`. The error is why the link ended.
    pub(super) async fn hold_link(
        &self,
        upgrade: OnUpgrade,
        node: &str,
        source: IpAddr,
        credential: Credential,
    ) -> Result<Infallible, String> {
        let (client, asks) = accept_link(upgrade).await?;
        let held = self
            .agents
            .add(Agent { node: node.into(), client, source })
            .ok_or("too many nodes are linked")?;
        tracing::info!(%node, %source, "linked");
        let credential = Mutex::new(credential);
        tokio::select! {
            ended = self.answer_asks(asks, node, &credential) => ended,
            ended = self.keep_checking(node, &credential) => ended,
            _ = held => Err("newer links of the node took its place".to_owned()),
        }
    }

    async fn answer_asks(
        &self,
        mut asks: Asks,
        node: &str,
        credential: &Mutex<Credential>,
    ) -> Result<Infallible, String> {
        loop {
            match asks.next().await? {
                Ask::LookUp(lookups) if lookups.far_ends.len().max(lookups.pods.len()) > Hubs::MAX_BATCH => {
                    asks.reply(Err(format!("a batch holds at most {} look-ups", Hubs::MAX_BATCH))).await?;
                }
                Ask::LookUp(lookups) => asks.reply(Ok(self.cluster.look_up(node, &lookups))).await?,
                Ask::Token(token) => *credential.lock() = Credential::Token(token),
            }
        }
    }

    async fn keep_checking(&self, node: &str, credential: &Mutex<Credential>) -> Result<Infallible, String> {
        loop {
            sleep(jittered(self.timing.recheck_interval)).await;
            let latest = credential.lock().clone();
            // Boxed, or every link would hold its room between checks.
            match Box::pin(access::admit(&*self.cluster, &latest, node)).await {
                // An outage of the API server must not cut off every node as well.
                Err(refused) if refused.status != StatusCode::SERVICE_UNAVAILABLE => {
                    return Err(refused.reason);
                }
                _ => {}
            }
        }
    }
}
