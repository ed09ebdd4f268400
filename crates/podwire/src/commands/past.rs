//! Questions about a window of the history, whose answers are gathered before anything is printed.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use podwire_api::{Client, Event};
use podwire_insight::Covered;
use podwire_model::{Filter, Gap, GroupBy, Query, Timestamp, Total, Window};

use crate::args::{Cli, Past};
use crate::output::{self, progress};
use crate::time::{self, Clock};

const MAX_GAPS_SHOWN: usize = 10;

/// Reads `--since` and `--until`.
pub(super) fn window(
    clock: &Clock,
    [since, until]: [&Option<String>; 2],
    usual_start: impl FnOnce(Timestamp) -> Timestamp,
) -> anyhow::Result<Window> {
    let read =
        |text: &Option<String>, flag| text.as_ref().map(|text| clock.read(text)).transpose().context(flag);
    let (from, to) = (read(since, "--since")?, read(until, "--until")?);
    if let Some(warning) = from.as_ref().and_then(|from| from.future_warning(clock.now)) {
        bail!("--since: {warning}");
    }
    let until = to.map_or_else(time::now, |to| to.at);
    let since = from.map_or(usual_start(until), |from| from.at);
    ensure!(
        since <= clock.now,
        "--until: {} is in the future; check its zone, or add --since",
        time::in_full(until)
    );
    ensure!(
        since < until,
        "--since ({}) must be earlier than --until ({})",
        time::in_full(since),
        time::in_full(until)
    );
    Ok(Window { since, until })
}

/// Where a folder's history ends, unless it is still being written.
pub(super) async fn end_of_copy(client: &Client) -> anyhow::Result<Option<Timestamp>> {
    let now = time::now();
    let gaps = client.coverage(Window { since: Timestamp::MIN, until: now }).await?.gaps;
    Ok(gaps
        .iter()
        .find(|gap| gap.to >= now && gap.from > Timestamp::MIN && gap.from < now)
        .map(|gap| gap.from))
}

pub(super) struct History {
    client: Client,
    window: Window,
    gaps: Vec<Gap>,
    namespaces: Option<BTreeSet<String>>,
    opened: Timestamp,
    shows_progress: bool,
    /// For who talked to whom, where it does no harm to count a connection at both of its ends.
    pub(super) per_node: bool,
}

impl History {
    /// Needs the runtime.
    pub(super) fn open(cli: &Cli, past: &Past) -> anyhow::Result<Self> {
        let clock = past.reading.clock();
        time::show_in(&clock.zone);
        let window = window(&clock, [&past.since, &past.until], |_| Timestamp::MIN)?;
        Ok(Self {
            client: super::clickhouse::source(cli, &past.hub, &past.reading)?.client()?,
            window,
            gaps: Vec::new(),
            namespaces: None,
            opened: clock.now,
            shows_progress: true,
            per_node: false,
        })
    }

    /// For a server, whose terminal is not the asker's.
    pub(super) fn quiet(client: Client, window: Window, opened: Timestamp) -> Self {
        Self {
            client,
            window,
            gaps: Vec::new(),
            namespaces: None,
            opened,
            shows_progress: false,
            per_node: false,
        }
    }

    pub(super) fn covered(&self) -> Covered {
        Covered::new(self.window, self.gaps.clone(), self.opened)
    }

    pub(super) async fn totals(&mut self, filter: Filter, by: GroupBy) -> anyhow::Result<Vec<Total>> {
        let mut totals = Vec::new();
        let each = |event| {
            if let Event::Total(total) = event {
                totals.push(total);
            }
        };
        self.ask(filter, Some(by), each).await?;
        Ok(totals)
    }

    /// Keeps the gaps, and gives `each` the rest.
    pub(super) async fn ask(
        &mut self,
        filter: Filter,
        group_by: Option<GroupBy>,
        mut each: impl FnMut(Event),
    ) -> anyhow::Result<()> {
        let query = Query { filter, group_by, per_node: self.per_node, ..Query::new(self.window) };
        let shows_progress = self.shows_progress;
        let search = async {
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
        };
        if shows_progress { progress::while_searching(search).await } else { search.await }
    }

    /// Says on standard error what the answer rests on.
    pub(super) fn close(self) -> Covered {
        let covered = self.covered();
        // Rounded down, so that only a window with no gap shows as whole.
        let (window, share) = (covered.window, (covered.share() * 1000.0).floor() / 10.0);
        let share =
            if share == 0.0 && covered.share() > 0.0 { "under 0.1".to_owned() } else { share.to_string() };
        output::note(&format!(
            "window {}, of which {share}% has no gap",
            time::span(window.since, window.until)
        ));
        self.namespaces.iter().for_each(|names| output::note(&output::describe_scope(names)));
        for gap in covered.gaps.iter().take(MAX_GAPS_SHOWN) {
            output::note(&format!("gap from {}", output::describe_gap(gap)));
        }
        if covered.gaps.len() > MAX_GAPS_SHOWN {
            output::note(&format!(
                "and {} more, which `podwire flows` lists",
                covered.gaps.len() - MAX_GAPS_SHOWN
            ));
        }
        covered
    }
}
