//! An answer for programs: JSON and CSV.

use podwire_model::{Answer, Endpoint, Proto, Timestamp};
use serde::Serialize;

use crate::output::or_empty;
use crate::output::records::{self, RECORD_CSV};
use crate::questions::Asked;

#[derive(Serialize)]
pub(super) struct Json<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    question: Option<AsRead>,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tz: Option<String>,
    #[serde(flatten)]
    answer: &'a Answer,
}

#[derive(Serialize)]
struct AsRead {
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proto: Option<Proto>,
}

impl<'a> Json<'a> {
    pub(super) fn new(asked: &Asked, answer: &'a Answer) -> Self {
        let moment = asked.moment.as_ref();
        let (at, tz) = (moment.map(|moment| moment.at), moment.and_then(|moment| moment.assumed_zone()));
        Self { line: None, question: None, at, tz, answer }
    }

    pub(super) fn of_line(line: usize, asked: &Asked, answer: &'a Answer) -> Self {
        let question = AsRead { address: asked.address, peer: asked.peer, proto: asked.proto };
        Self { line: Some(line), question: Some(question), ..Self::new(asked, answer) }
    }
}

pub(super) fn csv_titles() -> impl Iterator<Item = String> {
    let own = ["answer", "reason", "at", "tz"].map(str::to_owned);
    own.into_iter().chain(records::titles(RECORD_CSV)).chain(["candidate".to_owned()])
}

/// A row for each match, or one row for an answer that has none.
pub(super) fn csv_rows(asked: &Asked, answer: &Answer) -> impl Iterator<Item = Vec<String>> {
    let Json { at, tz, .. } = Json::new(asked, answer);
    let own = [answer.answer.to_string(), or_empty(answer.reason.as_ref()), or_empty(at), or_empty(tz)];
    let matches = answer.matches.iter().enumerate().map(|(place, record)| {
        records::values(RECORD_CSV, record).chain([answer.is_candidate(place).to_string()]).collect()
    });
    let no_match = answer.matches.is_empty().then(|| vec![String::new(); RECORD_CSV.len() + 1]);
    matches.chain(no_match).map(move |cells: Vec<String>| [&own[..], &cells].concat())
}
