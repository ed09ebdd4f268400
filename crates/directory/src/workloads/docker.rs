//! Docker's API, which Podman serves too.

use std::collections::BTreeMap;

use podwire_model::{Identity, Kind, Timestamp};
use serde::Deserialize;
use tokio::net::UnixStream;

use super::{Api, http};
use crate::shared::now;
use crate::{Engine, Error, Workload};

/// Labels can be long, and every record of the container would carry them.
const MAX_LABEL: usize = 256;
const MAX_LABELS: usize = 64;

pub(super) struct Docker {
    engine: Engine,
    socket: &'static str,
    fix: &'static str,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    id: String,
    names: Option<Vec<String>>,
    image: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    state: Option<String>,
    network_settings: Option<NetworkSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, Option<Endpoint>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Endpoint {
    #[serde(rename = "IPAddress")]
    ipv4: String,
    #[serde(rename = "GlobalIPv6Address")]
    ipv6: String,
}

impl Docker {
    pub(super) fn itself() -> Self {
        Self {
            engine: Engine::Docker,
            socket: "/run/docker.sock",
            fix: "check that `docker ps` works, and that the agent can see that socket",
        }
    }

    pub(super) fn podman() -> Self {
        Self {
            engine: Engine::Podman,
            socket: "/run/podman/podman.sock",
            fix: "run `systemctl enable --now podman.socket`",
        }
    }

    fn workload(&self, container: Container, at: Timestamp) -> Workload {
        // A legacy link adds a name such as /web/db.
        let names = container.names.unwrap_or_default();
        let name = names
            .iter()
            .map(|name| name.trim_start_matches('/'))
            .find(|name| !name.is_empty() && !name.contains('/'));
        let name = name.or(container.id.get(..12)).unwrap_or(&container.id);
        let labels = container.labels.unwrap_or_default();
        let label = |key: &str| labels.get(key).cloned();
        let task = label("com.hashicorp.nomad.alloc_id").and_then(|allocation| {
            let task = name.strip_suffix(&allocation)?.strip_suffix('-')?.to_owned();
            Some((allocation, task))
        });
        let workload = label("com.docker.swarm.service.name").or(label("com.docker.compose.service"));
        let is_running = matches!(container.state.as_deref(), Some("running" | "paused"));
        let endpoints =
            container.network_settings.and_then(|settings| settings.networks).filter(|_| is_running);
        let addresses = endpoints
            .into_iter()
            .flat_map(BTreeMap::into_values)
            .flatten()
            .flat_map(|each| [each.ipv4, each.ipv6]);
        let identity = Identity {
            uid: Some(container.id.clone()),
            image: container.image.filter(|image| image.len() <= MAX_LABEL),
            runtime: Some(self.engine.name().to_owned()),
            workload_kind: workload.as_ref().map(|_| "Service".to_owned()),
            workload,
            labels: labels
                .into_iter()
                .filter(|(key, value)| key.len().max(value.len()) <= MAX_LABEL)
                .take(MAX_LABELS)
                .collect(),
            ..Identity::named(Kind::Container, name)
        };
        Workload {
            addresses: addresses.filter_map(|text| text.parse().ok()).collect(),
            id: container.id,
            identity: identity.into(),
            at,
            task,
        }
    }
}

impl Api for Docker {
    fn origin(&self) -> String {
        format!("the API at {}", self.socket)
    }

    /// Those that have stopped are listed too, since a short one's connections are named after its end.
    async fn ask(&mut self, wanted: &[String], known: &mut Vec<Workload>) -> Result<(), Error> {
        let at = now();
        let listed =
            http::get::<Vec<Container>, _>(UnixStream::connect(self.socket), "/containers/json?all=1", None)
                .await;
        let listed =
            listed.map_err(|failure| Error::new(format!("{} {failure}", self.origin()), self.fix))?;
        let listed = listed.into_iter().filter(|container| wanted.binary_search(&container.id).is_ok());
        *known = listed.map(|container| self.workload(container, at)).collect();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_are_too_long_or_too_many_are_left_out() {
        let mut labels: BTreeMap<_, _> =
            (0..70).map(|number| (format!("l{number}"), String::new())).collect();
        labels.extend([("a".to_owned(), "x".repeat(256)), ("b".to_owned(), "x".repeat(257))]);
        let container = Container {
            id: "c".into(),
            names: None,
            image: None,
            labels: Some(labels),
            state: None,
            network_settings: None,
        };
        let identity = Docker::itself().workload(container, Timestamp::MIN).identity;
        assert_eq!(identity.labels.iter().count(), 64);
        assert!(identity.labels.get("a").is_some() && identity.labels.get("b").is_none());
    }
}
