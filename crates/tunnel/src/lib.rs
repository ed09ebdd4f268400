//! Konnectivity's protocol, server and agent.
//!
//! `wire` has the formats, `relay` what both sides do with links and tunnels, and `server` and `agent` the rest of
//! their decisions. None of those reads a clock or opens a socket: `shell` does, and the tests simulate both.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod agent;
pub mod flags;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod metrics;
mod net;
mod queue;
mod record;
mod relay;
mod schedule;
mod server;
mod shell;
#[cfg(test)]
mod tests;
mod throttle;
mod wire;

pub use agent::{AgentRules, Allowed, CountSource, Search};
pub use podwire_tls::{KeyPair, Policy};
pub use server::{IdentityCheck, Mode, ServerRules, Strategy};
pub use shell::{
    Account, AgentConfig, Common, Error, Front, LeaseRules, Listen, Rate, ServerConfig, Stopped, run_agent,
    run_server,
};
pub use wire::split_address;
