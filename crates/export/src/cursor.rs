//! An exporter's place in the history, on disk.
//!
//! The file is one line of fixed length with its checksum, and then the exporter's URL for people to read. The line is
//! overwritten in place, which needs no free space.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use podwire_model::Timestamp;
use podwire_store::checked_line;
use siphasher::sip::SipHasher13;

use crate::Failure;

const FORMAT: u32 = 1;
const LINE_BYTES: usize = 80;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// The rows up to this have been delivered.
    pub(crate) delivered: u64,
    /// Those up to this may have been.
    pub(crate) attempted: u64,
    /// What was sealed before this time has been delivered.
    pub(crate) current_at: Timestamp,
}

pub(crate) struct Cursor {
    file: File,
    path: PathBuf,
    name: String,
}

impl Cursor {
    /// With its place, if it has one.
    pub(crate) fn open(folder: &Path, name: &str) -> Result<(Self, Option<Place>), Failure> {
        let path = folder.join(format!("export-{:016x}.cursor", SipHasher13::new().hash(name.as_bytes())));
        let file = open(&path)?;
        let mut line = [0; LINE_BYTES];
        let length = file.read_at(&mut line, 0).map_err(|cause| failure(&path, &cause))?;
        let line = String::from_utf8_lossy(&line[..length]);
        // The first release wrote no checksum.
        let words = checked_line::read(&line).unwrap_or(&line).split_whitespace();
        let numbers: Vec<u64> = words.map(str::parse).collect::<Result<_, _>>().unwrap_or_default();
        let place = match numbers[..] {
            [] if length == 0 => None,
            [format, delivered, attempted, time] if format == u64::from(FORMAT) => {
                Some(Place { delivered, attempted, current_at: Timestamp::from_millis(time.cast_signed()) })
            }
            [format, ..] if format > u64::from(FORMAT) => {
                let problem =
                    format!("{} has format {format}, and this podwire reads {FORMAT}", path.display());
                return Err(Failure::new(problem, "upgrade podwire, or delete the file"));
            }
            // Twice is better than never.
            _ => {
                tracing::warn!("{} is damaged, so {name} gets the whole history again", path.display());
                Some(Place::default())
            }
        };
        Ok((Self { file, path, name: name.to_owned() }, place))
    }

    /// Outlives a kill. Only after [`sync`](Self::sync) does it outlive a power cut.
    pub(crate) fn save(&mut self, Place { delivered, attempted, current_at }: Place) -> Result<(), Failure> {
        // The folder may have been emptied. Until the agent has made it again, the place is kept in memory.
        if self.file.metadata().is_ok_and(|file| file.nlink() == 0)
            && let Ok(file) = open(&self.path)
        {
            self.file = file;
        }
        let line = checked_line::write(&format!("{FORMAT} {delivered} {attempted} {}", current_at.millis()));
        let text = format!("{line:0$}\n{1}\n", LINE_BYTES - 1, self.name);
        self.file.write_all_at(text.as_bytes(), 0).map_err(|cause| failure(&self.path, &cause))
    }

    pub(crate) fn sync(&self) -> Result<(), Failure> {
        self.file.sync_data().map_err(|cause| failure(&self.path, &cause))
    }
}

fn open(path: &Path) -> Result<File, Failure> {
    let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    file.map_err(|cause| failure(path, &cause))
}

fn failure(path: &Path, cause: &io::Error) -> Failure {
    Failure::new(format!("cannot keep {}: {cause}", path.display()), "check the disk under --data-dir")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Cursor::open(folder.path(), "ipfix://collector:4739").map(|(_, place)| place);
        assert_eq!(open(), Ok(None));
        let path = folder.path().join("export-c744edd12668616d.cursor");
        assert_eq!(fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path(), path);
        fs::write(&path, format!("{:79}\nipfix://collector:4739\n", "1 4294967301 4294967309 1800000000000"))
            .unwrap();
        let current_at = Timestamp::from_millis(1_800_000_000_000);
        assert_eq!(
            open(),
            Ok(Some(Place { delivered: (1 << 32) + 5, attempted: (1 << 32) + 13, current_at }))
        );
        fs::write(&path, [0; 90]).unwrap();
        assert_eq!(open(), Ok(Some(Place::default())));
        fs::write(&path, "2 1 1 1").unwrap();
        assert!(open().unwrap_err().fix.contains("upgrade"));
    }

    #[test]
    fn it_is_made_again_once_deleted_and_no_flipped_bit_moves_it_on() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Cursor::open(folder.path(), "ipfix://collector:4739").unwrap();
        let place =
            Place { delivered: 1 << 32, attempted: 1 << 33, current_at: Timestamp::from_millis(1 << 40) };
        let (mut cursor, _) = open();
        fs::remove_file(&cursor.path).unwrap();
        cursor.save(place).unwrap();
        assert_eq!(open().1, Some(place));

        let whole = fs::read(&cursor.path).unwrap();
        for bit in 0..8 * LINE_BYTES {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            fs::write(&cursor.path, bytes).unwrap();
            assert!([Some(place), Some(Place::default())].contains(&open().1), "bit {bit}");
        }
    }
}
