//! The labels that select a workload's pods, now and after its next rollout.

use std::collections::{BTreeMap, BTreeSet};

use podwire_model::{Profile, is_label_key, is_label_value};

pub(super) type Labels = BTreeMap<String, String>;

/// By custom these say what a pod is, where any other may only say which build it is.
const NAMING: [&str; 7] = [
    "app",
    "app.kubernetes.io/component",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/name",
    "component",
    "k8s-app",
    "name",
];

/// Each set of labels that a namespace's workloads have had, by their kinds and names.
type Workloads = BTreeMap<(String, String), BTreeSet<Labels>>;

pub(super) struct Selectors<'a>(BTreeMap<&'a Profile, Labels>);

impl<'a> Selectors<'a> {
    pub(super) fn new(profiles: impl Iterator<Item = &'a Profile>) -> Self {
        let pods: BTreeSet<_> = profiles.filter(|profile| profile.is_networked_pod()).collect();
        let mut namespaces = BTreeMap::<&str, Workloads>::new();
        for pod in &pods {
            namespaces.entry(&pod.namespace).or_default().entry(key(pod)).or_default().insert(valid(pod));
        }
        Self(pods.into_iter().map(|pod| (pod, choose(pod, &namespaces[pod.namespace.as_str()]))).collect())
    }

    pub(super) fn of(&self, pod: &Profile) -> Labels {
        self.0.get(pod).cloned().unwrap_or_default()
    }
}

/// Its naming labels if they tell it from the other workloads, or else those that never changed.
fn choose(pod: &Profile, workloads: &Workloads) -> Labels {
    let (all, own_key) = (valid(pod), key(pod));
    let mut naming = all.clone();
    naming.retain(|key, _| NAMING.contains(&key.as_str()));
    // Without a cluster's names, replicas look like workloads of their own that have the same labels.
    let others = workloads.iter().filter(|(key, _)| **key != own_key).flat_map(|(_, labels)| labels);
    let mut rivals = others.filter(|labels| **labels != all);
    if !naming.is_empty()
        && !rivals.any(|labels| naming.iter().all(|(key, value)| labels.get(key) == Some(value)))
    {
        return naming;
    }
    let (revisions, mut lasting) = (workloads.get(&own_key), all.clone());
    lasting.retain(|key, value| revisions.into_iter().flatten().all(|labels| labels.get(key) == Some(value)));
    if lasting.is_empty() { all } else { lasting }
}

fn key(pod: &Profile) -> (String, String) {
    (pod.workload_kind.clone(), pod.name.clone())
}

/// A runtime can be given labels that Kubernetes would refuse.
fn valid(pod: &Profile) -> Labels {
    pod.labels.clone().into_iter().filter(|(key, value)| is_label_key(key) && is_label_value(value)).collect()
}
