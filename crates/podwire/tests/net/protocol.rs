//! What plugins are sent and how their answers are read, seen through scripts; and bad input.

use serde_json::{Value, json};

use crate::rig::{Driver, Rig, assert_says};
use crate::support::{assert_has, lines};

const RESULT: &str =
    r#"{"interfaces": [{"name": "host0"}], "ips": [{"address": "10.9.0.2/24"}], "dns": {}, "extra": 1}"#;

/// A rig with the plugins `one` and `two`, which log each call and print `/run/result`.
fn recording() -> Option<Rig> {
    let rig = Rig::start(Driver::BuiltIn)?;
    rig.write("/run/result", RESULT);
    for name in ["one", "two"] {
        let call = r#"{"call": "%s %s", "id": "%s", "netns": "%s", "ifname": "%s", "args": "%s", "path": "%s", "request": %s}\n"#;
        let values = r#"$CNI_COMMAND ${0##*/} "$CNI_CONTAINERID" "$CNI_NETNS" "$CNI_IFNAME" "$CNI_ARGS" "$CNI_PATH" "$request""#;
        rig.stub(
            name,
            &format!("printf '{call}' {values} >>/run/calls; [ $CNI_COMMAND != ADD ] || cat /run/result"),
        );
    }
    Some(rig)
}

/// Runs a command, and returns the calls that it made.
#[track_caller]
fn calls(rig: &Rig, command: &str) -> Vec<Value> {
    rig.write("/run/calls", "");
    rig.net(command);
    lines(&rig.read("/run/calls"))
}

fn names(calls: &[Value]) -> Vec<&str> {
    calls.iter().map(|call| call["call"].as_str().unwrap()).collect()
}

