//! Questions about the past.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwire_api::{EachAnswer, Failure};
use podwire_ident::Tokens;
use podwire_kernel::read_clock;
use podwire_model::{
    Answer, Gap, Holder, Kind, PublicAddress, Query, Question, Record, Scope, Totals, Verdict, Window,
};
use podwire_store::{KeepGoing, Reader, Summary};
use tokio::sync::{Semaphore, oneshot};

use crate::cluster::PublicAddresses;

/// Each holds a thread. Further ones wait, for as long as the API lets them.
const MAX_SEARCHES: usize = 4;

pub(crate) struct History {
    folder: PathBuf,
    reader: Reader,
    public: PublicAddresses,
    turns: Arc<Semaphore>,
}

impl History {
    pub(crate) fn new(folder: &Path, reader: Reader, public: PublicAddresses) -> Self {
        let turns = Arc::new(Semaphore::new(MAX_SEARCHES));
        Self { folder: folder.to_owned(), reader, public, turns }
    }

    pub(crate) fn public_addresses(&self) -> Vec<PublicAddress> {
        self.public.get()
    }

    pub(crate) fn summary(&self) -> Result<Summary, podwire_store::Error> {
        self.reader.summary()
    }

    pub(crate) async fn whois(&self, question: Question, scope: Scope) -> Result<Answer, Failure> {
        self.search(move |reader, keep_going| reader.whois(&question, &scope, keep_going)).await
    }

    /// Answers the questions whose times `is_written`.
    pub(crate) fn whois_many(
        &self,
        questions: &[Question],
        is_written: impl Fn(Window) -> bool,
        scope: &Scope,
        each: EachAnswer,
    ) -> Result<(), Failure> {
        let is_past =
            |(_, question): &(usize, Question)| question.when.is_some_and(|when| is_written(when.window()));
        let (places, past): (Vec<_>, Vec<_>) = questions.iter().copied().enumerate().filter(is_past).unzip();
        let each = RefCell::new(each);
        // After a break, `each` breaks at the next check too.
        let mut answered = |nth: usize, answer| _ = each.borrow_mut()(Some((places[nth], answer)));
        self.reader
            .whois_many(&past, scope, &mut || each.borrow_mut()(None), &mut answered)
            .map_err(Failure::new)
    }

    pub(crate) async fn token(&self, token: &str, scope: Scope) -> Result<Answer, Failure> {
        let token = Tokens::parse(token).map_err(Failure::new)?;
        let tokens = Tokens::open(&self.folder).map_err(Failure::new)?;
        let latest = self.search(move |reader, keep_going| {
            let latest = reader.latest_of(&mut |owner| tokens.of(owner) == token, keep_going)?;
            Ok(latest.filter(|record| scope.owns(record)))
        });
        let answer = Answer::judge(
            &Question::default(),
            latest.await?.into_iter().collect(),
            Vec::new(),
            Holder::Workload,
        );
        Ok(if answer.matches.is_empty() {
            let reason = "no owner in this history has that token; it may be another node's, or older than the retention";
            Answer { answer: Verdict::NotRecorded, reason: Some(reason.to_owned()), ..answer }
        } else if answer.matches.iter().any(|record| record.owner.identity.kind == Kind::Process) {
            let reason = "processes outside any pod, container or unit share a token with all of their name; this is the latest";
            Answer { answer: Verdict::Ambiguous, reason: Some(reason.to_owned()), ..answer }
        } else {
            Answer { answer: Verdict::Exact, reason: None, ..answer }
        })
    }

    pub(crate) fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        let used = self.reader.align(window).map_err(Failure::new)?;
        // The part of a bucket that lies in the future is no gap.
        let so_far = Window { until: used.until.min(read_clock().timestamp()), ..used };
        Ok((used, self.reader.gaps(so_far).map_err(Failure::new)?))
    }

    pub(crate) fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.reader.flows(query, each).map_err(Failure::new)
    }

    pub(crate) fn totals(&self, query: &Query, keep_going: KeepGoing) -> Result<Totals, Failure> {
        self.reader.totals(query, keep_going).map_err(Failure::new)
    }

    /// Runs `work` on a thread of its own, for as long as this future is not dropped.
    async fn search<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Reader, KeepGoing) -> Result<T, podwire_store::Error> + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = self.turns.clone().acquire_owned().await.map_err(Failure::new)?;
        let (reader, (answer, answered)) = (self.reader.clone(), oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let mut is_awaited =
                || if answer.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
            let result = work(&reader, &mut is_awaited);
            drop((answer.send(result), turn));
        });
        answered
            .await
            .map_err(|_| Failure::new("the search failed, which is a bug; see the log"))?
            .map_err(Failure::new)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::mpsc;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_search_too_many_waits_until_another_ends() {
        let history = Arc::new(History::new(
            Path::new("/nonexistent"),
            Reader::new("/nonexistent"),
            PublicAddresses::new(&[]),
        ));
        let (begin, mut begun) = mpsc::channel::<()>(5);
        let mut holds = Vec::new();
        for _ in 0..5 {
            let (hold, held) = oneshot::channel::<()>();
            let (history, begin) = (history.clone(), begin.clone());
            holds.push(hold);
            tokio::spawn(async move {
                let search = history.search(move |_, _| {
                    let _ = begin.blocking_send(());
                    let _ = held.blocking_recv();
                    Ok(())
                });
                search.await.is_ok()
            });
        }
        for _ in 0..4 {
            timeout(Duration::from_secs(30), begun.recv()).await.unwrap().unwrap();
        }
        assert!(timeout(Duration::from_millis(100), begun.recv()).await.is_err());
        drop(holds.remove(0));
        timeout(Duration::from_secs(30), begun.recv()).await.unwrap().unwrap();
    }
}
