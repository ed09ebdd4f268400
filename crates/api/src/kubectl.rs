//! The way to a cluster's hub through kubectl, which knows every form that a kubeconfig can take.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use podwire_tls::Pem;
use serde::Deserialize;

use crate::credentials::Access;
use crate::{Credentials, Error, HubUrl};

/// Only administrators write there, so no tenant can have a user's token sent to its own pod.
const CONFIG_MAP: [&str; 2] = ["--namespace=kube-public", "configmap/podwire"];
const FORWARD_TIME: Duration = Duration::from_secs(20);
const MAX_COMPLAINT_BYTES: u64 = 4096;
/// Ends its command when its input closes, which happens however this process ends.
const UNTIL_WE_END: &str =
    r#"exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-"#;

/// kubectl's own flags, where they were given.
#[derive(Clone, Debug, Default)]
pub struct Kubectl {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

/// What the chart writes.
#[derive(Deserialize)]
struct HubConfigMap {
    url: String,
    namespace: String,
    pods: String,
    #[serde(rename = "ca.crt")]
    ca: String,
}

/// A port on loopback that leads to a hub.
pub(crate) struct PortForward {
    pub(crate) address: SocketAddr,
    pod: String,
    _kubectl: Running,
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

impl Kubectl {
    /// Blocks, and may wait for the user to log in. Keeps a port-forward that `works`, and otherwise tries the
    /// replicas from the next one on, since kubectl also forwards to a pod in which nothing listens.
    pub(crate) fn reach_hub(
        &self,
        credentials: &Credentials,
        through: Option<Arc<PortForward>>,
        works: bool,
    ) -> Result<(HubUrl, Access), Error> {
        let config_map = self
            .read(&[&["get", "--output=jsonpath={.data}"][..], &CONFIG_MAP].concat())
            .map_err(|cause| {
                if cause.contains("getting credentials") {
                    return Error::Credentials(format!("cannot log in: {cause}"));
                }
                let cure = match () {
                    () if cause.contains("(NotFound)") => "; install the chart, or give --hub URL",
                    () if cause.contains("(Forbidden)") => "; you need a binding to the role podwire-viewer",
                    () => "",
                };
                Error::Hub(format!("cannot find the cluster's hub: {cause}{cure}"))
            })?;
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::Hub(format!(
                "cannot use the ConfigMap kube-public/podwire: {cause}; install the chart again"
            ))
        };
        let config_map: HubConfigMap =
            serde_json::from_slice(&config_map).map_err(|cause| unusable(&cause))?;
        let url: HubUrl = config_map.url.parse().map_err(|cause| unusable(&cause))?;

        let kubeconfig =
            self.read(&["config", "view", "--raw", "--minify", "--flatten"]).map_err(Error::Hub)?;
        let ca = Pem::new("ca.crt in kube-public/podwire", config_map.ca.as_bytes());
        let access = credentials.load_with(ca, &String::from_utf8_lossy(&kubeconfig))?;
        if through.is_some() && works {
            return Ok((url, Access { through, ..access }));
        }
        let mut causes = Vec::new();
        let mut pods: Vec<_> = config_map.pods.split_whitespace().collect();
        let failed = through.and_then(|failed| pods.iter().position(|pod| *pod == failed.pod));
        pods.rotate_left(failed.map_or(0, |place| place + 1));
        for pod in pods {
            match self.forward(&config_map.namespace, pod, url.port()) {
                Ok(forward) => return Ok((url, Access { through: Some(Arc::new(forward)), ..access })),
                Err(cause) => causes.push(format!("{pod}: {cause}")),
            }
        }
        let causes = if causes.is_empty() { "it has no replicas".to_owned() } else { causes.join("; ") };
        Err(Error::Hub(format!("cannot reach a hub in the namespace {}: {causes}", config_map.namespace)))
    }

    fn add_arguments(&self, command: &mut Command, arguments: &[&str]) {
        command.args(arguments);
        command.args(self.kubeconfig.iter().flat_map(|path| ["--kubeconfig".as_ref(), path.as_os_str()]));
        command.args(self.context.iter().map(|context| format!("--context={context}")));
    }

    fn read(&self, arguments: &[&str]) -> Result<Vec<u8>, String> {
        let mut command = Command::new("kubectl");
        self.add_arguments(&mut command, arguments);
        let output = command.arg("--request-timeout=20s").output().map_err(not_run)?;
        if output.status.success() { Ok(output.stdout) } else { Err(complaint(&output.stderr)) }
    }

    fn forward(&self, namespace: &str, pod: &str, port: u16) -> Result<PortForward, String> {
        let mut command = until_we_end("kubectl");
        let (namespace, target, port) =
            (format!("--namespace={namespace}"), format!("pod/{pod}"), format!(":{port}"));
        self.add_arguments(
            &mut command,
            &["port-forward", "--address=127.0.0.1", &namespace, &target, &port],
        );
        PortForward::start(command, pod, FORWARD_TIME)
    }
}

impl PortForward {
    fn start(mut command: Command, pod: &str, patience: Duration) -> Result<Self, String> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut kubectl = Running(command.spawn().map_err(not_run)?);
        let (stdout, stderr) =
            kubectl.0.stdout.take().zip(kubectl.0.stderr.take()).ok_or("it has no output")?;

        // Both are read to their ends, since kubectl writes a line for each connection.
        let (announce, announced) = mpsc::sync_channel(1);
        thread::spawn(move || {
            let lines = BufReader::new(stdout).lines().map_while(Result::ok);
            for address in lines.filter_map(|line| local_address(&line)) {
                let _ = announce.try_send(address);
            }
        });
        let complaints = thread::spawn(move || {
            let (mut first, mut text) = (stderr.take(MAX_COMPLAINT_BYTES), Vec::new());
            let _ =
                first.read_to_end(&mut text).and_then(|_| io::copy(&mut first.into_inner(), &mut io::sink()));
            text
        });
        match announced.recv_timeout(patience) {
            Ok(address) => Ok(Self { address, pod: pod.to_owned(), _kubectl: kubectl }),
            Err(mpsc::RecvTimeoutError::Timeout) => Err(format!("no port-forward within {patience:?}")),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                Err(complaint(&complaints.join().unwrap_or_default()))
            }
        }
    }
}

fn until_we_end(program: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", UNTIL_WE_END, "sh", program]);
    command
}

/// Of `Forwarding from 127.0.0.1:41234 -> 7443`.
fn local_address(line: &str) -> Option<SocketAddr> {
    line.split_whitespace().find_map(|word| word.parse().ok())
}

/// Warnings and retries come before it.
fn complaint(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    format!("kubectl says: {}", text.trim().lines().last().unwrap_or("nothing"))
}

fn not_run(cause: io::Error) -> String {
    format!("cannot run kubectl: {cause}; put it on the PATH, or give --hub URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubectl_that_announces_no_port_in_time_is_an_error() {
        let mut silent = until_we_end("sleep");
        silent.arg("60");
        let error = PortForward::start(silent, "hub", Duration::from_millis(10)).err().unwrap();
        assert_eq!(error, "no port-forward within 10ms");
    }
}
