//! A pod tries passwords on a real sshd, fail2ban complains, and the pod is gone by the time that anyone asks.

mod gateway;

use std::fs;
use std::time::Duration;

use podwire_lab::{Lab, Listen, Node, Pod, Serve, Sshd, wait_for};
use serde_json::{Value, json};

use self::gateway::{Gateway, NODE, PRIVATE};
use crate::support::{Agent, assert_has, lines};
use crate::{now, wait_past};

/// Stays clear of the agent's start, even for a time that is given to the second.
const WITHIN: [&str; 2] = ["--within", "1s"];
const CLEAR: Duration = Duration::from_secs(2);

/// Our end and the time, as a line of sshd's log has them.
struct Seen {
    address: String,
    at: String,
}

impl Seen {
    fn in_log(sshd: &Sshd, user: &str) -> Self {
        let words = format!("Failed password for invalid user {user} from ");
        let line =
            wait_for("sshd's line", || sshd.log().lines().find(|it| it.contains(&words)).map(str::to_owned));
        let address = line.split_once(&words).unwrap().1.trim_end_matches(" ssh2").to_owned();
        Self { address, at: line.split(' ').next().unwrap().to_owned() }
    }

    #[track_caller]
    fn ask(&self, agent: &Agent, more: &[&str]) -> Value {
        agent.whois(&self.address, &[&["--at", &self.at], &WITHIN[..], more].concat())
    }
}

fn start_pods(node: &Node) -> (Agent<'_>, [Pod; 2]) {
    let agent = Agent::start(node, &[]);
    assert!(agent.output(&["flows"]).status.success());
    let clear = now() + CLEAR;
    let pods = ["guesser", "bystander"].map(|name| node.pod("shop", name).start());
    wait_past(clear);
    (agent, pods)
}

/// Gives the mails.
fn guess_and_go(sshd: &Sshd, pod: &Pod) -> [String; 3] {
    ["admin", "oracle", "guest"].iter().for_each(|user| sshd.try_password(pod, user));
    let mails = sshd.mails();
    pod.remove();
    let seen = Seen::in_log(sshd, "admin").address;
    assert!(mails.iter().all(|mail| fs::read_to_string(mail).unwrap().contains(&seen)));
    mails
}

#[track_caller]
fn assert_names(answer: &Value, name: &str) {
    assert_has(answer, json!({"answer": "exact"}));
    assert_has(
        &answer["matches"][0],
        json!({"owner": {"namespace": "shop", "name": name, "process": "ssh"}}),
    );
}

#[track_caller]
fn assert_mails_name_the_guesser(agent: &Agent, mails: &[String], flags: &[&str]) {
    for mail in mails {
        let output = agent.output(&[&["whois", "--file", mail], &WITHIN[..], flags].concat());
        let is_named = output.stdout.contains("shop/guesser") && !output.stdout.contains("bystander");
        assert!(output.status.success() && is_named, "{output:?}\n{}", fs::read_to_string(mail).unwrap());
    }
}

#[test]
fn the_pod_that_fail2ban_complains_of_is_named_after_it_is_gone() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let Some(sshd) = Sshd::start(&lab) else { return };
    let (agent, [guesser, bystander]) = start_pods(&node);

    let mails = guess_and_go(&sshd, &guesser);
    sshd.try_password(&bystander, "backup");
    wait_past(now() + CLEAR);

    assert_names(&Seen::in_log(&sshd, "admin").ask(&agent, &[]), "guesser");
    assert_names(&Seen::in_log(&sshd, "backup").ask(&agent, &[]), "bystander");
    assert_mails_name_the_guesser(&agent, &mails, &[]);
}

