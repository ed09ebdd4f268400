use std::io::{Read, Write};
use std::net::TcpStream;

use podwire_lab::{Bound, Output};
use podwire_tls::Pem;
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::stage::Stage;
use crate::support::{PODWIRE, lines};

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    assert!(output.status.code() == Some(2) && output.stderr.contains(cause), "{cause}: {output:?}");
    assert_eq!(output.stdout, "");
}

pub(crate) fn strangers_are_refused(stage: &Stage) {
    let (plane, ca) = (&stage.plane, stage.plane.authority());
    let as_nobody = ["flows", "--hub", &stage.url(), "--hub-ca", &ca.files().cert];
    assert_refused(plane.output("env", &[&["HOME=/run", PODWIRE], &as_nobody[..]].concat()), "no credential");
    let cases = [
        (plane.kubeconfig_with_token("not-a-token"), "does not accept the token"),
        (plane.kubeconfig_with_certificate(&ca.expired_client("ada", &["auditors"])), "has expired"),
        (plane.kubeconfig_with_certificate(&ca.client("ada", &["others"])), "forbidden: ada may not get"),
        (stage.account("shop", "idle", Bound::Nothing), "forbidden"),
        (stage.agent_token("n1"), "forbidden"),
    ];
    for (kubeconfig, cause) in cases {
        for command in [&["flows"][..], &["flows", "-f"], &["status"], &["whois", "198.51.100.1:9"]] {
            assert_refused(stage.ask(&kubeconfig, command), cause);
        }
    }
}

/// The whole response.
fn get(stage: &Stage, token: &str, target: &str) -> String {
    let (address, ca) = (stage.plane.v4(7443), stage.plane.authority().files().cert);
    let config = podwire_tls::client_config(&Pem::read(ca.as_ref()).unwrap(), None).unwrap();
    let socket = stage.plane.in_netns(|| TcpStream::connect(address).unwrap());
    let mut stream = StreamOwned::new(ClientConnection::new(config, address.ip().into()).unwrap(), socket);
    let request = format!("GET {target} HTTP/1.1\r\nauthorization: Bearer {}\r\n\r\n", token.trim());
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

pub(crate) fn the_pages_routes_keep_to_a_users_namespace(stage: &Stage) {
    let [dev, idle] = ["dev", "idle"].map(|name| stage.plane.token("shop", name, Bound::Nothing));
    for target in ["/ui/connections", "/ui/totals?group-by=namespace", "/ui/whois?address=198.51.100.1:1"] {
        let response = get(stage, &dev, target);
        assert!(response.starts_with("HTTP/1.1 200"), "{target}: {response}");
        assert!(response.contains("shop") && !response.contains("bank"), "{target}: {response}");
    }
    for (token, target) in [
        (&dev, "/ui/connections?namespace=bank"),
        (&dev, "/ui/links?namespace=bank"),
        (&dev, "/ui/totals?group-by=pod&namespace=bank"),
        (&dev, "/ui/cost?group-by=pod&namespace=bank"),
        (&dev, "/ui/policy?namespace=bank"),
        (&idle, "/ui/window"),
        (&idle, "/ui/connections"),
    ] {
        let response = get(stage, token, target);
        assert!(
            !response.starts_with("HTTP/1.1 200") && response.contains("forbidden"),
            "{target}: {response}"
        );
    }
}

pub(crate) fn the_page_shows_what_a_token_may_see(stage: &Stage) {
    let Some(browser) = Browser::find() else { return };
    let token = stage.plane.token("shop", "dev", Bound::Nothing);
    browser.run(&stage.plane, "sign-in.js", json!({"url": stage.url(), "token": token}));
}

pub(crate) fn rbac_decides_what_a_user_sees(stage: &Stage) {
    let auditor = stage
        .plane
        .kubeconfig_with_certificate(&stage.plane.authority().client("ada", &["staff", "auditors"]));
    let dev = stage.account("shop", "dev", Bound::Nothing);
    let column = |user: &str, args: &[&str], pointer: &str| {
        let output = stage.ask(user, &[&["flows"], args].concat());
        assert!(output.status.success() && output.stderr.contains("node n2: "), "{output:?}");
        lines(&output.stdout)
            .iter()
            .map(|row| row.pointer(pointer).cloned())
            .collect::<Option<Value>>()
            .unwrap()
    };
    assert_eq!(column(&auditor, &[], "/owner/namespace"), json!(["shop", "bank", "shop"]));
    assert_eq!(column(&dev, &[], "/owner/namespace"), json!(["shop"]));
    assert_eq!(column(&auditor, &["--group-by", "proto"], "/bytes"), json!([600]));
    assert_eq!(column(&dev, &["--group-by", "proto"], "/bytes"), json!([100]));
    assert_refused(stage.ask(&dev, &["flows", "-n", "bank"]), "forbidden");
    assert_refused(stage.ask(&dev, &["status"]), "forbidden");
    let [others, unused] =
        [2, 3].map(|port| lines(&stage.ask(&dev, &["whois", &format!("198.51.100.1:{port}")]).stdout));
    assert_eq!((&others[0]["matches"], &others[0]["namespaces"]), (&json!([]), &json!(["shop"])));
    assert_eq!(others[0]["answer"], unused[0]["answer"]);
    let notes = stage.ask(&dev, &["flows"]).stderr;
    assert!(notes.contains("only the namespaces that you may see: shop"), "{notes}");
    let own = lines(&stage.ask(&dev, &["whois", "198.51.100.1:1"]).stdout);
    assert_eq!(own[0]["matches"][0]["owner"]["namespace"], "shop");

    let variables = [format!("PODWIRE_HUB={}", stage.url()), format!("KUBECONFIG=/absent:{auditor}")];
    let status = stage.plane.output("env", &[&variables[0], &variables[1], PODWIRE, "status"]);
    assert_eq!(status.status.code(), Some(1), "{status:?}");
    assert!(status.stdout.contains("node n2: its agent has no link"), "{status:?}");
}
