//! OTLP logs, to the Rotel collector.

use podwire_lab::{Lab, Receivers};

use crate::support::Agent;
use crate::{exporter_when, greeter, visit};

#[test]
fn a_collector_takes_a_pods_connection_that_was_made_while_it_was_down() {
    let (Some(lab), Some(receivers)) = (Lab::start_with_containerd(), Receivers::find(&["rotel-agent"]))
    else {
        return;
    };
    let (node, _server) = (lab.node().with_containerd().start(), greeter(&lab));
    let (agent, pod) =
        (Agent::start(&node, &["--export", "otlp+http://127.0.0.1"]), node.pod("shop", "cart").start());
    let (local, seen) = visit(&pod.traffic("curl"), lab.outside().v4(80));
    agent.ended(&["--port", "80"], 1);
    exporter_when(&agent, "unavailable");
    agent.stop();

    let flags = "start --otlp-http-endpoint 127.0.0.1:4318 --otlp-grpc-endpoint 127.0.0.1:4317 --exporter blackhole \
                 --debug-log logs --debug-log-verbosity detailed";
    let mut collector =
        receivers.spawn(Some(&node), "rotel-agent", &flags.split_whitespace().collect::<Vec<_>>());
    let agent = Agent::start(&node, &["--export", "otlp+http://127.0.0.1"]);
    collector.wait_for_output("podwire.final: Bool(true)");
    let logs = collector.stdout();
    for attribute in [
        "k8s.namespace.name: Str(shop)".to_owned(),
        "k8s.pod.name: Str(cart)".to_owned(),
        "process.executable.name: Str(curl)".to_owned(),
        "network.transport: Str(tcp)".to_owned(),
        "destination.port: Int(80)".to_owned(),
        format!("source.address: Str({})", local.ip()),
        format!("podwire.outside.address: Str({})", seen.ip()),
        format!("podwire.outside.port: Int({})", seen.port()),
    ] {
        assert!(logs.contains(&attribute), "{attribute} is not in {logs}");
    }
    assert_eq!(exporter_when(&agent, "ok")["refused"], 0);
}
