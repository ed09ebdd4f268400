//! The watchers and the reviewer, against an API server that fails.
#![allow(clippy::unwrap_used, reason = "a broken fixture must fail its test")]

mod support {
    pub(crate) mod fake;
    pub(crate) mod http;
}

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use podwire_kube::{Api, Cluster, Leases, Reviewer, Scope, User};
use podwire_model::{FarEnd, Finding, Health, Kind, Lookups, Proto};
use serde_json::{Value, json};
use support::fake::{Script, start};
use support::http::Request;

fn pod(number: u8) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": format!("p{number}"), "uid": format!("u{number}"),
            "resourceVersion": number.to_string(), "ownerReferences": [
                {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1", "uid": "rs", "controller": true}]},
        "spec": {"nodeName": "n1"}, "status": {"podIPs": [{"ip": format!("10.244.1.{number}")}]},
    })
}

fn with_pods(numbers: std::ops::Range<u8>) -> Script {
    Script { objects: [("pods", numbers.map(pod).collect())].into(), version: 1, ..Script::default() }
}

fn event(kind: &str, object: &Value) -> String {
    format!("{}\n", json!({"type": kind, "object": object}))
}

fn find(cluster: &Cluster, number: u8) -> Finding {
    let address = format!("10.244.1.{number}").parse().unwrap();
    let end = (FarEnd { proto: Proto::TCP, address, backend: None }, SystemTime::now().into());
    cluster.look_up("n1", &Lookups { far_ends: vec![end], ..Lookups::default() }).far_ends.remove(0)
}

fn knows(cluster: &Cluster, number: u8) -> bool {
    find(cluster, number).peer.identity.name == Some(format!("p{number}"))
}

