//! The real agent and the commands, with a real S3 server.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use podwire_lab::{Host, Lab, Output, Receivers, S3, Signal, wait_for, wait_longer_for, wait_until};
use podwire_model::{Record, Timestamp};
use serde_json::{Value, json};

use crate::fleet::{DAY, HOUR, MadeUpNode, Turnstile, on_the_bucket};
use crate::support::{Agent, Counters, PODWIRE, assert_has, lines, now, tally};
use crate::{greeter, post, visit};

const URL: &str = "s3://podwire/prod";

fn agent<'a>(node: &'a Host, s3: &S3, flags: &[&str]) -> Agent<'a> {
    let args = [&["agent", "--cri=none", "--export", URL], flags].concat();
    Agent::started(node, S3::spawn(node, (s3.address(), S3::WRITER), PODWIRE, &args))
}

fn ask(host: &Host, server: SocketAddr, url: &str, args: &[&str]) -> Output {
    S3::spawn(host, (server, S3::READER), PODWIRE, &[args, &["--bucket", url, "-o", "json"]].concat())
        .finish()
}

#[track_caller]
fn whois(host: &Host, server: SocketAddr, url: &str, (address, at): (impl ToString, impl ToString)) -> Value {
    let output =
        ask(host, server, url, &["whois", &address.to_string(), "--at", &at.to_string(), "--within=0s"]);
    lines(&output.stdout).pop().unwrap_or_else(|| panic!("{output:?}"))
}

#[test]
fn a_node_that_is_shut_down_or_vanishes_is_answered_for_and_an_outage_loses_nothing() {
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["weed", "chdb", "duckdb"])) else {
        return;
    };
    let (node, far, _server, to) =
        (lab.node().start(), lab.node().start(), greeter(&lab), lab.outside().v4(80));
    // A busy machine repeats a FIN now and then, and the time-wait stub that answers it is nobody's socket.
    let truth = Counters::with(&node, |name| format!("meta skuid >= 0 tcp dport 80 counter name {name}"));
    let (mut s3, client) = (S3::start(&receivers, &far), node.traffic("client"));
    let server = s3.address();
    let sent = || {
        tally(
            &lines(
                &ask(&far, server, URL, &["flows", "--since=1h", "--port=80", "--group-by=process"]).stdout,
            ),
            "tx",
        )
    };

    let has_all = || {
        let (sent, truth) = (sent(), truth.read("tx"));
        println!("the bucket has {sent:?} of {truth:?}");
        sent == truth
    };

    let mut first = agent(&node, &s3, &["--export-batch-time=1500ms"]);
    // It stays open, so that a question's instant is sure to lie in it.
    let connection = client.connect(to);
    let open = connection.greeting().peer;
    visit(&client, to);
    wait_until("the first bytes", has_all);
    s3.process.freeze();
    client.visit(to, 200, 0..0);
    first.flows_when(&["--port", "80"], |flows| flows.len() == 202);
    assert_has(&first.who_is(open, to), json!({"owner": {"process": "client"}}));
    s3.process.thaw();
    wait_longer_for(2, "what the outage held up", || has_all().then_some(()));
    let during = now();
    let is_exact =
        |answer: &Value| answer["answer"] == "exact" && answer["matches"][0]["owner"]["process"] == "client";
    wait_until("that moment to reach the bucket", || is_exact(&whois(&far, server, URL, (open, &during))));

    first.process.signal(Signal::KILL);
    first.process.wait();
    std::fs::remove_dir_all(node.path("/var/lib/podwire")).unwrap();
    assert!(is_exact(&whois(&far, server, URL, (open, &during))));
    let lost = whois(&far, server, URL, (node.v4(1), now()));
    assert_has(&lost, json!({"answer": "not-recorded"}));
    assert_eq!(lost["gaps"][0]["reason"], "node n1: its history of this time has not reached the bucket");

    // The same name, with a new disk. Its first batch time is not over when it stops.
    let second = agent(&node, &s3, &["--export-batch-time=60s"]);
    client.visit(to, 50, 0..0);

    second.stop();
    assert!(has_all());
    assert!(is_exact(&whois(&far, server, URL, (open, &during))));
    assert!(s3.keys("prod/flows").len() <= 7, "{:?}", s3.keys("prod/flows"));

    other_engines_read_it(&receivers, &far, &s3, truth.read("tx").0);
    let lost =
        s3.keys("prod/flows").into_iter().filter(|key| !key.contains("open")).all(|key| s3.delete(&key));
    assert!(lost && ask(&far, server, URL, &["flows", "--since=1h"]).stderr.contains("damaged or missing"));
}

