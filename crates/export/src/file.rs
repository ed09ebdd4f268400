//! JSON lines, to a file that is rotated or to standard output.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use podwire_store::Sealed;
use serde_json::Value;

use crate::{Delivery, Failure, Refusal, Sink};

/// Several times the longest line.
const LOOK_BACK_BYTES: u64 = 1 << 20;

/// When a file makes way for a new one.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub max_bytes: u64,
    /// Of `PATH.1`, `PATH.2` and so on. At least one.
    pub kept: u32,
}

pub struct JsonLines {
    /// `None` for standard output.
    path: Option<PathBuf>,
    rotation: Rotation,
    file: Option<File>,
}

impl JsonLines {
    /// Makes the file and its folder, so that a bad path stops start-up.
    pub fn to_file(path: &Path, rotation: Rotation) -> Result<Self, Failure> {
        let file = open(path).map_err(|cause| failure(Some(path), &cause))?;
        Ok(Self { path: Some(path.to_owned()), rotation, file: Some(file) })
    }

    pub fn to_standard_output(rotation: Rotation) -> Self {
        Self { path: None, rotation, file: None }
    }

    fn write(&mut self, delivery: &Delivery) -> io::Result<()> {
        let (mut rows, mut lines) = (&delivery.portion.rows[..], Vec::new());
        if rows.is_empty() {
            return Ok(());
        }
        let Some(path) = self.path.as_deref() else {
            rows.iter().try_for_each(|row| push(&mut lines, row))?;
            let mut out = io::stdout().lock();
            return out.write_all(&lines).and_then(|()| out.flush());
        };
        // Someone else may have rotated or deleted it.
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let at_path = fs::metadata(path).ok().map(identity);
        let kept = self.file.take().filter(|file| file.metadata().ok().map(identity) == at_path);
        let mut file = kept.map_or_else(|| open(path), Ok)?;
        if delivery.is_repeat {
            let last = last_line(&file)?.or_else(|| last_line(&File::open(numbered(path, 1)).ok()?).ok()?);
            let is_last = |row: &Sealed| {
                let (seq, id) = (row.interval.seq, row.interval.record.id.to_string());
                last.as_ref().is_some_and(|last| last["seq"] == seq && last["id"] == id)
            };
            rows = &rows[rows.iter().position(is_last).map_or(0, |written| written + 1)..];
        }
        let mut size = file.metadata()?.len();
        for row in rows {
            let before = lines.len();
            push(&mut lines, row)?;
            if size + lines.len() as u64 > self.rotation.max_bytes && size + before as u64 > 0 {
                file.write_all(lines.drain(..before).as_slice()).and_then(|()| file.sync_data())?;
                (file, size) = (rotate(path, self.rotation.kept)?, 0);
            }
        }
        file.write_all(&lines).and_then(|()| file.sync_data())?;
        self.file = Some(file);
        Ok(())
    }
}

impl Sink for JsonLines {
    const MAX_ROWS: usize = 8192;

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        self.write(delivery).map(|()| None).map_err(|cause| failure(self.path.as_deref(), &cause))
    }
}

fn push(lines: &mut Vec<u8>, row: &Sealed) -> io::Result<()> {
    serde_json::to_writer(&mut *lines, &row.interval)?;
    lines.push(b'\n');
    Ok(())
}

/// Cuts off a line of ours that a kill or a full disk left unfinished.
fn open(path: &Path) -> io::Result<File> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)?;
    let (start, end) = ending(&file)?;
    let whole = end.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
    let (rest, ours) = (&end[whole..], br#"{"seq":"#);
    if !rest.starts_with(ours) && !ours.starts_with(rest) {
        file.write_all(b"\n")?;
    } else if !rest.is_empty() {
        file.set_len(start + whole as u64)?;
    }
    Ok(file)
}

fn last_line(file: &File) -> io::Result<Option<Value>> {
    let (_, end) = ending(file)?;
    let line = end.trim_ascii_end().rsplit(|byte| *byte == b'\n').next();
    Ok(line.and_then(|line| serde_json::from_slice(line).ok()))
}

/// The file's last bytes, and where they begin.
fn ending(file: &File) -> io::Result<(u64, Vec<u8>)> {
    let size = file.metadata()?.len();
    let start = size.saturating_sub(LOOK_BACK_BYTES);
    let mut end = vec![0; (size - start) as usize];
    file.read_exact_at(&mut end, start).map(|()| (start, end))
}

fn rotate(path: &Path, kept: u32) -> io::Result<File> {
    for number in (1..kept).rev() {
        match fs::rename(numbered(path, number), numbered(path, number + 1)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
    }
    fs::rename(path, numbered(path, 1))?;
    open(path)
}

fn numbered(path: &Path, number: u32) -> PathBuf {
    path.with_added_extension(number.to_string())
}

fn failure(path: Option<&Path>, cause: &io::Error) -> Failure {
    match path {
        Some(path) => Failure::new(
            format!("cannot write {}: {cause}", path.display()),
            "name a file in a folder that is writable and has free space, or file:- for standard output",
        ),
        None => Failure::new(format!("cannot write to standard output: {cause}"), "check whatever reads it"),
    }
}
