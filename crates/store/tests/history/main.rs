//! The history, through its public API and its files.
#![cfg(test)]

mod candidates;
mod compaction;
mod copy;
mod coverage;
mod damage;
mod executor;
mod faults;
mod fixture;
mod limits;
mod model;
mod records;
mod shares;
mod stored;
mod stored_fields;
mod tail;
mod totals;
mod whois;
