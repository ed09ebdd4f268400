//! The web page. It gets its answers from the hub's own API, with the credential of whoever has it open.

use std::sync::Arc;

use http::StatusCode;
use http::header::AUTHORIZATION;
use http::request::Parts;

use podwire_api::serving::{Refused, Response};

use super::{Caller, Routes, credential};
use crate::Cluster;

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
        Ok(site
            .answer(request, self.client_of("the hub", caller, request.headers.get(AUTHORIZATION).cloned()))
            .await)
    }
}
