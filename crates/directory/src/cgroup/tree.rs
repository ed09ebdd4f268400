//! Finds the cgroup2 mount, and walks it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Error;

const MOUNTINFO: &str = "/proc/self/mountinfo";
const CGROUP2_SUPER_MAGIC: rustix::fs::FsWord = 0x6367_7270;
/// Where systemd mounts it: alone, or beside the v1 hierarchies.
const USUAL_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// A folder of the cgroup2 file system, with all below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupTree {
    root: PathBuf,
    mount: PathBuf,
}

impl CgroupTree {
    /// The folder `explicit`, or else the cgroup2 mount.
    pub fn find(explicit: Option<&Path>) -> Result<Self, Error> {
        match explicit {
            Some(folder) => Self::at(folder),
            None => {
                let mountinfo = fs::read(MOUNTINFO).map_err(|cause| Error::unreadable(MOUNTINFO, cause))?;
                Self::at(&choose_mount(&mountinfo, is_cgroup2)?)
            }
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where the file system that it is part of is mounted.
    pub fn mount(&self) -> &Path {
        &self.mount
    }

    /// The pid and the cgroup ID of every process. Those outside our pid namespace are left out.
    pub fn processes(&self) -> Vec<(u32, u64)> {
        let mut processes = Vec::new();
        walk(&self.root, |folder, id| {
            // The cgroup may be gone by now, or be a threaded one, which lists no processes.
            let pids = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            let pids = pids.lines().filter_map(|line| line.parse().ok()).filter(|&pid: &u32| pid != 0);
            processes.extend(pids.map(|pid| (pid, id)));
            true
        });
        processes
    }

    /// The path of one of its folders from the mount, which is what runtimes name.
    pub(super) fn path_of(&self, folder: &Path) -> String {
        folder.strip_prefix(&self.mount).unwrap_or(folder).to_string_lossy().into_owned()
    }

    #[cfg(test)]
    pub(super) fn unchecked(root: &str) -> Self {
        Self { root: root.into(), mount: root.into() }
    }

    fn at(folder: &Path) -> Result<Self, Error> {
        let root = folder.canonicalize().map_err(|cause| Error::unreadable(folder, cause))?;
        if !is_cgroup2(&root) {
            let unified = root.join("unified");
            let fix = if is_cgroup2(&unified) {
                format!("use --cgroup {}", unified.display())
            } else {
                "give --cgroup a folder that `findmnt -t cgroup2` lists, or leave it out".to_owned()
            };
            return Err(Error::new(format!("{} is not a cgroup2 folder", folder.display()), fix));
        }
        let mount = root.ancestors().take_while(|folder| is_cgroup2(folder)).last().unwrap_or(&root);
        Ok(Self { mount: mount.to_owned(), root })
    }
}

/// Visits `top` and every folder below it, each before it is listed, and skips what is below a
/// folder for which `visit` returns false. A cgroup's ID is its folder's inode.
pub(super) fn walk(top: &Path, mut visit: impl FnMut(&Path, u64) -> bool) {
    let mut waiting = vec![top.to_owned()];
    while let Some(folder) = waiting.pop() {
        // Cgroups vanish at any time, so an error is the same as an empty folder.
        if fs::symlink_metadata(&folder).is_ok_and(|metadata| visit(&folder, metadata.ino())) {
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            waiting.extend(folders.map(|entry| entry.path()));
        }
    }
}

fn is_cgroup2(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|stat| stat.f_type == CGROUP2_SUPER_MAGIC) && folder.is_dir()
}

/// `is_visible` weeds out mounts that later ones cover.
fn choose_mount(mountinfo: &[u8], is_visible: impl Fn(&Path) -> bool) -> Result<PathBuf, Error> {
    let mounts: Vec<_> = mountinfo.split(|&byte| byte == b'\n').filter_map(Mount::parse).collect();
    let visible = mounts.iter().filter(|mount| mount.kind == b"cgroup2" && is_visible(&mount.point));
    let is_usual = |mount: &Mount| USUAL_MOUNTS.iter().any(|usual| mount.point == Path::new(usual));
    match visible.min_by_key(|mount| (!is_usual(mount), mount.root != b"/")) {
        Some(mount) => Ok(mount.point.clone()),
        None if mounts.iter().any(|mount| mount.kind == b"cgroup") => Err(Error::new(
            "this node has cgroup v1 only, and sockets are traced to their owners through cgroup v2",
            "boot it with systemd.unified_cgroup_hierarchy=1",
        )),
        None => Err(Error::new(
            "no cgroup2 file system is mounted",
            "in a container, mount the node's /sys/fs/cgroup into it; otherwise run \
             `mount -t cgroup2 none /sys/fs/cgroup`",
        )),
    }
}

/// A line of mountinfo, as in proc(5).
struct Mount<'a> {
    root: &'a [u8],
    point: PathBuf,
    kind: &'a [u8],
}

impl<'a> Mount<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').skip(3);
        let (root, point) = (fields.next()?, fields.next()?);
        let kind = fields.skip_while(|field| *field != b"-").nth(1)?;
        Some(Self { root, point: unescape(point), kind })
    }
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(byte));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw\n\
                      37 36 0:33 / /sys/fs/cgroup/cpu rw shared:5 - cgroup cgroup rw,cpu\n";

    fn chosen(mountinfo: &str) -> Result<PathBuf, Error> {
        choose_mount(mountinfo.as_bytes(), |point| !point.starts_with("/covered"))
    }

    #[test]
    fn finds_the_mount_of_a_pure_or_a_hybrid_node() {
        let pure = "30 23 0:26 / /sys/fs/cgroup rw shared:4 master:1 - cgroup2 cgroup2 rw\n";
        assert_eq!(chosen(pure).unwrap(), Path::new("/sys/fs/cgroup"));
        let hybrid = format!("{V1}46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 none rw\n");
        assert_eq!(chosen(&hybrid).unwrap(), Path::new("/sys/fs/cgroup/unified"));
    }

    #[test]
    fn prefers_the_usual_mount_then_a_whole_one_that_is_not_covered() {
        let others = "1 0 0:1 / /covered rw - cgroup2 none rw\n\
                      2 0 0:1 /system.slice /part rw - cgroup2 none rw\n\
                      3 0 0:1 / /my\\040cgroups rw - cgroup2 none rw\n";
        assert_eq!(chosen(others).unwrap(), Path::new("/my cgroups"));
        let with_usual = format!("{others}4 0 0:1 / /sys/fs/cgroup rw - cgroup2 none rw");
        assert_eq!(chosen(&with_usual).unwrap(), Path::new("/sys/fs/cgroup"));
    }

    #[test]
    fn cgroup_v1_only_is_diagnosed_with_its_cure() {
        let error = chosen(V1).unwrap_err();
        assert!(error.problem().contains("cgroup v1 only"), "{error}");
        assert!(error.fix().contains("systemd.unified_cgroup_hierarchy=1"), "{error}");
        assert!(chosen("cut short\n\n").unwrap_err().problem().contains("no cgroup2"));
    }

    #[test]
    fn a_folder_that_is_missing_or_not_cgroup2_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let error = CgroupTree::find(Some(folder.path())).unwrap_err();
        assert_eq!(error.problem(), format!("{} is not a cgroup2 folder", folder.path().display()));
        let error = CgroupTree::find(Some(&folder.path().join("typo"))).unwrap_err();
        assert!(error.problem().contains("typo: No such file"), "{error}");
    }
}
