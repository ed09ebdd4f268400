//! `podwire status`.

mod cluster;

use std::io;
use std::time::Duration;

use podwire_model::{ExportStatus, Health, Losses, SourceStatus, Status};

use super::Source;
use crate::output::{self, Format, Reply, Stdout, Style};
use crate::{time, units};

pub(crate) async fn run(source: &Source, format: Format) -> anyhow::Result<u8> {
    if let Source::Hub(client) = source {
        return cluster::run(client, format).await;
    }
    let status = source.client()?.status().await?;
    output::print(|out| match format {
        Format::Table => reply(&mut Reply::new(out), &status),
        Format::Json => out.json(&status),
        Format::Csv => csv(out, &status),
    })?;
    Ok(u8::from(!status.recording))
}

fn reply(reply: &mut Reply, status: &Status) -> io::Result<()> {
    let (state, style) =
        if status.recording { ("recording", Style::Good) } else { ("not recording", Style::Bad) };
    let (running, disk) =
        (units::duration(time::now().since(status.started)), units::size(status.disk_bytes));
    let (open, pods) =
        (units::count(status.open_connections, "open connection"), units::count(status.pods, "pod"));
    reply.headline(&format!("The agent on {} is {state}.", status.node), style)?;
    reply.line("agent", &format!("podwire {}, up {running}", status.version))?;
    reply.line("history", &format!("since {}, {disk} on disk", time::in_full(status.history_from)))?;
    reply.line("watching", &format!("{open}, {pods}"))?;
    let lost = losses(status.losses).into_iter().filter(|(_, count, _)| *count > 0);
    list(reply, "losses", lost.map(|(_, count, what)| format!("{what}: {count}")).collect())?;
    list(reply, "gaps", status.gaps.iter().map(output::describe_gap).collect())?;
    let advice = [
        (status.losses.overflow_packets, "raise --table-rows"),
        (status.losses.records_cut_short, "raise --max-memory, or quieten the owner that the gap names"),
        (status.losses.changes_not_stored, "check the space and speed of the disk under --data-dir"),
    ];
    advice
        .iter()
        .filter(|(count, _)| *count > 0)
        .try_for_each(|(_, fix)| reply.styled_line("to fix", fix, Style::Bold))?;
    reply.blank()?;
    reply.headline("Sources", Style::Bold)?;
    sources(reply, &status.sources)?;
    if !status.exports.is_empty() {
        reply.blank()?;
        reply.headline("Exports", Style::Bold)?;
    }
    sources(reply, &status.exports.iter().map(as_source).collect::<Vec<_>>())
}

/// Named by its format, since a URL is too long for a label.
fn as_source(export: &ExportStatus) -> SourceStatus {
    let (lag, sent) =
        (units::duration(Duration::from_secs(export.lag_seconds)), units::count(export.records, "record"));
    let mut detail = format!("{}, lag {lag}, {sent} sent", export.name);
    detail.extend((export.refused > 0).then(|| format!(", {} refused", export.refused)));
    detail.extend((export.overruns > 0).then(|| format!(", {}", units::count(export.overruns, "overrun"))));
    detail.extend(export.problem.as_ref().map(|problem| format!(": {problem}")));
    let name = export.name.split([':', '+']).next().unwrap_or_default().to_owned();
    SourceStatus { name, health: export.health, detail, fix: export.fix.clone() }
}

fn sources(reply: &mut Reply, sources: &[SourceStatus]) -> io::Result<()> {
    for source in sources {
        let style = match source.health {
            Health::Ok => Style::Plain,
            Health::Degraded => Style::Doubtful,
            Health::Unavailable => Style::Bad,
        };
        reply.styled_line(&source.name, &format!("{}: {}", source.health, source.detail), style)?;
        if let Some(fix) = &source.fix {
            reply.styled_line("", &format!("to fix: {fix}"), Style::Bold)?;
        }
    }
    Ok(())
}

fn list(reply: &mut Reply, label: &str, items: Vec<String>) -> io::Result<()> {
    if items.is_empty() {
        return reply.line(label, "none");
    }
    let labels = [label].into_iter().chain(std::iter::repeat(""));
    labels.zip(items).try_for_each(|(label, item)| reply.styled_line(label, &item, Style::Doubtful))
}

/// Each with its name in CSV, and its words.
fn losses(losses: Losses) -> [(&'static str, u64, &'static str); 8] {
    [
        ("overflow_bytes", losses.overflow_bytes, "bytes that found the kernel's tables full"),
        ("overflow_packets", losses.overflow_packets, "packets that found the kernel's tables full"),
        ("conntrack_resyncs", losses.conntrack_resyncs, "times that conntrack events were dropped"),
        ("conntrack_entries_dropped", losses.conntrack_entries_dropped, "conntrack entries not kept"),
        ("records_cut_short", losses.records_cut_short, "times that a connection went into a summary"),
        ("changes_not_stored", losses.changes_not_stored, "changes not written to disk"),
        ("dns_answers_skipped", losses.dns_answers_skipped, "DNS answers that could not be read"),
        ("cluster_lookups_failed", losses.cluster_lookups_failed, "look-ups that no hub answered"),
    ]
}

fn csv(out: &mut Stdout, status: &Status) -> io::Result<()> {
    let cells = csv_cells(status);
    out.csv(cells.iter().map(|(title, _)| title))?;
    out.csv(cells.iter().map(|(_, value)| value))
}

fn csv_cells(status: &Status) -> Vec<(&'static str, String)> {
    let sources: Vec<_> =
        status.sources.iter().map(|source| format!("{}={}", source.name, source.health)).collect();
    let mut cells = vec![
        ("node", status.node.clone()),
        ("version", status.version.clone()),
        ("recording", status.recording.to_string()),
        ("started", status.started.to_string()),
        ("history_from", status.history_from.to_string()),
        ("disk_bytes", status.disk_bytes.to_string()),
        ("open_connections", status.open_connections.to_string()),
        ("pods", status.pods.to_string()),
        ("sources", sources.join(" ")),
        ("gaps", status.gaps.len().to_string()),
        ("export_lag_seconds", output::or_empty(status.exports.iter().map(|it| it.lag_seconds).max())),
    ];
    // Last, so that a new one moves no other column.
    cells.extend(losses(status.losses).map(|(title, count, _)| (title, count.to_string())));
    cells
}
