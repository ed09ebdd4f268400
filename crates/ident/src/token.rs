//! Short stable names for owners, which only the holder of the key can match to them.

use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, Write};
use std::path::Path;

use podwire_model::{Identity, ParseError};
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip::SipHasher24;
use tempfile::NamedTempFile;

use crate::Error;

/// Its name in the data folder.
pub const KEY_FILE: &str = "ident.key";
/// The most that every known client keeps.
const LENGTH: usize = 10;
const LETTERS: u64 = 26;
const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";

const KEY_BYTES: usize = 16;

type Key = [u8; KEY_BYTES];

/// Makes this node's tokens.
#[derive(Clone)]
pub struct Tokens(Key);

impl Tokens {
    /// Makes the key if `data_dir`, which must exist, has none.
    pub fn open_or_create(data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        let (folder, path) = (data_dir.as_ref(), data_dir.as_ref().join(KEY_FILE));
        if !path.exists() {
            create(folder, &path).map_err(|cause| {
                let path = path.display();
                Error(format!("cannot create {path}: {cause}; --data-dir takes a writable folder with room"))
            })?;
        }
        let tokens = Self::open(folder)?;
        let is_bare =
            path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == KEY_BYTES as u64);
        // A key that is mounted read-only still serves.
        if is_bare && let Err(cause) = draft(folder, &tokens.0).and_then(|file| Ok(file.persist(&path)?)) {
            tracing::warn!(
                "cannot give {} a checksum: {cause}; damage to it would change every token",
                path.display()
            );
        }
        Ok(tokens)
    }

    /// Changes nothing on disk.
    pub fn open(data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        let path = data_dir.as_ref().join(KEY_FILE);
        read(&path).map(Self).map_err(|cause| {
            let cure = match cause.kind() {
                io::ErrorKind::NotFound => "an agent makes it when it first runs with --ident-listen",
                io::ErrorKind::PermissionDenied => "run as root",
                _ => "restore it, or remove it and every owner gets a new token",
            };
            Error(format!("cannot read the ident key {}: {cause}; {cure}", path.display()))
        })
    }

    /// The same for every pod of one name in one namespace, whatever its UID.
    ///
    /// Tokens live on in other people's logs and ban lists, so this function must never change.
    pub fn of(&self, owner: &Identity) -> String {
        let mut hasher = SipHasher24::new_with_key(&self.0);
        // With no runtime to ask, a pod is known by its UID alone.
        let name = owner.name.as_deref().or(owner.uid.as_deref());
        for field in [Some(owner.kind.name()), owner.namespace.as_deref(), name] {
            hasher.write(field.unwrap_or_default().as_bytes());
            // No UTF-8 text has this byte.
            hasher.write(&[0xff]);
        }
        let mut rest = hasher.finish();
        let mut draw = |place| {
            let choices = if place == 0 { LETTERS } else { ALPHABET.len() as u64 };
            let character = ALPHABET[(rest % choices) as usize];
            rest /= choices;
            char::from(character)
        };
        (0..LENGTH).map(&mut draw).collect()
    }

    /// A token as a person pastes it: in any case, quoted, after `~`, or inside `nick!token@host`.
    pub fn parse(text: &str) -> Result<String, ParseError> {
        let user = text.rsplit_once('!').map_or(text, |(_, rest)| rest);
        let user = user.split_once('@').map_or(user, |(user, _)| user);
        let is_wrapping = |c: char| c.is_whitespace() || "~\"'`“”‘’\u{200b}\u{feff}".contains(c);
        let token = user.trim_matches(is_wrapping).to_ascii_lowercase();
        let is_token = token.len() == LENGTH
            && token.starts_with(|c: char| c.is_ascii_lowercase())
            && token.bytes().all(|byte| ALPHABET.contains(&byte));
        is_token.then_some(token).ok_or_else(|| {
            ParseError::new(text, "an ident token: a letter and then 9 letters or digits, such as k3v9x0qm2a")
        })
    }
}

fn with_checksum(key: &Key) -> Vec<u8> {
    [&key[..], &crc32fast::hash(key).to_le_bytes()].concat()
}

/// A bare key is one of history format 1, or the user's own.
fn read(path: &Path) -> io::Result<Key> {
    // Opening a pipe would wait for a writer.
    let metadata = path.metadata()?;
    let has_size =
        [KEY_BYTES, KEY_BYTES + size_of::<u32>()].map(|size| size as u64).contains(&metadata.len());
    let bytes = if metadata.is_file() && has_size { fs::read(path)? } else { Vec::new() };
    match bytes.split_first_chunk() {
        None => Err(io::Error::other("it is not a file of 16 bytes, with or without their checksum")),
        Some((key, checksum)) if checksum.is_empty() || bytes == with_checksum(key) => Ok(*key),
        Some(_) => Err(io::Error::other("it is damaged")),
    }
}

/// Only its owner can read a temporary file.
fn draft(folder: &Path, key: &Key) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new().prefix(".ident.key").tempfile_in(folder)?;
    file.write_all(&with_checksum(key))?;
    file.as_file().sync_all().map(|()| file)
}

fn create(folder: &Path, path: &Path) -> io::Result<()> {
    let mut key = Key::default();
    // The kernel never cuts short a request this small.
    rustix::io::retry_on_intr(|| getrandom(&mut key, GetRandomFlags::empty()))?;
    match draft(folder, &key)?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => File::open(folder)?.sync_all(),
    }
}
