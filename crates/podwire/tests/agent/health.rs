//! A record's signs, against `ss`, and its names, against what real programs sent and are.

use std::net::UdpSocket;
use std::time::Duration;

use podwire_lab::{Host, Lab, Listen, LongPath, Serve, wait_until};
use serde_json::{Value, json};

use crate::faulty::{PAUSE, PONDERS, RESETS, TIRES};
use crate::support::{Agent, assert_has, lines};

/// The number after `key` in what `ss` knows of the one connection to `port`. Of `a/b`, the `part`.
fn of_ss(host: &Host, port: u16, key: &str, part: usize) -> f64 {
    let told = host.run("ss", &["-tiH", "state", "established", &format!("dport = :{port}")]);
    let value = told.split_whitespace().find_map(|word| word.strip_prefix(key));
    value.map_or(0.0, |value| value.split('/').nth(part).unwrap().parse().unwrap())
}

fn micros(flow: &Value, key: &str) -> f64 {
    flow[key].as_f64().unwrap_or_else(|| panic!("no {key} in {flow}"))
}

#[test]
fn round_trips_and_retransmits_agree_with_ss() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (client, server) = (node.guest("client").start(), node.guest("server").start());
    client.run("ethtool", &["-K", "eth0", "tx", "off", "tso", "off", "gso", "off"]);
    let (agent, servers, traffic) =
        (Agent::start(&node, &[]), server.traffic("server"), client.traffic("client"));
    let [distant, lossy] = [80, 81].map(|port| server.v4(servers.serve_tcp(Listen::V4(port), Serve::Echo)));
    let _delay = LongPath::to_port(&server, 80, Duration::from_millis(30));

    let connection = traffic.connect(distant);
    connection.round_trips(20, 100);
    wait_until("the round trip of ss", || {
        let rtt = micros(&agent.flow_at(connection.local()), "rtt_us");
        (rtt / 1000.0 / of_ss(&client, 80, "rtt:", 0) - 1.0).abs() < 0.1
    });
    let flow = agent.flow_at(connection.local());
    assert!(
        ["connect_us", "rtt_us", "response_us"].iter().all(|key| micros(&flow, key) >= 30_000.0),
        "{flow}"
    );

    let connection = traffic.connect(lossy);
    server.nft("table ip ill { chain in { type filter hook input priority 0; tcp dport 81 numgen inc mod 10 == 3 drop; }; }");
    connection.round_trips(5, 50_000);
    assert!(of_ss(&client, 81, "retrans:", 1) >= 10.0);
    wait_until("the retransmits of ss", || {
        agent.flow_at(connection.local())["retransmits"].as_f64() == Some(of_ss(&client, 81, "retrans:", 1))
    });
    let total =
        agent.flows(&["--group-by", "port", "--health", "--direction", "out", "--port", "81"]).remove(0);
    assert_eq!(total["retransmits"].as_f64(), Some(of_ss(&client, 81, "retrans:", 1)), "{total}");
}

