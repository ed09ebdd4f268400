//! The agent's own CPU and memory: idle, and under a stream of short connections through masquerade.

use std::time::{Duration, Instant};

use podwire_lab::{Lab, Listen, Serve, wait_until};

use crate::measure::{cpu_time, memory, micros};
use crate::support::Agent;

const IDLE: Duration = Duration::from_secs(10);
const CONNECTIONS: u32 = 100_000;
const AT_A_TIME: u32 = 2_000;

pub(crate) fn run(lab: &Lab) {
    let node = lab.node().with_containerd().start();
    // The table is the whole machine's, and must not fill up.
    node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_time_wait", "2");
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(80), Serve::greet("outside")));
    let pod = node.pod("shop", "cart").start();
    let client = pod.traffic("client");
    let agent = Agent::start(&node, &[]);
    let pid = agent.process.pid();

    let before = cpu_time(pid);
    std::thread::sleep(IDLE);
    let share = cpu_time(pid).saturating_sub(before).as_secs_f64() / IDLE.as_secs_f64();
    println!("idle: {:.2}% of a core, {:.0} MiB", share * 100.0, memory(pid, "VmRSS"));

    let (began, before, clients_before) = (Instant::now(), cpu_time(pid), cpu_time(client.pid()));
    for _ in 0..CONNECTIONS / AT_A_TIME {
        client.visit(to, AT_A_TIME as usize, 10_000..30_000);
    }
    let (rate, clients) =
        (f64::from(CONNECTIONS) / began.elapsed().as_secs_f64(), cpu_time(client.pid()) - clients_before);
    std::thread::sleep(Duration::from_secs(3));
    let (agents, peak) = (cpu_time(pid).saturating_sub(before), memory(pid, "VmHWM"));
    wait_until("every connection to be stored", || {
        agent.flows(&["--pod", "cart", "--port", "80", "--group-by", "pod"])[0]["connections"] == CONNECTIONS
    });
    println!(
        "{CONNECTIONS} connections at {rate:.0} a second, all stored: {:.1} µs each in the agent, \
         {:.2} times the client's own CPU; at most {peak:.0} MiB",
        micros(agents) / f64::from(CONNECTIONS),
        agents.as_secs_f64() / clients.as_secs_f64()
    );
}
