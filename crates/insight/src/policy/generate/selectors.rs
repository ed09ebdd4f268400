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

/// Its naming labels, and as few of those that never changed as tell it from the other workloads.
fn choose(pod: &Profile, workloads: &Workloads) -> Labels {
    let (all, own_key) = (valid(pod), key(pod));
    let has = |labels: &Labels, (key, value): (&String, &String)| labels.get(key) == Some(value);
    let mut selector = all.clone();
    selector.retain(|key, _| NAMING.contains(&key.as_str()));
    // Without a cluster's names, replicas look like workloads of their own that have the same labels.
    let others = workloads.iter().filter(|(key, _)| **key != own_key).flat_map(|(_, labels)| labels);
    let mut rivals: Vec<_> =
        others.filter(|it| **it != all && selector.iter().all(|label| has(it, label))).collect();
    let revisions = || workloads.get(&own_key).into_iter().flatten();
    for label in all.iter().filter(|label| !looks_generated(label.1) && revisions().all(|it| has(it, *label)))
    {
        let before = rivals.len();
        rivals.retain(|rival| has(rival, label));
        if selector.is_empty() || rivals.len() < before {
            selector.insert(label.0.clone(), label.1.clone());
        }
    }
    selector
}

/// Such as a hash, a date or a run's number, which a window of one revision cannot show to change.
fn looks_generated(value: &str) -> bool {
    value.bytes().filter(u8::is_ascii_digit).count() >= 3
}

/// A comment for a selector that rests on more than naming labels.
pub(super) fn doubt(selector: &Labels) -> Option<String> {
    let others: Vec<_> = selector.keys().map(String::as_str).filter(|key| !NAMING.contains(key)).collect();
    (!others.is_empty()).then(|| format!("Check that future pods keep the same {}.", others.join(" and ")))
}

fn key(pod: &Profile) -> (String, String) {
    (pod.workload_kind.clone(), pod.name.clone())
}

/// A runtime can be given labels that Kubernetes would refuse.
fn valid(pod: &Profile) -> Labels {
    pod.labels.clone().into_iter().filter(|(key, value)| is_label_key(key) && is_label_value(value)).collect()
}
