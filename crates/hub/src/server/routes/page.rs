//! The web page. It gets its answers from the hub's own API, with the credential of whoever has it open.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use podwire_api::Client;
use podwire_api::serving::{Refused, Response};
use tokio::net::UnixStream;

use super::{Caller, Routes, credential};
use crate::Cluster;
use crate::server::HTTP;

impl<C: Cluster> Routes<C> {
    pub(super) async fn page(
        self: &Arc<Self>,
        request: &Parts,
        caller: &Caller,
    ) -> Result<Response, Refused> {
        let site = self.site.as_ref().ok_or_else(|| Refused::new(StatusCode::NOT_FOUND, "it has no page"))?;
        // A browser can give no token until the page has asked for one.
        if request.uri.path() == "/" {
            return Ok(site.page());
        }
        self.hub.cluster.authenticate(&credential(request, caller)?).await?;
        Ok(site.answer(request, self.client_of(request, caller)).await)
    }

    fn client_of(self: &Arc<Self>, request: &Parts, caller: &Caller) -> Client {
        let asker = (self.clone(), caller.clone(), request.headers.get(AUTHORIZATION).cloned());
        Client::through("the hub", move || {
            let ((ours, theirs), asker) = (UnixStream::pair()?, asker.clone());
            let respond = move |request: Request<Incoming>| {
                let ((routes, caller, token), (mut head, body)) = (asker.clone(), request.into_parts());
                head.headers.extend(token.map(|token| (AUTHORIZATION, token)));
                async move { routes.query(&head, body, &caller).await.unwrap_or_else(Refused::into_response) }
            };
            tokio::spawn(HTTP.serve(ours, respond));
            Ok(theirs)
        })
    }
}
