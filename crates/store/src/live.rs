//! The newest slice, the only one that is written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use podwire_model::Timestamp;

use crate::dictionary::Names;
use crate::error::{Context, Error};
use crate::folder::{Folder, is_at};
use crate::in_order::InOrder;
use crate::log::Encoder;
use crate::memtable::{Batch, Memtable, Step};
use crate::metadata::{Ending, Metadata};
use crate::row::Row;
use crate::row_group::Bounds;
use crate::slice::LogFile;
use crate::table::Draft;

/// Every query takes in the whole log, so it is kept short.
const LOG_BYTES: u64 = 1 << 20;
/// It may grow to this many times its copy of the open connections, so that copying stays cheap.
const TIMES_COPIED: u64 = 2;
/// Damage costs the rest of a log, so one that is slow to fill ends after this many milliseconds.
const LOG_MILLIS: i64 = 600_000;
/// A query holds each of them open.
const MAX_PARTS: usize = 64;

pub(crate) struct LiveSlice {
    pub(crate) number: u32,
    /// As last committed.
    pub(crate) metadata: Metadata,
    folder: Folder,
    parts: Vec<Bounds>,
    part_bytes: u64,
    /// Begun by the first commit of a run, so that a full disk fails a write, which is retried.
    log: Option<Appender>,
}

struct Appender {
    file: File,
    encoder: Encoder,
    /// The bytes that it began with, and those that it has.
    copied: u64,
    length: u64,
    age_began: i64,
    /// A failed write may have left a part of its frame.
    is_torn: bool,
}

impl LiveSlice {
    pub(crate) fn existing(folder: &Folder, number: u32, metadata: Metadata, parts: Vec<Bounds>) -> Self {
        let sizes = (0..parts.len()).filter_map(|nth| folder.part(number, nth).metadata().ok());
        let part_bytes = sizes.map(|file| file.len()).sum();
        Self { number, metadata, folder: folder.clone(), parts, part_bytes, log: None }
    }

    /// Makes a slice that holds the memtable's connections. It appears whole or not at all.
    pub(crate) fn create(
        folder: &Folder,
        number: u32,
        metadata: Metadata,
        memtable: &mut Memtable,
    ) -> Result<Self, Error> {
        let mut slice = Self::existing(folder, number, metadata, Vec::new());
        slice.begin_log(Vec::new(), memtable).map(|()| slice)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.log.as_ref().map_or_else(|| self.folder.bytes(self.number), |log| self.part_bytes + log.length)
    }

    /// Of those, the bytes of the connections that were open when its log began.
    pub(crate) fn copied_bytes(&self) -> u64 {
        self.log.as_ref().map_or(0, |log| log.copied)
    }

    pub(crate) fn has_room_for_parts(&self) -> bool {
        self.parts.len() < MAX_PARTS
    }

    /// Fails if the log has been deleted, which a write would not notice, or if a reader has found it damaged.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let path = self.folder.log(self.number);
        if self.log.as_ref().is_some_and(|log| !is_at(&log.file, &path)) {
            return Err(Error::Damaged { path, cause: "it has been deleted".into() });
        }
        if self.folder.stop(self.number).exists() {
            return Err(Error::Damaged { path, cause: "a query could not read it".into() });
        }
        Ok(())
    }

    /// If the log is long, or of an earlier run, makes a part of its rows and begins another.
    pub(crate) fn checkpoint_if_due(&mut self, memtable: &mut Memtable) -> Result<(), Error> {
        if let Some(Appender { copied, length, age_began, .. }) = self.log {
            let (added, is_old) =
                (length - copied, self.metadata.age.saturating_sub(age_began) >= LOG_MILLIS);
            if added < TIMES_COPIED * copied || (added < LOG_BYTES && !is_old) {
                return Ok(());
            }
        }
        let path = self.folder.log(self.number);
        let log = LogFile::open(&self.folder, self.number)?.map(|file| file.log);
        let log: Arc<_> = log
            .filter(|log| !log.metadata.is_damaged && log.metadata.last_seq == self.metadata.last_seq)
            .ok_or_else(|| Error::Damaged {
                path: path.clone(),
                cause: "it is not as it was written".into(),
            })?;

        let (mut draft, mut bounds, mut names) = (Draft::default(), Bounds::EMPTY, Names::default());
        let mut rows = InOrder::new(log.sealed_groups(self.number));
        while let Some(row) = rows.next_row(&mut names)? {
            draft.push(row).during("write", &path)?;
            bounds = bounds.joined(Bounds::of(row));
        }
        let (mut parts, mut bytes) = (self.parts.clone(), Vec::new());
        if bounds.rows > 0 {
            // Until a log names it, no reader sees it, and the next attempt overwrites it.
            let part = self.folder.part(self.number, parts.len());
            bytes = draft.finish(self.metadata.clone()).during("write", &part)?;
            self.folder.publish(&part, &bytes)?;
            parts.push(bounds);
        }
        let is_taken_over = self.log.is_none();
        self.begin_log(parts, memtable)?;
        self.part_bytes += bytes.len() as u64;
        if is_taken_over { self.folder.delete_sources(self.number) } else { Ok(()) }
    }

    /// Stores all of `batch` or none of it. Returns the sequence number of its first sealed row.
    pub(crate) fn commit(
        &mut self,
        batch: &mut Batch,
        now: Timestamp,
        age: i64,
        ends: Ending,
    ) -> Result<i64, Error> {
        let path = self.folder.log(self.number);
        let log = self
            .log
            .as_mut()
            .ok_or_else(|| Error::Damaged { path: path.clone(), cause: "it is not open".into() })?;
        for Step { connection, to_seal, .. } in &mut batch.steps {
            let is_finished = connection.is_finished();
            for (nth, tally) in (1..).zip(&*to_seal) {
                log.encoder.seal(&Row::of(connection, tally, is_finished && nth == to_seal.len()));
            }
            match connection.slot {
                _ if !is_finished => log.encoder.follow(connection),
                Some(slot) => log.encoder.close(slot),
                None => {}
            }
        }
        let notes = Some(std::mem::take(&mut batch.notes)).filter(|notes| !notes.is_empty());
        let (frame, commit) = log.encoder.commit(now, age, ends, notes);
        log.append(&frame).during("write", &path)?;
        let first_seq = self.metadata.last_seq + 1;
        self.metadata.apply(commit);
        Ok(first_seq)
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.log.iter().try_for_each(|log| log.file.sync_data()).during("sync", &self.folder.log(self.number))
    }

    fn begin_log(&mut self, parts: Vec<Bounds>, memtable: &mut Memtable) -> Result<(), Error> {
        let mut metadata = self.metadata.clone();
        let (encoder, bytes) = Encoder::begin(&mut metadata, &parts, &memtable.connections());
        let file = self.folder.publish(&self.folder.log(self.number), &bytes)?;
        memtable.renumber();
        let (length, age_began) = (bytes.len() as u64, metadata.age);
        self.log = Some(Appender { file, encoder, copied: length, length, age_began, is_torn: false });
        (self.metadata, self.parts) = (metadata, parts);
        Ok(())
    }
}

impl Appender {
    fn append(&mut self, frame: &[u8]) -> std::io::Result<()> {
        let cut = if self.is_torn { self.file.set_len(self.length) } else { Ok(()) };
        let written = cut.and_then(|()| self.file.write_all_at(frame, self.length));
        self.is_torn = written.is_err();
        if self.is_torn {
            self.encoder.take_back();
        } else {
            self.encoder.confirm();
            self.length += frame.len() as u64;
        }
        written
    }
}
