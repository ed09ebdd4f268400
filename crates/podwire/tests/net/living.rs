//! Commands that must leave a living workload as it is, and a workload that has changed under us.

use serde_json::{Value, json};

use crate::rig::{Driver, JOURNALS, Rig, assert_says, who_answers};
use crate::support::{PODWIRE, assert_has, lines};

#[test]
fn a_restore_that_could_not_succeed_takes_nothing_away() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    rig.write("/run/resolv.conf", "nameserver 192.0.2.1\n");
    rig.change_apps(|bridge| bridge["ipam"]["resolvConf"] = "/run/resolv.conf".into());
    rig.attach("web -p 8080:80");
    let mut other = rig.network("other", 2);
    other["plugins"].as_array_mut().unwrap().push(json!({"type": "upgraded"}));
    rig.define(&other);
    let result =
        r#"{"interfaces": [{"name": "eth0", "sandbox": "it"}], "ips": [{"address": "10.77.2.2/24"}]}"#;
    rig.stub("upgraded", &format!("[ $CNI_COMMAND != ADD ] || echo '{result}'"));
    rig.net("attach db --network other");

    // With a lost route there is something to repair, and without that only a CHECK that cannot run.
    rig.node.sh("rm /run/resolv.conf $(find /run /var/lib -name upgraded)");
    for state in ["attached", "cut-off"] {
        let output = rig.output("check --restore");
        assert_eq!((output.status.code(), lines(&output.stdout).len()), (Some(1), 2), "{output:#?}");
        assert_eq!(rig.net("list")[1]["state"], state);
        assert_says(&rig.node.sh("ip -n web address; ip -n db address"), &["10.77.1.2/24", "10.77.2.2/24"]);
        rig.node.sh("ip -n web route flush default");
    }
}

#[test]
fn a_second_try_at_a_restore_keeps_the_default_route_where_it_was() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    let mut other = rig.network("other", 2);
    other["plugins"][0]["ipam"]["routes"] = json!([{"dst": "0.0.0.0/0"}]);
    rig.write("/run/resolv.conf", "");
    other["plugins"][0]["ipam"]["resolvConf"] = "/run/resolv.conf".into();
    rig.define(&other);
    rig.change_apps(|bridge| bridge["ipam"]["resolvConf"] = "/run/resolv.conf".into());
    rig.attach("web --network other");
    let route = rig.node.sh("ip -n web route show default");
    rig.node.sh("ip netns delete web; rm /run/resolv.conf");
    assert!(!rig.output("check --restore").status.success());
    rig.write("/run/resolv.conf", "");
    rig.net("check --restore");
    assert_eq!(rig.node.sh("ip -n web route show default"), route);
}

#[test]
fn a_failed_second_network_leaves_loopback_up_and_a_lost_address_leaves_no_rule() {
    let Some(rig) = Rig::start(Driver::Reference) else { return };
    rig.ipv4_only("10.77.1.0/24");
    let baseline = rig.baseline();
    rig.attach("web -p 8080:80");
    rig.stub("mute", "[ $CNI_COMMAND != ADD ] || echo '{}'");
    rig.define(
        &json!({"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "loopback"}, {"type": "mute"}]}),
    );
    rig.refusal("attach web --network other");
    assert_says(&rig.node.sh("ip -n web link show lo"), &["LOOPBACK,UP"]);

    rig.node.sh("ip -n web address flush dev eth0");
    rig.net("detach web");
    rig.assert_as_before(&baseline, "");
}

/// As under gVisor, which takes the address into its own stack.
#[test]
fn a_container_that_shows_no_address_is_not_proved_dead() {
    let Some(rig) = Rig::start(Driver::Reference) else { return };
    let ptp =
        json!({"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.77.202.0/24"}});
    rig.define(&json!({"cniVersion": "1.0.0", "name": "apps", "plugins": [ptp]}));
    rig.attach_as_another("live", 0);
    rig.node.sh("ip -n live address flush dev eth0");
    assert_has(&rig.net("leaks --remove")[0], json!({"id": "live", "verdict": "unsure"}));
    rig.node.ip("netns delete live");
    assert_has(&rig.net("leaks --remove")[0], json!({"id": "live", "removed": true}));
}

#[test]
fn a_gc_that_cannot_see_processes_spares_a_workload_with_no_veth() {
    let Some(rig) = Rig::start(Driver::Reference) else { return };
    let macvlan = json!({"type": "macvlan", "master": "eth0", "ipam": {"type": "host-local", "subnet": "10.77.203.0/24"}});
    rig.define(&json!({"cniVersion": "1.0.0", "name": "apps", "plugins": [macvlan]}));
    rig.attach("web");
    let _web = rig.serve("web");
    rig.node.ip("netns delete web");
    let blind = ["--pid", "--fork", "--mount-proc", PODWIRE];
    let output = rig.node.command("unshare").args(blind).args(rig.arguments("gc")).output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stderr), &["may still be in use"]);
    assert_eq!(rig.net("list").len(), 1);
}

