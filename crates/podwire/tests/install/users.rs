//! What the chart lets a tenant reach and see.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;

use podwire_lab::{Bound, Lab, Listen, Serve, wait_for, wait_longer_for, wait_until};
use serde_json::{Value, json};

use crate::release::{NAMESPACE, Release};
use crate::support::lines;

/// Returns the kubeconfig of one who may view `shop`.
pub(crate) fn only_viewers_reach_the_hub(release: &Release) -> String {
    let cluster = release.0;
    let kubeconfig = cluster.kubeconfig_with_token(&cluster.token("shop", "default", Bound::Nothing));
    let may_forward = |pod: &str| {
        let asked = ["auth", "can-i", "create", pod, "--subresource=portforward", "-n", NAMESPACE];
        cluster.try_kubectl(&[&asked[..], &["--kubeconfig", &kubeconfig]].concat()).stdout.trim() == "yes"
    };
    let flows = ["flows", "--since", "1h", "--kubeconfig", &kubeconfig];
    let refused = release.ask(&flows);
    assert!(refused.stderr.contains("podwire-viewer") && !may_forward("pods/podwire-hub-0"), "{refused:?}");

    let bind = || {
        let binding = [
            "create",
            "rolebinding",
            "flows",
            "--clusterrole=podwire-viewer",
            "--serviceaccount=shop:default",
        ];
        cluster.kubectl(&[&["-n", "shop"], &binding[..]].concat());
        wait_until("the way to the hub to open", || may_forward("pods/podwire-hub-0"));
    };
    bind();
    cluster.kubectl(&["-n", "shop", "delete", "rolebinding", "flows"]);
    wait_until("the way to the hub to close", || !may_forward("pods/podwire-hub-0"));
    bind();
    assert!(!may_forward("pods/podwire-agent-x"));
    let records = release.eventually(&flows, |_| true);
    assert!(records.iter().all(|record| record["owner"]["namespace"] == "shop"), "{records:?}");
    kubeconfig
}

pub(crate) fn a_tenant_learns_nothing_of_another(lab: &Lab, release: &Release, tenant: &str) {
    let (cart, teller) = (release.0.pod("shop", "cart"), release.0.pod("bank", "teller"));
    let (server, caller, prober) =
        (lab.outside().traffic("server"), teller.traffic("payer"), cart.traffic("prober"));
    let called = lab.outside().v4(server.serve_tcp(Listen::V4(443), Serve::greet("payments")));
    let connection = caller.connect(called);
    connection.greeting();
    prober.scan(teller.v4(81).ip(), &[81], std::time::Duration::from_secs(5));

    let probe = ["flows", "--since", "1h", "--process", "prober"];
    release.eventually(&probe, |records| records[0]["peer"]["labels"]["app"] == "teller");
    let ask = |args: &[&str]| lines(&release.ask(&[args, &["--kubeconfig", tenant]].concat()).stdout);
    assert_eq!(ask(&probe)[0]["peer"], json!({"kind": "unknown"}));
    assert_eq!(ask(&[&probe[..], &["--to-label", "app=teller"]].concat()), Vec::<Value>::new());

    let [called, uncalled] = [called, lab.outside().v4(444)].map(|peer| peer.to_string());
    release.eventually(&["whois", "--peer", &called], |answers| {
        answers[0]["matches"][0]["owner"]["name"] == "teller"
    });
    let now = podwire_model::Timestamp::from(std::time::SystemTime::now()).to_string();
    for when in [&[][..], &["--at", &now, "--within", "1s"]] {
        let [one, other] = [&called, &uncalled].map(|peer| ask(&[&["whois", "--peer", peer], when].concat()));
        assert_eq!((&one[0]["answer"], &one[0]["namespaces"]), (&json!("none"), &json!(["shop"])), "{one:?}");
        assert_eq!(one, other);
    }
}

/// `restart` replaces the hub's pods, and with them the port-forward. The token, from a login plugin, ends before that.
pub(crate) fn a_follower_outlives(lab: &Lab, release: &Release, restart: impl FnOnce()) {
    let (cluster, file) = (release.0, |name: &str| format!("{}/{name}", lab.files()));
    let log_in = |secret: &str| {
        cluster.kubectl(&["-n", "shop", "create", "secret", "generic", secret]);
        let bound = ["--bound-object-kind=Secret", "--bound-object-name", secret];
        let token = cluster.kubectl(&[&["-n", "shop", "create", "token", "default"], &bound[..]].concat());
        let status = json!({"token": token.trim()});
        let reply = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        std::fs::write(file("credential"), reply.to_string()).unwrap();
    };
    log_in("first");
    std::fs::write(file("login"), format!("#!/bin/sh\ncat {}\n", file("credential"))).unwrap();
    std::fs::set_permissions(file("login"), PermissionsExt::from_mode(0o755)).unwrap();
    let kubeconfig = cluster.kubeconfig_with_token("none");
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": file("login"), "interactiveMode": "Never"});
    let mut config: Value = serde_json::from_str(&cluster.kubectl(&[
        "config",
        "view",
        "--raw",
        "-o=json",
        "--kubeconfig",
        &kubeconfig,
    ]))
    .unwrap();
    config["users"][0]["user"] = json!({"exec": exec});
    std::fs::write(&kubeconfig, config.to_string()).unwrap();

    let start = |args: &[&str]| {
        cluster.spawn_as_admin("kubectl", &[&["podwire"], args, &["--kubeconfig", &kubeconfig]].concat())
    };
    let (mut follower, page) = (start(&["flows", "-f", "-o", "json"]), start(&["ui"]));
    wait_until("it to follow", || follower.stderr().contains("following"));
    let url = wait_for("the page's URL", || page.stdout().lines().next().map(str::to_owned));
    log_in("second");
    cluster.kubectl(&["-n", "shop", "delete", "secret", "first"]);
    restart();

    let (cart, server) = (cluster.pod("shop", "cart"), lab.outside().traffic("server"));
    let (to, client) =
        (lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("web"))), cart.traffic("afterwards"));
    wait_longer_for(2, "a connection to be followed", || {
        assert!(follower.is_running(), "{}", follower.stderr());
        client.visit(to, 1, 0..0);
        follower.stdout().contains("afterwards").then_some(())
    });
    let told = follower.stderr();
    assert!(
        !told.contains("the hub was not followed") && told.matches("this covers only").count() == 1,
        "{told}"
    );
    let intervals = lines(&follower.stdout());
    let distinct =
        HashSet::<String>::from_iter(intervals.iter().map(|it| format!("{} {}", it["node"], it["seq"])));
    assert_eq!(distinct.len(), intervals.len());
    let (site, token) = url.split_once("/?token=").unwrap();
    let header = format!("Authorization: Bearer {token}");
    let answer = cluster
        .run("busybox", &["wget", "-qO-", "--header", &header, &format!("{site}/ui/connections?since=5m")]);
    assert!(answer.contains("afterwards"), "{answer}");
}
