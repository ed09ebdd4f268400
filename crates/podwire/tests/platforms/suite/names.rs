//! Each end of a connection between two workloads has its owner, process and pid, and names the other.

use serde_json::json;

use super::call::Call;
use super::{Suite, as_peer_of, expect_record, owner};
use crate::platform::BACKEND_PORT;

pub(super) fn are_right_at_both_ends(suite: &Suite) {
    let mut calls = Vec::new();
    let mut ports = 21000..;
    for (client, backend) in suite.platform.clients.iter().cycle().zip(&suite.backends) {
        let process = client.host.traffic("caller");
        for way in suite.ways_to(suite.addresses_of(&backend.workload.host, BACKEND_PORT)) {
            let call = Call::open(&client.host, &process, ports.next().unwrap(), way);
            calls.push((client, process.pid(), backend, call));
        }
    }

    for (client, pid, backend, call) in calls {
        let server = backend.workload;
        assert_eq!((call.greeting.tag.as_str(), call.greeting.peer.ip()), (server.name(), call.local.ip()));
        let mut near =
            json!({"owner": owner(client, "caller", pid), "remote": call.dialled, "outcome": "established"});
        let mut far = json!({"owner": backend.owner()});
        // With a proxy, these two legs stay inside their pods. The Services' part looks at the one between them.
        if suite.proxy_of(call.socket).is_none() {
            near["peer"] = as_peer_of(client, server);
            far["peer"] = as_peer_of(server, client);
        }
        expect_record(client.agent, call.near_end(), near);
        expect_record(server.agent, call.far_end(call.dialled), far);
        call.close();
    }
}
