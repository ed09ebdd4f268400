//! Leases, by which each of several servers says that it is there, and their clients count them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use http::Method;
use http_body_util::BodyExt;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::api::{Api, Call, Error, JSON, Refusal, within};
use crate::watch::{BACKOFF, STEADY};

const DURATION_SECONDS: u64 = 30;
const RENEW_EVERY: Duration = Duration::from_secs(DURATION_SECONDS / 2);
/// A request that hangs must leave time for another before the Lease runs out.
const DEADLINE: Duration = Duration::from_secs(5);
/// A Lease runs out without any event.
const RECOUNT_EVERY: Duration = Duration::from_secs(1);
/// Holders renew more often than this, so a longer silence may be a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(DURATION_SECONDS - 5);
const MAX_EVENT_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseVerb {
    List,
    Watch,
    /// Of an expired Lease.
    Delete,
}

/// A request that has ended, for metrics.
#[derive(Clone, Copy, Debug)]
pub struct LeaseCall {
    pub verb: LeaseVerb,
    /// `None` if the API server did not answer.
    pub status: Option<http::StatusCode>,
    pub took: Duration,
}

/// The Leases of one namespace that match a label selector.
pub struct Leases {
    api: Api,
    path: String,
    selector: String,
    observer: Box<dyn Fn(LeaseCall) + Send + Sync>,
}

impl Leases {
    pub fn new(
        api: Api,
        namespace: &str,
        selector: &str,
        observer: impl Fn(LeaseCall) + Send + Sync + 'static,
    ) -> Self {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", escape(namespace));
        Self { api, path, selector: escape(selector), observer: Box::new(observer) }
    }

    /// Keeps a Lease valid, and deletes the others once they have expired. Never returns.
    pub async fn hold(&self, name: &str, holder: &str, labels: &BTreeMap<String, String>) {
        let mut backoff = BACKOFF;
        loop {
            if let Err(error) = self.renew(name, holder, labels).await {
                tracing::warn!("{error}; {}", error.fix());
                tokio::time::sleep(backoff.pause().min(DEADLINE)).await;
                continue;
            }
            backoff.reset();
            let next = tokio::time::Instant::now() + RENEW_EVERY;
            if let Ok(Err(error)) = tokio::time::timeout_at(next, self.cull()).await {
                tracing::warn!("{error}; {}", error.fix());
            }
            tokio::time::sleep_until(next).await;
        }
    }

    pub async fn release(&self, name: &str) -> Result<(), Error> {
        match self.call(Method::DELETE, "delete", &format!("/{}", escape(name)), None).await {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Reports the number of valid Leases, once it is known and at each change. Never returns.
    ///
    /// While the API server is away the last number stands, since nobody's renewals can be seen.
    pub async fn count(&self, mut report: impl FnMut(usize)) {
        let (mut backoff, mut last) = (BACKOFF, None);
        let mut report_change = |count| {
            if last.replace(count) != Some(count) {
                report(count);
            }
        };
        loop {
            let mut opened = None;
            if let Err(error) = self.list_and_watch(&mut report_change, &mut opened).await {
                tracing::warn!("{error}; {}", error.fix());
            }
            if opened.is_some_and(|opened| opened.elapsed() >= STEADY) {
                backoff.reset();
            }
            tokio::time::sleep(backoff.pause()).await;
        }
    }

    async fn renew(&self, name: &str, holder: &str, labels: &BTreeMap<String, String>) -> Result<(), Error> {
        let own = format!("/{}", escape(name));
        let mut lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {"name": name, "labels": labels},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": DURATION_SECONDS,
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        });
        match self.call(Method::GET, "get", &own, None).await {
            Ok(found) => {
                lease["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"].clone();
                self.call(Method::PUT, "update", &own, Some(lease)).await.map(drop)
            }
            Err(error) if error.code() == Some(404) => {
                self.call(Method::POST, "create", "", Some(lease)).await.map(drop)
            }
            Err(error) => Err(error),
        }
    }

