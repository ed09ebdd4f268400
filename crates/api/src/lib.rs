//! The API of an agent and of a hub, HTTP and JSON, with its client, and the link between the two.
//! `docs/api.md` has the routes.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod backend;
mod client;
mod credentials;
mod error;
mod feed;
mod hub_url;
mod kubectl;
mod link;
mod query;
mod reader;
mod server;
mod wire;

pub use backend::{Backend, Batch, EachAnswer, Failure};
pub use client::{Answers, Client, ClientError, Events, Search, SourceKind};
pub use credentials::Credentials;
pub use error::Error;
pub use feed::{Feed, Replay};
pub use hub_url::HubUrl;
pub use kubectl::Kubectl;
pub use link::{Hubs, Links};
pub use server::{Server, has_a_spare_core};
pub use wire::{Coverage, Event, Missed, Rows};

/// The parts from which a hub builds its own server.
pub mod serving {
    pub use crate::link::accept::{Ask, Asks, LINK_PATH, accept_link, claimed_node, switch_to_link};
    pub use crate::server::body::{Lines, Writer, channel};
    pub use crate::server::exchange::{Refused, Response, Route, Site, Turns, json, stream};
    pub use crate::wire::{IF_READY_HEADER, REPLAY_HEADER, RESUME_HEADER, asked_replay};
}

/// Where the agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/podwire/agent.sock";
