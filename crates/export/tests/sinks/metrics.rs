use std::time::Duration;

use podwire_export::{Delivery, Metrics, SeriesLimits, Sink};
use podwire_model::{Change, Counts, Direction, Identity, Kind, Party, Record, Status};
use serde_json::json;

use crate::{change, delivery};

const LIMITS: SeriesLimits = SeriesLimits { max_pairs: 100, expiry: Duration::from_secs(900) };

/// The series of one metric, with their values.
fn series(metrics: &Metrics, name: &str) -> Vec<(String, u64)> {
    let status = json!({
        "node": "n1", "version": "1", "recording": true, "started": "2026-01-01T00:00:00Z", "disk_bytes": 0,
        "history_from": "2026-01-01T00:00:00Z", "open_connections": 0, "pods": 0, "sources": [], "gaps": [],
        "losses": podwire_model::Losses::default(),
    });
    let page = metrics.render(&serde_json::from_value::<Status>(status).unwrap());
    let series = page.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
    series.map(|(labels, value)| (labels.to_owned(), value.parse().unwrap())).collect()
}

fn sum(metrics: &Metrics, name: &str) -> u64 {
    series(metrics, name).iter().map(|(_, value)| value).sum()
}

#[tokio::test]
async fn of_50_000_workloads_the_first_have_series_and_the_rest_overflow() {
    let mut metrics = Metrics::new(LIMITS);
    let mut many = delivery([change(0)]);
    let one = many.portion.rows.remove(0);
    many.portion.rows.extend((0..50_000).map(|nth| {
        let (mut row, name) = (one.clone(), format!("web{nth}"));
        row.interval.record.peer.identity = Identity::named(Kind::Pod, &name).into();
        row
    }));
    metrics.send(&many).await.unwrap();
    assert_eq!(series(&metrics, "podwire_bytes_total").len(), 101);
    assert_eq!(
        (sum(&metrics, "podwire_bytes_total"), sum(&metrics, "podwire_connections_total")),
        (5_000_000, 50_000)
    );
}

#[tokio::test]
async fn a_silent_pair_gives_up_its_series() {
    let mut metrics = Metrics::new(SeriesLimits { expiry: Duration::from_millis(50), ..LIMITS });
    metrics.send(&delivery([change(1)])).await.unwrap();
    assert_eq!(series(&metrics, "podwire_bytes_total").len(), 2);
    tokio::time::sleep(Duration::from_millis(50)).await;
    metrics.send(&Delivery::default()).await.unwrap();
    assert_eq!(series(&metrics, "podwire_bytes_total"), [(r#"{overflow="true"}"#.to_owned(), 0)]);
}

#[tokio::test]
async fn two_nodes_together_count_a_connection_between_them_once() {
    let Change { record: client, last_seen, anchor } = change(1);
    let server = Record {
        node: "n2".into(),
        direction: Direction::In,
        owner: Party::new(client.peer.identity.clone()),
        peer: Party { node: Some("n1".into()), ..client.owner.clone() },
        counts: client.counts.map(Counts::reversed),
        ..client.clone()
    };
    let (mut bytes, mut connections) = (Vec::new(), 0);
    for record in [client, server] {
        let mut metrics = Metrics::new(LIMITS);
        metrics.send(&delivery([Change { record, last_seen, anchor }])).await.unwrap();
        bytes.extend(series(&metrics, "podwire_bytes_total").into_iter().filter(|(_, bytes)| *bytes > 0));
        connections += sum(&metrics, "podwire_connections_total");
    }
    let [(request, 100), (response, 5000)] = &bytes[..] else { panic!("{bytes:?}") };
    assert!(
        request.contains(r#"src_workload="cart",src_zone="a""#)
            && response.contains(r#"dst_workload="cart""#)
    );
    assert_eq!(connections, 1);
}
