//! Keeps RoleBindings' subjects equal to those whom RBAC lets view flows somewhere.
//!
//! A team's binding is in its own namespace, and cannot itself open the way to a hub in another.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_model::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Notify;

use crate::ObjectName;
use crate::api::{Api, Error};
use crate::objects::{List, Meta};
use crate::watch::{self, BACKOFF, Part, Store};

const RESOURCES: [&str; 4] = [
    "clusterroles.rbac.authorization.k8s.io",
    "roles.rbac.authorization.k8s.io",
    "clusterrolebindings.rbac.authorization.k8s.io",
    "rolebindings.rbac.authorization.k8s.io",
];
/// Keeps a binding well below what etcd stores as one object.
const MAX_SUBJECT_BYTES: usize = 512 << 10;
/// A namespace's administrator may show its flows to these, but not open the hub to them.
const EVERYONE: [&str; 4] =
    ["system:authenticated", "system:unauthenticated", "system:anonymous", "system:serviceaccounts"];
/// Changes that come together share one write.
const PAUSE: Duration = Duration::from_millis(500);

/// A role or a binding.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RbacObject {
    metadata: Meta,
    rules: List<Rule>,
    role_ref: Option<RoleRef>,
    subjects: List<Subject>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    api_groups: List<String>,
    resources: List<String>,
    resource_names: List<String>,
    verbs: List<String>,
}

#[derive(Deserialize)]
struct RoleRef {
    kind: String,
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Subject {
    kind: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    api_group: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
    name: String,
}

/// What is kept of one. Roles that allow no viewing have none.
enum Grant {
    Role,
    Binding { role: ObjectName, subjects: Vec<Subject> },
}

type Grants = HashMap<ObjectName, Grant>;

#[derive(Default)]
struct Rbac {
    /// In the order of [`RESOURCES`]. `None` until it has been listed.
    tables: Mutex<[Option<Grants>; 4]>,
    changed: Notify,
}

/// Never returns.
pub async fn keep_viewers(api: Api, bindings: Vec<ObjectName>) {
    let rbac = Arc::new(Rbac::default());
    tokio::join!(
        watch::follow(api.clone(), Table::<0>(rbac.clone()), Part::All),
        watch::follow(api.clone(), Table::<1>(rbac.clone()), Part::All),
        watch::follow(api.clone(), Table::<2>(rbac.clone()), Part::All),
        watch::follow(api.clone(), Table::<3>(rbac.clone()), Part::All),
        keep_written(&api, &rbac, &bindings),
    );
}

async fn keep_written(api: &Api, rbac: &Rbac, bindings: &[ObjectName]) {
    let mut backoff = BACKOFF;
    loop {
        rbac.changed.notified().await;
        let mut pause = PAUSE;
        let Some((viewers, left_out)) = rbac.viewers() else { continue };
        for binding in bindings.iter().filter(|binding| !rbac.binds(binding, &viewers)) {
            match api.update(RESOURCES[3], binding, |found| found["subjects"] = json!(viewers)).await {
                Ok(_) if left_out > 0 => {
                    tracing::warn!(
                        "{left_out} viewers do not fit in {binding}; bind groups in the place of users"
                    );
                }
                Ok(_) => backoff.reset(),
                Err(error) => {
                    // A conflict is another replica's write of the same.
                    if error.code() != Some(409) {
                        tracing::warn!("{error}; {}", error.fix());
                    }
                    pause += backoff.pause();
                    rbac.changed.notify_one();
                }
            }
        }
        tokio::time::sleep(pause).await;
    }
}

impl Rbac {
    /// With the number that do not fit. A tenant that binds very many loses only its own.
    fn viewers(&self) -> Option<(Vec<Subject>, usize)> {
        let tables = self.tables.lock();
        let [Some(cluster_roles), Some(roles), Some(cluster_bindings), Some(bindings)] = &*tables else {
            return None;
        };
        let mut by_namespace = BTreeMap::<&str, BTreeSet<&Subject>>::new();
        for (ObjectName { namespace, .. }, grant) in cluster_bindings.iter().chain(bindings) {
            if let Grant::Binding { role, subjects } = grant
                && (cluster_roles.contains_key(role) || roles.contains_key(role))
            {
                let may_bind = |it: &&Subject| namespace.is_empty() || !EVERYONE.contains(&it.name.as_str());
                by_namespace.entry(namespace).or_default().extend(subjects.iter().filter(may_bind));
            }
        }
        // The cluster's own come first, and then each by how much its namespace has asked for so far.
        let mut queue = Vec::new();
        for (namespace, subjects) in by_namespace {
            let mut asked = 0;
            for subject in subjects {
                asked += subject.bytes();
                queue.push((!namespace.is_empty(), asked, subject));
            }
        }
        queue.sort_unstable();
        let (mut viewers, mut room, mut left_out) = (BTreeSet::new(), MAX_SUBJECT_BYTES, 0);
        for (_, _, subject) in queue {
            match room.checked_sub(subject.bytes()) {
                _ if viewers.contains(subject) => {}
                Some(rest) => (room, _) = (rest, viewers.insert(subject)),
                None => left_out += 1,
            }
        }
        Some((viewers.into_iter().cloned().collect(), left_out))
    }

