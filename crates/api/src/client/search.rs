//! Queries about one window, and what their answers rest on.

use std::collections::BTreeSet;

use podwire_model::{Filter, Gap, GroupBy, Query, Timestamp, Total, Window};

use super::{Client, ClientError};
use crate::Event;

#[derive(Debug)]
pub struct Search {
    client: Client,
    /// After a query, the one that it really covered.
    pub window: Window,
    pub gaps: Vec<Gap>,
    /// The only ones that the caller may see.
    pub namespaces: Option<BTreeSet<String>>,
    /// For who talked to whom, where it does no harm to count a connection at both of its ends.
    pub per_node: bool,
}

impl Search {
    pub fn new(client: Client, window: Window) -> Self {
        Self { client, window, gaps: Vec::new(), namespaces: None, per_node: false }
    }

    /// Another with the same source.
    #[must_use]
    pub fn within(&self, window: Window) -> Self {
        Self { per_node: self.per_node, ..Self::new(self.client.clone(), window) }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub async fn totals(&mut self, filter: Filter, by: GroupBy) -> Result<Vec<Total>, ClientError> {
        self.rows_of(Query { filter, group_by: Some(by), ..Query::default() }).await
    }

    /// The totals that `query` asks for.
    pub async fn rows_of(&mut self, query: Query) -> Result<Vec<Total>, ClientError> {
        let mut totals = Vec::new();
        let each = |event| {
            if let Event::Total(total) = event {
                totals.push(total);
            }
        };
        self.ask(query, each).await?;
        Ok(totals)
    }

    /// Asks `query` of this window. Keeps the gaps, and gives `each` the rest.
    pub async fn ask(&mut self, query: Query, mut each: impl FnMut(Event)) -> Result<(), ClientError> {
        let query = Query { window: self.window, per_node: self.per_node, ..query };
        let mut events = self.client.flows(&query).await?;
        while let Some(event) = events.next().await? {
            match event {
                Event::Coverage(mut coverage) => {
                    self.window = coverage.window;
                    self.gaps.append(&mut coverage.gaps);
                }
                Event::Gap(gap) => self.gaps.push(gap),
                Event::Namespaces(names) => self.namespaces = Some(names),
                other => each(other),
            }
        }
        Ok(())
    }
}

impl Client {
    /// Where a folder's history ends, unless it is still being written.
    pub async fn end_of_copy(&self, now: Timestamp) -> Result<Option<Timestamp>, ClientError> {
        let gaps = self.coverage(Window { since: Timestamp::MIN, until: now }).await?.gaps;
        let last = gaps.iter().find(|gap| gap.to >= now && gap.from > Timestamp::MIN && gap.from < now);
        Ok(last.map(|gap| gap.from))
    }
}

/// What stands behind a [`Client`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Agent,
    Hub,
    ClickHouse,
    Bucket,
    Folder,
}

impl SourceKind {
    pub fn is_live(self) -> bool {
        matches!(self, Self::Agent | Self::Hub)
    }
}

impl std::fmt::Display for SourceKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Agent => "agent",
            Self::Hub => "hub",
            Self::ClickHouse => "ClickHouse",
            Self::Bucket => "bucket",
            Self::Folder => "folder",
        })
    }
}
