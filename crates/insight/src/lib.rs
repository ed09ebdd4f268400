//! What the history is worth: a complaint's verdict, a bill, NetworkPolicies, and the causes of failures. Nothing here does I/O.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

pub mod complaint;
pub mod cost;
mod coverage;
pub mod health;
pub mod policy;

pub use crate::coverage::Covered;

/// What is wrong in a user's file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}: {problem}")]
pub struct Mistake {
    /// Counted from 1.
    pub line: usize,
    pub problem: String,
}

impl Mistake {
    fn new(line: usize, problem: impl Into<String>) -> Self {
        Self { line, problem: problem.into() }
    }
}
