//! Prints many answers as they come, a row for each.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::pin::pin;
use std::time::Duration;

use podwire_gateway::Link;
use podwire_model::{Answer, Endpoint, Verdict};
use tokio::time::{Instant, timeout_at};

use super::{data, gateway};
use crate::output::Need::{Always, Extra, Wanted};
use crate::output::{self, Cell, Column, CsvRow, Format, Stdout, Table, or_empty, progress, records};
use crate::questions::Asked;
use crate::{EXIT_ERROR, time, units};

/// How long an answer may wait for others to share its page.
const LINGER: Duration = Duration::from_millis(500);
/// The most distinct remarks that follow the answers.
const MAX_REMARKS: usize = 20;

/// Where a question stood.
pub(super) struct Place {
    pub(super) line: usize,
    /// Such as an attachment's name.
    pub(super) part: Option<String>,
}

pub(super) struct Printer {
    /// `None` prints no rows.
    format: Option<Format>,
    within: Duration,
    has_gateway: bool,
    out: Stdout,
    table: Table,
    csv: data::Csv,
    next_flush: Instant,
    total: usize,
    bad_lines: u64,
    verdicts: BTreeMap<Verdict, u64>,
    /// What holds for many lines, and is said once.
    remarks: BTreeSet<String>,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "line {}", self.line)?;
        self.part.iter().try_for_each(|part| write!(f, " ({part})"))
    }
}

impl Printer {
    pub(super) fn new(
        format: Option<Format>,
        within: Duration,
        total: usize,
        has_gateway: bool,
    ) -> io::Result<Self> {
        let mut out = Stdout::new();
        if format == Some(Format::Csv) {
            let own = ["line", "question_address", "question_peer", "question_proto"].map(str::to_owned);
            out.csv(own.into_iter().chain(data::Csv::titles()).chain(["place".to_owned()]))?;
        }
        let mut columns = vec![
            Column::new("LINE", Always).numbers(),
            Column::new("ADDRESS", Wanted(0)),
            Column::new("PEER", Wanted(3)),
            Column::new("PROTO", Extra(1)),
            Column::new("AT", Wanted(2)),
            Column::new("ANSWER", Always),
            Column::new("OWNER", Always),
            Column::new("PROCESS", Wanted(1)),
            Column::new("WORKLOAD", Wanted(4)),
            Column::new("DNS", Extra(0)),
            Column::new("NAMESPACE-LABELS", Extra(2)),
            Column::new("SPAN", Extra(3)),
        ];
        if has_gateway {
            columns.extend([Column::new("INSIDE", Wanted(0)), Column::new("NAT-LOG", Wanted(0))]);
        }
        columns.push(Column::new("PLACE", Extra(4)));
        let table = Table::new(columns);
        let (next_flush, verdicts, remarks) = (Instant::now() + LINGER, BTreeMap::new(), BTreeSet::new());
        Ok(Self {
            format,
            within,
            has_gateway,
            out,
            table,
            csv: data::Csv::new(),
            next_flush,
            total,
            bad_lines: 0,
            verdicts,
            remarks,
        })
    }

    /// Meanwhile shows the answers so far, and the progress, which includes the answers that are `held`.
    pub(super) async fn wait_for<T>(
        &mut self,
        work: impl Future<Output = T>,
        held: impl Fn() -> usize,
    ) -> io::Result<T> {
        let mut work = pin!(work);
        loop {
            if Instant::now() >= self.next_flush {
                self.flush()?;
                let done = self.bad_lines + self.verdicts.values().sum::<u64>() + held() as u64;
                progress::show(&format!("{} of {} questions", done.min(self.total as u64), self.total));
                self.next_flush = Instant::now() + LINGER;
            }
            if let Ok(result) = timeout_at(self.next_flush, &mut work).await {
                return Ok(result);
            }
        }
    }

    pub(super) fn bad_line(&mut self, place: &Place, why: &str) {
        self.bad_lines += 1;
        output::note(&format!("{place}: {why}"));
    }

