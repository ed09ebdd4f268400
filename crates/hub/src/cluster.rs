//! What a hub needs from its surroundings.

use std::fmt;

use podwire_api::serving::Refused;
pub use podwire_kube::NodeLife as Member;
use podwire_model::{Findings, Lookups, SourceStatus, Timestamp, Window};
use podwire_tls::CertificateDer;

/// The names in a cluster, its nodes, and who may do what in it.
pub trait Cluster: Send + Sync + 'static {
    type User: User;

    fn look_up(&self, asker: &str, lookups: &Lookups) -> Findings;

    /// `None` where nothing lists the nodes, so that only their links tell of them.
    fn roster(&self, window: Window) -> Option<Roster>;

    /// Those in which someone could have a right, up to `most` of them.
    fn namespaces(&self, most: usize) -> Result<Vec<String>, Refused>;

    /// When the namespace that now has this name was made. `None` if it is not listed.
    fn namespace_created(&self, _name: &str) -> Option<Timestamp> {
        Some(Timestamp::MIN)
    }

    /// A namespace's NetworkPolicies.
    fn policies(
        &self,
        _namespace: &str,
    ) -> impl Future<Output = Result<Vec<serde_json::Value>, Refused>> + Send {
        async { Err(Refused::new(http::StatusCode::NOT_FOUND, "this hub watches no Kubernetes")) }
    }

    fn sources(&self) -> Vec<SourceStatus>;

    /// Whether it knows all that it will of the time before it started.
    fn has_caught_up(&self) -> bool {
        true
    }

    /// Refuses with 401, or with 503 if it cannot tell.
    fn authenticate(
        &self,
        credential: &Credential,
    ) -> impl Future<Output = Result<Self::User, Refused>> + Send;

    /// Refuses with 503 if it cannot tell.
    fn allows(&self, user: &Self::User, right: Right) -> impl Future<Output = Result<bool, Refused>> + Send;
}

/// Someone whose credential has been checked.
pub trait User: Send + Sync + 'static {
    fn name(&self) -> &str;

    /// The node to which the credential is bound.
    fn node(&self) -> Option<&str>;
}

/// What a client showed. It is a secret, so it has no `Debug`.
#[derive(Clone)]
pub enum Credential {
    Token(String),
    /// The client holds its key, but nobody has checked who issued it.
    Certificate(Vec<CertificateDer<'static>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right<'a> {
    Link,
    Status,
    /// In one namespace, or everywhere.
    Flows(Option<&'a str>),
    Policies(&'a str),
}

impl<'a> Right<'a> {
    pub(crate) fn namespace(self) -> Option<&'a str> {
        match self {
            Self::Flows(namespace) => namespace,
            Self::Policies(namespace) => Some(namespace),
            Self::Link | Self::Status => None,
        }
    }

    /// As RBAC has it, in the group `podwire.io` unless it names another.
    pub(crate) fn verb_and_resource(self) -> (&'static str, &'static str) {
        match self {
            Self::Link => ("create", "links"),
            Self::Status => ("get", "status"),
            Self::Flows(_) => ("get", "flows"),
            Self::Policies(_) => ("list", "networkpolicies.networking.k8s.io"),
        }
    }
}

impl fmt::Display for Right<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, resource) = self.verb_and_resource();
        write!(f, "{verb} {resource}{}", if resource.contains('.') { "" } else { ".podwire.io" })
    }
}

/// The nodes that a cluster had in some window.
#[derive(Clone, Debug)]
pub struct Roster {
    /// Nodes that left before this are missing.
    pub known_since: Timestamp,
    /// So are those that came and went within one of these.
    pub unwatched: Vec<Window>,
    pub members: Vec<Member>,
}
