//! The routes of an agent and of a hub, and the lines of their streams.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use podwire_api::{Coverage, Credentials, Event, Hubs};
use podwire_lab::{Authority, Lab, Pinned, patience, wait_until};
use podwire_model::{ClusterStatus, Query, Totals, Window};
use podwire_tls::{Pem, ServerName};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use super::full::{self, Full, LATER, TIME};
use crate::agent::{Agent, PODWIRE};

const HUB_HOST: &str = "127.0.0.1";
const HUB_PORT: u16 = 7443;

/// Between them they have every parameter, and every way to name a filter.
fn requests() -> Vec<String> {
    let window = format!("since={TIME}&until={LATER}");
    let filters = "namespace=shop&from-pod=shop/cart&not-to-port=53";
    vec![
        "GET /v1/status".to_owned(),
        format!(
            "GET /v1/whois?address=192.0.2.11:37250&peer=10.96.0.80:80&proto=tcp&at={TIME}&within-ms=1000"
        ),
        "GET /v1/token?token=k3x9q0b7ma".to_owned(),
        format!("GET /v1/coverage?{window}"),
        format!("GET /v1/flows?{window}"),
        format!("GET /v1/flows?{window}&{filters}&group-by=pod&per-node=true"),
        "GET /v1/follow?not-port=53".to_owned(),
        "GET /v1/flows?unknown=1".to_owned(),
        "GET /v1/unknown".to_owned(),
        "POST /v1/status".to_owned(),
    ]
}

/// Returns the head of the response, and its body to be read. HTTP/1.0 has no chunks.
fn send(mut stream: impl Read + Write, request: &str) -> (String, impl Read) {
    stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let (mut response, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(response.read_line(&mut head).unwrap(), 0, "{request}: {head}");
    }
    (head, response)
}

/// Returns the lines of the body.
fn add_route(stream: impl Read + Write, request: &str, pinned: &mut Pinned) -> Vec<Value> {
    let (head, body) = send(stream, request);
    let lines =
        BufReader::new(body).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    // These come and go with the machine's speed.
    let lines: Vec<_> = lines.filter(|line| line.get("alive").is_none()).collect();
    pinned.add_shape(&format!("{request} -> {}", Pinned::status_and_type(&head)), &lines);
    lines
}

#[test]
fn an_agents_routes_are_pinned() {
    let (agent, mut pinned, requests) = (Agent::serving(Full), Pinned::default(), requests());
    for request in &requests {
        let stream = UnixStream::connect(&agent.socket).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        let lines = add_route(stream, request, &mut pinned);
        // The refusal of an unknown route lists them all.
        let refusal = lines[0]["error"].as_str().unwrap_or_default();
        for route in refusal.split([' ', ',']).filter(|word| word.starts_with("/v1/")) {
            assert!(requests.iter().any(|it| it.contains(route)), "add a request for {route}");
        }
    }
    pinned.check("routes-agent.txt");
}