#[test]
fn a_record_says_how_long_the_server_took_and_who_ended_it() {
    let Some(lab) = Lab::start() else { return };
    let (node, outside) = (lab.node().start(), lab.outside());
    let (agent, client, server) =
        (Agent::start(&node, &[]), node.traffic("client"), outside.traffic("server"));
    let mut faulty = outside.helper("faulty", "faulty_server", &[]);
    faulty.hear();
    let ended = |port: u16| agent.ended(&["--to-port", &port.to_string()], 1).remove(0);
    let [probed, vanishing] =
        [80, 81].map(|port| outside.v4(server.serve_tcp(Listen::V4(port), Serve::Echo)));

    let slow = client.connect(outside.v4(PONDERS));
    slow.round_trips(1, 2);
    slow.finish();
    client.connect(probed).reset();
    node.output("sh", &["-c", &format!("echo GET | busybox nc {} {RESETS}", outside.ipv4())]);
    node.sysctl("net.ipv4.tcp_retries2", "1");
    let lost = client.connect(vanishing);
    lost.round_trips(1, 1);
    outside.nft("table ip ill { chain in { type filter hook input priority 0; tcp dport 81 drop; }; }");
    lost.send(1);

    wait_until("the kernel to give up", || node.run("ss", &["-tH", "dport = :81"]).is_empty());
    lost.close();

    let slow = ended(PONDERS);
    assert_has(&slow, json!({"ended_by": "close", "failed": null}));
    assert!(
        micros(&slow, "response_us") >= PAUSE.as_micros() as f64
            && micros(&slow, "connect_us") < micros(&slow, "response_us"),
        "{slow}"
    );
    assert_has(&ended(80), json!({"ended_by": "client-reset", "failed": null, "response_us": null}));
    assert_has(&ended(RESETS), json!({"ended_by": "server-reset", "failed": true}));
    assert_has(&ended(81), json!({"ended_by": "timeout", "failed": true}));
    let found = agent.output(&["health", "-o", "json"]);
    let rows = Vec::from_iter(
        lines(&found.stdout).into_iter().map(|row| (row["problem"].clone(), row["port"].clone())),
    );
    assert_eq!((found.status.code(), json!(rows)), (Some(1), json!([["reset", RESETS], ["reset", 81]])));
}

#[test]
fn the_names_in_the_hellos_of_curl_and_openssl_are_read_in_any_number_of_segments() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let (client, outside) = (node.guest("client").start(), lab.outside());
    let (agent, server) = (Agent::start(&node, &[]), outside.traffic("server"));
    let [whole, cut] = [443, 444].map(|port| outside.v4(server.serve_tcp(Listen::V4(port), Serve::Echo)));

    // Each fails once it reads its own hello.
    client.output(
        "curl",
        &[
            "-q",
            "--noproxy",
            "*",
            "--resolve",
            &format!("Shop.example:443:{}", whole.ip()),
            "https://Shop.example/",
        ],
    );
    let names = json!({"sni": "shop.example", "dns": "shop.example", "owner": {"process": "curl"}});
    assert_has(&agent.ended(&["--to-port", "443"], 1)[0], names);

    client.run("ethtool", &["-K", "eth0", "tso", "off", "gso", "off"]);
    client.ip("link set eth0 gso_max_segs 1 mtu 140");
    // Its echo may not fit so small a link.
    client.output(
        "timeout",
        &["1", "openssl", "s_client", "-connect", &cut.to_string(), "-servername", "in-pieces.example"],
    );
    let flow = agent.ended(&["--sni", "in-*.example"], 1).remove(0);
    assert!(flow["tx_packets"].as_u64() > Some(5), "{flow}");
}

#[test]
fn a_copy_of_a_program_does_not_pass_for_a_kernel_thread() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let (agent, server, pod) =
        (Agent::start(&node, &[]), lab.outside().traffic("server"), node.pod("shop", "cart").start());
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::Sink));
    let copy = format!("{}/kworker", lab.files());
    pod.sh(&format!("cp \"$(command -v curl)\" {copy}"));
    pod.output(
        "setpriv",
        &[
            "--reuid=4321",
            "--inh-caps=+dac_override",
            "--ambient-caps=+dac_override",
            &copy,
            "-q",
            "--noproxy",
            "*",
            "-m",
            "1",
            &to.to_string(),
        ],
    );

    let flow = agent.ended(&["--exe", "*/kworker", "--user", "4321"], 1).remove(0);
    assert_has(&flow["owner"], json!({"name": "cart", "process": "kworker", "exe": copy, "user": "4321"}));
    assert!(
        flow["owner"]["image"].as_str().is_some_and(|image| image.contains(podwire_lab::Cluster::IMAGE)),
        "{flow}"
    );
}

