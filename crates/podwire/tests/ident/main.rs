//! Ident, asked of the real agent about real pods. The truth is the address that the far side saw.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test that breaks should stop")]

mod asker;
mod clients;
mod owners;
mod protocol;
mod replies;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;

use clients::irc_user;
use podwire_lab::{Host, Lab, Listen, Serve, Traffic};
use support::Agent;

podwire_lab::helpers!(irc_user);

const NO_USER: &str = "ERROR:NO-USER";

/// An agent that answers ident in both families.
fn agent<'node>(node: &'node Host, flags: &[&str]) -> Agent<'node> {
    Agent::start(node, &[&["--ident-listen", "[::]:113"], flags].concat())
}

/// The same, answering with each owner's name.
fn naming_agent(node: &Host) -> Agent<'_> {
    agent(node, &["--ident-reply", "{name}"])
}

fn user(name: &str) -> String {
    format!("USERID:UNIX:{name}")
}

/// Greets on port 80 of the outside.
fn greeter(lab: &Lab) -> Traffic {
    let server = lab.outside().traffic("server");
    server.serve_tcp(Listen::Dual(80), Serve::greet("outside"));
    server
}

/// Opens a connection to the greeter that lasts as long as `client`, and returns how the greeter sees it.
fn connect(lab: &Lab, client: &Traffic) -> SocketAddr {
    client.connect(lab.outside().v4(80)).greeting().peer
}