#[test]
fn a_hubs_routes_and_its_status_are_pinned() {
    let Some(lab) = Lab::start() else { return };
    let (host, authority, address) = (lab.outside(), Authority::new(&lab), format!("{HUB_HOST}:{HUB_PORT}"));
    let (ca, own) = (authority.files().cert, authority.server(&[HUB_HOST]));
    let (node, user) = (authority.client("system:node:n1", &[]), authority.client("ada", &[]));
    let mut hub = host.spawn(
        PODWIRE,
        &["hub", "--listen", &address, "--tls-cert", &own.cert, "--tls-key", &own.key, "--client-ca", &ca],
    );
    hub.wait_for_output("listening at");

    let url = format!("https://{address}");
    let credentials = Credentials {
        ca: Some(ca.clone().into()),
        cert: Some(node.cert.into()),
        key: Some(node.key.into()),
        ..Credentials::default()
    };
    let (_hubs, links) = Hubs::dial(&[url.parse().unwrap()], "n1", credentials).unwrap();
    let runtime = host.in_netns(|| tokio::runtime::Runtime::new().unwrap());
    runtime.spawn(links.serve(Arc::new(Full), std::future::pending::<()>()));
    let status = |format: &str| {
        let access = ["--hub", &url, "--hub-ca", &ca, "--hub-cert", &user.cert, "--hub-key", &user.key];
        host.output(PODWIRE, &[&["status", "-o", format][..], &access].concat())
    };
    wait_until("the node to link", || status("json").status.success());

    let mut pinned = Pinned::default();
    let printed: Value = serde_json::from_str(&status("json").stdout).unwrap();
    pinned.add_shape("podwire status --hub URL -o json", &[printed]);
    pinned.add("podwire status --hub URL -o csv", status("csv").stdout.lines().next().unwrap());
    let troubled: ClusterStatus = full::whole(json!({
           "version": "0.1.0", "started": TIME, "recording": true,
           "sources": full::status().sources, "nodes": [full::status()], "gaps": [full::gap()], "without_agents": ["n3"],
    }));
    pinned.add_shape("the status of a hub that has sources and gaps", &[json!(troubled)]);

    let pem = |path: &str| Pem::read(Path::new(path)).unwrap();
    let connect = |proof: Option<&(Pem, Pem)>| {
        let config = podwire_tls::client_config(&pem(&ca), proof).unwrap();
        let stream = host.in_netns(|| TcpStream::connect((HUB_HOST, HUB_PORT))).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        StreamOwned::new(
            ClientConnection::new(config, ServerName::try_from(HUB_HOST).unwrap()).unwrap(),
            stream,
        )
    };
    for request in ["GET /healthz", "GET /readyz", "GET /v1/status"] {
        add_route(connect(None), request, &mut pinned);
    }
    let proof = (pem(&user.cert), pem(&user.key));
    add_route(connect(Some(&proof)), "GET /v1/link", &mut pinned);
    for request in requests() {
        if request.contains("/v1/follow") {
            // A hub's has no end.
            let (head, _) = send(connect(Some(&proof)), &request);
            pinned.add(&format!("{request} -> {}", Pinned::status_and_type(&head)), "");
        } else {
            add_route(connect(Some(&proof)), &request, &mut pinned);
        }
    }
    pinned.check("routes-hub.txt");
}

#[test]
fn every_line_of_a_stream_is_pinned() {
    let [record, counted, _] = full::records();
    let totals = Totals::of(&Query { group_by: "pod".parse().ok(), ..Query::default() }, [&counted]);
    let (gap, window) = (full::gap(), Window { since: TIME.parse().unwrap(), until: LATER.parse().unwrap() });
    let lines = [
        Event::Coverage(Coverage::new(window, vec![gap.clone()])),
        Event::Namespaces(["shop".to_owned()].into()),
        Event::Record(record),
        Event::Total(totals.finish().next().unwrap()),
        Event::Unplaced(Default::default()),
        Event::Rows(Default::default()),
        Event::Interval(full::interval()),
        Event::Gap(gap),
        Event::Missed(full::whole(json!({"batches": 1, "intervals": 1}))),
        Event::Resume("a key".to_owned()),
        Event::Alive {},
        Event::End {},
        Event::Error("a reason".to_owned()),
    ]
    .map(|event| json!(event));

    // The error names every kind between backticks, after the unknown one.
    let error = serde_json::from_value::<Event>(json!({"unknown": {}})).unwrap_err().to_string();
    assert_eq!(error.split('`').skip(3).step_by(2).count(), lines.len(), "give a line of each kind: {error}");
    let mut pinned = Pinned::default();
    // Only podwire itself asks for those.
    let lines =
        Vec::from_iter(lines.into_iter().filter(|line| line.get("unplaced").or(line.get("rows")).is_none()));
    pinned.add_shape("the lines of /v1/flows and /v1/follow", &lines);
    pinned.check("streams.txt");
}
