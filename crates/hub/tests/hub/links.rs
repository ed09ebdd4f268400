use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use podwire_api::Hubs;
use podwire_hub::Standalone;
use podwire_model::{FarEnd, Health, Lookups, Proto};

use crate::agent::{Script, then};
use crate::pki::Pki;
use crate::rig::{Agent, Hub, N1, N2, Rig, Scripted, comes_true, reasons};

fn lookups(address: &str, count: usize) -> Lookups {
    let end = FarEnd { proto: Proto::TCP, address: address.parse().unwrap(), backend: address.parse().ok() };
    Lookups { far_ends: vec![(end, then()); count], ..Lookups::default() }
}

#[tokio::test]
async fn both_replicas_reach_the_agent_and_either_answers_it() {
    let pki = Pki::new();
    let mut hubs = Vec::from([(); 2].map(|()| Hub::start(&pki, Arc::new(Scripted::default()))));
    let urls = [hubs[0].url(), hubs[1].url()];
    let agent = Agent::start(&urls, "n1", pki.token("system:node:n1"), Script::new(N1, &[]));
    agent.wait_for(Health::Ok, ", ").await;
    for hub in &hubs {
        let admin = hub.client(&pki.token("admin"));
        assert!(comes_true(async || admin.cluster_status().await.unwrap().recording).await);
    }
    let batch = lookups("192.0.2.12:80", 3);
    let frozen = hubs[0].actor.freeze();
    for _ in 0..20 {
        let found = agent.hubs.look_up(&batch).await.unwrap();
        assert_eq!(found.far_ends[2].peer.node.as_deref(), Some("n2"));
        assert_eq!(found.node.unwrap().name.as_deref(), Some("n1"));
    }
    let also_frozen = hubs[1].actor.freeze();
    assert!(agent.hubs.look_up(&batch).await.unwrap_err().to_string().contains("too slow"));
    agent.wait_for(Health::Degraded, "no answer").await;

    // The replies that come late must not be taken for those of the next batch.
    drop((frozen, also_frozen));
    let found = agent.hubs.look_up(&lookups("192.0.2.13:80", 3)).await.unwrap();
    assert_eq!(found.far_ends[0].peer.node.as_deref(), Some("n3"));
    hubs.pop();
    agent.wait_for(Health::Degraded, &urls[1].to_string()).await;
    agent.hubs.look_up(&batch).await.unwrap();
}

#[tokio::test]
async fn the_largest_batch_passes_and_a_larger_is_refused() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let (hubs, longest) = (&rig.agents[0].hubs, "[2001:db8:ffff:ffff:ffff:ffff:ffff:ffff]:65535");
    let full = lookups(longest, Hubs::MAX_BATCH);
    assert!(comes_true(async || hubs.look_up(&full).await.is_ok()).await);
    let error = hubs.look_up(&lookups(longest, Hubs::MAX_BATCH + 1)).await.unwrap_err();
    assert!(error.to_string().contains("at most"), "{error}");
}

#[tokio::test]
async fn a_link_outlives_an_outage_of_reviews_but_not_its_credential() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    let (cluster, agent) = (&rig.cluster, &rig.agents[0]);
    *cluster.is_down.lock() = true;
    let before = cluster.reviews.load(SeqCst);
    assert!(comes_true(async || cluster.reviews.load(SeqCst) > before + 2).await);
    agent.hubs.look_up(&Lookups::default()).await.unwrap();

    *cluster.is_down.lock() = false;
    cluster.revoked.lock().insert("system:node:n1".to_owned());
    agent.wait_for(Health::Unavailable, "revoked").await;
    assert_eq!(rig.user("admin").cluster_status().await.unwrap().nodes, []);
    rig.pki.write("system:node:n1.token", "system:node:n1+2\n");
    agent.wait_for(Health::Ok, "linked").await;
}

#[tokio::test]
async fn a_rotated_token_reaches_the_hub_on_the_link_that_is_up() {
    let rig = Rig::start([Script::new(N1, &[])]).await;
    rig.pki.write("system:node:n1.token", "system:node:n1+2");
    assert!(comes_true(async || rig.cluster.seen.lock().contains("system:node:n1+2")).await);
}

#[tokio::test]
async fn outside_a_cluster_certificates_decide_and_ranges_answer() {
    let pki = Pki::new();
    let cluster =
        Standalone::new(&pki.path("ca.crt"), vec!["10.20.0.0/16=orders-db@a".parse().unwrap()]).unwrap();
    let (hub, n1) = (Hub::start(&pki, Arc::new(cluster)), pki.certificate("system:node:n1"));
    let start = |node, credentials| Agent::start(&[hub.url()], node, credentials, Script::new(N1, &[]));
    start("n2", n1.clone()).wait_for(Health::Unavailable, "bound to the node n1, not n2").await;
    start("n1", pki.certificate("ada")).wait_for(Health::Unavailable, "may not create links").await;
    let agent = start("n1", n1.clone());
    agent.wait_for(Health::Ok, "linked").await;
    let found = agent.hubs.look_up(&lookups("10.20.1.1:5432", 1)).await.unwrap();
    assert_eq!(found.far_ends[0].peer.full_name().as_deref(), Some("orders-db"));

    let other = Pki::new();
    let stranger = podwire_api::Credentials { ca: n1.ca.clone(), ..other.certificate("ada") };
    let refusals = [(n1, "forbidden"), (stranger, "not from a trusted"), (pki.token("x"), "no tokens")];
    for (credentials, cause) in refusals {
        let error = hub.client(&credentials).cluster_status().await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let ada = hub.client(&pki.certificate("ada"));
    assert!(ada.cluster_status().await.unwrap().recording);
    drop(agent);
    assert!(comes_true(async || ada.cluster_status().await.unwrap().gaps.len() == 1).await);
}

#[tokio::test]
async fn new_certificates_serve_new_clients_and_old_links_live() {
    let (rig, new) = (Rig::start([Script::new(N1, &[])]).await, Pki::new());
    let client = rig.hub.client(&new.token("admin"));
    assert!(client.cluster_status().await.unwrap_err().to_string().contains("--hub-ca"));
    for file in ["hub.crt", "hub.key"] {
        rig.pki.write(file, std::fs::read(new.path(file)).unwrap());
    }
    assert!(comes_true(async || client.cluster_status().await.is_ok()).await);
    assert!(client.cluster_status().await.unwrap().recording);
}

#[tokio::test]
async fn a_link_that_is_silent_is_closed_and_one_that_is_idle_is_not() {
    let rig = Rig::start([Script::new(N1, &[]), Script::new(N2, &[])]).await;
    let (admin, feed) = (rig.user("admin"), &rig.agents[0].script.feed);
    let _follower = admin.follow(&Default::default()).await.unwrap();
    let _frozen = rig.agents[1].actor.freeze();
    let is_unlinked = async || {
        assert_eq!(feed.followers(), 1);
        reasons(&admin.cluster_status().await.unwrap().gaps) == ["node n2: its agent has no link to this hub"]
    };
    assert!(comes_true(is_unlinked).await);
}
