//! The pods' network: the CNI's bridge and portmap plugins, or podwire's own driver.

use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::write;
use crate::{Host, tools};

/// Where the `host-local` plugin keeps one file for each address in use.
pub(crate) const LEASES: &str = "/var/lib/cni/networks/lab";

pub(crate) struct PodNetwork {
    /// The node's.
    pub(crate) number: u8,
    pub(crate) addresses: u8,
    pub(crate) driver: Option<PathBuf>,
    /// These replace the bridge plugin's settings of the same names.
    pub(crate) settings: Map<String, Value>,
}

impl PodNetwork {
    /// Writes it to `/run/lab/cni`, and returns the folder of its plugins.
    pub(super) fn install(&self, node: &Host) -> PathBuf {
        write(node, "cni/lab.conflist", &self.conflist().to_string());
        let plugins = tools::cni_plugins().expect("the CNI plugins are missing: run scripts/setup.sh lab");
        if let Some(podwire) = &self.driver {
            // containerd runs `loopback` whatever the network says.
            let loopback = plugins.join("loopback");
            node.sh(&format!("mkdir -p /run/lab/bin; ln -s {podwire:?} {loopback:?} /run/lab/bin"));
            return "/run/lab/bin".into();
        }
        // The plugin would make the bridge too, but one that changes its address and loses its carrier with its
        // pods, and then drops the next pod's first packets. An idle port keeps this one up.
        node.ip("link add cni0 address 02:00:00:00:00:02 type bridge mcast_snooping 0
             link add idle0 type veth peer name idle1
             link set idle0 master cni0 up
             link set idle1 up
             link set cni0 up");
        node.wait_for_link("cni0");
        plugins
    }

    fn conflist(&self) -> Value {
        let last = self.addresses + 1;
        let (net4, net6) = (format!("10.244.{}.", self.number), format!("fd00:244:{}::", self.number));
        let mut bridge = json!({
            "type": "bridge", "bridge": "cni0", "isGateway": true, "ipMasq": true, "hairpinMode": true,
            "ipam": {
                "type": "host-local",
                "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
                "ranges": [
                    [{"subnet": format!("{net4}0/24"), "rangeEnd": format!("{net4}{last}")}],
                    [{"subnet": format!("{net6}/64"), "rangeEnd": format!("{net6}{last:x}")}],
                ],
            },
        });
        for (key, value) in &self.settings {
            bridge[key] = value.clone();
        }
        let plugins = if self.driver.is_some() {
            bridge["type"] = "podwire".into();
            bridge["capabilities"] = json!({"portMappings": true});
            bridge["ipMasqExcept"] = json!(["10.244.0.0/16", "fd00:244::/32"]);
            json!([bridge])
        } else {
            json!([bridge, {"type": "portmap", "capabilities": {"portMappings": true}}])
        };
        json!({"cniVersion": "1.0.0", "name": "lab", "plugins": plugins})
    }
}
