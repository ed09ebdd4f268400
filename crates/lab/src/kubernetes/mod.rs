//! A real Kubernetes on the lab's hosts.

mod cluster;
mod control_plane;
mod credentials;
mod dns;
mod flannel;
mod pod;
pub(crate) mod programs;
mod worker;

pub use cluster::{Cluster, ClusterBuilder};
pub use control_plane::{ControlPlane, ControlPlaneBuilder};
pub use credentials::{Authority, Bound, Certificate};
pub use flannel::Flannel;
pub use pod::ClusterPod;
pub use worker::{ProxyMode, route_pods};

/// How much longer than others a wait on Kubernetes may take: its programs are slow to start on a busy machine.
const SLOW: u32 = 4;
