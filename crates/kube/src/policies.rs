//! NetworkPolicies, which are listed only when someone asks why connections are dropped.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Api, Call, Error};

#[derive(Deserialize)]
struct List {
    items: Vec<Value>,
}

impl Api {
    /// Each has only its name, its namespace and its `spec`.
    pub async fn network_policies(&self, namespace: &str) -> Result<Vec<Value>, Error> {
        let segment =
            String::from_iter(form_urlencoded::byte_serialize(namespace.as_bytes())).replace('.', "%2E");
        let path = &format!("/apis/networking.k8s.io/v1/namespaces/{segment}/networkpolicies");
        let list: List = self
            .json(Call { action: "list networkpolicies", path, accept: "application/json", body: None })
            .await?;
        let essence = |it: &Value| json!({"metadata": {"name": it["metadata"]["name"], "namespace": namespace}, "spec": it["spec"]});
        Ok(list.items.iter().map(essence).collect())
    }
}
