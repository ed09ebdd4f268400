//! A dual-stack cluster whose objects are written as they are asked for, so that it takes no memory.
//!
//! A node has 30 pods. A Deployment has 10 pods, 5 ReplicaSets, a Service and a slice for each family.
//! One workload in ten is a StatefulSet, whose pods each have labels of their own.

use std::net::{Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy)]
pub(crate) struct Synthetic {
    pub nodes: u32,
}

const REPLICAS: u32 = 10;
const REVISIONS: u32 = 5;
const WORKLOADS_PER_NAMESPACE: u32 = 15;

fn uid(kind: u32, number: u32) -> String {
    format!("{kind:08x}-7c1e-4b7a-9d3f-{number:012x}")
}

fn namespace(workload: u32) -> String {
    format!("tenant-{}-production", workload / WORKLOADS_PER_NAMESPACE)
}

/// With the bulk that real objects have, and that must be skipped.
fn metadata(name: &str, namespace: &str, uid: &str, labels: &str, owner: &str) -> String {
    let fields = r#""f:field":{".":{},"f:image":{},"f:name":{},"f:resources":{}},"#.repeat(20);
    format!(
        r#""metadata":{{"name":"{name}","namespace":"{namespace}","uid":"{uid}","resourceVersion":"1",
"creationTimestamp":"2026-01-06T09:14:03Z","labels":{{{labels}}},"ownerReferences":[{owner}],
"annotations":{{"prometheus.io/scrape":"true"}},"managedFields":[{{"fieldsV1":{{{fields}".":{{}}}}}}]}}"#
    )
}

fn owner(kind: &str, name: &str, uid: &str) -> String {
    format!(r#"{{"apiVersion":"apps/v1","kind":"{kind}","name":"{name}","uid":"{uid}","controller":true}}"#)
}

fn labels(workload: u32) -> String {
    format!(
        r#""app.kubernetes.io/name":"checkout-{workload}","app.kubernetes.io/instance":"checkout-{workload}-prod",
"app.kubernetes.io/version":"1.42.0","app.kubernetes.io/managed-by":"Helm","team":"team-{}",
"pod-template-hash":"7d9f{workload:06x}""#,
        workload % 200
    )
}

impl Synthetic {
    pub(crate) fn pods(self) -> u32 {
        self.nodes * 30
    }

    pub(crate) fn count(self, resource: &str) -> u32 {
        let workloads = self.pods() / REPLICAS;
        match resource {
            "nodes" => self.nodes,
            "pods" => self.pods(),
            "replicasets" => workloads * REVISIONS,
            "services" => workloads,
            "endpointslices" => workloads * 2,
            "namespaces" => workloads.div_ceil(WORKLOADS_PER_NAMESPACE),
            _ => 0,
        }
    }

    pub(crate) fn pod_name(pod: u32) -> String {
        format!("checkout-{0}-7d9f{0:06x}-x2k4{1}", pod / REPLICAS, pod % REPLICAS)
    }

    pub(crate) fn pod_addresses(self, pod: u32) -> (Ipv4Addr, Ipv6Addr) {
        let (node, host) = (pod % self.nodes, pod / self.nodes + 2);
        (
            (0x0a00_0000 + (node << 8) + host).into(),
            Ipv6Addr::new(0xfd00, 1, node as u16, 0, 0, 0, 0, host as u16),
        )
    }

    pub(crate) fn service_address(pod: u32) -> Ipv4Addr {
        (0xac10_0000 + pod / REPLICAS).into()
    }

    pub(crate) fn object(self, resource: &str, number: u32) -> String {
        match resource {
            "nodes" => Self::node(number),
            "pods" => self.pod(number),
            "services" => Self::service(number),
            "endpointslices" => self.slice(number),
            "replicasets" => {
                let workload = number / REVISIONS;
                let owner = owner("Deployment", &format!("checkout-{workload}"), &uid(1, workload));
                let name = format!("checkout-{workload}-{number:010x}");
                format!(
                    "{{{}}}",
                    metadata(&name, &namespace(workload), &uid(2, number), &labels(workload), &owner)
                )
            }
            _ => {
                let name = namespace(number * WORKLOADS_PER_NAMESPACE);
                let labels = format!(r#""kubernetes.io/metadata.name":"{name}","cost-centre":"{number}""#);
                format!("{{{}}}", metadata(&name, "", &uid(3, number), &labels, ""))
            }
        }
    }

    fn node(number: u32) -> String {
        let labels = format!(
            r#""topology.kubernetes.io/zone":"eu-north-1{}","topology.kubernetes.io/region":"eu-north-1""#,
            number % 3
        );
        format!(
            r#"{{{},"spec":{{"podCIDRs":["{}/24","fd00:1:{number:x}::/64"]}},
"status":{{"addresses":[{{"type":"InternalIP","address":"{}"}}]}}}}"#,
            metadata(&format!("node-{number}"), "", &uid(4, number), &labels, ""),
            Ipv4Addr::from(0x0a00_0000 + (number << 8)),
            Ipv4Addr::from(0xc0a8_0000 + number),
        )
    }

    fn pod(self, number: u32) -> String {
        let (workload, name, (v4, v6)) =
            (number / REPLICAS, Self::pod_name(number), self.pod_addresses(number));
        let (labels, owner) = if workload % 10 == 0 {
            let labels = format!(r#"{},"statefulset.kubernetes.io/pod-name":"{name}""#, labels(workload));
            (labels, owner("StatefulSet", &format!("checkout-{workload}"), &uid(1, workload)))
        } else {
            let set = workload * REVISIONS;
            (labels(workload), owner("ReplicaSet", &format!("checkout-{workload}-{set:010x}"), &uid(2, set)))
        };
        let environment =
            r#"{"name":"SOME_SETTING","value":"a value of the usual sort of length"},"#.repeat(30);
        format!(
            r#"{{{},"spec":{{"nodeName":"node-{}","containers":[{{"name":"main","env":[{environment}{{}}],
"ports":[{{"name":"http","containerPort":8080}},{{"name":"metrics","containerPort":9090}}]}}]}},
"status":{{"phase":"Running","podIPs":[{{"ip":"{v4}"}},{{"ip":"{v6}"}}]}}}}"#,
            metadata(&name, &namespace(workload), &uid(5, number), &labels, &owner),
            number % self.nodes,
        )
    }

    fn service(workload: u32) -> String {
        format!(
            r#"{{{},"spec":{{"clusterIPs":["{}","fd00:2::{workload:x}"],"ports":[{{"port":80}}]}}}}"#,
            metadata(&format!("checkout-{workload}"), &namespace(workload), &uid(6, workload), "", ""),
            Self::service_address(workload * REPLICAS),
        )
    }

    fn slice(self, number: u32) -> String {
        let workload = number / 2;
        let endpoint = |pod| {
            let (v4, v6) = self.pod_addresses(pod);
            let ip = if number.is_multiple_of(2) { v4.to_string() } else { v6.to_string() };
            format!(r#"{{"addresses":["{ip}"],"targetRef":{{"kind":"Pod","uid":"{}"}}}}"#, uid(5, pod))
        };
        let endpoints: Vec<String> = (workload * REPLICAS..(workload + 1) * REPLICAS).map(endpoint).collect();
        let labels = format!(r#""kubernetes.io/service-name":"checkout-{workload}""#);
        format!(
            r#"{{{},"ports":[{{"port":8080}}],"endpoints":[{}]}}"#,
            metadata(&format!("checkout-{number}"), &namespace(workload), &uid(7, number), &labels, ""),
            endpoints.join(","),
        )
    }
}
