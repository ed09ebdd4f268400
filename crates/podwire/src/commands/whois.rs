//! `podwire whois`.

use std::io;

use anyhow::ensure;
use podwire_api::Client;
use podwire_model::{Answer, Direction, Kind, Outcome, Party, Question, Record, Verdict};

use crate::args::WhoisArgs;
use crate::output::records::{self, RECORD_CSV};
use crate::output::{self, Format, Reply, Stdout, Style, Table};
use crate::{time, units};

/// More matches than this read better as a table.
const MAX_IN_FULL: usize = 3;

pub(crate) async fn run(client: &Client, args: &WhoisArgs, format: Format) -> anyhow::Result<u8> {
    let question = Question { address: args.address, peer: args.peer, proto: args.proto, when: None };
    ensure!(
        question.address.or(question.peer).is_some(),
        "whois needs an address, --peer or both, as in `podwire whois 192.0.2.11:37250`"
    );
    let answer = client.whois(question).await?;
    output::print(|out| match format {
        Format::Table => reply(out, &answer),
        Format::Json => out.json(&answer),
        Format::Csv => csv(out, &answer),
    })?;
    if let Some(omitted) = answer.matches_omitted {
        output::note(&format!("{omitted} more matches are left out; a port or --peer narrows them down"));
    }
    Ok(answer.answer.exit_code())
}

fn csv(out: &mut Stdout, answer: &Answer) -> io::Result<()> {
    answer.reason.iter().for_each(|reason| output::note(&format!("{}: {reason}", answer.answer)));
    answer.gaps.iter().for_each(|gap| output::note(&format!("gap from {}", output::describe_gap(gap))));
    out.csv(["answer".to_owned()].into_iter().chain(records::titles(RECORD_CSV)))?;
    answer.matches.iter().try_for_each(|record| {
        out.csv([answer.answer.to_string()].into_iter().chain(records::values(RECORD_CSV, record)))
    })
}

fn reply(out: &mut Stdout, answer: &Answer) -> io::Result<()> {
    let mut reply = Reply::new(out);
    let (summary, style) = match (answer.answer, answer.matches.first()) {
        (Verdict::Exact, Some(first)) => (who(&first.owner), Style::Good),
        (Verdict::None, _) => (output::or_empty(answer.reason.as_ref()), Style::Plain),
        _ => (output::or_empty(answer.reason.as_ref()), Style::Doubtful),
    };
    reply.headline(&format!("{}: {summary}", answer.answer), style)?;
    answer.gaps.iter().try_for_each(|gap| reply.line("gap", &output::describe_gap(gap)))?;
    if answer.matches.len() > MAX_IN_FULL {
        reply.blank()?;
        let mut table = Table::new(records::record_columns(false));
        answer
            .matches
            .iter()
            .try_for_each(|record| table.push(records::record_cells(record, record.start), out))?;
        return table.write_page(out);
    }
    for (index, record) in answer.matches.iter().enumerate() {
        if answer.answer != Verdict::Exact {
            reply.blank()?;
            let doubt = if record.unresolved { " (not confirmed)" } else { "" };
            reply.headline(&format!("{}{doubt}", who(&record.owner)), Style::Bold)?;
        } else if index > 0 {
            reply.blank()?;
        }
        in_full(&mut reply, record)?;
    }
    Ok(())
}

fn in_full(reply: &mut Reply, record: &Record) -> io::Result<()> {
    let (owner, proto) = (&record.owner, record.proto);
    let labels: Vec<_> = owner.identity.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let process = [owner.process.as_deref().map(str::to_owned), owner.pid.map(|pid| format!("pid {pid}"))];
    let (local, remote) = (record.local, record.remote);
    let connection = match record.direction {
        Direction::Out => format!("{proto} from {local} to {remote}"),
        Direction::In => format!("{proto} accepted at {local} from {remote}"),
        Direction::Forward => format!("{proto} forwarded from {local} to {remote}"),
        Direction::Unknown => format!("{proto} between {local} and {remote}"),
    };
    let length = units::duration(record.end.unwrap_or_else(time::now).since(record.start));
    let state = match (record.outcome, record.end) {
        (Outcome::Established, None) => format!("open for {length}"),
        (Outcome::Established, Some(_)) => format!("closed after {length}"),
        (Outcome::Refused, _) => "refused".to_owned(),
        (Outcome::NoReply, _) => format!("no reply in {length}"),
    };
    let traffic = |bytes, packets| format!("{} in {}", units::size(bytes), units::count(packets, "packet"));
    let lines = [
        ("container", output::or_empty(owner.identity.container.as_ref())),
        ("process", process.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        ("connection", connection),
        ("seen as", output::or_empty(record.outside)),
        ("backend", output::or_empty(record.backend)),
        ("origin", output::or_empty(record.origin)),
        ("peer", output::or_empty(record.peer.full_name().map(|_| who(&record.peer)))),
        ("began", format!("{}, {state}", time::in_full(record.start))),
        ("sent", output::or_empty(record.counts.map(|counts| traffic(counts.tx_bytes, counts.tx_packets)))),
        (
            "received",
            output::or_empty(record.counts.map(|counts| traffic(counts.rx_bytes, counts.rx_packets))),
        ),
        ("labels", labels.join(", ")),
        ("uid", output::or_empty(owner.identity.uid.as_ref())),
    ];
    lines.iter().filter(|(_, text)| !text.is_empty()).try_for_each(|(label, text)| reply.line(label, text))
}

fn who(party: &Party) -> String {
    let runtime = output::or_empty(party.identity.runtime.as_ref().map(|runtime| format!("{runtime} ")));
    match (party.identity.kind, party.full_name()) {
        (Kind::Unknown, _) => "an unknown owner".to_owned(),
        (kind, Some(name)) => format!("{runtime}{kind} {name}"),
        (kind, None) => format!("a {runtime}{kind} whose name is unknown"),
    }
}
