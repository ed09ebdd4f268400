//! `whois` leads from what a host beyond the node saw to the workload behind it.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::call::Call;
use super::{Server, Suite, expect_record, in_family, owner};
use crate::platform::{MAPPED_PORT, NODE_PORT};
use crate::support::{Agent, assert_has};

/// No masquerade hands out a port as low as this.
const UNUSED_PORT: u16 = 9;

pub(super) fn tenants_that_share_a_port_are_told_apart(suite: &Suite) {
    let tenants = suite.platform.clients.each_ref().map(|client| (client, client.host.traffic("tenant")));
    let mut calls = Vec::new();
    for (port, way) in (20000..).zip(suite.ways_to(suite.outside_addresses())) {
        for (client, process) in &tenants {
            let call = Call::open(&client.host, process, port, way);
            let seen = call.greeting.peer;
            assert_ne!(seen.ip(), call.local.ip(), "the platform must masquerade");
            let mut expected = match suite.proxy_of(call.socket) {
                Some(proxy) => json!({"owner": owner(client, proxy.process, proxy.pid)}),
                None => json!({"owner": owner(client, "tenant", process.pid()), "local": call.local}),
            };
            expected["outside"] = json!(seen);
            expected["remote"] = json!(call.dialled);
            let question = Question { address: seen, proto: call.socket.proto_name(), expected };
            calls.push((call, question));
        }
    }
    let mut unused: Vec<_> =
        calls.iter().map(|(call, _)| SocketAddr::new(call.greeting.peer.ip(), UNUSED_PORT)).collect();
    unused.dedup();

    let at = ask_now_and_afterwards(suite.agent, calls);
    for address in unused {
        for when in [&[][..], &past(&at)] {
            assert_has(&suite.agent.whois(address, when), json!({"answer": "none", "matches": []}));
        }
    }
}

pub(super) fn a_mapped_port_leads_to_its_workload(suite: &Suite) {
    let Some(workload) = &suite.platform.mapped else { return };
    let (agent, outside) = (workload.agent, suite.platform.outside);
    let server = Server::start(workload, MAPPED_PORT);
    for way in suite.ways_to(suite.addresses_of(agent.node, NODE_PORT)) {
        let call = Call::open(outside, &suite.outside, 0, way);
        assert_eq!(call.greeting.tag, workload.name());
        let expected = json!({"owner": server.owner(), "outside": call.dialled});
        let local = in_family(&workload.host, MAPPED_PORT, call.dialled.ip());
        expect_record(agent, call.far_end(local), expected.clone());
        let question = Question { address: call.dialled, proto: call.socket.proto_name(), expected };
        question.ask(agent, &["--peer", &call.local.to_string()]);
        call.close();
    }
}

/// An address as it was seen beyond the node, and the one record that it should lead to.
struct Question {
    address: SocketAddr,
    proto: &'static str,
    expected: Value,
}

impl Question {
    #[track_caller]
    fn ask(&self, agent: &Agent, more: &[&str]) {
        let answer = agent.whois(self.address, &[&["--proto", self.proto], more].concat());
        let found = (answer["answer"].as_str(), answer["matches"].as_array().unwrap().len());
        assert_eq!(found, (Some("exact"), 1), "{} {} {more:?}: {answer:#}", self.proto, self.address);
        assert_has(&answer["matches"][0], self.expected.clone());
    }
}

/// Asks while the calls are open, closes them, and asks about the time when they were. Returns that time.
fn ask_now_and_afterwards(agent: &Agent, calls: Vec<(Call, Question)>) -> String {
    calls.iter().for_each(|(_, question)| question.ask(agent, &[]));
    let at = format!("{:.3}", Timestamp::now());
    let close = |(call, question): (Call, Question)| {
        // A UDP flow lasts only from its first packet to its last.
        call.talk();
        call.close();
        question
    };
    let questions: Vec<_> = calls.into_iter().map(close).collect();
    questions.iter().for_each(|question| question.ask(agent, &past(&at)));
    at
}

fn past(at: &str) -> [&str; 4] {
    ["--at", at, "--within", "500ms"]
}