#[test]
fn no_row_is_counted_twice_or_left_out_after_a_rename_a_restore_or_an_emptied_bucket() {
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["weed"])) else { return };
    let (node, far, _server, to) =
        (lab.node().start(), lab.node().start(), greeter(&lab), lab.outside().v4(80));
    let (s3, client) = (S3::start(&receivers, &far), node.traffic("client"));
    let connections = || {
        let output =
            ask(&far, s3.address(), URL, &["flows", "--since=1h", "--port=80", "--group-by=process"]);
        assert!(!output.stderr.contains("damaged"), "{output:?}");
        lines(&output.stdout).iter().filter_map(|total| total["connections"].as_u64()).sum::<u64>()
    };
    let run = |name: &str, visits| {
        let agent = agent(&node, &s3, &["--node-name", name]);
        client.visit(to, visits, 0..0);
        agent.stop();
        connections()
    };
    assert_eq!(run("before", 10), 10);
    assert_eq!(run("after", 1), 11);
    assert!(s3.keys("prod").iter().all(|key| s3.delete(key)));
    assert_eq!(run("after", 1), 12);

    let folder = node.path("/var/lib/podwire");
    let back_up = |with_note: bool| {
        let files = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let files = files
            .filter(|path| path.is_file() && (with_note || path.extension().is_none_or(|it| it != "state")));
        let backup = Vec::from_iter(files.map(|path| (std::fs::read(&path).unwrap(), path)));
        move || backup.iter().for_each(|(bytes, path)| std::fs::write(path, bytes).unwrap())
    };
    let restore = back_up(false);
    assert_eq!(run("after", 20), 32);
    restore();
    assert_eq!(run("after", 1), 13);

    let restore = back_up(true);
    let go_back = || {
        std::fs::remove_dir_all(&folder).and_then(|()| std::fs::create_dir(&folder)).unwrap();
        restore()
    };
    assert_eq!(run("after", 20), 33);
    go_back();
    assert_eq!(run("after", 1), 14);
    // A clone's history begins with all that its disk had, and the original keeps its own.
    let restore = back_up(true);
    assert_eq!(run("after", 20), 34);
    std::fs::remove_dir_all(&folder).and_then(|()| std::fs::create_dir(&folder)).unwrap();
    restore();
    assert_eq!(run("clone", 1), 34 + 15);
}

fn other_engines_read_it(receivers: &Receivers, host: &Host, s3: &S3, sent: u64) {
    let docs = include_str!("../../../../docs/bucket.md");
    let statements = Vec::from_iter(
        docs.split("```sql\n")
            .skip(1)
            .map(|block| block.split_once("```").unwrap().0.replace("= 443", "= 80")),
    );
    // DuckDB would have to download its own client for S3.
    let folder = tempfile::tempdir().unwrap();
    for key in s3.keys("prod/flows") {
        let path = folder.path().join(&key);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, s3.object(&key).unwrap()).unwrap();
    }
    let rows: Value = serde_json::from_str(
        &receivers.duckdb(folder.path(), &statements[0].replace("s3://BUCKET/PREFIX", "prod")),
    )
    .unwrap();
    assert_eq!(rows, json!([["n1", sent]]));

    let _clickhouse = receivers.clickhouse(Some(host), "/var/lib/clickhouse", &["127.0.0.1", "8123", ""]);
    let sql = statements[1]
        .replace("https://BUCKET.s3.amazonaws.com/PREFIX", &format!("http://{}/podwire/prod", s3.address()));
    let sql = sql.replace("'KEY', 'SECRET'", &format!("'{}', '{}'", S3::READER, S3::secret(S3::READER)));
    assert_eq!(post(host, 8123, "POST /", &sql), Some(format!("n1\t{sent}\n")));
}

