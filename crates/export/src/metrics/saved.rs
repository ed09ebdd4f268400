//! The counters on disk, with their place in the history, so that a restart loses nothing that was not yet scraped.
//!
//! A value is saved before it is shown. One that came back lower would pass for a reset, and be counted twice.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use podwire_model::Timestamp;
use podwire_store::{Start, checked_line};
use tokio::time::Instant;

use super::amounts::{Amounts, Subject};
use super::series::{Counter, Series};

use crate::{Delivery, now};

const FORMAT: u32 = 1;
/// After a longer time without metrics, the traffic in between would be one false peak.
const MAX_AGE: Duration = Duration::from_secs(12 * 3600);
/// So that the counters of a silent node do not pass that age.
const REFRESH: Duration = Duration::from_secs(600);

/// The format, the last row that is counted and when that was, and each counter with whether it is held back.
type Stored<S> = (u32, u64, Timestamp, Vec<(S, Amounts, bool)>);

#[derive(Clone)]
pub(super) struct Saved {
    path: PathBuf,
    written: Option<Instant>,
}

impl Saved {
    /// Puts what an earlier run left into `series`, and says where to go on.
    pub(super) fn open(folder: &Path, series: &mut Series) -> (Self, Start) {
        let saved = Self { path: folder.join("metrics.state"), written: None };
        let stored = fs::read_to_string(&saved.path)
            .ok()
            .and_then(|text| serde_json::from_str(checked_line::read(&text)?).ok());
        let is_usable =
            |(format, _, time, ..): &Stored<Subject>| *format == FORMAT && *time + MAX_AGE > now();
        let Some((_, seq, time, counters)) = stored.filter(is_usable) else {
            return (saved, Start::Now);
        };
        for (subject, total, is_held) in counters {
            // A filter may have left the config.
            if series.counters.contains_key(&(subject.0.clone(), None)) {
                series.counters.insert(subject, Counter::new(total, is_held, Instant::now()));
            }
        }
        (saved, Start::After { seq, time })
    }

    pub(super) fn is_due(&self) -> bool {
        self.written.is_none_or(|at| at.elapsed() >= REFRESH)
    }

    /// A full disk must not stop the counters. The next run then begins at zero.
    pub(super) fn save(&mut self, series: &Series, delivery: &Delivery) {
        self.written = Some(Instant::now());
        let draft = self.path.with_added_extension("new");
        if let Err(error) = self.write(&draft, series, delivery) {
            tracing::debug!(%error, "cannot keep {}", self.path.display());
            let _ = (fs::remove_file(draft), fs::remove_file(&self.path));
        }
    }

    fn write(&self, draft: &Path, series: &Series, delivery: &Delivery) -> io::Result<()> {
        let counters = series.counters.iter().map(|(subject, it)| (subject, it.total, it.is_held));
        let stored: Stored<_> = (FORMAT, delivery.portion.through, now(), counters.collect());
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        writeln!(file, "{}", checked_line::write(&serde_json::to_string(&stored)?))?;
        file.sync_data()?;
        fs::rename(draft, &self.path)?;
        self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }
}
