//! The chart's other values, judged by a real API server and by the binary.

use podwire_lab::{ControlPlane, Lab, Output};
use serde_json::json;

use crate::CHECKOUT;

fn render(plane: &ControlPlane, values: &str) -> Output {
    plane.as_admin("helm", &["template", "podwire", &format!("{CHECKOUT}/deploy"), "--set", values])
}

#[test]
fn values_as_people_type_them_are_taken_or_refused_with_the_cure() {
    let Some(lab) = Lab::start_with_control_plane() else { return };
    let plane = lab.control_plane().start();
    for (values, cure) in [
        ("hub.replicas=0", "1 or more"),
        ("clickhouse.url=https://me:secret@db/flows", "clickhouse.passwordSecret"),
        ("clickhouse.readerPasswordSecret=reader", "clickhouse.readerUrl"),
        ("clickhouse.url=https://me@db/flows", "clickhouse.readerUrl"),
        ("clickhouse.url=https://me@db/flows,clickhouse.readerUrl=https://me@replica/flows", "of its own"),
        ("clickhouse.url=https://db/flows,clickhouse.readerUrl=https://reader@db/flows", "default user"),
        ("kubectl.groups={system:authenticated}", "kubectl.groups=null"),
        ("tls.secretName=own", "tls.ca"),
        ("bucket.url=https://flows.s3.example", "bucket.endpoint"),
        ("bucket.url=s3://flows,bucket.secret=keys", "bucket.readerSecret"),
        ("metrics.serviceMonitor=true", "metrics.enabled"),
    ] {
        let output = render(&plane, values);
        assert!(!output.status.success() && output.stderr.contains(cure), "{output:?}");
    }

    keeps_a_certificate_that_helm_made(&plane);

    let operators = ["ServiceMonitor", "PrometheusRule"].map(|kind| {
        let (plural, group) = (kind.to_lowercase() + "s", "monitoring.coreos.com");
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                     "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}]},
        })
    });
    plane.apply(&json!({"apiVersion": "v1", "kind": "List", "items": operators}).to_string());
    plane.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
    let values = "image.pullSecrets={login},image.tag=2,agent.podAnnotations.scrape=true,mountedSecrets={otlp},\
        agent.runtimeSocket=unix:///run/crio/crio.sock,agent.settings.table-rows=1000000,\
        agent.settings.range={10.1.0.0/16=db,10.2.0.0/16=cache},tunnel.server=cp.example,\
        clickhouse.url=https://me@db.example/flows,clickhouse.passwordSecret=db,\
        clickhouse.readerUrl=https://reader@db.example/flows,clickhouse.readerPasswordSecret=reader,\
        bucket.url=s3://flows/prod,bucket.retention=90d,agent.accountAnnotations.role=writer,\
                  metrics.enabled=true,metrics.serviceMonitor=true,metrics.labels.release=prometheus,openshift=true,\
        agent.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0]\
        .matchExpressions[0].key=pool,\
        agent.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0]\
        .matchExpressions[0].operator=Exists";
    let manifests = format!("{}/manifests.yaml", lab.files());
    let rendered = render(&plane, values).stdout;
    assert_eq!(render(&plane, values).stdout, rendered);
    assert!(!rendered.contains("system:authenticated"));
    std::fs::write(&manifests, rendered).unwrap();
    plane.kubectl(&["create", "--validate=strict", "-f", &manifests]);

    let pod = &plane.get(&["daemonset/podwire-agent"])["spec"]["template"]["spec"];
    assert!(pod["volumes"].to_string().contains(r#""path":"/run/crio""#), "{pod}");
    let tunnel = plane.get(&["daemonset/podwire-tunnel"])["spec"]["template"]["spec"].to_string();
    assert!(tunnel.contains("--agent-id=$(NODE_NAME)/$(POD_NAME)") && tunnel.contains("metadata.name"));
    let hub = &plane.get(&["statefulset/podwire-hub"])["spec"]["template"]["spec"];
    for (pod, url, secret) in [(pod, "https://me@", "db"), (hub, "https://reader@", "reader")] {
        let [args, env] = ["args", "env"].map(|key| pod["containers"][0][key].to_string());
        assert!(args.contains(url) && env.contains(&format!(r#""name":"{secret}""#)), "{pod}");
    }
    assert!(
        pod.to_string().contains("--bucket-retention=90d")
            && hub.to_string().contains("--bucket=s3://flows/prod")
    );
    assert!(
        hub.to_string().contains("--agent-nodes=kubernetes.io/os=linux,pool,kubernetes.io/arch in (amd64),"),
        "{hub}"
    );
    assert_eq!(
        plane.get(&["serviceaccount/podwire-agent"])["metadata"]["annotations"],
        json!({"role": "writer"})
    );
    let terms = pod["affinity"].to_string();
    assert!(["pool", "kubernetes.io/arch", "fargate"].iter().all(|key| terms.contains(key)), "{terms}");
    let monitor = &plane.get(&["servicemonitor/podwire-agent"])["spec"]["endpoints"][0];
    assert_eq!(monitor["authorization"]["credentials"], json!({"name": "podwire-metrics", "key": "token"}));
    fits_openshift(&plane);
    assert!(
        plane.get(&["prometheusrule/podwire-agent"])["spec"]["groups"][0]["rules"][0]["alert"].is_string()
    );
}

/// OpenShift cannot be had. Its `restricted-v2` is Pod Security's `restricted`, and chooses the user itself.
fn fits_openshift(plane: &ControlPlane) {
    plane.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"]);
    for part in ["statefulset/podwire-hub", "daemonset/podwire-tunnel"] {
        let spec = &plane.get(&[part])["spec"]["template"]["spec"];
        assert!(!spec.to_string().contains("runAsUser"), "{spec}");
        let name = part.replace('/', "-");
        plane.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string(),
        );
    }
    let may_use = |account: &str| {
        let attributes = json!({"group": "security.openshift.io", "resource": "securitycontextconstraints",
                                "name": "privileged", "verb": "use", "namespace": "default"});
        let spec = json!({"user": format!("system:serviceaccount:default:{account}"), "resourceAttributes": attributes});
        let review =
            json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
        std::fs::write(plane.path("/run/review.json"), review.to_string()).unwrap();
        plane.kubectl(&[
            "create",
            "--validate=false",
            "-f",
            "/run/review.json",
            "-o=jsonpath={.status.allowed}",
        ])
    };
    assert_eq!(["podwire-agent", "podwire-hub"].map(may_use), ["true", "false"]);
}

/// As the first release's chart did.
fn keeps_a_certificate_that_helm_made(plane: &ControlPlane) {
    plane.kubectl(&["create", "namespace", "earlier"]);
    let (metadata, data) = (
        json!({"namespace": "earlier", "name": "podwire-hub"}),
        json!({"ca.crt": "the authority", "tls.crt": "a", "tls.key": "b"}),
    );
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "kubernetes.io/tls", "stringData": data});
    plane.apply(&secret.to_string());
    let chart = format!("{CHECKOUT}/deploy");
    let output = plane.as_admin(
        "helm",
        &["template", "podwire", &chart, "-n=earlier", "--dry-run=server", "--take-ownership"],
    );
    assert!(output.stdout.contains(r#""tls.key":"Yg==""#), "{output:?}");
    assert_eq!(output.stdout.matches(r#"ca.crt: "the authority""#).count(), 2);
}
