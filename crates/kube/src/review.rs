//! Asks the API server who a caller is, and what it may see.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::api::{Api, Call, Error, JSON, within};

/// How long a revoked token or role can go on working.
const YES_LIFETIME: Duration = Duration::from_secs(10);
/// Short, so that a role works soon after it is granted.
const NO_LIFETIME: Duration = Duration::from_secs(2);
const MAX_CACHED: usize = 8192;
const MAX_IN_FLIGHT: usize = 32;
/// Includes the wait for a turn.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_TOKEN_BYTES: usize = 32 << 10;

/// Someone whom the cluster knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct User {
    #[serde(rename = "username")]
    pub name: String,
    /// Empty if the authenticator gives none.
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    /// The user that the API server would make of a verified client certificate.
    pub fn from_certificate(
        common_name: &str,
        organisations: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let groups = organisations.into_iter().map(Into::into).chain(["system:authenticated".to_owned()]);
        Self { name: common_name.to_owned(), groups: groups.collect(), ..Self::default() }
    }

    /// The node that this credential is bound to: a kubelet's own, or that of a token's pod.
    pub fn node(&self) -> Option<&str> {
        let node = if let Some(node) = self.name.strip_prefix("system:node:") {
            // As in Kubernetes, the name alone does not make a node.
            self.groups.iter().any(|group| group == "system:nodes").then_some(node)
        } else if self.name.starts_with("system:serviceaccount:")
            && let [node] = self.extra.get("authentication.kubernetes.io/node-name")?.as_slice()
        {
            Some(node.as_str())
        } else {
            None
        };
        node.filter(|node| !node.is_empty())
    }
}

/// Token and access reviews, remembered briefly.
pub struct Reviewer {
    api: Api,
    turns: Semaphore,
    users: Cache<Option<User>>,
    decisions: Cache<bool>,
}

#[derive(Deserialize)]
struct Review {
    status: Outcome,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outcome {
    authenticated: bool,
    user: User,
    audiences: Vec<String>,
    allowed: bool,
}

impl Reviewer {
    pub fn new(api: Api) -> Self {
        Self { api, turns: Semaphore::new(MAX_IN_FLIGHT), users: Cache::new(), decisions: Cache::new() }
    }

    /// `None` if the cluster does not accept the token.
    pub async fn authenticate(&self, token: &str) -> Result<Option<User>, Error> {
        self.authenticate_for(token, None).await
    }

    /// The same for a token that was made for `audience`, in place of the API server itself.
    pub async fn authenticate_for(&self, token: &str, audience: Option<&str>) -> Result<Option<User>, Error> {
        if token.is_empty() || token.len() > MAX_TOKEN_BYTES {
            return Ok(None);
        }
        let spec = json!({"token": token, "audiences": audience.as_slice()});
        let key = Digest::of(&spec.to_string());
        if let Some(user) = self.users.get(&key, Instant::now()) {
            return Ok(user);
        }
        let body = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec});
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        let Review { status } =
            self.ask("create tokenreviews.authentication.k8s.io", path, Some(body)).await?;
        // An authenticator that knows nothing of audiences would accept a token made for any.
        let is_for_us = audience.is_none_or(|ours| status.audiences.iter().any(|it| it == ours));
        let user = (status.authenticated && is_for_us && !status.user.name.is_empty()).then_some(status.user);
        self.users.put(key, user.clone(), user.is_some(), Instant::now());
        Ok(user)
    }

    /// Whether RBAC allows this, in the API group after the dot of `resource` or else in `podwire.io`.
    /// No namespace means every namespace.
    pub async fn allows(
        &self,
        user: &User,
        verb: &str,
        resource: &str,
        namespace: Option<&str>,
    ) -> Result<bool, Error> {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, "podwire.io"));
        let body = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {
                "user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra,
                "resourceAttributes": {
                    "group": group, "verb": verb, "resource": resource,
                    "namespace": namespace.unwrap_or_default(),
                },
            },
        });
        let key = Digest::of(&body.to_string());
        if let Some(allowed) = self.decisions.get(&key, Instant::now()) {
            return Ok(allowed);
        }
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let Review { status } =
            self.ask("create subjectaccessreviews.authorization.k8s.io", path, Some(body)).await?;
        self.decisions.put(key, status.allowed, status.allowed, Instant::now());
        Ok(status.allowed)
    }

    /// The PEM of the CAs that sign the cluster's client certificates, if it has any.
    pub async fn client_ca(&self) -> Result<Option<String>, Error> {
        #[derive(Deserialize)]
        struct ConfigMap {
            data: Option<BTreeMap<String, String>>,
        }
        let action = "get the configmap kube-system/extension-apiserver-authentication";
        let path = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
        match self.ask::<ConfigMap>(action, path, None).await {
            Ok(map) => Ok(map.data.and_then(|mut data| data.remove("client-ca-file"))),
            Err(error) if error.code() == Some(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        action: &str,
        path: &str,
        body: Option<Value>,
    ) -> Result<T, Error> {
        within(DEADLINE, action, async {
            let _turn = self.turns.acquire().await;
            self.api.json(Call { action, path, accept: JSON, body }).await
        })
        .await
    }
}

/// Stands for a question, so that no token stays in memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Digest([u8; 32]);

impl Digest {
    fn of(text: &str) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, text.as_bytes()).as_ref());
        Self(bytes)
    }
}

