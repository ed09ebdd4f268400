//! One tenant floods a small disk beside a quiet one.

use podwire_model::{Change, Scope, Verdict};
use podwire_store::{Limits, Writer};

use crate::fixture::*;

const SMALL: Limits = Limits { max_disk: 2 << 20, ..ROOMY };
const ROUNDS: i64 = 200;
const FLOOD: i64 = 500;

/// In each round of 10 s, one bulk copy and many tiny connections.
fn round(round: i64) -> Vec<Change> {
    let (now, mut tiny) = (round * 10, of("flood", 0, ended(0, round * 10, round * 10, 60)));
    tiny.record.remote = "198.51.100.1:25".parse().unwrap();
    let tiny = (round * FLOOD..(round + 1) * FLOOD).map(|n| {
        tiny.record.id.0 = 1000 + n as u64;
        tiny.record.outside.as_mut().unwrap().port = Some(10_000 + (n % 50_000) as u16);
        bulky(tiny.clone())
    });
    tiny.chain([of("quiet", 1000 + round as u16, ended(round as u64, now, now, 1 << 30))]).collect()
}

fn flooded(compacts: impl Fn(i64) -> bool) -> (History, Writer) {
    let history = History::new();
    let mut writer = Writer::open(&history.dir, SMALL, at(-100)).unwrap();
    writer.set_addresses(&["192.0.2.11".parse().unwrap()], &[]);
    let mut compactor = writer.compactor();
    for nth in 0..ROUNDS {
        writer.write(&round(nth), &[], at(nth * 10)).unwrap();
        if compacts(nth) {
            catch_up(&mut compactor);
        }
        assert!(history.bytes_on_disk() <= SMALL.max_disk + 100, "in round {nth}");
    }
    (history, writer)
}

#[test]
fn a_flood_evicts_its_own_history_first() {
    let (history, _writer) = flooded(|_| true);
    assert_eq!(history.reader.summary().unwrap().history_from, at(-100));
    for nth in 0..ROUNDS {
        assert_eq!(
            history.whois(&format!("192.0.2.11:{}", 1000 + nth), "192.0.2.1", nth * 10),
            format!("exact {nth}")
        );
    }

    // What went is a gap, at whatever stage its summary is.
    let verdicts: Vec<_> = (0..ROUNDS)
        .map(|nth| {
            let address = format!("192.0.2.11:{}", 10_000 + nth * FLOOD % 50_000);
            history.ask(&question(&address, "198.51.100.1:25", nth * 10, 1)).answer
        })
        .collect();
    let evicted = verdicts.iter().take_while(|verdict| **verdict == Verdict::NotRecorded).count();
    assert!((50..180).contains(&evicted), "{verdicts:?}");
    assert!(verdicts[evicted + 1..].iter().all(|verdict| *verdict == Verdict::Exact), "{verdicts:?}");
    assert_eq!(
        history.gaps(0, 1)[0].split_once(' ').unwrap().1,
        "records of namespace flood were evicted to stay within --max-disk"
    );

    // It is no gap to another tenant, who would learn from it whom the flood went to.
    let asked = question("", "198.51.100.1:25", 0, 1);
    let verdict = |namespace: &str| {
        let scope = Scope::from_iter([namespace.to_owned()]);
        history.reader.whois(&asked, &scope, &mut || std::ops::ControlFlow::Continue(())).unwrap().answer
    };
    assert_eq!(["flood", "other"].map(verdict), [Verdict::NotRecorded, Verdict::None]);

    // While a summary has its ports, they alone tell the tenants apart.
    let lately = evicted as i64 - 1;
    assert_eq!(
        history.whois(&format!("192.0.2.11:{}", 1000 + lately), "", lately * 10 + 25),
        format!("exact {lately}")
    );

    let sums: Vec<_> = history
        .totals(ALL_TIME, "", "namespace")
        .iter()
        .map(|total| (total.sum.bytes, total.sum.connections))
        .collect();
    assert_eq!(sums, [(200 << 30, 200), (100_000 * 60, 100_000)]);
    let by_pid = history.totals(ALL_TIME, "namespace=flood", "pid");
    assert_eq!((by_pid[1].overflow, by_pid[0].sum.bytes + by_pid[1].sum.bytes), (true, 100_000 * 60));
}

#[test]
fn many_like_tenants_are_evicted_in_few_rewrites() {
    let history = History::new();
    let mut writer = Writer::open(&history.dir, SMALL, at(0)).unwrap();
    let (mut compactor, mut steps) = (writer.compactor(), 0);
    for round in 0..ROUNDS {
        let (now, ids) = (round * 10, (round * FLOOD..(round + 1) * FLOOD).map(i64::cast_unsigned));
        let changes: Vec<_> =
            ids.map(|id| bulky(of(&format!("n{}", id % 20), 1, ended(id, now, now, 1)))).collect();
        writer.write(&changes, &[], at(now)).unwrap();
        steps += (0..).take_while(|_| compactor.step(&false.into()).unwrap()).count();
    }
    let evicted = history.gaps(0, DAY).iter().filter(|gap| gap.contains("evicted")).count();
    // Packing, compacting and weighing each of some 25 slices takes 75 steps.
    assert!(evicted >= 20 && steps < 150, "{evicted} gaps, {steps} steps");
}

#[test]
fn max_disk_holds_while_the_compactor_falls_behind() {
    let (history, _writer) = flooded(|nth| nth % 80 == 79);
    assert!(history.reader.summary().unwrap().history_from > at(0));
    assert_eq!(history.whois("192.0.2.11:1000", "192.0.2.1", 0), "not-recorded");
    assert_eq!(history.whois("192.0.2.11:1190", "192.0.2.1", 1900), "exact 190");
}
