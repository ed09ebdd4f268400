//! From a request to its response.

mod follow;
mod inside;
mod page;

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use http::header::{AUTHORIZATION, CONNECTION, HeaderValue};
use http::request::Parts;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use podwire_api::serving::{
    IF_READY_HEADER, LINK_PATH, Refused, Response, Route, Site, Turns, channel, claimed_node, json, stream,
    switch_to_link,
};
use podwire_model::{Attribute, Condition, Filter, Holders, Query, Reach, Scope};
use podwire_tls::CertificateDer;
use serde::Serialize;
use tokio::sync::watch;

use self::follow::{Paused, Subscription};
pub use self::inside::ask_bucket;
use super::link::Link;
use crate::access;
use crate::{Cluster, Credential, Hub, Right, User};

/// Each asks every agent, and an agent serves 8.
const MAX_QUERIES: usize = 4;
const MAX_FOLLOWERS: usize = 16;
/// Of `whois` and `status`.
const MAX_QUESTIONS: usize = 32;
/// That are being read. Each may be megabytes long.
const MAX_FORMS: usize = 4;
/// Each is a request to the API server.
const MAX_POLICY_NAMESPACES: usize = 64;

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) source: IpAddr,
    pub(super) chain: Option<Vec<CertificateDer<'static>>>,
}

pub(super) struct Routes<C> {
    hub: Arc<Hub<C>>,
    site: Option<Arc<dyn Site>>,
    /// Closes at shutdown.
    stopping: watch::Receiver<()>,
    queries: Turns,
    followers: Turns,
    questions: Turns,
    forms: Turns,
    paused: Paused,
}

impl<C: Cluster> Routes<C> {
    pub(super) fn new(hub: Arc<Hub<C>>, site: Option<Arc<dyn Site>>, stopping: watch::Receiver<()>) -> Self {
        Self {
            hub,
            site,
            stopping,
            queries: Turns::new(MAX_QUERIES, "queries"),
            followers: Turns::new(MAX_FOLLOWERS, "followers"),
            questions: Turns::new(MAX_QUESTIONS, "questions"),
            forms: Turns::new(MAX_FORMS, "long requests"),
            paused: Paused::default(),
        }
    }

    pub(super) async fn respond(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
        caller: Caller,
    ) -> Response {
        let (upgrade, (head, body)) = (hyper::upgrade::on(&mut request), request.into_parts());
        let result = match head.uri.path() {
            "/healthz" => Ok(json(&"ok")),
            "/readyz" => self.check_readiness().map(|()| json(&"ok")),
            LINK_PATH => self.link(&head, &caller, upgrade).await,
            path if path == "/" || path.starts_with("/ui/") => self.page(&head, &caller).await,
            _ => self.query(&head, body, &caller).await,
        };
        let mut response = result.unwrap_or_else(|refused| {
            tracing::debug!(source = %caller.source, path = head.uri.path(), "refused: {}", refused.reason);
            refused.into_response()
        });
        // One request to a connection, so that a stranger cannot keep one.
        response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
        response
    }

    fn check_readiness(&self) -> Result<(), Refused> {
        self.hub
            .hindrance()
            .map_or(Ok(()), |reason| Err(Refused::new(StatusCode::SERVICE_UNAVAILABLE, reason)))
    }

    async fn link(&self, request: &Parts, caller: &Caller, upgrade: OnUpgrade) -> Result<Response, Refused> {
        let (credential, node) = (credential(request, caller)?, claimed_node(request)?);
        access::admit(&*self.hub.cluster, &credential, &node).await?;
        let (hub, source) = (self.hub.clone(), caller.source);
        self.spawn(async move {
            let Err(cause) = Link::new(&hub, &node, credential).hold(upgrade, source).await;
            hub.agents.tidy(&node);
            tracing::info!(%node, %source, "a link ended: {cause}");
        });
        Ok(switch_to_link())
    }

