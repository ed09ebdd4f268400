//! The agent and the hub on a real Kubernetes, under their own service accounts.
//!
//! A cluster is slow to start, so there is one test for each mode of kube-proxy, made of named steps.
//! `PODWIRE_STEP=WORD` runs only the steps with that word in their names.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

#[path = "../support/browser.rs"]
mod browser;
mod complaints;
mod departures;
mod dns;
#[path = "../support/faulty.rs"]
mod faulty;
mod health;
mod hub;
mod insight;
mod labels;
mod outages;
mod owners;
mod see;
mod services;
mod shop;
mod steps;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/tmux.rs"]
mod tmux;

use podwire_lab::{Lab, ProxyMode, full};

use crate::faulty::faulty_server;
use crate::shop::Shop;

podwire_lab::helpers!(faulty_server);

#[test]
fn with_kube_proxy_in_iptables_mode() {
    run(ProxyMode::Iptables);
}

#[test]
fn with_kube_proxy_in_nftables_mode() {
    run(ProxyMode::Nftables);
}

/// Only Services depend on the mode, so the short form shares the other steps out between the two.
fn run(mode: ProxyMode) {
    let Some(lab) = Lab::start_with_kubernetes() else { return };
    let cluster = lab.cluster().proxy(mode).start();
    let mut shop = Shop::open(&lab, &cluster);

    let mut steps = services::STEPS.to_vec();
    if mode == ProxyMode::Iptables || full() {
        steps.extend([dns::STEPS, owners::STEPS, insight::STEPS, labels::STEPS, departures::STEPS].concat());
    }
    steps::run_together(&shop, &steps);
    // By itself, since other steps would slow its healthy traffic.
    if mode == ProxyMode::Iptables || full() {
        steps::run_together(&shop, &[health::STEPS, complaints::STEPS].concat());
    }
    if full() {
        steps::run_in_turn(&mut shop, see::STEPS);
    }
    if mode == ProxyMode::Nftables || full() {
        steps::run_in_turn(&mut shop, outages::STEPS);
    }
}
