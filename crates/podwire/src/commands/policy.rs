//! `podwire policy`.

use std::io::{self, Write};

use anyhow::{Context, anyhow, bail, ensure};
use podwire_api::Event;
use podwire_insight::policy::{Blocked, Edges, Findings, Policies, Replay};
use podwire_model::{Attribute, Condition, Query, Side};

use super::past::History;
use crate::args::{CheckArgs, Cli, GenerateArgs, Policy};
use crate::output::{self, Cell, Column, Format, Need, Stdout, Table, progress};
use crate::{encoding, time, units};

const EXIT_BLOCKED: u8 = 1;
const EXIT_UNSURE: u8 = 3;

pub(crate) async fn run(cli: &Cli, command: &Policy) -> anyhow::Result<u8> {
    match command {
        Policy::Generate(args) => generate(cli, args).await,
        Policy::Check(args) => check(cli, args).await,
    }
}

async fn generate(cli: &Cli, args: &GenerateArgs) -> anyhow::Result<u8> {
    ensure!(cli.output == Format::Table, "policies are YAML, for the sake of their comments: leave out -o");
    let (namespaces, others): (Vec<_>, Vec<_>) =
        args.filters.0.conditions().cloned().partition(|it| it.key() == "namespace");
    let [namespace] = &namespaces[..] else { bail!("policies are written for one namespace: give -n once") };
    ensure!(
        others.iter().all(|it| it.key() != "outcome"),
        "a connection's outcome decides whether it gets a rule: leave out --outcome"
    );
    let edges = Edges::new(namespace.value(), args.unanswered_udp, args.thorough).context("--namespace")?;
    let mut edges = edges.narrowed(others.into());
    let mut history = History::open(cli, &args.past)?;
    history.search.per_node = true;
    while let Some(question) = edges.next_question() {
        edges.take_answer(progress::while_searching(history.search.rows_of(question)).await?);
    }
    // A file that only denied would cut off a namespace whose name was mistyped, or whose node was not asked.
    let generated = edges.into_policies(!history.close().gaps.is_empty()).with_context(|| {
        format!(
            "no pod of {} had a connection in the window; check the name, any filters, and which history is asked",
            namespace.value()
        )
    })?;
    generated.warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
    output::print(|out| out.write_all(generated.yaml.as_bytes()))?;
    Ok(0)
}

async fn check(cli: &Cli, args: &CheckArgs) -> anyhow::Result<u8> {
    let text = encoding::read(&args.file, 16)?;
    let policies = Policies::read(&text, args.namespace.trim())
        .map_err(|mistake| anyhow!("{}:{mistake}", args.file.display()))?;
    if !policies.skipped.is_empty() {
        output::note(&format!("skipped, as no NetworkPolicy of Kubernetes: {}", policies.skipped.join(", ")));
    }
    let namespaces =
        policies.namespaces().map(|name| Condition::new(Attribute::Namespace, Side::Either, name));
    let filter = namespaces.collect::<Result<Vec<_>, _>>().context("--namespace")?.into();
    let namespaces = policies.namespaces().take(5).collect::<Vec<_>>().join(", ");

    let (mut replay, mut history) =
        (Replay::new(policies, args.unanswered_udp), History::open(cli, &args.past)?);
    let each = |event| {
        if let Event::Record(record) = event {
            replay.add(&record);
        }
    };
    progress::while_searching(history.search.ask(Query { filter, ..Query::default() }, each)).await?;
    let has_gaps = history.has_gaps();
    history.close();
    let findings = replay.finish();
    output::print(|out| print(&findings.blocked, cli.output, out))?;
    let status = match (findings.blocked.is_empty(), findings.is_conclusive() && !has_gaps) {
        (false, _) => EXIT_BLOCKED,
        (true, false) => EXIT_UNSURE,
        (true, true) => 0,
    };
    sum_up(&findings, &namespaces, status);
    Ok(status)
}

fn print(blocked: &[Blocked], format: Format, out: &mut Stdout) -> io::Result<()> {
    let cells = |it: &Blocked, last_start: String| {
        let [proto, port, connections] =
            [it.proto.to_string(), it.port.to_string(), it.connections.to_string()];
        [
            it.from.clone(),
            it.to.clone(),
            proto,
            port,
            it.blocked_at.to_owned(),
            it.policies.join(" "),
            connections,
            last_start,
        ]
    };
    match format {
        Format::Json => blocked.iter().try_for_each(|it| out.json(it)),
        Format::Csv => {
            out.csv(["from", "to", "proto", "port", "blocked_at", "policies", "connections", "last_start"])?;
            blocked.iter().try_for_each(|it| out.csv(cells(it, it.last_start.to_string())))
        }
        Format::Table => {
            let always = |title| Column::new(title, Need::Always);
            let mut table = Table::new(vec![
                always("FROM"),
                always("TO"),
                always("PROTO"),
                always("PORT").numbers(),
                always("AT"),
                Column::new("ISOLATED-BY", Need::Extra(1)),
                Column::new("CONNS", Need::Wanted(1)).numbers(),
                Column::new("LAST", Need::Wanted(2)),
            ]);
            for it in blocked {
                let [from, to, proto, port, at, policies, connections, last] =
                    cells(it, time::dated(it.last_start));
                let whole = [from, to, proto, port, at].map(Cell::whole).into_iter();
                table.push(
                    whole.chain([Cell::name(policies)]).chain([connections, last].map(Cell::whole)).collect(),
                    out,
                )?;
            }
            table.write_page(out)
        }
    }
}

fn sum_up(findings: &Findings, namespaces: &str, status: u8) {
    for (records, what) in [
        (findings.unlisted, "blocked too, and not listed"),
        (findings.unanswered_udp, "UDP that got no answer, and would be blocked; --unanswered-udp lists it"),
        (
            findings.hairpins,
            "a pod called itself through a Service with no rule, which some network plugins block",
        ),
        (findings.undirected, "not replayed, since nobody saw which end began the connection"),
        (
            findings.undecided,
            "may be blocked, by the labels of a peer that has no name or that you may not see",
        ),
        (
            findings.allowed_by_address,
            "allowed only by an ipBlock that holds a pod or a node, which Cilium does not match",
        ),
    ] {
        if records > 0 {
            output::note(&format!("{}: {what}", units::count(records, "record")));
        }
    }
    let (replayed, blocked) = (units::count(findings.replayed, "record"), findings.blocked.len() as u64);
    output::note(&match (findings.replayed, blocked) {
        (0, _) => {
            format!("warning: no pod of {namespaces} had a connection in the window, so nothing was checked")
        }
        (_, 0) if status == EXIT_UNSURE => {
            format!(
                "replayed {replayed}: unsure, for the reasons above; nothing else would have been blocked"
            )
        }
        (_, 0) => format!("replayed {replayed}: nothing would have been blocked"),
        _ => format!(
            "replayed {replayed}: {} of connection would have been blocked",
            units::count(blocked, "kind")
        ),
    });
}
