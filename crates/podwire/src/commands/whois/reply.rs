//! An answer for people, which reads like the reply to a report.

use std::io;

use podwire_gateway::Link;
use podwire_model::{Answer, Direction, Endpoint, Kind, Outcome, Party, Question, Record, Verdict, When};

use crate::output::{self, Reply, Stdout, Style, Table, records};
use crate::questions::Asked;
use crate::{time, units};

/// More matches than this read better in brief.
const MAX_IN_FULL: usize = 3;
/// The most owners, or connections of one owner, that are described. Further owners get a line each.
const MAX_IN_BRIEF: usize = 10;

/// A token has no question.
pub(super) fn write(
    out: &mut Stdout,
    asked: &Asked,
    question: Option<Question>,
    answer: &Answer,
    links: &[Link],
    also: Vec<String>,
) -> io::Result<()> {
    let (mut reply, when) = (Reply::new(out), question.and_then(|question| question.when));
    let exact = answer.matches.first().filter(|_| answer.answer == Verdict::Exact);
    let summary = exact.map_or_else(|| output::or_empty(answer.reason.as_ref()), |record| who(&record.owner));
    reply.headline(&format!("{}: {summary}", answer.answer), super::style(answer.answer))?;
    if let Some((_, reason)) = exact.zip(answer.reason.as_ref()) {
        reply.styled_line("note", reason, Style::Doubtful)?;
    }
    let owners = answer.by_owner();
    let sure_owners = answer.sure_owners();
    let title = |rank: usize, likeliest: &Record| {
        let candidate = if rank > sure_owners { " (candidate)" } else { "" };
        let unconfirmed = if likeliest.unresolved { " (not confirmed)" } else { "" };
        format!("{rank}. {}{candidate}{unconfirmed}", who(&likeliest.owner))
    };
    let is_short = answer.matches.len() <= MAX_IN_FULL;
    for (rank, records) in (1..).zip(&owners).take(MAX_IN_BRIEF) {
        if exact.is_none() {
            reply.blank()?;
            reply.headline(&title(rank, records[0]), Style::Bold)?;
        }
        if !is_short {
            in_brief(&mut reply, records, when)?;
            continue;
        }
        for (index, record) in records.iter().enumerate() {
            if index > 0 {
                reply.blank()?;
            }
            in_full(&mut reply, record, when)?;
        }
    }
    if owners.len() > MAX_IN_BRIEF {
        reply.blank()?;
    }
    for (rank, records) in (1..).zip(&owners).skip(MAX_IN_BRIEF) {
        let count = units::count(records.len() as u64, "connection");
        reply.headline(&format!("{}, {count}", title(rank, records[0])), Style::Plain)?;
    }
    let mut listed = owners.iter().map(Vec::len).sum::<usize>();
    for hop in answer.matches.iter().filter(|record| is_short && answer.is_hop(record)) {
        reply.blank()?;
        reply.headline(&format!("Through the node {}", hop.node), Style::Bold)?;
        in_full(&mut reply, hop, when)?;
        listed += 1;
    }
    if exact.is_some() && !is_short {
        reply.blank()?;
        listed = answer.matches.len().min(MAX_IN_BRIEF);
        let mut table = Table::new(records::record_columns(records::Rows::Past));
        for record in &answer.matches[..listed] {
            table.push(records::record_cells(record, time::in_brief(record.start)), out)?;
        }
        table.write_page(out)?;
    }
    let unlisted = answer.matches.len() - listed + answer.matches_omitted.unwrap_or_default();
    let mut footer = Vec::from_iter(also.into_iter().map(|text| ("also then", text)));
    footer.extend(searched(asked, when, answer));
    footer.extend(super::gateway::describe(links));
    footer.extend((unlisted > 0).then(|| ("not shown", format!("{unlisted} more; -o json has up to 1000"))));
    footer.extend(question.and_then(|question| advice(question, answer, owners.len())));
    let mut reply = Reply::new(out);
    if !footer.is_empty() && !answer.matches.is_empty() {
        reply.blank()?;
    }
    footer.iter().try_for_each(|(label, text)| reply.line(label, text))
}

