//! From a request to an agent's response.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{Method, StatusCode};
use hyper::body::Incoming;
use podwire_model::{Query, Scope};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::exchange::{Refused, Response, Route, Turns, json, read_form, stream};
use super::streams::{Blocking, Capacity};
use super::{body, streams};
use crate::wire::{BATCH_PATH, REPLAY_HEADER, SCOPE_HEADER, asked_replay, read_scope};
use crate::{Backend, Coverage, Failure, Replay, query};

/// Each holds a thread. [`Capacity`] bounds how many of them work at once.
const MAX_QUERIES: usize = 8;
const MAX_FOLLOWERS: usize = 32;
/// Shorter than the client's patience, so that the client hears why.
const ANSWER_TIME: Duration = Duration::from_secs(8);

pub(crate) struct Routes<B> {
    backend: Arc<B>,
    capacity: Arc<Capacity>,
    queries: Turns,
    followers: Turns,
}

impl<B: Backend> Routes<B> {
    pub(crate) fn new(backend: Arc<B>) -> Self {
        let (queries, followers) =
            (Turns::new(MAX_QUERIES, "queries"), Turns::new(MAX_FOLLOWERS, "followers"));
        Self { backend, capacity: Arc::new(Capacity::of_this_machine()), queries, followers }
    }

    pub(crate) async fn respond(&self, request: &Parts, body: Incoming, trusted: bool) -> Response {
        self.route(request, body, trusted).await.unwrap_or_else(Refused::into_response)
    }

    async fn route(&self, request: &Parts, body: Incoming, trusted: bool) -> Result<Response, Refused> {
        if !trusted {
            return Err(Refused::new(StatusCode::FORBIDDEN, "only root and the agent's own user may ask"));
        }
        let scope =
            request.headers.get(SCOPE_HEADER).map_or(Scope::EVERYTHING, |it| read_scope(it.as_bytes()));
        if request.method == Method::POST && request.uri.path() == BATCH_PATH {
            let turn = self.queries.take().await?;
            let questions = query::read_questions(&String::from_utf8_lossy(&read_form(body).await?));
            let questions = questions.map_err(|error| Refused::new(StatusCode::BAD_REQUEST, error))?;
            return Ok(self.stream(request, turn, move |backend, output| {
                streams::whois_many(backend, &questions, &scope, output)
            }));
        }
        match Route::read(request, body).await? {
            Route::Status => answer(self.backend.status()).await,
            Route::Whois(question) => answer(self.backend.whois(question, scope)).await,
            Route::Token(token) => answer(self.backend.token(token, scope)).await,
            Route::Policies(_) => {
                Err(Refused::new(StatusCode::NOT_FOUND, "only a hub lists NetworkPolicies"))
            }
            Route::Coverage(window) => {
                let (turn, backend) = (self.queries.take().await?, self.backend.clone());
                let work = spawn_blocking(move || {
                    let _turn = turn;
                    streams::coverage(&*backend, window, &scope)
                        .map(|(window, gaps)| Coverage::new(window, gaps))
                });
                answer(async { work.await.map_err(Failure::new)? }).await
            }
            Route::Flows(query) => {
                let turn = self.queries.take().await?;
                let query = Query { scope, ..query };
                Ok(self.stream(request, turn, |backend, output| streams::flows(backend, query, output)))
            }
            Route::Follow(filter) => {
                let turn = self.followers.take().await?;
                let replay = asked_replay(&request.headers).and_then(|ago| self.backend.follow_from(ago));
                let ((writer, lines), is_replayed) = (body::channel(), replay.is_some());
                let batches =
                    replay.unwrap_or_else(|| Replay { missed: Vec::new(), next: self.backend.follow() });
                tokio::spawn(async move {
                    let _ = streams::follow(batches, filter, scope, writer).await;
                    drop(turn);
                });
                let mut response = stream(lines);
                if is_replayed {
                    response.headers_mut().insert(REPLAY_HEADER, 1.into());
                }
                Ok(response)
            }
        }
    }

    /// Runs `work` on a thread of its own. That ends when the response is dropped with its connection.
    fn stream(
        &self,
        request: &Parts,
        turn: OwnedSemaphorePermit,
        work: impl FnOnce(&B, &mut Blocking) -> Result<(), Failure> + Send + 'static,
    ) -> Response {
        let (backend, capacity, runtime) = (self.backend.clone(), self.capacity.clone(), Handle::current());
        let (mut writer, lines) = body::channel();
        writer.negotiate(&request.headers);
        spawn_blocking(move || {
            streams::run(&capacity, writer, &runtime, |output| work(&backend, output));
            drop(turn);
        });
        stream(lines)
    }
}

async fn answer(work: impl Future<Output = Result<impl Serialize, Failure>>) -> Result<Response, Refused> {
    match timeout(ANSWER_TIME, work).await {
        Ok(Ok(value)) => Ok(json(&value)),
        Ok(Err(busy @ Failure::Busy)) => Err(Refused::new(StatusCode::SERVICE_UNAVAILABLE, busy.to_string())),
        Ok(Err(failure)) => Err(Refused::new(StatusCode::INTERNAL_SERVER_ERROR, failure.to_string())),
        Err(_) => Err(Refused::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("it found no answer in {ANSWER_TIME:?}; see its log, and try again"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_answer_that_takes_too_long_is_refused_with_the_reason() {
        let refused = answer(std::future::pending::<Result<(), Failure>>()).await.err().unwrap();
        assert_eq!(refused.status, StatusCode::SERVICE_UNAVAILABLE);
        assert!(refused.reason.contains("no answer in 8s"), "{refused:?}");
    }
}
