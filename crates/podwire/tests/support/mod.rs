//! The real binary on a lab node. Its answers are read as plain JSON, as a user's program would.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::fmt::Display;

use podwire_lab::{Host, Output, Process, wait_for, wait_until};
use serde_json::{Value, json};

pub(crate) const PODWIRE: &str = env!("CARGO_BIN_EXE_podwire");

/// Bytes and packets.
pub(crate) type Tally = (u64, u64);

pub(crate) struct Agent<'node> {
    pub node: &'node Host,
    pub process: Process,
}

impl<'node> Agent<'node> {
    /// Returns once the agent is recording.
    pub(crate) fn start(node: &'node Host, flags: &[&str]) -> Self {
        Self::started(node, node.spawn(PODWIRE, &[&["agent"], flags].concat()))
    }

    pub(crate) fn started(node: &'node Host, mut process: Process) -> Self {
        process.wait_for_output("recording;");
        let agent = Self { node, process };
        wait_until("the agent to record", || agent.output(&["status"]).status.success());
        agent
    }

    pub(crate) fn stop(mut self) {
        assert!(self.process.terminate().success(), "{}", self.process.stderr());
    }

    pub(crate) fn output(&self, args: &[&str]) -> Output {
        self.node.output(PODWIRE, args)
    }

    pub(crate) fn status(&self) -> Value {
        lines(&self.output(&["status", "-o", "json"]).stdout).remove(0)
    }

    /// One of the status's sources, by name.
    pub(crate) fn source(&self, name: &str) -> Value {
        self.status()["sources"]
            .as_array()
            .unwrap()
            .iter()
            .find(|source| source["name"] == name)
            .unwrap()
            .clone()
    }

    pub(crate) fn flows(&self, filters: &[&str]) -> Vec<Value> {
        lines(&self.node.run(PODWIRE, &[&["flows", "--since", "1h", "-o", "json"], filters].concat()))
    }

    /// Waits until the flows that pass `filters` satisfy `ready`.
    #[track_caller]
    pub(crate) fn flows_when(&self, filters: &[&str], ready: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut latest = ShownOnPanic(Vec::new());
        wait_for(&format!("flows {filters:?}"), || {
            latest.0 = self.flows(filters);
            ready(&latest.0).then(|| latest.0.clone())
        })
    }

    /// Waits for exactly `count` flows that pass `filters`, all ended and named.
    #[track_caller]
    pub(crate) fn ended(&self, filters: &[&str], count: usize) -> Vec<Value> {
        let is_done = |flow: &Value| flow.get("end").is_some() && flow.get("unresolved").is_none();
        let flows = self.flows_when(filters, |flows| flows.len() >= count && flows.iter().all(is_done));
        assert_eq!(flows.len(), count, "{}", json!(flows[..flows.len().min(20)]));
        flows
    }

    /// Waits for the one flow with this local end, named.
    #[track_caller]
    pub(crate) fn flow_at(&self, local: impl Display) -> Value {
        let local = local.to_string();
        let is_it = |flow: &&Value| flow["local"] == local && flow.get("unresolved").is_none();
        let flows = self.flows_when(&[], |flows| flows.iter().any(|flow| is_it(&flow)));
        assert_eq!(flows.iter().filter(is_it).count(), 1, "{flows:#?}");
        flows.iter().find(is_it).unwrap().clone()
    }

    /// The answer, after checking that the exit status agrees with it.
    #[track_caller]
    pub(crate) fn whois(&self, address: impl Display, more: &[&str]) -> Value {
        let output = self.output(&[&["whois", &address.to_string(), "-o", "json"], more].concat());
        let answer = lines(&output.stdout).pop().unwrap_or_else(|| panic!("{output:?}"));
        let code = ["exact", "none", "", "ambiguous", "not-recorded"]
            .iter()
            .position(|name| answer["answer"] == *name);
        assert_eq!(output.status.code().map(|code| code as usize), code, "{answer}");
        answer
    }

    /// The one match of an exact answer.
    #[track_caller]
    pub(crate) fn who_is(&self, address: impl Display, peer: impl Display) -> Value {
        let answer = self.whois(address, &["--peer", &peer.to_string()]);
        assert_eq!(
            (&answer["answer"], answer["matches"].as_array().unwrap().len()),
            (&"exact".into(), 1),
            "{answer:#}"
        );
        answer["matches"][0].clone()
    }