/// How the question was understood, and what the record lacks.
fn searched(asked: &Asked, when: Option<When>, answer: &Answer) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if let Some((moment, when)) = asked.moment.as_ref().zip(when) {
        let zone = match moment.assumed_zone() {
            Some(name) if moment.zone.is_local => {
                format!(", read in this machine's zone, {name}; --tz names another")
            }
            Some(name) => format!(", read in {name}"),
            None => String::new(),
        };
        let utc = moment.at.to_string().replace(".000Z", "Z");
        lines.push(("asked about", format!("{} ({utc}){zone}", time::in_full(moment.at))));
        let span = time::span(when.window().since, when.window().until);
        let all_of = match when.length.as_secs() {
            0 => String::new(),
            _ => format!("the {} that it names and ", units::duration(when.length)),
        };
        lines.push(("searched", format!("{span}, {all_of}{} either way", units::duration(when.within))));
    }
    lines.extend(
        answer
            .public_address
            .map(|pair| ("public", format!("{} is this node's {}", pair.outside, pair.inside))),
    );
    lines.extend(
        answer.namespaces.namespaces().as_ref().map(|names| ("scope", output::describe_scope(names))),
    );
    lines.extend(answer.gaps.iter().map(|gap| ("gap", output::describe_gap(gap))));
    lines
}

fn advice(question: Question, answer: &Answer, owners: usize) -> Option<(&'static str, String)> {
    if answer.matches.is_empty() {
        let text = match question.when {
            None => "this asked about connections that are open now; for one that has ended, add --at TIME",
            Some(_) if answer.answer == Verdict::None => {
                "check the report's zone, or widen the search: --within 10m"
            }
            Some(_) => return None,
        };
        return Some(("next", text.to_owned()));
    }
    // Only what tells the matches apart is worth asking the reporter for.
    let differ =
        |of: fn(&Record) -> String| answer.matches.windows(2).any(|pair| of(&pair[0]) != of(&pair[1]));
    let lacks_port = |end: Option<Endpoint>| end.is_none_or(|end| end.port.is_none());
    let is_near = |record| question.when.is_some_and(|when| !when.distance(record).is_zero());
    let cures = [
        (
            question.address.is_some()
                && lacks_port(question.address)
                && differ(|record| record.seen_as().to_string()),
            "our port",
        ),
        (
            lacks_port(question.addressed_peer()) && differ(|record| record.remote.to_string()),
            "--peer ADDR:PORT",
        ),
        (differ(|record| record.proto.to_string()), "--proto"),
        (answer.matches.iter().any(is_near), "a smaller --within, if the report's clock is good"),
    ];
    let cures: Vec<_> = cures.iter().filter(|(helps, _)| *helps).map(|(_, cure)| *cure).collect();
    (owners > 1 && !cures.is_empty()).then(|| ("narrow by", cures.join("; ")))
}

/// All the matches of one owner, the likeliest first.
fn in_brief(reply: &mut Reply, records: &[&Record], when: Option<When>) -> io::Result<()> {
    let likeliest = records[0];
    let mut processes: Vec<_> = records.iter().filter_map(|record| record.owner.process.as_deref()).collect();
    processes.sort_unstable();
    processes.dedup();
    let lines = [
        ("workload", output::or_empty(likeliest.owner.workload_name())),
        ("namespace", super::describe_namespace(&likeliest.owner.identity)),
        ("process", processes.join(", ")),
        ("dns name", output::or_empty(likeliest.dns.as_ref())),
    ];
    lines
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .try_for_each(|(label, text)| reply.line(label, text))?;
    let mut total = podwire_model::Counts::default();
    records.iter().filter_map(|record| record.counts).for_each(|counts| total += counts);
    let bytes = format!(", {} sent, {} received", units::size(total.tx_bytes), units::size(total.rx_bytes));
    let bytes = if records.iter().all(|record| record.counts.is_some()) { &bytes } else { "" };
    reply.line("matches", &format!("{}{bytes}", units::count(records.len() as u64, "connection")))?;
    let time = when
        .map_or_else(|| format!("began {}", time::in_full(likeliest.start)), |when| timing(likeliest, when));
    reply.line(
        "likeliest",
        &format!("{} {} with {}, {time}", likeliest.proto, likeliest.seen_as(), likeliest.remote),
    )
}

