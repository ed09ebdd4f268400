//! The system calls for which no safe wrapper exists.
#![allow(unsafe_code, reason = "each call says why it is sound")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::UnshareFlags;

pub fn get_option(socket: BorrowedFd<'_>, level: i32, name: i32, value: &mut [u8]) -> io::Result<()> {
    let mut length = libc::socklen_t::try_from(value.len()).map_err(io::Error::other)?;
    // SAFETY: the kernel touches at most `length` bytes, and `value` has that many.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut length)
    })
}

pub(crate) fn switch_on(socket: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<()> {
    let on = 1_i32;
    // SAFETY: the kernel reads the four bytes of `on`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), 4) })
}

/// Fixes how much free memory glibc keeps at the end of each thread's heap, which [`trim_heap`] cannot reach.
/// Left alone, that rises to twice the largest block ever freed.
pub fn limit_heap_slack() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets two numbers, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Gives the heap's free pages back to the kernel. glibc would keep all that a burst once took.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Moves the calling thread to a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Moves the calling thread to a copy of its mount namespace.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: as above.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?)
}

/// Has the child write itself into a `cgroup.procs` before it runs anything.
pub(crate) fn join_before_exec(command: &mut Command, procs: File) {
    let join = move || Ok(rustix::io::write(&procs, b"0").map(drop)?);
    // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(join) };
}

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
