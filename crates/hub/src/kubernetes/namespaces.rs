//! Lists the namespaces, for a caller whose rights are not cluster-wide.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use http::Request;
use http::header::ACCEPT;
use kube_client::config::{KubeConfigOptions, Kubeconfig};
use kube_client::{Client, Config};
use serde_json::Value;
use tokio::time::timeout;

use super::recent::Recent;

const LIFETIME: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(10);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

pub(super) struct Namespaces {
    client: Client,
    names: Recent<Vec<String>>,
}

impl Namespaces {
    pub(super) async fn connect(kubeconfig: Option<&Path>) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let config = match kubeconfig.map(Kubeconfig::read_from).transpose()? {
            Some(file) => {
                let is_proxied = file
                    .clusters
                    .iter()
                    .filter_map(|it| it.cluster.as_ref())
                    .any(|it| it.proxy_url.is_some());
                let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
                // Like the watches, it ignores the environment's proxy.
                config.proxy_url.take_if(|_| !is_proxied);
                config
            }
            None => Config::incluster()?,
        };
        Ok(Self { client: config.try_into()?, names: Recent::new(LIFETIME) })
    }

    pub(super) async fn list(&self, most: usize) -> Result<Vec<String>, String> {
        let fetch = async {
            let request =
                Request::get(format!("/api/v1/namespaces?limit={most}")).header(ACCEPT, METADATA_ONLY);
            let listed = timeout(DEADLINE, self.client.request::<Value>(request.body(Vec::new())?)).await??;
            let items = listed["items"].as_array().into_iter().flatten();
            Ok(items.filter_map(|item| Some(item["metadata"]["name"].as_str()?.to_owned())).collect())
        };
        let explain = |cause: Box<dyn Error + Send + Sync>| format!("cannot list namespaces: {cause}");
        self.names.get(async { fetch.await.map_err(explain) }).await
    }
}
