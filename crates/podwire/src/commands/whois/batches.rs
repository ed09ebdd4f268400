//! Puts a file's questions to a history in batches, since it answers far faster in the order of their times.

use std::cell::Cell;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use podwire_api::{Answers, Client, ClientError, SourceKind};
use podwire_model::{Answer, PublicAddress, Question};
use tokio::task::JoinHandle;

use crate::questions::Asked;

/// Hides the agent's wait on a live question that misses, and leaves it room for other clients.
pub(super) const IN_FLIGHT: usize = 4;

pub(super) struct Batches<'a> {
    client: Client,
    within: Duration,
    public: &'a [PublicAddress],
    is_possible: bool,
    /// Of the next batch. It shrinks while the answers are too large to hold.
    max_lines: usize,
    answers: Answers,
    /// The place in the batch of the next line's question.
    place: usize,
}

pub(super) enum Pending {
    Ready(Box<Answer>),
    Asked(JoinHandle<Result<Answer, ClientError>>),
}

/// A hub and ClickHouse take one question at a time.
fn takes_batches(source: SourceKind) -> bool {
    matches!(source, SourceKind::Agent | SourceKind::Folder)
}

/// For as many questions as can have their answers held together.
pub(super) async fn ask_all(
    client: &Client,
    source: SourceKind,
    questions: &[Question],
) -> Result<Vec<Answer>, ClientError> {
    let mut answers = Vec::new();
    for batch in questions.chunks(Answers::MAX_QUESTIONS) {
        let mut held = Answers::default();
        if takes_batches(source) {
            // What has no answer is asked by itself, which gives its error.
            let _ = client.whois_many(batch, &mut held, || ()).await;
        }
        let answer = |(place, question): (usize, &Question)| {
            let (ready, question) = (held.take(place), *question);
            async move { if let Some(ready) = ready { Ok(ready) } else { client.whois(question).await } }
        };
        answers.append(
            &mut stream::iter(batch.iter().enumerate().map(answer)).buffered(IN_FLIGHT).try_collect().await?,
        );
    }
    Ok(answers)
}

impl<'a> Batches<'a> {
    pub(super) fn new(
        client: Client,
        source: SourceKind,
        within: Duration,
        public: &'a [PublicAddress],
    ) -> Self {
        let is_possible = takes_batches(source);
        Self {
            client,
            within,
            public,
            is_possible,
            max_lines: usize::MAX,
            answers: Answers::default(),
            place: 0,
        }
    }

    /// Asks about the first of `lines`, and says about how many: at least one. `answered` counts the answers.
    pub(super) async fn ask(
        &mut self,
        lines: impl Iterator<Item = Option<&Asked>>,
        answered: &Cell<usize>,
    ) -> usize {
        // For each line, the number of questions up to its end.
        let (mut questions, mut ends) = (Vec::new(), Vec::new());
        for asked in lines.take(self.max_lines) {
            if questions.len() + 2 > Answers::MAX_QUESTIONS {
                break;
            }
            questions.extend(asked.into_iter().flat_map(|asked| self.questions(asked)));
            ends.push(questions.len());
        }
        (self.answers, self.place) = (Answers::default(), 0);
        if self.is_possible && !questions.is_empty() {
            // What has no answer is asked by itself, which gives its error. An agent of an earlier release has no batches.
            let _ =
                self.client.whois_many(&questions, &mut self.answers, || answered.update(|it| it + 1)).await;
        }
        let Some(dropped) = self.answers.dropped_from() else {
            self.max_lines = self.max_lines.saturating_mul(2);
            return ends.len();
        };
        self.max_lines = ends.partition_point(|end| *end <= dropped).max(1);
        self.max_lines
    }

    /// For each of the lines that were asked about, in their order.
    pub(super) fn answer(&mut self, asked: &Asked) -> Pending {
        let (first, question) = (self.place, asked.question(self.within));
        self.place += self.questions(asked).count();
        let direct = (first < self.place).then(|| self.answers.take(first)).flatten();
        let ready = match question.behind(self.public) {
            None => direct,
            Some(mapped) => {
                direct.and_then(|direct| Some(super::either(direct, mapped, self.answers.take(first + 1)?)))
            }
        };
        ready.map_or_else(
            || {
                let (client, public) = (self.client.clone(), self.public.to_vec());
                Pending::Asked(tokio::spawn(async move { super::ask(&client, question, &public).await }))
            },
            |answer| Pending::Ready(answer.into()),
        )
    }

    /// None for a live connection, and a second for what is behind a public address.
    fn questions(&self, asked: &Asked) -> impl Iterator<Item = Question> + use<> {
        let question = Some(asked.question(self.within)).filter(|question| question.when.is_some());
        question.into_iter().chain(question.and_then(|it| it.behind(self.public)).map(|(inside, _)| inside))
    }
}