#[test]
fn a_chain_gets_what_the_specification_says_in_each_command() {
    let Some(rig) = recording() else { return };
    let file = r#"{"cniVersion": "0.4.0", "cniVersions": ["1.1.0", "2.0.0"], "name": "apps", "plugins": [
        {"type": "one", "name": "own", "large": 123456789012345678901234567890, "capabilities": {"mac": true, "ips": false}}]}"#;
    rig.write("/run/net.d/apps.conflist", format!("\u{feff}{}", file.replace('\n', "\r\n")));
    rig.write("/run/net.d/apps/10-two.conf", r#"{"type": "two", "capabilities": {"portMappings": true}}"#);

    let added = calls(
        &rig,
        r#"attach web --network apps -p 53/udp --arg A=b --cap {"mac":"02:00:00:00:00:07","ips":[]}"#,
    );
    assert_eq!(names(&added), ["ADD one", "ADD two"]);
    assert_says(&rig.read("/run/calls"), &["123456789012345678901234567890"]);
    let path = format!("/run/stubs:{}", rig.plugins);
    assert_has(
        &added[0],
        json!({"id": "web", "netns": "/run/netns/web", "ifname": "eth0", "args": "IgnoreUnknown=1;A=b", "path": path}),
    );
    assert_has(
        &added[0]["request"],
        json!({"name": "apps", "cniVersion": "1.1.0", "capabilities": null, "prevResult": null}),
    );
    assert_eq!(added[0]["request"]["runtimeConfig"], json!({"mac": "02:00:00:00:00:07"}));
    let ports = json!({"portMappings": [{"hostPort": 53, "containerPort": 53, "protocol": "udp"}]});
    assert_has(
        &added[1]["request"],
        json!({"runtimeConfig": ports, "prevResult": {"cniVersion": "1.1.0", "extra": 1}}),
    );

    let checked = calls(&rig, "check");
    assert_eq!(
        (names(&checked), &checked[1]["request"]),
        (vec!["CHECK one", "CHECK two"], &added[1]["request"])
    );
    assert_eq!(names(&calls(&rig, "status")), ["STATUS one", "STATUS two"]);
    let collected = calls(&rig, "gc");
    assert_eq!(names(&collected), ["GC one", "GC two"]);
    let valid = json!([{"containerID": "web", "ifname": "eth0"}]);
    assert_has(
        &collected[0]["request"],
        json!({"cni.dev/valid-attachments": valid, "cni.dev/attachments": valid}),
    );
    rig.write("/var/lib/cni/results/apps-theirs-eth0", r#"{"containerId": "theirs", "networkName": "apps"}"#);
    assert_eq!(calls(&rig, "gc").len(), 0, "a network that is shared is not collected");

    rig.node.sh("rm -r /run/net.d");
    let deleted = calls(&rig, "detach web");
    assert_eq!((names(&deleted), &deleted[0]["request"]), (vec!["DEL two", "DEL one"], &added[1]["request"]));
}

#[test]
fn older_versions_and_switches_leave_out_what_they_lack() {
    let Some(rig) = recording() else { return };
    rig.write(
        "/run/net.d/apps.conflist",
        r#"{"cniVersion": "0.3.1", "name": "apps", "plugins": [{"type": "one"}, {"type": "two"}]}"#,
    );
    assert_eq!(
        calls(&rig, "attach web --network apps")[1]["request"]["prevResult"]["ips"][0]["version"],
        "4"
    );
    assert_eq!(["check", "gc", "status"].map(|command| calls(&rig, command).len()), [0; 3]);
    assert_has(
        &rig.net("check")[0],
        json!({"ok": true, "notes": ["plugins have no CHECK in version 0.3.1"]}),
    );
    assert_has(&calls(&rig, "detach web")[0]["request"], json!({"prevResult": null, "runtimeConfig": null}));

    rig.write("/run/net.d/quiet.json", r#"{"cniVersion": "1.1.0", "name": "quiet", "type": "one", "disableCheck": "TRUE", "disableGC": true}"#);
    rig.net("attach web --network quiet");
    assert_eq!(["check", "gc"].map(|command| calls(&rig, command).len()), [0; 2]);

    rig.write(
        "/run/net.d/old.conf",
        r#"{"name": "old", "type": "bridge", "ipam": {"type": "host-local", "subnet": "10.77.5.0/24"}}"#,
    );
    assert_eq!(rig.net("attach db --network old")[0]["addresses"], json!(["10.77.5.2/24"]));
    rig.net("detach db");
    rig.define(
        &json!({"cniVersion": "0.3.1", "name": "mixed", "plugins": [{"type": "one"}, {"type": "firewall"}]}),
    );
    assert_says(&rig.refusal("attach db --network mixed"), &["has version 0.3.1", "firewall supports 0.4.0"]);
}

#[test]
fn odd_results_give_a_deterministic_address_and_claim_no_dns() {
    let Some(rig) = recording() else { return };
    rig.define(&json!({"cniVersion": "1.0.0", "name": "apps", "plugins": [{"type": "one"}]}));
    let interfaces = json!([null, {"name": "lo", "sandbox": "/x"}, {"name": "side", "sandbox": "/x"}, {"name": "eth0", "sandbox": "/x"}]);
    let ips =
        [(0, "10.0.0.1/8"), (1, "127.0.0.1/8"), (2, "10.2.0.2/24"), (3, "fd00::2/64"), (3, "10.3.0.2/24")];
    let ips = ips.map(|(interface, address)| json!({"interface": interface, "address": address}));
    rig.write("/run/result", json!({"interfaces": interfaces, "ips": ips, "dns": {}}).to_string());
    let addresses = json!(["fd00::2/64", "10.3.0.2/24", "10.2.0.2/24", "10.0.0.1/8"]);
    assert_has(
        &rig.attach("a"),
        json!({"interface": "eth0", "addresses": addresses, "dns": {"servers": [], "searches": []}}),
    );

    rig.write("/run/result", RESULT);
    assert_has(&rig.attach("b"), json!({"interface": "eth0", "addresses": ["10.9.0.2/24"]}));
    rig.write("/run/result", "null");
    assert_says(&rig.refusal("attach c --network apps"), &["gave no address", "--allow-no-address"]);
    assert!(!rig.node.path("/run/netns/c").exists());
    assert_eq!(rig.attach("c --allow-no-address")["addresses"], json!([]));
}

#[test]
fn a_broken_file_is_reported_and_blocks_no_other_network() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    rig.write(
        "/run/net.d/00-broken.conflist",
        "{\n  \"name\": \"broken\",\n  \"plugins\": [{\"type\": \"bridge\"},]\n}\n",
    );
    let place = "/run/net.d/00-broken.conflist: line 3, column 34";
    let output = rig.output("attach web --network apps");
    assert!(output.status.success());
    assert_says(&output.stderr, &[place]);
    assert_says(
        &rig.refusal("attach db --network broken"),
        &["is called \"broken\" (its networks: apps)", place],
    );
    let status = rig.output("status");
    assert_eq!(status.status.code(), Some(1));
    assert_eq!(
        lines(&status.stdout).iter().map(|network| &network["ready"]).collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn bad_requests_are_refused_before_anything_is_made() {
    let Some(rig) = recording() else { return };
    rig.define(&json!({"cniVersion": "1.0.0", "name": "bare", "plugins": [{"type": "one"}]}));
    rig.define(
        &json!({"cniVersion": "1.0.0", "name": "lost", "plugins": [{"type": "one"}, {"type": "absent"}]}),
    );
    rig.write("/run/plain", "");
    let before = rig.snapshot();
    for (command, words) in [
        ("attach ../../x --network apps", "the ID \"../../x\" is not allowed"),
        ("detach ../../x", "is not allowed"),
        ("check a/b", "is not allowed"),
        ("run --id .. --network apps -- true", "is not allowed"),
        ("attach web --network lost", "the plugin absent is in none of /run/stubs, /"),
        ("attach web --network bare -p 80", "no plugin of bare maps ports"),
        ("attach web --network apps -p 80:81 -p 80:82", "overlap"),
        ("attach web --network apps -p 80/icmp", "unknown protocol"),
        ("attach web --network apps -p [::1]:80", "use 127.0.0.1"),
        ("attach web --network apps --arg A=b;c", "no way to write ;"),
        ("attach web --network apps --cap [1]", "give a JSON object"),
        ("attach web --network apps --network apps", "named twice"),
        ("attach web --network apps --ifname a-name-that-is-too-long", "1 to 15 bytes"),
        ("attach web --network apps --netns /run/plain", "/run/plain is not a network namespace"),
        ("attach web --network apps --netns /proc/self/ns/net", "the node's own namespace"),
        ("check web", "web is not attached"),
    ] {
        assert_says(&rig.refusal(command), &[words]);
    }
    assert_eq!(rig.read("/run/calls"), "");
    rig.assert_as_before(&before, "");
}
