//! `podwire flows`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, ensure};
use podwire_api::{Event, Events, Missed};
use podwire_model::{
    Attribute, Clause, Distinct, Gap, GroupBy, GroupHealth, Interval, Measure, Query, Record, Renderer,
    Syntax, Total, TotalColumns, Totals,
};
use tokio::time::{Instant, timeout_at};

use super::Source;
use crate::args::FlowsArgs;
use crate::output::records::{self, INTERVAL_CSV, Rows};
use crate::output::{self, Column, CsvRow, Format, Stdout, Table, progress};
use crate::{time, units};

/// How long a row may wait for others to share its page.
const LINGER: Duration = Duration::from_millis(100);

pub(crate) async fn run(source: &Source, args: &FlowsArgs, format: Format) -> anyhow::Result<u8> {
    time::show_in(&args.reading.clock().zone);
    if args.follow { follow(source, args, format).await } else { search(source, args, format).await }
        .map(|()| 0)
}

async fn follow(source: &Source, args: &FlowsArgs, format: Format) -> anyhow::Result<()> {
    ensure!(
        args.group_by.is_empty(),
        "-f cannot go with --group-by: totals need a window, such as --since 5m"
    );
    ensure!(
        args.sort.is_none() && args.limit.is_none() && args.distinct.is_empty() && !args.health,
        "-f cannot go with --sort, --limit, --distinct or --health: they need a window, such as --since 5m"
    );
    ensure!(
        args.since.is_none() && args.until.is_none(),
        "-f cannot go with --since or --until: it starts now; leave out -f to see the history"
    );
    ensure!(
        !source.has_only_the_past(),
        "-f needs a running agent: leave out --data-dir, --bucket or --clickhouse, or use --since in place of -f"
    );
    let events = source.client()?.follow(&args.filters.0).await?;
    let header = records::titles(INTERVAL_CSV).chain(records::record_titles());
    let mut printer = Printer::new(format, records::record_columns(Rows::Followed), header)?;
    output::note("following connections; Ctrl-C stops");
    printer.print_all(events).await?;
    output::note("the agent has stopped");
    Ok(())
}

async fn search(source: &Source, args: &FlowsArgs, format: Format) -> anyhow::Result<()> {
    let window =
        time::window(&args.reading.clock(), [&args.since, &args.until], |until| until - Query::DEFAULT_SPAN)?;
    let group_by = (!args.group_by.is_empty()).then(|| args.group_by.join(",").parse::<GroupBy>());
    let group_by = group_by.transpose().context("--group-by")?;
    // The largest come first anyway, but only an order that is asked for is vouched for.
    let is_top = args.limit.is_some() && group_by.as_ref().is_some_and(|by| by.step().is_none());
    let order = args.sort.clone().or_else(|| "bytes".parse().ok().filter(|_| is_top));
    // To sort by a distinct count is to ask for it.
    let sorted = order.as_ref().and_then(|order| order.key().parse().ok()).filter(|_| group_by.is_some());
    let distinct = Distinct::ALL
        .iter()
        .copied()
        .filter(|it| args.distinct.contains(it) || sorted == Some(*it))
        .collect();
    let sorts_by_health =
        group_by.is_some() && order.as_ref().is_some_and(|it| GroupHealth::KEYS.contains(&it.key()));
    let measure = if args.health || sorts_by_health { Measure::Health } else { Measure::Traffic };
    let query = Query {
        filter: args.filters.0.clone(),
        group_by,
        distinct,
        measure,
        order,
        limit: args.limit,
        ..Query::new(window)
    };
    query.check()?;
    let client = source.client()?;
    let events = match format {
        Format::Table => progress::while_searching(client.flows(&query)).await?,
        Format::Json => progress::while_searching(client.flows_as(&query, Syntax::Json)).await?,
        Format::Csv => progress::while_searching(client.flows_as(&query, Syntax::Csv)).await?,
    };
    let rows = if time::is_today(window.since) { Rows::Recent } else { Rows::Past };
    let totals = TotalColumns::of(&query);
    let mut printer = match query.group_by {
        None => Printer::new(format, records::record_columns(rows), records::record_titles()),
        Some(_) => Printer::new(format, records::total_columns(&totals), totals.csv_titles()),
    }?;
    printer.totals = totals;
    printer.shows_dates = rows == Rows::Past;
    printer.print_all(events).await?;
    if !printer.has_rows {
        let needs_cluster = |it: &Clause| {
            !it.is_negated() && matches!(it.subject().0, Attribute::Workload | Attribute::Service)
        };
        output::note(if query.filter.clauses().iter().any(needs_cluster) {
            "no connection matches; pods have workloads and Services only where the agent watches Kubernetes"
        } else {
            "no connection matches"
        });
    }
    Ok(())
}

