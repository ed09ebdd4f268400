//! Keeps the hooks on system calls attached, clear of a load balancer's.
//!
//! Cilium detaches whatever it finds on these hooks of the root cgroup, and does not start if it cannot.
//! So they go on each cgroup just below the root, where they also run before its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::Ebpf;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::Error;
use crate::load::{self, Link};
use crate::worker::{Waiter, Worker};

/// A node has a dozen, or two for each LXC container.
const MAX_CGROUPS: usize = 512;
/// How long our program can hide one that was attached above it exclusively.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How soon a hook that was refused is tried again, and a root that cannot be watched is listed.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

struct Hook {
    program: &'static str,
    /// In `enum bpf_attach_type`.
    attach_type: u32,
    /// What is lost without it.
    cost: &'static str,
}

const NO_DIALLED: &str = "an address that is rewritten at connect() or sendmsg() is recorded as its backend";
const NO_WORKER: &str = "an accepted connection has its listener's process";
const HOOKS: [Hook; 7] = [
    Hook { program: "pw_release", attach_type: 34, cost: "some connections end later than their sockets" },
    Hook { program: "pw_connect4", attach_type: 10, cost: NO_DIALLED },
    Hook { program: "pw_connect6", attach_type: 11, cost: NO_DIALLED },
    Hook { program: "pw_sendmsg4", attach_type: 14, cost: NO_DIALLED },
    Hook { program: "pw_sendmsg6", attach_type: 15, cost: NO_DIALLED },
    Hook { program: "pw_getpeername4", attach_type: 29, cost: NO_WORKER },
    Hook { program: "pw_getpeername6", attach_type: 30, cost: NO_WORKER },
];

/// A hook that is not attached everywhere.
#[derive(Clone, Debug)]
pub struct MissingHook {
    pub problem: String,
    /// What is lost without it.
    pub cost: &'static str,
}

pub(crate) struct Hooks {
    missing: Arc<Mutex<Vec<MissingHook>>>,
    _worker: Worker,
}

impl Hooks {
    /// `root` is `mount`, or a cgroup below it.
    pub(crate) fn attach(programs: Arc<Mutex<Ebpf>>, root: &Path, mount: &Path) -> Result<Self, Error> {
        let above = root.ancestors().skip(usize::from(root != mount)).take_while(|it| it.starts_with(mount));
        let watch = |inotify: &OwnedFd| {
            inotify::add_watch(inotify, root, WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::ONLYDIR)
                .is_ok()
        };
        let unloaded = HOOKS.map(|hook| load::load(&mut programs.lock(), hook.program).err());
        let mut attacher = Attacher {
            programs,
            root: root.to_owned(),
            is_mount: root == mount,
            above: above.filter_map(|folder| File::open(folder).ok()).collect(),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().filter(watch),
            unloaded,
            are_taken: Default::default(),
            links: BTreeMap::new(),
            missing: Arc::default(),
        };
        attacher.are_taken = attacher.taken_above();
        attacher.attach_all();
        let missing = attacher.missing.clone();
        let worker = Worker::spawn("podwire-hooks", |waiter| attacher.run(waiter));
        Ok(Self { missing, _worker: worker.map_err(|error| Error::new("start the hooks' thread", &error))? })
    }

    pub(crate) fn missing(&self) -> Vec<MissingHook> {
        self.missing.lock().clone()
    }
}

struct Attacher {
    programs: Arc<Mutex<Ebpf>>,
    root: PathBuf,
    is_mount: bool,
    /// The cgroups above those that we attach to.
    above: Vec<File>,
    inotify: Option<OwnedFd>,
    unloaded: [Option<Error>; HOOKS.len()],
    are_taken: [bool; HOOKS.len()],
    /// By the cgroup's ID.
    links: BTreeMap<u64, [Option<Link>; HOOKS.len()]>,
    missing: Arc<Mutex<Vec<MissingHook>>>,
}

impl Attacher {
    fn run(mut self, waiter: &Waiter) {
        let mut tried_at = Instant::now();
        while waiter.wait(self.inotify.as_ref().map(AsFd::as_fd), CHECK_INTERVAL) {
            let were_taken = self.are_taken;
            self.are_taken = self.taken_above();
            let is_unsure = self.inotify.is_none() || !self.missing.lock().is_empty();
            if self.cgroups_changed()
                || were_taken != self.are_taken
                || is_unsure && tried_at.elapsed() > RETRY_INTERVAL
            {
                self.attach_all();
                tried_at = Instant::now();
            }
        }
    }

    fn cgroups_changed(&self) -> bool {
        let mut events = [MaybeUninit::<u8>::uninit(); 4096];
        self.inotify.as_ref().is_some_and(|inotify| rustix::io::read(inotify, &mut events).is_ok())
    }

    /// The kernel runs a program that was attached exclusively only for cgroups that have none of their own.
    fn taken_above(&self) -> [bool; HOOKS.len()] {
        HOOKS.map(|hook| {
            self.above.iter().any(|cgroup| is_exclusive(cgroup, hook.attach_type).unwrap_or(false))
        })
    }

    /// The oldest first.
    fn cgroups(&self) -> BTreeMap<u64, PathBuf> {
        if !self.is_mount {
            return BTreeMap::from([(0, self.root.clone())]);
        }
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| (entry.ino(), entry.path())).collect()
    }

    fn attach_all(&mut self) {
        let (cgroups, mut missing) = (self.cgroups(), Vec::new());
        self.links.retain(|id, _| cgroups.contains_key(id));
        for (index, hook) in HOOKS.iter().enumerate() {
            let mut problem = self.unloaded[index].as_ref().map(ToString::to_string);
            if self.are_taken[index] {
                let name = hook.program.trim_start_matches("pw_");
                problem = Some(format!("another program has the hook {name} to itself"));
            }
            let is_wanted = problem.is_none();
            for (id, folder) in cgroups.iter().take(MAX_CGROUPS) {
                let link = &mut self.links.entry(*id).or_default()[index];
                if !is_wanted {
                    *link = None;
                } else if link.is_none() {
                    match load::attach(&mut self.programs.lock(), hook.program, folder) {
                        Ok(made) => *link = Some(made),
                        Err(error) if folder.exists() => problem = Some(error.to_string()),
                        Err(_) => {}
                    }
                }
            }
            if cgroups.len() > MAX_CGROUPS {
                problem = Some(format!(
                    "{} has more than {MAX_CGROUPS} cgroups just below it",
                    self.root.display()
                ));
            }
            missing.extend(problem.map(|problem| MissingHook { problem, cost: hook.cost }));
        }
        *self.missing.lock() = missing;
    }
}

/// Whether the cgroup has a program on this hook that was attached without `BPF_F_ALLOW_MULTI`.
#[expect(unsafe_code, reason = "aya does not return the flags of a query")]
fn is_exclusive(cgroup: &File, attach_type: u32) -> io::Result<bool> {
    const PROG_QUERY: libc::c_int = 16;
    const ALLOW_MULTI: u32 = 2;
    const FLAGS: usize = 3;
    const COUNT: usize = 6;
    // The kernel's `bpf_attr.query`, with room for the fields that newer kernels fill in.
    let mut query = [0_u32; 32];
    query[..2].copy_from_slice(&[cgroup.as_raw_fd().cast_unsigned(), attach_type]);
    // SAFETY: every pointer in the request is null, and the kernel writes only within the request.
    if unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, query.as_mut_ptr(), size_of_val(&query)) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(query[COUNT] > 0 && query[FLAGS] & ALLOW_MULTI == 0)
}
