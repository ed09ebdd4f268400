//! The page's answers, where they take more than one query.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use podwire_model::{Counts, Endpoint, Record};
use serde_json::{Value, json};

use crate::agent::{Agent, record};

fn links(records: Vec<Record>, filter: &str) -> Value {
    let agent = Agent::with(records);
    let mut server = agent.command("ui --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (address, token) = url.strip_prefix("http://").unwrap().split_once("/?token=").unwrap();
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(
        stream,
        "GET /ui/links?{filter} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\r\n"
    )
    .unwrap();
    stream.read_to_string(&mut response).unwrap();
    server.kill().and_then(|()| server.wait()).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn past_2000_links_the_smallest_lose_their_names_and_no_bytes() {
    let first = record(json!({}));
    let to_a_name = |nth: u16| Record {
        dns: Some(format!("host-{}.example", nth / 4).into()),
        remote: Endpoint { port: Some(80 + nth % 4), ..first.remote },
        counts: Some(Counts { tx_bytes: nth.into(), ..Counts::default() }),
        ..first.clone()
    };
    let answer = links((1..=2005).map(to_a_name).collect(), "");
    let (named, rest) = (answer["totals"].as_array().unwrap(), answer["rest"].as_array().unwrap());
    assert_eq!((named.len(), &named[1999]["dns"]), (2000, &json!("host-1.example")));
    let mut rest =
        Vec::from_iter(rest.iter().map(|it| json!([it["dns"], it["port"], it["bytes"], it["connections"]])));
    rest.sort_by_key(|row| row[1].as_u64());
    assert_eq!(
        json!(rest),
        json!([[null, 80, 4, 1], [null, 81, 1 + 5, 2], [null, 82, 2, 1], [null, 83, 3, 1]])
    );
    assert_eq!(links(vec![first], "")["rest"], json!([]));
}

#[test]
fn past_1000_names_the_busiest_keep_their_links_and_every_byte_counts_once() {
    let name = |nth: u64| json!(format!("h{nth}.example"));
    let call = |nth: u64| record(json!({"dns": name(nth), "tx_bytes": nth, "rx_bytes": 1}));
    let pod = |name, watched| json!({"kind": "pod", "namespace": "shop", "name": name, "watched": watched});
    let mut records = Vec::from_iter((1..=1500).map(call));
    records.extend([
        // The busiest name also leads to a pod, whose own record has what it sent.
        record(json!({"dns": name(1500), "peer": pod("db", true), "tx_bytes": 10_000, "rx_bytes": 20_000})),
        record(json!({"direction": "in", "owner": pod("db", false), "peer": pod("cart", true), "tx_bytes": 20_000})),
        record(json!({"dns": name(0), "owner": {"kind": "unit", "name": "chrony.service"}, "tx_bytes": 1, "rx_bytes": 0})),
    ]);
    let shown = |filter| {
        let answer = links(records.clone(), filter);
        let [named, rest] = ["totals", "rest"].map(|part| answer[part].as_array().unwrap().clone());
        let bytes: u64 = named.iter().chain(&rest).map(|total| total["bytes"].as_u64().unwrap()).sum();
        (Vec::from_iter(named.iter().map(|total| total["dns"].clone())), bytes)
    };
    let (busiest, all) = (Vec::from_iter((1451..=1500).rev().map(name)), 1500 * 1501 / 2 + 1500 + 30_001);
    assert_eq!(shown(""), (busiest.clone(), all));
    assert_eq!(shown("fqdn=*.example"), (busiest, all));
    assert_eq!(shown("kind=unit"), (vec![name(0)], 1));
    assert_eq!(shown("fqdn=h7.example"), (vec![name(7)], 8));
}
