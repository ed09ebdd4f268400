//! `podwire whois -` and `--file`: many questions, answered in their order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use podwire_api::ClientError;
use podwire_gateway::Link;
use podwire_model::{Answer, Verdict, When};
use tokio::time::{Instant, timeout_at};

use super::batches::{Batches, Pending};
use super::gateway::{self, Gateway};
use super::{NEEDS_TIME, data};
use crate::args::WhoisArgs;
use crate::commands::Source;
use crate::output::Need::{Always, Extra, Wanted};
use crate::output::{self, Cell, Column, CsvRow, Format, Stdout, Table, or_empty, progress, records};
use crate::questions::{Asked, Questions};
use crate::time::{self, Clock};
use crate::{EXIT_ERROR, units};

/// Hides the agent's wait on a live question that misses, and leaves it room for other clients.
const IN_FLIGHT: usize = 4;
/// How long an answer may wait for others to share its page.
const LINGER: Duration = Duration::from_millis(500);
/// The most distinct remarks that follow the answers.
const MAX_REMARKS: usize = 20;

pub(super) async fn run(
    source: &Source,
    args: &WhoisArgs,
    clock: &Clock,
    defaults: &Asked,
    format: Format,
) -> anyhow::Result<u8> {
    let Questions { lines, notes } = read(args.file.as_deref(), clock, defaults)?;
    notes.iter().for_each(|note| output::note(note));
    let within = args.within.unwrap_or(When::DEFAULT_WITHIN);
    let mut batches = Batches::new(source.client()?, source.kind(), within, &args.public_address);
    let questions = lines.iter().filter_map(|(_, asked)| Some(asked.as_ref().ok()?.question(within)));
    let mut gateway = Gateway::read(source, args, questions)?;
    let mut printer = Printer::new(format, within, lines.len(), !args.nat_log.is_empty())?;
    let check = |asked: Asked| match asked.moment.is_none() && source.has_only_the_past() {
        true => Err(anyhow!(NEEDS_TIME)),
        false => Ok(asked),
    };
    let mut lines: VecDeque<_> =
        lines.into_iter().map(|(line, asked)| (line, asked.and_then(check))).collect();
    let answer_all = async {
        while !lines.is_empty() {
            let answered = Default::default();
            let batch = batches.ask(lines.iter().map(|(_, asked)| asked.as_ref().ok()), &answered);
            let count = printer.wait_for(batch, || answered.get()).await?;
            let mut started = lines
                .drain(..count)
                .map(|(line, asked)| (line, asked.map(|asked| (batches.answer(&asked), asked))));
            let mut in_flight: VecDeque<_> = started.by_ref().take(IN_FLIGHT).collect();
            while let Some((line, asking)) = in_flight.pop_front() {
                match asking {
                    Err(mistake) => printer.bad_line(line, &format!("{mistake:#}")),
                    Ok((Pending::Ready(answer), asked)) => {
                        printer.follow(&mut gateway, line, &asked, *answer).await?
                    }
                    Ok((Pending::Asked(task), asked)) => match printer.wait_for(task, || 0).await?? {
                        Ok(answer) => printer.follow(&mut gateway, line, &asked, answer).await?,
                        Err(refusal @ ClientError::Refused(_)) => {
                            printer.bad_line(line, &refusal.to_string())
                        }
                        Err(error) => return printer.flush().map_err(Into::into).and(Err(error.into())),
                    },
                }
                in_flight.extend(started.next());
            }
        }
        anyhow::Ok(printer.finish()?)
    };
    match answer_all.await {
        Err(error) if !output::is_closed_pipe(&error) => Err(error),
        _ => Ok(printer.exit_code()),
    }
}

fn read(path: Option<&Path>, clock: &Clock, defaults: &Asked) -> anyhow::Result<Questions> {
    if let Some(path) = path.filter(|path| *path != Path::new("-")) {
        let read = || Questions::read(File::open(path)?, clock, defaults);
        return read().with_context(|| format!("cannot read {}", path.display()));
    }
    if io::stdin().is_terminal() {
        output::note("paste the questions, then press Ctrl-D on an empty line");
    }
    Questions::read(io::stdin().lock(), clock, defaults).context("cannot read standard input")
}

