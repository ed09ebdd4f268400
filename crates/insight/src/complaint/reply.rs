//! Text for whoever complained. It is made of their own questions and of counts, and never of a record.

use std::fmt::Write;

use podwire_model::{Answer, Endpoint, Question, Timestamp, Verdict, When};

use super::{Finding, Judgement, Strength};

const MAX_QUOTED: usize = 10;

/// The first lines of a complaint, as they were read.
#[derive(Debug, Default)]
pub struct Quotes(Vec<String>);

impl Quotes {
    pub fn add(&mut self, question: &Question, answer: &Answer) {
        if self.0.len() >= MAX_QUOTED {
            return;
        }
        // A question that was typed by hand may have an inner address.
        let is_public =
            |end: &Endpoint| end.is_a_port_alone() || !podwire_model::AddressClass::of(end.ip).is_private();
        let ours = question.address.filter(is_public).map_or("our address".to_owned(), |end| end.to_string());
        let theirs = question.peer.filter(is_public).map_or(String::new(), |end| {
            match end.port.filter(|_| end.is_a_port_alone()) {
                Some(port) => format!(" to port {port}"),
                None => format!(" to {end}"),
            }
        });
        let outcome = match answer.answer {
            Verdict::Exact => "found",
            Verdict::Ambiguous => "possible matches",
            Verdict::None => "no match",
            Verdict::NotRecorded => "no record",
        };
        self.0.push(format!("{}, {ours}{theirs}: {outcome}", question.when.map_or("now".to_owned(), time)));
    }
}

fn time(when: When) -> String {
    let utc = |time: Timestamp| time.to_string().replace(".000Z", "Z");
    match when.length.as_secs() {
        0..=1 => utc(when.at),
        _ => format!("{} to {}", utc(when.at), utc(when.named().until)),
    }
}

impl Judgement {
    /// `reference` is the complaint's own number.
    pub fn reply(&self, Quotes(quotes): &Quotes, reference: Option<&str>) -> String {
        let (lines, matched) = (self.lines.lines, self.lines.matched);
        let events = match matched {
            1 if lines == 1 => "the event".to_owned(),
            _ if matched == lines => format!("all {lines} events"),
            _ => format!("{matched} of the {lines} events"),
        };
        let ask = "Please send the source port and the destination of each connection,\nand its time to the second, with the zone.";
        let finding = match (self.verdict, self.strength) {
            (Finding::Exact, _) => format!("We have traced {events} to one source in our network."),
            (Finding::Likely, Some(Strength::Strong)) => {
                format!("One source in our network accounts for {events}.")
            }
            (Finding::Several, _) => {
                format!("Our records match {events}, from more than one source in our network.")
            }
            (Finding::Likely | Finding::Ambiguous, _) => format!(
                "Our records may match {events}, but several systems share this address,\nand we cannot yet tell which one it was.\n{ask}"
            ),
            (Finding::None, _) => format!(
                "We found no match for the report as we have read it below. Please check that reading.\n{ask}"
            ),
            (Finding::NotRecorded, _) => format!("Our records do not let us trace this.\n{ask}"),
        };
        let reference = reference.map_or(String::new(), |number| format!(" {number}"));
        let mut text = format!(
            "Hello,\n\nThank you for your report{reference}.\n\n{finding}\n\nWe looked up these (times are in UTC):\n\n"
        );
        quotes.iter().for_each(|quote| _ = writeln!(text, "  {quote}"));
        if let more @ 1.. = lines - self.lines.unread - quotes.len() as u64 {
            _ = writeln!(text, "  and {more} more");
        }
        text
    }
}
