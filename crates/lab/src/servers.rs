//! ngIRCd, oidentd and PostgreSQL, as `scripts/setup.sh` unpacked them. The machine's own are never used.

use std::fs;
use std::path::{Path, PathBuf};

use crate::requirements::require;
use crate::{Host, Must, Node, Process, has_programs, tools};

/// Where a node's unprivileged programs find them.
const MOUNT: &str = "/run/servers";
const NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

pub struct Servers {
    root: PathBuf,
}

impl Servers {
    /// Returns `None`, having reported a [`skip`](crate::skip), if they have not been unpacked.
    #[track_caller]
    pub fn find() -> Option<Self> {
        let tools = tools::unpacked().filter(|tools| tools.join(".unpacked/servers").exists());
        let reason = "it needs ngIRCd, oidentd and PostgreSQL: run scripts/setup.sh lab";
        let is_ready = require(tools.is_some(), reason) && has_programs(&["setpriv"]);
        tools.filter(|_| is_ready).map(|tools| Self { root: tools.join("servers") })
    }

    /// Starts one of their programs, such as `ngircd` or `psql`, as root.
    #[track_caller]
    pub fn spawn(&self, host: &Host, program: &str, args: &[&str]) -> Process {
        self.spawn_from(&self.root, &[], host, program, args)
    }

    /// The same as `nobody`, for PostgreSQL, which refuses to run as root.
    #[track_caller]
    pub fn spawn_unprivileged(&self, node: &Node, program: &str, args: &[&str]) -> Process {
        // The cache is in a home folder, which others may not enter.
        if !node.path(MOUNT).exists() {
            fs::create_dir(node.path(MOUNT)).must("make a place for the servers");
            node.run("mount", &["-n", "--bind", "-o", "ro", &self.root.to_string_lossy(), MOUNT]);
        }
        self.spawn_from(Path::new(MOUNT), &NOBODY, node, program, args)
    }

    /// `root` is our folder as the program sees it.
    #[track_caller]
    fn spawn_from(
        &self,
        root: &Path,
        wrapper: &[&str],
        host: &Host,
        program: &str,
        args: &[&str],
    ) -> Process {
        let below = |folder: &'static str| {
            let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
            entries.map(move |entry| Path::new(folder).join(entry.file_name()))
        };
        let mut places =
            below("usr/lib/postgresql").map(|version| version.join("bin")).chain(["usr/sbin".into()]);
        let place = places.find(|place| self.root.join(place).join(program).is_file());
        let place = place.ok_or("it was not unpacked").must(format_args!("find {program}"));

        let mut command = host.command("env");
        command.arg(tools::library_path(&self.root, root)).args(wrapper);
        command.arg(root.join(place).join(program)).args(args);
        Process::spawn(&format!("{program} on {}", host.name), &mut command)
    }
}
