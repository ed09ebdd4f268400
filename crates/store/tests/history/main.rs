//! The history, through its public API and its files.
#![cfg(test)]

mod coverage;
mod faults;
mod fixture;
mod limits;
mod model;
mod records;
