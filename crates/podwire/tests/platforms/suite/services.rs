//! A connection to a Service keeps the address and the name that were dialled, and shows the true backend.

use std::net::SocketAddr;

use podwire_lab::{Listen, Serve};
use serde_json::json;

use super::call::Call;
use super::{Suite, as_peer_of, expect_record, in_family, owner};
use crate::platform::{BACKEND_PORT, Proxy};
use crate::support::has;

const NAME: &str = "web.shop.svc.cluster.local";

pub(super) fn keep_what_was_dialled(suite: &Suite) {
    let Suite { platform, agent, .. } = suite;
    let client = &platform.clients[1];
    let process = client.host.traffic("shopper");
    for address in &platform.internet {
        let resolver = SocketAddr::new(*address, 53);
        let addresses = platform.service.iter().map(SocketAddr::ip).collect();
        suite.outside.serve_udp(Listen::At(resolver), Serve::Resolve(addresses));
        process.look_up(resolver, NAME);
    }
    // Twice each way, so that a platform's other backends are likely to be met too.
    let ways = suite.ways_to(platform.service.repeat(2));
    let calls: Vec<_> =
        (22000..).zip(ways).map(|(port, way)| Call::open(&client.host, &process, port, way)).collect();

    for call in calls {
        let server = suite.backend_called(&call.greeting.tag);
        let backend = in_family(&server.workload.host, BACKEND_PORT, call.dialled.ip());
        let peer = as_peer_of(client, server.workload);
        let mut expected =
            json!({"owner": owner(client, "shopper", process.pid()), "remote": call.dialled, "dns": NAME});
        if let Some(proxy) = suite.proxy_of(call.socket) {
            let tunnel = SocketAddr::new(backend.ip(), Proxy::TUNNEL_PORT);
            let leg =
                json!({"owner": owner(client, proxy.process, proxy.pid), "remote": tunnel, "peer": peer});
            agent.flows_when(&["--port", &tunnel.port().to_string()], |flows| {
                flows.iter().any(|flow| has(flow, &leg))
            });
        } else {
            expected["backend"] = json!(backend);
            expected["peer"] = peer;
        }
        expect_record(agent, call.near_end(), expected);
        expect_record(server.workload.agent, call.far_end(backend), json!({"owner": server.owner()}));
        call.close();
    }
}
