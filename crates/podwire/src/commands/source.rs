//! Where the commands get their answers.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use podwire_api::{Client, ClientError, Credentials, HubUrl, Kubectl, SourceKind};

use crate::args::{Cli, DEFAULT_DATA_DIR, HubAccess};

pub(crate) enum Source {
    Agent(Client),
    Hub(Client),
    ClickHouse(Client),
    Bucket(Client),
    /// A history with no agent behind it.
    Folder(PathBuf),
}

impl Source {
    /// A flag beats `PODWIRE_HUB`, which an agent's own container has too.
    pub(crate) fn choose(cli: &Cli, access: &HubAccess, data_dir: Option<&Path>) -> anyhow::Result<Self> {
        let is_local = data_dir.is_some() || cli.socket.is_some();
        ensure!(access.hub.is_none() || !is_local, "--hub cannot go with --socket or --data-dir: choose one");
        let is_named = is_local || access.hub.is_some();
        ensure!(
            access.context.is_none() || !is_named,
            "--context cannot go with --hub, --socket or --data-dir: choose one"
        );
        if !is_named && (access.context.is_some() || is_kubectl_plugin()) {
            let kubectl = Kubectl { kubeconfig: access.kubeconfig.clone(), context: access.context.clone() };
            return Ok(Self::Hub(Client::of_cluster(&kubectl, &credentials(access))?));
        }
        let url = match &access.hub {
            None if !is_local => hub_from_environment()?,
            given => given.clone(),
        };
        if let Some(url) = url {
            return Ok(Self::Hub(Client::of_hub(url, &credentials(access))?));
        }
        let HubAccess { hub: _, context: _, kubeconfig, hub_ca, hub_token_file, hub_cert, hub_key } = access;
        ensure!(
            [kubeconfig, hub_ca, hub_token_file, hub_cert, hub_key].iter().all(|flag| flag.is_none()),
            "--kubeconfig and the --hub-… flags are for asking a hub: add --hub URL, or --context NAME"
        );
        Ok(data_dir
            .map_or_else(|| Self::Agent(Client::new(cli.socket())), |dir| Self::Folder(dir.to_owned())))
    }

    pub(crate) fn kind(&self) -> SourceKind {
        match self {
            Self::Agent(_) => SourceKind::Agent,
            Self::Hub(_) => SourceKind::Hub,
            Self::ClickHouse(_) => SourceKind::ClickHouse,
            Self::Bucket(_) => SourceKind::Bucket,
            Self::Folder(_) => SourceKind::Folder,
        }
    }

    pub(crate) fn has_only_the_past(&self) -> bool {
        !self.kind().is_live()
    }

    /// Needs the runtime.
    pub(crate) fn client(&self) -> anyhow::Result<Client> {
        match self {
            Self::Agent(client) | Self::Hub(client) | Self::ClickHouse(client) | Self::Bucket(client) => {
                Ok(client.clone())
            }
            Self::Folder(folder) => Ok(podwire_agent::open_history(folder)?),
        }
    }
}

fn is_kubectl_plugin() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubectl-podwire"))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// An agent's list of replicas will do, since any of them gives the same answer.
fn hub_from_environment() -> anyhow::Result<Option<HubUrl>> {
    let first = |list: PathBuf| list.to_string_lossy().split(',').next().unwrap_or_default().parse();
    variable("PODWIRE_HUB").map(first).transpose().context("PODWIRE_HUB")
}

fn credentials(access: &HubAccess) -> Credentials {
    let of_kubectl = || {
        let in_home = variable("HOME").map(|home| home.join(".kube/config"));
        let listed = variable("KUBECONFIG").map(|list| std::env::split_paths(&list).collect());
        listed.unwrap_or_else(|| Vec::from_iter(in_home)).into_iter().find(|path| path.exists())
    };
    // A user who names a credential must not be taken for the one in the environment.
    let names_a_proof =
        access.hub_token_file.is_some() || access.hub_cert.is_some() || access.kubeconfig.is_some();
    let credential =
        |flag: &Option<PathBuf>, name| flag.clone().or_else(|| variable(name).filter(|_| !names_a_proof));
    Credentials {
        ca: access.hub_ca.clone().or_else(|| variable("PODWIRE_HUB_CA")),
        token_file: credential(&access.hub_token_file, "PODWIRE_HUB_TOKEN_FILE"),
        cert: credential(&access.hub_cert, "PODWIRE_HUB_CERT"),
        key: credential(&access.hub_key, "PODWIRE_HUB_KEY"),
        kubeconfig: access.kubeconfig.clone().or_else(|| variable("PODWIRE_KUBECONFIG")).or_else(of_kubectl),
    }
}

/// An agent that is down has still left its history.
pub(crate) fn suggest_folder(error: anyhow::Error) -> anyhow::Error {
    suggest(error, Path::new(DEFAULT_DATA_DIR))
}

fn suggest(error: anyhow::Error, folder: &Path) -> anyhow::Error {
    match error.downcast_ref() {
        Some(ClientError::NoAgent(_) | ClientError::Silent(_)) if folder.is_dir() => {
            anyhow::anyhow!("{error}; --data-dir {} reads the history without it", folder.display())
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_that_exists_is_suggested() {
        let folder = tempfile::tempdir().unwrap();
        let message =
            |folder: &Path| suggest(ClientError::NoAgent("a.sock".into()).into(), folder).to_string();
        assert!(message(folder.path()).contains("--data-dir"));
        assert!(!message(&folder.path().join("absent")).contains("--data-dir"));
    }
}
