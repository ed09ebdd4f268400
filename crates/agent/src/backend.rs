//! The agent as the API sees it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use podwire_api::{Backend, Batch, EachAnswer, Failure, Replay};
use podwire_directory::SharedDirectory;
use podwire_ident::StatusHandle;
use podwire_kernel::read_clock;
use podwire_model::{
    Answer, Gap, Losses, Query, Question, Record, Scope, SourceStatus, Status, Timestamp, Totals, Window,
};
use podwire_store::KeepGoing;
use tokio::runtime::Handle;
use tokio::sync::broadcast;
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::cluster::ClusterSources;
use crate::engine::Core;
use crate::history::History;
use crate::recorder::{RecorderState, TOO_SLOW, UNWRITTEN};
use crate::rounds::{RoundKind, Rounds};

pub(crate) struct Agent {
    pub node: Arc<str>,
    pub started: Timestamp,
    pub core: Arc<Mutex<Core>>,
    pub rounds: Rounds,
    pub directory: SharedDirectory,
    pub cluster: ClusterSources,
    pub history: History,
    pub recorder: Arc<RecorderState>,
    pub ident: Option<StatusHandle>,
    pub exports: podwire_export::Statuses,
}

impl Agent {
    /// A round under load holds the lock for longer than an async task may block.
    pub(crate) fn core(&self) -> MutexGuard<'_, Core> {
        self.core.try_lock().unwrap_or_else(|| block_in_place(|| self.core.lock()))
    }

    async fn answer_now(&self, question: &Question, scope: &Scope) -> Result<Answer, Failure> {
        self.answer(question, scope).await.ok_or(Failure::Busy)
    }

    /// Has what fits `question` written to the history, if that may be too recent to be there. Returns a
    /// gap if it could not be done in time.
    async fn write_up(&self, question: &Question, scope: &Scope, window: Window) -> Option<Gap> {
        let now = read_clock().timestamp();
        if let Some(backlog) = self.recorder.backlog() {
            return Some(backlog).filter(|gap| gap.touches(window));
        }
        // The history itself knows since when a failing disk has kept it from being written.
        if window.until + UNWRITTEN < now || !self.recorder.is_recording() {
            return None;
        }
        let reason = self
            .settle(question, scope, RoundKind::StoredRound)
            .await
            .map_or(Some(TOO_SLOW), |settled| settled.doubt)?;
        Some(Gap { from: now - UNWRITTEN, to: now, reason: reason.to_owned() })
    }

    /// Lets a listing include the traffic of a moment ago. Blocks.
    fn write_up_window(&self, window: Window) {
        if window.until + UNWRITTEN >= read_clock().timestamp() && self.recorder.is_recording() {
            // If the disk is too slow for that, the listing ends with a gap.
            let _ = Handle::current()
                .block_on(async { timeout(UNWRITTEN, self.rounds.next(RoundKind::StoredRound)).await });
        }
    }

    /// Blocks.
    pub(crate) fn current_status(&self) -> Status {
        // An unreadable history is what `sources` is there to explain.
        let summary = self.history.summary().inspect_err(|error| tracing::debug!("{error}")).ok();
        let (history_from, disk_bytes, mut gaps) = summary.map_or((self.started, 0, Vec::new()), |summary| {
            (summary.history_from, summary.disk_bytes, summary.gaps)
        });
        let now = read_clock().timestamp();
        gaps.iter_mut().filter(|gap| gap.to == Timestamp::MAX).for_each(|gap| gap.to = now);
        gaps.extend(self.recorder.backlog());
        let sources = self.sources();
        let core = self.core();
        Status {
            node: self.node.to_string(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            recording: self.recorder.is_recording(),
            started: self.started,
            history_from,
            disk_bytes,
            open_connections: core.tracker.open_connections() as u64,
            pods: self.directory.read().pods() as u64,
            sources,
            losses: Losses {
                changes_not_stored: self.recorder.changes_not_stored(),
                ..core.tracker.losses()
            },
            gaps,
            exports: self.exports.get(),
        }
    }

    pub(crate) fn sources(&self) -> Vec<SourceStatus> {
        let core = self.core();
        let mut sources = vec![core.counter_status.clone(), core.translator.status(read_clock())];
        sources.extend(core.other_nat.statuses(&core.tracker, read_clock()));
        sources.extend(self.directory.read().sources());
        sources.extend(core.translator.flowtables.status());
        sources.extend(self.cluster.statuses());
        sources.push(self.recorder.status());
        sources.extend(self.ident.as_ref().map(StatusHandle::get));
        sources
    }
}

impl Backend for Agent {
    async fn status(&self) -> Result<Status, Failure> {
        Ok(block_in_place(|| self.current_status()))
    }

    async fn whois(&self, question: Question, scope: Scope) -> Result<Answer, Failure> {
        let mapped = question.behind(&self.history.public_addresses());
        let is_own = mapped.is_some_and(|(_, pair)| self.core().tracker.is_node_address(pair.outside));
        if let Some(when) = question.when {
            let as_recorded = mapped.filter(|_| !is_own).map_or(question, |(behind, _)| behind);
            let unwritten = self.write_up(&as_recorded, &scope, when.window()).await;
            let mut answer = self.history.whois(question, scope).await?;
            unwritten.into_iter().for_each(|gap| answer.add_gap(gap));
            return Ok(answer);
        }
        let Some((behind, pair)) = mapped else { return self.answer_now(&question, &scope).await };
        if !is_own {
            return Ok(Answer { public_address: Some(pair), ..self.answer_now(&behind, &scope).await? });
        }
        let answer = self.answer_now(&question, &scope).await?;
        if !answer.matches.is_empty() {
            return Ok(answer);
        }
        Ok(answer.or_behind(&behind, self.answer_now(&behind, &scope).await?))
    }

    fn whois_many(&self, questions: &[Question], scope: &Scope, each: EachAnswer) -> Result<(), Failure> {
        let (now, backlog) = (read_clock().timestamp(), self.recorder.backlog());
        let is_written = |window: Window| {
            window.until + UNWRITTEN < now && backlog.as_ref().is_none_or(|gap| !gap.touches(window))
        };
        self.history.whois_many(questions, is_written, scope, each)
    }

    async fn token(&self, token: String, scope: Scope) -> Result<Answer, Failure> {
        let _ = timeout(UNWRITTEN, self.rounds.next(RoundKind::StoredRound)).await;
        self.history.token(&token, scope).await
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        let (used, mut gaps) = self.history.coverage(window)?;
        gaps.extend(self.recorder.backlog().filter(|gap| gap.touches(used)));
        Ok((used, gaps))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.write_up_window(query.window);
        self.history.flows(query, each)
    }

    fn totals(&self, query: &Query, keep_going: KeepGoing) -> Result<Totals, Failure> {
        self.write_up_window(query.window);
        self.history.totals(query, keep_going)
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        self.rounds.follow(Duration::ZERO).next
    }

    fn follow_from(&self, ago: Duration) -> Option<Replay> {
        Some(self.rounds.follow(ago))
    }
}
