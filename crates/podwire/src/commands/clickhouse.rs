//! `podwire clickhouse-schema`, and `--clickhouse`.

use std::io::Write;

use anyhow::ensure;
use podwire_clickhouse::Archive;

use super::Source;
use crate::args::{Cli, HubAccess, Reading, SchemaArgs};

pub(crate) fn print_schema(args: &SchemaArgs) -> anyhow::Result<u8> {
    std::io::stdout().write_all(podwire_clickhouse::schema(&args.database, args.ttl).as_bytes())?;
    Ok(0)
}

/// ClickHouse if that is asked for, and otherwise what [`Source::choose`] does.
pub(crate) fn source(cli: &Cli, hub: &HubAccess, reading: &Reading) -> anyhow::Result<Source> {
    let Some(settings) = reading.fleet.settings() else {
        ensure!(
            !reading.fleet.has_access(),
            "the --clickhouse-… flags are for asking ClickHouse: add --clickhouse URL"
        );
        return Source::choose(cli, hub, reading.data_dir.as_deref());
    };
    ensure!(
        hub.hub.is_none() && hub.context.is_none() && cli.socket.is_none() && reading.data_dir.is_none(),
        "--clickhouse cannot go with --hub, --context, --socket or --data-dir: choose one"
    );
    Ok(Source::ClickHouse(podwire_hub::ask_directly(Archive::new(settings)?)))
}
