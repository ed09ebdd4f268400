//! Whatever NAT hides and whatever is lost, no `exact` names another owner, and no `none` covers a connection
//! that happened. The truth is the log of the model's servers.

use std::ops::ControlFlow;

use podwire_model::{Answer, Gap, Holder, Question, Scope, Verdict, When};
use podwire_store::{Limits, Reader, Writer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::network::{Logged, MAPPING_LIFE, Map, NODE, Network, Plane, TENANTS, cgroup};
use super::*;

#[derive(Clone, Debug)]
enum Step {
    Open {
        tenant: u64,
        port: u16,
        server: u8,
        proto: Proto,
        is_sampled: bool,
    },
    Send {
        which: usize,
        is_sampled: bool,
    },
    Close {
        which: usize,
    },
    Dropped {
        tenant: u64,
    },
    Invalid {
        which: usize,
    },
    Round,
    /// Long enough for NAT to forget every connection.
    Lull,
    LoseEvents,
    LoseRows,
    Stop,
    Switch(Plane),
}

fn plane() -> impl Strategy<Value = Plane> {
    let map = prop_oneof![Just(Map::True), Just(Map::Lying), Just(Map::Absent)];
    let beyond = (any::<bool>(), map).prop_map(|(is_tracked, map)| Plane::Beyond { is_tracked, map });
    prop_oneof![1 => Just(Plane::Routed), 2 => Just(Plane::Netfilter), 5 => beyond]
}

fn step(faults: u32) -> impl Strategy<Value = Step> {
    let (proto, is_sampled) =
        (prop_oneof![Just(Proto::TCP), Just(Proto::UDP)], || proptest::bool::weighted(0.4));
    let open = (0..TENANTS, 40000..40002_u16, 1..3_u8, proto, is_sampled()).prop_map(
        |(tenant, port, server, proto, is_sampled)| Step::Open { tenant, port, server, proto, is_sampled },
    );
    let fault = prop_oneof![
        Just(Step::LoseEvents),
        Just(Step::LoseRows),
        Just(Step::Stop),
        plane().prop_map(Step::Switch)
    ];
    prop_oneof![
        6 => open,
        6 => (0..16_usize, is_sampled()).prop_map(|(which, is_sampled)| Step::Send { which, is_sampled }),
        3 => (0..16_usize).prop_map(|which| Step::Close { which }),
        1 => (0..TENANTS).prop_map(|tenant| Step::Dropped { tenant }),
        1 => (0..16_usize).prop_map(|which| Step::Invalid { which }),
        6 => Just(Step::Round),
        2 => Just(Step::Lull),
        faults => fault,
    ]
}

struct Run {
    node: Node,
    network: Network,
    plane: Plane,
    folder: tempfile::TempDir,
    /// Since the latest round.
    elapsed: Duration,
    /// The plane has changed, and no sample has shown it yet.
    is_unchecked: bool,
    recent_gaps: Vec<Gap>,
}

impl Run {
    fn of(plane: Plane, steps: &[Step]) -> Self {
        let (mut node, folder) = (Node::new(), tempfile::tempdir().unwrap());
        for tenant in 0..TENANTS {
            node.directory.cgroup_created(
                cgroup(tenant),
                &format!("/system.slice/{tenant}.service"),
                Timestamp::MIN,
            );
        }
        let network = Network::default();
        let mut run = Self {
            node,
            network,
            plane,
            folder,
            elapsed: ms(0),
            is_unchecked: false,
            recent_gaps: Vec::new(),
        };
        run.start();
        (0..6).for_each(|_| run.round());
        steps.iter().for_each(|step| run.take(step));
        run.sample_a_change();
        (0..8).for_each(|_| run.round());
        run
    }

    fn take(&mut self, step: &Step) {
        if self.elapsed >= ms(450) {
            self.round();
        }
        self.elapsed += ms(20);
        let (at, count) = (self.node.now.monotonic + self.elapsed, self.network.connections.len().max(1));
        match *step {
            Step::Open { tenant, port, server, proto, is_sampled } => {
                let own = tuple(
                    proto,
                    &format!("10.0.0.{}:{port}", tenant + 2),
                    &format!("198.51.100.{server}:443"),
                );
                self.network.open(tenant, own, self.plane, at, is_sampled);
            }
            Step::Send { which, is_sampled } => self.network.send(which % count, at, is_sampled),
            Step::Close { which } => self.network.close(which % count, at),
            Step::Dropped { tenant } => self.network.attempt(
                tenant,
                tuple(Proto::TCP, &format!("10.0.0.{}:39999", tenant + 2), "198.51.100.1:443"),
                at,
            ),
            Step::Invalid { which } => self.network.leak(which % count, at),
            Step::Round => self.round(),
            Step::Lull => {
                self.round();
                self.pass(MAPPING_LIFE);
                self.network.collect(self.node.now.monotonic);
                self.round();
            }
            Step::LoseEvents => {
                self.network.events.clear();
                self.node.tracker.on_events_lost(self.node.now);
                self.node.tracker.add_gap(Gap::EVENTS_LOST, after(self.node.now, ROUND));
                list(&mut self.node.tracker, self.network.entries(), after(self.node.now, self.elapsed));
            }
            Step::LoseRows => {
                self.network.readout.rows.clear();
                self.network.readout.overflow_packets += 1;
            }
            Step::Stop => {
                self.sample_a_change();
                self.round();
                // It is killed, and what happens meanwhile reaches nobody.
                self.node.store = None;
                self.network.send(0, self.node.soon(10), false);
                (self.network.events, self.network.readout) = Default::default();
                self.node.now = after(self.node.now, ms(1000));
                self.start();
                // Connections of an earlier plane may vouch for this one.
                self.is_unchecked = self.network.connections.iter().any(|it| it.plane != self.plane);
            }
            Step::Switch(plane) => {
                self.sample();
                (self.plane, self.is_unchecked) = (plane, true);
            }
        }
    }

    /// The wire check goes by samples. So a plane must last until each of its routes has had one, and so must the
    /// agent that meets a change.
    fn sample(&mut self) {
        self.round();
        let port = 41000 + self.network.connections.len() as u16;
        for proto in [Proto::TCP, Proto::UDP] {
            self.take(&Step::Open { tenant: 0, port, server: 9, proto, is_sampled: true });
        }
        self.round();
        self.is_unchecked = false;
    }

    fn sample_a_change(&mut self) {
        if self.is_unchecked {
            self.sample();
        }
    }

    fn start(&mut self) {
        let node = &mut self.node;
        let limits = Limits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
        let mut store = Writer::open(self.folder.path(), limits, node.now.timestamp()).unwrap();
        store.set_addresses(&[NODE.parse().unwrap()], &[]);
        node.tracker = Tracker::new(node.tracker.settings.clone(), node.now);
        node.tracker.set_addresses([NODE.parse().unwrap()].into());
        list(&mut node.tracker, self.network.entries(), node.now);
        node.tracker.adopt(self.network.survey(), store.unfinished().unwrap(), node.now);
        node.store = Some(store);
    }

    fn pass(&mut self, time: Duration) {
        for _ in 0..3 {
            self.node.now = after(self.node.now, time / 3);
            self.round();
        }
    }

    fn round(&mut self) {
        let (node, network) = (&mut self.node, &mut self.network);
        (node.now, self.elapsed) = (after(node.now, ROUND), ms(0));
        network.events.drain(..).for_each(|event| node.tracker.on_event(event, node.now));
        let entries = network.entries();
        let polled = node.tracker.due_for_polling(node.now, false);
        let readout = std::mem::take(&mut network.readout);
        for tuple in node.tracker.unmatched(&readout) {
            let found = entries.iter().find(|entry| entry.key.original == tuple);
            found.into_iter().for_each(|entry| node.tracker.on_found(entry.clone(), node.now));
        }
        node.tracker.on_readout(readout, &node.directory, node.now);
        for key in polled {
            node.tracker.on_polled(&key, entries.iter().find(|entry| entry.key == key).cloned(), node.now);
        }
        node.tracker.consult(network, node.now);
        self.recent_gaps.retain(|gap| node.now.timestamp().since(gap.to) < ms(3000));
        self.recent_gaps.extend(node.report());
        self.ask_about_the_present();
    }

    /// About the connections that have just been heard from, by their whole tuples.
    fn ask_about_the_present(&self) {
        let (tracker, now) = (&self.node.tracker, self.node.now.monotonic);
        let is_open = |line: &Logged| {
            self.network.connections.iter().any(|it| it.is_open && it.wire == Some(line.wire))
        };
        let fresh = self.network.log.iter().filter(|line| line.at + ROUND > now && is_open(line));
        for line in fresh.filter(|_| !self.is_unchecked) {
            let question = questions(line, None)[0];
            if !tracker.has_more_to_come(&question) {
                let records = tracker.candidates(&question).into_iter().map(|it| it.record).collect();
                let holder =
                    if tracker.is_node_address(line.wire.src.ip) { Holder::Node } else { Holder::Workload };
                assert_is_honest(&Answer::judge(&question, records, self.recent_gaps.clone(), holder), line);
            }
        }
    }

    /// Each line of the log, with the history's answers: by both ends, by ours, and by theirs.
    fn answers(&self) -> Vec<(Logged, [Answer; 3])> {
        let reader = Reader::new(self.folder.path());
        let answer = |line: &Logged| {
            let when = When::new(self.node.now.timestamp_of(line.at), ms(200));
            questions(line, Some(when))
                .map(|it| reader.whois(&it, &Scope::EVERYTHING, &mut || ControlFlow::Continue(())).unwrap())
        };
        self.network.log.iter().map(|line| (*line, answer(line))).collect()
    }
}

fn after(now: Clock, time: Duration) -> Clock {
    Clock { monotonic: now.monotonic + time, wall: now.wall + time }
}

fn questions(line: &Logged, when: Option<When>) -> [Question; 3] {
    let (ours, theirs) = (Some(line.wire.src), Some(line.wire.dst));
    [(ours, theirs), (ours, None), (None, theirs)].map(|(address, peer)| Question {
        address,
        peer,
        proto: Some(line.wire.proto),
        when,
    })
}

#[track_caller]
fn assert_is_honest(answer: &Answer, line: &Logged) {
    let name = Some(format!("{}.service", line.tenant));
    let names_it = answer.matches.iter().any(|record| record.owner.identity.name == name);
    let is_honest = match answer.answer {
        Verdict::Exact => names_it,
        Verdict::None => false,
        Verdict::Ambiguous | Verdict::NotRecorded => names_it || !answer.gaps.is_empty(),
    };
    assert!(is_honest, "{line:?}: {answer:?}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: if std::env::var_os("PODWIRE_FULL").is_some() { 600 } else { 60 },
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_exact_names_another_owner_and_no_none_covers_a_connection(
        plane in plane(),
        steps in proptest::collection::vec(step(3), 1..50),
    ) {
        for (line, answers) in Run::of(plane, &steps).answers() {
            answers.iter().for_each(|answer| assert_is_honest(answer, &line));
        }
    }

    /// Doubting everything would be honest too.
    #[test]
    fn what_a_lone_tenant_was_seen_to_begin_is_exact(plane in plane(), steps in proptest::collection::vec(step(0), 1..25)) {
        let alone = steps.into_iter().filter_map(|step| match step {
            Step::Open { port, server, proto, is_sampled, .. } => Some(Step::Open { tenant: 0, port, server, proto, is_sampled }),
            Step::Dropped { .. } | Step::Lull => None,
            other => Some(other),
        });
        for (line, [by_both_ends, ..]) in Run::of(plane, &Vec::from_iter(alone)).answers() {
            prop_assert!(!line.is_visible || by_both_ends.answer == Verdict::Exact, "{line:?}: {by_both_ends:?}");
        }
    }

    #[test]
    fn under_netfilter_no_tenant_casts_doubt_on_another(steps in proptest::collection::vec(step(0), 1..25)) {
        let first = Step::Open { tenant: 0, port: 39000, server: 1, proto: Proto::TCP, is_sampled: false };
        let answers = Run::of(Plane::Netfilter, &[vec![first], steps].concat()).answers();
        for (line, [by_both_ends, ..]) in &answers {
            let is_shared = answers.iter().any(|(other, _)| other.wire == line.wire && other.tenant != line.tenant);
            prop_assert!(is_shared || by_both_ends.answer == Verdict::Exact, "{line:?}: {by_both_ends:?}");
        }
    }
}
