//! Clients of a hub in its own process: the page, and a command that reads a bucket.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use podwire_api::Client;
use podwire_api::serving::{Refused, Response};
use podwire_bucket::Bucket;
use tokio::net::UnixStream;
use tokio::sync::{OnceCell, watch};

use super::{Caller, Routes};
use crate::bucket::Histories;
use crate::direct::NoCluster;
use crate::server::HTTP;
use crate::{Cluster, Hub, Timing};

/// A client whose answers come from `bucket` alone, as a hub's with no agents would.
pub fn ask_bucket(bucket: Bucket) -> Client {
    let (name, histories) = (bucket.url().to_string(), Arc::new(Histories::new(bucket)));
    let timing = Timing { warm_up: Duration::ZERO, ..Timing::default() };
    let hub = Hub { bucket: Some(histories.clone()), ..Hub::new(Arc::new(NoCluster), timing, None) };
    let (never_stops, stopping) = watch::channel(());
    let shared = Arc::new((
        Arc::new(Routes::new(hub.into(), None, stopping)),
        histories,
        OnceCell::new(),
        never_stops,
    ));
    client(&name, move |request| {
        let shared = shared.clone();
        async move {
            let ((routes, histories, checked, _), (head, body)) = (&*shared, request.into_parts());
            // With nothing else to answer from, a bucket that cannot be read is an error and not a gap.
            let check = checked.get_or_try_init(|| histories.check()).await;
            check.map_err(|failure| Refused::new(StatusCode::BAD_GATEWAY, failure.to_string()))?;
            routes
                .query(&head, body, &Caller { source: Ipv4Addr::LOCALHOST.into(), chain: Some(Vec::new()) })
                .await
        }
    })
}

impl<C: Cluster> Routes<C> {
    /// Has the rights of `caller`, or of its `token`.
    pub(super) fn client_of(
        self: &Arc<Self>,
        name: &str,
        caller: &Caller,
        token: Option<HeaderValue>,
    ) -> Client {
        let asker = (self.clone(), caller.clone(), token);
        client(name, move |request| {
            let ((routes, caller, token), (mut head, body)) = (asker.clone(), request.into_parts());
            head.headers.extend(token.map(|token| (AUTHORIZATION, token)));
            async move { routes.query(&head, body, &caller).await }
        })
    }
}

fn client<F>(name: &str, respond: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static) -> Client
where
    F: Future<Output = Result<Response, Refused>> + Send + 'static,
{
    Client::through(name, move || {
        let ((ours, theirs), respond) = (UnixStream::pair()?, respond.clone());
        tokio::spawn(HTTP.serve(ours, move |request| {
            let response = respond(request);
            async { response.await.unwrap_or_else(Refused::into_response) }
        }));
        Ok(theirs)
    })
}
