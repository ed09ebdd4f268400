//! A follower lasts for as long as its user may see it. While it has no valid credential, it is paused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::request::Parts;
use parking_lot::Mutex;
use podwire_api::Event;
use podwire_api::serving::{
    REPLAY_HEADER, RESUME_HEADER, Refused, Response, Writer, asked_replay, channel, stream,
};
use podwire_model::{Filter, Scope, Timestamp};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Routes;
use crate::{Cluster, Credential, Hub, access};

/// A paused follower keeps its turn, so this is no longer than a login plugin needs.
const PAUSE_TIME: Duration = Duration::from_secs(30);

/// Who follows what.
#[derive(Clone)]
pub(super) struct Subscription {
    pub(super) user: String,
    pub(super) filter: Filter,
    pub(super) scope: Scope,
}

type Resumption = oneshot::Sender<(Writer, Credential)>;

/// By their keys. There are no more of them than there are turns.
#[derive(Default)]
pub(super) struct Paused(Mutex<HashMap<String, (Subscription, Resumption)>>);

impl<C: Cluster> Routes<C> {
    pub(super) async fn follow(
        self: &Arc<Self>,
        request: &Parts,
        asked: Subscription,
        mut credential: Credential,
        arrived: Timestamp,
    ) -> Result<Response, Refused> {
        let (mut writer, lines) = channel();
        let mut response = stream(lines);
        if let Some(key) = request.headers.get(RESUME_HEADER)
            && let Some(resumption) = self.paused.take(key.to_str().unwrap_or_default(), &asked)
        {
            match resumption.send((writer, credential)) {
                Ok(()) => {
                    response.headers_mut().insert(RESUME_HEADER, key.clone());
                    return Ok(response);
                }
                Err(unsent) => (writer, credential) = unsent,
            }
        }
        let (turn, routes) = (self.followers.take().await?, self.clone());
        // Whoever has the response must miss nothing.
        let since = asked_replay(&request.headers).map(|ago| arrived - ago);
        if since.is_some() {
            response.headers_mut().insert(REPLAY_HEADER, 1.into());
        }
        let mut follower = self.hub.clone().follow(asked.filter.clone(), asked.scope.clone(), since).await;
        self.spawn(async move {
            let _turn = turn;
            loop {
                let abandoned = writer.abandonment();
                let refused = tokio::select! {
                    _ = follower.run(&mut writer) => return,
                    () = abandoned => return,
                    refused = loss_of_access(&routes.hub, &credential, &asked) => refused,
                };
                let Some(resumed) = routes.paused.wait(&asked, writer, refused).await else { return };
                (writer, credential) = resumed;
            }
        });
        Ok(response)
    }
}

impl Paused {
    /// Ends the response. Its user may come back for the rest, or with fewer rights for a new stream.
    async fn wait(
        &self,
        held: &Subscription,
        mut writer: Writer,
        refused: Refused,
    ) -> Option<(Writer, Credential)> {
        let (key, (resumption, resumed)) = (format!("{:016x}", fastrand::u64(..)), oneshot::channel());
        self.0.lock().insert(key.clone(), (held.clone(), resumption));
        writer.push(&Event::Resume(key.clone()));
        writer.push(&Event::Error(refused.reason));
        let is_told = writer.flush().await.is_continue();
        drop(writer);
        let resumed = timeout(if is_told { PAUSE_TIME } else { Duration::ZERO }, resumed).await;
        self.0.lock().remove(&key);
        resumed.ok()?.ok()
    }

    fn take(&self, key: &str, asked: &Subscription) -> Option<Resumption> {
        let (held, resumption) = self.0.lock().remove(key)?;
        let is_theirs = (&held.user, &held.filter) == (&asked.user, &asked.filter);
        (is_theirs && asked.scope.includes(&held.scope)).then_some(resumption)
    }
}

async fn loss_of_access(hub: &Hub<impl Cluster>, credential: &Credential, held: &Subscription) -> Refused {
    let cluster = &*hub.cluster;
    loop {
        sleep(hub.timing.recheck_interval).await;
        let check =
            async { access::scope_of(cluster, &cluster.authenticate(credential).await?, &held.filter).await };
        match check.await {
            Ok(scope) if scope.includes(&held.scope) => {}
            Ok(_) => {
                return Refused::new(
                    StatusCode::FORBIDDEN,
                    "forbidden: a right that this stream needs was taken away",
                );
            }
            Err(refused) => return refused,
        }
    }
}
