//! Questions about the past, put to a real agent and to its folder.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers fail by panicking")]

mod addresses;
mod complaints;
mod faults;
mod floods;
mod reports;
mod routes;
#[path = "../support/mod.rs"]
mod support;
mod units;

use std::time::SystemTime;

use podwire_model::Timestamp;
use serde_json::Value;

podwire_lab::helpers!();

fn now() -> Timestamp {
    SystemTime::now().into()
}

fn time_of(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

/// Returns once the clock has passed `time`.
fn wait_past(time: Timestamp) {
    podwire_lab::wait_until("the clock", || now() > time);
}