    async fn cull(&self) -> Result<(), Error> {
        let list = self.list().await?;
        for lease in
            items(&list).filter(|lease| expiry(lease).is_none_or(|expiry| expiry <= Timestamp::now()))
        {
            // Its holder may have renewed it since the list.
            let options = json!({"preconditions": {"resourceVersion": lease["metadata"]["resourceVersion"]}});
            let path = format!("/{}", escape(&name(lease)));
            match self
                .observe(LeaseVerb::Delete, self.call(Method::DELETE, "delete", &path, Some(options)))
                .await
            {
                Err(error) if !matches!(error.code(), Some(404 | 409)) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn list(&self) -> Result<Value, Error> {
        let query = format!("?labelSelector={}", self.selector);
        self.observe(LeaseVerb::List, self.call(Method::GET, "list", &query, None)).await
    }

    async fn list_and_watch(
        &self,
        report: &mut impl FnMut(usize),
        opened: &mut Option<Instant>,
    ) -> Result<(), Error> {
        let list = self.list().await?;
        let mut expiries: BTreeMap<_, _> = items(&list).map(|lease| (name(lease), expiry(lease))).collect();
        let valid = |all: &BTreeMap<_, _>| all.values().filter(|it| **it > Some(Timestamp::now())).count();
        report(valid(&expiries));
        let action = "watch leases.coordination.k8s.io";
        let version = escape(list["metadata"]["resourceVersion"].as_str().unwrap_or_default());
        let path =
            &format!("{}?labelSelector={}&watch=true&resourceVersion={version}", self.path, self.selector);
        let watch = self.api.open(Call { action, path, accept: JSON, body: None });
        let mut body = self.observe(LeaseVerb::Watch, watch).await?;
        *opened = Some(Instant::now());
        let (mut line, mut heard) = (Vec::new(), Instant::now());
        while heard.elapsed() < MAX_SILENCE {
            if let Ok(frame) = tokio::time::timeout(RECOUNT_EVERY, body.frame()).await {
                let Some(frame) = frame else { break };
                let data = frame.map_err(|error| Error::unreachable(action, &error))?.into_data();
                heard = Instant::now();
                line.extend_from_slice(&data.unwrap_or_default());
            }
            while let Some(end) = line.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(line.drain(..=end).as_slice()).unwrap_or_default();
                match (event["type"].as_str(), &event["object"]) {
                    (Some("ADDED" | "MODIFIED"), lease) => _ = expiries.insert(name(lease), expiry(lease)),
                    (Some("DELETED"), lease) => _ = expiries.remove(&name(lease)),
                    (Some("ERROR"), status) => {
                        let Refusal { code, message } =
                            serde_json::from_value(status.clone()).unwrap_or_default();
                        return Err(Error::Refused { action: action.to_owned(), code, message });
                    }
                    _ => return Err(Error::malformed(action, &"an event is of no known type")),
                }
            }
            if line.len() > MAX_EVENT_BYTES {
                return Err(Error::malformed(action, &"an event is larger than 2 MiB"));
            }
            report(valid(&expiries));
        }
        Ok(())
    }

    async fn call(
        &self,
        method: Method,
        verb: &str,
        rest: &str,
        body: Option<Value>,
    ) -> Result<Value, Error> {
        let (action, path) = (&format!("{verb} leases.coordination.k8s.io"), &format!("{}{rest}", self.path));
        within(DEADLINE, action, self.api.json_by(method, Call { action, path, accept: JSON, body })).await
    }

    async fn observe<T>(
        &self,
        verb: LeaseVerb,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        let outcome = work.await;
        let code = outcome.as_ref().map_or_else(Error::code, |_| Some(200));
        (self.observer)(LeaseCall {
            verb,
            status: code.and_then(|code| code.try_into().ok()),
            took: began.elapsed(),
        });
        outcome
    }
}

fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
}

fn name(lease: &Value) -> String {
    lease["metadata"]["name"].as_str().unwrap_or_default().to_owned()
}

fn expiry(lease: &Value) -> Option<Timestamp> {
    let spec = &lease["spec"];
    let since: Timestamp = spec["renewTime"].as_str().or(spec["acquireTime"].as_str())?.parse().ok()?;
    since.checked_add(SignedDuration::from_secs(spec["leaseDurationSeconds"].as_i64()?)).ok()
}
