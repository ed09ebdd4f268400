//! Keeps an agent's copy in the bucket up to date: new files first, then the manifest, and then the old files go.
//!
//! It notes on its own disk what it has written, so it needs no right to read anyone's records.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use podwire_export::{Failure, Mirror, Mirrored};
use podwire_model::{Timestamp, Window};
use podwire_store::{Inventory, Reader, Update};
use serde::{Deserialize, Serialize};

use crate::layout::{self, FORMAT, FORMAT_KEY, Name};
use crate::{Bucket, Listed, manifest};

const WRITTEN_AT_ONCE: usize = 8;
const SWEEP_EVERY: Duration = Duration::from_secs(3 * 3600);
/// Of one sweep, which holds up the next update. It is taken up again after that.
const SWEEP_TIME: Duration = Duration::from_secs(10);
/// While it may not delete. The sweep gets the rest.
const MAX_LOOSE: usize = 10_000;
/// Of days whose addresses are known to be in the index.
const MAX_DAYS: usize = 32;

pub struct Uploader {
    bucket: Bucket,
    reader: Reader,
    node: String,
    retention: Duration,
    note_file: PathBuf,
    note: Option<Note>,
    /// An update that failed is tried again as it was, so that an outage leaves no stray files.
    in_hand: Option<(Name, Update, Timestamp)>,
    indexed: BTreeMap<Timestamp, BTreeSet<Option<IpAddr>>>,
    /// `None` until the first update.
    next_sweep: Option<Timestamp>,
}

/// What the bucket has of this history.
#[derive(Serialize, Deserialize)]
struct Note {
    name: Name,
    inventory: Inventory,
    /// Objects that may exist, and are to be deleted unless the manifest has them.
    loose: BTreeSet<String>,
    /// Of the manifest, as we last wrote it.
    e_tag: Option<String>,
}

