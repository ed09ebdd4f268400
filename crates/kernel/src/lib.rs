//! The kernel's network: conntrack, sockets, links, namespaces and clocks, and the netlink beneath them.
//!
//! Internal to podwire: its items may change in any release.

mod addresses;
mod clock;
pub mod conntrack;
mod diag;
mod flowtables;
mod links;
mod namespace;
pub mod netlink;
mod process;
mod raw;
mod residences;
mod survey;

use std::io;

pub use addresses::Addresses;
pub use clock::{boot_id, read_clock};
pub use diag::{Sockets, has_socket};
pub use flowtables::uncounted_flowtables;
pub use links::{Address, Link, LinkChange, Links, Mac, Route, Veth};
pub use namespace::{Namespace, NamespaceId, netns_cookie};
pub use process::{process_name, shares_the_nodes_pids};
pub use raw::{get_option, limit_heap_slack, trim_heap};
pub use residences::residences;
pub use survey::{survey_sockets, survey_with_owners};

/// A request that the kernel refused, or a file of its own that could not be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: String,
    cause: io::Error,
}

impl Error {
    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }
}

pub trait Context<T> {
    fn while_trying_to(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn while_trying_to(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error { action: action.into(), cause: cause.into() })
    }
}
