//! One module for each kind of question.

pub(crate) mod flows;
pub(crate) mod latest;
pub(crate) mod totals;
pub(crate) mod whois;
