//! The hub, in a process of its own.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command};

use podwire_hub::{Config, Timing};

use crate::pki::Pki;

pub(crate) const AS_HUB: &str = "as-hub";
/// `USER_HZ`, in which procfs counts time.
const TICKS_A_SECOND: f64 = 100.0;

pub(crate) struct Hub {
    child: Child,
    pub address: SocketAddr,
}

impl Hub {
    pub(crate) fn start(pki: &Pki, kubeconfig: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([AS_HUB, &address.to_string()]).args([pki.path("hub.crt"), pki.path("hub.key")]);
        Self { child: command.arg(kubeconfig).spawn().unwrap(), address }
    }

    /// What the child does with the arguments after [`AS_HUB`].
    pub(crate) fn run([listen, cert, key, kubeconfig]: &[String; 4]) {
        let config = Config {
            site: None,
            clickhouse: None,
            bucket: None,
            listen: listen.parse().unwrap(),
            certificate: podwire_hub::Certificate::Files { cert: cert.into(), key: key.into() },
            metrics_secret: None,
            viewers_bindings: Vec::new(),
            kubeconfig: Some(kubeconfig.into()),
            client_ca: None,
            ranges: Vec::new(),
            roster: "podwire/podwire-roster".parse().unwrap(),
            agent_nodes: Vec::new(),
            timing: Timing::default(),
        };
        podwire_hub::run(config).unwrap();
    }

    pub(crate) fn report(&self, after: &str) {
        let status = self.read("status");
        let [resident, peak] = ["VmRSS:", "VmHWM:"].map(|field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
        });
        println!("  {resident:>4} MiB resident, {peak:>4} MiB at the peak, after {after}");
    }

    pub(crate) fn cpu_seconds(&self) -> f64 {
        let stat = self.read("stat");
        let user_and_system = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
        user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
