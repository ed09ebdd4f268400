//! What all the lines of a complaint say together.

use std::io::{self, Write};

use podwire_api::{Client, Search};
use podwire_insight::complaint::{Activity, Finding, Judgement, Suspect};

use crate::output::{self, Format, Reply, Stdout, Style, or_empty, progress};
use crate::units;

/// Each takes a query.
const MAX_DESCRIBED: usize = 3;

/// Finds what else the likeliest owners did. The answer stands without that.
pub(super) async fn add_activity(client: &Client, judgement: &mut Judgement) {
    let count = if judgement.culprit().is_some() { 1 } else { MAX_DESCRIBED };
    for suspect in judgement.owners.iter_mut().take(count) {
        let Some(query) = suspect.activity_query() else { continue };
        let mut search = Search::new(client.clone(), query.window);
        search.per_node = true;
        match progress::while_searching(search.rows_of(query)).await {
            Ok(totals) => suspect.take_activity(&totals),
            Err(error) => {
                return output::note(&format!("cannot tell what else {} did: {error}", suspect.name));
            }
        }
    }
}

pub(super) fn describe(Activity { proto, port, other_addresses, connections }: &Activity) -> String {
    let count = |number: u64, one, many| {
        format!("{} {}", units::grouped(number), if number == 1 { one } else { many })
    };
    let on = port.map_or(format!("by {proto}"), |port| format!("on port {port}/{proto}"));
    format!(
        "{} {on}, of {} in all",
        count(*other_addresses, "other address", "other addresses"),
        count(*connections, "connection", "connections")
    )
}

pub(super) fn headline(judgement: &Judgement) -> String {
    format!("{}: {}", <&str>::from(judgement.verdict), judgement.summary)
}

pub(super) fn write_reply(text: &str) -> io::Result<()> {
    output::print(|out| text.lines().try_for_each(|line| writeln!(out, "{}", output::text::escape(line))))
}

pub(super) fn write(
    out: &mut Stdout,
    judgement: &Judgement,
    format: Format,
    follows_rows: bool,
) -> io::Result<()> {
    match format {
        Format::Json => out.json(judgement),
        Format::Csv => write_csv(out, judgement),
        Format::Table => write_table(&mut Reply::new(out), judgement, follows_rows),
    }
}

fn write_csv(out: &mut Stdout, judgement: &Judgement) -> io::Result<()> {
    out.csv([
        "verdict",
        "summary",
        "strength",
        "lines",
        "name",
        "fits",
        "exact",
        "began",
        "namespace_labels",
    ])?;
    let own = [
        <&str>::from(judgement.verdict).to_owned(),
        judgement.summary.clone(),
        or_empty(judgement.strength.map(<&str>::from)),
        judgement.lines.lines.to_string(),
    ];
    let cells = |it: &Suspect| {
        [
            it.name.clone(),
            it.fits.to_string(),
            it.exact.to_string(),
            it.began.to_string(),
            super::customer_labels(&it.owner.identity).join(","),
        ]
    };
    let nobody = judgement.owners.is_empty().then(Default::default);
    judgement.owners.iter().map(cells).chain(nobody).try_for_each(|cells| out.csv(own.iter().chain(&cells)))
}

fn write_table(reply: &mut Reply, judgement: &Judgement, follows_rows: bool) -> io::Result<()> {
    if follows_rows {
        reply.blank()?;
    }
    let style = match judgement.verdict {
        Finding::Exact => Style::Good,
        Finding::None => Style::Plain,
        _ => Style::Doubtful,
    };
    reply.headline(&headline(judgement), style)?;
    if let Some((strength, evidence)) = judgement.strength.zip(judgement.evidence.as_ref()) {
        reply.line("evidence", &format!("{}: {evidence}", <&str>::from(strength)))?;
    }
    let described = if judgement.culprit().is_some() { 1 } else { MAX_DESCRIBED };
    for (rank, suspect) in (1..).zip(&judgement.owners) {
        let Suspect { name, fits, exact, began, .. } = suspect;
        let counts =
            format!("{}, {exact} of them alone; began a connection at {began}", units::count(*fits, "line"));
        if rank > described {
            if rank == described + 1 {
                reply.blank()?;
            }
            reply.headline(&format!("{rank}. {name} fits {counts}"), Style::Plain)?;
            continue;
        }
        if judgement.culprit().is_none() {
            reply.blank()?;
            reply.headline(&format!("{rank}. {name}"), Style::Bold)?;
        }
        let list = |names: &mut dyn Iterator<Item = &str>| Vec::from_iter(names).join(", ");
        let lines = [
            ("fits", if judgement.verdict == Finding::Exact { String::new() } else { counts }),
            ("pods", list(&mut suspect.pods.iter().map(String::as_str))),
            ("process", list(&mut suspect.processes.iter().map(|it| &**it))),
            ("image", or_empty(suspect.owner.identity.image.as_ref())),
            ("namespace", super::describe_namespace(&suspect.owner.identity)),
            ("dns name", list(&mut suspect.dns.iter().map(|it| &**it))),
            ("node", list(&mut suspect.nodes.iter().map(|it| &**it))),
        ];
        let also = suspect.activity.iter().map(|activity| ("also then", describe(activity)));
        lines
            .into_iter()
            .chain(also)
            .filter(|(_, text)| !text.is_empty())
            .try_for_each(|(label, text)| reply.line(label, &text))?;
    }
    if judgement.owners_omitted > 0 {
        reply.headline(&format!("and {} more", judgement.owners_omitted), Style::Plain)?;
    }
    if judgement.verdict == Finding::Ambiguous && judgement.owners.len() > 1 {
        reply.blank()?;
        reply.line(
            "narrow by",
            "--peer with the sender's address or :PORT; a smaller --within, if its clock is good",
        )?;
    }
    Ok(())
}
