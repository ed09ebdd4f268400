//! A streamed answer. One that follows a hub goes on by itself after a new login or a lost connection.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use podwire_model::{Gap, Timestamp};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{Client, ClientError, Opened};
use crate::Event;
use crate::reader::Reader;

/// Enough for a hub's pod to be replaced.
const RECONNECT_TIME: Duration = Duration::from_secs(2 * 60);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Dropping it stops the query.
#[derive(Debug)]
pub struct Events {
    client: Client,
    reader: Reader,
    ended: bool,
    following: Option<Following>,
}

#[derive(Debug)]
struct Following {
    target: String,
    heard: Timestamp,
    /// The key under which the hub holds the rest of the stream.
    paused: Option<String>,
    /// In a task, so that [`Events::next`] can be cancelled meanwhile.
    reconnecting: JoinSet<Result<Opened, ClientError>>,
}

impl Events {
    /// The reason of the gap with which a stream goes on after its connection was lost.
    pub const RECONNECTED: &str = "the hub was not followed until now";

    pub(super) fn new(client: Client, reader: Reader) -> Self {
        Self { client, reader, ended: false, following: None }
    }

    pub(super) fn with_rows(mut self) -> Self {
        self.reader.takes_rows = true;
        self
    }

    pub(super) fn reconnecting_to(self, target: String) -> Self {
        let following = Following { target, heard: now(), paused: None, reconnecting: JoinSet::new() };
        Self { following: Some(following), ..self }
    }

    /// Gives `None` only after the agent has said that the stream is whole. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>, ClientError> {
        while !self.ended {
            if let Some(following) = &mut self.following
                && let Some(opened) = following.reconnecting.join_next().await
            {
                let opened = opened.map_err(|error| ClientError::Failed(error.to_string()))??;
                self.reader = opened.reader;
                if !opened.is_resumed {
                    return Ok(Some(following.gap(Self::RECONNECTED)));
                }
            }
            match (self.reader.next_event(self.client.patience).await, &mut self.following) {
                (Ok(Event::End {}), _) => self.ended = true,
                (Ok(Event::Resume(key)), Some(following)) => following.paused = Some(key),
                (Ok(Event::Error(_)), Some(following)) if following.paused.is_some() => {
                    following.reconnect(&self.client);
                }
                (Ok(Event::Error(error)), _) => return Err(self.client.transport.refusal(error)),
                (Ok(event), following) => {
                    following.iter_mut().for_each(|following| following.heard = now());
                    return Ok(Some(event));
                }
                (Err(fault), Some(following)) if fault.may_pass() => {
                    following.reconnect(&self.client);
                    return Ok(Some(following.gap(&format!("the hub is away, and is asked again: {fault}"))));
                }
                (Err(fault), _) => return Err(self.client.transport.fault(fault)),
            }
        }
        Ok(None)
    }
}

impl Following {
    fn gap(&self, reason: &str) -> Event {
        Event::Gap(Gap { from: self.heard, to: now(), reason: reason.to_owned() })
    }

    fn reconnect(&mut self, client: &Client) {
        let (client, target, paused) = (client.clone(), self.target.clone(), self.paused.take());
        let deadline = Instant::now() + RECONNECT_TIME;
        self.reconnecting.spawn(async move {
            loop {
                // A hub that has just stopped may still take a connection.
                if paused.is_none() {
                    sleep(RECONNECT_PAUSE).await;
                }
                match client.open(&target, paused.as_deref()).await {
                    Ok(opened) => return Ok(opened),
                    // Whoever cancelled a login must not be asked again and again.
                    Err((_, error @ ClientError::Login(_))) => return Err(error),
                    Err((None | Some(StatusCode::SERVICE_UNAVAILABLE), _)) if Instant::now() < deadline => {
                        sleep(RECONNECT_PAUSE).await;
                    }
                    Err((_, error)) => return Err(error),
                }
            }
        });
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}
