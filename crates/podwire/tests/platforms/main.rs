//! One suite (names, NAT, Services, bytes), run on each data plane and runtime that the lab can make.
//!
//! A platform's file sets up its hosts, describes them as a [`platform::Platform`], and calls `check`.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

mod ambient;
mod aws;
mod bridge;
mod cilium;
mod containerd2;
mod crio;
mod flannel;
mod flowtable;
mod ipvs;
mod ovs;
mod platform;
mod suite;
#[path = "../support/mod.rs"]
mod support;
mod vxlan;
mod ztunnel;

podwire_lab::helpers!();
