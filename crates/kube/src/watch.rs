//! Lists one resource in pages, then follows its changes, and starts again when it must.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use podwire_http::Backoff;
use podwire_model::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::api::{Api, Call, Error, JSON, Refusal, within};
use crate::cluster::now;
use crate::objects::Meta;

/// Small, since a page is held whole before it is trimmed.
const PAGE_SIZE: u32 = 250;
/// Pages double up to this when a list expires before its end.
const MAX_PAGE_SIZE: u32 = 4000;
/// A longer silence may be a dead connection. It may also be a quiet resource, which need get no bookmarks.
const MAX_SILENCE: Duration = Duration::from_secs(90);
/// Well above what etcd stores as one object.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// A watch that lasted this long was not part of a loop of failures.
pub(crate) const STEADY: Duration = Duration::from_secs(10);
pub(crate) const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(20));
/// How often to see whether an upgrade has brought a resource that was absent.
const ABSENT_RETRY: Duration = Duration::from_secs(600);
/// Listing a namespace that does not exist gives the current version, and reads no pod.
const NO_NAMESPACE: &str = "/namespaces/podwire-none";

/// Which objects of a resource are watched.
pub(crate) enum Part {
    All,
    PodsOf(String),
    Named(String),
}

/// Where the objects of one resource go.
pub(crate) trait Store: Send + Sync {
    type Item: DeserializeOwned + Send;
    /// A list that is not whole yet.
    type Staged: Default + Send;
    /// As `kubectl auth can-i` writes it.
    const RESOURCE: &str;
    const GROUP_PATH: &str;
    /// Whether older clusters lack it.
    const OPTIONAL: bool = false;
    const ACCEPT: &str = JSON;
    const ACCEPT_LIST: &str = JSON;

    fn meta(item: &Self::Item) -> &Meta;
    fn stage(&self, staged: &mut Self::Staged, items: Vec<Self::Item>, taken: Timestamp);
    fn swap_in(&self, staged: Self::Staged, taken: Timestamp);
    fn apply(&self, item: Self::Item, is_deleted: bool);
    fn failed(&self, error: Error);
    fn recovered(&self) {}
    /// Changes are being heard from then on.
    fn resumed(&self, _at: Timestamp) {}
    fn broke(&self, _at: Timestamp) {}
}

