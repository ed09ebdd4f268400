//! Sets up the exporters and the metrics.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use podwire_bucket::{Bucket, Uploader};
use podwire_clickhouse::{Inserter, Settings};
use podwire_export::{
    Exporters, Failure, Ipfix, JsonLines, Metrics, MetricsServer, NamedFilter, Otlp, Rotation, Secret,
    SeriesLimits, Target,
};
use podwire_store::Writer;

/// A row is sealed with its minute in any case.
const BUCKET: Duration = Duration::from_secs(60);

/// `docs/exports.md` explains each.
#[derive(Clone, Debug)]
pub struct ExportConfig {
    pub targets: Vec<Target>,
    pub interval: Duration,
    pub batch_time: Option<Duration>,
    pub rotation: Rotation,
    pub otlp_headers: Secret,
    pub otlp_ca: Option<PathBuf>,
    pub clickhouse_password: Secret,
    pub clickhouse_ca: Option<PathBuf>,
    pub clickhouse_ttl: Duration,
    /// By default, the history's own.
    pub bucket_retention: Option<Duration>,
    pub metrics_listen: Option<SocketAddr>,
    pub metrics_token: Secret,
    pub series: SeriesLimits,
    pub metrics_filters: Vec<NamedFilter>,
    pub scrape_interval: Duration,
}

/// The metrics are counted from now on, and are still to be served.
pub(crate) fn start(
    config: &ExportConfig,
    folder: &Path,
    node: &str,
    retention: Duration,
    writer: &mut Writer,
) -> Result<(Exporters, Option<(MetricsServer, Metrics)>), Failure> {
    let bind = |address| MetricsServer::bind(address)?.with_token(config.metrics_token.clone());
    let server = config.metrics_listen.map(bind).transpose()?;
    let (mut exporters, mut names) = (Exporters::new(folder, config.batch_time), Vec::new());
    for target in &config.targets {
        let name = target.to_string();
        if names.contains(&name) {
            return Err(Failure::new(format!("--export has {name} twice"), "give it once"));
        }
        match target {
            Target::File(path) => exporters.spawn(&name, JsonLines::to_file(path, config.rotation)?, writer),
            Target::StandardOutput => {
                exporters.spawn(&name, JsonLines::to_standard_output(config.rotation), writer)
            }
            Target::Ipfix(host) => exporters.spawn(&name, Ipfix::new(host.clone(), node), writer),
            Target::Bucket(url) => {
                let retention = config.bucket_retention.unwrap_or(retention);
                exporters.spawn_mirror(
                    &name,
                    Uploader::new(Bucket::open(url)?, writer.reader(), folder, node, retention),
                )
            }
            Target::Otlp(url) => {
                let sink = Otlp::new(url.clone(), config.otlp_headers.clone(), config.otlp_ca.clone())?;
                exporters.spawn(&name, sink, writer)
            }
            Target::ClickHouse(url) => {
                let (password, ca) = (config.clickhouse_password.clone(), config.clickhouse_ca.clone());
                let sink = Inserter::new(
                    Settings { url: url.clone(), password, ca },
                    config.clickhouse_ttl,
                    node,
                    folder,
                )?;
                exporters.spawn(&name, sink, writer)
            }
        }?;
        names.push(name);
    }
    let metrics = server.map(|server| {
        (
            server,
            Metrics::new(config.series)
                .with_scrape_interval(config.scrape_interval)
                .with_filters(config.metrics_filters.clone()),
        )
    });
    metrics.iter().try_for_each(|(_, metrics)| exporters.spawn_metrics(metrics.clone(), writer))?;
    if config.interval < BUCKET && (metrics.is_some() || !names.is_empty()) {
        writer.seal_every(config.interval);
    }
    Ok((exporters, metrics))
}
