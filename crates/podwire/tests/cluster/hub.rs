//! The hub, and the commands that ask it.

use std::fmt::Display;

use podwire_lab::{Bound, Cluster, Output, Process};
use serde_json::{Value, json};

use crate::shop::eventually;
use crate::support::{PODWIRE, lines};

const PORT: u16 = 8443;

pub(crate) struct Hub<'cluster> {
    cluster: &'cluster Cluster,
    pub process: Process,
}

impl<'cluster> Hub<'cluster> {
    pub(crate) fn start(cluster: &'cluster Cluster) -> Self {
        let certificate = cluster.authority().server(&[&cluster.ipv4().to_string()]);
        let kubeconfig =
            cluster.kubeconfig_with_token(&cluster.token("podwire", "podwire-hub", Bound::Nothing));
        let args = format!(
            "hub --listen {} --kubeconfig {kubeconfig} --tls-cert {} --tls-key {} --node-timeout 8s",
            cluster.v4(PORT),
            certificate.cert,
            certificate.key
        );
        Self {
            cluster,
            process: cluster.control_plane().spawn(PODWIRE, &args.split(' ').collect::<Vec<_>>()),
        }
    }

    pub(crate) fn url(&self) -> String {
        format!("https://{}", self.cluster.v4(PORT))
    }

    /// Waits until it watches the cluster and hears from both agents. Nothing is named before that.
    pub(crate) fn wait_for_agents(&self) {
        let nodes = ["n1", "n2"].map(|node| json!({"node": node, "recording": true}));
        eventually(json!({"recording": true, "nodes": nodes, "gaps": [], "ailing": []}), || {
            let output = self.output(&["status"]);
            let Some(mut status) = lines(&output.stdout).pop() else { return output.stderr.into() };
            let parts = status["nodes"].as_array().unwrap().iter().chain([&status]);
            let sources = parts.flat_map(|part| part["sources"].as_array().unwrap());
            status["ailing"] = sources.filter(|source| source["health"] != "ok").cloned().collect();
            status
        });
    }

    /// Runs a command as the cluster's administrator.
    pub(crate) fn output(&self, args: &[&str]) -> Output {
        self.as_text(&[args, &["-o", "json"]].concat())
    }

    pub(crate) fn as_text(&self, args: &[&str]) -> Output {
        self.as_user(self.cluster.admin_kubeconfig(), args)
    }

    pub(crate) fn as_user(&self, kubeconfig: &str, args: &[&str]) -> Output {
        let common = ["--hub", &self.url(), "--kubeconfig", kubeconfig];
        self.cluster.control_plane().output(PODWIRE, &[args, &common].concat())
    }

    #[track_caller]
    pub(crate) fn flows(&self, filters: &[&str]) -> Vec<Value> {
        let output = self.output(&[&["flows", "--since", "1h"], filters].concat());
        assert!(output.status.success(), "{output:?}");
        lines(&output.stdout)
    }

    #[track_caller]
    pub(crate) fn whois(&self, address: impl Display, peer: impl Display) -> Value {
        let output = self.output(&["whois", &address.to_string(), "--peer", &peer.to_string()]);
        lines(&output.stdout).pop().unwrap_or_else(|| panic!("{output:?}"))
    }
}