    /// Returns once the follower will miss nothing.
    pub(crate) fn follow(&self, filters: &[&str]) -> Process {
        let mut follower = self.node.spawn(PODWIRE, &[&["flows", "-f", "-o", "json"], filters].concat());
        follower.wait_for_output("following");
        follower
    }
}

struct ShownOnPanic(Vec<Value>);

impl Drop for ShownOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the last {} flows seen began with:", self.0.len());
            self.0.iter().take(20).for_each(|flow| eprintln!("{flow}"));
        }
    }
}

/// The time, to the millisecond.
pub(crate) fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

/// The whole lines of JSON in `text`.
pub(crate) fn lines(text: &str) -> Vec<Value> {
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// What some flows sent (`tx`) or received (`rx`) in all.
pub(crate) fn tally<'a>(flows: impl IntoIterator<Item = &'a Value>, way: &str) -> Tally {
    let number = |flow: &Value, unit| flow[format!("{way}_{unit}")].as_u64().unwrap_or(0);
    flows
        .into_iter()
        .fold((0, 0), |sum, flow| (sum.0 + number(flow, "bytes"), sum.1 + number(flow, "packets")))
}

/// Whether `actual` has every field of `expected`, at any depth. A null must be absent.
pub(crate) fn has(actual: &Value, expected: &Value) -> bool {
    match expected {
        Value::Object(fields) => fields.iter().all(|(name, value)| has(&actual[name], value)),
        _ => actual == expected,
    }
}

#[track_caller]
pub(crate) fn assert_has(actual: &Value, expected: Value) {
    assert!(has(actual, &expected), "expected {expected:#}\nin {actual:#}");
}

/// nftables' own count of the packets that enter and leave a host's sockets.
pub(crate) struct Counters<'host>(&'host Host, String);

impl<'host> Counters<'host> {
    /// Counts the packets that have `port` at either end.
    pub(crate) fn of_port(host: &'host Host, port: u16) -> Self {
        let rules = |name| {
            format!(
                "meta l4proto {{ tcp, udp }} th sport {port} counter name {name} accept; \
                                    meta l4proto {{ tcp, udp }} th dport {port} counter name {name}"
            )
        };
        Self::in_table(host, format!("truth{port}"), rules)
    }

    /// `rules` makes the rules that feed the counter with a given name.
    pub(crate) fn with(host: &'host Host, rules: impl Fn(&'static str) -> String) -> Self {
        Self::in_table(host, "truth".to_owned(), rules)
    }

    fn in_table(host: &'host Host, table: String, rules: impl Fn(&'static str) -> String) -> Self {
        host.nft(&format!(
            "table inet {table} {{
                 counter rx {{}}
                 counter tx {{}}
                 chain in {{ type filter hook input priority 0; {}; }}
                 chain out {{ type filter hook output priority 0; {}; }}
             }}",
            rules("rx"),
            rules("tx")
        ));
        Self(host, table)
    }

    /// `way` is `tx` or `rx`.
    pub(crate) fn read(&self, way: &str) -> Tally {
        let listing: Value =
            serde_json::from_str(&self.0.run("nft", &["-j", "list", "counter", "inet", &self.1, way]))
                .unwrap();
        let counter = &listing["nftables"][1]["counter"];
        (counter["bytes"].as_u64().unwrap(), counter["packets"].as_u64().unwrap())
    }
}

/// Sends `10.96.0.80:80` and `[fd00:96::80]:80` to one of `backends` at random, as kube-proxy does.
pub(crate) fn add_service(node: &Host, backends: &[(&Host, u16)]) {
    let mut rules = String::new();
    for (index, (host, port)) in backends.iter().enumerate() {
        let pick =
            format!("meta l4proto {{ tcp, udp }} th dport 80 numgen random mod {} 0", backends.len() - index);
        rules += &format!("ip daddr 10.96.0.80 {pick} dnat ip to {}\n", host.v4(*port));
        rules += &format!("ip6 daddr fd00:96::80 {pick} dnat ip6 to {}\n", host.v6(*port));
    }
    node.nft(&format!(
        "table inet service {{
             chain services {{ {rules} }}
             chain from_pods {{ type nat hook prerouting priority -110; jump services; }}
             chain from_node {{ type nat hook output priority -110; jump services; }}
         }}"
    ));
}

pub(crate) fn service_v4() -> std::net::SocketAddr {
    "10.96.0.80:80".parse().unwrap()
}

pub(crate) fn service_v6() -> std::net::SocketAddr {
    "[fd00:96::80]:80".parse().unwrap()
}
