//! Entries that outlive their pods.

use podwire_lab::Lab;
use podwire_whois::ErrorKind::{self, NoPod, Unsure};

use crate::{Asker, config, connect, greeter};

#[test]
fn an_old_entry_names_neither_pod_by_its_latest_packet() {
    an_old_entry_names_neither_pod("0", [Unsure, Unsure]);
}

#[test]
fn an_old_entry_names_neither_pod_by_its_timestamp() {
    an_old_entry_names_neither_pod("1", [NoPod, Unsure]);
}

/// `expected` is for netlink and for the file.
fn an_old_entry_names_neither_pod(timestamps: &str, expected: [ErrorKind; 2]) {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    node.sysctl("net.netfilter.nf_conntrack_timestamp", timestamps);
    let (_server, to, askers) = (greeter(&lab), lab.outside().v4(80), Asker::both(&node));

    let first = node.pod("shop", "first").start();
    let client = first.traffic("client");
    let old = connect(&client, to);
    for asker in &askers {
        assert_eq!(asker.name(old).as_deref(), Ok("first"));
    }
    node.sh("cat /proc/net/nf_conntrack >/run/saved");
    // No FIN gets out, so the entry stays established.
    first.crash();
    for asker in &askers {
        assert_eq!(asker.name(old), Err(NoPod));
    }

    let second = node.pod("bank", "second").start();
    assert_eq!(second.ipv4(), first.ipv4());
    let client = second.traffic("client");
    let new = connect(&client, to);
    // Those that are opened now have never heard of the first pod.
    for askers in [askers, Asker::both(&node)] {
        for (asker, expected) in askers.iter().zip(expected) {
            assert_eq!(asker.name(old), Err(expected));
            assert_eq!(asker.name(new).as_deref(), Ok("second"));
        }
    }
    let from_a_copy = Asker::open(&node, config(&node).conntrack_file(node.path("/run/saved"))).unwrap();
    assert_eq!(from_a_copy.name(old), Err(Unsure));
}
