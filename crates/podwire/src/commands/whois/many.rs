//! `podwire whois -` and `--file`: many questions, answered in their order, and then judged together.

use std::collections::VecDeque;

use anyhow::anyhow;
use podwire_api::ClientError;
use podwire_insight::complaint::{Quotes, Tally};
use podwire_model::When;
use podwire_report::complaint::Kind;

use super::NEEDS_TIME;
use super::batches::{Batches, IN_FLIGHT, Pending};
use super::gateway::Gateway;
use super::input::Input;
use super::rows::{Place, Printer};
use super::verdict;
use crate::args::WhoisArgs;
use crate::commands::Source;
use crate::output::{self, Format, Stdout};
use crate::questions::{Asked, Entry};

pub(super) async fn run(
    source: &Source,
    args: &WhoisArgs,
    input: Input,
    format: Format,
) -> anyhow::Result<u8> {
    let (within, client) = (args.within.unwrap_or(When::DEFAULT_WITHIN), source.client()?);
    let mut batches = Batches::new(client.clone(), source.kind(), within, &args.public_address);
    let questions = input.lines.iter().filter_map(|entry| Some(entry.asked.as_ref().ok()?.question(within)));
    let mut gateway = Gateway::read(source, args, questions)?;
    let rows = Some(format).filter(|_| !args.reply && !args.verdict);
    let mut printer = Printer::new(rows, within, input.lines.len(), !args.nat_log.is_empty())?;
    let check = |asked: Asked| match asked.moment.is_none() && source.has_only_the_past() {
        true => Err(anyhow!(NEEDS_TIME)),
        false => Ok(asked),
    };
    let place = |Entry { line, place, asked }| (Place { line, part: place }, asked.and_then(check));
    let mut lines = VecDeque::from_iter(input.lines.into_iter().map(place));
    let answer_all = async {
        let (mut tally, mut quotes) = (Tally::default(), Quotes::default());
        while !lines.is_empty() {
            let answered = Default::default();
            let batch = batches.ask(lines.iter().map(|(_, asked)| asked.as_ref().ok()), &answered);
            let count = printer.wait_for(batch, || answered.get()).await?;
            let mut started = lines
                .drain(..count)
                .map(|(place, asked)| (place, asked.map(|asked| (batches.answer(&asked), asked))));
            let mut in_flight: VecDeque<_> = started.by_ref().take(IN_FLIGHT).collect();
            while let Some((place, asking)) = in_flight.pop_front() {
                let answered = match asking {
                    Err(mistake) => Err(format!("{mistake:#}")),
                    Ok((Pending::Ready(answer), asked)) => Ok((*answer, asked)),
                    Ok((Pending::Asked(task), asked)) => match printer.wait_for(task, || 0).await?? {
                        Ok(answer) => Ok((answer, asked)),
                        Err(refusal @ ClientError::Refused(_)) => Err(refusal.to_string()),
                        Err(error) => return printer.flush().map_err(Into::into).and(Err(error.into())),
                    },
                };
                in_flight.extend(started.next());
                let (direct, asked) = match answered {
                    Ok(answered) => answered,
                    Err(why) => {
                        printer.bad_line(&place, &why);
                        tally.add_unread();
                        continue;
                    }
                };
                let question = asked.question(within);
                let (answer, links) = printer.wait_for(gateway.follow(question, direct), || 0).await??;
                printer.answer(&place, &asked, &answer, &links)?;
                tally.add(&question, &answer);
                quotes.add(&question, &answer);
            }
        }
        printer.finish()?;
        let mut judgement = tally.judge();
        if judgement.lines.unread == judgement.lines.lines {
            return Ok(());
        }
        if args.reply {
            return Ok(verdict::write_reply(&judgement.reply(&quotes, input.reference.as_deref()))?);
        }
        if args.verdict || format == Format::Table && input.kind == Kind::Complaint {
            verdict::add_activity(&client, &mut judgement).await;
            output::print(|out: &mut Stdout| verdict::write(out, &judgement, format, rows.is_some()))?;
        } else if input.kind != Kind::List && judgement.lines.lines > 1 {
            output::note(&format!("together, {}; --verdict says more", verdict::headline(&judgement)));
        }
        anyhow::Ok(())
    };
    match answer_all.await {
        Err(error) if !output::is_closed_pipe(&error) => Err(error),
        _ => Ok(printer.exit_code()),
    }
}
