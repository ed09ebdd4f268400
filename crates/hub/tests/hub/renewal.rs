//! A command that runs for longer than its token or its hub lasts.

use podwire_api::{Client, Event, Events};
use podwire_model::{Filter, FlowId, Record};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};

use crate::agent::{Script, pod, record};
use crate::rig::{Agent, Hub, N1, Rig, comes_true};

fn numbered(number: u64) -> [Record; 1] {
    [Record {
        id: FlowId(number),
        ..record("out", pod("shop", "cart"), "10.0.0.1:1", "10.0.0.2:2", Value::Null)
    }]
}

async fn next_number(events: &mut Events) -> u64 {
    loop {
        match events.next().await.unwrap().unwrap() {
            Event::Interval(interval) => return interval.record.id.0,
            Event::Alive {} | Event::Namespaces(_) => {}
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_question_is_asked_again_with_the_new_token() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let admin = rig.user("admin+first");
    rig.cluster.revoked.lock().insert("admin+first".to_owned());
    assert!(admin.cluster_status().await.unwrap_err().to_string().ends_with("revoked"));
    rig.pki.write("admin+first.token", "admin+second");
    assert!(admin.cluster_status().await.unwrap().recording);
}

#[tokio::test]
async fn a_follower_misses_and_repeats_nothing_while_its_token_is_replaced() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let mut events = rig.user("shop+0").follow(&Filter::default()).await.unwrap();
    for round in 0..3 {
        let old = format!("shop+{round}");
        rig.pki.write("shop+0.token", format!("shop+{}", round + 1));
        rig.agents[0].script.emit(&numbered(2 * round));
        rig.cluster.revoked.lock().insert(old.clone());
        // Nobody reads meanwhile, so the hub holds the stream with no client.
        assert!(comes_true(async || rig.cluster.refused.lock().contains(&old)).await);
        rig.agents[0].script.emit(&numbered(2 * round + 1));
        assert_eq!(
            [next_number(&mut events).await, next_number(&mut events).await],
            [2 * round, 2 * round + 1]
        );
    }
}

#[tokio::test]
async fn another_user_does_not_get_the_rest_of_a_paused_stream() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let mut events = rig.user("shop").follow(&Filter::default()).await.unwrap();
    rig.pki.write("shop.token", "bank");
    rig.cluster.revoked.lock().insert("shop".to_owned());
    assert!(comes_true(async || rig.cluster.refused.lock().contains("shop")).await);
    let banks = Record {
        id: FlowId(2),
        ..record("out", pod("bank", "teller"), "10.0.0.1:1", "10.0.0.2:2", Value::Null)
    };
    rig.agents[0].script.emit(&[numbered(1)[0].clone(), banks]);
    assert_eq!(next_number(&mut events).await, 2);
}

#[tokio::test]
async fn a_follower_carries_on_at_another_replica_and_misses_and_repeats_nothing() {
    let rig = Rig::start([]).await;
    let other = Hub::start(&rig.pki, rig.cluster.clone());
    let agent = Agent::start(
        &[rig.hub.url(), other.url()],
        "n1",
        rig.pki.token("system:node:n1"),
        Script::new(N1, &[]),
    );
    for hub in [&rig.hub, &other] {
        let admin = hub.client(&rig.pki.token("admin"));
        assert!(comes_true(async || admin.cluster_status().await.unwrap().recording).await);
    }
    // As a Service leads to the replicas that are up.
    let (front, replicas) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), [rig.hub.address, other.address]);
    let client =
        Client::of_hub(front.local_addr().unwrap().to_string().parse().unwrap(), &rig.pki.token("admin"))
            .unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = front.accept().await {
            let mut far = TcpStream::connect(&replicas[..]).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });

    let mut events = client.follow(&Filter::default()).await.unwrap();
    agent.script.emit(&numbered(1));
    assert_eq!(next_number(&mut events).await, 1);
    drop(rig.hub);
    agent.script.emit(&numbered(2));
    assert_eq!(next_number(&mut events).await, 2);
    agent.script.emit(&numbered(3));
    assert_eq!(next_number(&mut events).await, 3);
}

#[tokio::test]
async fn an_agent_that_finds_a_restarted_hub_after_a_follower_did_replays_too() {
    let (mut rig, script) = (Rig::start([]).await, Script::new(N1, &[]));
    script.emit(&numbered(1));
    // Longer than the hub takes between two looks at its nodes.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    let client = rig.user("admin").replaying(Some(std::time::Duration::from_secs(30)));
    let mut events = client.follow(&Filter::default()).await.unwrap();
    rig.link("n1", script).await;
    let replayed = async {
        while !matches!(events.next().await.unwrap().unwrap(), Event::Interval(it) if it.record.id.0 == 1) {}
    };
    tokio::time::timeout(std::time::Duration::from_secs(30), replayed).await.unwrap();
}
