//! The first connections in some order, of more than a page could hold.

use std::cmp::Ordering;

use anyhow::bail;
use podwire_api::{Client, Event};
use podwire_model::{Query, Record, Window};
use serde_json::{Value, json};

use super::Parameters;
use crate::output::records::owner_name;

const MAX_LISTED: usize = 500;
/// Some seconds of reading. The answer says when it stopped there.
const MAX_READ: u64 = 500_000;

pub(super) async fn first(asked: Parameters, client: &Client, window: Window) -> anyhow::Result<Value> {
    first_of(MAX_READ, asked, client, window).await
}

async fn first_of(
    max_read: u64,
    mut asked: Parameters,
    client: &Client,
    window: Window,
) -> anyhow::Result<Value> {
    let sort = asked.take("sort").unwrap_or_else(|| "-start".to_owned());
    let (is_descending, rising) = (sort.starts_with('-'), order(sort.trim_start_matches('-'))?);
    let keep_the_first = |records: &mut Vec<Record>| {
        records.sort_by(|a, b| if is_descending { rising(b, a) } else { rising(a, b) });
        records.truncate(MAX_LISTED);
    };
    let mut events = client.flows(&Query { filter: asked.into_filter()?, ..Query::new(window) }).await?;
    let (mut records, mut read) = (Vec::new(), 0);
    while read < max_read
        && let Some(event) = events.next().await?
    {
        let Event::Record(record) = event else { continue };
        read += 1;
        records.push(record);
        if records.len() >= 8 * MAX_LISTED {
            keep_the_first(&mut records);
        }
    }
    keep_the_first(&mut records);
    Ok(json!({"records": records, "read": read, "stopped_early": read == max_read}))
}

fn order(column: &str) -> anyhow::Result<fn(&Record, &Record) -> Ordering> {
    Ok(match column {
        "start" => |a, b| a.start.cmp(&b.start),
        "owner" => |a, b| owner_name(a).cmp(&owner_name(b)),
        "process" => |a, b| a.owner.process.cmp(&b.owner.process),
        "remote" => |a, b| a.remote.cmp(&b.remote),
        "sent" => |a, b| a.counts.map(|it| it.tx_bytes).cmp(&b.counts.map(|it| it.tx_bytes)),
        "received" => |a, b| a.counts.map(|it| it.rx_bytes).cmp(&b.counts.map(|it| it.rx_bytes)),
        "state" => |a, b| (a.outcome, a.end.is_some()).cmp(&(b.outcome, b.end.is_some())),
        _ => bail!("connections sort by start, owner, process, remote, sent, received or state"),
    })
}

#[cfg(test)]
mod tests {
    use podwire_model::{FlowId, Timestamp};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    /// An agent whose connections have sent 1 byte, 2 bytes and so on.
    fn agent(connections: u64) -> Client {
        let mut response = "HTTP/1.1 200 OK\r\n\r\n".to_owned();
        for sent in 1..=connections {
            let line = json!({"record": {
                "id": FlowId(sent), "start": "2026-01-06T09:14:03Z", "node": "n1", "proto": "tcp",
                "direction": "out", "outcome": "established", "owner": {"kind": "unknown"},
                "local": "10.244.1.2:40000", "remote": "203.0.113.5:80", "peer": {"kind": "external"},
                "tx_bytes": sent, "rx_bytes": 0, "tx_packets": 1, "rx_packets": 0
            }});
            response += &format!("{line}\n");
        }
        response += "{\"end\":{}}\n";
        Client::through("the agent", move || {
            let ((mut ours, theirs), response) = (UnixStream::pair()?, response.clone());
            tokio::spawn(async move {
                ours.read_u8().await.unwrap();
                // The client may leave before the end. A close with its request unread would be a reset.
                let _ = ours.write_all(response.as_bytes()).await;
                let _ = ours.read_to_end(&mut Vec::new()).await;
            });
            Ok(theirs)
        })
    }

    #[tokio::test]
    async fn the_first_500_are_listed_and_the_answer_says_how_many_were_read() {
        let window = Window { since: Timestamp::MIN, until: crate::time::now() };
        let client = agent(4100);
        for (max_read, read, stopped_early) in [(MAX_READ, 4100_u64, false), (600, 600, true)] {
            let answer = first_of(max_read, Parameters::read("sort=-sent"), &client, window).await.unwrap();
            let records = answer["records"].as_array().unwrap();
            let sent: Vec<_> = records.iter().map(|record| record["tx_bytes"].as_u64().unwrap()).collect();
            assert_eq!(sent, (read - 499..=read).rev().collect::<Vec<_>>());
            assert_eq!(answer["read"], read);
            assert_eq!(answer["stopped_early"], stopped_early);
        }
    }
}
