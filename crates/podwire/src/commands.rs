//! One module for each command. Each `run` returns the exit status.

pub(crate) mod agent;
pub(crate) mod clickhouse;
pub(crate) mod cost;
pub(crate) mod flows;
pub(crate) mod health;
pub(crate) mod hub;
pub(crate) mod manual;
pub(crate) mod net;
mod past;
pub(crate) mod policy;
mod source;
pub(crate) mod status;
pub(crate) mod top;
pub(crate) mod tunnel;
pub(crate) mod ui;
pub(crate) mod whois;

pub(crate) use self::source::{Source, suggest_folder};
