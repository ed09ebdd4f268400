//! A node's containerd, with the CNI's bridge and portmap plugins and one image.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde_json::json;
use tonic::transport::Channel;

use crate::cri::api::image_service_client::ImageServiceClient;
use crate::cri::api::runtime_service_client::RuntimeServiceClient;
use crate::cri::{self, api};
use crate::{CgroupView, Host, Must, Process, tools, wait_until};

/// Busybox, as both the sandbox and the workload.
pub(crate) const IMAGE: &str = "lab.invalid/busybox:1";

/// Where the `host-local` plugin keeps one file for each address in use.
pub(crate) const LEASES: &str = "/var/lib/cni/networks/lab";

/// runc cannot work in a v1 view that has no controllers, which is all that a cgroup2 machine can offer.
/// There containerd alone gets a cgroup2 view. Its other mounts stay shared with the node.
const IN_V2_VIEW: &str = r#"exec unshare --mount --propagation unchanged sh -ec '
    mount --make-rprivate /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec containerd --config /run/lab/containerd.toml'"#;
const IN_NODE_VIEW: &str = "exec containerd --config /run/lab/containerd.toml";

/// The runtime of a node, listening where it does by default.
pub struct Containerd {
    host: Host,
    launch: &'static str,
    process: Mutex<Option<Process>>,
}

impl Containerd {
    /// The socket, as the test sees it.
    pub fn socket(&self) -> PathBuf {
        self.host.path("/run/containerd/containerd.sock")
    }

    /// Makes it hang: it takes connections and never answers.
    pub fn freeze(&self) {
        self.process.lock().as_mut().expect("containerd is stopped").freeze();
    }

    pub fn thaw(&self) {
        self.process.lock().as_mut().expect("containerd is stopped").thaw();
    }

    /// Kills it. Its pods go on running.
    pub fn stop(&self) {
        *self.process.lock() = None;
    }

    /// Kills it if it runs, starts it, and waits until it can start pods.
    pub fn restart(&self) {
        self.stop();
        let name = format!("containerd on {}", self.host.name);
        let mut process = Process::spawn(&name, self.host.command("sh").args(["-c", self.launch]));
        wait_until(&format!("{name} to be ready"), || {
            assert!(process.is_running(), "{name} ended as it started");
            let response = self.call(async |mut cri| cri.status(api::Empty {}).await);
            let status = response.ok().and_then(|response| response.status);
            status.is_some_and(|status| status.conditions.iter().all(|condition| condition.status))
        });
        *self.process.lock() = Some(process);
    }

    pub(crate) fn start(
        node: &Host,
        number: u8,
        view: CgroupView,
        pod_addresses: u8,
        driver: Option<&Path>,
    ) -> Self {
        configure(node, number, pod_addresses, driver);
        let has_v1 = node.cgroup.v1_controllers().any(|controllers| controllers == "devices");
        let containerd = Self {
            host: node.with_cgroup(node.cgroup.child("system.slice/containerd.service").created()),
            launch: if view == CgroupView::V2 || has_v1 { IN_NODE_VIEW } else { IN_V2_VIEW },
            process: Mutex::new(None),
        };
        containerd.restart();
        containerd.import_image();
        containerd
    }

    pub(crate) fn call<T>(
        &self,
        request: impl AsyncFnOnce(RuntimeServiceClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T, String> {
        cri::call(&self.socket(), async |channel| request(RuntimeServiceClient::new(channel)).await)
    }

    fn import_image(&self) {
        let busybox = tools::find("busybox").expect("busybox is missing: run scripts/setup.sh lab");
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let mut import = self.host.command("sh");
        import.args(["-c", include_str!("shell/image.sh"), "image"]).arg(busybox).args([architecture, IMAGE]);
        Process::run("the import of the image", &mut import);

        // The CRI learns of it by an event, and until then would try to pull it.
        wait_until("the CRI to list the image", || {
            let request = api::ImageStatusRequest { image: Some(api::ImageSpec { image: IMAGE.into() }) };
            let status = async |channel| ImageServiceClient::new(channel).image_status(request).await;
            cri::call(&self.socket(), status).is_ok_and(|response| response.image.is_some())
        });
    }
}

fn configure(node: &Host, number: u8, pod_addresses: u8, driver: Option<&Path>) {
    let mut plugins = tools::cni_plugins().expect("the CNI plugins are missing: run scripts/setup.sh lab");
    if let Some(podwire) = driver {
        // containerd runs `loopback` whatever the network says.
        let script =
            format!("mkdir -p /run/lab/bin; ln -s {podwire:?} {:?} /run/lab/bin", plugins.join("loopback"));
        node.sh(&script);
        plugins = "/run/lab/bin".into();
    }
    let config = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
debug = {{ level = "warn" }}

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
# Lowering the score needs CAP_SYS_RESOURCE, and loading a profile would change the machine.
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins:?}, conf_dir = "/run/lab/cni" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "/run/lab/runc" }}
"#
    );
    let last = pod_addresses + 1;
    let (net4, net6) = (format!("10.244.{number}."), format!("fd00:244:{number}::"));
    let mut network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [
        {"type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "hairpinMode": true, "ipam": {
            "type": "host-local",
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
            "ranges": [
                [{"subnet": format!("{net4}0/24"), "rangeEnd": format!("{net4}{last}")}],
                [{"subnet": format!("{net6}/64"), "rangeEnd": format!("{net6}{last:x}")}],
            ],
        }},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]});

    if driver.is_some() {
        let mut plugin = network["plugins"][0].take();
        plugin["type"] = "podwire".into();
        plugin["capabilities"] = json!({"portMappings": true});
        plugin["ipMasqExcept"] = json!(["10.244.0.0/16", "fd00:244::/32"]);
        network["plugins"] = json!([plugin]);
    }

    let dir = node.path("/run/lab");
    fs::create_dir_all(dir.join("cni"))
        .and_then(|()| fs::write(dir.join("cni/lab.conflist"), network.to_string()))
        .and_then(|()| fs::write(dir.join("containerd.toml"), config))
        .and_then(|()| fs::write(dir.join("runc"), include_str!("shell/runc.sh")))
        .and_then(|()| fs::set_permissions(dir.join("runc"), fs::Permissions::from_mode(0o755)))
        .must("configure containerd");

    if driver.is_some() {
        return;
    }
    // The plugin would make the bridge too, but one that changes its address and loses its carrier with its
    // pods, and then drops the next pod's first packets. An idle port keeps this one up.
    node.ip("link add cni0 address 02:00:00:00:00:02 type bridge mcast_snooping 0
         link add idle0 type veth peer name idle1
         link set idle0 master cni0 up
         link set idle1 up
         link set cni0 up");
    node.wait_for_link("cni0");
}
