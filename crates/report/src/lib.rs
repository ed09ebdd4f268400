//! Reads what people and reports write: questions, addresses, times, durations and sizes.

#![forbid(unsafe_code)]

pub mod address;
pub mod encoding;
pub mod messages;
mod pattern;
pub mod questions;
pub mod time;
pub mod units;