fn timing(record: &Record, when: When) -> String {
    match when.distance(record) {
        distance if distance.is_zero() => "open at that time".to_owned(),
        distance if record.start > when.at => format!("began {} after that time", units::duration(distance)),
        distance => format!("ended {} before that time", units::duration(distance)),
    }
}

fn in_full(reply: &mut Reply, record: &Record, when: Option<When>) -> io::Result<()> {
    let (owner, proto) = (&record.owner, record.proto);
    let labels: Vec<_> = owner.identity.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let process = [
        owner.process.as_deref().map(str::to_owned),
        owner.pid.map(|pid| format!("pid {pid}")),
        owner.program.user().map(|user| format!("user {user}")),
    ];
    let (local, remote) = (record.local, record.remote);
    let connection = match record.direction {
        Direction::Out => format!("{proto} from {local} to {remote}"),
        Direction::In => format!("{proto} accepted at {local} from {remote}"),
        Direction::Forward => format!("{proto} forwarded from {local} to {remote}"),
        Direction::Unknown => format!("{proto} between {local} and {remote}"),
    };
    let connection = if record.summary { format!("many, as one summary: {connection}") } else { connection };
    let length = units::duration(record.end.unwrap_or_else(time::now).since(record.start));
    let state = match (record.outcome, record.end) {
        (Outcome::Established, _) if record.has_failed() => {
            format!("{} after {length}", records::failure(record))
        }
        (Outcome::Established, None) => format!("open for {length}"),
        (Outcome::Established, Some(_)) => format!("closed after {length}"),
        (Outcome::Refused, _) => "refused".to_owned(),
        (Outcome::NoReply, _) => format!("no reply in {length}"),
    };
    let traffic = |bytes, packets| format!("{} in {}", units::size(bytes), units::count(packets, "packet"));
    let lines = [
        ("workload", output::or_empty(owner.workload_name())),
        ("namespace", super::describe_namespace(&owner.identity)),
        ("container", output::or_empty(owner.identity.container.as_ref())),
        ("process", process.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        ("exe", output::or_empty(owner.program.exe())),
        ("image", output::or_empty(owner.identity.image.as_ref())),
        ("connection", connection),
        ("dns name", output::or_empty(record.dns.as_ref().filter(|name| Some(*name) != record.sni.as_ref()))),
        ("tls name", output::or_empty(record.sni.as_ref())),
        ("seen as", as_known(record.outside, record.outside_unknown)),
        ("backend", as_known(record.backend, record.backend_unknown)),
        ("origin", output::or_empty(record.origin)),
        ("peer", output::or_empty(record.peer.full_name().map(|_| who(&record.peer)))),
        ("began", format!("{}, {state}", time::in_full(record.start))),
        ("timing", output::or_empty(when.map(|when| timing(record, when)))),
        ("sent", output::or_empty(record.counts.map(|counts| traffic(counts.tx_bytes, counts.tx_packets)))),
        (
            "received",
            output::or_empty(record.counts.map(|counts| traffic(counts.rx_bytes, counts.rx_packets))),
        ),
        ("node", record.node.to_string()),
        ("labels", labels.join(", ")),
        ("uid", output::or_empty(owner.identity.uid.as_ref())),
    ];
    lines.iter().filter(|(_, text)| !text.is_empty()).try_for_each(|(label, text)| reply.line(label, text))
}

fn as_known(end: Option<Endpoint>, is_unknown: bool) -> String {
    match end {
        Some(end) if is_unknown => {
            format!("perhaps {end}; NAT that the agent cannot see may have changed it")
        }
        None if is_unknown => "not known; NAT that the agent cannot see may have changed it".to_owned(),
        end => output::or_empty(end),
    }
}

fn who(party: &Party) -> String {
    let runtime = output::or_empty(party.identity.runtime.as_ref().map(|runtime| format!("{runtime} ")));
    match (party.identity.kind, party.full_name()) {
        (Kind::Unknown, _) => "an unknown owner".to_owned(),
        (kind, Some(name)) => format!("{runtime}{kind} {name}"),
        (kind, None) => format!("a {runtime}{kind} whose name is unknown"),
    }
}
