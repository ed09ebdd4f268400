//! Records with an end that is not known.

use podwire_model::{Change, Gap};
use podwire_store::{Limits, Writer};

use crate::fixture::*;

fn hidden(mut change: Change) -> Change {
    (change.record.outside, change.record.outside_unknown) = (None, true);
    change
}

fn own_the_address(writer: &mut Writer) {
    writer.set_addresses(
        &["192.0.2.11", "2001:db8::11"].map(|ip| ip.parse().unwrap()),
        &["203.0.113.9=192.0.2.11".parse().unwrap()],
    );
    writer.write(&[], &[], at(0)).unwrap();
}

/// One of each sort, 100 s apart, and a plain one that is surely another owner's beside the first.
fn doubtful() -> Vec<Change> {
    let mut changes = vec![
        hidden(ended(1, 100, 100, 1)),
        of("bank", 5000, ended(2, 100, 100, 1)),
        ended(3, 200, 200, 1),
        ended(4, 300, 300, 1),
        ended(5, 400, 400, 1),
    ];
    changes[1].record.local = "10.244.1.3:5000".parse().unwrap();
    changes[2].record.backend_unknown = true;
    let redirected = &mut changes[3].record;
    (redirected.outside, redirected.backend) = (None, "127.0.0.1:15001".parse().ok());
    let leg = &mut changes[4].record;
    (leg.local, leg.outside) = ("10.244.9.9:41000".parse().unwrap(), None);
    (leg.remote, leg.peer) = ("10.244.1.2:8080".parse().unwrap(), leg.owner.clone());
    leg.peer.watched = true;
    changes
}

#[test]
fn candidates_are_found_in_every_form() {
    let (history, mut writer) = History::started();
    own_the_address(&mut writer);
    writer.write(&[doubtful(), vec![hidden(open(6, 500, 500, 1))]].concat(), &[], at(600)).unwrap();

    history.in_each_form(&mut writer, 600, || {
        for (address, peer, time, expected) in [
            ("192.0.2.11:9", "192.0.2.1:80", 100, "ambiguous 1"),
            ("203.0.113.9:9", "", 100, "ambiguous 1"),
            ("192.0.2.11:5000", "", 100, "ambiguous 2 1"),
            ("192.0.2.11:9", "192.0.2.1:81", 100, "none"),
            ("[2001:db8::11]:9", "", 100, "none"),
            ("10.244.1.3:9", "", 100, "none"),
            ("198.51.100.7:9", "", 100, "not-recorded"),
            ("10.244.1.2:47244", "", 100, "exact 1"),
            ("192.0.2.11:37250", "10.244.2.2:8080", 200, "ambiguous 3"),
            ("", "10.244.2.2", 200, "ambiguous 3"),
            ("192.0.2.11:37250", "192.0.2.1:80", 200, "exact 3"),
            ("10.244.1.2:9", "10.244.2.2:8080", 300, "ambiguous 4"),
            ("10.244.9.9:41000", "", 400, "ambiguous 5"),
            ("10.244.9.9:9", "", 400, "not-recorded"),
            ("192.0.2.11:9", "", 550, "ambiguous 6"),
        ] {
            assert_eq!(history.whois(address, peer, time), expected, "{address} {peer} at {time}");
        }
    });
}

#[test]
fn evicted_candidates_leave_their_gap() {
    let history = History::new();
    let mut writer = Writer::open(&history.dir, Limits { max_disk: 2 << 20, ..ROOMY }, at(0)).unwrap();
    own_the_address(&mut writer);
    writer.write(&doubtful(), &[], at(400)).unwrap();
    let mut compactor = writer.compactor();
    let is_evicted = |nth: u64| {
        let now = 1000 + 10 * nth.cast_signed();
        let flood: Vec<_> =
            (0..500).map(|each| bulky(ended(100 + 500 * nth + each, now, now, 1 << 40))).collect();
        writer.write(&flood, &[], at(now)).unwrap();
        catch_up(&mut compactor);
        history.gaps(0, 500).iter().any(|gap| gap.contains("shop were evicted"))
    };
    assert!((0..400).any(is_evicted));

    for (address, peer, time) in [
        ("192.0.2.11:9", "192.0.2.1:80", 100),
        ("192.0.2.11:37250", "10.244.2.2:8080", 200),
        ("10.244.1.2:9", "10.244.2.2:8080", 300),
    ] {
        let answer = history.ask(&question(address, peer, time, 30));
        assert!(answer.gaps.iter().any(|gap| gap.reason.contains("evicted")), "{address} {peer}: {answer:?}");
    }
    assert_eq!(history.whois("[2001:db8::11]:9", "", 100), "none");
}

#[test]
fn what_passes_unseen_is_a_gap_for_whois_alone() {
    let (history, mut writer) = History::started();
    own_the_address(&mut writer);
    let gap = Gap { from: at(50), to: at(150), reason: Gap::PASSING_UNSEEN.to_owned() };
    writer.write(&[ended(1, 100, 100, 1)], &[gap], at(200)).unwrap();
    history.in_each_form(&mut writer, 200, || {
        assert_eq!(history.whois("192.0.2.11:9", "", 100), "not-recorded");
        assert_eq!(history.whois("192.0.2.11:37250", "", 100), "ambiguous 1");
        assert_eq!(history.whois("192.0.2.11:37250", "192.0.2.1", 100), "exact 1");
        assert_eq!(history.gaps(10, 190), [""; 0]);
    });
}
