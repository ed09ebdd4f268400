//! Templates, rules and tokens.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use podwire_lab::Lab;
use serde_json::json;

use crate::asker::ident;
use crate::support::{assert_has, lines};
use crate::{agent, connect, greeter, naming_agent, user};

const RULES: &str = r#"
[[ident-rule]]
namespace = "matrix"
pod = "appservice-irc-.*"
forward-port = 1113

[[ident-rule]]
namespace = "vault"
hide = true

[[ident-rule]]
namespace = "personal-(.+)"
reply = "$1"

[[ident-rule]]
namespace = "shop"
reply = "{workload}"

[[ident-rule]]
reply = "kns-{namespace}"
"#;

#[test]
fn rules_map_and_hide() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    fs::write(node.path("/run/podwire.toml"), RULES).unwrap();
    let _agent = agent(&node, &["--config", "/run/podwire.toml"]);

    for (pod, expected) in [
        (node.pod("vault", "keys"), "ERROR:HIDDEN-USER".to_owned()),
        (node.pod("personal-ada", "shell"), user("ada")),
        (node.pod("shop", "cart-7d9f-x2k4p").label("pod-template-hash", "7d9f"), user("cart")),
        (node.pod("other", "appservice-irc-fake"), user("kns-other")),
    ] {
        let client = pod.start().traffic("client");
        assert_eq!(ident(&lab, connect(&lab, &client)), expected);
    }
}

#[test]
fn a_pod_answers_for_itself_about_its_own_port() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    fs::write(node.path("/run/podwire.toml"), RULES).unwrap();
    let _agent = agent(&node, &["--config", "/run/podwire.toml"]);
    let bridge = node.pod("matrix", "appservice-irc-libera").start();
    let clients = [node.traffic("squatter"), bridge.traffic("bridge")];

    for (to, own) in [(lab.outside().v4(80), bridge.v4(1113)), (lab.outside().v6(80), bridge.v6(1113))] {
        let [_, seen] = clients.each_ref().map(|client| client.connect_from(40_000, to).greeting().peer);
        assert_ne!(seen.port(), 40_000);
        assert_eq!(ident(&lab, seen), "ERROR:UNKNOWN-ERROR");

        let listener = bridge.in_netns(|| TcpListener::bind(own)).unwrap();
        let answering = std::thread::spawn(move || {
            let (mut stream, mut query) = (listener.accept().unwrap().0, String::new());
            BufReader::new(&stream).read_line(&mut query).unwrap();
            stream.write_all(b"40000 , 80 : USERID : UNIX : ada\r\n").unwrap();
            query
        });
        assert_eq!(ident(&lab, seen), user("ada"));
        assert_eq!(answering.join().unwrap(), "40000,80\r\n");
    }
}

#[test]
fn a_name_alters_neither_the_reply_nor_the_log() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let agent = naming_agent(&node);
    for name in ["a:root", "a\r\n1,80:USERID:UNIX:root"] {
        let client = node.pod("shop", name).start().traffic("client");
        let token = token_in(&ident(&lab, connect(&lab, &client)));
        let log = agent.process.stderr();
        assert!(
            log.lines().any(|line| line.contains(&token) && line.contains(&format!("{name:?}"))),
            "{log}"
        );
    }
}

#[test]
fn a_token_is_stable_and_leads_back_to_its_owner() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let running = agent(&node, &[]);
    let token_of = |host: &podwire_lab::Host| {
        let client = host.traffic("client");
        token_in(&ident(&lab, connect(&lab, &client)))
    };
    let owner_of = |token: &str| {
        let output = node.output(crate::support::PODWIRE, &["whois", "--token", token, "-o", "json"]);
        let answer = lines(&output.stdout).pop();
        assert!(answer.is_some(), "{output:?}");
        answer.unwrap()["matches"][0]["owner"].clone()
    };
    let (cart, namesake) = (node.pod("shop", "cart").start(), node.pod("bank", "cart").start());
    let (token, of_namesake, of_process) = (token_of(&cart), token_of(&namesake), token_of(&node));
    assert_has(&owner_of(&token), json!({"namespace": "shop", "name": "cart", "uid": cart.uid()}));
    assert_has(&owner_of(&of_namesake), json!({"namespace": "bank"}));
    assert_has(&owner_of(&of_process), json!({"kind": "process", "process": "client"}));
    assert_eq!(owner_of("aaaaaaaaaa"), json!(null));

    cart.remove();
    running.stop();
    let _agent = agent(&node, &[]);
    assert_has(&owner_of(&format!("~{}", token.to_uppercase())), json!({"uid": cart.uid()}));

    let again = node.pod("shop", "cart").start();
    assert_eq!(token_of(&again), token);
    podwire_lab::wait_until("the latest owner", || owner_of(&token)["uid"] == again.uid());
}

#[track_caller]
fn token_in(reply: &str) -> String {
    let token = reply.strip_prefix("USERID:OTHER:").unwrap_or_default();
    assert!(token.len() == 10 && token.bytes().all(|byte| byte.is_ascii_alphanumeric()), "{reply}");
    token.to_owned()
}
