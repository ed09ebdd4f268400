//! One module for each command. Each `run` returns the exit status.

pub(crate) mod agent;
pub(crate) mod flows;
pub(crate) mod status;
pub(crate) mod whois;
