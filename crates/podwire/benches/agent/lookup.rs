//! How long a live look-up takes, with a small conntrack table and with a large one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use podwire_lab::{Lab, Listen, Serve, wait_until};

use crate::measure::{Sample, memory, micros};
use crate::support::Agent;

const CONNECTIONS: usize = 50;
const LOOKUPS: usize = 20_000;

pub(crate) fn run(lab: &Lab) {
    let node = lab.node().with_containerd().start();
    node.sysctl("net.netfilter.nf_conntrack_udp_timeout", "600");
    lab.outside()
        .nft("table inet sink { chain in { type filter hook input priority 0; meta l4proto udp drop; }; }");
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let agent = Agent::start(&node, &["--idle-timeout", "10m", "--max-memory", "736MiB"]);

    let pod = node.pod("shop", "cart").start();
    let client = pod.traffic("client");
    let connections: Vec<_> = (0..CONNECTIONS).map(|_| client.connect(to)).collect();
    let question = |seen| format!("/v1/whois?address={seen}&peer={to}");
    let questions: Vec<_> =
        connections.iter().map(|connection| question(connection.greeting().peer)).collect();
    // Forwarded entries are the hardest on the agent: it keeps a record for each, and polls them all.
    let behind = node.guest("behind").forwarded().start();
    let entries =
        || node.sh("cat /proc/sys/net/netfilter/nf_conntrack_count").trim().parse::<usize>().unwrap();

    let mut medians = Vec::new();
    for wanted in [100_usize, 100_000] {
        behind.helper("flood", "flood", &[&wanted.saturating_sub(entries()).to_string()]).close();
        wait_until("the agent to take them in", || {
            agent.status()["open_connections"].as_u64() >= Some(wanted as u64 * 9 / 10)
        });
        let mut api = Api(BufReader::new(UnixStream::connect(node.path("/run/podwire/agent.sock")).unwrap()));
        questions.iter().for_each(|question| drop(api.get(question)));

        let (mut lookups, mut refusals) = (Vec::new(), Vec::new());
        for question in questions.iter().cycle().take(LOOKUPS) {
            let (took, answer) = api.get(question);
            assert!(answer.contains("\"exact\"") && answer.contains("\"cart\""), "{answer}");
            lookups.push(micros(took));
            refusals.push(micros(api.get("/v1/nothing").0));
        }
        let began = Instant::now();
        node.in_netns(|| std::fs::read("/proc/thread-self/net/nf_conntrack").unwrap());
        let table = micros(began.elapsed());

        let (lookups, refusals) = (Sample::of(lookups), Sample::of(refusals));
        println!(
            "{:>6} entries: {:.0} µs a look-up through the socket (p99 {:.0}), of which {:.0} µs is any request's; \
             1/{:.0} of a read of the procfs table; agent {:.0} MiB",
            entries(),
            lookups.median(),
            lookups.quantile(0.99),
            refusals.median(),
            table / lookups.median(),
            memory(agent.process.pid(), "VmRSS")
        );
        medians.push(lookups.median());
    }
    println!("large table against small: {:.2} times as long", medians[1] / medians[0]);
}

/// Makes as many conntrack entries as its argument says, a few thousand at a time.
pub(crate) fn flood(arguments: &[String]) {
    let count: usize = arguments[0].parse().unwrap();
    for (batch, first) in (0..count).step_by(2000).enumerate() {
        let socket =
            UdpSocket::bind(("0.0.0.0", 20_000 + u16::try_from(count % 997 + batch).unwrap())).unwrap();
        for port in 1..=u16::try_from((count - first).min(2000)).unwrap() {
            socket.send_to(b"x", ("192.0.2.1", port)).unwrap();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

struct Api(BufReader<UnixStream>);

impl Api {
    /// How long the answer took, and its body.
    fn get(&mut self, path: &str) -> (Duration, String) {
        let request = format!("GET {path} HTTP/1.1\r\nhost: podwire\r\n\r\n");
        let began = Instant::now();
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head = (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let length =
            head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last().unwrap();
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).unwrap();
        (began.elapsed(), String::from_utf8(body).unwrap())
    }
}
