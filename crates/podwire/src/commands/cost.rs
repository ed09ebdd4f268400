//! `podwire cost`.

use std::io;
use std::path::Path;

use anyhow::{Context, anyhow};
use podwire_insight::cost::{Bill, Class, Line, Prices};
use podwire_model::GroupBy;

use super::past::History;
use crate::args::{Cli, CostArgs};
use crate::output::{self, Cell, Column, Format, Need, Stdout, Table, or_empty, progress};
use crate::{encoding, time, units};

pub(crate) async fn run(cli: &Cli, args: &CostArgs) -> anyhow::Result<u8> {
    let prices = prices(args.prices.as_deref())?;
    let by: GroupBy = args.group_by.join(",").parse().context("--group-by")?;
    let (mut bill, wider) = Bill::new(&by, prices.clone()).context("--group-by")?;
    let mut history = History::open(cli, &args.past)?;
    if let Some(month) = &args.month {
        history.search.window = time::month(&args.past.reading.clock(), month)?;
    }
    let totals = progress::while_searching(history.search.totals(args.filters.0.clone(), wider)).await?;
    history.close();
    if totals.iter().any(|total| total.overflow) {
        output::note(
            "some traffic could not be told apart, and is unclassified; use fewer fields, or a shorter window",
        );
    }
    totals.into_iter().for_each(|total| bill.add(total));
    let lines = bill.finish();
    output::print(|out| print(&lines, &by.keys(), !prices.is_empty(), cli.output, out))?;
    sum_up(&lines, &prices);
    Ok(0)
}

pub(super) fn prices(path: Option<&Path>) -> anyhow::Result<Prices> {
    let Some(path) = path else { return Ok(Prices::default()) };
    let prices =
        Prices::read(&encoding::read(path, 1)?).map_err(|mistake| anyhow!("{}:{mistake}", path.display()))?;
    anyhow::ensure!(!prices.is_empty(), "{} has no price; write one as cross-zone = 0.02", path.display());
    Ok(prices)
}

fn print(
    lines: &[Line],
    keys: &[String],
    is_priced: bool,
    format: Format,
    out: &mut Stdout,
) -> io::Result<()> {
    let fields = |line: &Line| -> Vec<_> { keys.iter().map(|key| or_empty(line.fields.get(key))).collect() };
    match format {
        Format::Json => lines.iter().try_for_each(|line| out.json(line)),
        Format::Csv => {
            out.csv(keys.iter().map(String::as_str).chain(["class", "bytes", "cost"]))?;
            lines.iter().try_for_each(|line| {
                let rest = [line.class.name().to_owned(), line.bytes.to_string(), or_empty(line.cost)];
                out.csv(fields(line).into_iter().chain(rest))
            })
        }
        Format::Table => {
            let titles =
                keys.iter().map(|key| key.to_uppercase().replace('_', "-")).chain(["CLASS".to_owned()]);
            let numbers = ["BYTES"].into_iter().chain(is_priced.then_some("COST"));
            let numbers = numbers.map(|title| Column::new(title, Need::Always).numbers());
            let mut table =
                Table::new(titles.map(|title| Column::new(&title, Need::Always)).chain(numbers).collect());
            for line in lines {
                let rest =
                    [line.class.name().to_owned(), units::size(line.bytes), or_empty(line.cost.map(money))];
                table.push(
                    fields(line).into_iter().map(Cell::name).chain(rest.map(Cell::whole)).collect(),
                    out,
                )?;
            }
            table.write_page(out)
        }
    }
}

fn sum_up(lines: &[Line], prices: &Prices) {
    let bytes = |is_wanted: fn(&Line) -> bool| {
        lines.iter().filter(|line| is_wanted(line)).fold(0_u64, |sum, line| sum.saturating_add(line.bytes))
    };
    let (all, unclassified) = (bytes(|_| true), bytes(|line| line.class == Class::Unclassified));
    let mut summary = format!("{} in all", units::size(all));
    if !prices.is_empty() {
        let cost = money(lines.iter().filter_map(|line| line.cost).fold(0.0, |sum, cost| sum + cost));
        let currency = prices.currency.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        summary += &format!(", for {cost}{currency} at prices by the {}", prices.unit());
        if let unpriced @ 1.. = bytes(|line| line.cost.is_none()) {
            summary += &format!("; {} has no price", units::size(unpriced));
        }
    }
    output::note(&summary);
    if unclassified > 0 {
        let (size, share) = (units::size(unclassified), unclassified as f64 * 100.0 / all as f64);
        output::note(&format!(
            "{size} ({share:.1}%) is unclassified, for want of a zone: see --group-by peer, and give the agent --range CIDR=NAME@ZONE"
        ));
    }
}

fn money(amount: f64) -> String {
    if amount > 0.0 && amount < 0.005 { "<0.01".to_owned() } else { format!("{amount:.2}") }
}
