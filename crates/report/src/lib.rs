//! Reads what people and reports write: complaints, questions, addresses, times, durations and sizes.

#![forbid(unsafe_code)]

pub mod address;
pub mod complaint;
pub mod encoding;
pub mod fuzz;
pub mod messages;
mod pattern;
pub mod questions;
pub mod time;
pub mod units;
