//! A place where programs run: a cgroup, some namespaces, and two addresses.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use rustix::thread::LinkNameSpaceType;

use crate::cgroup::Cgroup;
use crate::{Helper, Must, Output, Process, Traffic};

/// What the outside world, nodes, guests and pods have in common. They all dereference to it.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) name: String,
    pub(crate) cgroup: Cgroup,
    pub(crate) anchor: Anchor,
    pub(crate) namespaces: Namespaces,
    pub(crate) addresses: (Ipv4Addr, Ipv6Addr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proto {
    Tcp,
    Udp,
}

/// The open `/proc` folder of a process that is in a host's namespaces. Once that has ended, paths through
/// this fail, whereas its pid could lead to one of the machine's processes, and so to the machine's network.
#[derive(Clone, Debug)]
pub(crate) struct Anchor(Arc<File>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Namespaces {
    Network,
    Node,
}

impl Host {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn ipv4(&self) -> Ipv4Addr {
        self.addresses.0
    }

    pub fn ipv6(&self) -> Ipv6Addr {
        self.addresses.1
    }

    pub fn v4(&self, port: u16) -> SocketAddr {
        (self.ipv4(), port).into()
    }

    pub fn v6(&self, port: u16) -> SocketAddr {
        (self.ipv6(), port).into()
    }

    /// The cgroup2 directory in which this host's programs run, as the test sees it.
    pub fn cgroup_dir(&self) -> &Path {
        self.cgroup.dir()
    }

    /// This host's namespaces, with programs in the cgroup of another.
    pub fn in_cgroup_of(&self, other: &Self) -> Self {
        self.with_cgroup(other.cgroup.clone())
    }

    /// A path in the host's mount namespace, as the test sees it. Do not canonicalise it:
    /// that leads back to the machine's own files.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.anchor.path("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The network namespace's file.
    pub fn netns(&self) -> PathBuf {
        self.anchor.path("ns/net")
    }

    /// Any of the machine's programs, to be run here with a bare environment. The child's pid is its own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.cgroup.enter();
        command.arg("nsenter");
        for (option, file) in self.namespaces.kinds() {
            command.arg(format!("{option}={}", self.anchor.path(file).display()));
        }
        command.arg("--").arg(program);
        command
    }

    /// Starts a program in the background.
    #[track_caller]
    pub fn spawn(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Process {
        Process::spawn(&self.describe(program.as_ref(), args), self.command(program).args(args))
    }

    /// Runs a program to its end, which may be a failure.
    #[track_caller]
    pub fn output(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Output {
        self.spawn(program, args).finish()
    }

    /// Runs a program and returns its standard output. Panics if it fails.
    #[track_caller]
    pub fn run(&self, program: impl AsRef<OsStr>, args: &[&str]) -> String {
        Process::run(&self.describe(program.as_ref(), args), self.command(program).args(args))
    }

    /// Runs a shell script, which stops at its first error.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run("sh", &["-ec", script])
    }

    /// Applies an nftables ruleset, or runs one `nft` command and returns what it prints.
    #[track_caller]
    pub fn nft(&self, ruleset: &str) -> String {
        self.run("nft", &[ruleset])
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.run("sh", &["-c", r#"printf '%s\n' "$0" | ip -batch -"#, commands])
    }

    /// Sets a sysctl of the network namespace, such as `net.ipv4.ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, key: &str, value: &str) {
        self.try_sysctl(key, value).must(format_args!("set {key} on {}", self.name));
    }

    /// Runs `work` on a thread in the host's network namespace. Sockets made there stay in it, but belong to
    /// the test's own process and cgroup, so no node's agent sees them. [`Host::traffic`] makes those it sees.
    pub fn in_netns<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let netns = File::open(self.netns()).must(format_args!("open the network of {}", self.name));
        let enter_and_work = || {
            rustix::thread::move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))
                .must(format_args!("enter the network of {}", self.name));
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Starts the traffic program here, as a process called `process_name`.
    #[track_caller]
    pub fn traffic(&self, process_name: &str) -> Traffic {
        Traffic::start(self, process_name)
    }

    /// Runs `function`, one of those given to [`helpers!`](crate::helpers), as a process on this host.
    #[track_caller]
    pub fn helper(&self, process_name: &str, function: &str, args: &[&str]) -> Helper {
        Helper::start(self, process_name, function, args)
    }

    /// Makes new namespaces and runs the script `setup` in them. They last as long as the returned process.
    pub(crate) fn create(
        name: String,
        cgroup: Cgroup,
        namespaces: Namespaces,
        addresses: (Ipv4Addr, Ipv6Addr),
        setup: (&str, &[&str]),
    ) -> (Self, Process) {
        let mut command = cgroup.enter();
        command.arg("unshare").args(namespaces.kinds().iter().map(|(option, _)| option));
        command.args(["sh", "-c", &format!("{}\necho ready\nexec sleep infinity", setup.0), "setup"]);
        let mut anchor = Process::spawn(&format!("the set-up of {name}"), command.args(setup.1));
        anchor.wait_for_output("ready\n");
        anchor.forget_output();

        let host = Self { name, cgroup, anchor: Anchor::open(anchor.pid()), namespaces, addresses };
        // Duplicate address detection would hold back each new link's IPv6 for a second.
        host.sysctl("net.ipv6.conf.default.accept_dad", "0");
        (host, anchor)
    }

    pub(crate) fn with_cgroup(&self, cgroup: Cgroup) -> Self {
        Self { cgroup, ..self.clone() }
    }

    /// Whether bridged packets pass the IP firewall. Without `br_netfilter` they never do.
    pub(crate) fn filter_bridges(&self, enabled: bool) {
        for key in ["net.bridge.bridge-nf-call-iptables", "net.bridge.bridge-nf-call-ip6tables"] {
            let _ = self.try_sysctl(key, if enabled { "1" } else { "0" });
        }
    }

    /// Waits for `link` to carry packets, which the kernel can put off for a second after it is set up.
    pub(crate) fn wait_for_link(&self, link: &str) {
        crate::wait_until(&format!("{link} to come up on {}", self.name), || {
            self.run("ip", &["-6", "address", "show", "dev", link, "-tentative"]).contains("scope link")
        });
    }

    fn try_sysctl(&self, key: &str, value: &str) -> std::io::Result<()> {
        assert!(key.starts_with("net."), "{key} belongs to the whole machine, so the lab does not set it");
        self.in_netns(|| std::fs::write(Path::new("/proc/sys").join(key.replace('.', "/")), value))
    }

    fn describe(&self, program: &OsStr, args: &[&str]) -> String {
        let words: Vec<_> = [&*program.to_string_lossy()].iter().chain(args).map(|w| w.to_string()).collect();
        format!("`{}` on {}", words.join(" "), self.name)
    }
}

impl Anchor {
    pub(crate) fn open(pid: u32) -> Self {
        Self(Arc::new(File::open(format!("/proc/{pid}")).must(format_args!("find process {pid}"))))
    }

    fn path(&self, below: &str) -> PathBuf {
        format!("/proc/{}/fd/{}/{below}", std::process::id(), self.0.as_raw_fd()).into()
    }
}

impl Namespaces {
    /// For each, the option of `unshare` and `nsenter`, and the file in a process's folder.
    fn kinds(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Network => &[("--net", "ns/net")],
            Self::Node => &[
                ("--net", "ns/net"),
                ("--mount", "ns/mnt"),
                ("--uts", "ns/uts"),
                ("--ipc", "ns/ipc"),
                ("--cgroup", "ns/cgroup"),
            ],
        }
    }
}
