//! Made-up gateways, with a history that judges as an agent's does.

mod reading;
mod simulation;
mod verdicts;

use std::io::Write;
use std::time::Duration;

use podwire_model::{
    Answer, Endpoint, Gap, Holder, PublicAddress, Question, Record, Timestamp, Verdict, When,
};
use serde_json::json;

use crate::{Error, Logs, Traced};

const PUBLIC: &str = "203.0.113.9";
const PRIVATE: &str = "10.0.0.220";
const EPOCH: i64 = 1_767_690_000;
const HEADER: &str = "version interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end \
                      action log-status pkt-srcaddr pkt-dstaddr\n";

/// A connection as it really was. Its times are seconds from `EPOCH`.
#[derive(Clone, Debug)]
struct Connection {
    pod: String,
    inside: Endpoint,
    port: u16,
    peer: Endpoint,
    start: i64,
    end: i64,
    bytes: u64,
}

fn connection(pod: &str, inside: &str, port: u16, peer: &str, (start, end): (i64, i64)) -> Connection {
    let (inside, peer) = (inside.parse().unwrap(), peer.parse().unwrap());
    Connection { pod: pod.to_owned(), inside, port, peer, start, end, bytes: 1000 }
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_millis(1000 * (EPOCH + second))
}

impl Connection {
    fn record(&self, id: usize) -> Record {
        let record = json!({
            "id": format!("{id:016x}"), "start": at(self.start), "end": at(self.end), "node": self.inside.ip,
            "proto": "tcp", "direction": "out", "outcome": "established", "peer": {"kind": "external"},
            "owner": {"kind": "pod", "namespace": "shop", "name": self.pod, "uid": self.pod},
            "local": "10.244.1.2:47244", "remote": self.peer, "outside": self.inside,
            "tx_bytes": self.bytes, "rx_bytes": 1, "tx_packets": 10, "rx_packets": 1
        });
        serde_json::from_value(record).unwrap()
    }

    fn entry(&self) -> String {
        let Self { inside, peer, .. } = self;
        let connection = json!({
            "src_ip": inside.ip, "src_port": inside.port, "nat_ip": PUBLIC, "nat_port": self.port,
            "dest_ip": peer.ip, "dest_port": peer.port, "protocol": 6
        });
        let payload =
            json!({"allocation_status": "OK", "connection": connection, "endpoint": {"vm_name": inside.ip}});
        format!("{}\n", json!({"jsonPayload": payload, "timestamp": at(self.start)}))
    }

    /// The inner leg and the outer.
    fn legs(&self, is_custom: bool) -> [String; 2] {
        let (node, peer) = (self.inside.ip.to_string(), self.peer.ip.to_string());
        [(&*node, PRIVATE, self.inside.port.unwrap()), (PRIVATE, &*peer, self.port)].map(
            |(from, to, port)| {
                let (start, end) = (EPOCH + self.start, EPOCH + self.end);
                let flow = format!(
                    "{from} {to} {port} {} 6 10 {} {start} {end} ACCEPT OK",
                    self.peer.port.unwrap(),
                    self.bytes
                );
                match is_custom {
                    true => format!("3 eni-1 {flow} {from} {peer}\n"),
                    false => format!("2 111122223333 eni-1 {flow}\n"),
                }
            },
        )
    }
}

/// Connections of no interest, with which a log covers the first hour.
fn bounds() -> [Connection; 2] {
    [0, 3600].map(|second| connection("other", "10.0.0.11:9", 9, "198.51.100.99:9", (second, second)))
}

fn cloud_nat(connections: &[Connection]) -> String {
    connections.iter().chain(&bounds()).map(Connection::entry).collect()
}

fn flow_log(connections: &[Connection], is_custom: bool) -> String {
    let lines: String = connections.iter().chain(&bounds()).flat_map(|it| it.legs(is_custom)).collect();
    format!("{}{lines}", if is_custom { HEADER } else { "" })
}

fn question(port: Option<u16>, peer: Option<&str>, second: i64) -> Question {
    Question {
        address: Some(Endpoint::new(PUBLIC.parse().unwrap(), port)),
        peer: peer.map(|peer| peer.parse().unwrap()),
        proto: None,
        when: Some(When { at: at(second), length: Duration::from_secs(1), within: When::DEFAULT_WITHIN }),
    }
}

fn files(contents: &[&[u8]]) -> Vec<tempfile::NamedTempFile> {
    let write = |bytes: &&[u8]| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        file
    };
    contents.iter().map(write).collect()
}

fn read(contents: &[&[u8]], questions: &[Question]) -> Result<Logs, Error> {
    let files = files(contents);
    let paths: Vec<_> = files.iter().map(|file| file.path().to_owned()).collect();
    let pair: PublicAddress = format!("{PUBLIC}={PRIVATE}").parse().unwrap();
    Logs::read(&paths, questions, &[pair], &mut |_, _| ())
}

/// It knows the nodes that have a record.
struct History {
    records: Vec<Record>,
    gaps: Vec<Gap>,
}

impl History {
    fn of(connections: &[Connection]) -> Self {
        let all = connections.iter().cloned().chain(bounds());
        Self { records: all.enumerate().map(|(id, it)| it.record(id)).collect(), gaps: Vec::new() }
    }

    fn answer(&self, asked: Question) -> Answer {
        // A peer may be a port alone.
        let port = asked.peer.filter(|peer| peer.ip.is_unspecified());
        let question = Question { peer: asked.peer.filter(|_| port.is_none()), ..asked };
        let holder = match question.address {
            Some(end) if self.records.iter().any(|record| record.seen_as().ip == end.ip) => Holder::Node,
            Some(_) => Holder::Unknown,
            None => Holder::Workload,
        };
        let records = self.records.iter().filter(|record| {
            question.may_match(record, holder == Holder::Node)
                && port.is_none_or(|it| it.port == record.remote.port)
        });
        let gaps = self.gaps.iter().filter(|gap| gap.touches(question.when.unwrap().window()));
        Answer::judge(&question, records.cloned().collect(), gaps.cloned().collect(), holder)
    }

    fn follow(&self, logs: &Logs, question: Question) -> Traced {
        let trace = logs.trace(question).unwrap();
        let answers: Vec<_> = trace.questions().map(|question| self.answer(question)).collect();
        trace.judge(&answers.iter().collect::<Vec<_>>())
    }

    fn ask(&self, log: &str, question: Question) -> Traced {
        self.follow(&read(&[log.as_bytes()], &[question]).unwrap(), question)
    }
}

impl Traced {
    /// The verdict and the owners, with `?` after a candidate.
    fn brief(&self) -> String {
        let name = |(rank, records): (usize, &Vec<&Record>)| {
            let mark = if rank < self.answer.sure_owners() { "" } else { "?" };
            format!(" {}{mark}", records[0].owner.identity.name.as_deref().unwrap())
        };
        assert_eq!(self.answer.reason.is_none(), self.answer.answer == Verdict::Exact);
        format!(
            "{}{}",
            self.answer.answer,
            self.answer.by_owner().iter().enumerate().map(name).collect::<String>()
        )
    }

    #[track_caller]
    fn assert(&self, brief: &str, reason: &str) {
        assert_eq!(self.brief(), brief, "{:?}", self.answer.reason);
        assert!(
            self.answer.reason.as_deref().unwrap_or_default().contains(reason),
            "{:?}",
            self.answer.reason
        );
    }
}
