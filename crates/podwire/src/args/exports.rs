//! The agent's settings for its exporters and its metrics.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use podwire_agent::ExportConfig;
use podwire_export::{NamedFilter, Rotation, Secret, SeriesLimits, Target};

use super::agent::{at_least, between, disk_size, listen_address};
use super::clickhouse::{self, ClickHouseAccess};
use super::hub::up_to;

const HEADING: &str = "Exports";
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, Args)]
pub(crate) struct ExportArgs {
    /// file:PATH, ipfix://HOST:PORT, otlp+http(s)://HOST:PORT, s3://BUCKET/PREFIX or clickhouse+http(s)://USER@HOST:PORT/DATABASE; repeatable
    #[arg(long, value_name = "URL", value_delimiter = ',', help_heading = HEADING)]
    export: Vec<Target>,
    /// How often a connection that stays open is exported, up to 60s
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = up_to(MINUTE))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    export_interval: Duration,
    /// How long records are gathered before they are sent, up to 60s [default: 1s, and 30s for ClickHouse and a bucket]
    #[arg(long, value_name = "DURATION", value_parser = up_to(MINUTE))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    export_batch_time: Option<Duration>,
    /// The size at which an exported file is rotated
    #[arg(long, value_name = "SIZE", default_value = "100MiB", value_parser = disk_size)]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    export_file_size: u64,
    /// How many rotated files are kept
    #[arg(long, value_name = "N", default_value = "5", value_parser = between(1, 1000))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    export_files_kept: u32,
    /// How long a bucket keeps records [default: --retention]
    #[arg(long, value_name = "DURATION", value_parser = at_least("1h"))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    bucket_retention: Option<Duration>,
    /// Headers for OTLP, a `Name: value` on each line [default: those in OTEL_EXPORTER_OTLP_HEADERS]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    otlp_headers_file: Option<PathBuf>,
    /// The CA of the OTLP receiver's certificate [default: the system's]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    otlp_ca: Option<PathBuf>,
    #[command(flatten)]
    clickhouse: ClickHouseAccess,
    /// How long ClickHouse keeps records, if the agent makes its tables
    #[arg(long, value_name = "DURATION", default_value = clickhouse::DEFAULT_TTL, value_parser = at_least("1d"))]
    #[arg(allow_hyphen_values = true, help_heading = clickhouse::HEADING)]
    clickhouse_ttl: Duration,
    /// Serve Prometheus's /metrics and /healthz here, such as [::]:9474
    #[arg(long, value_name = "ADDR:PORT", value_parser = listen_address, help_heading = HEADING)]
    metrics_listen: Option<SocketAddr>,
    /// The bearer token that a scraper must show to see traffic, unless it is on loopback
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    metrics_token_file: Option<PathBuf>,
    /// Count by owner the connections that pass a filter, as in "mail: to-port=25" or "blocked: ip=@FILE"; repeatable
    #[arg(long, value_name = "NAME: FILTER", value_delimiter = ',', value_parser = super::filters::named, help_heading = HEADING)]
    metrics_filter: Vec<NamedFilter>,
    /// The most pairs of workloads with series of their own
    #[arg(long, value_name = "N", default_value = "2000", value_parser = between(0, 100_000))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    metrics_max_pairs: u32,
    /// The silence after which a pair's series are removed
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = at_least("1s"))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    metrics_expiry: Duration,
    /// The longest interval at which a Prometheus scrapes; a new series shows zero for a little longer
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = at_least("1s"))]
    #[arg(allow_hyphen_values = true, help_heading = HEADING)]
    metrics_scrape_interval: Duration,
}

impl From<ExportArgs> for ExportConfig {
    fn from(args: ExportArgs) -> Self {
        let header_variables = ["OTEL_EXPORTER_OTLP_LOGS_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];
        Self {
            targets: args.export,
            interval: args.export_interval,
            batch_time: args.export_batch_time,
            rotation: Rotation { max_bytes: args.export_file_size, kept: args.export_files_kept },
            otlp_headers: Secret::find(args.otlp_headers_file, &header_variables),
            otlp_ca: args.otlp_ca,
            clickhouse_password: args.clickhouse.password(),
            clickhouse_ca: args.clickhouse.clickhouse_ca,
            clickhouse_ttl: args.clickhouse_ttl,
            bucket_retention: args.bucket_retention,
            metrics_listen: args.metrics_listen,
            metrics_token: Secret::find(args.metrics_token_file, &[]),
            series: SeriesLimits { max_pairs: args.metrics_max_pairs as usize, expiry: args.metrics_expiry },
            scrape_interval: args.metrics_scrape_interval,
            metrics_filters: args.metrics_filter,
        }
    }
}
