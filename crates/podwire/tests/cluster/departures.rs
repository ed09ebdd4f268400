//! Peers that end just after a connection are still named.

use std::thread;
use std::time::Duration;

use podwire_lab::{Listen, Serve};
use serde_json::json;

use crate::shop::{Shop, record};
use crate::steps::{Step, steps};

pub(crate) const STEPS: &[Step] = steps![a_peer_that_ends_at_once_is_named_while_its_client_tries_again];

fn a_peer_that_ends_at_once_is_named_while_its_client_tries_again(shop: &Shop) {
    let leave = |name: &str, node: &str| {
        let pod = shop.start_pod(name, node);
        let (client, server) = (shop.cart.traffic(name), pod.traffic("server"));
        let to = pod.v4(server.serve_tcp(Listen::V4(9000), Serve::greet(name)));
        let connection = client.connect(to);
        let seen = connection.greeting().peer;
        connection.finish();
        // No socket of the peer takes part in this one.
        let refused = client.scan(to.ip(), &[9002], Duration::from_secs(1))[0];
        pod.kill_programs();
        shop.cluster.kubectl(&["-n", "shop", "delete", "pod", name, "--grace-period=1", "--wait=false"]);

        let named = json!({"peer": {"name": name, "uid": pod.uid(), "node": node}, "peer_unresolved": null});
        thread::scope(|scope| {
            let waiting = scope.spawn(|| {
                record(&shop.n1, seen, to, named.clone());
                record(&shop.n1, refused.local, refused.remote, named.clone());
            });
            // No round is without a newer connection to the same address.
            while !waiting.is_finished() {
                client.scan(to.ip(), &[to.port()], Duration::ZERO);
                thread::sleep(Duration::from_millis(100));
            }
        });
    };
    thread::scope(|scope| {
        scope.spawn(|| leave("leaves-here", "n1"));
        leave("leaves-there", "n2");
    });
}
