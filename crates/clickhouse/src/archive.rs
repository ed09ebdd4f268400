//! Questions to a fleet's history.

pub(crate) mod connections;
mod coverage;
mod decoder;
mod remains;
mod replica;
mod rollup;
mod totals;
mod whois;

use std::fmt;
use std::time::Duration;

use podwire_export::Failure;
use podwire_model::{Record, SourceStatus};

use self::connections::Connections;
pub use self::coverage::{NodeCoverage, Survey};
use self::decoder::Decoder;
pub use self::whois::Answers;
use crate::Settings;
use crate::server::{Rows, Server};
use crate::sql::{Query, order};
use crate::storage::read_settings;

/// A total over weeks says nothing until it is done.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Archive {
    server: Server,
}

/// Records, as they arrive.
pub struct Listing<'a> {
    rows: Rows<'a>,
    decoder: Decoder,
}

impl Archive {
    /// Touches no network.
    pub fn new(settings: Settings) -> Result<Self, Failure> {
        Ok(Self { server: Server::new(settings, PATIENCE)?.preferring(read_settings()) })
    }

    pub fn name(&self) -> String {
        self.server.url().to_string()
    }

    pub async fn status(&self) -> SourceStatus {
        let mut query = Query::default();
        query.text = "SELECT uniqExact(node), getSetting('cancel_http_readonly_queries_on_client_close')
                      FROM coverage WHERE kind = 'covered' AND written > now() - 300"
            .into();
        self.server.offer_settings_again();
        match self.server.select_all(&query, |row| Some((row.number()?, row.flag()?))).await {
            Ok(mut rows) => {
                let (nodes, cancels) = rows.pop().unwrap_or_default();
                let detail = format!("reading {}; nodes that export to it: {nodes}", self.name());
                if cancels {
                    return SourceStatus::ok("clickhouse", detail);
                }
                let detail = format!("{detail}; its user may change no setting, so abandoned queries run on");
                SourceStatus::degraded("clickhouse", detail, "give that user `readonly = 2`")
            }
            Err(failure) => SourceStatus::unavailable("clickhouse", failure.problem, failure.fix),
        }
    }

    /// One record for each end of each connection, up to the limit. With no order, they come as they ended, and then
    /// the open ones. The window is a [`Survey`]'s.
    pub async fn flows(&self, asked: &podwire_model::Query) -> Result<Listing<'_>, Failure> {
        let mut query = Query::default();
        let connections = Connections::filtered(asked.window, asked, &mut query);
        query.text = format!("SELECT {} FROM {connections} {}", Decoder::columns(), order::of_records(asked));
        Ok(Listing { rows: self.server.select(&query).await?, decoder: Decoder::default() })
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Archive").field(&self.name()).finish()
    }
}

impl Listing<'_> {
    pub async fn next(&mut self) -> Result<Option<Record>, Failure> {
        self.rows.next(|row| self.decoder.record(row)).await
    }
}
