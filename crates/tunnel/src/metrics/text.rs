//! Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::{Family, Gauge, Histogram, Metrics, PACKET_TYPES, SEGMENTS, process};
use crate::relay::Side;

pub(super) fn labels(pairs: &[(&str, &str)]) -> String {
    pairs.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect::<Vec<_>>().join(",")
}

pub(super) struct Page {
    text: String,
    prefix: &'static str,
}

impl Metrics {
    pub(crate) fn render(&self) -> String {
        let mut page = Page { text: String::new(), prefix: "process_" };
        process::describe(&mut page);
        match self.side {
            Side::Server => self.render_server(&mut page),
            Side::Agent => self.render_agent(&mut page),
        }
        page.histograms(("dial_duration_seconds", "How long dials took."), [("", &self.dial_duration)]);
        let packets = SEGMENTS.iter().zip(&self.packets).flat_map(|(segment, counts)| {
            let used = PACKET_TYPES.iter().zip(counts).filter(|(_, count)| count.load(Relaxed) > 0);
            used.map(|(kind, count)| {
                (labels(&[("packet_type", kind.as_str_name()), ("segment", segment)]), count.load(Relaxed))
            })
        });
        page.family("counter", ("stream_packets_total", "Packets sent and received."), packets);
        for (family, series) in &*self.counters.lock() {
            page.family("counter", *family, series);
        }
        for (family, series) in &*self.latencies.lock() {
            page.histograms(*family, series.iter().map(|(labels, histogram)| (labels.as_str(), histogram)));
        }
        page.text
    }

    fn render_server(&self, page: &mut Page) {
        page.prefix = "konnectivity_network_proxy_server_";
        let by_method = |proxy: &Gauge, connect: &Gauge| {
            [("service_method=\"Proxy\"", proxy.get()), ("service_method=\"Connect\"", connect.get())]
        };
        page.family(
            "gauge",
            ("grpc_connections", "Open gRPC streams."),
            by_method(&self.grpc_clients, &self.links),
        );
        let full = by_method(&self.full_client_queues, &self.full_link_queues);
        page.family(
            "gauge",
            ("full_receive_channels", "Tunnels whose queue is holding back a stream."),
            full,
        );
        page.gauge(("http_connections", "Open HTTP CONNECT clients."), self.http_clients.get());
        page.gauge(
            ("pending_backend_dials", "Dials that await an agent's answer."),
            self.pending_dials.get(),
        );
        page.gauge(("established_connections", "Open tunnels."), self.tunnels.get());
        page.gauge(("ready_backend_connections", "Agents' links. Deprecated."), self.links.get());
        let backends = (self.strategies.iter())
            .map(|it| (labels(&[("proxy_strategy", it.name())]), self.backends[*it as usize].get()));
        page.family("gauge", ("ready_backends", "Agents, or under destHost their identifiers."), backends);
        let help = "How long data waited for a client.";
        page.histograms(("frontend_write_duration_seconds", help), [("", &self.write_duration)]);
        let help = "How long tunnels were open.";
        page.histograms(("connection_duration_seconds", help), [("", &self.connection_duration)]);
    }

    fn render_agent(&self, page: &mut Page) {
        page.prefix = "konnectivity_network_proxy_agent_";
        page.gauge(("open_server_connections", "Servers that this agent has a link to."), self.links.get());
        page.gauge(
            ("known_server_count", "Servers that it should have a link to."),
            self.known_servers.get(),
        );
        page.gauge(("open_endpoint_connections", "Open tunnels."), self.tunnels.get());
    }
}

impl Page {
    pub(super) fn gauge(&mut self, family: Family, value: impl Display) {
        self.family("gauge", family, [("", value)]);
    }

    pub(super) fn family(
        &mut self,
        kind: &str,
        family: Family,
        series: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.heading(kind, family);
        series.into_iter().for_each(|(labels, value)| self.line(family.0, "", labels.as_ref(), value));
    }

    fn histograms<'a>(&mut self, family: Family, series: impl IntoIterator<Item = (&'a str, &'a Histogram)>) {
        self.heading("histogram", family);
        for (labels, histogram) in series {
            // Prometheus 2 takes `le` as text, so it is spelt as Go spells it.
            let spell = |bound: &f64| match format!("{bound:e}").split_once("e-") {
                Some((digits, power)) if *bound < 1e-4 => format!("{digits}e-{power:0>2}"),
                _ => bound.to_string(),
            };
            let mut total = 0;
            for (bound, count) in
                histogram.bounds.iter().map(spell).chain(["+Inf".into()]).zip(&histogram.counts)
            {
                total += count.load(Relaxed);
                self.line(
                    family.0,
                    "_bucket",
                    format!("{labels},le=\"{bound}\"").trim_start_matches(','),
                    total,
                );
            }
            self.line(family.0, "_sum", labels, histogram.micros.load(Relaxed) as f64 / 1e6);
            self.line(family.0, "_count", labels, total);
        }
    }

    fn heading(&mut self, kind: &str, (name, help): Family) {
        let prefix = self.prefix;
        let _ = writeln!(self.text, "# HELP {prefix}{name} {help}\n# TYPE {prefix}{name} {kind}");
    }

    fn line(&mut self, name: &str, suffix: &str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(self.text, "{}{name}{suffix}{labels} {value}", self.prefix);
    }
}
