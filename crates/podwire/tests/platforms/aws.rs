//! The lab's imitation of the AWS VPC CNI, with Services by DNAT in netfilter.

use std::net::Ipv4Addr;

use podwire_lab::{Eni, Lab, Listen, Proto, Serve, Vpc};
use serde_json::json;

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload};
use crate::support::{Agent, add_service, assert_has};

#[test]
fn pods_with_addresses_of_the_vpc() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let vpc = Vpc::start(&lab);
    let node = vpc.node();
    let agent = Agent::start(node, &[]);
    let clients = [("red", Eni::Secondary), ("blue", Eni::Primary)]
        .map(|(tenant, eni)| Workload::pod(&agent, &vpc.start_pod(node.pod(tenant, "cart"), eni)));
    let web = node.pod("shop", "web").port(NODE_PORT, MAPPED_PORT, Proto::Tcp);
    let web = vpc.start_pod(web.port(NODE_PORT, MAPPED_PORT, Proto::Udp), Eni::Secondary);
    add_service(node, &[(&web, BACKEND_PORT)]);

    let web = Workload::pod(&agent, &web);
    let mut platform = Platform::new(&lab, clients, std::slice::from_ref(&web)).ipv4_only();
    platform.internet = vec![Vpc::INTERNET.into()];
    platform.mapped = Some(web);
    platform.check();

    // Inside the VPC a server sees the pod's own address, and its neighbours' are not ours to answer for.
    let database = lab.outside().traffic("database");
    let to = lab.outside().v4(database.serve_tcp(Listen::V4(0), Serve::greet("database")));
    for client in &platform.clients {
        let connection = client.host.traffic("client").connect(to);
        let seen = connection.greeting().peer;
        assert_has(
            &agent.who_is(seen, to),
            json!({"owner": client.identity, "local": seen, "outside": null}),
        );
        assert_eq!(agent.whois(client.host.v4(9), &[])["answer"], "none");
    }
    assert_eq!(agent.whois(Ipv4Addr::new(192, 0, 2, 200), &[])["answer"], "not-recorded");
}
