//! The runtime: its settings, and what its operations share.

mod attach;
mod check;
mod collect;
mod detach;
mod leaks;
mod list;
mod plugins;
mod ports;
mod restore;
mod run;
mod scrub;
mod suspects;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use podwire_kernel::Namespace;

pub use self::collect::Collected;
use self::plugins::Plugins;
pub use self::run::Running;
use crate::error::Kernel;
use crate::files::{Access, Lock};
use crate::journal::Record;
use crate::remains::reservations::Reservations;
use crate::spec::names;
use crate::spec::network::Folder;
use crate::state::{self, StateDir, Workload};
use crate::{Error, ErrorKind, Result};

const NETNS_DIR: &str = "/run/netns";
/// An operation waits for another as long as this many plugins may take.
const PATIENCE: u32 = 10;

/// Where a [`Runtime`] finds things.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The networks' files. By default `/etc/cni/net.d`.
    pub conf_dir: PathBuf,
    /// The plugins' folders. By default `CNI_PATH`, or else `/opt/cni/bin`, `/usr/lib/cni` and `/usr/libexec/cni`.
    pub plugin_dirs: Vec<PathBuf>,
    /// The journals. By default `/var/lib/podwire/net`. It must outlast a reboot.
    pub state_dir: PathBuf,
    /// How long one call of one plugin may take. By default 30 s.
    pub timeout: Duration,
}

/// Attaches and detaches workloads.
#[derive(Clone)]
pub struct Runtime {
    config: Config,
    state: StateDir,
    plugins: Plugins,
    warn: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Default for Config {
    fn default() -> Self {
        let path = std::env::var_os("CNI_PATH").filter(|path| !path.is_empty());
        let path = path.unwrap_or_else(|| "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni".into());
        Self {
            conf_dir: "/etc/cni/net.d".into(),
            plugin_dirs: std::env::split_paths(&path).collect(),
            state_dir: "/var/lib/podwire/net".into(),
            timeout: Duration::from_secs(30),
        }
    }
}

impl Runtime {
    /// Touches nothing yet.
    pub fn new(mut config: Config) -> Self {
        // The journal keeps them for a process with another working folder.
        config.plugin_dirs =
            config.plugin_dirs.iter().filter_map(|folder| std::path::absolute(folder).ok()).collect();
        let state = StateDir(config.state_dir.clone());
        Self { plugins: Plugins::new(&config, state.clone()), state, config, warn: Arc::new(|_| {}) }
    }

    /// Has `warn` told what went wrong without failing the call: a broken file, a retry, a fallback.
    #[must_use]
    pub fn on_warning(self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { warn: Arc::new(warn), ..self }
    }

    /// A folder whose files change whenever [`Runtime::recorded`] has other attachments to show. It may not exist yet.
    ///
    /// For podwire's own agent: it may change in any release.
    #[doc(hidden)]
    pub fn watched_folder(&self) -> PathBuf {
        self.state.journals()
    }

    fn warn(&self, message: impl fmt::Display) {
        (self.warn)(&message.to_string());
    }

    fn patience(&self) -> Duration {
        self.config.timeout.saturating_mul(PATIENCE)
    }

    /// Operations share this, and `gc` has it alone.
    fn turn(&self, access: Access) -> Result<Lock> {
        self.state.lock("gc.lock", access, self.patience())
    }

    fn open(&self, id: &str) -> Result<Workload> {
        names::check_id(id)?;
        self.state.open(id, self.patience(), self.config.timeout)?.ok_or_else(|| {
            let message = format!(
                "another operation on {id} has not ended within {:?}; `lslocks` names it",
                self.patience()
            );
            Error::new(ErrorKind::Timeout, message)
        })
    }

    fn folder(&self) -> Result<Folder> {
        Folder::read(&self.config.conf_dir)
    }

    /// The folders of `host-local` in the usual place, and those that today's files name.
    fn reservation_folders(&self) -> Result<BTreeSet<PathBuf>> {
        let usual = Reservations::usual_folders()?.into_iter();
        Ok(usual.chain(self.folder()?.networks().flat_map(Reservations::folders_of)).collect())
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Runtime").field("config", &self.config).finish_non_exhaustive()
    }
}

fn is_of_this_boot(record: &Record) -> Result<bool> {
    let boot = state::boot()?;
    Ok(record.header.as_ref().is_some_and(|header| header.boot == boot))
}

/// The workload's namespace, if its path still leads to that very one.
fn namespace_of(record: &Record) -> Result<Option<Namespace>> {
    let Some(header) = record.header.as_ref().filter(|_| is_of_this_boot(record).unwrap_or(true)) else {
        return Ok(None);
    };
    Ok(Namespace::open(&header.netns).kernel()?.filter(|namespace| namespace.id() == header.namespace()))
}

/// The alias of `lo` in a namespace that we made, which says so even if its journal is lost.
fn makers_mark(id: &str) -> String {
    format!("podwire {id}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runtime() -> (tempfile::TempDir, Runtime) {
        let folder = tempfile::tempdir().unwrap();
        let (state_dir, timeout) = (folder.path().to_owned(), Duration::from_millis(5));
        (folder, Runtime::new(Config { state_dir, timeout, ..Config::default() }))
    }

    #[test]
    fn a_command_waits_ten_times_the_timeout_for_another_or_for_gc() {
        let (_folder, runtime) = runtime();
        let _held = (runtime.open("a").unwrap(), runtime.turn(Access::Exclusive).unwrap());
        for error in [runtime.open("a").err().unwrap(), runtime.turn(Access::Shared).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert!(error.to_string().contains(" 50ms; `lslocks` names it"), "{error}");
        }
    }

    #[test]
    fn a_journal_past_the_limit_is_an_error() {
        let (_folder, runtime) = runtime();
        let journal = crate::files::create(&runtime.watched_folder().join("a.jsonl")).unwrap();
        journal.set_len((64 << 20) + 1).unwrap();
        let error = runtime.open("a").err().unwrap().to_string();
        assert!(error.contains("a.jsonl") && error.contains("larger than 65536 KiB"), "{error}");
    }
}
