use std::os::unix::fs::PermissionsExt;

use podwire_lab::{
    Authority, Certificate, Cluster, Lab, Listen, Receivers, S3, Serve, full, wait_for, wait_until,
};
use podwire_model::Timestamp;
use serde_json::{Value, json};

use crate::CHECKOUT;
use crate::release::{NAMESPACE, Release};
use crate::support::{PODWIRE, assert_has, lines};
use crate::users;

/// As on Talos.
const BASELINE_BY_DEFAULT: &str = "
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      {apiVersion: pod-security.admission.config.k8s.io/v1, kind: PodSecurityConfiguration, defaults: {enforce: baseline}}
";

#[test]
fn the_chart_installs_names_a_deleted_pod_and_upgrades_under_traffic() {
    let (Some(lab), Some(receivers)) = (Lab::start_with_kubernetes(), Receivers::find(&["weed"])) else {
        return;
    };
    let s3 = S3::start(&receivers, lab.outside());
    let admission = format!("{}/admission.yaml", lab.files());
    std::fs::write(&admission, BASELINE_BY_DEFAULT).unwrap();
    let cluster =
        lab.cluster().api_server_flags(&format!("--admission-control-config-file={admission}")).start();
    let image = format!("{}/image.tar", lab.files());
    cluster.run(format!("{CHECKOUT}/scripts/image.sh"), &[PODWIRE, &image]);
    // ldd lists none of these, and before 2.34 glibc resolves no name without them.
    for module in ["libnss_dns", "libnss_files", "libresolv"] {
        cluster.run("grep", &["-qaP", &format!(r"/{module}\.so\.2\x00"), &image]);
    }
    for node in cluster.nodes() {
        node.run("ctr", &["--namespace", "k8s.io", "images", "import", &image]);
    }
    std::os::unix::fs::symlink(PODWIRE, format!("{}/kubectl-podwire", lab.files())).unwrap();
    let bucket = format!(
        "bucket.url=s3://podwire/lab,bucket.endpoint=http://{},bucket.secret={},bucket.readerSecret={}",
        s3.address(),
        S3::WRITER,
        S3::READER
    );
    let release = Release(&cluster, bucket);
    let too_early = release.ask(&["status"]);
    assert!(too_early.stderr.contains("install the chart"), "{too_early:?}");
    release.prepare();
    for user in [S3::WRITER, S3::READER] {
        let keys =
            S3::variables(s3.address(), user).map(|(name, value)| format!("--from-literal={name}={value}"));
        cluster.kubectl(&["-n", NAMESPACE, "create", "secret", "generic", user, &keys[1], &keys[2]]);
    }
    release.roll_out(&["--set=hub.settings.recheck-interval=2s"]);
    let history = std::fs::metadata(cluster.node(1).path("/var/lib/podwire")).unwrap();
    assert_eq!(history.permissions().mode() & 0o777, 0o700);

    ["shop", "bank"].iter().for_each(|name| cluster.create_namespace(name, &[]));
    let pod = |namespace, name, node| {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": Cluster::IMAGE}]});
        let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": name}});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let pods = [
        pod("shop", "mailer", "n1"),
        pod("shop", "cart", "n1"),
        pod("shop", "web", "n2"),
        pod("bank", "teller", "n2"),
    ];
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string());
    let report = names_a_deleted_pod(&lab, &release);
    let tenant = users::only_viewers_reach_the_hub(&release);
    users::a_tenant_learns_nothing_of_another(&lab, &release, &tenant);
    users::a_follower_outlives(&lab, &release, || upgrades_under_traffic(&release));
    metrics_have_names_only_for_the_token(&release);
    if full() {
        replaces_its_certificate(&release);
        works_with_fewer_rights_and_a_certificate_of_ones_own(&lab, &release);
    }
    answers_for_a_deleted_node_after_a_restart(&release, &report);
    keeps_off_nodes_that_cannot_run_it(&release);
}

/// Returns the question.
fn names_a_deleted_pod(lab: &Lab, release: &Release) -> String {
    let (server, pod) = (lab.outside().traffic("server"), release.0.pod("shop", "mailer"));
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(25), Serve::greet("mail")));
    let connection = pod.traffic("sendmail").connect(to);
    let (seen, at) = (connection.greeting().peer, now().to_string());
    connection.finish();
    release.0.delete_pod(&pod);

    let reported = format!("{}:{}", release.0.external_ip(1), seen.port());
    let answer = release.eventually(&["whois", &reported, "--at", &at, "--within", "1s"], |answers| {
        answers[0]["answer"] == "exact"
    });
    let owner =
        json!({"namespace": "shop", "name": "mailer", "uid": pod.uid(), "process": "sendmail", "zone": "a"});
    assert_has(&answer[0]["matches"][0], json!({"owner": owner, "outside": seen}));
    format!("whois {reported} --at {at} --within 1s")
}

