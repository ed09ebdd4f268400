//! Short stable names for owners, which only the holder of the key can match to them.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read, Write};
use std::path::Path;

use podwire_model::{Identity, ParseError};
use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip::SipHasher24;

use crate::Error;

/// Its name in the data folder.
pub const KEY_FILE: &str = "ident.key";
/// The most that every known client keeps.
const LENGTH: usize = 10;
const LETTERS: u64 = 26;
const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";

type Key = [u8; 16];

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
        Self::open(folder)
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

fn read(path: &Path) -> io::Result<Key> {
    // Opening a pipe would wait for a writer.
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() != size_of::<Key>() as u64 {
        return Err(io::Error::other("it is not a file of 16 bytes"));
    }
    let mut key = Key::default();
    File::open(path)?.read_exact(&mut key)?;
    Ok(key)
}

fn create(folder: &Path, path: &Path) -> io::Result<()> {
    let mut key = Key::default();
    // The kernel never cuts short a request this small.
    rustix::io::retry_on_intr(|| getrandom(&mut key, GetRandomFlags::empty()))?;
    // Only its owner can read a temporary file.
    let mut file = tempfile::Builder::new().prefix(".ident.key").tempfile_in(folder)?;
    file.write_all(&key)?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => File::open(folder)?.sync_all(),
    }
}
