//! What every daemon does on the network: accept connections, serve and send HTTP/1, and back off.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod backoff;
mod client;
mod server;

use tokio::io::{AsyncRead, AsyncWrite};

pub use crate::backoff::{Backoff, jittered};
pub use crate::client::{ConnectError, Host, handshake, send};
pub use crate::server::{Connections, Http1, listen};

/// Whatever HTTP can be spoken over.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}
