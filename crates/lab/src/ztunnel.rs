//! Istio's ztunnel, from the folder in `PLATFORMS`. A file stands in for istiod, and the lab for istio-cni.

mod zds;

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::planes::ambient::proxy::MARK;
use crate::planes::ambient::redirect_outbound;
use crate::{Lab, Must, Pod, Process, platform_programs, platforms, wait_until};

const SERVICE: &str = "web.mesh.svc.cluster.local";

/// What istiod would tell every ztunnel: the pods that speak HBONE, and one Service.
pub struct Mesh<'a> {
    pub pods: &'a [&'a Pod],
    /// Its addresses, which share a port.
    pub service: &'a [SocketAddr],
    pub backends: &'a [&'a Pod],
    pub backend_port: u16,
}

/// One node's ztunnel, in in-pod mode. It must be a build with the feature `testing`, for its own CA.
pub struct Ztunnel {
    process: Process,
    zds: zds::Connection,
}

impl Ztunnel {
    /// See [`platform_programs`].
    #[must_use]
    #[track_caller]
    pub fn is_available() -> bool {
        platform_programs(&["ztunnel"])
    }

    /// Runs it in the network namespace and the cgroup of `home`.
    #[track_caller]
    pub fn start(lab: &Lab, home: &Pod, mesh: &Mesh) -> Self {
        let socket = format!("{}/zds-{}.sock", lab.files(), home.ipv4());
        let listener = zds::Listener::bind(&socket);
        let mut command = home.command(platforms::program("ztunnel"));
        command.env("PROXY_MODE", "shared").env("INPOD_UDS", &socket).env("FAKE_CA", "true");
        command.env("XDS_ADDRESS", "").env("LOCAL_XDS", mesh.xds());
        // Its DNS proxy would ask the machine's resolver.
        command.env("ISTIO_META_DNS_CAPTURE", "false");
        let process = Process::spawn(&format!("ztunnel in {}", home.name), &mut command);
        Self { zds: listener.accept(), process }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Hands it the pod's network namespace, and redirects the pod's TCP to it.
    #[track_caller]
    pub fn enrol(&self, pod: &Pod) {
        let netns = std::fs::File::open(pod.netns()).must(format_args!("open the network of {}", pod.name));
        let (namespace, name) = names(pod);
        self.zds.add_workload(pod.uid(), namespace, name, &netns);
        wait_until(&format!("ztunnel to listen in {}", pod.name), || {
            let listening = pod.run("ss", &["-Hltn"]);
            [":15001", ":15006", ":15008"].iter().all(|port| listening.contains(port))
        });
        redirect_outbound(pod);
        pod.nft(&format!(
            "table inet mesh {{
                chain plaintext {{
                    type nat hook prerouting priority -100
                    meta mark != {MARK} tcp dport != 15008 redirect to 15006
                }}
            }}"
        ));
    }
}

impl Mesh<'_> {
    /// YAML, since JSON could not have a port's number as a key.
    fn xds(&self) -> String {
        let ports = self.service.first().map(|address| format!("{}: {}", address.port(), self.backend_port));
        let ports = format!("{{{}}}", ports.unwrap_or_default());
        let workload = |pod: &&Pod| {
            let (namespace, name) = names(pod);
            let (uid, addresses) = (pod.uid(), json!([pod.ipv4(), pod.ipv6()]));
            let is_backend = self.backends.iter().any(|backend| backend.uid() == uid);
            let services = if is_backend { format!("mesh/{SERVICE}: {ports}") } else { String::new() };
            format!(
                "{{uid: {uid}, namespace: {namespace}, name: {name}, serviceAccount: {name}, \
                 workloadIps: {addresses}, protocol: HBONE, services: {{{services}}}}}"
            )
        };
        let workloads = self.pods.iter().map(workload).collect::<Vec<_>>().join(", ");
        let vips: Value = self.service.iter().map(|address| format!("/{}", address.ip())).collect();
        format!(
            "workloads: [{workloads}]\n\
             services: [{{namespace: mesh, name: web, hostname: {SERVICE}, vips: {vips}, ports: {ports}}}]"
        )
    }
}

fn names(pod: &Pod) -> (&str, &str) {
    pod.name.split_once('/').expect("a pod's name starts with its namespace")
}
