//! Pods take turns at a few addresses, while the watch lags and breaks. The truth is known throughout.

use std::collections::BTreeMap;

use super::*;

const END: i64 = 400;
const ADDRESSES: [&str; 2] = ["10.244.1.5", "10.244.1.6"];

struct Life {
    name: String,
    ip: &'static str,
    held: std::ops::Range<i64>,
}

/// When it reaches the API server, the pod, and whether it is deleted.
type Event = (i64, Value, bool);

fn history(random: &mut fastrand::Rng) -> (Vec<Life>, Vec<Event>) {
    let (mut lives, mut events) = (Vec::new(), Vec::new());
    for ip in ADDRESSES {
        let mut free = 5;
        while free < END - 100 {
            let name = format!("p{}", lives.len());
            let longest = if random.bool() { 5 } else { 60 };
            let from = free + random.i64(0..longest);
            let until = from + random.i64(1..longest);
            let running = pod(&name, &[ip]);
            events.push((from - random.i64(0..4), pod(&name, &[]), false));
            let shown = from + random.i64(0..10);
            if random.bool() {
                let finished = until + random.i64(0..2);
                events.extend((shown < finished).then(|| (shown, running.clone(), false)));
                events.push((finished, with(running, "status", "phase", json!("Succeeded")), false));
            } else {
                let told = random.i64(from..=until);
                events.extend((shown < told).then(|| (shown, running.clone(), false)));
                events.push((told, terminating(running.clone()), false));
                events.push((until + random.i64(0..20), terminating(running), true));
            }
            lives.push(Life { name, ip, held: from..until });
            free = until;
        }
    }
    events.sort_by_key(|(seconds, ..)| *seconds);
    (lives, events)
}

#[test]
fn a_final_name_is_never_anothers_and_holds_since_it_says() {
    let (mut named, mut asked) = (0, 0);
    for seed in 0..150 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (lives, events) = history(random);
        let broken = random.i64(20..END);
        let (outage, relists) = (broken..broken + random.i64(1..80), random.bool());
        let (mut state, mut stored, mut delivered) = (ClusterState::small(), BTreeMap::new(), 0);
        for now in 1..END {
            let happened = events.partition_point(|(seconds, ..)| *seconds <= now);
            for (_, pod, is_deleted) in events[..happened].iter().filter(|(seconds, ..)| *seconds == now) {
                stored.insert(pod["metadata"]["name"].to_string(), (!is_deleted).then(|| pod.clone()));
            }
            if outage.contains(&now) {
                state.pods.coverage.broke(at(now));
            } else if now == outage.end && relists {
                state.list::<api::Pod>(now, stored.values().flatten().cloned().collect());
                delivered = happened;
            } else {
                state.pods.coverage.resumed(at(now));
                for (_, pod, is_deleted) in &events[delivered..happened] {
                    state.apply(parse::<api::Pod>(pod.clone()), *is_deleted, at(now));
                }
                delivered = happened;
            }
            let (ip, then) = (ADDRESSES[random.usize(..2)], now - random.i64(0..60));
            let found = state.ask(ip, then, now);
            let Some(truth) = lives.iter().find(|life| life.ip == ip && life.held.contains(&then)) else {
                continue;
            };
            asked += 1;
            if let (true, Some(name)) = (found.is_final, &found.peer.identity.name) {
                named += 1;
                assert_eq!(
                    *name, truth.name,
                    "seed {seed}: {ip} at {then}, asked at {now}, outage {outage:?}"
                );
                let since = (found.since.millis() - at(0).millis()) / 1000;
                assert_eq!(state.ask(ip, random.i64(since..=then), now).peer, found.peer, "seed {seed}");
            }
        }
    }
    assert!(named * 2 > asked, "only {named} of {asked} were named");
}
