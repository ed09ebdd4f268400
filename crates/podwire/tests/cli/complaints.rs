//! From a complaint to its verdict and its reply.

use serde_json::{Value, json};

use crate::agent::{Agent, Script, record};

const MINUTES: [u16; 4] = [10, 20, 30, 40];

/// `brute` scans port 22, and tries one server each ten minutes. Each time, another pod fetches a page.
fn agent() -> Agent {
    let call = |workload: &str, pod: u16, minute: u16, port: u16, remote: String| {
        let at = format!("2026-01-06T09:{minute}:03Z");
        let owner = json!({
            "kind": "pod", "namespace": "trial-7", "name": format!("{workload}-{pod}"), "uid": format!("{workload}{pod}"), "process": "hydra",
            "workload": workload, "workload_kind": "Deployment", "namespace_labels": {"customer": "c-4711", "kubernetes.io/metadata.name": "trial-7"},
        });
        record(
            json!({"id": format!("{port:x}"), "owner": owner, "start": at, "end": at, "outside": format!("192.0.2.11:{port}"), "remote": remote, "dns": "git.example"}),
        )
    };
    let tries =
        MINUTES.map(|minute| call("brute", minute / 25, minute, 40_000 + minute, "198.51.100.7:22".into()));
    let others = MINUTES
        .map(|minute| call(&format!("web{minute}"), 0, minute, 50_000 + minute, "203.0.113.1:443".into()));
    let scan = (0..4000)
        .map(|host| call("brute", 0, 15, 1024 + host, format!("198.18.{}.{}:22", host / 250, host % 250)));
    Agent::start(Script {
        records: tries.into_iter().chain(others).chain(scan).collect(),
        has_no_pods: true,
        ..Script::default()
    })
}

fn mail(line: impl Fn(u16) -> String) -> String {
    let lines = MINUTES.map(line).join("\n");
    format!(
        "From: abuse@example.net\nTo: abuse@example.org\nSubject: [Ticket #48213] Abuse from your network\nDate: Wed, 7 Jan 2026 08:00:00 +0000\n\nHello,\n\nplease stop this:\n\n{lines}\n"
    )
}

fn sshd(minute: u16) -> String {
    format!(
        "2026-01-06T09:{minute}:03+00:00 git sshd[7]: Failed password for root from 192.0.2.11 port {} ssh2",
        40_000 + minute
    )
}

fn vague(minute: u16) -> String {
    format!("[2026-01-06 09:{minute}:03 UTC] bad login by 192.0.2.11")
}

#[test]
fn a_mail_gets_its_rows_and_one_verdict_that_names_the_customer() {
    let ran = agent().feed("whois -", mail(sshd));
    for words in [
        "exact: all 4 lines are Deployment trial-7/brute",
        "brute-0, brute-1",
        "trial-7: customer=c-4711\n",
        "git.example",
        "4,000 other addresses on port 22/tcp",
    ] {
        assert!(ran.out.contains(words), "{words}: {ran:?}");
    }
    assert_eq!((ran.code, ran.out.matches("192.0.2.11:400").count()), (0, 4), "{ran:?}");
}

#[test]
fn vague_lines_together_single_out_an_owner() {
    let agent = agent();
    let each = agent.feed("whois - -o json", mail(vague));
    assert_eq!(
        Vec::from_iter(each.json().iter().map(|it| it["answer"].clone())),
        ["ambiguous"; 4],
        "{each:?}"
    );
    assert!(
        each.err.contains("together, likely: only Deployment trial-7/brute fits all 4 lines"),
        "{each:?}"
    );

    let all = agent.feed("whois - --verdict -o json", mail(vague));
    let [verdict] = &all.json()[..] else { panic!("{all:?}") };
    let fits = Value::from_iter(verdict["owners"].as_array().unwrap().iter().map(|it| it["fits"].clone()));
    assert_eq!(
        json!([verdict["verdict"], verdict["strength"], fits, all.code]),
        json!(["likely", "strong", [4, 1, 1, 1, 1], 3])
    );
    let csv = agent.feed("whois - --verdict -o csv", mail(vague)).out;
    assert!(
        csv.lines().nth(1).unwrap().ends_with("strong,4,Deployment trial-7/brute,4,0,4,customer=c-4711"),
        "{csv}"
    );
}

#[test]
fn a_reply_quotes_the_complaint_and_nothing_of_ours() {
    let agent = agent();
    let of_one = agent.run("whois 192.0.2.11:40010 --at 2026-01-06T09:10:03Z --reply");
    let of_a_mail = agent.feed("whois - --reply", mail(sshd));
    assert!(
        of_a_mail.out.contains("48213") && of_a_mail.out.contains("traced all 4 events"),
        "{of_a_mail:?}"
    );
    for ran in [of_one, of_a_mail] {
        assert!(ran.out.contains("2026-01-06T09:10:03Z, 192.0.2.11:40010: found"), "{ran:?}");
        assert!(
            ["brute", "trial", "4711", "10.244.", "hydra", "n1", "git."]
                .iter()
                .all(|secret| !ran.out.contains(secret)),
            "{ran:?}"
        );
    }
}

#[test]
fn a_complaint_that_was_not_read_gets_no_reply() {
    let ran = agent().feed("whois - --reply", "192.0.2.11 soon");
    assert!(ran.code == 2 && ran.out.is_empty(), "{ran:?}");
}

#[test]
fn our_address_is_told_from_theirs_wherever_it_stands() {
    let agent = agent();
    for text in [
        "2026-01-06T09:10:03Z blocked 198.51.100.7:22 192.0.2.11:40010 tcp",
        "2026-01-06T09:10:03Z blocked 192.0.2.11:40010 198.51.100.7:22 tcp",
    ] {
        let ran = agent.feed("whois - -o json", text);
        let answer = &ran.json()[0];
        assert_eq!(
            json!([answer["question"]["address"], answer["answer"]]),
            json!(["192.0.2.11:40010", "exact"]),
            "{ran:?}"
        );
    }
}

#[test]
fn a_question_takes_a_range_of_time_and_their_port_alone() {
    let agent = agent();
    let matches = |flags: &str| {
        let ran = agent.run(&format!("whois 192.0.2.11 -o json --since 2026-01-06T09:19Z {flags}"));
        Vec::from_iter(ran.json()[0]["matches"].as_array().unwrap().iter().map(|it| it["outside"].clone()))
            .len()
    };
    assert_eq!(
        ["--until 2026-01-06T09:30Z", "--until 2026-01-06T09:30Z --peer :22", "--peer :22", "--peer :23"]
            .map(matches),
        [4, 2, 3, 0]
    );
    let backwards = agent.run("whois 192.0.2.11 --since 2026-01-06T09:19Z --until 2026-01-05");
    assert!(backwards.code == 2 && backwards.err.contains("before it begins"), "{backwards:?}");
    let one = agent.run("whois 192.0.2.11:40010 --at 2026-01-06T09:10:03Z");
    assert!(
        ["Deployment trial-7/brute", "customer=c-4711", "git.example", "4,000 other"]
            .iter()
            .all(|words| one.out.contains(words)),
        "{one:?}"
    );
}
