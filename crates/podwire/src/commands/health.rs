//! `podwire health`.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use anyhow::anyhow;
use podwire_api::{Event, SourceKind};
use podwire_insight::health::{Examination, Finding, Problem, Sight};
use podwire_insight::policy::Policies;

use super::past::History;
use crate::args::{Cli, HealthArgs};
use crate::output::{self, Cell, Column, Format, Need, Stdout, Style, Table, or_empty, progress};
use crate::{encoding, time, units};

const EXIT_UNHEALTHY: u8 = 1;
const DEFAULT_SPAN: Duration = Duration::from_secs(15 * 60);
/// Each takes a query. The worst come first.
const MAX_BLAMED: usize = 20;

pub(crate) async fn run(cli: &Cli, args: &HealthArgs) -> anyhow::Result<u8> {
    let given = args.policies.as_deref().map(|path| {
        Policies::read(&encoding::read(path, 16)?, "default")
            .map_err(|mistake| anyhow!("{}:{mistake}", path.display()))
    });
    let given = given.transpose()?;
    let mut history = History::open_from(cli, &args.past, |until| until - DEFAULT_SPAN)?;
    let mut examination = Examination::new(history.search.window, args.filters.0.clone());
    history.search.per_node = true;
    while let Some(question) = examination.next_question() {
        let mut search = history.search.within(question.window);
        examination.take_answer(progress::while_searching(search.rows_of(question)).await?)?;
        history.search.gaps.append(&mut search.gaps);
        history.search.namespaces = search.namespaces;
    }
    examination.caveat().into_iter().for_each(output::note);
    let sight = Sight {
        has_every_node: !matches!(history.kind, SourceKind::Agent | SourceKind::Folder),
        has_every_namespace: history.search.namespaces.is_none(),
    };
    let mut findings = examination.finish(sight, &history.search.gaps);
    blame(&mut findings, given, &history, sight).await?;

    output::print(|out| print(&findings, cli.output, out))?;
    if !findings.is_empty() || history.has_gaps() {
        history.close();
    }
    Ok(if findings.is_empty() { 0 } else { EXIT_UNHEALTHY })
}

async fn blame(
    findings: &mut [Finding],
    given: Option<Policies>,
    history: &History,
    sight: Sight,
) -> anyhow::Result<()> {
    let mut suspects = Vec::from_iter(findings.iter_mut().filter(|it| it.samples().is_some()));
    let unblamed = suspects.split_off(suspects.len().min(MAX_BLAMED)).len() as u64;
    let policies = match given {
        _ if suspects.is_empty() => return Ok(()),
        Some(policies) => policies,
        None if history.kind != SourceKind::Hub => {
            if suspects.iter().any(|it| it.problem == Problem::Dropped) {
                output::note("to name the NetworkPolicy that drops them, ask a hub, or give --policies FILE");
            }
            return Ok(());
        }
        None => match of_the_cluster(suspects.iter().flat_map(|it| it.namespaces()).collect(), history).await
        {
            Ok(policies) => policies,
            Err(cause) => {
                output::note(&format!("no NetworkPolicy can be named: {cause}; give --policies FILE"));
                return Ok(());
            }
        },
    };
    for finding in suspects {
        let Some(samples) = finding.samples() else { continue };
        let each = |event| {
            if let Event::Record(record) = event {
                finding.blame(&record, &policies, sight);
            }
        };
        progress::while_searching(history.search.within(history.search.window).ask(samples, each)).await?;
    }
    if unblamed > 0 {
        output::note(&format!(
            "{} were not held against the policies; add a filter",
            units::count(unblamed, "further row")
        ));
    }
    Ok(())
}

async fn of_the_cluster(namespaces: BTreeSet<&str>, history: &History) -> anyhow::Result<Policies> {
    let items = history.search.client().policies(namespaces).await?;
    if items.is_empty() {
        return Ok(Policies::default());
    }
    let list = serde_json::json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": items});
    Policies::read(&list.to_string(), "default").map_err(|mistake| anyhow!("{}", mistake.problem))
}

fn print(findings: &[Finding], format: Format, out: &mut Stdout) -> io::Result<()> {
    match format {
        Format::Json => findings.iter().try_for_each(|it| out.json(it)),
        Format::Csv => {
            out.csv([
                "problem",
                "client",
                "server",
                "proto",
                "port",
                "affected",
                "connections",
                "since",
                "last",
                "policies",
                "evidence",
            ])?;
            findings.iter().try_for_each(|it| {
                let names = [<&str>::from(it.problem), &it.client, &it.server].map(str::to_owned).into_iter();
                let numbers = [
                    it.proto.to_string(),
                    or_empty(it.port),
                    it.affected.to_string(),
                    it.connections.to_string(),
                ];
                let rest =
                    [it.since.to_string(), it.last.to_string(), it.policies.join(" "), it.evidence.clone()];
                out.csv(names.chain(numbers).chain(rest))
            })
        }
        Format::Table => {
            let always = |title| Column::new(title, Need::Always);
            let columns = [
                always("PROBLEM"),
                always("CLIENT"),
                always("SERVER"),
                always("PORT"),
                always("CONNS").numbers(),
                always("SINCE"),
            ];
            let mut table = Table::new(columns.into());
            for it in findings {
                let row = vec![
                    Cell::whole(<&str>::from(it.problem)).styled(if it.problem < Problem::Loss {
                        Style::Bad
                    } else {
                        Style::Doubtful
                    }),
                    Cell::name(&it.client),
                    Cell::name(&it.server),
                    Cell::whole(it.port.map_or(it.proto.to_string(), |port| format!("{port}/{}", it.proto))),
                    Cell::whole(format!("{} of {}", it.affected, it.connections)),
                    Cell::whole(if time::is_today(it.since) { time::in_brief } else { time::dated }(
                        it.since,
                    )),
                    Cell::whole(&it.evidence),
                ];
                table.push(row, out)?;
            }
            table.write_page(out)
        }
    }
}
