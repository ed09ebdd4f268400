//! One command for one plugin: its variables, its request and its answer.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Map, Value};

use super::json;
use super::network::Plugin;
use super::version::Version;
use crate::error::listed;
use crate::process::{self, Finished, excerpt};
use crate::{Error, ErrorKind, Result};

/// For each of a plugin's two streams.
const MAX_OUTPUT: usize = 4 << 20;

/// The `CNI_*` variables, less the path. What does not apply is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Variables {
    pub(crate) command: String,
    pub(crate) id: String,
    pub(crate) ifname: String,
    pub(crate) netns: PathBuf,
    pub(crate) args: String,
}

impl Variables {
    pub(crate) fn of(command: &str) -> Self {
        Self { command: command.to_owned(), ..Self::default() }
    }

    /// Plugins refuse keys that they do not know, unless they are told not to.
    pub(crate) fn join_args(args: &[(String, String)]) -> String {
        let pairs = args
            .iter()
            .filter(|(key, _)| key != "IgnoreUnknown")
            .map(|(key, value)| format!(";{key}={value}"));
        format!("IgnoreUnknown=1{}", pairs.collect::<String>())
    }
}

/// The plugin's object, with what the runtime has to add and without what only the runtime may set.
pub(crate) fn request(
    plugin: &Plugin,
    network: &str,
    version: Version,
    mut more: Map<String, Value>,
) -> String {
    more.insert("name".into(), network.into());
    more.insert("cniVersion".into(), version.to_string().into());
    let is_kept = |key: &str| !more.contains_key(key) && !matches!(key, "capabilities" | "prevResult");
    let kept = json::members(&plugin.text).into_iter().filter(|(key, _)| is_kept(key));
    let kept: Vec<_> = kept.map(|(key, raw)| format!("{}:{raw}", Value::String(key))).collect();
    let added = more.iter().map(|(key, value)| format!("{}:{value}", Value::from(key.as_str())));
    format!("{{{}}}", kept.into_iter().chain(added).collect::<Vec<_>>().join(","))
}

pub(crate) fn find(kind: &str, folders: &[PathBuf]) -> Result<PathBuf> {
    let mut candidates = folders.iter().map(|folder| folder.join(kind));
    candidates.clone().find(|path| process::is_executable(path)).ok_or_else(|| {
        let message = match candidates.find(|path| path.is_file()) {
            Some(path) => format!("the plugin {} is not executable; `chmod +x` it", path.display()),
            None => format!(
                "the plugin {kind} is in none of {}; install it, or name its folder with --cni-path or CNI_PATH",
                listed(folders.iter().map(|folder| folder.display()))
            ),
        };
        Error::new(ErrorKind::NotFound, message)
    })
}

/// Returns what the plugin printed, if it succeeded.
pub(crate) fn execute(
    program: &Path,
    folders: &[PathBuf],
    variables: &Variables,
    request: File,
    deadline: Duration,
) -> Result<Vec<u8>> {
    let mut command = Command::new(program);
    command
        .env("CNI_COMMAND", &variables.command)
        .env("CNI_CONTAINERID", &variables.id)
        .env("CNI_IFNAME", &variables.ifname)
        .env("CNI_NETNS", &variables.netns)
        .env("CNI_ARGS", &variables.args)
        .env("CNI_PATH", std::env::join_paths(folders).unwrap_or_default());
    let finished = process::run(command, request, deadline, MAX_OUTPUT)?;
    if finished.status.success() { Ok(finished.stdout) } else { Err(failure(&finished)) }
}

pub(super) fn failure(Finished { status, stdout, stderr }: &Finished) -> Error {
    let document: Value = serde_json::from_slice(stdout).unwrap_or_default();
    let text =
        |key| document[key].as_str().map(|text| excerpt(text.as_bytes())).filter(|text| !text.is_empty());
    let said: Vec<_> = [text("msg"), text("details")].into_iter().flatten().collect();
    let code = document["code"].as_u64().and_then(|code| u32::try_from(code).ok());
    let message = if said.is_empty() {
        let printed = [stdout, stderr].map(|output| excerpt(output)).join(" ");
        format!(
            "{} ({status})",
            Some(printed.trim()).filter(|text| !text.is_empty()).unwrap_or("failed without a word")
        )
    } else {
        said.join(": ")
    };
    let error = Error::new(ErrorKind::Plugin, message);
    code.into_iter().fold(error, Error::with_code)
}
