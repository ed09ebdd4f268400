//! `podwire whois`.

mod batches;
mod data;
mod gateway;
mod input;
mod many;
mod reply;
mod rows;
mod verdict;

use anyhow::{Context, ensure};
use podwire_api::{Client, ClientError};
use podwire_gateway::Link;
use podwire_insight::complaint::Tally;
use podwire_model::{Answer, Identity, PublicAddress, Question, Verdict, When};

use self::gateway::Gateway;
use self::input::Input;
use super::Source;
use crate::args::WhoisArgs;
use crate::output::{self, CsvRow, Format, Style, progress};
use crate::questions::Asked;
use crate::time::{Clock, Moment};
use crate::{address, time};

const NEEDS_TIME: &str = "a history has no live connections: give a time with --at, or leave out --data-dir, --bucket or --clickhouse";

pub(crate) async fn run(source: &Source, args: &WhoisArgs, format: Format) -> anyhow::Result<u8> {
    let (clock, words) = (args.reading.clock(), args.address.join(" "));
    let moment = moment(args, &clock)?;
    moment.iter().filter_map(Moment::recurrence_warning).for_each(|warning| output::note(&warning));
    let mut asked = Asked { address: None, peer: args.peer, proto: args.proto, moment };
    let within = args.within.unwrap_or(When::DEFAULT_WITHIN);
    if let Some(token) = &args.token {
        ensure!(
            words.is_empty() && args.file.is_none() && asked.question(within) == Question::default(),
            "--token names its owner alone: leave out the address, --file, --peer, --proto and --at"
        );
        time::show_in(&clock.zone);
        let answer = progress::while_searching(source.client()?.token(token.trim())).await?;
        return print(&asked, None, &answer, &[], Vec::new(), format);
    }
    if args.file.is_some() || words == "-" {
        ensure!(
            args.file.is_none() || words.is_empty(),
            "give an address, - or --file, but only one of them"
        );
        time::show_in(&clock.zone);
        return many::run(source, args, Input::read(source, args, &clock, &asked).await?, format).await;
    }
    asked.address = (!words.is_empty()).then(|| address::parse(&words)).transpose()?;
    ensure!(
        asked.address.or(asked.peer).is_some(),
        "whois needs an address, --peer or both, as in `podwire whois 192.0.2.11:37250`"
    );
    ensure!(asked.moment.is_some() || !source.has_only_the_past(), NEEDS_TIME);
    ensure!(asked.moment.is_some() || args.within.is_none(), "--within is a margin around a time: add --at");
    ensure!(
        args.nat_log.is_empty() || asked.moment.is_some() && asked.address.is_some(),
        "--nat-log needs the gateway's public address and a time, as in `podwire whois 203.0.113.9:1024 --at 14:02`"
    );
    // A reply is easiest to check against its report in the report's own zone.
    time::show_in(asked.moment.as_ref().filter(|_| clock.zone.is_local).map_or(&clock.zone, |at| &at.zone));
    if args.reply || args.verdict {
        return many::run(source, args, Input::of_one(asked), format).await;
    }
    let question = asked.question(within);
    let mut gateway = Gateway::read(source, args, [question].into_iter())?;
    let answer = progress::while_searching(ask(&source.client()?, question, &args.public_address)).await?;
    let (answer, links) = progress::while_searching(gateway.follow(question, answer)).await?;
    asked.future_warning(within).iter().for_each(|warning| output::note(warning));
    let mut also = Vec::new();
    if format == Format::Table {
        let mut tally = Tally::default();
        tally.add(&question, &answer);
        let mut judgement = tally.judge();
        verdict::add_activity(&source.client()?, &mut judgement).await;
        for suspect in &judgement.owners {
            let whose =
                if judgement.owners.len() > 1 { format!("{}: ", suspect.name) } else { String::new() };
            also.extend(suspect.activity.iter().map(|it| format!("{whose}{}", verdict::describe(it))));
        }
    }
    print(&asked, Some(question), &answer, &links, also, format)
}

/// `--at`, or from `--since` through `--until`.
fn moment(args: &WhoisArgs, clock: &Clock) -> anyhow::Result<Option<Moment>> {
    let read = |text: Option<&str>, flag| text.map(|text| clock.read(text)).transpose().context(flag);
    let Some(first) = read(args.since.as_deref(), "--since")? else {
        return read(args.at.as_deref(), "--at");
    };
    let last = read(args.until.as_deref().or(Some("now")), "--until")?;
    last.map(|last| first.through(&last).context("--since and --until")).transpose()
}

/// The labels of an owner's namespace, which tell whose it is. Kubernetes adds one that only repeats its name.
fn customer_labels(who: &Identity) -> Vec<String> {
    let own = who.namespace_labels.iter().filter(|(key, _)| *key != "kubernetes.io/metadata.name");
    own.map(|(key, value)| format!("{key}={value}")).collect()
}

/// Empty if it has no labels.
fn describe_namespace(who: &Identity) -> String {
    let (labels, name) = (customer_labels(who), output::or_empty(who.namespace.as_ref()));
    if labels.is_empty() { String::new() } else { format!("{name}: {}", labels.join(", ")) }
}

async fn ask(client: &Client, question: Question, public: &[PublicAddress]) -> Result<Answer, ClientError> {
    let Some(mapped) = question.behind(public) else { return client.whois(question).await };
    let (direct, behind) = tokio::try_join!(client.whois(question), client.whois(mapped.0))?;
    Ok(either(direct, mapped, behind))
}

/// Chooses between the answers about a public address and about the one inside it.
fn either(direct: Answer, (inside, pair): (Question, PublicAddress), behind: Answer) -> Answer {
    // A node that has the address on an interface sends from it, whatever the mapping says.
    let is_own = direct.node_address && direct.public_address.is_none();
    match (direct.matches.is_empty(), behind.matches.is_empty()) {
        (true, _) if is_own => direct.or_behind(&inside, behind),
        (false, nothing_behind) if is_own || nothing_behind => direct,
        _ => Answer { public_address: Some(pair), ..behind },
    }
}

/// A token has no question.
fn print(
    asked: &Asked,
    question: Option<Question>,
    answer: &Answer,
    links: &[Link],
    also: Vec<String>,
    format: Format,
) -> anyhow::Result<u8> {
    output::print(|out| match format {
        Format::Table => reply::write(out, asked, question, answer, links, also),
        Format::Json => out.json(&data::Json::new(asked, answer).through(links)),
        Format::Csv => {
            out.csv(data::Csv::titles())?;
            data::Csv::new().write(out, CsvRow::default(), asked, answer, None)
        }
    })?;
    if format == Format::Csv {
        answer.namespaces.namespaces().iter().for_each(|names| output::note(&output::describe_scope(names)));
        answer.gaps.iter().for_each(|gap| output::note(&format!("gap from {}", output::describe_gap(gap))));
    }
    if let Some(omitted) = answer.matches_omitted.filter(|_| format != Format::Table) {
        output::note(&format!("{omitted} more matches are left out; a port or --peer narrows them down"));
    }
    Ok(answer.answer.exit_code())
}

fn style(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Exact => Style::Good,
        Verdict::None => Style::Plain,
        Verdict::Ambiguous | Verdict::NotRecorded => Style::Doubtful,
    }
}
