//! Other runtimes, as `scripts/setup-engines.sh` fetched them: Docker, Podman, Nomad and cnitool.

use std::path::PathBuf;

use crate::requirements::require;
use crate::tools;

/// The folder of the reference CNI plugins. Returns `None`, having reported a [`skip`](crate::skip), without one.
#[track_caller]
pub fn cni_plugins() -> Option<PathBuf> {
    let folder = tools::cni_plugins();
    require(folder.is_some(), "it needs the CNI plugins: run scripts/setup.sh lab");
    folder
}

/// One of `dockerd`, `docker`, `podman`, `conmon`, `nomad` and `cnitool`, or `None` after a [`skip`](crate::skip).
/// The machine's own are never used.
#[track_caller]
pub fn engine(program: &str) -> Option<PathBuf> {
    let folders = ["engines/usr/bin", "engines/usr/sbin", "nomad/bin"];
    let paths = tools::unpacked()
        .into_iter()
        .flat_map(|tools| folders.map(|folder| tools.join(folder).join(program)));
    let found = paths.into_iter().find(|path| path.is_file());
    require(found.is_some(), &format!("it needs {program}: run scripts/setup-engines.sh"));
    found
}
