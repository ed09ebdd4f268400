//! `podwire status` and `podwire whois`.

use serde_json::json;

use crate::agent::{Agent, Script, record, three_records};

#[test]
fn status_tells_losses_gaps_and_fixes_and_fails_until_recording() {
    let ran = Agent::start(Script { has_gap: true, is_broken: true, ..Script::default() }).run("status");
    assert_eq!(ran.code, 1);
    for words in
        ["n1 is not recording", "tables full: 7", "--table-rows", "agent stopped", "to fix: run the agent"]
    {
        assert!(ran.out.contains(words), "{words}: {ran:?}");
    }
    let agent = Agent::with(vec![]);
    let ran = agent.run("status -o json");
    assert_eq!((ran.code, &ran.json()[0]["recording"]), (0, &json!(true)));
    assert!(agent.run("status -o csv").out.contains("\nn1,0.1.0,true,"));
}

#[test]
fn whois_exits_with_its_verdict() {
    for (question, has_gap, answer, code) in [
        ("192.0.2.11:37250", false, "exact", 0),
        ("--peer 10.96.0.10 --proto udp", false, "exact", 0),
        ("192.0.2.11:37250 --proto udp", false, "none", 1),
        ("192.0.2.11", false, "ambiguous", 3),
        ("192.0.2.11:1", true, "not-recorded", 4),
    ] {
        let agent = Agent::start(Script { records: three_records(), has_gap, ..Script::default() });
        let [json, table, csv] =
            ["json", "table", "csv"].map(|form| agent.run(&format!("whois {question} -o {form}")));
        assert_eq!(
            ([json.code, table.code, csv.code], &json.json()[0]["answer"]),
            ([code; 3], &json!(answer))
        );
        assert!(table.out.starts_with(&format!("{answer}: ")), "{table:?}");
    }
}

#[test]
fn whois_reads_like_a_reply() {
    let agent = Agent::with(vec![record(json!({"end": "2026-01-06T09:16:10Z"}))]);
    assert_eq!(
        agent.run("whois 192.0.2.11:37250").out,
        "\
exact: pod shop/cart-7d9f8b6c5-x2k4p
  container   main
  process     node, pid 4121
  connection  tcp from 10.244.1.2:47244 to 198.51.100.7:443
  seen as     192.0.2.11:37250
  began       2026-01-06 09:14:03 UTC, closed after 2m06s
  sent        1.8KiB in 21 packets
  received    51KiB in 40 packets
  node        n1
  labels      app=cart
  uid         u1
"
    );
}