pub(crate) async fn follow<S: Store>(api: Api, store: S, part: Part) {
    let mut watch = Watch { api, store, part, version: None, page_size: PAGE_SIZE, opened: None };
    let mut backoff = BACKOFF;
    loop {
        let ended = watch.list_and_watch().await;
        watch.interrupted();
        if watch.opened.take().is_some_and(|opened| opened.elapsed() >= STEADY) {
            backoff.reset();
        }
        match ended {
            Ok(()) => {}
            Err(error) if S::OPTIONAL && error.code() == Some(404) => {
                watch.version = None;
                watch.store.swap_in(S::Staged::default(), now());
                watch.store.recovered();
                tokio::time::sleep(ABSENT_RETRY).await;
            }
            Err(error) if error.code() == Some(410) => {
                // Routine for a watch, but not for a list.
                if watch.version.take().is_none() {
                    watch.page_size = (watch.page_size * 2).min(MAX_PAGE_SIZE);
                    watch.store.failed(error);
                }
            }
            Err(error) => {
                // It would recur.
                if matches!(error, Error::Malformed { .. }) {
                    watch.version = None;
                }
                watch.store.failed(error);
            }
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}

struct Watch<S: Store> {
    api: Api,
    store: S,
    part: Part,
    /// Where to go on from. Without one, everything must be listed.
    version: Option<String>,
    page_size: u32,
    opened: Option<Instant>,
}

#[derive(Deserialize)]
struct Page<O> {
    metadata: PageMeta,
    items: Option<Vec<O>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMeta {
    resource_version: String,
    r#continue: Option<String>,
}

#[derive(Deserialize)]
struct Event<O> {
    r#type: EventType,
    object: O,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl<S: Store> Watch<S> {
    async fn list_and_watch(&mut self) -> Result<(), Error> {
        if let Some(ours) = &self.version
            && is_older(&self.current_version().await?, ours)
        {
            tracing::warn!(resource = S::RESOURCE, "the cluster's version has gone back; listing again");
            self.version = None;
        }
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        self.version = Some(version.clone());
        self.watch(&version).await
    }

    /// After etcd is restored, a watch from a version that is yet to come is accepted, and says nothing.
    async fn current_version(&self) -> Result<String, Error> {
        let action = &format!("list {}", S::RESOURCE);
        let within = if matches!(self.part, Part::PodsOf(_)) { NO_NAMESPACE } else { "" };
        let path = &self.path_within(within, &[("limit", "1")]);
        let page: Page<IgnoredAny> =
            self.api.json(Call { action, path, accept: S::ACCEPT_LIST, body: None }).await?;
        Ok(page.metadata.resource_version)
    }

    async fn list(&self) -> Result<String, Error> {
        // Before Kubernetes 1.31, a node's pods in pages cost etcd a scan of all pods.
        if matches!(self.part, Part::PodsOf(_)) {
            let version = self.current_version().await?;
            match self
                .list_by(&[("resourceVersion", &version), ("resourceVersionMatch", "NotOlderThan")])
                .await
            {
                // The cache is behind, or no pod has changed of late, as only in a small cluster.
                Err(error) if error.code() == Some(504) => {}
                other => return other,
            }
        }
        self.list_by(&[("limit", &self.page_size.to_string())]).await
    }

    async fn list_by(&self, query: &[(&str, &str)]) -> Result<String, Error> {
        let action = &format!("list {}", S::RESOURCE);
        let mut staged = S::Staged::default();
        let (mut next, mut taken) = (None::<String>, None);
        loop {
            let mut query = query.to_vec();
            query.extend(next.as_deref().map(|token| ("continue", token)));
            let path = &self.path(&query);
            let page: Page<S::Item> =
                self.api.json(Call { action, path, accept: S::ACCEPT_LIST, body: None }).await?;
            // Every page shows the moment of the first.
            let taken = *taken.get_or_insert_with(now);
            self.store.stage(&mut staged, page.items.unwrap_or_default(), taken);
            next = page.metadata.r#continue.filter(|token| !token.is_empty());
            if next.is_none() {
                self.store.swap_in(staged, taken);
                return Ok(page.metadata.resource_version);
            }
        }
    }

    async fn watch(&mut self, version: &str) -> Result<(), Error> {
        let action = &format!("watch {}", S::RESOURCE);
        let path = &self.path(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &fastrand::u32(300..600).to_string()),
        ]);
        let mut body = self.api.open(Call { action, path, accept: S::ACCEPT, body: None }).await?;
        self.opened = Some(Instant::now());
        let mut heard = now();
        self.store.resumed(heard);
        self.store.recovered();
        let mut line = Vec::new();
        loop {
            let Ok(frame) = within(MAX_SILENCE, action, async { Ok(body.frame().await) }).await else {
                self.store.broke(heard);
                return Ok(());
            };
            let Some(frame) = frame else { return Ok(()) };
            let data =
                frame.map_err(|error| Error::unreachable(action, &error))?.into_data().unwrap_or_default();
            heard = now();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT_BYTES {
                    return Err(Error::malformed(action, &"an event is larger than 16 MiB"));
                }
                if piece.ends_with(b"\n") {
                    self.take(action, std::mem::take(&mut line).trim_ascii())?;
                }
            }
        }
    }

    fn take(&mut self, action: &str, line: &[u8]) -> Result<(), Error> {
        if line.is_empty() {
            return Ok(());
        }
        let event = match serde_json::from_slice::<Event<S::Item>>(line) {
            Ok(event) if event.r#type != EventType::Error => event,
            other => {
                return Err(match (serde_json::from_slice::<Event<Refusal>>(line), other) {
                    (Ok(Event { r#type: EventType::Error, object: Refusal { code, message } }), _) => {
                        Error::Refused { action: action.to_owned(), code, message }
                    }
                    (_, Err(error)) | (Err(error), _) => Error::malformed(action, &error),
                    _ => Error::malformed(action, &"an error without a status"),
                });
            }
        };
        self.version.clone_from(&S::meta(&event.object).resource_version);
        if event.r#type != EventType::Bookmark {
            self.store.apply(event.object, event.r#type == EventType::Deleted);
        }
        Ok(())
    }

    fn path(&self, query: &[(&str, &str)]) -> String {
        self.path_within("", query)
    }

    fn path_within(&self, namespace: &str, query: &[(&str, &str)]) -> String {
        let selector = match &self.part {
            Part::All => None,
            Part::PodsOf(node) => Some(format!("spec.nodeName={node}")),
            Part::Named(name) => Some(format!("metadata.name={name}")),
        };
        let mut encoded = form_urlencoded::Serializer::new(String::new());
        encoded.extend_pairs(query).extend_pairs(selector.map(|it| ("fieldSelector", it)));
        let plural = S::RESOURCE.split('.').next().unwrap_or_default();
        format!("{}{namespace}/{plural}?{}", S::GROUP_PATH, encoded.finish())
    }

    fn interrupted(&self) {
        self.store.broke(now());
    }
}

/// Versions that are not etcd's numbers have no order.
fn is_older(version: &str, other: &str) -> bool {
    matches!((version.parse::<u64>(), other.parse::<u64>()), (Ok(version), Ok(other)) if version < other)
}

/// State that nobody feeds must not pass for current.
impl<S: Store> Drop for Watch<S> {
    fn drop(&mut self) {
        self.interrupted();
    }
}
