//! The socket's file: made private, never taken from a live agent, and removed at the end.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Error;

const BACKLOG: i32 = 128;

/// Removes the file when dropped, unless another has taken its place.
#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    inode: (u64, u64),
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if inode(&self.path).is_ok_and(|inode| inode == self.inode)
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!(path = ?self.path, %error, "cannot remove the API's socket");
        }
    }
}

pub(super) fn listen(path: &Path) -> Result<(UnixListener, SocketFile), Error> {
    let failed = |cause| Error::Io { path: path.to_owned(), cause };
    let address = SocketAddrUnix::new(path).ok().filter(|_| path.as_os_str().len() <= 107);
    let address = address.ok_or_else(|| Error::TooLong(path.to_owned()))?;
    make_folder(path).map_err(failed)?;
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => return Err(Error::NotASocket(path.to_owned())),
        Ok(_) if is_live(&address).map_err(failed)? => return Err(Error::InUse(path.to_owned())),
        Ok(_) => fs::remove_file(path).map_err(failed)?,
        Err(_) => {}
    }
    let listener = bind_private(&address).map_err(|errno| match errno {
        Errno::ADDRINUSE => Error::InUse(path.to_owned()),
        other => failed(other.into()),
    })?;
    Ok((listener, SocketFile { path: path.to_owned(), inode: inode(path).map_err(failed)? }))
}

/// A folder that exists is the operator's, and keeps its mode.
fn make_folder(socket: &Path) -> io::Result<()> {
    let Some(folder) = socket.parent().filter(|folder| !folder.as_os_str().is_empty()) else { return Ok(()) };
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let mode = Mode::from_raw_mode(fs::metadata(folder)?.mode());
    if mode.intersects(Mode::WGRP | Mode::WOTH) && !mode.contains(Mode::SVTX) {
        tracing::warn!(?folder, "other users can replace the API's socket; chmod go-w its folder");
    }
    Ok(())
}

fn is_live(address: &SocketAddrUnix) -> io::Result<bool> {
    match net::connect(new_socket()?, address) {
        // A full backlog has a listener behind it.
        Ok(()) | Err(Errno::AGAIN) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(other) => Err(other.into()),
    }
}

/// Linux gives the file the mode that the socket had before `bind`, so it is never open to others,
/// and the umask, which all threads share, stays as it is.
fn bind_private(address: &SocketAddrUnix) -> Result<UnixListener, Errno> {
    let socket = new_socket()?;
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

fn new_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

fn inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|found| (found.dev(), found.ino()))
}
