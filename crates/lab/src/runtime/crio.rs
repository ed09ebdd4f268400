//! CRI-O's settings, and the registry that it needs: it has no command to import an image.

use std::net::TcpStream;
use std::path::Path;

use super::{IMAGE, write};
use crate::{Host, Process, engine, platforms, wait_until};

const REGISTRY: &str = "127.0.0.1:5000";

/// Writes the settings, and returns the script that starts CRI-O.
pub(super) fn configure(node: &Host, plugins: &Path) -> String {
    let (crio, pinns) = (platforms::program("crio"), platforms::program("pinns"));
    let conmon = engine("conmon").expect("conmon is missing: run scripts/setup-engines.sh");
    let config = format!(
        r#"[crio]
root = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
storage_driver = "overlay"

[crio.runtime]
log_level = "warn"
# A node has no systemd.
cgroup_manager = "cgroupfs"
default_runtime = "runc"
pinns_path = {pinns:?}
# The defaults of these would read or change the machine's hooks, devices, keys, profiles and interrupts.
hooks_dir = ["/run/lab/hooks"]
cdi_spec_dirs = ["/run/lab/cdi"]
decryption_keys_path = "/run/lab/keys"
default_mounts_file = "/dev/null"
apparmor_profile = "unconfined"
irqbalance_config_restore_file = "disable"

[crio.runtime.runtimes.runc]
runtime_path = "/run/lab/runc"
runtime_root = "/run/runc"
monitor_path = {conmon:?}
monitor_cgroup = "pod"

[crio.image]
pause_image = "{IMAGE}"
pause_command = ""
signature_policy = "/run/lab/policy.json"
# It would make these two in the machine's /etc.
signature_policy_dir = "/run/lab/policies"
namespaced_auth_dir = "/run/lab/auth"
big_files_temporary_dir = "/run/lab"

[crio.network]
network_dir = "/run/lab/cni"
plugin_dirs = [{plugins:?}]

[crio.nri]
enable_nri = false
"#
    );
    write(node, "crio.toml", &config);
    write(node, "policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    let registries =
        format!("[[registry]]\nprefix = 'lab.invalid'\nlocation = '{REGISTRY}'\ninsecure = true\n");
    write(node, "registries.toml", &registries);
    format!(
        "exec {crio:?} --config /run/lab/crio.toml --config-dir /run/lab/none \
         --registries-conf /run/lab/registries.toml --registries-conf-dir /run/lab/none"
    )
}

/// Serves [`IMAGE`] on the node's loopback, until the process is dropped.
pub(super) fn serve_image(node: &Host) -> Process {
    let registry = node.spawn("sh", &["-c", include_str!("../shell/registry.sh"), "registry", REGISTRY]);
    wait_until("the registry to listen", || node.in_netns(|| TcpStream::connect(REGISTRY)).is_ok());
    registry
}