#[test]
fn a_late_reset_is_a_failure_only_if_the_client_was_waiting() {
    let Some(lab) = Lab::start() else { return };
    let (node, outside) = (lab.node().start(), lab.outside());
    let (agent, client) = (Agent::start(&node, &[]), node.traffic("client"));
    let mut faulty = outside.helper("faulty", "faulty_server", &[]);
    faulty.hear();
    for (is_waiting, failed) in [(false, Value::Null), (true, true.into())] {
        let connection = client.connect(outside.v4(TIRES));
        connection.round_trips(1, 1);
        connection.send(is_waiting.into());
        wait_until("the reset", || node.run("ss", &["-tH", &format!("dport = :{TIRES}")]).is_empty());
        let port = connection.local().port().to_string();
        connection.close();
        assert_has(
            &agent.ended(&["--from-port", &port], 1)[0],
            json!({"ended_by": "server-reset", "failed": failed}),
        );
    }
}

#[test]
fn a_refusal_on_a_pods_own_loopback_is_no_problem() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let (agent, pod) = (Agent::start(&node, &[]), node.pod("shop", "cart").start());
    pod.output("curl", &["-q", "--noproxy", "*", "http://127.0.0.1:81/"]);

    wait_until("the refusal, with its pod as the peer", || {
        agent
            .flows(&["--outcome", "refused", "--to-port", "81"])
            .iter()
            .any(|flow| flow["peer"]["name"] == "cart")
    });
    let found = agent.output(&["health"]);
    assert_eq!((found.status.code(), found.stdout.as_str()), (Some(0), ""));
}

/// Gives SERVFAIL to every question.
pub(crate) fn failing_resolver(_: &[String]) {
    let (socket, mut message) = (UdpSocket::bind("0.0.0.0:53").unwrap(), [0; 512]);
    println!("ready");
    while let Ok((length, asker)) = socket.recv_from(&mut message) {
        message[2..4].copy_from_slice(&[0x81, 0x82]);
        socket.send_to(&message[..length], asker).unwrap();
    }
}

/// Asks for the address of each label that it is told, as a proxy's resolver does.
pub(crate) fn ask_on_one_socket(resolver: &[String]) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect(&resolver[0]).unwrap();
    for label in std::io::stdin().lines().map_while(Result::ok) {
        let header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, label.len() as u8];
        socket.send(&[&header, label.as_bytes(), &[0, 0, 1, 0, 1]].concat()).unwrap();
        println!("{}", socket.recv(&mut [0; 512]).unwrap());
    }
}

#[test]
fn each_failure_of_a_lasting_dns_socket_is_recorded_and_counted() {
    let Some(lab) = Lab::start() else { return };
    let (node, outside) = (lab.node().start(), lab.outside());
    let agent = Agent::start(
        &node,
        &[
            "--metrics-listen=9474",
            "--metrics-scrape-interval=1s",
            "--metrics-filter=broken: dns-error=servfail",
        ],
    );
    let mut resolver = outside.helper("resolver", "failing_resolver", &[]);
    resolver.hear();
    let mut asker = node.helper("asker", "ask_on_one_socket", &[&outside.v4(53).to_string()]);
    let failed = || {
        Vec::from_iter(agent.flows(&["--dns-error", "servfail"]).iter().map(|flow| flow["dns_query"].clone()))
    };

    ["one", "two"].iter().for_each(|name| _ = asker.ask(name));
    wait_until("both names", || failed().len() == 2);
    asker.ask("three");
    wait_until("the third", || failed().len() == 3);

    assert!(["one", "two", "three"].iter().all(|name| failed().contains(&json!(name))), "{:?}", failed());
    wait_until("the filter's counter", || {
        let page = node.run("busybox", &["wget", "-qO-", "http://127.0.0.1:9474/metrics"]);
        page.lines().any(|line| line.starts_with("podwire_filter_connections_total{") && line.ends_with(" 3"))
    });
}