    pub(super) fn answer(
        &mut self,
        place: &Place,
        asked: &Asked,
        answer: &Answer,
        links: &[Link],
    ) -> io::Result<()> {
        *self.verdicts.entry(answer.answer).or_default() += 1;
        if let Some(warning) = asked.future_warning(self.within) {
            output::note(&format!("{place}: {warning}"));
        }
        self.remark_on(asked, answer);
        let question = [
            place.line.to_string(),
            or_empty(asked.address),
            or_empty(asked.peer.map(Endpoint::peer_text)),
            or_empty(asked.proto),
        ];
        let (Some(format), part) = (self.format, or_empty(place.part.as_ref())) else { return Ok(()) };
        match format {
            Format::Json => self.out.json(&data::Json::of_line(place, asked, answer).through(links)),
            Format::Csv => {
                self.csv.write(&mut self.out, CsvRow::default().cells(question), asked, answer, Some(&part))
            }
            Format::Table => {
                let cells = question.into_iter().map(Cell::whole).chain(answer_cells(asked, answer));
                let led_by = self.has_gateway.then(|| gateway::cells(links).map(Cell::whole));
                self.table.push(
                    cells.chain(led_by.into_iter().flatten()).chain([Cell::name(part)]).collect(),
                    &mut self.out,
                )
            }
        }
    }

    /// What the rows of this format have no room for.
    fn remark_on(&mut self, asked: &Asked, answer: &Answer) {
        let mut remarks = Vec::new();
        if self.format != Some(Format::Json) {
            remarks.extend(answer.namespaces.namespaces().as_ref().map(output::describe_scope));
            remarks.extend(answer.gaps.iter().map(|gap| format!("gap from {}", output::describe_gap(gap))));
        }
        if self.format.is_none_or(|format| format == Format::Table) {
            remarks.extend(answer.reason.iter().map(|reason| format!("{}: {reason}", answer.answer)));
            if let Some(moment) = &asked.moment {
                remarks
                    .extend(self.format.map(|_| format!("AT is shown in {}", time::shown_zone(moment.at))));
                remarks.extend(
                    moment.assumed_zone().map(|zone| format!("times without a zone were read in {zone}")),
                );
            }
        }
        let room = MAX_REMARKS.saturating_sub(self.remarks.len());
        remarks.retain(|remark| !self.remarks.contains(remark));
        if remarks.len() > room {
            self.remarks.insert("there are more gaps or reasons than these; -o json has them all".to_owned());
        }
        self.remarks.extend(remarks.into_iter().take(room));
    }

    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.remarks.iter().for_each(|remark| output::note(remark));
        let verdicts = self.verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}"));
        let bad = (self.bad_lines > 0).then(|| units::count(self.bad_lines, "bad line"));
        output::note(&verdicts.chain(bad).collect::<Vec<_>>().join(", "));
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.table.write_page(&mut self.out)?;
        self.out.flush()
    }

    /// The codes rise as the verdicts grow less sure.
    pub(super) fn exit_code(&self) -> u8 {
        let least_sure = self.verdicts.keys().map(|verdict| verdict.exit_code()).max();
        least_sure.filter(|_| self.bad_lines == 0).unwrap_or(EXIT_ERROR)
    }
}

/// One word each, so that `awk` can split the table. `+2` follows the likeliest of three.
fn answer_cells(asked: &Asked, answer: &Answer) -> [Cell; 8] {
    let owners = answer.by_owner();
    let and_others = |first: String, count: usize| match count {
        0 | 1 => Cell::name(first),
        _ => Cell::name(format!("{first}+{}", count - 1)),
    };
    let likeliest = owners.first().map_or(&[][..], Vec::as_slice);
    let mut processes = likeliest.iter().filter_map(|record| record.owner.process.as_deref());
    let (who, length) = (
        likeliest.first().map(|record| &record.owner.identity),
        asked.moment.as_ref().map(|moment| moment.when(Duration::ZERO).length),
    );
    let distinct = processes.clone().collect::<BTreeSet<_>>().len();
    [
        Cell::whole(asked.moment.as_ref().map_or_else(|| "now".to_owned(), |moment| time::dated(moment.at))),
        Cell::whole(answer.answer).styled(super::style(answer.answer)),
        and_others(or_empty(likeliest.first().map(|record| records::owner_name(record))), owners.len()),
        and_others(or_empty(processes.next()), distinct),
        Cell::name(or_empty(who.and_then(|who| who.workload.as_ref()))),
        Cell::name(or_empty(likeliest.first().and_then(|record| record.dns.as_ref()))),
        Cell::name(or_empty(who.map(|who| super::customer_labels(who).join(",")))),
        Cell::whole(or_empty(length.filter(|length| length.as_secs() > 1).map(units::duration))),
    ]
}