#[test]
fn it_is_named_through_a_second_nat_by_each_clouds_log() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let Some(sshd) = Sshd::start(&lab) else { return };
    let gateway = Gateway::start(&lab, &node, sshd.node());
    let server = sshd.node().traffic("web");
    let web = sshd.node().v4(server.serve_tcp(Listen::V4(443), Serve::greet("web")));
    let (agent, [guesser, bystander]) = start_pods(&node);

    let client = bystander.traffic("client");
    let lasting = client.connect(web);
    let mails = guess_and_go(&sshd, &guesser);
    // sshd's lines about it have the same address, so it waits until the mails are out.
    sshd.try_password(&bystander, "a-user-whose-long-name-makes-for-other-counts");
    wait_past(now() + CLEAR);
    gateway.wait_for_entry(client.visit(web, 1, 0..0).remove(0).greeting.peer);
    lasting.finish();

    let guess = Seen::in_log(&sshd, "admin");
    let slip = Seen::in_log(&sshd, "a-user-whose-long-name-makes-for-other-counts");
    assert_eq!(guess.ask(&agent, &[])["answer"], "not-recorded");

    let write = |name: &str, text: String| {
        let path = format!("{}/{name}", lab.files());
        fs::write(&path, text).unwrap();
        path
    };
    let entries = gateway.cloud_nat_entries();
    let as_lines = |entries: &[Value]| entries.iter().map(|entry| format!("{entry}\n")).collect();
    let logs = [
        write("sink.json", as_lines(&entries)),
        write("read.json", format!("{:#}", json!(entries))),
        write("custom.log", gateway.flow_log(true)),
        write("default.log", gateway.flow_log(false)) + ".gz",
    ];
    node.run("gzip", &[logs[3].trim_end_matches(".gz")]);
    let (public, peer) = (gateway.node.ipv4().to_string(), sshd.node().ipv4().to_string());
    let mapping = format!("{public}={PRIVATE}");
    let questions =
        write("questions", [&guess, &slip].map(|it| format!("{} {}\n", it.address, it.at)).concat());

    for log in &logs {
        let mut flags = vec!["--nat-log", log];
        if log.contains(".log") {
            // A flow log does not have the public address.
            assert_has(&guess.ask(&agent, &flags), json!({"answer": "ambiguous", "candidates_from": 0}));
            assert_names(&guess.ask(&agent, &[&flags[..], &["--peer", &peer]].concat()), "guesser");
            flags.extend(["--public-address", &mapping]);
        }
        assert_mails_name_the_guesser(&agent, &mails, &flags);
        let answer = guess.ask(&agent, &flags);
        assert_names(&answer, "guesser");
        let (link, record) = (&answer["gateway"][0], &answer["matches"][0]);
        assert_has(link, json!({"file": log, "inside": record["outside"], "id": record["id"]}));
        let whois = |args: &[&str]| agent.output(&[&["whois"], args, &WITHIN, &flags].concat()).stdout;
        let table = whois(&[&guess.address, "--at", &guess.at]);
        assert!(table.contains(&format!("{log} line {}", link["line"])), "{table}");
        assert!(table.contains(&format!("came from {NODE}:")), "{table}");

        let answers = lines(&whois(&["--file", &questions, "-o", "json"]));
        assert_names(&answers[0], "guesser");
        assert_names(&answers[1], "bystander");
        assert!(whois(&["--file", &questions]).contains(&format!("{log}:{}", link["line"])));

        // Without our port, the peer's port tells the two pods apart, and its address does not.
        let vague = Seen { address: public.clone(), at: guess.at.clone() };
        let answer = vague.ask(&agent, &[&flags[..], &["--peer", &web.to_string()]].concat());
        assert_has(&answer, json!({"answer": "exact"}));
        assert_eq!(answer["matches"][0]["owner"]["name"], "bystander");
        assert_eq!(vague.ask(&agent, &[&flags[..], &["--peer", &peer]].concat())["answer"], "ambiguous");

        let answer = Seen { at: "2h ago".to_owned(), ..vague }.ask(&agent, &flags);
        assert!(answer["reason"].as_str().unwrap().contains("log does not cover"), "{answer}");
    }

    // Cloud NAT has left out the entry.
    let port = guess.address.rsplit(' ').next().unwrap().parse::<u16>().unwrap();
    let mut rest = entries.clone();
    rest.retain(|entry| {
        entry["jsonPayload"]["connection"]["nat_port"] != port
            || entry["jsonPayload"]["connection"]["dest_port"] != 22
    });
    let flags = ["--nat-log", &write("rest.json", as_lines(&rest)), "--peer", &sshd.address().to_string()];
    let answer = guess.ask(&agent, &flags);
    assert_has(&answer, json!({"answer": "ambiguous", "candidates_from": 0}));
    assert_eq!(answer["matches"][0]["owner"]["name"], "guesser");
}
