//! One pod's flood hides no other pod.

use std::time::Duration;

use podwire_lab::{Lab, Listen, Serve};
use serde_json::json;

use crate::now;
use crate::routes::Routes;
use crate::support::{assert_has, has};

#[test]
fn a_pod_with_one_match_is_listed_beside_a_pod_with_1100() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let Some(routes) = Routes::start(&lab, &node, None, &[]) else { return };
    let server = lab.outside().traffic("server");
    let to = lab.outside().v4(server.serve_tcp(Listen::V4(25), Serve::greet("mail")));
    let [quiet, busy] = ["quiet", "busy"].map(|name| node.pod("shop", name).start());

    // The quiet pod's is the farthest from the time that is asked about, and so the least likely.
    let began = now();
    let seen = quiet.traffic("mailer").visit(to, 1, 0..0).remove(0).greeting.peer;
    let flood = busy.traffic("mailer").visit(to, 1100, 20_000..21_100);
    assert!(flood.iter().all(|visit| visit.greeting.peer.ip() == seen.ip()));
    let at = now();
    let within = format!("{}ms", (at.since(began) + Duration::from_millis(100)).as_millis());

    let question =
        [seen.ip().to_string(), format!("--peer={to}"), format!("--at={at}"), format!("--within={within}")];
    let question = question.each_ref().map(String::as_str);
    routes.check_each(at, |route| {
        let answer = route.whois(&question);
        assert_has(&answer["matches"][0], json!({"owner": {"name": "busy"}}));
        assert_eq!((&answer["answer"], &answer["matches_omitted"]), (&json!("ambiguous"), &json!(101)));
        let is_quiet = |record| has(record, &json!({"owner": {"name": "quiet"}, "outside": seen}));
        assert!(answer["matches"].as_array().unwrap().iter().any(is_quiet));
        for (format, words) in [("csv", ",shop,quiet,"), ("table", "2. pod shop/quiet")] {
            let printed = route.run(&[&["whois", "-o", format], &question[..]].concat()).stdout;
            assert!(printed.contains(words), "{printed}");
        }
    });
}
