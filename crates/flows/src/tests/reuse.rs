//! Random connections that reuse a few tuples, against the model of who really had which entry.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
struct Plan {
    port: u16,
    backend: u8,
    pause: Duration,
    life: Duration,
    is_answered: bool,
}

enum Happening {
    Event(Event),
    Row(Row),
    Release(Release),
}

fn plan() -> impl Strategy<Value = Plan> {
    let span = || prop_oneof![40 => 100..2_000_u64, 1 => 100..900_000_u64].prop_map(Duration::from_micros);
    (40000..40003_u16, 1..9_u8, span(), span(), proptest::bool::weighted(0.8)).prop_map(
        |(port, backend, pause, life, is_answered)| Plan { port, backend, pause, life, is_answered },
    )
}

/// What the kernel reports, and when. `delay` is from `connect()` to conntrack.
fn act_out(plans: &[Plan], delay: Duration, has_timestamps: bool) -> Vec<(Duration, Happening)> {
    let mut script = Vec::new();
    let mut lingering = BTreeMap::<u16, Translation>::new();
    let mut now = START;
    let stamp = |time| has_timestamps.then_some(BOOT + time);
    for (cookie, plan) in (1..).zip(plans) {
        now += plan.pause;
        let client = format!("10.0.0.2:{}", plan.port);
        let dialled = tuple(Proto::TCP, &client, "10.96.0.80:80");
        let new = entry(dialled, tuple(Proto::TCP, &format!("10.0.1.{}:8080", plan.backend), &client));
        let (opened, born, closed) = (now, now + delay, now + delay + plan.life);
        if let Some(old) = lingering.insert(plan.port, Translation { started: stamp(born), ..new.clone() }) {
            let died = born - Duration::from_micros(1);
            script.push((
                died,
                Happening::Event(Event::Destroyed(Translation { stopped: stamp(died), ..old })),
            ));
        }
        script.push((born, Happening::Event(Event::New(new))));

        if plan.is_answered {
            let answered = born + Duration::from_micros(20);
            script.push((answered, Happening::Row(connecting(cookie, dialled, opened, answered))));
            script.push((closed, Happening::Row(with_fins(connected(cookie, dialled, closed, closed)))));
        } else {
            let syn = Row { received: Flags::default(), ..connecting(cookie, dialled, opened, opened) };
            script.push((born, Happening::Row(syn)));
        }
        let state = if plan.is_answered { SocketState::Closed } else { SocketState::Connecting };
        script.push((closed, Happening::Release(Release { cookie, at: closed, state })));
        now = closed;
    }
    script
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn each_connection_has_its_own_backend_and_counts_and_nothing_is_left(
        plans in proptest::collection::vec(plan(), 1..120),
        delay in 2..80_u64,
        has_timestamps: bool,
    ) {
        let mut node = Node::new();
        let mut script = act_out(&plans, Duration::from_micros(delay), has_timestamps).into_iter().peekable();
        while script.peek().is_some() {
            let (mut events, mut rows, mut releases) = (Vec::new(), Vec::new(), Vec::new());
            while let Some((_, happening)) = script.next_if(|(at, _)| *at <= node.now.monotonic + ROUND) {
                match happening {
                    Happening::Event(event) => events.push(event),
                    Happening::Row(row) => rows.push(row),
                    Happening::Release(release) => releases.push(release),
                }
            }
            node.round(events, rows, releases);
        }
        node.wait(ms(8000));

        let records = node.records();
        prop_assert_eq!(records.len(), plans.len());
        for (record, plan) in records.iter().zip(&plans) {
            prop_assert_eq!(record.backend.unwrap().to_string(), format!("10.0.1.{}:8080", plan.backend));
            prop_assert_eq!(record.counts.unwrap().tx_packets, 1 + u64::from(plan.is_answered));
            let intervals: Vec<_> = node.intervals.iter().filter(|each| each.record.id == record.id).collect();
            let sent: u64 = intervals.iter().map(|each| each.record.counts.unwrap().tx_bytes).sum();
            prop_assert_eq!(sent, record.counts.unwrap().tx_bytes);
            prop_assert!(intervals.windows(2).all(|pair| pair[0].to == pair[1].from && !pair[0].is_final));
            prop_assert!(intervals.last().unwrap().is_final && record.end >= Some(record.start));
        }
        prop_assert_eq!(node.tracker.open_connections(), 0);
        prop_assert!(node.tracker.nat.is_empty());
    }
}
