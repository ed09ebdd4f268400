//! `podwire clickhouse-schema`, `--clickhouse` and `--bucket`.

use std::io::Write;

use anyhow::ensure;
use podwire_bucket::Bucket;
use podwire_clickhouse::Archive;

use super::Source;
use crate::args::{Cli, HubAccess, Reading, SchemaArgs};

pub(crate) fn print_schema(args: &SchemaArgs) -> anyhow::Result<u8> {
    std::io::stdout().write_all(podwire_clickhouse::schema(&args.database, args.ttl).as_bytes())?;
    Ok(0)
}

/// ClickHouse or a bucket if that is asked for, and otherwise what [`Source::choose`] does.
pub(crate) fn source(cli: &Cli, hub: &HubAccess, reading: &Reading) -> anyhow::Result<Source> {
    let (clickhouse, fleet) = (reading.fleet.settings(), &reading.fleet);
    ensure!(
        clickhouse.is_some() || !fleet.has_access(),
        "the --clickhouse-… flags are for asking ClickHouse: add --clickhouse URL"
    );
    let is_alone =
        hub.hub.is_none() && hub.context.is_none() && cli.socket.is_none() && reading.data_dir.is_none();
    match (clickhouse, &fleet.bucket) {
        (None, None) => Source::choose(cli, hub, reading.data_dir.as_deref()),
        (Some(settings), None) => {
            ensure!(
                is_alone,
                "--clickhouse cannot go with --hub, --context, --socket or --data-dir: choose one"
            );
            Ok(Source::ClickHouse(podwire_hub::ask_directly(Archive::new(settings)?)))
        }
        (clickhouse, Some(url)) => {
            ensure!(
                is_alone && clickhouse.is_none(),
                "--bucket cannot go with --clickhouse, --hub, --context, --socket or --data-dir: choose one"
            );
            Ok(Source::Bucket(podwire_hub::ask_bucket(Bucket::open(url)?)))
        }
    }
}
