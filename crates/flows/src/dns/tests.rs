use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// RFC 1035's wire form of: `name` is a CNAME of `cdn`, which has `address` for 5 seconds.
fn answer(name: &str, address: Ipv4Addr) -> Vec<u8> {
    let mut message = vec![0, 1, 0x81, 0x80, 0, 1, 0, 2, 0, 0, 0, 0];
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, 1, 0, 1]);
    message.extend(b"\xc0\x0c\0\x05\0\x01\0\0\0\x05\0\x05\x03cdn\0");
    message.extend(b"\x03cdn\0\0\x01\0\x01\0\0\0\x05\0\x04");
    message.extend(address.octets());
    message
}

fn piece(cgroup: u64, second: u64, sequence: Option<u32>, payload: &[u8]) -> Piece<'_> {
    Piece { cookie: 1, cgroup, at: Duration::from_secs(second), sequence, is_hello: false, payload }
}

fn name(dns: &Dns, address: impl Into<IpAddr>, cgroup: u64, second: u64) -> Option<String> {
    let is_sibling = |other| other / 10 == cgroup / 10;
    dns.cache
        .name(address.into(), Duration::from_secs(second), cgroup, is_sibling)
        .map(|name| name.to_string())
}

#[test]
fn a_workload_gets_the_name_that_it_had_last_asked_for_and_never_anothers() {
    let mut dns = Dns::default();
    for (cgroup, second, asked) in [(10, 1, "A.Example"), (20, 2, "other.example"), (10, 5, "b.example")] {
        dns.on_piece(piece(cgroup, second, None, &answer(asked, ADDRESS)));
    }
    for (cgroup, second, expected) in [
        (10, 0, None),
        (10, 3, Some("a.example")),
        (10, 60, Some("b.example")),
        (11, 3, Some("a.example")),
        (30, 3, None),
        (10, 9999, None),
    ] {
        assert_eq!(name(&dns, ADDRESS, cgroup, second).as_deref(), expected, "{cgroup} at {second}");
    }
}

#[test]
fn a_truncated_or_malformed_answer_is_counted_and_names_nothing() {
    let (mut dns, whole) = (Dns::default(), answer("a.example", ADDRESS));
    let mut flagged = whole.clone();
    flagged[2] |= 2;
    (0..whole.len())
        .map(|length| &whole[..length])
        .chain([&flagged[..]])
        .for_each(|bad| dns.on_piece(piece(10, 1, None, bad)));
    assert_eq!((dns.skipped, dns.cache.len()), (whole.len() as u64 + 1, 0));
}

#[test]
fn a_flood_of_answers_levels_off_and_keeps_the_latest() {
    let mut dns = Dns::default();
    let count = cache::MAX_ANSWERS as u32 + 100;
    dns.cache.insert(Ipv4Addr::BROADCAST.into(), 11, &"quiet".into(), Duration::ZERO, 5);
    (0..count).for_each(|number| {
        dns.cache.insert(
            Ipv4Addr::from(number).into(),
            10,
            &"a".into(),
            Duration::from_millis(number.into()),
            5,
        )
    });
    assert!(dns.cache.len() <= cache::MAX_ANSWERS);
    assert_eq!(name(&dns, Ipv4Addr::BROADCAST, 11, 100), Some("quiet".into()));
    assert_eq!(
        (name(&dns, Ipv4Addr::from(0), 10, 100), name(&dns, Ipv4Addr::from(count - 1), 10, 100)),
        (None, Some("a".into()))
    );
}

#[test]
fn an_address_keeps_its_latest_eight_names() {
    let mut dns = Dns::default();
    for second in 1..=9 {
        dns.on_piece(piece(10, second, None, &answer(&format!("n{second}.example"), ADDRESS)));
    }
    assert_eq!((name(&dns, ADDRESS, 10, 1), name(&dns, ADDRESS, 10, 2)), (None, Some("n2.example".into())));
}

#[test]
fn one_unfinished_answer_too_many_has_the_others_skipped_and_counted() {
    let mut dns = Dns::default();

    dns.on_piece(Piece { cookie: 1000, ..piece(11, 1, Some(0), &[0, 50, 0]) });
    for cookie in 0..=127 {
        assert_eq!(dns.skipped, 0);
        dns.on_piece(Piece { cookie, ..piece(10, 1, Some(0), &[0, 50, 0]) });
    }
    assert_eq!(dns.skipped, 127);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn answers_over_tcp_are_whole_wherever_the_segments_fall(first: u32, size in 1..200_usize, repeated in 0..5_usize) {
        let framed = |number: u8| {
            let message = answer(&format!("n{number}.example"), Ipv4Addr::new(10, 0, 0, number));
            [&(message.len() as u16).to_be_bytes()[..], &message].concat()
        };
        let (stream, mut dns) = ([framed(1), framed(2), framed(3)].concat(), Dns::default());
        for start in (0..stream.len()).step_by(size) {
            // In the middle of a message, a segment may repeat some of the one before.
            let from = if start % framed(1).len() == 0 { start } else { start.saturating_sub(repeated) };
            let segment = &stream[from..stream.len().min(start + size)];
            dns.on_piece(piece(10, 1, Some(first.wrapping_add(from as u32)), segment));
        }
        for number in 1..=3 {
            prop_assert_eq!(name(&dns, Ipv4Addr::new(10, 0, 0, number), 10, 2), Some(format!("n{number}.example")));
        }
        prop_assert_eq!(dns.skipped, 0);
    }
}