struct Printer {
    format: Format,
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

impl Printer {
    fn new(format: Format, within: Duration, total: usize, has_gateway: bool) -> io::Result<Self> {
        let mut out = Stdout::new();
        if format == Format::Csv {
            let own = ["line", "question_address", "question_peer", "question_proto"].map(str::to_owned);
            out.csv(own.into_iter().chain(data::Csv::titles()))?;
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
        ];
        if has_gateway {
            columns.extend([Column::new("INSIDE", Wanted(0)), Column::new("NAT-LOG", Wanted(0))]);
        }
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
    async fn wait_for<T>(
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

    fn bad_line(&mut self, line: usize, why: &str) {
        self.bad_lines += 1;
        output::note(&format!("line {line}: {why}"));
    }

    async fn follow(
        &mut self,
        gateway: &mut Gateway,
        line: usize,
        asked: &Asked,
        direct: Answer,
    ) -> anyhow::Result<()> {
        let (answer, links) =
            self.wait_for(gateway.follow(asked.question(self.within), direct), || 0).await??;
        Ok(self.answer(line, asked, &answer, &links)?)
    }

    fn answer(&mut self, line: usize, asked: &Asked, answer: &Answer, links: &[Link]) -> io::Result<()> {
        *self.verdicts.entry(answer.answer).or_default() += 1;
        if let Some(warning) = asked.future_warning(self.within) {
            output::note(&format!("line {line}: {warning}"));
        }
        self.remark_on(asked, answer);
        let question =
            [line.to_string(), or_empty(asked.address), or_empty(asked.peer), or_empty(asked.proto)];
        match self.format {
            Format::Json => self.out.json(&data::Json::of_line(line, asked, answer).through(links)),
            Format::Csv => self.csv.write(&mut self.out, CsvRow::default().cells(question), asked, answer),
            Format::Table => {
                let cells = question.into_iter().map(Cell::whole).chain(answer_cells(asked, answer));
                let led_by = self.has_gateway.then(|| gateway::cells(links).map(Cell::whole));
                self.table.push(cells.chain(led_by.into_iter().flatten()).collect(), &mut self.out)
            }
        }
    }

    /// What the rows of this format have no room for.
    fn remark_on(&mut self, asked: &Asked, answer: &Answer) {
        let mut remarks = Vec::new();
        if self.format != Format::Json {
            remarks.extend(answer.namespaces.namespaces().as_ref().map(output::describe_scope));
            remarks.extend(answer.gaps.iter().map(|gap| format!("gap from {}", output::describe_gap(gap))));
        }
        if self.format == Format::Table {
            remarks.extend(answer.reason.iter().map(|reason| format!("{}: {reason}", answer.answer)));
            if let Some(moment) = &asked.moment {
                remarks.push(format!("AT is shown in {}", time::shown_zone(moment.at)));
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

    fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.remarks.iter().for_each(|remark| output::note(remark));
        let verdicts = self.verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}"));
        let bad = (self.bad_lines > 0).then(|| units::count(self.bad_lines, "bad line"));
        output::note(&verdicts.chain(bad).collect::<Vec<_>>().join(", "));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.table.write_page(&mut self.out)?;
        self.out.flush()
    }

    /// The codes rise as the verdicts grow less sure.
    fn exit_code(&self) -> u8 {
        let least_sure = self.verdicts.keys().map(|verdict| verdict.exit_code()).max();
        least_sure.filter(|_| self.bad_lines == 0).unwrap_or(EXIT_ERROR)
    }
}

/// One word each, so that `awk` can split the table. `+2` follows the likeliest of three.
fn answer_cells(asked: &Asked, answer: &Answer) -> [Cell; 4] {
    let owners = answer.by_owner();
    let and_others = |first: String, count: usize| match count {
        0 | 1 => Cell::name(first),
        _ => Cell::name(format!("{first}+{}", count - 1)),
    };
    let likeliest = owners.first().map_or(&[][..], Vec::as_slice);
    let mut processes = likeliest.iter().filter_map(|record| record.owner.process.as_deref());
    let distinct = processes.clone().collect::<BTreeSet<_>>().len();
    [
        Cell::whole(asked.moment.as_ref().map_or_else(|| "now".to_owned(), |moment| time::dated(moment.at))),
        Cell::whole(answer.answer).styled(super::style(answer.answer)),
        and_others(or_empty(likeliest.first().map(|record| records::owner_name(record))), owners.len()),
        and_others(or_empty(processes.next()), distinct),
    ]
}
