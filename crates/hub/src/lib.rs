//! The hub: it watches a cluster for the agents, and answers users by asking them. It keeps nothing on
//! disk. `docs/hub.md` has the reference.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod access;
mod agents;
mod bucket;
mod cluster;
mod daemon;
mod direct;
mod kubernetes;
mod query;
mod readiness;
mod secrets;
mod server;
mod stand_in;
mod standalone;

use std::sync::Arc;
use std::time::SystemTime;

use podwire_clickhouse::Archive;
use podwire_model::Timestamp;

use crate::agents::Agents;
use crate::bucket::Histories;
pub use crate::cluster::{Cluster, Credential, Member, Right, Roster, User};
pub use crate::daemon::{Certificate, Config, Error, run};
pub use crate::direct::ask_directly;
use crate::readiness::Readiness;
pub use crate::secrets::TlsSecret;
pub use crate::server::{Server, Timing, ask_bucket};
pub use crate::standalone::Standalone;
pub use podwire_kube::ObjectName;

/// What every request and link shares.
struct Hub<C> {
    cluster: Arc<C>,
    agents: Agents,
    timing: Timing,
    started: Timestamp,
    readiness: Readiness,
    archive: Option<Arc<Archive>>,
    bucket: Option<Arc<Histories>>,
}

impl<C> Hub<C> {
    fn new(cluster: Arc<C>, timing: Timing, archive: Option<Arc<Archive>>) -> Self {
        Self {
            cluster,
            agents: Agents::default(),
            timing,
            started: now(),
            readiness: Readiness::default(),
            archive,
            bucket: None,
        }
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}
