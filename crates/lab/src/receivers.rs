//! Real receivers for the exporters, as `scripts/setup-receivers.sh` unpacked them.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::requirements::require;
use crate::{Host, Must, Output, Process, tools};

const PLACES: [&str; 5] = ["usr/bin", "usr/sbin", "python/rotel", "python", "seaweedfs/bin"];

pub struct Receivers {
    root: PathBuf,
}

impl Receivers {
    /// Of `prometheus`, `promtool`, `nfcapd`, `nfdump`, `rotel-agent`, `chdb`, `duckdb`, `weed` and `clickhouse-server`.
    /// Returns `None`, having reported a [`skip`](crate::skip), if one of `programs` is missing.
    #[track_caller]
    pub fn find(programs: &[&str]) -> Option<Self> {
        let receivers = Self { root: tools::unpacked().unwrap_or_default().join("receivers") };
        let has_all = programs.iter().all(|program| receivers.path(program).is_some());
        require(has_all, &format!("it needs {}: run scripts/setup-receivers.sh", programs.join(", ")))
            .then_some(receivers)
    }

    /// On `host`, or with none on this machine, where it must listen on loopback alone.
    #[track_caller]
    pub fn spawn(&self, host: Option<&Host>, program: &str, args: &[&str]) -> Process {
        let path = self.path(program).ok_or("it was not unpacked").must(format_args!("find {program}"));
        Process::spawn(program, self.command(host).arg(path).args(args))
    }

    /// Its standard output, once it has succeeded.
    #[track_caller]
    pub fn run(&self, host: Option<&Host>, program: &str, args: &[&str]) -> String {
        let output = self.spawn(host, program, args).finish();
        assert!(output.status.success(), "{program} {args:?}: {output:?}");
        output.stdout
    }

    /// On this machine.
    #[track_caller]
    pub fn run_with_input(&self, program: &str, args: &[&str], input: &str) -> Output {
        let path = self.path(program).ok_or("it was not unpacked").must(format_args!("find {program}"));
        let pipe = ["sh", "-c", r#"printf %s "$0" | "$@""#, input];
        Process::spawn(program, self.command(None).args(pipe).arg(path).args(args)).finish()
    }

    /// Runs SQL in DuckDB, in `folder`. Returns the last statement's rows, as JSON.
    #[track_caller]
    pub fn duckdb(&self, folder: &Path, sql: &str) -> String {
        let script =
            "import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall(), default=str))";
        let mut command = self.command(None);
        command.current_dir(folder).arg(format!("PYTHONPATH={}", self.root.join("python").display()));
        let output = Process::spawn("DuckDB", command.args(["python3", "-S", "-c", script, sql])).finish();
        assert!(output.status.success(), "{sql}: {output:?}");
        output.stdout
    }

    /// ClickHouse's engine behind an HTTP front, with its data in `folder`. `settings` are the front's:
    /// an address, a port, the password of the user `default`, and for TLS a certificate and its key.
    /// Returns the port too.
    #[track_caller]
    pub fn clickhouse(&self, host: Option<&Host>, folder: &str, settings: &[&str]) -> (Process, u16) {
        let front = concat!(env!("CARGO_MANIFEST_DIR"), "/src/clickhouse.py");
        let mut command = self.command(host);
        command.arg(format!("PYTHONPATH={}", self.root.join("python").display()));
        let mut process =
            Process::spawn("ClickHouse", command.args(["python3", "-S", front, folder]).args(settings));
        process.wait_for_output(".\n");
        let port = process.stdout().split([' ', '.']).find_map(|word| word.parse().ok());
        (process, port.ok_or("it names none").must("find ClickHouse's port"))
    }

    fn command(&self, host: Option<&Host>) -> Command {
        let mut command = host.map_or_else(|| Command::new("env"), |host| host.command("env"));
        command.arg(tools::library_path(&self.root, &self.root));
        command
    }

    pub(crate) fn path(&self, program: &str) -> Option<PathBuf> {
        PLACES.iter().map(|place| self.root.join(place).join(program)).find(|path| path.exists())
    }
}
