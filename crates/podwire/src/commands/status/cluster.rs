//! `podwire status --hub`.

use std::io;

use podwire_api::Client;
use podwire_model::{ClusterStatus, Health, Status};

use super::{as_source, csv_cells, list, losses, sources};
use crate::output::{self, Format, Reply, Stdout, Style};
use crate::{time, units};

/// Each Fargate pod is a node.
const NAMED_WITHOUT_AGENTS: usize = 5;

pub(super) async fn run(client: &Client, format: Format) -> anyhow::Result<u8> {
    let status = client.cluster_status().await?;
    output::print(|out| match format {
        Format::Table => reply(&mut Reply::new(out), &status),
        Format::Json => out.json(&status),
        Format::Csv => csv(out, &status),
    })?;
    if format == Format::Csv {
        status.gaps.iter().for_each(|gap| output::note(&gap.reason));
    }
    Ok(u8::from(!status.recording))
}

fn reply(reply: &mut Reply, status: &ClusterStatus) -> io::Result<()> {
    let recording = status.nodes.iter().filter(|node| node.recording).count();
    let answered = units::count(status.nodes.len() as u64, "node");
    let style = if status.recording { Style::Good } else { Style::Bad };
    reply.headline(&format!("{answered} answered, {recording} recording."), style)?;
    let running = units::duration(time::now().since(status.started));
    reply.line("hub", &format!("podwire {}, up {running}", status.version))?;
    sources(reply, &status.sources)?;
    list(reply, "gaps", status.gaps.iter().map(|gap| gap.reason.clone()).collect())?;
    if let Some(named) = status.without_agents.chunks(NAMED_WITHOUT_AGENTS).next() {
        let more = if named.len() < status.without_agents.len() { " and more" } else { "" };
        let count = units::count(status.without_agents.len() as u64, "node");
        reply.line("no agent", &format!("{count} can have none: {}{more}", named.join(", ")))?;
    }
    if !status.nodes.is_empty() {
        reply.blank()?;
        reply.headline("Nodes", Style::Bold)?;
    }
    status.nodes.iter().try_for_each(|each| node(reply, each))
}

/// One line, and one more for each thing that is wrong.
fn node(reply: &mut Reply, status: &Status) -> io::Result<()> {
    let (state, style) =
        if status.recording { ("recording", Style::Plain) } else { ("not recording", Style::Bad) };
    let (open, pods) =
        (units::count(status.open_connections, "open connection"), units::count(status.pods, "pod"));
    let summary = format!("{state}, {open}, {pods}, history since {}", time::in_full(status.history_from));
    reply.styled_line(&status.node, &summary, style)?;
    let exports: Vec<_> = status.exports.iter().map(as_source).collect();
    for source in status.sources.iter().chain(&exports).filter(|source| source.health != Health::Ok) {
        let fix = output::or_empty(source.fix.as_ref().map(|fix| format!("; to fix: {fix}")));
        reply.styled_line(
            "",
            &format!("{} is {}: {}{fix}", source.name, source.health, source.detail),
            Style::Doubtful,
        )?;
    }
    let mut lost = losses(status.losses).into_iter().filter(|(_, count, _)| *count > 0);
    lost.try_for_each(|(_, count, what)| reply.styled_line("", &format!("{what}: {count}"), Style::Doubtful))
}

fn csv(out: &mut Stdout, status: &ClusterStatus) -> io::Result<()> {
    out.csv(csv_cells(&Status::default()).iter().map(|(title, _)| title))?;
    status.nodes.iter().try_for_each(|node| out.csv(csv_cells(node).iter().map(|(_, value)| value)))
}
