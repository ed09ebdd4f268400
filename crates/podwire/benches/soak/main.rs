//! `make soak`: all four jobs on a real cluster, while pods come and go and its parts are killed.
//!
//! The argument is its length in minutes: 30 by default. `CONTRIBUTING.md` says what it checks.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a soak that breaks should stop")]

#[path = "../../tests/tunnel/client.rs"]
mod client;
mod footprint;
mod ledger;
#[allow(dead_code, reason = "the soak uses a part")]
#[path = "../agent/measure.rs"]
mod measure;
mod parts;
#[path = "../../tests/tunnel/rig.rs"]
mod rig;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tenants;
mod verdicts;

use std::time::{Duration, Instant, SystemTime};

use podwire_lab::Lab;

use crate::footprint::Footprints;
use crate::parts::{Part, Parts};
use crate::rig::Rig;
use crate::support::PODWIRE;
use crate::tenants::Tenants;
use crate::verdicts::Verdicts;

/// After this share of the time our own processes are spared, so that a leak has time to show.
const KILLS_OURS_UNTIL: f64 = 0.33;
const ROUNDS_BETWEEN_KILLS: usize = 2;
/// With a round of work in each, however idle the machine is: an agent's memory goes with the rate.
const OUTAGE_SECONDS: u64 = 5;
/// So few that each has many owners in turn.
const POD_ADDRESSES: u8 = 7;

fn main() {
    podwire_lab::helper_main(&[]);
    let minutes = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(30);
    let Some(lab) = Lab::start_with_kubernetes() else { std::process::exit(1) };
    let rig = Rig::new(&lab);
    let cluster = lab.cluster().built_in_driver(PODWIRE).pod_addresses(POD_ADDRESSES);
    let cluster = cluster.api_server_flags(&parts::egress_flag(&rig)).start();
    // Else masquerade would keep a dead pod's port from the next for two minutes.
    cluster.nodes().iter().for_each(|it| it.sysctl("net.netfilter.nf_conntrack_tcp_timeout_time_wait", "2"));
    let mut parts = Parts::start(&rig, &cluster);
    let mut tenants = Tenants::new(&lab, &cluster);
    let (mut verdicts, mut footprints) = (Verdicts::default(), Footprints::default());

    let (began, length) = (Instant::now(), Duration::from_secs(60 * minutes));
    let share = || began.elapsed().div_duration_f64(length);
    let (mut victims, mut kills) = (Part::ALL.into_iter().cycle(), 0);
    while share() < 1.0 {
        for _ in 0..ROUNDS_BETWEEN_KILLS {
            tenants.replace_one();
            tenants.work(&mut verdicts);
            tenants.reach_one();
            verdicts.ask_hub(&parts);
            footprints.note(share(), &parts);
        }
        let victim = victims.find(|part| share() < KILLS_OURS_UNTIL || !part.is_ours()).unwrap();
        let killed = SystemTime::now();
        parts.kill(victim);
        if victim.is_ours() {
            tenants.replace_one();
        }
        for second in 1..=OUTAGE_SECONDS {
            tenants.work(&mut verdicts);
            if !matches!(victim, Part::Hub | Part::ApiServer) {
                verdicts.ask_hub(&parts);
            }
            std::thread::sleep(Duration::from_secs(second).saturating_sub(killed.elapsed().unwrap()));
        }
        parts.revive(victim);
        if let Part::Agent(number) = victim {
            tenants.ledger.excuse(number, killed..SystemTime::now());
        }
        kills += 1;
        println!("{:3.0}%  {victim:?} is back; {}", share() * 100.0, verdicts.progress());
    }

    println!("\n{kills} kills, and {} pods", tenants.started);
    tenants.check_addresses();
    let checks = [verdicts.ask_agents(&cluster), tenants.ledger.balances(&parts), footprints.are_flat()];
    assert!(checks.into_iter().all(|passed| passed), "the soak has failed");
}
