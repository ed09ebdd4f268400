//! Crowded gateways with few ports. The truth is the connection from which a question was made.

use super::*;

const PEERS: [&str; 4] = ["198.51.100.7:22", "198.51.100.7:443", "198.51.100.8:22", "198.51.100.9:25"];

/// Google gives each VM its own ports. Either cloud lets connections to different peers share one.
fn traffic(random: &mut fastrand::Rng, is_google: bool) -> Vec<Connection> {
    let mut all = Vec::<Connection>::new();
    for _ in 0..random.usize(10..200) {
        let (node, start) = (random.u16(0..3), random.i64(100..3000));
        let length = if random.u8(..10) == 0 { random.i64(..500).max(0) + 100 } else { random.i64(0..5) };
        let port = 1024 + if is_google { 8 * node + random.u16(..8) } else { random.u16(..24) };
        let (pod, inside) =
            (format!("p{node}{}", random.u8(..3)), format!("10.0.0.1{}:400{}", node + 1, random.u8(..10)));
        let new = connection(&pod, &inside, port, PEERS[random.usize(..4)], (start, start + length));
        let clashes = |old: &Connection| {
            let is_near = old.start <= new.end + 5 && new.start <= old.end + 5;
            is_near && old.peer == new.peer && (old.port == new.port || old.inside == new.inside)
        };
        if !all.iter().any(clashes) {
            all.push(Connection { bytes: 1000 + random.u64(..4), ..new });
        }
    }
    all
}

/// The share of answers that are exact, all of which are right.
fn exact_share(
    is_google: bool,
    log: impl Fn(&mut fastrand::Rng, &[Connection]) -> String,
    has_stranger: bool,
) -> f64 {
    let (mut exact, mut total) = (0, 0);
    let seeds = if std::env::var_os("PODWIRE_FULL").is_some() { 300 } else { 15 };
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let all = traffic(&mut random, is_google);
        let mut history = History::of(&all);
        history.records.retain(|record| !has_stranger || &*record.node != "10.0.0.13");
        let ask = |it: &Connection| {
            let peers =
                [it.peer.to_string(), it.peer.ip.to_string(), format!("0.0.0.0:{}", it.peer.port.unwrap())];
            let (port, peer) = (Some(it.port).filter(|_| random.u8(..4) > 0), peers.get(random.usize(..4)));
            question(port, peer.map(String::as_str), random.i64(it.start..=it.end) + random.i64(-29..=29))
        };
        let questions: Vec<_> = all.iter().map(ask).collect();
        let logs = read(&[log(&mut random, &all).as_bytes()], &questions).unwrap();
        for (truth, question) in all.iter().zip(questions) {
            let traced = history.follow(&logs, question);
            total += 1;
            if traced.answer.answer == Verdict::Exact {
                assert_eq!(
                    traced.brief(),
                    format!("exact {}", truth.pod),
                    "seed {seed}: {truth:?} {question:?} {:?}",
                    traced.links
                );
                exact += 1;
            }
        }
    }
    f64::from(exact) / f64::from(total)
}

#[test]
fn cloud_nat_never_gives_a_wrong_name() {
    assert!(exact_share(true, |_, all| cloud_nat(all), false) > 0.7);
    assert!(exact_share(true, |_, all| cloud_nat(all), true) > 0.4);
}

#[test]
fn nor_does_it_with_entries_left_out() {
    let log = |random: &mut fastrand::Rng, all: &[Connection]| {
        cloud_nat(&Vec::from_iter(all.iter().filter(|_| random.u8(..4) > 0).cloned()))
    };
    assert!(exact_share(true, log, false) > 0.4);
}

#[test]
fn a_flow_log_never_gives_a_wrong_name() {
    for (is_custom, has_stranger) in [(true, false), (true, true), (false, false), (false, true)] {
        let log = |random: &mut fastrand::Rng, all: &[Connection]| {
            let mut lines = flow_log(&[], is_custom);
            for (it, leg) in all.iter().flat_map(|it| [(it, 0), (it, 1)]) {
                let late = random.i64(0..60);
                lines += &Connection { start: it.start + late, end: it.end + late, ..it.clone() }
                    .legs(is_custom)[leg];
            }
            lines
        };
        assert!(exact_share(false, log, has_stranger) > if has_stranger { 0.1 } else { 0.3 });
    }
}
