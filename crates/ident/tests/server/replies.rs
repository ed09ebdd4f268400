//! What templates and rules make of an owner.

use podwire_ident::Settings;
use serde_json::{Value, json};
use tokio::io::BufReader;
use tokio::net::TcpListener;

use crate::{Client, pod, rules, serve, token};

/// `TOKEN` stands for the owner's.
async fn assert_replies(settings: Settings, cases: &[(Value, &str)]) {
    let owners: Vec<_> = cases.iter().map(|(owner, _)| owner.clone()).collect();
    let mut client = Client::connect(1, serve(settings, &owners).0).await;
    for (port, (owner, expected)) in (1..).zip(cases) {
        assert_eq!(client.ask(port).await, expected.replace("TOKEN", &token(owner)), "{owner}");
    }
}

fn replying(template: &str) -> Settings {
    Settings { reply: template.parse().unwrap(), ..Settings::default() }
}

#[tokio::test]
async fn each_field_is_filled_in() {
    let owner = json!({
        "kind": "pod", "namespace": "shop", "name": "db-0", "uid": "u1", "container": "main", "process": "psql",
        "labels": {"statefulset.kubernetes.io/pod-name": "db-0"},
    });
    for (template, expected) in [
        ("{token}", "USERID:OTHER:TOKEN"),
        (" {namespace}.{ Workload } ", "USERID:UNIX:shop.db"),
        ("{name}/{container}/{process}/{uid}", "USERID:OTHER:db-0/main/psql/u1"),
        ("nobody", "USERID:UNIX:nobody"),
    ] {
        assert_replies(replying(template), &[(owner.clone(), expected)]).await;
    }
}

#[tokio::test]
async fn the_token_stands_in_for_a_name_that_is_missing_or_cannot_be_sent() {
    let unit = json!({"kind": "unit", "name": "ssh.service"});
    assert_replies(replying("kns-{namespace}"), &[(unit.clone(), "USERID:OTHER:TOKEN")]).await;
    let cases = [
        (unit, "USERID:UNIX:ssh.service"),
        (json!({"kind": "process", "name": "cart"}), "USERID:OTHER:TOKEN"),
        (json!({"kind": "pod", "uid": "u1"}), "ERROR:UNKNOWN-ERROR"),
        (pod("shop", "a\r\n1,6667:USERID:UNIX:root"), "USERID:OTHER:TOKEN"),
        (pod("shop", &"a".repeat(101)), "USERID:OTHER:TOKEN"),
        (pod("shop", ""), "USERID:OTHER:TOKEN"),
        (json!({"kind": "unknown"}), "ERROR:NO-USER"),
        (json!({"kind": "container", "name": "0a1b", "unresolved": true}), "ERROR:UNKNOWN-ERROR"),
    ];
    assert_replies(replying("{name}"), &cases).await;
}

#[tokio::test]
async fn the_first_rule_that_matches_whole_names_wins() {
    let rules = rules(
        r#"rule = [
            { namespace = "secret|vault", hide = true },
            { namespace = "personal-(.+)", pod = "bot-(\\d+)", reply = "${1}bot$2" },
            { namespace = "personal-(.+)", reply = "$1" },
            { pod = "irc", reply = "{token}", system = "UNIX" },
            { namespace = ".*", reply = "kns-{namespace}" },
            { hide = true },
        ]"#,
    );
    let cases = [
        (pod("secret", "irc"), "ERROR:HIDDEN-USER"),
        (pod("secrets", "a"), "USERID:UNIX:kns-secrets"),
        (pod("personal-ada", "bot-7"), "USERID:UNIX:adabot7"),
        (pod("personal-ada", "bot-7x"), "USERID:UNIX:ada"),
        (pod("not-personal-ada", "a"), "USERID:UNIX:kns-not-personal-ada"),
        (pod("shop", "irc"), "USERID:UNIX:TOKEN"),
        (json!({"kind": "process", "name": "irc"}), "ERROR:HIDDEN-USER"),
    ];
    assert_replies(Settings { rules: rules.unwrap(), ..Settings::default() }, &cases).await;
}

#[tokio::test]
async fn a_pod_that_answers_badly_or_never_gives_an_error() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let rules = rules(&format!("rule = [{{ namespace = 'irc', forward-port = {port} }}]")).unwrap();
    let (server, _) = serve(Settings { rules, ..Settings::default() }, &[pod("irc", "bridge")]);
    let mut client = Client::connect(1, server).await;
    for (answer, expected) in [
        ("40000 , 6667 : USERID : UNIX : ada\n9,9:USERID:UNIX:root\r\n", "USERID:UNIX:ada"),
        ("1,6667:USERID:UNIX:ada\r\n", "ERROR:UNKNOWN-ERROR"),
        (&"a".repeat(2000), "ERROR:UNKNOWN-ERROR"),
        ("", "ERROR:UNKNOWN-ERROR"),
    ] {
        let pod = async {
            let mut asker = Client(BufReader::new(listener.accept().await.unwrap().0));
            assert_eq!(asker.line().await, "40000,6667\r\n");
            asker.send(answer).await;
            asker
        };
        assert_eq!(tokio::join!(client.ask(1), pod).0, expected);
    }
    drop(listener);
    assert_eq!(client.ask(1).await, "ERROR:UNKNOWN-ERROR");
}
