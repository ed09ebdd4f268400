//! The wall clock is stepped while the tracker feeds a real store.

use std::ops::ControlFlow;

use podwire_model::{Question, Scope, When};
use podwire_store::{Limits, Reader, Writer};

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_stepped_clock_loses_no_record_and_ends_none_before_its_start() {
    let steps: [fn(Duration) -> Duration; 4] =
        [|wall| wall - HOUR, |wall| wall - ms(700), |wall| wall + 2 * HOUR, |wall| wall + 999 * HOUR];
    for step in steps {
        let (folder, mut node) = (tempfile::tempdir().unwrap(), Node::new());
        let limits = Limits { retention: 24 * HOUR, max_disk: 1 << 30 };
        node.store = Some(Writer::open(folder.path(), limits, node.now.timestamp()).unwrap());
        let from_port = |port: u64| tuple(Proto::TCP, &format!("192.0.2.11:{port}"), "192.0.2.1:80");
        let brief =
            |node: &Node, port| with_fins(connecting(port, from_port(port), node.soon(1), node.soon(2)));

        // One connection before the step, one across it, and one after it.
        node.rows([brief(&node, 1), connecting(2, from_port(2), node.soon(1), node.soon(2))]);
        node.wait(ms(2000));
        node.now.wall = step(node.now.wall);
        node.rows([with_fins(connected(2, from_port(2), node.soon(1), node.soon(2))), brief(&node, 3)]);
        node.wait(ms(2000));

        let (reader, mut records) = (Reader::new(folder.path()), Vec::new());
        let keep = |record: Option<&podwire_model::Record>| {
            records.extend(record.cloned());
            ControlFlow::Continue(())
        };
        reader.flows(&podwire_model::Query::default(), keep).unwrap();
        records.sort_by_key(|record| record.local);
        assert_eq!(
            records.iter().map(|record| record.counts.unwrap().tx_bytes).collect::<Vec<_>>(),
            [100, 200, 100]
        );
        for record in records {
            assert!(record.end >= Some(record.start), "{record:?}");
            let when = Some(When::new(record.start, ms(100)));
            let question = Question { address: Some(record.local), when, ..Question::default() };
            assert_eq!(
                reader
                    .whois(&question, &Scope::EVERYTHING, &mut || ControlFlow::Continue(()))
                    .unwrap()
                    .matches,
                [record]
            );
        }
        assert!(node.intervals.iter().all(|interval| interval.from <= interval.to));
    }
}