struct Printer {
    format: Format,
    out: Stdout,
    table: Table,
    csv: Renderer,
    totals: TotalColumns,
    has_rows: bool,
    shows_dates: bool,
    /// When the search began, while its silences are still to be explained.
    searching: Option<Instant>,
}

impl Printer {
    fn new(
        format: Format,
        columns: Vec<Column>,
        csv_header: impl Iterator<Item = String>,
    ) -> io::Result<Self> {
        let mut out = Stdout::new();
        if format == Format::Csv {
            out.csv(csv_header)?;
        }
        Ok(Self {
            format,
            out,
            table: Table::new(columns),
            csv: Renderer::new(Syntax::Csv),
            totals: TotalColumns::default(),
            has_rows: false,
            shows_dates: false,
            searching: None,
        })
    }

    /// What arrived before an error is printed before it.
    async fn print_all(&mut self, mut events: Events) -> anyhow::Result<()> {
        let mut due = Some(Instant::now() + LINGER);
        loop {
            let next = match due {
                Some(due) => timeout_at(due, events.next()).await.ok(),
                None => Some(events.next().await),
            };
            match next {
                None => due = self.flush().map(|()| None)?,
                Some(Ok(Some(Event::Alive {}))) => {
                    self.out.check_reader()?;
                    if self.searching.take_if(|began| !progress::show_search(*began)).is_some() {
                        output::note("still searching; a shorter window is quicker");
                    }
                }
                Some(Ok(Some(event))) => {
                    self.print(event)?;
                    due.get_or_insert_with(|| Instant::now() + LINGER);
                }
                Some(last) => {
                    self.flush()?;
                    return Ok(last.map(drop)?);
                }
            }
        }
    }

    fn print(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Record(record) => self.record(&record)?,
            Event::Rows(rows) => {
                self.has_rows = true;
                self.out.lines(&rows.text)?;
            }
            Event::Interval(interval) => self.interval(&interval)?,
            Event::Total(total) => self.total(&total)?,
            Event::Coverage(coverage) => {
                self.searching = Some(Instant::now());
                output::note(&format!("window {}", time::span(coverage.window.since, coverage.window.until)));
                coverage.gaps.iter().for_each(|gap| output::note(&gap_note(gap)));
            }
            Event::Gap(gap) => self.note(&gap_note(&gap))?,
            Event::Missed(missed) => self.note(&missed_note(missed))?,
            Event::Namespaces(names) => self.note(&output::describe_scope(&names))?,
            Event::Resume(_) | Event::Unplaced(_) | Event::Alive {} | Event::End {} | Event::Error(_) => {}
        }
        Ok(())
    }

    fn record(&mut self, record: &Record) -> io::Result<()> {
        self.has_rows = true;
        match self.format {
            Format::Table => {
                let start = if self.shows_dates { time::dated } else { time::in_brief }(record.start);
                self.table.push(records::record_cells(record, start), &mut self.out)
            }
            Format::Json => self.out.json(record),
            Format::Csv => self.out.row(CsvRow::default().record(&mut self.csv, record)),
        }
    }

    fn interval(&mut self, interval: &Interval) -> io::Result<()> {
        let record = &interval.record;
        match self.format {
            Format::Table => {
                self.table.push(records::record_cells(record, time::in_brief(interval.to)), &mut self.out)
            }
            Format::Json => self.out.json(interval),
            Format::Csv => {
                let own = CsvRow::default().cells(records::values(INTERVAL_CSV, interval));
                self.out.row(own.record(&mut self.csv, record))
            }
        }
    }

    fn total(&mut self, total: &Total) -> io::Result<()> {
        self.has_rows = true;
        if total.overflow {
            let most =
                if self.totals.has_health { Totals::MAX_GROUPS_WITH_HEALTH } else { Totals::MAX_GROUPS };
            self.note(&format!(
                "the last row adds up the groups found after the first {most}, which a filter shows, and evicted records \
                 whose group is no longer known"
            ))?;
        }
        match self.format {
            Format::Table => self.table.push(records::total_cells(total, &self.totals), &mut self.out),
            Format::Json => self.out.json(total),
            Format::Csv => self.out.row(CsvRow::default().total(&self.totals, total)),
        }
    }

    /// Keeps its place among the rows.
    fn note(&mut self, message: &str) -> io::Result<()> {
        self.flush().map(|()| output::note(message))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.table.write_page(&mut self.out)?;
        self.out.flush()
    }
}

fn gap_note(gap: &Gap) -> String {
    format!("gap from {}", output::describe_gap(gap))
}

fn missed_note(missed: Missed) -> String {
    let amount = match missed.intervals {
        Some(intervals) => units::count(intervals, "interval"),
        None => format!("{} of intervals", units::count(missed.batches, "round")),
    };
    format!("missed {amount}, as the output was read too slowly; `podwire flows --since` has their traffic")
}
