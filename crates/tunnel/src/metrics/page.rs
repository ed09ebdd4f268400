//! The metrics by their names, as they stand at one scrape.

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge as Sample};
use prometheus_client::registry::Registry;

use super::{ByLabels, Counters, Gauge, Metrics, PACKET_TYPES, SEGMENTS, labels, process};
use crate::relay::Side;

impl Metrics {
    pub(crate) fn render(&self) -> String {
        let mut all = Registry::default();
        process::register(all.sub_registry_with_prefix("process"));
        let registry = match self.side {
            Side::Server => self.of_server(all.sub_registry_with_prefix("konnectivity_network_proxy_server")),
            Side::Agent => self.of_agent(all.sub_registry_with_prefix("konnectivity_network_proxy_agent")),
        };
        registry.register("dial_duration_seconds", "How long dials took", self.dial_duration.0.clone());
        registry.register("stream_packets", "Packets sent and received", self.packet_counters());
        for ((name, help), series) in &*self.counters.lock() {
            registry.register(name.trim_end_matches("_total"), *help, series.clone());
        }
        for ((name, help), series) in &*self.latencies.lock() {
            registry.register(*name, *help, series.clone());
        }
        let mut text = String::new();
        // Writing to memory cannot fail.
        let _ = prometheus_text::encode(&mut text, &all);
        // The library ends every counter's name in `_total`, and some of Konnectivity's end in `_count`.
        text.replace("_count_total", "_count")
    }

    fn packet_counters(&self) -> Counters {
        let counters = Counters::default();
        for (segment, counts) in SEGMENTS.iter().zip(&self.packets) {
            for (kind, count) in PACKET_TYPES.iter().zip(counts).filter(|(_, count)| count.load(Relaxed) > 0)
            {
                let labels = labels(&[("packet_type", kind.as_str_name()), ("segment", segment)]);
                counters.get_or_create(&labels).inc_by(count.load(Relaxed));
            }
        }
        counters
    }

    fn of_server<'a>(&self, registry: &'a mut Registry) -> &'a mut Registry {
        let by_method = |proxy, connect| by("service_method", [("Proxy", proxy), ("Connect", connect)]);
        registry.register(
            "grpc_connections",
            "Open gRPC streams",
            by_method(&self.grpc_clients, &self.links),
        );
        let full = by_method(&self.full_client_queues, &self.full_link_queues);
        registry.register("full_receive_channels", "Tunnels whose queue is holding back a stream", full);
        for (name, help, gauge) in [
            ("http_connections", "Open HTTP CONNECT clients", &self.http_clients),
            ("pending_backend_dials", "Dials that await an agent's answer", &self.pending_dials),
            ("established_connections", "Open tunnels", &self.tunnels),
            ("ready_backend_connections", "Agents' links. Deprecated", &self.links),
        ] {
            registry.register(name, help, ConstGauge::new(gauge.get()));
        }
        let backends = self.strategies.iter().map(|it| (it.name(), &self.backends[*it as usize]));
        let help = "Agents, or under destHost their identifiers";
        registry.register("ready_backends", help, by("proxy_strategy", backends));
        for (name, help, histogram) in [
            ("frontend_write_duration_seconds", "How long data waited for a client", &self.write_duration),
            ("connection_duration_seconds", "How long tunnels were open", &self.connection_duration),
        ] {
            registry.register(name, help, histogram.0.clone());
        }
        registry
    }

    fn of_agent<'a>(&self, registry: &'a mut Registry) -> &'a mut Registry {
        for (name, help, gauge) in [
            ("open_server_connections", "Servers that this agent has a link to", &self.links),
            ("known_server_count", "Servers that it should have a link to", &self.known_servers),
            ("open_endpoint_connections", "Open tunnels", &self.tunnels),
        ] {
            registry.register(name, help, ConstGauge::new(gauge.get()));
        }
        registry
    }
}

fn by<'a>(label: &'static str, gauges: impl IntoIterator<Item = (&'a str, &'a Gauge)>) -> ByLabels<Sample> {
    let family = ByLabels::<Sample>::default();
    for (value, gauge) in gauges {
        family.get_or_create(&labels(&[(label, value)])).set(gauge.get() as i64);
    }
    family
}