struct Cache<V>(Mutex<HashMap<Digest, (V, Instant)>>);

impl<V: Clone> Cache<V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: &Digest, now: Instant) -> Option<V> {
        self.0.lock().get(key).filter(|(_, expiry)| now < *expiry).map(|(value, _)| value.clone())
    }

    /// Refusals get half the room, so that a flood of bad tokens leaves some for good ones.
    fn put(&self, key: Digest, value: V, is_yes: bool, now: Instant) {
        let (room, lifetime) =
            if is_yes { (MAX_CACHED, YES_LIFETIME) } else { (MAX_CACHED / 2, NO_LIFETIME) };
        let mut entries = self.0.lock();
        if entries.len() >= room {
            entries.retain(|_, (_, expiry)| now < *expiry);
        }
        if entries.len() < room {
            entries.insert(key, (value, now + lifetime));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kubelet_or_a_bound_service_account_has_a_node() {
        assert_eq!(User::from_certificate("system:node:n1", ["system:nodes"]).node(), Some("n1"));
        assert_eq!(User::from_certificate("system:node:n1", ["devs"]).node(), None);
        assert_eq!(User::from_certificate("system:node:", ["system:nodes"]).node(), None);
        let extra = BTreeMap::from([("authentication.kubernetes.io/node-name".into(), vec!["n2".into()])]);
        let bound = User { name: "system:serviceaccount:podwire:agent".into(), extra, ..User::default() };
        assert_eq!(bound.node(), Some("n2"));
        assert_eq!(User { name: "oidc:someone".into(), ..bound.clone() }.node(), None);
        assert_eq!(User { extra: BTreeMap::new(), ..bound }.node(), None);
    }

    #[test]
    fn answers_expire_and_refusals_cannot_fill_the_cache() {
        let (cache, now) = (Cache::new(), Instant::now());
        for token in 0..MAX_CACHED / 2 + 10 {
            cache.put(Digest::of(&token.to_string()), false, false, now);
        }
        assert_eq!(cache.0.lock().len(), MAX_CACHED / 2);
        cache.put(Digest::of("good"), true, true, now);
        assert_eq!(cache.get(&Digest::of("0"), now), Some(false));
        assert_eq!(cache.get(&Digest::of("0"), now + NO_LIFETIME), None);
        assert_eq!(cache.get(&Digest::of("good"), now + NO_LIFETIME), Some(true));
        assert_eq!(cache.get(&Digest::of("good"), now + YES_LIFETIME), None);
    }
}