async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Moves tokio's clock on. Left paused, it would jump ahead of the real sockets.
async fn pass(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_list_is_paged_and_begun_again_if_it_expires() {
    let (api, script) = start(Script { expire_next_page: true, ..with_pods(2..7) }).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("all is listed", || cluster.status().health == Health::Ok).await;
    assert!((2..7).all(|number| knows(&cluster, number)));
    assert!(cluster.status().detail.contains("; 1 requests failed"));
    let script = script.lock();
    let pages =
        script.requests.iter().filter(|it| it.resource() == "pods").filter_map(|it| it.query.get("limit"));
    assert_eq!(pages.collect::<Vec<_>>(), ["250", "250", "500", "500", "500"]);
}

#[tokio::test]
async fn a_throttled_page_is_asked_for_again_when_the_server_says_but_not_for_ever() {
    // With the requests that it takes to list two pages.
    for (throttled_pages, requests) in [(vec![1], 3), (vec![0; 11], 12 + 2), (vec![u64::MAX], 2 + 2)] {
        let least = Duration::from_secs((throttled_pages == [1]).into());
        let (api, script) = start(Script { throttled_pages, ..with_pods(2..6) }).await;
        let (began, _watching) = (Instant::now(), Cluster::watch(api, Scope::Cluster, vec![]));
        until("pods are watched", || script.lock().is_watching("pods")).await;
        assert!(began.elapsed() >= least);
        assert_eq!(script.lock().count("pods", false), requests);
    }
}

#[tokio::test]
async fn a_restart_resumes_from_the_last_bookmark_without_a_list() {
    let (api, script) = start(with_pods(2..3)).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("pods are watched", || script.lock().is_watching("pods")).await;
    let events =
        event("ADDED", &pod(3)) + &event("BOOKMARK", &json!({"metadata": {"resourceVersion": "77"}}));
    script.lock().send("pods", &events[..40]);
    script.lock().send("pods", &format!("{}{{\"type\":\"DEL", &events[40..]));
    until("the event is taken", || knows(&cluster, 3)).await;

    script.lock().version = 77;
    script.lock().faults.insert("pods", 503);
    script.lock().held.clear();
    until("the outage shows", || cluster.status().health == Health::Degraded && !knows(&cluster, 2)).await;
    script.lock().faults.clear();
    until("it recovers", || cluster.status().health == Health::Ok && knows(&cluster, 2)).await;
    let script = script.lock();
    let last = script.requests.iter().rfind(|request| request.resource() == "pods").unwrap();
    assert_eq!((last.query["resourceVersion"].as_str(), script.count("pods", false)), ("77", 1));
}

#[tokio::test]
async fn an_expired_or_garbled_watch_is_replaced_by_a_new_list() {
    let status = |code: u16, message: &str| {
        event("ERROR", &json!({"status": "Failure", "code": code, "message": message}))
    };
    for ending in [status(410, "too old"), "<html>\n".into()] {
        let (api, script) = start(with_pods(2..4)).await;
        let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
        until("pods are watched", || script.lock().is_watching("pods")).await;
        script.lock().objects = with_pods(3..5).objects;
        script.lock().send("pods", &ending);
        until("the new list is in", || knows(&cluster, 4)).await;
        assert!(knows(&cluster, 3) && !knows(&cluster, 2));
    }
}

#[tokio::test]
async fn a_cluster_that_was_restored_to_an_earlier_version_is_listed_again() {
    for scope in [Scope::Cluster, Scope::Node("n1".into())] {
        let (api, script) = start(Script { version: 900, ..with_pods(2..3) }).await;
        let (cluster, _watchers) = Cluster::watch(api, scope, vec![]);
        until("pods are watched", || script.lock().is_watching("pods")).await;
        *script.lock() = Script { version: 80, ..with_pods(3..4) };
        let is_watched_from_80 = |(request, _): &(Request, _)| {
            request.resource() == "pods" && request.query["resourceVersion"] == "80"
        };
        until("the restored pods are watched", || script.lock().held.iter().any(is_watched_from_80)).await;
        assert!(!knows(&cluster, 2));
    }
}

#[tokio::test]
async fn a_server_that_hangs_delays_no_look_up() {
    let (api, script) = start(Script { faults: [("pods", 0)].into(), ..with_pods(2..3) }).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("only pods are missing", || cluster.status().detail.starts_with("still listing pods;")).await;
    let found = find(&cluster, 2);
    assert_eq!((found.peer.identity.kind, found.is_final), (Kind::Unknown, false));
    assert!(cluster.status().detail.ends_with("1 look-ups found no name"));
    until("the request has come", || script.lock().count("pods", false) > 0).await;
    script.lock().faults.clear();
    script.lock().held.clear();
    until("the name is filled in", || knows(&cluster, 2)).await;
}

#[tokio::test]
async fn a_refusal_names_the_missing_permission_and_an_old_cluster_is_no_fault() {
    let faults = [("replicasets", 403), ("servicecidrs", 404)].into();
    let (api, script) = start(Script { faults, ..with_pods(2..3) }).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    let fix = Some("allow podwire's account to list replicasets.apps".to_owned());
    until("the refusal shows", || cluster.status().fix == fix && knows(&cluster, 2)).await;
    script.lock().faults.remove("replicasets");
    until("it recovers", || cluster.status().health == Health::Ok).await;
}

#[tokio::test]
async fn dropped_watchers_leave_no_stale_names() {
    let (api, _script) = start(with_pods(2..3)).await;
    let (cluster, watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("the pod is known", || knows(&cluster, 2)).await;
    drop(watchers);
    until("it is not", || !knows(&cluster, 2)).await;
}

#[tokio::test]
async fn none_of_50_agents_watches_the_whole_cluster() {
    let mut script = with_pods(2..4);
    script.objects.insert("nodes", vec![json!({"metadata": {"name": "n1"}})]);
    let owner = json!({"kind": "Deployment", "name": "web", "controller": true});
    script.singles.insert("web-1", json!({"metadata": {"uid": "rs", "ownerReferences": [owner]}}));
    script.singles.insert("shop", json!({"metadata": {"name": "shop", "labels": {"team": "red"}}}));
    let (api, script) = start(script).await;
    let agents: Vec<_> =
        (0..50).map(|_| Cluster::watch(api.clone(), Scope::Node("n1".into()), vec![])).collect();
    for (cluster, _) in &agents {
        let own = || {
            cluster.look_up("n1", &Lookups { pods: vec!["u2".into()], ..Lookups::default() }).pods.remove(0)
        };
        until("its pod is described", || own().is_some()).await;
        let pod = own().unwrap();
        assert_eq!(
            (pod.workload.as_deref(), pod.namespace_labels.get("team").unwrap()),
            (Some("web"), "red")
        );
    }
    let script = script.lock();
    for request in &script.requests {
        let expected = match request.path.as_str() {
            "/api/v1/pods" | "/api/v1/namespaces/podwire-none/pods" => Some("spec.nodeName=n1"),
            "/api/v1/nodes" => Some("metadata.name=n1"),
            "/api/v1/namespaces/shop" | "/apis/apps/v1/namespaces/shop/replicasets/web-1" => None,
            other => panic!("asked for {other}"),
        };
        assert_eq!(request.query.get("fieldSelector").map(String::as_str), expected);
    }
    assert_eq!((script.count("web-1", false), script.count("shop", false)), (50, 50));
}

#[tokio::test]
async fn a_nodes_pods_come_from_the_cache_unless_that_is_behind() {
    for cache_is_behind in [false, true] {
        let (api, script) = start(Script { version: 40, cache_is_behind, ..with_pods(2..3) }).await;
        let _watching = Cluster::watch(api, Scope::Node("n1".into()), vec![]);
        until("pods are watched", || script.lock().is_watching("pods")).await;
        let script = script.lock();
        let lists = script.requests.iter().filter(|it| it.path == "/api/v1/pods" && !it.is_watch());
        let asked: Vec<_> = lists
            .map(|it| ["resourceVersion", "limit"].map(|key| it.query.get(key).map(String::as_str)))
            .collect();
        assert_eq!(asked, [[Some("40"), None], [None, Some("250")]][..=usize::from(cache_is_behind)]);
    }
}

#[tokio::test]
async fn a_watch_of_leases_that_fails_at_once_is_opened_ever_more_slowly() {
    let (api, script) = start(Script { singles: [("leases", json!({}))].into(), ..Script::default() }).await;
    tokio::spawn(async move { Leases::new(api, "kube-system", "app=x", |_| {}).count(|_| {}).await });
    let mut failed = Vec::new();
    for _ in 0..4 {
        until("leases are watched", || script.lock().is_watching("leases")).await;
        failed.push(Instant::now());
        let mut script = script.lock();
        script.send("leases", &event("ERROR", &json!({"code": 500, "message": "no"})));
        script.held.clear();
    }
    assert!(failed[3] - failed[2] >= Duration::from_millis(400));
}

#[tokio::test]
async fn a_review_that_fails_is_an_error_and_is_not_remembered() {
    let faults = [("tokenreviews", 500), ("subjectaccessreviews", 403)].into();
    let (api, script) = start(Script { faults, ..Script::default() }).await;
    let reviewer = Reviewer::new(api);
    assert!(reviewer.authenticate("token").await.is_err());
    let refusal = reviewer.allows(&User::default(), "list", "flows", None).await.unwrap_err();
    assert!(refusal.to_string().starts_with("cannot create subjectaccessreviews"), "{refusal}");
    assert_eq!(reviewer.client_ca().await.unwrap(), None);

    script.lock().faults.clear();
    let review = json!({"status": {"authenticated": true, "user": {"username": "dev"}}});
    script.lock().singles.insert("tokenreviews", review);
    assert_eq!(reviewer.authenticate("token").await.unwrap().unwrap().name, "dev");
}

#[tokio::test]
async fn a_bad_kubeconfig_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in ["", "clusters: [", "current-context: gone"] {
        std::fs::write(&file, text).unwrap();
        let message = Api::connect(Some(file.path())).await.err().unwrap().to_string();
        assert!(
            message.starts_with(&format!("cannot use the kubeconfig {}", file.path().display())),
            "{message}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_past_the_limit_ends_its_watch_with_the_reason() {
    let (api, script) = start(with_pods(2..3)).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("pods are watched", || script.lock().is_watching("pods")).await;
    script.lock().faults.insert("pods", 0);
    script.lock().send("pods", &"x".repeat((16 << 20) + 1));
    until("the reason shows", || cluster.status().detail.contains("an event is larger than 16 MiB")).await;
}

#[tokio::test]
async fn a_token_past_the_limit_is_refused_without_a_review() {
    let (api, script) = start(Script::default()).await;
    assert_eq!(Reviewer::new(api).authenticate(&"x".repeat((32 << 10) + 1)).await.unwrap(), None);
    assert!(script.lock().requests.is_empty());
}

#[tokio::test]
async fn a_watch_that_says_nothing_is_opened_again() {
    let (api, script) = start(with_pods(2..3)).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("pods are watched", || script.lock().is_watching("pods")).await;
    for (number, silence) in [(3, 80), (4, 91)] {
        script.lock().send("pods", &event("ADDED", &pod(number)));
        until("the event is taken", || knows(&cluster, number)).await;
        assert_eq!(script.lock().count("pods", true), 1);
        pass(Duration::from_secs(silence)).await;
    }
    until("pods are watched again", || script.lock().count("pods", true) == 2).await;
}

#[tokio::test]
async fn an_answer_that_is_late_shows_in_the_status() {
    let (api, script) = start(Script { faults: [("pods", 0)].into(), ..Script::default() }).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("the request has come", || script.lock().count("pods", false) > 0).await;
    pass(Duration::from_secs(61)).await;
    let reason = "cannot list pods: the API server did not answer within 60 s";
    until("the reason shows", || cluster.status().detail.starts_with(reason)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_past_the_limit_shows_in_the_status() {
    let (api, script) = start(Script { faults: [("pods", 0)].into(), ..Script::default() }).await;
    let (cluster, _watchers) = Cluster::watch(api, Scope::Cluster, vec![]);
    until("the request has come", || script.lock().count("pods", false) > 0).await;
    script.lock().send("pods", "HTTP/1.1 200 OK\r\n\r\n");
    let mebibyte = " ".repeat(1 << 20);
    for _ in 0..129 {
        script.lock().send("pods", &mebibyte);
    }
    until("the reason shows", || cluster.status().detail.contains("the answer is larger than 128 MiB")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_of_a_lease_past_the_limit_has_them_listed_again() {
    let (api, script) = start(Script { singles: [("leases", json!({}))].into(), ..Script::default() }).await;
    let began = Instant::now();
    tokio::spawn(async move { Leases::new(api, "kube-system", "app=x", |_| {}).count(|_| {}).await });
    until("leases are watched", || script.lock().is_watching("leases")).await;
    script.lock().send("leases", &"x".repeat((2 << 20) + 1));
    until("they are listed again", || script.lock().count("leases", false) == 2).await;
    assert!(began.elapsed() < Duration::from_secs(25), "it was the silence that ended the watch");
}

#[tokio::test]
async fn pages_of_a_list_that_keeps_expiring_grow_only_so_far() {
    let (api, script) = start(Script { faults: [("pods", 410)].into(), ..Script::default() }).await;
    let _watching = Cluster::watch(api, Scope::Cluster, vec![]);
    let began = Instant::now();
    while script.lock().count("pods", false) < 6 && began.elapsed() < Duration::from_secs(60) {
        // The waits between the lists add up to several seconds.
        pass(Duration::from_millis(100)).await;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let script = script.lock();
    let pages =
        script.requests.iter().filter(|it| it.resource() == "pods").filter_map(|it| it.query.get("limit"));
    assert_eq!(pages.take(6).collect::<Vec<_>>(), ["250", "500", "1000", "2000", "4000", "4000"]);
}

#[tokio::test]
async fn reviews_past_those_that_run_at_once_wait_and_then_fail() {
    let (api, script) = start(Script { faults: [("tokenreviews", 0)].into(), ..Script::default() }).await;
    let (reviewer, mut reviews) = (Arc::new(Reviewer::new(api)), tokio::task::JoinSet::new());
    for number in 0..100 {
        let reviewer = reviewer.clone();
        reviews.spawn(async move { reviewer.authenticate(&format!("token{number}")).await });
    }
    until("the reviews have come", || script.lock().held.len() >= 32).await;
    assert_eq!(script.lock().held.len(), 32);
    pass(Duration::from_secs(11)).await;
    for outcome in reviews.join_all().await {
        let error = outcome.unwrap_err().to_string();
        assert!(error.ends_with("did not answer within 10 s"), "{error}");
    }
}
