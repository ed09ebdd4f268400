//! An answer for programs: JSON and CSV.

use std::io;

use podwire_gateway::Link;
use podwire_model::export::Export;
use podwire_model::{Answer, Endpoint, Proto, Renderer, Timestamp};
use serde::Serialize;

use super::rows::Place;
use crate::output::{CsvRow, Stdout, or_empty, records};
use crate::questions::Asked;

/// A record's further columns follow `candidate`, so that it keeps its place.
const COLUMNS_BEFORE_CANDIDATE: usize = 47;

#[derive(Serialize)]
pub(super) struct Json<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    place: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    question: Option<AsRead>,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tz: Option<String>,
    #[serde(flatten)]
    answer: &'a Answer,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    gateway: &'a [Link],
}

#[derive(Serialize)]
struct AsRead {
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proto: Option<Proto>,
}

impl<'a> Json<'a> {
    pub(super) fn new(asked: &Asked, answer: &'a Answer) -> Self {
        let moment = asked.moment.as_ref();
        let (at, tz) = (moment.map(|moment| moment.at), moment.and_then(|moment| moment.assumed_zone()));
        Self { line: None, place: None, question: None, at, tz, answer, gateway: &[] }
    }

    pub(super) fn through(self, gateway: &'a [Link]) -> Self {
        Self { gateway, ..self }
    }

    pub(super) fn of_line(place: &'a Place, asked: &Asked, answer: &'a Answer) -> Self {
        let question =
            AsRead { address: asked.address, peer: asked.peer.map(Endpoint::peer_text), proto: asked.proto };
        Self {
            line: Some(place.line),
            place: place.part.as_deref(),
            question: Some(question),
            ..Self::new(asked, answer)
        }
    }
}

pub(super) struct Csv(Renderer);

impl Csv {
    pub(super) fn new() -> Self {
        Self(Renderer::csv_of(&Export::Csv.fields()[..COLUMNS_BEFORE_CANDIDATE]))
    }

    pub(super) fn titles() -> impl Iterator<Item = String> {
        let mut titles = Vec::from_iter(records::record_titles());
        titles.insert(COLUMNS_BEFORE_CANDIDATE, "candidate".to_owned());
        ["answer", "reason", "at", "tz"].map(str::to_owned).into_iter().chain(titles)
    }

    /// A row for each match, or one row for an answer that has none. Each begins with `first`, and ends with `last`.
    pub(super) fn write(
        &mut self,
        out: &mut Stdout,
        first: CsvRow,
        asked: &Asked,
        answer: &Answer,
        last: Option<&str>,
    ) -> io::Result<()> {
        let Json { at, tz, .. } = Json::new(asked, answer);
        let own = first.cells([
            answer.answer.to_string(),
            or_empty(answer.reason.as_ref()),
            or_empty(at),
            or_empty(tz),
        ]);
        let fields = Export::Csv.fields();
        if answer.matches.is_empty() {
            return out.row(own.cells(std::iter::repeat_n("", fields.len() + 1)).cells(last));
        }
        answer.matches.iter().enumerate().try_for_each(|(place, record)| {
            let further =
                fields[COLUMNS_BEFORE_CANDIDATE..].iter().map(|(_, field)| field.get(record).to_string());
            let row = own.clone().record(&mut self.0, record);
            out.row(row.cells([answer.is_candidate(place).to_string()]).cells(further).cells(last))
        })
    }
}
