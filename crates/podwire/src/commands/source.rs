//! Where `whois` and `flows` get their answers.

use std::path::{Path, PathBuf};

use podwire_api::{Client, ClientError};

const DEFAULT_DATA_DIR: &str = "/var/lib/podwire";

pub(crate) enum Source {
    Agent(Client),
    /// A history with no agent behind it.
    Folder(PathBuf),
}

impl Source {
    pub(crate) fn new(agent: Client, data_dir: Option<&Path>) -> Self {
        data_dir.map_or(Self::Agent(agent), |folder| Self::Folder(folder.to_owned()))
    }

    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }

    /// Needs the runtime.
    pub(crate) fn client(&self) -> anyhow::Result<Client> {
        match self {
            Self::Agent(client) => Ok(client.clone()),
            Self::Folder(folder) => Ok(podwire_agent::open_history(folder)?),
        }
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
