//! Network namespaces. Each is entered on a thread of its own, so that no caller's thread ever moves.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::fs::{FsWord, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Context, Error, Links, raw};

const NSFS_MAGIC: FsWord = 0x6e73_6673;
const SO_NETNS_COOKIE: i32 = 71;
const OWN: &str = "/proc/thread-self/ns/net";

/// An open namespace, which lasts at least as long as this.
pub struct Namespace {
    file: File,
    id: NamespaceId,
    links: Links,
}

/// Tells a namespace from the others of this boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamespaceId {
    /// Given out again as soon as the namespace has gone.
    pub inode: u64,
    /// Never given out again. Absent before Linux 5.14.
    pub cookie: Option<u64>,
}

impl Namespace {
    /// A new one, with no name.
    pub fn create() -> Result<Self, Error> {
        on_a_thread(|| raw::unshare_network().and_then(|()| Self::entered(File::open(OWN)?)))
            .while_trying_to("make a network namespace")
    }

    /// `None` if there is nothing at `path`, or something other than a network namespace.
    pub fn open(path: &Path) -> Result<Option<Self>, Error> {
        let open = || {
            if rustix::fs::statfs(path)?.f_type != NSFS_MAGIC {
                return Ok(None);
            }
            let file = File::open(path)?;
            on_a_thread(|| match enter(&file) {
                Err(Errno::INVAL) => Ok(None),
                entered => entered.map_err(io::Error::from).and_then(|()| Self::entered(file)).map(Some),
            })
        };
        match open() {
            Err(error) if is_absent(&error) => Ok(None),
            other => other.while_trying_to(format!("enter the network namespace {}", path.display())),
        }
    }

    pub fn id(&self) -> NamespaceId {
        self.id
    }

    /// Whether it is the one that the caller is in.
    pub fn is_own(&self) -> bool {
        fs::metadata(OWN).is_ok_and(|own| own.ino() == self.id.inode)
    }

    pub fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    /// A path by which other processes can open it, while this lives.
    pub fn descriptor_path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// Runs `work` inside, where `/proc/sys/net` is the namespace's own.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        on_a_thread(|| Ok(enter(&self.file).map(|()| work())?)).while_trying_to("enter a network namespace")
    }

    /// Gives it a name, as `ip netns add` does. An empty file at `path` is used.
    pub fn mount(&self, path: &Path) -> Result<(), Error> {
        let bind = || {
            path.parent().map_or(Ok(()), share)?;
            let flags = OFlags::CREATE | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            rustix::fs::open(path, flags, Mode::from_raw_mode(0o444))?;
            io::Result::Ok(mount::mount_bind(format!("/proc/self/fd/{}", self.file.as_raw_fd()), path)?)
        };
        bind().while_trying_to(format!("mount a network namespace at {}", path.display()))
    }

    /// Removes a name, or what is left of one.
    pub fn unmount(path: &Path) -> Result<(), Error> {
        // This fails for a plain file. If it fails otherwise, so does the removal.
        let _ = mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        match fs::remove_file(path) {
            Err(error) if is_absent(&error) => Ok(()),
            other => other.while_trying_to(format!("remove the network namespace {}", path.display())),
        }
    }

    /// Starts `command` inside and in `cgroup`, with the namespace's own `/sys`, and with the first file of
    /// `cover` in place of the second.
    pub fn spawn(
        &self,
        mut command: Command,
        cgroup: &Path,
        cover: Option<(&Path, &Path)>,
    ) -> Result<Child, Error> {
        let procs = File::options().write(true).open(cgroup.join("cgroup.procs"));
        raw::join_before_exec(&mut command, procs.while_trying_to(format!("join {}", cgroup.display()))?);
        self.within(move || {
            let downstream = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
            raw::unshare_mounts()
                .and_then(|()| Ok(mount::mount_change("/", downstream)?))
                .while_trying_to("make a mount namespace")?;
            if let Some((file, covered)) = cover {
                mount::mount_bind(file, covered).while_trying_to(format!("cover {}", covered.display()))?;
            }
            // Where this is forbidden, /sys/class/net merely shows the node's links.
            let _ = mount::mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None);
            command.spawn().while_trying_to(format!("run {}", command.get_program().display()))
        })?
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Called on a thread that is in the namespace of `file`.
    fn entered(file: File) -> io::Result<Self> {
        let links = Links::here()?;
        let id = NamespaceId { inode: file.metadata()?.ino(), cookie: cookie_of(&links).map(u64::from) };
        Ok(Self { file, id, links })
    }
}

/// That of the calling thread's namespace. Absent before Linux 5.14.
pub fn netns_cookie() -> Option<NonZeroU64> {
    cookie_of(&Links::here().ok()?)
}

fn cookie_of(links: &Links) -> Option<NonZeroU64> {
    let mut cookie = [0; 8];
    raw::get_option(links.socket(), libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie).ok()?;
    NonZeroU64::new(u64::from_ne_bytes(cookie))
}

fn enter(file: &File) -> Result<(), Errno> {
    move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        || Errno::from_io_error(error) == Some(Errno::SRCH)
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Makes `folder` a shared mount, under the lock that iproute2 takes for this. If `ip netns` did it later, it
/// would bury our mounts under copies, and their files could not be removed.
fn share(folder: &Path) -> io::Result<()> {
    let shared = || mount::mount_change(folder, MountPropagationFlags::SHARED);
    if shared().is_ok() {
        return Ok(());
    }
    fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let lock = File::open(folder)?;
    // Any user can hold this lock, so after a second we go on without it.
    for _ in (0..200).take_while(|_| lock.try_lock().is_err()) {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    Ok(shared().or_else(|_| mount::mount_bind_recursive(folder, folder).and_then(|()| shared()))?)
}
