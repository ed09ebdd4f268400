//! Where the lab's programs are: first among those that `scripts/setup.sh` unpacked, then on the machine.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Must;

const PROGRAM_DIRS: [&str; 6] = ["usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin"];
const CNI_DIRS: [&str; 3] = ["usr/lib/cni", "usr/libexec/cni", "opt/cni/bin"];

pub(crate) fn find(program: &str) -> Option<PathBuf> {
    search(&PROGRAM_DIRS).map(|dir| dir.join(program)).find(|path| path.is_file())
}

pub(crate) fn cni_plugins() -> Option<PathBuf> {
    search(&CNI_DIRS).find(|dir| dir.join("bridge").is_file())
}

/// A command that runs `script` with none of the caller's environment, such as proxies or `PODWIRE_*`.
pub(crate) fn script(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "lab"]).env_clear().env("PATH", search_path());
    command.envs(env::var_os("RUST_BACKTRACE").map(|value| ("RUST_BACKTRACE", value)));
    command
}

/// The setting with which the programs of packages unpacked in `root` find their libraries, if they see it at `seen_at`.
pub(crate) fn library_path(root: &Path, seen_at: &Path) -> String {
    let below = |folder: &'static str| {
        let entries = root.join(folder).read_dir().into_iter().flatten().flatten();
        entries.map(move |entry| Path::new(folder).join(entry.file_name()))
    };
    let libraries =
        below("usr/lib").chain(below("lib")).chain(["usr/lib".into()]).map(|dir| seen_at.join(dir));
    format!("LD_LIBRARY_PATH={}", env::join_paths(libraries).must("list the unpacked libraries").display())
}

fn search_path() -> OsString {
    env::join_paths(search(&PROGRAM_DIRS).filter(|dir| dir.is_dir())).must("put its tools on the PATH")
}

fn search(dirs: &[&str]) -> impl Iterator<Item = PathBuf> {
    let roots = unpacked().into_iter().chain([PathBuf::from("/")]);
    roots.flat_map(move |root| dirs.iter().map(move |dir| root.join(dir)))
}

pub(crate) fn unpacked() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("PODWIRE_LAB_TOOLS").or_else(|| Some(cache()?.join("podwire/tools")))
}
