//! A hub beside an API server, and agents that answer from a list.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use podwire_api::{Backend, Batch, Credentials, Failure, Hubs};
use podwire_lab::{Bound, Certificate, ControlPlane, Lab, Output, Process, wait_until};
use podwire_model::{Answer, Gap, Holder, Query, Question, Record, Scope, Status, Timestamp, Totals, Window};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::broadcast;

use crate::support::{PODWIRE, lines};

pub(crate) const NAME: &str = "hub.lab.test";

const OBJECTS: &str = "
{apiVersion: v1, kind: List, items: [
  {apiVersion: v1, kind: Node, metadata: {name: n1}},
  {apiVersion: v1, kind: Node, metadata: {name: n2}},
  {apiVersion: v1, kind: Namespace, metadata: {name: shop}},
  {apiVersion: v1, kind: Namespace, metadata: {name: bank}},
  {apiVersion: v1, kind: ServiceAccount, metadata: {name: dev, namespace: shop}},
  {apiVersion: v1, kind: ServiceAccount, metadata: {name: idle, namespace: shop}},
  {apiVersion: v1, kind: Pod, metadata: {name: agent, namespace: podwire},
   spec: {nodeName: n2, serviceAccountName: podwire-agent, containers: [{name: main, image: none}]}},
  {apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: viewers, namespace: shop},
   roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-viewer},
   subjects: [{kind: ServiceAccount, name: dev, namespace: shop}]},
  {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: viewers},
   roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podwire-viewer},
   subjects: [{kind: Group, name: auditors}]}]}";

pub(crate) struct Stage {
    pub hub: Process,
    pub plane: ControlPlane,
    config: String,
}

/// Its links close when it is dropped.
pub(crate) struct Linked {
    hubs: Hubs,
    _runtime: Runtime,
}

impl Stage {
    pub(crate) fn start(lab: &Lab) -> Self {
        let plane = lab.control_plane().start();
        plane.kubectl(&[
            "apply",
            "-f",
            &write(lab, "rbac.yaml", include_str!("../../../../deploy/rbac.yaml")),
        ]);
        plane.apply(&format!("---{OBJECTS}"));
        let kubeconfig = plane.kubeconfig_with_token(&plane.token("podwire", "podwire-hub", Bound::Nothing));
        let Certificate { cert, key } =
            plane.authority().server(&[&plane.ipv4().to_string(), &plane.ipv6().to_string(), NAME]);
        let settings = format!(
            "tls-cert = {cert:?}\ntls-key = {key:?}\nkubeconfig = {kubeconfig:?}\nrecheck-interval = '1s'"
        );
        let config = write(lab, "hub.toml", &settings);
        let stage = Self { hub: start_hub(&plane, &config, &plane.v4(7443).to_string()), plane, config };
        wait_until("the hub to have listed everything", || {
            let status = stage.ask(stage.plane.admin_kubeconfig(), &["status"]);
            lines(&status.stdout).first().is_some_and(|status| status["sources"][0]["health"] == "ok")
        });
        stage
    }

    pub(crate) fn replica(&self, listen: &str) -> Process {
        start_hub(&self.plane, &self.config, listen)
    }

    pub(crate) fn url(&self) -> String {
        format!("https://{}", self.plane.v4(7443))
    }

    pub(crate) fn ask(&self, kubeconfig: &str, args: &[&str]) -> Output {
        self.plane.output(
            PODWIRE,
            &[args, &["-o", "json", "--hub", &self.url(), "--kubeconfig", kubeconfig]].concat(),
        )
    }

    /// A kubeconfig.
    pub(crate) fn account(&self, namespace: &str, name: &str, bound: Bound) -> String {
        self.plane.kubeconfig_with_token(&self.plane.token(namespace, name, bound))
    }

    pub(crate) fn agent_token(&self, node: &str) -> String {
        self.account("podwire", "podwire-agent", Bound::Node(node))
    }

    pub(crate) fn dial(&self, node: &str, kubeconfig: &str) -> Linked {
        let credentials = Credentials { kubeconfig: Some(kubeconfig.into()), ..Credentials::default() };
        let (hubs, links) = Hubs::dial(&[self.url().parse().unwrap()], node, credentials).unwrap();
        let runtime = self
            .plane
            .in_netns(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
        runtime.spawn(links.serve(Arc::new(Listed), std::future::pending::<()>()));
        Linked { hubs, _runtime: runtime }
    }

    pub(crate) fn link(&self, node: &str, kubeconfig: &str) -> Linked {
        let linked = self.dial(node, kubeconfig);
        linked.wait_for("linked to");
        linked
    }
}

impl Linked {
    #[track_caller]
    pub(crate) fn wait_for(&self, text: &str) {
        podwire_lab::wait_longer_for(4, &format!("the link's status to say {text:?}"), || {
            self.hubs.status().detail.contains(text).then_some(())
        });
    }
}

fn start_hub(plane: &ControlPlane, config: &str, listen: &str) -> Process {
    let mut hub =
        plane.spawn("env", &[&format!("PODWIRE_LISTEN={listen}"), PODWIRE, "hub", "--config", config]);
    hub.wait_for_output("listening at");
    hub
}

pub(crate) fn write(lab: &Lab, name: &str, text: &str) -> String {
    let path = format!("{}/{name}", lab.files());
    std::fs::write(&path, text).unwrap();
    path
}

/// One connection of the shop from port 1, one of the bank from port 2, and one of an earlier shop from port 3.
struct Listed;

fn records() -> impl Iterator<Item = Record> {
    (1..).zip(["shop", "bank", "shop"]).map(|(port, namespace)| {
        let start =
            Timestamp::from(SystemTime::now()) - Duration::from_secs(if port == 3 { 3600 } else { 0 });
        serde_json::from_value(json!({
            "id": port.to_string(), "start": start, "node": "n1", "proto": "tcp", "direction": "out",
            "outcome": "established", "owner": {"kind": "pod", "namespace": namespace, "name": "app"},
            "local": format!("198.51.100.1:{port}"), "remote": "203.0.113.5:80", "peer": {"kind": "external"},
            "tx_bytes": 100 * port, "rx_bytes": 0, "tx_packets": 1, "rx_packets": 0
        }))
        .unwrap()
    })
}

impl Backend for Listed {
    async fn status(&self) -> Result<Status, Failure> {
        Err(Failure::new("scripted"))
    }

    async fn whois(&self, question: Question, _: Scope) -> Result<Answer, Failure> {
        Ok(Answer::judge(
            &question,
            records().filter(|record| question.matches(record)).collect(),
            vec![],
            Holder::Workload,
        ))
    }

    async fn token(&self, _: String, _: Scope) -> Result<Answer, Failure> {
        Err(Failure::new("scripted"))
    }

    fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        Ok((window, vec![]))
    }

    fn flows(
        &self,
        query: &Query,
        each: &mut dyn FnMut(Option<&Record>) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let _ = records().try_for_each(|record| each(query.select(&record).as_deref()));
        Ok(())
    }

    fn totals(&self, query: &Query, _: &mut dyn FnMut() -> ControlFlow<()>) -> Result<Totals, Failure> {
        Ok(Totals::of(query, &Vec::from_iter(records())))
    }

    fn follow(&self) -> broadcast::Receiver<Arc<Batch>> {
        broadcast::Sender::new(1).subscribe()
    }
}
