//! The agent's names for attached workloads.

use podwire_lab::{Listen, Process, Serve};
use serde_json::json;

use crate::rig::{Driver, Rig, assert_says, with_both_drivers};
use crate::support::{Agent, PODWIRE, assert_has};

with_both_drivers!(flows_whois_and_ident_name_an_attachment_and_then_its_successor);

fn flows_whois_and_ident_name_an_attachment_and_then_its_successor(rig: &Rig) {
    rig.ipv4_only("10.77.1.0/30");
    let agent = Agent::start(&rig.node, &["--ident-listen", "192.0.2.11:113", "--ident-reply", "{name}"]);
    let outside = rig.outside().traffic("server");
    for (id, port) in [("old", 441), ("new", 442)] {
        outside.serve_tcp(Listen::Dual(port), Serve::greet("outside"));
        rig.attach(&format!("{id} -p 8080:80/tcp"));
        let (workload, owner) =
            (rig.serve(id), json!({"kind": "attachment", "name": id, "process": "server"}));
        let connection = workload.server.connect(rig.outside().v4(port));
        let seen = connection.greeting().peer;
        assert_has(&agent.who_is(seen, rig.outside().v4(port))["owner"], owner.clone());
        let reply = rig
            .outside()
            .sh(&format!("printf '{}, {port}\\r\\n' | socat -t 20 - tcp:192.0.2.11:113", seen.port()));
        assert_says(&reply, &["USERID", id]);

        let inbound = outside.connect(rig.node.v4(8080));
        assert_has(&agent.who_is(rig.node.v4(8080), inbound.greeting().peer)["owner"], owner);
        inbound.finish();
        connection.finish();
        rig.net(&format!("detach {id}"));
    }
    for (id, port) in [("old", "441"), ("new", "442")] {
        assert_has(
            &agent.ended(&["--port", port], 1)[0],
            json!({"owner": {"kind": "attachment", "name": id}}),
        );
    }
    assert_eq!(agent.source("attachments")["health"], "ok");
}

#[test]
fn a_command_that_runs_for_a_moment_is_named_from_any_cgroup() {
    let Some(rig) = Rig::start(Driver::BuiltIn) else { return };
    let agent = Agent::start(&rig.node, &[]);
    let outside = rig.outside().traffic("server");
    for (cgroup, port) in [("user.slice/session-1.scope", 441), ("plain", 442)] {
        outside.serve_tcp(Listen::Dual(port), Serve::greet("outside"));
        let command =
            rig.arguments(&format!("run --id job{port} --network apps -- socat - tcp:192.0.2.1:{port}"));
        assert!(
            Process::spawn("run", rig.node.command_in_cgroup(cgroup, PODWIRE).args(command))
                .finish()
                .status
                .success()
        );
        let owner = json!({"kind": "attachment", "name": format!("job{port}"), "process": "socat"});
        assert_has(&agent.ended(&["--port", &port.to_string()], 1)[0]["owner"], owner);
    }
}
