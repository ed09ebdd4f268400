//! A streamed answer. One that follows a hub goes on by itself after a new login or a lost connection.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::following::Following;
use super::{Client, ClientError, Opened};
use crate::Event;

/// Another replica has usually taken over by then.
const NOTICE_TIME: Duration = Duration::from_secs(10);

/// Dropping it stops the query.
#[derive(Debug)]
pub struct Events {
    client: Client,
    opened: Opened,
    ended: bool,
    following: Option<Following>,
}

impl Events {
    /// The reason of the gap with which a stream goes on, if the next hub cannot send what was missed.
    pub const RECONNECTED: &str = "the hub was not followed until now";

    pub(super) fn new(client: Client, opened: Opened) -> Self {
        Self { client, opened, ended: false, following: None }
    }

    pub(super) fn with_rows(mut self) -> Self {
        self.opened.reader.takes_rows = true;
        self
    }

    pub(super) fn reconnecting_to(self, target: String, began: Instant) -> Self {
        Self { following: Some(Following::new(target, began)), ..self }
    }

    pub fn is_replayed(&self) -> bool {
        self.opened.is_replayed
    }

    /// Gives `None` only after the agent has said that the stream is whole. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>, ClientError> {
        while !self.ended {
            if let Some(gap) = self.await_reconnection().await? {
                return Ok(Some(gap));
            }
            let asked = Instant::now();
            match (self.opened.reader.next_event(self.client.patience).await, &mut self.following) {
                (Ok(Event::End {}), _) => self.ended = true,
                (Ok(Event::Resume(key)), Some(following)) => following.paused = Some(key),
                (Ok(Event::Error(_)), Some(following)) if following.paused.is_some() => {
                    following.reconnect(&self.client);
                }
                (Ok(Event::Error(error)), _) => return Err(self.client.transport.refusal(error)),
                (Ok(event), following) => {
                    if following.as_mut().is_none_or(|following| following.takes(&event, asked.elapsed())) {
                        return Ok(Some(event));
                    }
                }
                (Err(fault), Some(following)) if fault.may_pass() => {
                    following.reconnect(&self.client);
                    following.notice = Some((
                        Instant::now() + NOTICE_TIME,
                        format!("the hub is away, and is asked again: {fault}"),
                    ));
                }
                (Err(fault), _) => return Err(self.client.transport.fault(fault)),
            }
        }
        Ok(None)
    }

    /// Gives a gap if that takes long, or leaves something out.
    async fn await_reconnection(&mut self) -> Result<Option<Event>, ClientError> {
        let Some(following) = &mut self.following else { return Ok(None) };
        let opened = match following.notice.clone() {
            None => following.reconnecting.join_next().await,
            Some((due, reason)) => {
                let opened = timeout_at(due, following.reconnecting.join_next()).await;
                following.notice = None;
                let Ok(opened) = opened else { return Ok(Some(following.gap(&reason))) };
                opened
            }
        };
        let Some(opened) = opened else { return Ok(None) };
        self.opened = opened.map_err(|error| ClientError::Failed(error.to_string()))??;
        Ok((!self.opened.is_resumed && !self.opened.is_replayed).then(|| following.gap(Self::RECONNECTED)))
    }
}
