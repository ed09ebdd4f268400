//! The note of how far the history reaches.
//!
//! An idle writer commits nothing. It overwrites one line in the page cache instead, which outlives
//! a kill. The line names the commit that it follows, so where a power cut loses that commit, the
//! line is not believed. Nor is it if its checksum fails.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use podwire_model::Timestamp;

use crate::checked_line;
use crate::error::Error;
use crate::folder::{Folder, private_file};
use crate::metadata::{Ending, Metadata};

pub(crate) const FILE: &str = "covered";
/// Traffic from just before a write may still be on its way to the writer.
pub(crate) const IN_FLIGHT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Running,
    Failing,
    Closed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Coverage {
    pub(crate) until: Timestamp,
    pub(crate) state: State,
}

impl Coverage {
    /// How far the newest slice reaches.
    pub(crate) fn read(folder: &Folder, slice: u32, meta: &Metadata) -> Self {
        let noted = fs::read_to_string(folder.0.join(FILE)).ok().and_then(|line| {
            let (until, state) =
                checked_line::read(&line)?.strip_prefix(&commit(slice, meta))?.split_once(' ')?;
            let states = [State::Running, State::Failing, State::Closed];
            let state = states.into_iter().find(|each| format!("{each:?}") == state)?;
            Some(Self { until: Timestamp::from_millis(until.parse().ok()?), state })
        });
        noted.unwrap_or(Self {
            until: meta.covered,
            state: if meta.ended == Ending::Run { State::Closed } else { State::Running },
        })
    }

    /// Where the gap begins, if the writer goes no further.
    pub(crate) fn sure_until(self) -> Timestamp {
        if self.state == State::Closed { self.until } else { self.until - IN_FLIGHT }
    }
}

pub(crate) struct CoverageFile(File);

impl CoverageFile {
    pub(crate) fn open(folder: &Folder) -> Result<Self, Error> {
        private_file(&folder.0.join(FILE)).map(Self)
    }

    /// A failure only makes a later gap begin earlier than it needs to.
    pub(crate) fn note(&self, slice: u32, meta: &Metadata, coverage: Coverage) {
        let line = format!("{}{} {:?}", commit(slice, meta), coverage.until.millis(), coverage.state);
        let line = checked_line::write(&line);
        if let Err(error) = self.0.write_all_at(format!("{line:63}\n").as_bytes(), 0) {
            tracing::debug!(%error, "cannot note how far the history reaches");
        }
    }
}

fn commit(slice: u32, meta: &Metadata) -> String {
    format!("{slice} {} ", meta.commits)
}