impl Uploader {
    /// `folder` is the history's, which `reader` reads.
    pub fn new(bucket: Bucket, reader: Reader, folder: &Path, node: &str, retention: Duration) -> Self {
        let note_file =
            folder.join(format!("bucket-{:08x}.state", crc32fast::hash(bucket.url().to_string().as_bytes())));
        let note = match fs::read(&note_file).and_then(|bytes| manifest::decode::<Note>(&bytes)) {
            Ok(note) => Some(note),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                tracing::warn!(
                    "cannot read {}, so {} gets the whole history again: {error}",
                    note_file.display(),
                    bucket.url()
                );
                None
            }
        };
        Self {
            bucket,
            reader,
            node: node.to_owned(),
            retention,
            note_file,
            note,
            in_hand: None,
            indexed: BTreeMap::new(),
            next_sweep: None,
        }
    }

    /// The note is void if its manifest is gone, as from a bucket that was emptied or moved. Returns the time by the
    /// slower of our clock and the bucket's, and whether the note has been put back from a copy.
    async fn check_note(&mut self, now: Timestamp) -> Result<(Timestamp, bool), Failure> {
        let Some(note) = self.note.as_mut().filter(|note| note.inventory.files().next().is_some()) else {
            return Ok((now, false));
        };
        let listed = self.bucket.list(&layout::manifests(Some(&note.name.node))).await?;
        let Some(manifest) = listed.iter().find(|object| object.location == note.name.manifest()) else {
            tracing::warn!(
                "{} is gone, so the whole history is written again",
                self.bucket.name_of(&note.name.manifest())
            );
            (self.note, self.indexed, self.next_sweep) = Default::default();
            return Ok((now, false));
        };
        let written = Timestamp::from_millis(manifest.last_modified.timestamp_millis());
        if manifest.e_tag.as_deref().map(unquoted) == note.e_tag.as_deref().map(unquoted) {
            return Ok((now.min(written), false));
        }
        // After a crash the note may lack the latest manifest too, but it knows every file of that.
        let (known, mut strays) = (&keys(&note.name, &note.inventory) | &note.loose, BTreeSet::new());
        let first = note.inventory.files().map(|file| file.began).min().unwrap_or(written);
        for day in
            layout::days(Window::through(first.max(written - note.name.retention).min(written), written))
        {
            let files =
                self.bucket.list(&note.name.folder(day)).await?.into_iter().map(|object| object.location);
            strays.extend(
                files.filter(|key| note.name.owns(key)).map(String::from).filter(|key| !known.contains(key)),
            );
        }
        let is_a_copy = !strays.is_empty();
        note.loose.append(&mut strays);
        if is_a_copy && note.name.node != self.node {
            // The node whose disk was copied has gone on, and its history stays its own.
            self.note = None;
        }
        Ok((now.min(written), is_a_copy))
    }

    async fn plan(&mut self, now: Timestamp, is_last: bool) -> Result<(Name, Update), Failure> {
        // A clock that is far ahead must not expire what only the bucket has.
        let (now, is_a_copy) = self.check_note(now).await?;
        let horizon = now - self.retention;
        if let Some(note) = self.note.as_ref().filter(|note| note.name.node == self.node && !is_a_copy)
            && let Some(update) = self.reader.update_copy(&note.inventory, horizon, is_last)?
        {
            return Ok((Name { retention: self.retention, ..note.name.clone() }, update));
        }
        // The folder is new, or has been put back from a copy, or the node has another name.
        let from = self.reader.summary()?.history_from;
        let began = self
            .note
            .as_ref()
            .map_or(from, |earlier| from.max(earlier.name.began + Duration::from_millis(1)));
        let name = Name { node: self.node.clone(), began, retention: self.retention };
        self.succeed(&name, from).await?;
        let update = self.reader.update_copy(&Inventory::default(), horizon, is_last)?.unwrap_or_default();
        Ok((name, update))
    }

    /// Leaves the earlier history only what came before `from`, so that no row is in both.
    async fn succeed(&mut self, name: &Name, from: Timestamp) -> Result<(), Failure> {
        let Some(earlier) = &self.note else { return Ok(()) };
        let mut loose = &keys(&earlier.name, &earlier.inventory) | &earlier.loose;
        if let Some(kept) = earlier.inventory.before(from) {
            self.put_manifest(&earlier.name, &kept).await?;
            loose = &loose - &keys(&earlier.name, &kept);
        } else {
            self.bucket.delete(vec![earlier.name.manifest()]).await?;
        }
        self.note = Some(Note { name: name.clone(), inventory: Inventory::default(), loose, e_tag: None });
        self.indexed.clear();
        self.save()
    }

    async fn put_manifest(&self, name: &Name, inventory: &Inventory) -> Result<Option<String>, Failure> {
        let bytes = manifest::encode(inventory).map_err(|error| self.unsaved(&error))?;
        self.bucket.put(&name.manifest(), bytes.into()).await
    }

    async fn write(
        &mut self,
        name: &Name,
        update: &Update,
        now: Timestamp,
    ) -> Result<Option<String>, Failure> {
        let mut objects =
            Vec::from_iter(update.files.iter().map(|(file, bytes)| (name.file(file), bytes.clone())));
        if update.has_more {
            // Until their slices are copied, the index cannot rule this node out for the older days.
            let days = layout::days(Window::through(name.began.max(now - self.retention).min(now), now));
            objects.extend(days.map(|day| (layout::not_yet_indexed(day, &self.node), Bytes::new())));
        }
        let note = self.note.get_or_insert_with(|| Note {
            name: name.clone(),
            inventory: Inventory::default(),
            loose: BTreeSet::new(),
            e_tag: None,
        });
        if objects.iter().fold(false, |is_new, (key, _)| note.loose.insert(key.to_string()) || is_new) {
            self.save()?;
        }

        let marks = self.marks(update, now);
        objects.extend(
            marks.iter().map(|(day, address)| {
                (layout::holders(*day, *address).join(self.node.as_str()), Bytes::new())
            }),
        );
        objects.extend(self.next_sweep.is_none().then(|| (FORMAT_KEY.into(), format!("{FORMAT}\n").into())));
        let bucket = &self.bucket;
        let puts =
            stream::iter(objects).map(|(key, bytes)| async move { bucket.put(&key, bytes).await.map(drop) });
        puts.buffer_unordered(WRITTEN_AT_ONCE).try_collect::<()>().await?;
        for (day, address) in marks {
            self.indexed.entry(day).or_default().insert(address);
        }
        while self.indexed.len() > MAX_DAYS {
            self.indexed.pop_first();
        }
        self.put_manifest(name, &update.inventory).await
    }

    /// The days and addresses that the index lacks.
    fn marks(&self, update: &Update, now: Timestamp) -> BTreeSet<(Timestamp, Option<IpAddr>)> {
        let listed = update.addresses.iter().map(|(ip, time)| (Some(*ip), *time));
        let mut marks = BTreeSet::new();
        for (address, time) in listed.chain(update.unlisted.map(|time| (None, time))) {
            for day in layout::days(Window {
                since: time.since.max(now - self.retention),
                until: time.until.min(now + layout::DAY),
            }) {
                let known = self.indexed.get(&day);
                let address = address.filter(|_| {
                    known.is_none_or(|known| known.len() < Update::MAX_ADDRESSES || known.contains(&address))
                });
                marks.extend(known.is_none_or(|known| !known.contains(&address)).then_some((day, address)));
            }
        }
        marks
    }

    /// Once the bucket has the new manifest.
    async fn settle(
        &mut self,
        name: Name,
        inventory: Inventory,
        e_tag: Option<String>,
        has_more: bool,
    ) -> Result<(), Failure> {
        let before =
            self.note.take().map(|note| &keys(&note.name, &note.inventory) | &note.loose).unwrap_or_default();
        let loose = BTreeSet::from_iter(before.difference(&keys(&name, &inventory)).take(MAX_LOOSE).cloned());
        let is_needed = |key: &String| has_more && key.starts_with(layout::ADDRESSES);
        let spent =
            Vec::from_iter(loose.iter().filter(|key| !is_needed(key)).filter_map(|key| Key::parse(key).ok()));
        self.note = Some(Note { name, inventory, loose, e_tag });
        self.save()?;
        self.bucket.delete(spent).await?;
        self.note.iter_mut().for_each(|note| note.loose.retain(is_needed));
        Ok(())
    }

    fn save(&self) -> Result<(), Failure> {
        let draft = self.note_file.with_extension("draft");
        let write = || {
            let mut file =
                OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&manifest::encode(&self.note)?)?;
            file.sync_data()?;
            fs::rename(&draft, &self.note_file)?;
            draft.parent().map_or(Ok(()), |folder| fs::File::open(folder)?.sync_all())
        };
        write().map_err(|error| self.unsaved(&error))
    }

    fn unsaved(&self, error: &io::Error) -> Failure {
        Failure::new(
            format!("cannot keep {}: {error}", self.note_file.display()),
            "check the disk under --data-dir",
        )
    }

    async fn sweep_if_due(&mut self, now: Timestamp) {
        if self.next_sweep.is_some_and(|due| now < due) {
            return;
        }
        // One node's wrong clock must not cost every node its records, so the bucket's has a say.
        let sweep = async {
            let own = Listed::all(&self.bucket.list(&layout::manifests(Some(&self.node))).await?);
            self.bucket
                .sweep(own.iter().map(|history| history.written).max().unwrap_or(Timestamp::MIN).min(now))
                .await
        };
        let swept = tokio::time::timeout(SWEEP_TIME, sweep).await;
        self.next_sweep = Some(
            now + if swept.is_ok() { SWEEP_EVERY.mul_f64(0.5 + fastrand::f64()) } else { SWEEP_TIME * 6 },
        );
        if let Ok(Err(failure)) = swept {
            tracing::warn!("what has expired stays in the bucket: {failure}");
        }
    }
}

