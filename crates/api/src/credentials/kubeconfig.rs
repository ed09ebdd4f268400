//! The CA and the user of a kubeconfig's current context.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube_client::config::{self, AuthInfo, Cluster, ExecConfig};
use podwire_tls::Pem;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{ClientAuth, checked_token, problem, read_text, read_token};
use crate::Error;

pub(super) struct Kubeconfig {
    path: PathBuf,
    cluster: Cluster,
    user: AuthInfo,
}

impl Kubeconfig {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(path, &read_text(path)?)
    }

    pub(super) fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let unusable = |cause: &str| problem(format!("cannot use {}: {cause}", path.display()));
        // The parser's message quotes the file, which holds secrets.
        let file: config::Kubeconfig = serde_saphyr::from_str(text).map_err(|error| {
            let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            unusable(&format!("it is not YAML{line} as kubectl writes it; give a kubeconfig"))
        })?;
        let current = file.contexts.into_iter().find(|it| Some(&it.name) == file.current_context.as_ref());
        let context = current.and_then(|it| it.context).ok_or_else(|| {
            unusable("it has no current context; choose one with `kubectl config use-context`")
        })?;
        let cluster = file.clusters.into_iter().find(|it| it.name == context.cluster);
        let user = file.auth_infos.into_iter().find(|it| Some(&it.name) == context.user.as_ref());
        Ok(Self {
            path: path.to_owned(),
            cluster: cluster.and_then(|it| it.cluster).unwrap_or_default(),
            user: user.and_then(|it| it.auth_info).unwrap_or_default(),
        })
    }

    /// Of one that was merged from several files, so that nothing says what a relative path starts from.
    pub(super) fn merged_auth(&self) -> Result<ClientAuth, Error> {
        let command = self.user.exec.as_ref().and_then(|exec| exec.command.as_deref());
        let path = command.filter(|command| command.contains('/')).or(set(self.user.token_file.as_deref()));
        match path.filter(|path| Path::new(path).is_relative()) {
            Some(path) => Err(self.error(format!("{path} is a relative path; write it in full"))),
            None => self.auth(),
        }
    }

    pub(super) fn ca(&self) -> Result<Pem, Error> {
        let Cluster { certificate_authority: file, certificate_authority_data: data, .. } = &self.cluster;
        self.pem("certificate-authority", file.as_deref(), data.as_deref())?
            .ok_or_else(|| self.error("its cluster has no certificate-authority; give --hub-ca"))
    }

    pub(super) fn auth(&self) -> Result<ClientAuth, Error> {
        let user = &self.user;
        if set(user.impersonate.as_deref()).is_some() {
            return Err(self
                .error("its user impersonates another, which a hub cannot do; use that one's own context"));
        }
        let token =
            match (set(user.token_file.as_deref()), set(user.token.as_ref().map(|it| it.expose_secret()))) {
                (Some(file), _) => Some(read_token(&self.beside(file))?),
                (None, token) => token.map(|token| checked_token(token, &self.path)).transpose()?,
            };
        let certificate = self.pem(
            "client-certificate",
            user.client_certificate.as_deref(),
            user.client_certificate_data.as_deref(),
        )?;
        let key_data = user.client_key_data.as_ref().map(|it| it.expose_secret());
        let certificate = certificate.zip(self.pem("client-key", user.client_key.as_deref(), key_data)?);
        match &user.exec {
            Some(plugin) if token.is_none() && certificate.is_none() => self.run_plugin(plugin),
            _ => Ok(ClientAuth { token, certificate }),
        }
    }

    /// A plugin may wait for its user to log in, so it has no deadline.
    fn run_plugin(&self, plugin: &ExecConfig) -> Result<ClientAuth, Error> {
        let command = set(plugin.command.as_deref()).ok_or_else(|| self.error("its exec has no command"))?;
        let failed = |cause: &dyn Display| self.error(format!("its plugin {command}: {cause}"));
        let program = if command.contains('/') { self.beside(command) } else { command.into() };
        let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        let output = Command::new(program)
            .args(plugin.args.iter().flatten())
            .envs(
                plugin
                    .env
                    .iter()
                    .flatten()
                    .filter_map(|variable| variable.get("name").zip(variable.get("value"))),
            )
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stderr(Stdio::inherit())
            .output()
            .map_err(|cause| failed(&cause))?;
        if !output.status.success() {
            return Err(failed(&output.status));
        }
        let reply: Value = serde_json::from_slice(&output.stdout).map_err(|cause| failed(&cause))?;
        let given = |key: &str| set(reply["status"][key].as_str());
        let pem = |key| given(key).map(|pem| Pem::new(format!("{key} of {command}"), pem.as_bytes()));
        let token = given("token").map(|token| checked_token(token, &self.path)).transpose()?;
        Ok(ClientAuth { token, certificate: pem("clientCertificateData").zip(pem("clientKeyData")) })
    }

    fn pem(&self, key: &str, file: Option<&str>, data: Option<&str>) -> Result<Option<Pem>, Error> {
        let Some(data) = set(data) else {
            return Ok(set(file).map(|file| Pem::read(&self.beside(file))).transpose()?);
        };
        let decoded = STANDARD.decode(data.split_whitespace().collect::<String>());
        let decoded = decoded.map_err(|_| self.error(format!("{key}-data is not base64")))?;
        Ok(Some(Pem::new(format!("{key}-data in {}", self.path.display()), &decoded)))
    }

    fn beside(&self, file: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new(".")).join(file)
    }

    fn error(&self, cause: impl Display) -> Error {
        problem(format!("cannot use {}: {cause}", self.path.display()))
    }
}

/// To kubectl, an empty value is none.
fn set(value: Option<&str>) -> Option<&str> {
    value.filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_file_never_runs_a_relative_path_or_drops_an_impersonation() {
        for (user, cause) in [
            (
                json!({"exec": {"apiVersion": "v1", "command": "./bin/login"}}),
                "./bin/login is a relative path",
            ),
            (json!({"token": "secret", "as": "reader"}), "impersonates"),
        ] {
            let kubeconfig = Kubeconfig {
                path: "merged".into(),
                cluster: Cluster::default(),
                user: serde_json::from_value(user).unwrap(),
            };
            let error = kubeconfig.merged_auth().err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
