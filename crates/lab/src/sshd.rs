//! OpenSSH, watched by a fail2ban whose complaints go to files, as `scripts/setup.sh` unpacked them.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::requirements::require;
use crate::{Host, Lab, Must, Node, Process, tools, wait_until};

/// fail2ban's stock actions that write a mail.
const ACTIONS: [&str; 3] = ["xarf-login-attack", "complain", "sendmail-whois-lines"];

pub struct Sshd {
    root: PathBuf,
    node: Node,
    mails: String,
    _daemons: [Process; 3],
}

impl Sshd {
    /// Takes the lab's next node. Returns `None`, having reported a [`skip`](crate::skip), without the programs.
    #[track_caller]
    pub fn start(lab: &Lab) -> Option<Self> {
        let tools = tools::unpacked().filter(|tools| tools.join(".unpacked/sshd").exists());
        require(tools.is_some(), "it needs OpenSSH, rsyslog and fail2ban: run scripts/setup.sh lab");
        let (root, node, mails) = (tools?.join("sshd"), lab.node().start(), format!("{}/mails", lab.files()));

        let mut set_up = command(&root, &node, Path::new("sh"));
        Process::run(
            "sshd's set-up",
            set_up.args(["-c", include_str!("shell/sshd.sh"), "sh"]).arg(&root).arg(&mails),
        );
        let spawn = |program: &str, args: &[&str]| {
            Process::spawn(program, command(&root, &node, &root.join(program)).args(args))
        };
        let mut fail2ban = spawn("usr/bin/fail2ban-server", &["-f", "-c", "/run/ssh/fail2ban", "start"]);
        let mut folders = fs::read_dir(root.join("usr/lib")).must("list rsyslog's libraries").flatten();
        let modules = folders
            .find_map(|it| Some(it.path().join("rsyslog")).filter(|it| it.join("imuxsock.so").exists()));
        let modules = modules.ok_or("they were not unpacked").must("find rsyslog's modules");
        let syslog = spawn(
            "usr/sbin/rsyslogd",
            &["-n", "-iNONE", "-f", "/run/ssh/rsyslog.conf", "-M", &modules.to_string_lossy()],
        );
        wait_until("rsyslog to listen", || node.path("/dev/log").exists());
        let sshd = spawn("usr/sbin/sshd", &["-D", "-f", "/run/ssh/sshd_config"]);
        fail2ban.wait_for_output("Jail 'sshd' started");

        let this = Self { root, node, mails, _daemons: [sshd, fail2ban, syslog] };
        wait_until("sshd to listen", || this.log().contains("Server listening"));
        Some(this)
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn address(&self) -> SocketAddr {
        self.node.v4(22)
    }

    /// As rsyslog wrote it.
    pub fn log(&self) -> String {
        fs::read_to_string(self.node.path("/var/log/auth.log")).must("read sshd's log")
    }

    /// One connection, with a wrong password for a user that does not exist.
    #[track_caller]
    pub fn try_password(&self, from: &Host, user: &str) {
        let mut ssh = command(&self.root, from, Path::new("env"));
        ssh.args(["SSH_ASKPASS=echo", "SSH_ASKPASS_REQUIRE=force"]).arg(self.root.join("usr/bin/ssh"));
        for option in [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "IdentityFile=none",
            "PreferredAuthentications=password",
            "NumberOfPasswordPrompts=1",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(["-F", "none", "-l", user, &self.node.ipv4().to_string()]);
        let output = Process::spawn("ssh", &mut ssh).finish();
        assert!(output.stderr.contains("Permission denied"), "{output:?}");
    }

    /// Waits for the mail of each action, which three wrong passwords bring about, and gives their paths.
    #[track_caller]
    pub fn mails(&self) -> [String; 3] {
        let paths = ACTIONS.map(|action| format!("{}/{action}.eml", self.mails));
        wait_until("fail2ban's mails", || paths.iter().all(|path| Path::new(path).exists()));
        paths
    }
}

fn command(root: &Path, host: &Host, program: &Path) -> Command {
    let mut command = host.command("env");
    command.arg(tools::library_path(root, root));
    command.arg(format!("PYTHONPATH={}", root.join("usr/lib/python3/dist-packages").display()));
    command
        .args(["PYTHONDONTWRITEBYTECODE=1", "PATH=/run/ssh/bin:/usr/sbin:/usr/bin:/sbin:/bin"])
        .arg(program);
    command
}
