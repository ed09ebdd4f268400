//! Other projects' programs that set-up cannot fetch, from the folder in `PLATFORMS`.

use std::path::PathBuf;

use crate::requirements::report_skip;

const VARIABLE: &str = "PLATFORMS";

/// Whether a test of `programs` is to run. Nothing installs them, so without `PLATFORMS` it is not, even in CI.
/// With it, a missing program fails the test.
#[must_use]
#[track_caller]
pub fn platform_programs(programs: &[&str]) -> bool {
    let Some(folder) = named_folder() else {
        report_skip(&format!("{VARIABLE} names no folder with {}", programs.join(" and ")));
        return false;
    };
    assert!(folder.is_absolute(), "{VARIABLE}={} must be an absolute path", folder.display());
    for name in programs {
        assert!(folder.join(name).is_file(), "{VARIABLE}={} has no {name}: put it there", folder.display());
    }
    true
}

#[track_caller]
pub(crate) fn folder() -> PathBuf {
    named_folder().expect("PLATFORMS is not set: ask `platform_programs` first")
}

#[track_caller]
pub(crate) fn program(name: &str) -> PathBuf {
    folder().join(name)
}

fn named_folder() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}
