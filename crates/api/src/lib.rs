//! The agent's API, HTTP/1 and JSON on a Unix socket, and its client. `docs/api.md` has the routes.
//!
//! Internal to podwire: its items may change in any release.

mod backend;
mod client;
mod query;
mod server;
mod wire;

pub use backend::{Backend, Batch, Failure};
pub use client::{Client, ClientError, Events};
pub use query::FlowsQuery;
pub use server::{Error, Server};
pub use wire::{Coverage, Event, Missed};

/// Where the agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/podwire/agent.sock";
