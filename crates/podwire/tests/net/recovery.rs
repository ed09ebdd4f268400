//! Namespaces that vanish, records that break, and reboots.

use std::fs;

use podwire_lab::{full, wait_until};
use serde_json::json;

use crate::rig::{Driver, JOURNALS, Rig, assert_says, who_answers, with_both_drivers};
use crate::support::assert_has;

with_both_drivers!(
    a_namespace_that_is_gone_before_detach_leaves_nothing,
    an_empty_or_cut_record_still_detaches,
    ten_reboots_never_exhaust_a_small_network,
    an_empty_path_is_rewired_and_a_restart_touches_nothing,
    detach_replays_what_was_saved,
    gc_takes_the_dead_and_spares_the_living,
    a_namespace_that_is_not_ours_is_never_removed_or_touched,
);

fn a_namespace_that_is_gone_before_detach_leaves_nothing(rig: &Rig) {
    let name = "Not_nomad.a-name-long-enough-that-no-rule-has-room-for-all-of-it".repeat(3);
    rig.define(&rig.network(&name, 1));
    let attach = format!("attach web --network {name} -p 8080:80");
    rig.net(&attach);
    rig.net("detach web");
    let baseline = rig.snapshot();
    for round in 0..if full() || rig.driver == Driver::BuiltIn { 50 } else { 2 } {
        rig.net(&attach);
        rig.node.sh(["ip netns delete web", "umount /run/netns/web"][round % 2]);
        let output = rig.output("detach web");
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    rig.assert_as_before(&baseline, "");
}

fn an_empty_or_cut_record_still_detaches(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    let baseline = rig.baseline();
    rig.attach("neighbour -p 9090:80");
    let (with_neighbour, journal) = (rig.snapshot(), rig.node.path(format!("{JOURNALS}/web.jsonl")));
    for (share, loses_namespace) in
        [(0.0, false), (0.0, true), (0.05, false), (0.4, false), (0.8, false), (0.99, true)]
    {
        rig.attach("web -p 8080:80");
        let whole = fs::read(&journal).unwrap();
        fs::write(&journal, &whole[..(whole.len() as f64 * share) as usize]).unwrap();
        if loses_namespace {
            rig.node.ip("netns delete web");
        }
        assert_ne!(rig.net("list")[1]["state"], "attached");
        rig.net("detach web");
        rig.assert_as_before(&with_neighbour, &format!("with {share} of the record"));
    }
    rig.net("detach neighbour");
    rig.assert_as_before(&baseline, "");
}

fn ten_reboots_never_exhaust_a_small_network(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/29");
    for boot in 0..10 {
        rig.attach("web -p 8080:80/tcp");
        rig.attach(&format!("job{boot}"));
        assert_eq!(rig.node.sh("ls /var/lib/cni/networks/apps | grep -c ^10"), "2\n");
        rig.reboot(boot % 2 == 0);
        assert!(rig.net("list").iter().all(|each| each["state"] == "rebooted"));
    }
    assert_eq!(rig.net("gc").len(), 2);
    assert_eq!(rig.node.sh("ls /var/lib/cni/networks/apps /run/netns | grep -E '^(10|web|job)' || true"), "");
}

fn an_empty_path_is_rewired_and_a_restart_touches_nothing(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    let (first, before) = (rig.attach("web -p 8080:80"), rig.snapshot());
    {
        let _web = rig.serve("web");
        let client = rig.outside().traffic("client");
        let connection = client.connect(rig.node.v4(8080));
        connection.greeting();
        assert_eq!(rig.attach("web -p 8080:80"), first);
        assert_eq!(rig.net("gc").len(), 0);
        assert_says(
            &rig.refusal("attach web --network apps -p 8081:80"),
            &["with other settings; detach it first"],
        );
        connection.round_trips(1, 10);
    }
    rig.assert_as_before(&before, "after a restart");

    let ways = ["attach web --network apps -p 8080:80", "check --restore"];
    for (way, gets_a_namespace) in
        [false, true].into_iter().flat_map(|gets_one| ways.map(|way| (way, gets_one)))
    {
        rig.reboot(true);
        if gets_a_namespace {
            rig.node.sh("unshare --net=/run/netns/web true");
        }
        assert_eq!(rig.output("check web").status.code(), Some(1));
        rig.net(way);
        let _web = rig.serve("web");
        assert_eq!(who_answers(rig.outside(), rig.node.v4(8080)), "web");
    }
}

fn detach_replays_what_was_saved(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    let baseline = rig.baseline();
    rig.attach("web -p 8080:80");
    rig.node.sh("sed -i 's/apps/renamed/; s/br1/br9/' /run/net.d/apps.conflist");
    // Nor are the plugins' folders needed again.
    rig.node.run(crate::support::PODWIRE, &["net", "detach", "web"]);
    rig.assert_as_before(&baseline, "");
}

fn gc_takes_the_dead_and_spares_the_living(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    rig.baseline();
    rig.attach("nameless -p 8080:80");
    let nameless = rig.serve("nameless");
    rig.attach("well");
    rig.node.ip("netns delete nameless");
    let before = rig.snapshot();
    rig.attach("dead -p 9090:80");
    rig.node.ip("netns delete dead");

    let output = rig.output("gc");
    assert_eq!(output.stdout, "{\"id\":\"dead\",\"reason\":\"its namespace is gone\"}\n");
    assert_says(&output.stderr, &["nameless", "is still in it"]);
    rig.assert_as_before(&before, "");
    assert_eq!(who_answers(rig.outside(), rig.node.v4(8080)), "nameless");

    // Its address is given up, so its interface must go too.
    rig.net("detach nameless");
    assert!(!nameless.host.run("ip", &["link"]).contains("eth0"));
}

fn a_namespace_that_is_not_ours_is_never_removed_or_touched(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/24");
    rig.node.ip("netns add given");
    assert_has(
        &rig.attach("web --netns /run/netns/given --ifname net7"),
        json!({"netns": "/run/netns/given", "interface": "net7"}),
    );
    rig.net("detach web");
    assert!(!rig.node.sh("ip -n given link").contains("net7"));

    rig.attach("web");
    rig.node.sh("ip netns delete web; ip netns add web; ip -n web link add eth0 type veth peer name theirs");
    rig.net("detach web");
    assert_says(&rig.refusal("attach web --network apps"), &["has an interface eth0 already"]);
    assert_says(&rig.node.sh("ip -n web link"), &["eth0"]);
    wait_until("the old link to go", || !rig.snapshot().contains("10.77.1.3"));
}

#[test]
fn a_journal_of_the_first_format_is_listed_and_undone() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    rig.write(
        &format!("{JOURNALS}/web.jsonl"),
        include_str!("../../../cni/tests/fixtures/journal-1/workloads/web.jsonl"),
    );
    rig.write("/var/lib/cni/networks/apps/10.77.1.2", "web\r\neth0");
    let expected = json!({
        "id": "web", "network": "apps", "interface": "eth0", "addresses": ["10.77.1.2/24", "fd77:1::2/64"],
        "ports": [{"host": 8080, "to": 80, "proto": "tcp"}], "state": "rebooted",
    });
    assert_has(&rig.net("list")[0], expected);
    rig.net("gc");
    assert!(!rig.snapshot().contains("web") && !rig.snapshot().contains("10.77.1.2"));

    rig.write(&format!("{JOURNALS}/web.jsonl"), "{\"format\":2}\n");
    assert_says(&rig.refusal("detach web --force"), &["has format 2", "the release that wrote it"]);
}