#[test]
fn a_question_costs_the_same_whatever_is_kept_and_what_has_expired_goes() {
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["weed"])) else { return };
    let (host, until) = (lab.outside(), Timestamp::from(SystemTime::now()) - HOUR);
    let s3 = S3::start(&receivers, host);
    let turnstile = Turnstile::before(host, s3.address(), Duration::ZERO);
    let node = |number, days| MadeUpNode {
        number,
        until,
        days,
        retention: DAY * 30,
        busy_hours: 1,
        connections: 20,
    };
    let named = |prefix: &str, record: &Record| {
        let answer = whois(
            host,
            turnstile.address,
            &format!("s3://podwire/{prefix}"),
            (record.seen_as(), record.start),
        );
        answer["answer"] == "exact"
            && answer["matches"][0]["owner"]["name"] == json!(record.owner.identity.name)
    };
    let requests = [("small", 1, 2), ("large", 10, 14)].map(|(prefix, nodes, days)| {
        (0..nodes).for_each(|number| node(number, days).upload(host, s3.address(), prefix));
        assert!(named(prefix, &node(0, days).connection((days - 1) * 24, 7)));
        turnstile.take()[0]
    });
    assert!(requests[0] == requests[1] && requests[0] < 12, "{requests:?}");

    // One agent's short retention is no reason to delete another's records.
    MadeUpNode { retention: DAY, ..node(10, 1) }.upload(host, s3.address(), "large");
    let sweep = |days| {
        on_the_bucket(host, s3.address(), "large", async |bucket| {
            bucket.sweep(until + DAY * days).await.unwrap()
        })
    };
    let (oldest, newest) = (node(3, 14).connection(0, 7), node(3, 14).connection(13 * 24, 7));
    sweep(15);
    assert!(named("large", &oldest));
    sweep(20);
    assert!(!named("large", &oldest) && named("large", &newest));
    sweep(32);
    assert_eq!(s3.keys("large"), ["large/format"]);
}

#[test]
fn a_mistake_is_told_with_its_cure() {
    let (Some(lab), Some(receivers)) = (Lab::start(), Receivers::find(&["weed"])) else { return };
    let (host, node) = (lab.outside(), lab.node().start());
    let s3 = S3::start(&receivers, host);
    for (server, user, url, cure) in [
        (s3.address(), S3::READER, "s3://podwire/empty", "holds no podwire history"),
        (s3.address(), "stranger", URL, "check the credentials"),
        (host.v4(1), S3::READER, URL, "that the server is up"),
        (s3.address(), S3::READER, "s3://key:hunter2@podwire", "AWS_ACCESS_KEY_ID"),
    ] {
        let output = S3::spawn(host, (server, user), PODWIRE, &["cost", "--bucket", url]).finish();
        assert!(output.status.code() == Some(2) && output.stderr.contains(cure), "{output:?}");
    }
    let agent = Agent::started(
        &node,
        S3::spawn(&node, (s3.address(), S3::READER), PODWIRE, &["agent", "--cri=none", "--export", URL]),
    );
    let export = wait_for("the refusal", || {
        Some(agent.status()["exports"][0].clone()).filter(|it| it["health"] == "unavailable")
    });
    assert_has(&export, json!({"name": URL, "fix": "check the credentials, and the bucket's policy"}));
}
