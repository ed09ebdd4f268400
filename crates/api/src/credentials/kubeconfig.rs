//! The authority and the user of a kubeconfig's current context.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use podwire_tls::Pem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Proof, checked_token, problem, read_text, read_token};
use crate::Error;

pub(super) struct Kubeconfig {
    path: PathBuf,
    cluster: Value,
    user: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plugin {
    api_version: String,
    command: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

impl Kubeconfig {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(path, &read_text(path)?)
    }

    pub(super) fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let unusable = |cause: &str| problem(format!("cannot use {}: {cause}", path.display()));
        // The parser's message quotes the file, which holds secrets.
        let file: Value = serde_saphyr::from_str(text).map_err(|error| {
            let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            unusable(&format!("it is not YAML{line}; give a kubeconfig"))
        })?;
        let named = |kind: &str, name: &Value| {
            let all = file[format!("{kind}s")].as_array()?;
            all.iter().find(|each| each["name"] == *name).map(|found| found[kind].clone())
        };
        let context = named("context", &file["current-context"]).ok_or_else(|| {
            unusable("it has no current context; choose one with `kubectl config use-context`")
        })?;
        let part = |kind| named(kind, &context[kind]).unwrap_or_default();
        Ok(Self { path: path.to_owned(), cluster: part("cluster"), user: part("user") })
    }

    /// Of one that was merged from several files, so that nothing says what a relative path starts from.
    pub(super) fn merged_proof(&self) -> Result<Proof, Error> {
        let command = text(&self.user["exec"], "command").filter(|command| command.contains('/'));
        match command.or(text(&self.user, "tokenFile")).filter(|path| Path::new(path).is_relative()) {
            Some(path) => Err(self.error(format!("{path} is a relative path; write it in full"))),
            None => self.proof(),
        }
    }

    pub(super) fn ca(&self) -> Result<Pem, Error> {
        self.pem(&self.cluster, "certificate-authority")?
            .ok_or_else(|| self.error("its cluster has no certificate-authority; give --hub-ca"))
    }

    pub(super) fn proof(&self) -> Result<Proof, Error> {
        if text(&self.user, "as").is_some() {
            return Err(self
                .error("its user impersonates another, which a hub cannot do; use that one's own context"));
        }
        let token = match (text(&self.user, "tokenFile"), text(&self.user, "token")) {
            (Some(file), _) => Some(read_token(&self.beside(file))?),
            (None, token) => token.map(|token| checked_token(token, &self.path)).transpose()?,
        };
        let certificate =
            self.pem(&self.user, "client-certificate")?.zip(self.pem(&self.user, "client-key")?);
        if token.is_none() && certificate.is_none() && self.user["exec"].is_object() {
            return self.run_plugin();
        }
        Ok(Proof { token, certificate })
    }

    /// A plugin may wait for its user to log in, so it has no deadline.
    fn run_plugin(&self) -> Result<Proof, Error> {
        let plugin = Plugin::deserialize(&self.user["exec"]).map_err(|e| self.error(format!("exec: {e}")))?;
        let failed = |cause: &dyn Display| self.error(format!("its plugin {}: {cause}", plugin.command));
        let program = if plugin.command.contains('/') {
            self.beside(&plugin.command)
        } else {
            (&plugin.command).into()
        };
        let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        let output = Command::new(program)
            .args(plugin.args.iter().flatten())
            .envs(plugin.env.iter().flatten().map(|variable| (&variable.name, &variable.value)))
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stderr(Stdio::inherit())
            .output()
            .map_err(|cause| failed(&cause))?;
        if !output.status.success() {
            return Err(failed(&output.status));
        }
        let reply: Value = serde_json::from_slice(&output.stdout).map_err(|cause| failed(&cause))?;
        let given = |key| text(&reply["status"], key);
        let pem =
            |key| given(key).map(|pem| Pem::new(format!("{key} of {}", plugin.command), pem.as_bytes()));
        let token = given("token").map(|token| checked_token(token, &self.path)).transpose()?;
        Ok(Proof { token, certificate: pem("clientCertificateData").zip(pem("clientKeyData")) })
    }

    fn pem(&self, section: &Value, key: &str) -> Result<Option<Pem>, Error> {
        let Some(data) = text(section, &format!("{key}-data")) else {
            return Ok(text(section, key).map(|file| Pem::read(&self.beside(file))).transpose()?);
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

fn text<'a>(section: &'a Value, key: &str) -> Option<&'a str> {
    section[key].as_str().filter(|text| !text.is_empty())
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
            let kubeconfig = Kubeconfig { path: "merged".into(), cluster: Value::Null, user };
            let error = kubeconfig.merged_proof().err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
