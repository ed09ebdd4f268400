//! A hub's surroundings in Kubernetes, whose API server says who a caller is and what it may do.

mod recent;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use podwire_api::serving::Refused;
use podwire_kube::{Api, Nodes, Reviewer, Scope, User, Watchers};
use podwire_model::{Findings, Lookups, SourceStatus, Timestamp, Window};
use podwire_tls::{CertificateDer, ClientCa, Pem, Subject};

use tokio::sync::watch;

use self::recent::Recent;
use crate::standalone::{ClientCaFile, verify};
use crate::{Cluster, Config, Credential, Right, Roster};

const CLIENT_CA_LIFETIME: Duration = Duration::from_secs(30);

pub(crate) struct Kubernetes {
    watched: podwire_kube::Cluster,
    api: Api,
    reviewer: Reviewer,
    /// Trusted beside the cluster's own.
    extra_ca: Option<ClientCaFile>,
    cluster_ca: Recent<Option<Arc<ClientCa>>>,
    roster: watch::Receiver<Option<SourceStatus>>,
    _watchers: Watchers,
}

impl Kubernetes {
    pub(crate) fn watch(api: Api, extra_ca: Option<ClientCaFile>, config: &Config) -> Self {
        let (ranges, agent_nodes) = (config.ranges.clone(), config.agent_nodes.clone());
        let (watched, _watchers) =
            podwire_kube::Cluster::watch_for_hub(api.clone(), Scope::Cluster, ranges, agent_nodes);
        let (status, roster) = watch::channel(None);
        tokio::spawn(watched.clone().keep_roster(api.clone(), config.roster.clone(), status));
        let (reviewer, cluster_ca) = (Reviewer::new(api.clone()), Recent::new(CLIENT_CA_LIFETIME));
        Self { watched, api, reviewer, extra_ca, cluster_ca, roster, _watchers }
    }

    async fn subject(&self, chain: &[CertificateDer<'_>]) -> Result<Subject, Refused> {
        let by_extra = self.extra_ca.as_ref().map(|ca| verify(&ca.get(), chain));
        if let Some(Ok(subject)) = by_extra {
            return Ok(subject);
        }
        let fetch = async {
            let pem = self.reviewer.client_ca().await.map_err(|error| error.to_string())?;
            let ca = pem.map(|pem| ClientCa::new(&Pem::new("the cluster's client CA", pem.as_bytes())));
            Ok(ca.transpose().map_err(|error| error.to_string())?.map(Arc::new))
        };
        match self.cluster_ca.get(fetch).await.map_err(unavailable)? {
            Some(ca) => verify(&ca, chain),
            None => by_extra.unwrap_or_else(|| {
                Err(Refused::new(
                    StatusCode::UNAUTHORIZED,
                    "this cluster takes no client certificates; use a token",
                ))
            }),
        }
    }
}

impl crate::User for User {
    fn name(&self) -> &str {
        &self.name
    }

    fn node(&self) -> Option<&str> {
        User::node(self)
    }
}

impl Cluster for Kubernetes {
    type User = User;

    fn look_up(&self, asker: &str, lookups: &Lookups) -> Findings {
        self.watched.look_up(asker, lookups)
    }

    fn roster(&self, window: Window) -> Option<Roster> {
        let Nodes { known_since, unwatched, nodes } = self.watched.nodes(window);
        Some(Roster { known_since: known_since.unwrap_or(Timestamp::MAX), unwatched, members: nodes })
    }

    fn namespaces(&self, most: usize) -> Result<Vec<String>, Refused> {
        self.watched.namespaces(most).ok_or_else(|| unavailable("the namespaces have not been listed yet"))
    }

    fn namespace_created(&self, name: &str) -> Option<Timestamp> {
        self.watched.namespace_created(name)
    }

    async fn policies(&self, namespace: &str) -> Result<Vec<serde_json::Value>, Refused> {
        self.api
            .network_policies(namespace)
            .await
            .map_err(|cause| Refused::new(StatusCode::SERVICE_UNAVAILABLE, cause.to_string()))
    }

    fn sources(&self) -> Vec<SourceStatus> {
        [self.watched.status()].into_iter().chain(self.roster.borrow().clone()).collect()
    }

    fn has_caught_up(&self) -> bool {
        self.roster.borrow().is_some()
    }

    async fn authenticate(&self, credential: &Credential) -> Result<User, Refused> {
        match credential {
            Credential::Token(token) => {
                self.reviewer.authenticate(token).await.map_err(unavailable)?.ok_or_else(|| {
                    Refused::new(
                        StatusCode::UNAUTHORIZED,
                        "the cluster does not accept the token; it may have expired",
                    )
                })
            }
            Credential::Certificate(chain) => {
                let subject = self.subject(chain).await?;
                Ok(User::from_certificate(&subject.common_name, subject.organizations))
            }
        }
    }

    async fn allows(&self, user: &User, right: Right<'_>) -> Result<bool, Refused> {
        let ((verb, resource), namespace) = (right.verb_and_resource(), right.namespace());
        self.reviewer.allows(user, verb, resource, namespace).await.map_err(unavailable)
    }
}

/// The cause stays in the log, since the caller may be a stranger.
fn unavailable(cause: impl Display) -> Refused {
    tracing::warn!("cannot check a caller: {cause}");
    Refused::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "it cannot ask Kubernetes about you; see its log, and try again",
    )
}