fn unquoted(e_tag: &str) -> &str {
    e_tag.trim_matches('"')
}

fn keys(name: &Name, inventory: &Inventory) -> BTreeSet<String> {
    inventory.files().map(|file| name.file(file)).chain([name.manifest()]).map(String::from).collect()
}

impl Mirror for Uploader {
    /// With the time that an update takes, a node that vanishes loses less than a minute.
    const BATCH_TIME: Duration = Duration::from_secs(30);

    async fn update(&mut self, now: Timestamp, is_last: bool) -> Result<Mirrored, Failure> {
        let (name, update, current_at) = match self.in_hand.take() {
            Some(failed) => failed,
            None => {
                let (name, update) = self.plan(now, is_last).await?;
                (name, update, now)
            }
        };
        let e_tag = match self.write(&name, &update, now).await {
            Ok(e_tag) => e_tag,
            Err(failure) => {
                self.in_hand = Some((name, update, current_at));
                return Err(failure);
            }
        };
        let Update { inventory, new_rows: records, has_more, .. } = update;
        self.settle(name, inventory, e_tag, has_more).await?;
        let has_more = has_more || current_at != now;
        if !has_more && !is_last {
            self.sweep_if_due(now).await;
        }
        Ok(Mirrored { records, current_at, has_more })
    }
}
