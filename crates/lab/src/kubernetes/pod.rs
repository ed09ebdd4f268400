//! A pod that a kubelet runs, as a place for the test's programs.

use std::ops::Deref;

use serde_json::Value;

use super::{Cluster, SLOW};
use crate::Host;
use crate::host::{Anchor, Namespaces};
use crate::wait::wait_longer_for;

/// A running pod. As a [`Host`] it runs the machine's programs in the pod's network namespace and the cgroup of
/// its first container.
#[derive(Clone, Debug)]
pub struct ClusterPod {
    host: Host,
    object: Value,
}

impl Cluster {
    /// Waits for one running pod, chosen by its name or by labels such as `app=web`.
    #[track_caller]
    pub fn pod(&self, namespace: &str, name_or_labels: &str) -> ClusterPod {
        self.pods(namespace, name_or_labels, 1).remove(0)
    }

    /// Waits until exactly `count` such pods run, and returns them in the order of their names.
    #[track_caller]
    pub fn pods(&self, namespace: &str, name_or_labels: &str, count: usize) -> Vec<ClusterPod> {
        let selector = if name_or_labels.contains('=') {
            format!("--selector={name_or_labels}")
        } else {
            format!("--field-selector=metadata.name={name_or_labels}")
        };
        wait_longer_for(SLOW, &format!("{count} of {namespace}/{name_or_labels} to run"), || {
            let list = self.get(&["-n", namespace, "pods", &selector]);
            let pods: Vec<_> =
                list["items"].as_array()?.iter().filter_map(|pod| self.enter(pod, 0)).collect();
            if pods.len() != count {
                // Each kubectl costs a tenth of a second of the processor that the kubelet needs.
                std::thread::sleep(std::time::Duration::from_millis(250));
            }
            (pods.len() == count).then_some(pods)
        })
    }

    /// Ends the programs that the test put in the pod, deletes it, and waits until it is gone.
    #[track_caller]
    pub fn delete_pod(&self, pod: &ClusterPod) {
        pod.kill_programs();
        self.kubectl(&["-n", pod.namespace(), "delete", "pod", pod.pod_name(), "--grace-period=1"]);
    }

    /// The pod, with programs running in another of its containers, counted from 0.
    #[track_caller]
    pub fn container(&self, pod: &ClusterPod, index: usize) -> ClusterPod {
        wait_longer_for(SLOW, &format!("container {index} of {} to run", pod.name), || {
            self.enter(&self.get(&["-n", pod.namespace(), "pod", pod.pod_name()]), index)
        })
    }

    /// `None` unless that container is running.
    fn enter(&self, object: &Value, container: usize) -> Option<ClusterPod> {
        let (metadata, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
        let node = self.nodes().iter().find(|node| spec["nodeName"] == node.name())?;
        let name = &spec["containers"][container]["name"];
        let container =
            status["containerStatuses"].as_array()?.iter().find(|found| found["name"] == *name)?;
        if container["ready"] != true || !metadata["deletionTimestamp"].is_null() {
            return None;
        }
        let class = match status["qosClass"].as_str()? {
            "Guaranteed" => String::new(),
            class => format!("{}/", class.to_lowercase()),
        };
        let id = container["containerID"].as_str()?.strip_prefix("containerd://")?;
        let cgroup = node.cgroup.child(&format!("kubepods/{class}pod{}/{id}", metadata["uid"].as_str()?));
        let processes = std::fs::read_to_string(cgroup.dir().join("cgroup.procs")).ok()?;
        let addresses =
            || status["podIPs"].as_array().into_iter().flatten().filter_map(|ip| ip["ip"].as_str());
        let host = Host {
            name: format!("{}/{}", metadata["namespace"].as_str()?, metadata["name"].as_str()?),
            // The container's own process came first.
            anchor: Anchor::open(processes.lines().next()?.parse().ok()?),
            cgroup,
            namespaces: Namespaces::Network,
            addresses: (
                addresses().find_map(|ip| ip.parse().ok())?,
                addresses().find_map(|ip| ip.parse().ok())?,
            ),
        };
        self.pod_anchors.lock().push(host.anchor.clone());
        host.wait_for_link("eth0");
        Some(ClusterPod { host, object: object.clone() })
    }
}

impl ClusterPod {
    /// Ends all that runs in its container.
    pub fn kill_programs(&self) {
        self.cgroup.kill();
    }

    pub fn namespace(&self) -> &str {
        self.metadata("namespace")
    }

    /// Without its namespace, which [`Host::name`] has.
    pub fn pod_name(&self) -> &str {
        self.metadata("name")
    }

    pub fn uid(&self) -> &str {
        self.metadata("uid")
    }

    /// The Pod, as the API server had it when it was found.
    pub fn object(&self) -> &Value {
        &self.object
    }

    fn metadata(&self, field: &str) -> &str {
        self.object["metadata"][field].as_str().unwrap_or_default()
    }
}

impl Deref for ClusterPod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
