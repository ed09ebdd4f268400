//! A node's container runtime, with one image.

mod containerd;
mod crio;
mod network;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use tonic::transport::Channel;

use crate::cri::api::image_service_client::ImageServiceClient;
use crate::cri::api::runtime_service_client::RuntimeServiceClient;
use crate::cri::{self, api};
use crate::{CgroupView, Host, Must, Process, engine, platform_programs, requirements, tools, wait_until};
pub(crate) use network::{LEASES, PodNetwork};

/// Busybox, as both the sandbox and the workload.
pub(crate) const IMAGE: &str = "lab.invalid/busybox:1";

/// runc cannot work in a v1 view that has no controllers, which is all that a cgroup2 machine can offer.
/// There the runtime alone gets a cgroup2 view. Its other mounts stay shared with the node.
const IN_V2_VIEW: &str = r#"exec unshare --mount --propagation unchanged sh -ec '
    mount --make-rprivate /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec sh /run/lab/launch'"#;
const IN_NODE_VIEW: &str = "exec sh /run/lab/launch";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeKind {
    /// The one that set-up unpacked.
    Containerd,
    /// From the folder in `PLATFORMS`.
    Containerd2,
    /// From the folder in `PLATFORMS`. Its sandboxes have no infra container, as is its default.
    CriO,
}

/// The runtime of a node, listening where it does by default.
pub struct Runtime {
    pub(crate) kind: RuntimeKind,
    host: Host,
    launch: &'static str,
    process: Mutex<Option<Process>>,
}

impl RuntimeKind {
    /// Whether it can run here. See [`platform_programs`] for those that come from `PLATFORMS`.
    #[must_use]
    #[track_caller]
    pub fn is_available(self) -> bool {
        let has_its_own = match self {
            Self::Containerd => true,
            Self::Containerd2 => platform_programs(&["containerd", "containerd-shim-runc-v2"]),
            Self::CriO => platform_programs(&["crio", "pinns"]) && engine("conmon").is_some(),
        };
        has_its_own && requirements::can_run_containerd()
    }

    /// The parent of a container's cgroup, where its sandbox names none.
    pub(crate) fn default_cgroup_parent(self) -> &'static str {
        if self == Self::CriO { "crio" } else { "k8s.io" }
    }

    pub(crate) fn cgroup_name(self, container: &str) -> String {
        if self == Self::CriO { format!("crio-{container}") } else { container.to_owned() }
    }

    fn program(self) -> &'static str {
        if self == Self::CriO { "crio" } else { "containerd" }
    }
}

impl Runtime {
    /// The socket, as the test sees it.
    pub fn socket(&self) -> PathBuf {
        self.host.path(format!("/run/{0}/{0}.sock", self.kind.program()))
    }

    /// Makes it hang: it takes connections and never answers.
    pub fn freeze(&self) {
        self.process.lock().as_mut().expect("the runtime is stopped").freeze();
    }

    pub fn thaw(&self) {
        self.process.lock().as_mut().expect("the runtime is stopped").thaw();
    }

    /// Kills it. Its pods go on running.
    pub fn stop(&self) {
        *self.process.lock() = None;
    }

    /// Kills it if it runs, starts it, and waits until it can start pods.
    pub fn restart(&self) {
        self.stop();
        let name = format!("{} on {}", self.kind.program(), self.host.name);
        let mut process = Process::spawn(&name, self.host.command("sh").args(["-c", self.launch]));
        wait_until(&format!("{name} to be ready"), || {
            assert!(process.is_running(), "{name} ended as it started");
            let response = self.call(async |mut cri| cri.status(api::Empty {}).await);
            let status = response.ok().and_then(|response| response.status);
            // containerd 2 has further conditions, which are mere warnings.
            let is_met =
                |condition: &api::RuntimeCondition| condition.status || !condition.r#type.ends_with("Ready");
            status.is_some_and(|status| status.conditions.iter().all(is_met))
        });
        *self.process.lock() = Some(process);
    }

    pub(crate) fn start(node: &Host, kind: RuntimeKind, view: CgroupView, network: &PodNetwork) -> Self {
        let plugins = network.install(node);
        write(node, "runc", include_str!("shell/runc.sh"));
        let launch = match kind {
            RuntimeKind::Containerd => containerd::configure_1(node, &plugins),
            RuntimeKind::Containerd2 => containerd::configure_2(node, &plugins),
            RuntimeKind::CriO => crio::configure(node, &plugins),
        };
        write(node, "launch", &launch);

        let has_v1 = node.cgroup.v1_controllers().any(|controllers| controllers == "devices");
        let unit = format!("system.slice/{}.service", kind.program());
        let runtime = Self {
            kind,
            host: node.with_cgroup(node.cgroup.child(&unit).created()),
            launch: if view == CgroupView::V2 || has_v1 { IN_NODE_VIEW } else { IN_V2_VIEW },
            process: Mutex::new(None),
        };
        runtime.restart();
        runtime.add_image();
        runtime
    }

    pub(crate) fn call<T>(
        &self,
        request: impl AsyncFnOnce(RuntimeServiceClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T, String> {
        cri::call(&self.socket(), async |channel| request(RuntimeServiceClient::new(channel)).await)
    }

    fn add_image(&self) {
        let busybox = tools::find("busybox").expect("busybox is missing: run scripts/setup.sh lab");
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let mut make = self.host.command("sh");
        make.args(["-c", include_str!("shell/image.sh"), "image"]).arg(busybox).args([architecture, IMAGE]);
        Process::run("the making of the image", &mut make);

        let request = || api::ImageRequest { image: Some(image()) };
        if self.kind == RuntimeKind::CriO {
            let _registry = crio::serve_image(&self.host);
            let pull = async |channel| ImageServiceClient::new(channel).pull_image(request()).await;
            cri::call(&self.socket(), pull).must("pull the image");
            return;
        }
        self.host.sh("ctr --namespace k8s.io images import /run/lab/image/image.tar");
        // The CRI learns of it by an event, and until then would try to pull it.
        wait_until("the CRI to list the image", || {
            let status = async |channel| ImageServiceClient::new(channel).image_status(request()).await;
            cri::call(&self.socket(), status).is_ok_and(|response| response.image.is_some())
        });
    }
}

pub(crate) fn image() -> api::ImageSpec {
    api::ImageSpec { image: IMAGE.into(), user_specified_image: IMAGE.into() }
}

/// Writes a file below the node's `/run/lab`. Some are scripts, so all may be run.
fn write(node: &Host, name: &str, text: &str) {
    let path = node.path("/run/lab").join(name);
    fs::create_dir_all(path.parent().unwrap_or(&path))
        .and_then(|()| fs::write(&path, text))
        .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o755)))
        .must(format_args!("write /run/lab/{name} on {}", node.name));
}
