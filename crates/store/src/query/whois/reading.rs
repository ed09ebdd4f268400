//! What the address of a question stood for, at each time of its window.

use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{PublicAddress, Question, Timestamp, Window};

use crate::connection::Span;
use crate::error::Error;
use crate::holdings;
use crate::survey::Survey;

/// A question as the records would have it, for a part of its window.
pub(super) struct Reading {
    /// Has no time.
    pub(super) question: Question,
    pub(super) window: Window,
    pub(super) through: Option<PublicAddress>,
    /// The address was the node's own then, or a public one that led to it.
    pub(super) is_the_nodes: bool,
}

/// Together they cover the window. There are several only where the address changed hands in it.
pub(super) fn readings(
    survey: &mut Survey,
    question: &Question,
    window: Window,
    public: &[PublicAddress],
) -> Result<Vec<Reading>, Error> {
    let question = Question { when: None, ..*question };
    let Some(address) = question.address else {
        return Ok(vec![Reading { question, window, through: None, is_the_nodes: true }]);
    };
    let held = lifetimes(survey, address.ip, window)?;
    let edges = held.iter().flat_map(|(_, span)| [span.earliest, span.latest + Duration::from_millis(1)]);
    let mut edges: Vec<Timestamp> = edges.filter(|edge| Span::at(*edge).touches(window)).collect();
    edges.extend([window.since, window.until]);
    edges.sort_unstable();
    edges.dedup();

    let mut readings: Vec<Reading> = Vec::new();
    for (&since, &until) in edges.iter().zip(&edges[1..]) {
        let window = Window { since, until };
        let then = || held.iter().filter(|(_, span)| span.touches(window));
        let stored =
            then().find_map(|(inside, _)| Some(PublicAddress { outside: address.ip, inside: (*inside)? }));
        let mapped = question.behind(stored.as_slice()).or_else(|| question.behind(public));
        let through = mapped.map(|(_, pair)| pair);
        let is_the_nodes = through.is_some() || then().next().is_some();
        match readings.last_mut() {
            Some(last) if (last.through, last.is_the_nodes) == (through, is_the_nodes) => {
                last.window.until = until
            }
            _ => {
                let question = mapped.map_or(question, |(behind, _)| behind);
                readings.push(Reading { question, window, through, is_the_nodes });
            }
        }
    }
    Ok(readings)
}

fn lifetimes(
    survey: &mut Survey,
    address: IpAddr,
    window: Window,
) -> Result<Vec<(Option<IpAddr>, Span)>, Error> {
    let mut held = Vec::new();
    for (number, card) in survey.cards.clone() {
        let end =
            survey.after(number).map_or(Timestamp::MAX, |next| next.meta.began.max(card.meta.clock_high));
        if Span::at(card.meta.clock_low).with(end).touches(window) {
            let found =
                survey.read(number, |view| view.read(|db, _| holdings::lifetimes(db, address, end)))?;
            held.extend(found.into_iter().flatten());
        }
    }
    Ok(held)
}
