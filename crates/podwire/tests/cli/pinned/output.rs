//! What the commands that ask an agent print as JSON and as CSV.

use std::fmt::Display;

use podwire_cni::State::{Attached, CutOff, NamespaceGone, Rebooted, Unfinished, Unreadable, Unwired};
use podwire_cni::Verdict::{Dead, Unsure};
use podwire_lab::Pinned;
use podwire_model::{Direction, Field, Health, Kind, Locality, Outcome, Verdict};
use serde_json::json;

use super::full::Full;
use crate::agent::Agent;

const PRICES: &str = "same-node = 0.02";
const NO_EGRESS: &str = "\
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-egress, namespace: shop}
spec: {podSelector: {}, policyTypes: [Egress]}
";

#[test]
fn json_and_csv_are_pinned() {
    let (agent, mut pinned) = (Agent::serving(Full), Pinned::default());
    let mut add = |line: &str, input: &str| {
        let [json, csv] = ["json", "csv"].map(|format| agent.feed(&format!("{line} -o {format}"), input));
        assert!(json.code != 2 && csv.code != 2, "{line}: {json:?} {csv:?}");
        pinned.add_shape(&format!("podwire {line} -o json"), &json.json());
        pinned.add(&format!("podwire {line} -o csv"), csv.out.lines().next().unwrap());
    };
    let asked = "--peer 10.96.0.80:80 --proto tcp --at 2026-01-06T10:15:00 --tz Europe/Berlin";
    add("status", "");
    add(&format!("whois 192.0.2.11:37250 {asked}"), "");
    add(&format!("whois - {asked}"), "192.0.2.11:37250\n");
    add("whois --token k3x9q0b7ma", "");
    add("flows", "");
    add("flows -f", "");
    add("flows --group-by label:KEY,time:1h", "");
    add("flows --group-by pod --distinct peers,ports", "");
    for field in Field::ALL {
        add(&format!("flows --group-by {field}"), "");
    }
    add("cost --prices -", PRICES);
    add("policy check -", NO_EGRESS);
    pinned.check("output.txt");
}

#[test]
fn the_words_in_answers_are_pinned() {
    fn each_on_a_line(words: &[impl Display]) -> String {
        words.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
    }
    let verdicts: Vec<_> = Verdict::ALL.iter().map(|it| format!("{it} {}", it.exit_code())).collect();
    let mut pinned = Pinned::default();
    pinned.add("answer, with its exit status", &verdicts.join("\n"));
    pinned.add("direction", &each_on_a_line(Direction::ALL));
    pinned.add("health", &each_on_a_line(Health::ALL));
    pinned.add("kind", &each_on_a_line(Kind::ALL));
    pinned.add("locality", &each_on_a_line(Locality::ALL));
    pinned.add("outcome", &each_on_a_line(Outcome::ALL));
    let states = [Attached, Unfinished, Unwired, NamespaceGone, Rebooted, Unreadable, CutOff];
    pinned.add("state, in net", &json!(states).to_string());
    pinned.add("verdict, in net", &json!([Dead, Unsure]).to_string());
    pinned.check("words.txt");
}
