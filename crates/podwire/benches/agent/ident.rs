//! Ident queries a second, against `oidentd -m` on the same node, and as the conntrack table grows.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use podwire_lab::{Host, Lab, Listen, Serve, Servers, patience, wait_until};

use crate::measure::{Sample, micros};
use crate::support::Agent;

const CONNECTIONS: usize = 50;
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(2);
const OIDENTD_PORT: u16 = 1113;

pub(crate) fn run(lab: &Lab) {
    let Some(servers) = Servers::find() else { std::process::exit(1) };
    let node = lab.node().with_containerd().start();
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout", "600");
    // The queries' own connections would otherwise swell the table that is being measured.
    node.nft(&format!(
        "table inet queries {{
             chain in {{ type filter hook prerouting priority raw; tcp dport {{ 113, {OIDENTD_PORT} }} notrack; }}
             chain out {{ type filter hook output priority raw; tcp sport {{ 113, {OIDENTD_PORT} }} notrack; }}
         }}"
    ));
    let outside = lab.outside();
    outside
        .nft("table inet sink { chain in { type filter hook input priority 0; meta l4proto udp drop; }; }");
    // A connection for each query would soon leave the asker no free port.
    outside.sysctl("net.ipv4.tcp_max_tw_buckets", "0");
    let server = outside.traffic("server");
    let to = outside.v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let flags = [
        "--idle-timeout",
        "10m",
        "--max-memory",
        "736MiB",
        "--ident-listen",
        "0.0.0.0:113",
        "--ident-reply",
        "{name}",
    ];
    let agent = Agent::start(&node, &flags);

    let pod = node.pod("shop", "cart").start();
    let client = pod.traffic("client");
    let ports: Vec<_> = (0..CONNECTIONS).map(|_| client.connect(to).greeting().peer.port()).collect();

    // oidentd reads its replies for masqueraded hosts from one fixed path, so this node gets its own /etc.
    node.sh(&format!(
        "mkdir /run/etc
         cp -L /etc/passwd /etc/group /etc/hosts /etc/services /etc/protocols /run/etc 2>/dev/null || true
         echo 'hosts: files' >/run/etc/nsswitch.conf
         echo '{} cart UNIX' >/run/etc/oidentd_masq.conf
         mount -n --bind /run/etc /etc",
        pod.ipv4()
    ));
    let listen = format!("--port={OIDENTD_PORT}");
    let options = ["--masquerade", "--foreground", "--nosyslog", "--quiet", "--address=0.0.0.0", &listen];
    let _oidentd = servers.spawn(&node, "oidentd", &options);
    wait_until("oidentd to listen", || node.run("ss", &["-Hltn"]).contains(&format!(":{OIDENTD_PORT}")));

    let behind = node.guest("behind").forwarded().start();
    let entries =
        || node.sh("cat /proc/sys/net/netfilter/nf_conntrack_count").trim().parse::<usize>().unwrap();
    let mut medians = Vec::new();
    for wanted in [100_usize, 10_000, 100_000] {
        behind.helper("flood", "flood", &[&wanted.saturating_sub(entries()).to_string()]).close();
        wait_until("the agent to take them in", || {
            agent.status()["open_connections"].as_u64() >= Some(wanted as u64 * 9 / 10)
        });
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            ours.extend(round(outside, node.v4(113), &ports));
            if wanted == 10_000 {
                theirs.extend(round(outside, node.v4(OIDENTD_PORT), &ports));
            }
        }
        let (rate, ours) = (per_second(&ours), Sample::of(ours));
        println!(
            "{:>6} entries: {rate:.0} queries a second; {:.0} µs each, with its connection (p99 {:.0})",
            entries(),
            ours.median(),
            ours.quantile(0.99)
        );
        if !theirs.is_empty() {
            let peer = per_second(&theirs);
            println!(
                "        oidentd -m: {peer:.0} a second; podwire answers {:.0} times as many",
                rate / peer
            );
        }
        medians.push(ours.median());
    }
    println!("100,000 entries against 100: {:.2} times as long", medians[2] / medians[0]);
}

/// The microseconds of each query. As a real client does, it connects for each, and waits for the answer.
fn round(outside: &Host, server: SocketAddr, ports: &[u16]) -> Vec<f64> {
    let ask = |port| {
        let (began, mut reply) = (Instant::now(), String::new());
        let mut stream = TcpStream::connect(server).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        stream.write_all(format!("{port},80\r\n").as_bytes()).unwrap();
        BufReader::new(stream).read_line(&mut reply).unwrap();
        let took = micros(began.elapsed());
        assert_eq!(reply, format!("{port},80:USERID:UNIX:cart\r\n"), "from {server}");
        took
    };
    let began = Instant::now();
    outside.in_netns(|| ports.iter().cycle().take_while(|_| began.elapsed() < ROUND).map(ask).collect())
}

fn per_second(micros: &[f64]) -> f64 {
    1e6 * micros.len() as f64 / micros.iter().sum::<f64>()
}
