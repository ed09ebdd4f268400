//! A slice, opened for reading.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::sync::Arc;

use crate::dictionary::Names;
use crate::error::{Context, Error};
use crate::evicted::{Rollup, Summary, SummaryBuilder};
use crate::folder::{Folder, is_at};
use crate::format1;
use crate::log::{Encoder, Log};
use crate::metadata::{Form, Metadata};
use crate::row_group::{Bounds, GroupRef, RowReader, Source, Unreadable};
use crate::table::Table;

/// It goes on showing the files that it opened, whatever the writer and the compactor do.
pub(crate) struct Slice {
    pub(crate) number: u32,
    pub(crate) metadata: Arc<Metadata>,
    pub(crate) sealed: Vec<GroupRef>,
    /// The connections that were open at its end, until it is packed.
    pub(crate) open: Vec<GroupRef>,
    pub(crate) source: Arc<dyn Source>,
}

impl Slice {
    /// `None` unless it is packed.
    pub(crate) fn open_packed(folder: &Folder, number: u32) -> Result<Option<Self>, Error> {
        let Some(table) = Table::open(&folder.table(number))? else {
            return format1::open_packed(folder, number);
        };
        let (metadata, sealed) = (table.metadata.clone(), table.groups(number).collect());
        Ok(Some(Self { number, metadata, sealed, open: Vec::new(), source: table }))
    }

    /// Of its evicted rows, and of the connections that went on into the next slice.
    pub(crate) fn summaries(&self) -> Result<Vec<Summary>, Error> {
        if self.metadata.form != Form::Live {
            return self.source.summaries();
        }
        let (mut handed_over, mut names) = (SummaryBuilder::new(), Names::default());
        for group in &self.open {
            let mut reader = RowReader::new(group.open()?);
            for index in 0..reader.group.rows {
                let row = reader.row(index, &mut names)?;
                handed_over.add(&row.record, row.span.with(self.metadata.covered));
            }
        }
        Ok(Vec::from_iter((handed_over.rows > 0).then(|| handed_over.finish(None))))
    }

    pub(crate) fn rollups(&self) -> Result<Vec<Rollup>, Error> {
        self.source.rollups()
    }
}

/// A slice's log as far as it has been read, and its parts.
pub(crate) struct LogFile {
    pub(crate) log: Arc<Log>,
    /// `None` for a log that was made in memory.
    file: Option<File>,
    /// `None` until they are needed.
    parts: Option<Vec<GroupRef>>,
}

impl LogFile {
    /// `None` if the slice has no log.
    pub(crate) fn open(folder: &Folder, number: u32) -> Result<Option<Self>, Error> {
        // A frame that is written again, after a write that failed, can look damaged for an instant.
        match Self::read(folder, number)? {
            Some(first) if first.log.metadata.is_damaged => Self::read(folder, number),
            first => Ok(first),
        }
    }

    /// Takes in what has been appended. False if it must be opened again.
    pub(crate) fn catch_up(&mut self, folder: &Folder, number: u32) -> Result<bool, Error> {
        let (path, mut more) = (folder.log(number), Vec::new());
        let Some(file) = &mut self.file else { return Ok(format1::is_at_rest(folder, number)) };
        let length = self.log.len() as u64;
        if self.log.metadata.is_damaged
            || !is_at(file, &path)
            || file.metadata().during("read", &path)?.len() < length
        {
            return Ok(false);
        }
        file.seek(SeekFrom::Start(length)).and_then(|_| file.read_to_end(&mut more)).during("read", &path)?;
        if !more.is_empty() {
            Arc::make_mut(&mut self.log).extend(&more);
        }
        Ok(!self.log.metadata.is_damaged)
    }

    /// `None` if it has been packed meanwhile.
    pub(crate) fn slice(&mut self, folder: &Folder, number: u32) -> Result<Option<Slice>, Error> {
        let parts = match &mut self.parts {
            Some(parts) => parts,
            unopened => {
                let mut groups = Vec::new();
                for (nth, &bounds) in self.log.parts.iter().enumerate() {
                    let path = folder.part(number, nth);
                    let cause = match Table::open(&path) {
                        Ok(Some(table)) => {
                            groups.extend(table.groups(number));
                            continue;
                        }
                        Ok(None) if !folder.log(number).exists() => return Ok(None),
                        Ok(None) => "it has been deleted".to_owned(),
                        Err(Error::Damaged { cause, .. }) => cause,
                        Err(error) => return Err(error),
                    };
                    groups.push(GroupRef {
                        slice: number,
                        source: Arc::new(Unreadable(path, cause)),
                        index: 0,
                        bounds,
                    });
                }
                unopened.insert(groups)
            }
        };
        Ok(Some(Slice {
            number,
            metadata: self.log.metadata.clone(),
            sealed: parts.iter().cloned().chain(self.log.sealed_groups(number)).collect(),
            open: self.log.open_groups(number).collect(),
            source: self.log.clone(),
        }))
    }

    fn read(folder: &Folder, number: u32) -> Result<Option<Self>, Error> {
        let (path, mut bytes) = (folder.log(number), Vec::new());
        let made = |log: Log| Self { log: log.into(), file: None, parts: None };
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let log = format1::open_rows(folder, number)?;
                return Ok(if log.is_some() { log } else { from_parts(folder, number)? }.map(made));
            }
            file => file.during("open", &path)?,
        };
        file.read_to_end(&mut bytes).during("read", &path)?;
        match Log::parse(&path, bytes) {
            Ok(log) => Ok(Some(Self { file: Some(file), ..made(log) })),
            Err(error @ Error::Damaged { .. }) => {
                from_parts(folder, number)?.map(made).map(Some).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }
}

/// Stands in for a log that is lost. Each part has the slice's metadata as it was then.
fn from_parts(folder: &Folder, number: u32) -> Result<Option<Log>, Error> {
    let (mut parts, mut latest) = (Vec::new(), None);
    while let Ok(Some(table)) = Table::open(&folder.part(number, parts.len())) {
        parts.push(table.groups(number).map(|group| group.bounds).fold(Bounds::EMPTY, Bounds::joined));
        latest = Some(Metadata::clone(&table.metadata));
    }
    // The log also goes once the slice is packed.
    let Some(mut metadata) = latest.filter(|_| !folder.table(number).exists()) else { return Ok(None) };
    let open_since = metadata.open_since;
    let mut log = Log::parse(&folder.log(number), Encoder::begin(&mut metadata, &parts, &[]).1)?;
    let metadata = Arc::make_mut(&mut log.metadata);
    metadata.open_since = open_since;
    metadata.lose_the_open();
    Ok(Some(log))
}
