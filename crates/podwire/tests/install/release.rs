//! The chart's release in a cluster.

use podwire_lab::{Cluster, Output, full, wait_longer_for};
use serde_json::Value;

use crate::CHECKOUT;
use crate::support::lines;

/// Not the usual one, so that nothing can lean on that.
pub(crate) const NAMESPACE: &str = "observe";

/// With the values that every upgrade has.
pub(crate) struct Release<'a>(pub &'a Cluster, pub String);

impl Release<'_> {
    /// Runs the README's steps that come before `helm install`.
    pub(crate) fn prepare(&self) {
        let readme = std::fs::read_to_string(format!("{CHECKOUT}/README.md")).unwrap();
        let steps = readme.lines().skip_while(|line| !line.starts_with("make image")).skip(1);
        for step in steps.take_while(|line| !line.starts_with("helm install")) {
            let words = step.split(' ').skip(1).map(|word| if word == "podwire" { NAMESPACE } else { word });
            self.0.kubectl(&Vec::from_iter(words));
        }
    }

    pub(crate) fn upgrade(&self, more: &[&str]) {
        let chart = format!("{CHECKOUT}/deploy");
        let args = ["upgrade", "--install", "podwire", &chart, "-n", NAMESPACE, "--set", &self.1];
        let helm = self.0.as_admin(
            "helm",
            &[&args[..], if full() { &[] } else { &["--set=hub.minReadySeconds=0"][..] }, more].concat(),
        );
        assert!(helm.status.success(), "{helm:?}");
        for part in ["daemonset/podwire-agent", "statefulset/podwire-hub"] {
            let output = self.0.try_kubectl(&["-n", NAMESPACE, "rollout", "status", "--timeout=100s", part]);
            assert!(
                output.status.success(),
                "{output:?}\n{}",
                self.0.kubectl(&["-n", NAMESPACE, "describe", "pods"])
            );
        }
    }

    /// Installs or upgrades, and waits until a hub hears from every node that all is well.
    pub(crate) fn roll_out(&self, more: &[&str]) {
        self.upgrade(more);
        self.eventually(&["status"], |answers| {
            let nodes = answers[0]["nodes"].as_array().unwrap();
            let mut sources =
                nodes.iter().chain(answers).flat_map(|part| part["sources"].as_array().unwrap());
            nodes.len() == 2 && sources.all(|source| source["health"] == "ok")
        });
    }

    pub(crate) fn ask(&self, args: &[&str]) -> Output {
        self.0.try_kubectl(&[&["podwire"], args, &["-o", "json"]].concat())
    }

    #[track_caller]
    pub(crate) fn eventually(&self, args: &[&str], is_it: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        wait_longer_for(3, &format!("the answer to {args:?}"), || {
            let output = self.ask(args);
            eprintln!("{args:?}: {}{}", output.stdout, output.stderr);
            Some(lines(&output.stdout)).filter(|answers| !answers.is_empty() && is_it(answers))
        })
    }
}
