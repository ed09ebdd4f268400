//! The keys below a prefix. No I/O.

use std::net::IpAddr;
use std::time::Duration;

use object_store::ObjectMeta;
use object_store::path::Path;
use percent_encoding::percent_decode_str;
use podwire_model::{Timestamp, Window};
use podwire_store::CopiedFile;
use serde::{Deserialize, Serialize};

pub(crate) const FORMAT: u32 = 1;
pub(crate) const FORMAT_KEY: &str = "format";
pub(crate) const FLOWS: &str = "flows";
pub(crate) const ADDRESSES: &str = "addresses";
const MANIFESTS: &str = "manifests";
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

/// One history of a node. Another begins when the node gets a new disk.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Name {
    pub(crate) node: String,
    pub(crate) began: Timestamp,
    /// In the manifest's key, so that whoever clears up need read nothing.
    pub(crate) retention: Duration,
}

/// A history, as far as a listing tells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub(crate) name: Name,
    /// When its agent last wrote, by the bucket's clock.
    pub written: Timestamp,
    /// When the node's next history begins.
    pub until: Timestamp,
}

impl Name {
    pub(crate) fn manifest(&self) -> Path {
        manifests(Some(&self.node)).join(format!("{}-{}", self.began.millis(), self.retention.as_secs()))
    }

    pub(crate) fn folder(&self, day: Timestamp) -> Path {
        Path::from_iter([FLOWS.to_owned(), date(day), format!("node={}", self.node)])
    }

    pub(crate) fn file(&self, file: &CopiedFile) -> Path {
        self.folder(file.began).join(format!("{}-{}.parquet", self.began.millis(), file.name))
    }

    /// For a file in one of its folders.
    pub(crate) fn owns(&self, file: &Path) -> bool {
        file.filename().is_some_and(|name| name.starts_with(&format!("{}-", self.began.millis())))
    }
}

impl Listed {
    pub fn node(&self) -> &str {
        &self.name.node
    }

    pub fn began(&self) -> Timestamp {
        self.name.began
    }

    /// By node, and then by time. Objects that are not manifests are left out.
    pub(crate) fn all(objects: &[ObjectMeta]) -> Vec<Self> {
        let read = |object: &ObjectMeta| {
            let [_, node, name] = &Vec::from_iter(object.location.parts())[..] else { return None };
            let (began, retention) = name.as_ref().split_once('-')?;
            let (began, retention) =
                (Timestamp::from_millis(began.parse().ok()?), Duration::from_secs(retention.parse().ok()?));
            let written = Timestamp::from_millis(object.last_modified.timestamp_millis());
            Some(Self {
                name: Name { node: decoded(node.as_ref()), began, retention },
                written,
                until: Timestamp::MAX,
            })
        };
        let mut all = Vec::from_iter(objects.iter().filter_map(read));
        all.sort_by(|a, b| (a.node(), a.began(), b.written).cmp(&(b.node(), b.began(), a.written)));
        // For a moment after its retention has changed, a history has two.
        all.dedup_by(|older, newer| (older.node(), older.began()) == (newer.node(), newer.began()));
        for next in 1..all.len() {
            if all[next - 1].node() == all[next].node() {
                all[next - 1].until = all[next].began();
            }
        }
        all
    }

    pub(crate) fn has_expired(&self, now: Timestamp) -> bool {
        now.since(self.written) > self.name.retention
    }
}

pub(crate) fn manifests(node: Option<&str>) -> Path {
    Path::from_iter([MANIFESTS].into_iter().chain(node))
}

/// Holds an empty object for each node that had the address on that day, or with none, that had too many to list.
pub(crate) fn holders(day: Timestamp, address: Option<IpAddr>) -> Path {
    Path::from_iter([
        ADDRESSES.to_owned(),
        date(day),
        address.map_or_else(|| "any".to_owned(), |ip| ip.to_string()),
    ])
}

/// Counts as a mark for any address, and is deleted once the node's own marks for that day are there.
pub(crate) fn not_yet_indexed(day: Timestamp, node: &str) -> Path {
    holders(day, None).join("pending").join(node)
}

/// The beginning of each day that `window` touches.
pub(crate) fn days(window: Window) -> impl Iterator<Item = Timestamp> {
    let day = DAY.as_millis() as i64;
    (window.since.millis() / day..=window.last().millis() / day)
        .map(move |nth| Timestamp::from_millis(nth * day))
}

/// The beginning of the day of a folder such as `flows/date=2026-01-06`.
pub(crate) fn day_of(folder: &Path) -> Option<Timestamp> {
    format!("{}T00:00:00Z", folder.filename()?.strip_prefix("date=")?).parse().ok()
}

pub(crate) fn decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

fn date(time: Timestamp) -> String {
    format!("date={:.10}", time.to_string())
}