#[test]
fn another_runtimes_gc_spares_our_workloads() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    rig.attach("web -p 8080:80");
    let (_web, mut request) = (rig.serve("web"), rig.network("apps", 1)["plugins"][0].clone());
    (request["cniVersion"], request["name"]) = ("1.1.0".into(), "apps".into());
    request["cni.dev/valid-attachments"] = json!([]);
    assert!(rig.call("podwire", "GC", "", &request).status.success());
    assert_eq!(who_answers(rig.outside(), rig.node.v4(8080)), "web");
}

#[test]
fn a_failed_del_of_a_plugin_that_is_its_own_allocator_is_tried_again() {
    let Some(rig) = Rig::start(Driver::Reference) else { return };
    rig.define(&json!({"cniVersion": "1.0.0", "name": "apps", "plugins": [{"type": "own"}]}));
    let add = r#"echo '{"ips": [{"address": "10.77.204.2/24"}]}'"#;
    rig.stub(
        "own",
        &format!("case $CNI_COMMAND in ADD) {add};; DEL) [ -e /run/up ] || fail 'daemon is down';; esac"),
    );
    rig.attach("web");
    assert_says(&rig.refusal("detach web"), &["only own can release"]);
    rig.write("/run/up", "");
    rig.net("detach web");
    assert_eq!(rig.net("list"), [] as [Value; 0]);
}

#[test]
fn a_run_that_ends_late_spares_the_next_workload_with_its_id() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    let mut running = crate::run::start(&rig, "echo ready; exec sleep 600");
    running.wait_for_output("ready");
    // This waits for the lock, which `run` holds until its command has begun.
    rig.net("check job");
    running.freeze();
    rig.net("detach job");
    rig.attach("job");
    running.thaw();
    running.wait();
    assert_has(&rig.net("list")[0], json!({"id": "job", "state": "attached"}));
}

#[test]
fn a_damaged_journal_costs_a_living_workload_nothing() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    let baseline = rig.baseline();
    rig.node.sh("touch /run/elsewhere; unshare --net=/run/elsewhere true");
    let journal = format!("{JOURNALS}/web.jsonl");
    for (flags, damage) in [
        ("", "sed -i '1s/{/x/'"),
        ("", "sed -i '$s/{/x/'"),
        ("", "truncate -s 0"),
        (" --netns /run/elsewhere", "sed -i '1s/{/x/'"),
        (" --netns /run/elsewhere", "truncate -s 0"),
    ] {
        rig.attach(&format!("web -p 8080:80{flags}"));
        let before = rig.snapshot();
        rig.node.sh(&format!("{damage} {journal}"));
        let output = rig.output("gc");
        assert_eq!(output.stdout, "", "{damage}");
        assert_says(&output.stderr, &["the journal of web is damaged"]);
        assert_says(&rig.refusal("attach web --network apps"), &["damaged", "detach it first"]);
        assert_says(&rig.refusal("attach db --network apps -p 8080"), &["mapped to web"]);
        rig.output("check --restore");
        rig.assert_as_before(&before, damage);
        rig.net("detach web");
    }

    rig.attach("web -p 8080:80");
    rig.node.sh(&format!("sed -i '1s/{{/x/' {journal}; ip netns delete web"));
    // The kernel takes a namespace's links down later, and until then the workload may be alive.
    assert_has(
        &podwire_lab::wait_for("gc to find it dead", || rig.net("gc").pop()),
        json!({"id": "web", "error": null}),
    );
    rig.assert_as_before(&baseline, "once it is dead");
}
