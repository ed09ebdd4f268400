//! The page's answers, where they take more than one query.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use podwire_model::{Counts, Endpoint, Record};
use serde_json::{Value, json};

use crate::agent::{Agent, record};

fn links(records: Vec<Record>) -> Value {
    let agent = Agent::with(records);
    let mut server = agent.command("ui --listen 127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (address, token) = url.strip_prefix("http://").unwrap().split_once("/?token=").unwrap();
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET /ui/links HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\r\n")
        .unwrap();
    stream.read_to_string(&mut response).unwrap();
    server.kill().and_then(|()| server.wait()).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn past_5000_links_the_smallest_lose_their_names_and_no_bytes() {
    let first = record(json!({}));
    let to_a_name = |nth: u16| Record {
        dns: Some(format!("host-{nth}.example").into()),
        remote: Endpoint { port: Some(80 + nth % 2), ..first.remote },
        counts: Some(Counts { tx_bytes: nth.into(), ..Counts::default() }),
        ..first.clone()
    };
    let answer = links((1..=5004).map(to_a_name).collect());
    let (named, rest) = (answer["totals"].as_array().unwrap(), answer["rest"].as_array().unwrap());
    assert_eq!((named.len(), &named[4999]["dns"]), (5000, &json!("host-5.example")));
    let rest = rest.iter().map(|it| json!([it["dns"], it["port"], it["bytes"], it["connections"]]));
    assert_eq!(Vec::from_iter(rest), [json!([null, 80, 2 + 4, 2]), json!([null, 81, 1 + 3, 2])]);
    assert_eq!(links(vec![first])["rest"], json!([]));
}
