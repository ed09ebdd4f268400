//! An ident (RFC 1413) server that names the workload behind a connection.
//!
//! The protocol, the choice of a reply and the limits are plain data, with no I/O and no clock.
//! [`Server`] is the shell around them, and asks an [`Owners`] whose a connection is.
//!
//! Internal to podwire: its items may change in any release.

#![forbid(unsafe_code)]

mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod limits;
mod lines;
mod listen;
mod policy;
mod protocol;
mod rule;
mod server;
mod session;
mod status;
mod template;
mod token;
mod workload;

use std::net::SocketAddr;
use std::time::Duration;

use podwire_model::Record;
pub use rule::Rule;
pub use server::Server;
pub use status::StatusHandle;
pub use template::Template;
pub use token::{KEY_FILE, Tokens};

/// Knows whose each connection is.
pub trait Owners: Send + Sync + 'static {
    /// The live TCP connection that `theirs` has with `ours`, as the asker sees it.
    /// The future is dropped if it takes longer than [`DEADLINE`].
    fn find(&self, ours: SocketAddr, theirs: SocketAddr) -> impl Future<Output = Found> + Send;
}

/// What a look-up came to.
#[derive(Clone, Debug)]
pub enum Found {
    Owner(Box<Record>),
    /// There is no such connection: `NO-USER`.
    Nobody,
    /// The look-up failed, or its answer is contested: `UNKNOWN-ERROR`.
    Unsure,
}

/// For one query, forwarding included. IRC servers give up after 5 s.
pub const DEADLINE: Duration = Duration::from_secs(3);

/// How the server listens and what it says.
#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: Vec<SocketAddr>,
    /// For owners that no rule matches.
    pub reply: Template,
    pub rules: Vec<Rule>,
    /// How long a client may take to send a whole query, or to take a reply.
    pub timeout: Duration,
    pub max_connections: usize,
    /// A source is an IPv4 address or an IPv6 /64.
    pub max_per_source: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            reply: Template::default(),
            rules: Vec::new(),
            timeout: Duration::from_secs(60),
            // Leaves the agent room within the usual limit of 1,024 open files.
            max_connections: 256,
            max_per_source: 128,
        }
    }
}

/// A setting, a file or an address that cannot be used. One line: the thing, the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// The start of what a user typed, quoted, so that a message stays one short line.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}