    async fn query(
        self: &Arc<Self>,
        request: &Parts,
        body: Incoming,
        caller: &Caller,
    ) -> Result<Response, Refused> {
        let (hub, credential) = (self.hub.clone(), credential(request, caller)?);
        let (cluster, no_filter, arrived) = (&*self.hub.cluster, Filter::default(), crate::now());
        let user = cluster.authenticate(&credential).await?;
        let turn = if request.method == Method::POST { Some(self.forms.take().await?) } else { None };
        let route = Route::read(request, body).await?;
        drop(turn);
        if request.headers.contains_key(IF_READY_HEADER) {
            self.check_readiness()?;
        }
        if !matches!(route, Route::Status) {
            hub.warm_up().await;
        }
        let scope = match &route {
            Route::Status => access::require(cluster, &user, Right::Status).await.map(|()| Scope::EVERYTHING),
            Route::Flows(query) => access::scope_of(cluster, &user, &query.filter).await,
            Route::Follow(filter) | Route::Policies(filter) => access::scope_of(cluster, &user, filter).await,
            Route::Whois(_) | Route::Token(_) | Route::Coverage(_) => {
                access::scope_of(cluster, &user, &no_filter).await
            }
        }?;
        tracing::info!(user = user.name(), source = %caller.source, path = request.uri.path(), "asks");
        match route {
            Route::Status => answer(&self.questions, Box::pin(hub.status())).await,
            Route::Whois(question) => answer(&self.questions, Box::pin(hub.whois(question, &scope))).await,
            Route::Token(token) => answer(&self.questions, Box::pin(hub.token(&token, &scope))).await,
            Route::Coverage(window) => answer(&self.queries, Box::pin(hub.coverage(window, &scope))).await,
            Route::Policies(filter) => {
                let (_turn, visible, mut policies) =
                    (self.questions.take().await?, scope.namespaces(), Vec::new());
                let named = filter
                    .conditions()
                    .filter(|it| it.key() == Attribute::Namespace.name())
                    .map(Condition::value);
                for name in named
                    .filter(|name| visible.as_ref().is_none_or(|all| all.contains(*name)))
                    .take(MAX_POLICY_NAMESPACES)
                {
                    access::require(cluster, &user, Right::Policies(name)).await?;
                    policies.extend(cluster.policies(name).await?);
                }
                Ok(json(&policies))
            }
            Route::Flows(query) => {
                // What a hub tells its agents is not the caller's to say.
                let query = Query {
                    scope,
                    is_partial: false,
                    reach: Reach::default(),
                    holders: Holders::default(),
                    ..query
                };
                let (turn, (mut writer, lines)) = (self.queries.take().await?, channel());
                writer.negotiate(&request.headers);
                self.spawn(async move {
                    let (_turn, abandoned) = (turn, writer.abandonment());
                    tokio::select! {
                        _ = hub.flows(query, &mut writer) => {}
                        () = abandoned => {}
                    }
                });
                Ok(stream(lines))
            }
            Route::Follow(filter) => {
                self.follow(
                    request,
                    Subscription { user: user.name().to_owned(), filter, scope },
                    credential,
                    arrived,
                )
                .await
            }
        }
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut stopping = self.stopping.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = work => {}
                _ = stopping.changed() => {}
            }
        });
    }
}

/// A token is meant for this request, where a certificate may only have come with the kubeconfig.
fn credential(request: &Parts, caller: &Caller) -> Result<Credential, Refused> {
    let header = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = token.map(|(_, token)| Credential::Token(token.trim().to_owned()));
    token.or_else(|| caller.chain.clone().map(Credential::Certificate)).ok_or_else(|| {
        let cure = "give --kubeconfig, --hub-token-file, or --hub-cert and --hub-key";
        Refused::new(StatusCode::UNAUTHORIZED, format!("no credential was shown: {cure}"))
    })
}

async fn answer(
    turns: &Turns,
    work: Pin<Box<impl Future<Output = impl Serialize>>>,
) -> Result<Response, Refused> {
    let _turn = turns.take().await?;
    Ok(json(&work.await))
}
