//! One module for each kind of question.

pub(crate) mod flows;
pub(crate) mod latest;
mod select;
pub(crate) mod totals;
pub(crate) mod whois;
