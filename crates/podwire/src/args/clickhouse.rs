//! The flags that lead to ClickHouse, or to a bucket.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use podwire_clickhouse::Settings;
use podwire_export::{BucketUrl, HttpUrl, Secret};

use super::agent::at_least;

pub(super) const HEADING: &str = "ClickHouse";
pub(super) const DEFAULT_TTL: &str = "30d";

// What all that speak to it share. A doc comment here would replace their help.
#[derive(Debug, Args)]
pub(crate) struct ClickHouseAccess {
    /// The password of its user [default: the one in PODWIRE_CLICKHOUSE_PASSWORD]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    clickhouse_password_file: Option<PathBuf>,
    /// The CA of its certificate [default: the system's]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(super) clickhouse_ca: Option<PathBuf>,
}

// What all that read the exported past share.
#[derive(Debug, Args)]
pub(crate) struct Fleet {
    /// Take the past from the bucket that the agents export to: s3://BUCKET/PREFIX, with the usual AWS_* variables
    #[arg(long, value_name = "URL")]
    pub(crate) bucket: Option<BucketUrl>,
    /// Take the past from the database that the agents export to: http(s)://USER@HOST:PORT/DATABASE
    #[arg(long, value_name = "URL", value_parser = HttpUrl::of_clickhouse, help_heading = HEADING)]
    clickhouse: Option<HttpUrl>,
    #[command(flatten)]
    access: ClickHouseAccess,
}

#[derive(Debug, Args)]
pub(crate) struct SchemaArgs {
    /// The database's name
    #[arg(long, value_name = "NAME", default_value = "podwire", value_parser = HttpUrl::database)]
    pub(crate) database: String,
    /// How long records are kept
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TTL, value_parser = at_least("1d"))]
    pub(crate) ttl: Duration,
}

impl ClickHouseAccess {
    pub(super) fn password(&self) -> Secret {
        Secret::find(self.clickhouse_password_file.clone(), &["PODWIRE_CLICKHOUSE_PASSWORD"])
    }
}

impl Fleet {
    pub(crate) fn settings(&self) -> Option<Settings> {
        let (password, ca) = (self.access.password(), self.access.clickhouse_ca.clone());
        self.clickhouse.clone().map(|url| Settings { url, password, ca })
    }

    pub(crate) fn has_access(&self) -> bool {
        self.access.clickhouse_password_file.is_some() || self.access.clickhouse_ca.is_some()
    }
}
