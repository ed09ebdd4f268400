//! The real agent, exporting to real receivers.
#![cfg(test)]

mod bucket;
mod clickhouse;
mod duckdb;
mod file;
#[path = "../support/fleet.rs"]
mod fleet;
mod ipfix;
mod otlp;
mod prometheus;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use podwire_lab::{Host, Lab, Listen, Serve, Traffic, patience, wait_for};
use serde_json::Value;

use crate::support::Agent;

podwire_lab::helpers!();

/// Tells each client on port 80 how it was seen.
fn greeter(lab: &Lab) -> Traffic {
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server
}

/// Makes a whole connection. Returns its own end, and that end as the server saw it.
fn visit(client: &Traffic, server: SocketAddr) -> (SocketAddr, SocketAddr) {
    let connection = client.connect(server);
    let ends = (connection.local(), connection.greeting().peer);
    connection.finish();
    ends
}

/// Waits until the agent's first exporter is in this state.
#[track_caller]
fn exporter_when(agent: &Agent, health: &str) -> Value {
    let exporter = || Some(agent.status()["exports"][0].clone()).filter(|export| export["health"] == health);
    wait_for(&format!("the exporter to be {health}"), exporter)
}

/// The body of a response from a port on `host`'s loopback, if it is a success.
fn post(host: &Host, port: u16, method_and_path: &str, body: &str) -> Option<String> {
    let form = "Content-Type: application/x-www-form-urlencoded\r\n";
    request(host, port, method_and_path, form, body)
        .filter(|(status, _)| *status == 200)
        .map(|(_, body)| body)
}

fn request(
    host: &Host,
    port: u16,
    method_and_path: &str,
    headers: &str,
    body: &str,
) -> Option<(u16, String)> {
    let mut stream = host.in_netns(|| TcpStream::connect(("127.0.0.1", port))).ok()?;
    stream.set_read_timeout(Some(patience())).ok()?;
    let head = format!("{method_and_path} HTTP/1.0\r\n{headers}Content-Length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}
