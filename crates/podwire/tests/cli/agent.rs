//! An agent's API, with records that the tests choose.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use podwire_api::{Backend, Batch, EachAnswer, Failure, Server};
use podwire_model::{
    Answer, Gap, Holder, Interval, Proto, Query, Question, Record, Scope, Status, Totals, Window,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::broadcast;

pub(crate) const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");
pub(crate) const LONG_IPV6: &str = "[2001:db8:1234:5678:9abc:def0:1234:5678]:44300";

#[derive(Default)]
pub(crate) struct Script {
    pub(crate) records: Vec<Record>,
    pub(crate) has_gap: bool,
    /// Queries fail after their records, and the agent is not recording.
    pub(crate) is_broken: bool,
    /// No address but the node's is known as ours.
    pub(crate) has_no_pods: bool,
    pub(crate) asked_singly: Arc<AtomicUsize>,
}

pub(crate) struct Agent {
    pub(crate) socket: PathBuf,
    pub(crate) batches: Option<broadcast::Sender<Arc<Batch>>>,
    pub(crate) runtime: Option<Runtime>,
    pub(crate) folder: tempfile::TempDir,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Agent {
    pub(crate) fn start(script: Script) -> Self {
        let (batches, receiver) = broadcast::channel(16);
        Self { batches: Some(batches), ..Self::serving(Scripted(script, receiver)) }
    }

    pub(crate) fn serving(backend: impl Backend) -> Self {
        let (folder, runtime) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
        let socket = folder.path().join("agent.sock");
        runtime.spawn(Server::bind(&socket).unwrap().serve(Arc::new(backend), std::future::pending::<()>()));
        Self { socket, batches: None, runtime: Some(runtime), folder }
    }

    pub(crate) fn with(records: Vec<Record>) -> Self {
        Self::start(Script { records, ..Script::default() })
    }

    /// `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PODWIRE);
        command
            .env_clear()
            .env("TZ", "UTC0")
            .env("PODWIRE_SOCKET", &self.socket)
            .args(line.split_whitespace());
        command
    }

    pub(crate) fn run(&self, line: &str) -> Ran {
        run(&mut self.command(line))
    }

    /// With `input` as standard input.
    pub(crate) fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Ran {
        let path = self.folder.path().join("input");
        std::fs::write(&path, input).unwrap();
        run(self.command(line).stdin(std::fs::File::open(path).unwrap()))
    }

    pub(crate) fn emit(&self, record: Record) {
        let interval = Interval { seq: 1, from: record.start, to: record.start, is_final: false, record };
        self.batches
            .as_ref()
            .unwrap()
            .send(Arc::new(Batch { intervals: vec![interval], gaps: vec![] }))
            .unwrap();
    }
}

pub(crate) fn run(command: &mut Command) -> Ran {
    let (output, text) = (command.output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

impl Ran {
    pub(crate) fn json(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A pod's connection through masquerade, with the fields of `changes` replaced.
pub(crate) fn record(changes: Value) -> Record {
    let mut record = json!({
        "id": "00000000000000a1", "start": "2026-01-06T09:14:03.120Z", "node": "n1",
        "proto": "tcp", "direction": "out", "outcome": "established",
        "owner": {"kind": "pod", "namespace": "shop", "name": "cart-7d9f8b6c5-x2k4p", "uid": "u1",
            "container": "main", "labels": {"app": "cart"}, "pid": 4121, "process": "node"},
        "local": "10.244.1.2:47244", "remote": "198.51.100.7:443", "outside": "192.0.2.11:37250",
        "peer": {"kind": "external"}, "tx_bytes": 1840, "rx_bytes": 52311, "tx_packets": 21, "rx_packets": 40
    });
    record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(record).unwrap()
}

pub(crate) fn three_records() -> Vec<Record> {
    vec![
        record(json!({})),
        record(
            json!({"id": "a2", "proto": "udp", "remote": "10.96.0.10:53", "outside": null, "rx_bytes": 160}),
        ),
        record(json!({
            "id": "a3", "owner": {"kind": "unit", "name": "ssh.service", "pid": 9, "process": "sshd"},
            "direction": "in", "local": "192.0.2.11:22", "outside": null, "rx_bytes": 900_000
        })),
    ]
}

/// One outside port, held by two pods in turn on 6 January 2026, from 09:14:03 and from 09:20:00.
pub(crate) fn a_reused_port() -> Vec<Record> {
    let owner = json!({"kind": "pod", "namespace": "ci", "name": "build-41", "uid": "u2", "process": "curl"});
    vec![
        record(json!({"end": "2026-01-06T09:16:10Z"})),
        record(
            json!({"id": "b1", "owner": owner, "start": "2026-01-06T09:20:00Z", "end": "2026-01-06T09:20:05Z"}),
        ),
    ]
}

struct Scripted(Script, broadcast::Receiver<Arc<Batch>>);

impl Scripted {
    fn answer(&self, question: Question) -> Answer {
        let is_the_nodes = question.address.is_some_and(|end| end.ip.to_string() == "192.0.2.11");
        let matches = self
            .0
            .records
            .iter()
            .filter(|record| question.may_match(record, is_the_nodes))
            .cloned()
            .collect();
        Answer::judge(
            &question,
            matches,
            self.gaps(),
            if is_the_nodes {
                Holder::Node
            } else if self.0.has_no_pods {
                Holder::Unknown
            } else {
                Holder::Workload
            },
        )
    }

    fn gaps(&self) -> Vec<Gap> {
        let gap =
            json!({"from": "2026-01-06T09:00:00Z", "to": "2026-01-06T09:01:00Z", "reason": "agent stopped"});
        self.0.has_gap.then(|| serde_json::from_value(gap).unwrap()).into_iter().collect()
    }
}

impl Backend for Scripted {
    async fn status(&self) -> Result<Status, Failure> {
        let mut status: Status = serde_json::from_value(json!({
            "node": "n1", "version": "0.1.0", "recording": !self.0.is_broken, "started": "2026-01-06T09:01:00Z",
            "history_from": "2026-01-01T00:00:00Z", "disk_bytes": 12_345_678, "open_connections": 3, "pods": 1,
            "losses": podwire_model::Losses::default(), "gaps": self.gaps(),
            "sources": [
                {"name": "conntrack", "health": "ok", "detail": "events over netlink"},
                {"name": "ebpf", "health": "unavailable", "fix": "run the agent with CAP_BPF",
                    "detail": "the kernel refused the programs, so records name no process, and count no loopback"}
            ]
        }))
        .unwrap();
        status.losses.overflow_packets = 7;
        Ok(status)
    }

    async fn whois(&self, question: Question, _: Scope) -> Result<Answer, Failure> {
        self.0.asked_singly.fetch_add(1, Ordering::Relaxed);
        Ok(self.answer(question))
    }

    /// Backwards, and without the questions about UDP.
    fn whois_many(&self, questions: &[Question], _: &Scope, each: EachAnswer) -> Result<(), Failure> {
        let mut answered = questions.iter().enumerate().rev().filter(|(_, it)| it.proto != Some(Proto::UDP));
        let _ = answered.try_for_each(|(place, question)| each(Some((place, self.answer(*question)))));
        Ok(())
    }

    async fn token(&self, token: String, _: Scope) -> Result<Answer, Failure> {
        let latest = self.0.records.iter().take(usize::from(token == "k3x9q0b7ma")).cloned().collect();
        Ok(Answer::judge(
            &Question { address: "192.0.2.11".parse().ok(), ..Question::default() },
            latest,
            vec![],
            Holder::Workload,
        ))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        Ok((Window { since: window.since - std::time::Duration::from_secs(60), ..window }, self.gaps()))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let _ = self.0.records.iter().try_for_each(|record| each(query.select(record).as_deref()));
        if self.0.is_broken { Err(Failure::new("a slice is\ndamaged")) } else { Ok(()) }
    }

    fn totals(&self, query: &Query, _: &mut dyn FnMut() -> ControlFlow<()>) -> Result<Totals, Failure> {
        if self.0.is_broken {
            Err(Failure::new("a slice is\ndamaged"))
        } else {
            Ok(Totals::of(query, &self.0.records))
        }
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        self.1.resubscribe()
    }
}
