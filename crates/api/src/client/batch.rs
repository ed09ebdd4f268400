//! Many questions about the past in one request.

use std::collections::BTreeMap;

use podwire_model::{Answer, Question};

use super::{Client, ClientError};
use crate::wire::{BATCH_PATH, MAX_BATCH, Rows};
use crate::{Event, query};

/// Answers come in the order of their times, and wait here for the order of their questions.
const MAX_HELD_BYTES: usize = 64 << 20;

/// The answers to a batch, by the places of their questions. A question may have none, as if it is about the last few
/// seconds, and is then to be asked by itself.
#[derive(Debug, Default)]
pub struct Answers {
    /// As JSON, which takes the least room.
    held: BTreeMap<usize, Box<[u8]>>,
    held_bytes: usize,
    dropped_from: Option<usize>,
}

impl Answers {
    pub const MAX_QUESTIONS: usize = MAX_BATCH;

    pub fn take(&mut self, place: usize) -> Option<Answer> {
        serde_json::from_slice(&self.held.remove(&place)?).ok()
    }

    /// From this place on there was no room for the answers. Those questions belong in another batch.
    pub fn dropped_from(&self) -> Option<usize> {
        self.dropped_from
    }

    fn hold(&mut self, place: usize, answer: &[u8], max_bytes: usize) {
        if self.dropped_from.is_none_or(|first| place < first) {
            self.held_bytes += answer.len();
            self.held.insert(place, answer.into());
        }
        while self.held_bytes > max_bytes
            && let Some((last, answer)) = self.held.pop_last()
        {
            self.held_bytes -= answer.len();
            self.dropped_from = Some(last);
        }
    }
}

impl Client {
    /// For an agent or a folder, with at most [`Answers::MAX_QUESTIONS`]. `answers` keeps what came before an error.
    /// `progress` is called for each answer.
    pub async fn whois_many(
        &self,
        questions: &[Question],
        answers: &mut Answers,
        mut progress: impl FnMut(),
    ) -> Result<(), ClientError> {
        let lines: String =
            questions.iter().map(|question| query::write_question(*question) + "\n").collect();
        let mut events = self.stream(&format!("{BATCH_PATH}?{lines}")).await?.with_rows();
        while let Some(event) = events.next().await? {
            if let Event::Rows(Rows { question: Some(place), text, .. }) = event {
                answers.hold(place, &text, MAX_HELD_BYTES);
                progress();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answers_that_are_needed_last_make_room() {
        let mut answers = Answers::default();
        for place in [7, 2, 5, 0, 6, 1, 3, 4] {
            answers.hold(place, b"0123456789", 30);
        }
        assert_eq!(Vec::from_iter(answers.held.keys().copied()), [0, 1, 2]);
        assert_eq!(answers.dropped_from(), Some(3));
    }
}