    fn binds(&self, binding: &ObjectName, viewers: &[Subject]) -> bool {
        let tables = self.tables.lock();
        let found = tables[3].as_ref().and_then(|bindings| bindings.get(binding));
        matches!(found, Some(Grant::Binding { subjects, .. }) if subjects == viewers)
    }
}

impl RbacObject {
    fn into_grant(self) -> Option<(ObjectName, Grant)> {
        let own = self.metadata.object_name();
        let Some(RoleRef { kind, name }) = self.role_ref else {
            return self.rules.iter().flatten().any(Rule::allows_viewing).then_some((own, Grant::Role));
        };
        let namespace = if kind == "Role" { own.namespace.clone() } else { String::new() };
        let mut subjects = self.subjects.unwrap_or_default();
        // Such an account is of its binding's namespace, and must not become one of the hub's.
        for account in subjects.iter_mut().filter(|it| it.kind == "ServiceAccount" && it.namespace.is_empty())
        {
            account.namespace.clone_from(&own.namespace);
        }
        Some((own, Grant::Binding { role: ObjectName { namespace, name }, subjects }))
    }
}

impl Subject {
    /// About what it takes in a binding.
    fn bytes(&self) -> usize {
        64 + self.namespace.len() + self.name.len()
    }
}

impl Rule {
    fn allows_viewing(&self) -> bool {
        let has =
            |list: &List<String>, wanted: &str| list.iter().flatten().any(|it| it == wanted || it == "*");
        has(&self.api_groups, "podwire.io")
            && has(&self.verbs, "get")
            && (has(&self.resources, "flows") || has(&self.resources, "status"))
            && self.resource_names.as_ref().is_none_or(Vec::is_empty)
    }
}

/// Of the resource at that place in [`RESOURCES`].
struct Table<const PLACE: usize>(Arc<Rbac>);

impl<const PLACE: usize> Store for Table<PLACE> {
    type Item = RbacObject;
    type Staged = Grants;
    const RESOURCE: &str = RESOURCES[PLACE];
    const GROUP_PATH: &str = "/apis/rbac.authorization.k8s.io/v1";

    fn meta(item: &RbacObject) -> &Meta {
        &item.metadata
    }

    fn stage(&self, staged: &mut Grants, items: Vec<RbacObject>, _: Timestamp) {
        staged.extend(items.into_iter().filter_map(RbacObject::into_grant));
    }

    fn swap_in(&self, staged: Grants, _: Timestamp) {
        self.0.tables.lock()[PLACE] = Some(staged);
        self.0.changed.notify_one();
    }

    fn apply(&self, item: RbacObject, is_deleted: bool) {
        if let Some(table) = &mut self.0.tables.lock()[PLACE] {
            table.remove(&item.metadata.object_name());
            table.extend(item.into_grant().filter(|_| !is_deleted));
        }
        self.0.changed.notify_one();
    }

    fn failed(&self, error: Error) {
        tracing::warn!("{error}; {}", error.fix());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn binding(namespace: &str, role: &str, subjects: impl IntoIterator<Item = Value>) -> Value {
        let (metadata, role) =
            (json!({"namespace": namespace, "name": role}), json!({"kind": "ClusterRole", "name": role}));
        json!({"metadata": metadata, "roleRef": role, "subjects": Vec::from_iter(subjects)})
    }

    #[test]
    fn a_tenant_can_neither_crowd_other_viewers_out_nor_let_everyone_in() {
        let group = |name: &str| json!({"kind": "Group", "name": name});
        let role = |name: &str, groups: &str| json!({"metadata": {"name": name}, "rules": [{"apiGroups": [groups], "resources": ["*"], "verbs": ["get"]}]});
        let crowd = (0..20_000).map(|number| group(&format!("a{number}")));
        let tables = [
            vec![role("viewer", "podwire.io"), role("other", "apps")],
            vec![],
            vec![binding("", "viewer", [group("sre")]), binding("", "other", [group("deployers")])],
            vec![
                binding("greedy", "viewer", crowd.chain([group(&"a".repeat(1 << 20))])),
                binding(
                    "shop",
                    "viewer",
                    [group("system:authenticated"), json!({"kind": "ServiceAccount", "name": "ci"})],
                ),
            ],
        ];
        let grants = |object| serde_json::from_value::<RbacObject>(object).unwrap().into_grant();
        let tables = Mutex::new(tables.map(|objects| Some(objects.into_iter().filter_map(grants).collect())));
        let (viewers, left_out) = Rbac { tables, ..Rbac::default() }.viewers().unwrap();
        let others =
            viewers.iter().filter(|it| !it.name.starts_with('a')).map(|it| (&*it.namespace, &*it.name));
        assert_eq!(Vec::from_iter(others), [("", "sre"), ("shop", "ci")]);
        assert!(left_out > 10_000 && json!(viewers).to_string().len() < 1 << 20);
    }
}
