//! For `make fuzz`: networks' files, plugins' results, and port maps. No release has this module.

use serde_json::Map;

use crate::Port;
use crate::spec::network::Definition;
use crate::spec::outcome::Outcome;
use crate::spec::version::Version;
use crate::spec::{call, json};

/// Returns whether it was any of them. What is read must be fit to pass on to a plugin.
pub fn cni(bytes: &[u8]) -> bool {
    let Ok(text) = podwire_text::decode(bytes) else { return false };
    let networks = [true, false].into_iter().filter_map(|is_list| Definition::parse(&text, is_list).ok());
    let networks = networks.inspect(|(network, _)| {
        for plugin in &network.plugins {
            assert!(json::parse(&call::request(plugin, &network.name, Version::V1_0, Map::new())).is_ok());
        }
    });
    let outcome = json::parse(&text).and_then(Outcome::read).inspect(|outcome| {
        let passed = Outcome::read(outcome.in_version(Version::V0_4)).map(|it| it.addresses("eth0"));
        assert_eq!(passed, Ok(outcome.addresses("eth0")));
        drop((outcome.dns(), outcome.routes().count(), outcome.interface("eth0")));
    });
    networks.count() > 0 || outcome.is_ok() || Port::parse(&text).is_ok()
}

/// One of each.
pub fn cni_examples() -> Vec<Vec<u8>> {
    let list = r#"{"cniVersion": "1.0.0", "cniVersions": ["1.1.0"], "name": "apps", "disableCheck": "true", "plugins": [
        {"type": "bridge", "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.0.0.0/24"}]]}},
        {"type": "portmap", "capabilities": {"portMappings": true}}]}"#;
    let result = r#"{"cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": "/run/netns/a"}],
        "ips": [{"interface": 0, "address": "10.0.0.2/24", "gateway": "10.0.0.1"}], "dns": {"nameservers": ["10.0.0.1"]}}"#;
    let old_result =
        r#"{"cniVersion": "0.2.0", "ip4": {"ip": "10.0.0.2/24", "routes": [{"dst": "0.0.0.0/0"}]}}"#;
    [
        list,
        r#"{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}"#,
        result,
        old_result,
        "[::1]:8080:80/tcp",
    ]
    .map(Vec::from)
    .into()
}

#[test]
fn the_examples_are_read() {
    assert!(cni_examples().iter().all(|example| cni(example)));
}
