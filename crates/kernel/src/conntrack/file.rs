//! The table from a file: an indexed copy, whose differences from the last one stand in for events.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use podwire_model::Tuple;

use super::{Changes, Event, Key, Translation, line};
use crate::{Context, Error};

/// How long a copy serves if nothing misses. Forwarded traffic shows no later than this.
const EXPIRY: Duration = Duration::from_secs(1);
/// A large table is read less often, so that expiry alone takes at most this part of a core.
const EXPIRY_PER_READ_TIME: u32 = 20;
const MAX_LINE: u64 = 4096;
const MAX_LINES: usize = 4 << 20;

pub(super) struct FileTable {
    path: PathBuf,
    entries: HashMap<Key, Translation>,
    by_tuple: HashMap<Tuple, Key>,
    bad_lines: usize,
    expires: Duration,
    unreported: Vec<Event>,
}

impl FileTable {
    pub(super) fn open(path: PathBuf, now: Duration) -> Result<Self, Error> {
        let mut table = Self {
            path,
            entries: HashMap::new(),
            by_tuple: HashMap::new(),
            bad_lines: 0,
            expires: now,
            unreported: Vec::new(),
        };
        table.changes(now)?;
        Ok(table)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn bad_lines(&self) -> usize {
        self.bad_lines
    }

    pub(super) fn changes(&mut self, now: Duration) -> Result<Changes, Error> {
        if now >= self.expires {
            self.read_again(now)?;
        }
        Ok(Changes { events: std::mem::take(&mut self.unreported), lost: false })
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Translation> {
        self.entries.get(key)
    }

    pub(super) fn find(&self, tuple: Tuple) -> Option<&Translation> {
        self.entries.get(self.by_tuple.get(&tuple)?)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Translation> {
        self.entries.values()
    }

    pub(super) fn read_again(&mut self, now: Duration) -> Result<(), Error> {
        let began = Instant::now();
        let result =
            read(&self.path).while_trying_to(format!("read the conntrack table {}", self.path.display()));
        self.expires = now + EXPIRY.max(began.elapsed() * EXPIRY_PER_READ_TIME);
        let (entries, bad_lines) = result?;

        let mut old = std::mem::replace(&mut self.entries, entries);
        self.by_tuple.clear();
        self.bad_lines = bad_lines;
        let mut appeared = Vec::new();
        for (key, entry) in &self.entries {
            self.by_tuple.extend([(key.original, *key), (entry.reply, *key)]);
            let reopened = |before: &Translation| before.progress.closed && !entry.progress.closed;
            if old.get(key).is_some_and(|before| before.continues_in(entry) && !reopened(before)) {
                old.remove(key);
            } else {
                appeared.push(Event::Appeared(entry.clone()));
            }
        }
        self.unreported.extend(old.into_values().map(Event::Destroyed).chain(appeared));
        Ok(())
    }
}

/// The entries of a file, and the number of lines that were not entries.
fn read(path: &Path) -> io::Result<(HashMap<Key, Translation>, usize)> {
    let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidData, message);
    // Opening a pipe would wait for a writer, and a device may never end.
    if !path.metadata()?.is_file() {
        return Err(invalid("it is not a plain file".to_owned()));
    }
    let mut file = BufReader::with_capacity(64 << 10, File::open(path)?);
    let (mut entries, mut bad_lines, mut first_bad) = (HashMap::new(), 0, None);
    let mut bytes = Vec::new();
    for number in 1..=MAX_LINES {
        bytes.clear();
        match (&mut file).take(MAX_LINE).read_until(b'\n', &mut bytes)? as u64 {
            0 => break,
            MAX_LINE => return Err(invalid(format!("line {number} is longer than {MAX_LINE} bytes"))),
            _ if number == MAX_LINES => return Err(invalid(format!("it has {MAX_LINES} lines or more"))),
            _ => {}
        }
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
        let text = text.trim();
        if let Some(entry) = line::parse(text) {
            entries.insert(entry.key, entry);
        } else if !(text.is_empty() || text.starts_with('#') || text.starts_with("conntrack v")) {
            bad_lines += 1;
            first_bad.get_or_insert(number);
        }
    }
    match first_bad {
        Some(number) if entries.is_empty() => Err(invalid(format!(
            "line {number} is not an entry; the file must be UTF-8, with lines such as \
             \"ipv4 2 udp 17 29 src=… dst=… sport=… dport=… src=… dst=… sport=… dport=…\""
        ))),
        _ => Ok((entries, bad_lines)),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn line(state: &str, backend: &str) -> String {
        format!(
            "ipv4 2 tcp 6 60 {state} src=10.9.0.2 dst=10.96.0.80 sport=40000 dport=80 \
             src={backend} dst=10.9.0.2 sport=8080 dport=40000 [ASSURED] mark=0 use=1\n"
        )
    }

    fn open(contents: &str) -> (tempfile::NamedTempFile, Result<FileTable, Error>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        let table = FileTable::open(file.path().to_owned(), Duration::ZERO);
        (file, table)
    }

    #[test]
    fn the_copy_serves_until_it_expires_or_misses() {
        let (file, table) = open("");
        let mut table = table.unwrap();
        let entry = line::parse(&line("ESTABLISHED", "10.9.0.3")).unwrap();
        fs::write(&file, line("ESTABLISHED", "10.9.0.3")).unwrap();
        assert_eq!(table.changes(EXPIRY / 2).unwrap().events, []);
        assert_eq!(table.find(entry.reply), None);

        table.read_again(EXPIRY / 2).unwrap();
        assert_eq!(table.find(entry.reply), Some(&entry));
        assert_eq!(table.changes(EXPIRY / 2).unwrap().events, [Event::Appeared(entry.clone())]);

        fs::write(&file, "").unwrap();
        assert_eq!(table.changes(Duration::MAX / 2).unwrap().events, [Event::Destroyed(entry)]);
    }

    #[test]
    fn a_reused_tuple_is_a_new_entry() {
        for (before, after) in [
            (line("ESTABLISHED", "10.9.0.3"), line("ESTABLISHED", "10.9.0.4")),
            (line("TIME_WAIT", "10.9.0.3"), line("ESTABLISHED", "10.9.0.3")),
        ] {
            let (file, table) = open(&before);
            fs::write(&file, &after).unwrap();
            assert_eq!(
                table.unwrap().changes(Duration::MAX / 2).unwrap().events,
                [
                    Event::Destroyed(line::parse(&before).unwrap()),
                    Event::Appeared(line::parse(&after).unwrap())
                ]
            );
        }
    }

    #[test]
    fn a_saved_listing_reads_like_the_kernels() {
        let saved = format!(
            "\u{feff}{}\r\n\r\nconntrack v1.4.7: 1 flow entries have been shown.\r\n",
            line("CLOSE", "10.9.0.3").trim()
        );
        let table = open(&saved).1.unwrap();
        assert_eq!((table.entries().count(), table.bad_lines()), (1, 0));
    }

    #[test]
    fn another_kind_of_file_is_refused_by_line() {
        let message = open("\nroot:x:0:0::/:/bin/sh\n").1.err().unwrap().to_string();
        assert!(message.contains("line 2 is not an entry"), "{message}");
        let message = open(&"x".repeat(5000)).1.err().unwrap().to_string();
        assert!(message.contains("line 1 is longer than 4096 bytes"), "{message}");
    }

    #[test]
    fn a_file_with_too_many_lines_is_refused() {
        // A debug build takes seconds over them.
        if std::env::var_os("PODWIRE_FULL").is_some() {
            let message = open(&"\n".repeat(4 << 20)).1.err().unwrap().to_string();
            assert!(message.contains("it has 4194304 lines or more"), "{message}");
        }
    }
}
