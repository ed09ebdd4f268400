//! containerd's settings. Each function writes them, and returns the script that starts it.

use std::path::Path;

use super::{IMAGE, write};
use crate::{Host, platforms};

const LAUNCH: &str = "exec containerd --config /run/lab/containerd.toml";

/// Lowering the score needs CAP_SYS_RESOURCE, and loading a profile would change the machine.
const CONFINED: &str = r#"restrict_oom_score_adj = true
disable_apparmor = true
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { BinaryName = "/run/lab/runc" } }"#;

pub(super) fn configure_1(node: &Host, plugins: &Path) -> String {
    let config = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
debug = {{ level = "warn" }}

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
cni = {{ bin_dir = {plugins:?}, conf_dir = "/run/lab/cni" }}
{CONFINED}
"#
    );
    write(node, "containerd.toml", &config);
    LAUNCH.into()
}

/// Its defaults would take settings and plugins from the machine's `/etc` and `/opt`.
pub(super) fn configure_2(node: &Host, plugins: &Path) -> String {
    let config = format!(
        r#"version = 3
imports = []
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.image-verifier.v1.bindir"]
debug = {{ level = "warn" }}

[plugins."io.containerd.nri.v1.nri"]
disable = true

[plugins."io.containerd.cri.v1.images"]
pinned_images = {{ sandbox = "{IMAGE}" }}

[plugins."io.containerd.cri.v1.runtime"]
cni = {{ bin_dirs = [{plugins:?}], conf_dir = "/run/lab/cni" }}
cdi_spec_dirs = ["/run/lab/cdi"]
{CONFINED}
"#
    );
    write(node, "containerd.toml", &config);
    // It finds its shim on the PATH.
    format!("PATH={:?}:$PATH\n{LAUNCH}", platforms::folder())
}