/// As an autoscaler takes a node away.
fn answers_for_a_deleted_node_after_a_restart(release: &Release, report: &str) {
    let (cluster, report) = (release.0, Vec::from_iter(report.split(' ')));
    // The tenants are quiet by now, and podwire's own pods are not.
    let bill = || {
        let output = release.ask(&["cost", "-n", "shop", "--group-by", "pod"]);
        (lines(&output.stdout), output.stderr)
    };
    release.eventually(&["flows", "-n", "shop", "--since", "1h"], |records| {
        records.iter().all(|it| it["peer_unresolved"].is_null())
    });
    let (before, answer) = (bill().0, lines(&release.ask(&report).stdout));
    assert!(before.iter().any(|row| row["pod"] == "cart" && row["class"] == "cross-zone"), "{before:?}");

    let history = cluster.node(1).path("/var/lib/podwire");
    cluster.kubectl(&["delete", "node", "n1"]);
    cluster.kubectl(&[
        "-n",
        NAMESPACE,
        "delete",
        "pods",
        "--field-selector=spec.nodeName=n1",
        "--wait=false",
    ]);
    wait_until("its agent to stop", || {
        std::fs::File::open(history.join("lock")).unwrap().try_lock_shared().is_ok()
    });
    wait_until("its last records to be sent", || !cluster.node(1).path("/run/podwire/agent.sock").exists());
    std::fs::remove_dir_all(history).unwrap();
    cluster.kubectl(&["-n", NAMESPACE, "delete", "pods", "-l=app.kubernetes.io/component=hub", "--force"]);
    let restarted = now();
    release.eventually(&["status"], |status| {
        status[0]["recording"] == true
            && status[0]["started"].as_str().unwrap().parse::<Timestamp>().unwrap()
                > restarted - std::time::Duration::from_secs(1)
    });

    assert_eq!(lines(&release.ask(&report).stdout), answer);
    let by_peer =
        [&["whois", "--peer", answer[0]["matches"][0]["remote"].as_str().unwrap()], &report[2..]].concat();
    assert_has(&lines(&release.ask(&by_peer).stdout)[0], json!({"answer": "exact"}));
    let (after, notes) = bill();
    assert_eq!(after, before);
    assert!(!notes.contains("no hub was watching") && !notes.contains("has left"), "{notes}");
}

fn upgrades_under_traffic(release: &Release) {
    let (cart, web) = (release.0.pod("shop", "cart"), release.0.pod("shop", "web"));
    let (server, client) = (web.traffic("server"), cart.traffic("steady"));
    let to = web.v4(server.serve_tcp(Listen::V4(8080), Serve::greet("web")));
    let connection = client.connect(to);
    connection.greeting();
    let of_client = ["flows", "--since", "1h", "--process", "steady"];
    let before = release.eventually(&of_client, |records| records[0]["peer"]["name"] == "web");
    let certificate = || release.0.get(&["-n", NAMESPACE, "secret", "podwire-hub"])["data"].clone();
    let (first_certificate, began) = (certificate(), now());

    // A round trip or a visit that fails ends the test.
    std::thread::scope(|scope| {
        let changes = ["--set=metrics.enabled=true", "--set=hub.settings.recheck-interval=3s"];
        let upgrade = scope.spawn(move || release.roll_out(&changes));
        let visitor = cart.traffic("visitor");
        while !upgrade.is_finished() {
            connection.round_trips(1, 1000);
            visitor.visit(to, 1, 0..0);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    });
    assert_eq!(certificate(), first_certificate);
    let sent = |record: &Value| record["tx_bytes"].as_u64().unwrap();
    let after = release.eventually(&of_client, |records| sent(&records[0]) > sent(&before[0]));
    assert_eq!((after.len(), &after[0]["id"], after[0].get("end")), (1, &before[0]["id"], None));
    for node in release.eventually(&["status"], |_| true)[0]["nodes"].as_array().unwrap() {
        let time = |gap: &Value, key: &str| gap[key].as_str().unwrap().parse::<Timestamp>().unwrap();
        let gaps: Vec<_> =
            node["gaps"].as_array().unwrap().iter().filter(|gap| time(gap, "to") > began).collect();
        assert!(matches!(gaps[..], [gap] if gap["reason"] == "agent stopped"), "{gaps:?}");
        eprintln!(
            "the upgrade left {} a gap of {:?}",
            node["node"],
            time(gaps[0], "to").since(time(gaps[0], "from"))
        );
    }
}

fn metrics_have_names_only_for_the_token(release: &Release) {
    let (cluster, secret) = (release.0, r#"-o=go-template={{.data.token | base64decode}}"#);
    let token = cluster.kubectl(&["-n", NAMESPACE, "get", "secret", "podwire-metrics", secret]);
    let scrape = |header: &str| {
        let url = format!("http://{}/metrics", cluster.node(1).v4(9474));
        cluster.output("busybox", &["wget", "-qO-", "--header", header, &url])
    };
    let (cart, web) = (cluster.pod("shop", "cart"), cluster.pod("shop", "web"));
    let (server, client) = (web.traffic("server"), cart.traffic("scraped"));
    client.visit(web.v4(server.serve_tcp(Listen::V4(8082), Serve::greet("web"))), 1, 0..0);
    wait_for("a series of shop", || {
        scrape(&format!("Authorization: Bearer {token}")).stdout.contains("shop").then_some(())
    });
    let open = scrape("Accept: */*").stdout;
    assert!(
        open.contains("podwire_recording 1") && open.contains("podwire_metrics_traffic_withheld 1"),
        "{open}"
    );
    assert!(!open.contains("shop"), "{open}");
    assert!(scrape("Authorization: Bearer another-token-of-that-length").stderr.contains("401"));
}

fn keeps_off_nodes_that_cannot_run_it(release: &Release) {
    let node = |name: &str, arch: &str, compute: &str| {
        let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": arch, "eks.amazonaws.com/compute-type": compute});
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
    };
    // The last is one for the DaemonSet, and shows when its controller has seen them all.
    let nodes =
        [node("fargate", "amd64", "fargate"), node("arm", "arm64", "ec2"), node("usual", "amd64", "ec2")];
    release.0.apply(&json!({"apiVersion": "v1", "kind": "List", "items": nodes}).to_string());
    let pods = wait_for("a pod for the new node", || {
        let pods = release.0.get(&["-n", NAMESPACE, "pods", "-l=app.kubernetes.io/component=agent"]);
        Some(pods).filter(|pods| pods.to_string().contains(r#""usual""#))
    });
    let node_of = |pod: &Value| {
        pod.pointer("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0").cloned()
    };
    let mut nodes = pods["items"].as_array().unwrap().iter().map(|pod| node_of(pod).unwrap());
    assert!(nodes.all(|node| node != "arm" && node != "fargate"));
    let status = release.eventually(&["status"], |status| status[0]["gaps"].to_string().contains("usual"));
    assert_eq!(
        (&status[0]["without_agents"], status[0]["gaps"].as_array().unwrap().len()),
        (&json!(["arm", "fargate"]), 1)
    );
}

/// By the steps of `docs/install.md`.
fn replaces_its_certificate(release: &Release) {
    let certificate = || release.0.get(&["-n", NAMESPACE, "secret", "podwire-hub"])["data"]["ca.crt"].clone();
    let first = certificate();
    release.0.kubectl(&["-n", NAMESPACE, "delete", "secret", "podwire-hub"]);
    release.upgrade(&["--reuse-values"]);
    wait_for("a new certificate", || Some(certificate()).filter(|new| new.is_string() && *new != first));
    release.0.kubectl(&[
        "-n",
        NAMESPACE,
        "rollout",
        "restart",
        "statefulset/podwire-hub",
        "daemonset/podwire-agent",
    ]);
    release.roll_out(&["--reuse-values"]);
    assert_ne!(certificate(), first);
}

fn works_with_fewer_rights_and_a_certificate_of_ones_own(lab: &Lab, release: &Release) {
    let authority = Authority::new(lab);
    let Certificate { cert, key } = authority.server(&[&format!("podwire-hub.{NAMESPACE}.svc")]);
    release.0.kubectl(&["-n", NAMESPACE, "create", "secret", "tls", "own", "--cert", &cert, "--key", &key]);
    let ca = format!("--set-file=tls.ca={}", authority.files().cert);
    release.upgrade(&["--set=tls.secretName=own,agent.findOlderSockets=false", &ca, "--force-conflicts"]);

    let (cart, web) = (release.0.pod("shop", "cart"), release.0.pod("shop", "web"));
    let server = web.traffic("server");
    let to = web.v4(server.serve_tcp(Listen::V4(8081), Serve::greet("web")));
    cart.traffic("modest").visit(to, 1, 0..0);
    release.eventually(&["flows", "--process", "modest"], |records| records[0]["peer"]["name"] == "web");
}

fn now() -> Timestamp {
    std::time::SystemTime::now().into()
}
