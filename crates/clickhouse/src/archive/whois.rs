//! What each node would have answered, from the rows that it exported.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use podwire_export::Failure;
use podwire_model::{
    Answer, Endpoint, Gap, Inquiry, Question, Record, Scope, Tenure, Timestamp, When, Window,
};

use super::Archive;
use super::connections::{self, COUNTS, Connections, LOOK_BACK};
use super::coverage::NodeCoverage;
use super::decoder::Decoder;
use crate::sql::view::{End, RecordSql};
use crate::sql::{Query, all, any, scope};
use crate::tables::{ADDRESSES, read_added};

/// Owners take turns, each with its nearest in time, so that a flood of one hides no other.
const MAX_CANDIDATES: usize = 5000;
const MAX_CLAIMS: usize = 20_000;
/// An address that more nodes share, such as a Service's or loopback, is a question for all of them.
const MAX_HOLDERS: usize = 500;
const TOO_MANY: &str = "too many connections match to judge them all";
const HAS_OWN_NETWORK: &str = "(owner_kind IN ('pod', 'container', 'attachment') AND NOT JSONExtractBool(owner_identity, 'host_network'))";

pub struct Answers {
    pub nodes: BTreeMap<String, Answer>,
    /// The question is not about some nodes' address, so one that ClickHouse does not know may matter too.
    pub is_for_everyone: bool,
    /// Those of no one node.
    pub gaps: Vec<Gap>,
}

/// A time in which a node held the address.
struct Claim {
    node: String,
    tenure: Tenure,
}

struct Candidate {
    record: Record,
    history: u64,
    earliest: Timestamp,
    latest: Timestamp,
}

impl Archive {
    /// Asks `only` one node, or else those that had the address.
    pub async fn whois(
        &self,
        question: &Question,
        when: When,
        only: Option<&str>,
        visible: &Scope,
    ) -> Result<Answers, Failure> {
        let (question, window) = (&Question { when: Some(when), ..*question }, when.window());
        let claims = match question.address {
            Some(address) => self.claims(address.ip, when, only).await?,
            None => Vec::new(),
        };
        let held = || claims.iter().filter(|claim| claim.tenure.window.overlaps(window));
        let holders: BTreeSet<_> = only.into_iter().chain(held().map(|claim| claim.node.as_str())).collect();
        let holders = Some(Vec::from_iter(holders)).filter(|nodes| (1..=MAX_HOLDERS).contains(&nodes.len()));
        let users = match question.address {
            Some(address) if held().next().is_none() => {
                self.users(address.ip, when.around(), only, visible).await?
            }
            _ => Vec::new(),
        };
        // Coverage is read first, or it could vouch for rows that landed after the candidates were read.
        let (holders, claims) = (&holders, &claims);
        let ask = |others: BTreeSet<String>| async move {
            let others = Vec::from_iter(others.iter().map(String::as_str));
            let others = Some(others).filter(|nodes| (1..=MAX_HOLDERS).contains(&nodes.len()));
            let concerned = holders.as_deref().or(others.as_deref());
            let survey = self.survey_of(window, concerned, true).await?;
            let candidates = self.candidates(question, when, claims, holders.as_deref(), visible).await?;
            Ok::<_, Failure>((survey, candidates, concerned.is_none()))
        };
        let mut others = BTreeSet::from_iter(users.iter().cloned());
        let (mut survey, mut candidates, mut is_for_everyone) = ask(others.clone()).await?;
        let surveyed = others.len();
        others.extend(candidates.iter().map(|it| it.record.node.to_string()));
        if holders.is_none() && !is_for_everyone && others.len() > surveyed {
            (survey, candidates, is_for_everyone) = ask(others).await?;
        }
        let overflow = (candidates.len() > MAX_CANDIDATES).then(|| Gap {
            from: window.since,
            to: window.until,
            reason: TOO_MANY.into(),
        });
        self.add_earlier_counts(&mut candidates, window).await?;

        let mut by_node = BTreeMap::<&str, Vec<&Candidate>>::new();
        by_node.extend(survey.nodes.keys().map(|node| (node.as_str(), Vec::new())));
        candidates.iter().for_each(|it| by_node.entry(&it.record.node).or_default().push(it));
        let answer = |(node, candidates): (&str, Vec<&Candidate>)| {
            // Rows land a moment before the first word of how far they reach.
            let unknown = || {
                let gaps = vec![Gap {
                    from: window.since,
                    to: window.until,
                    reason: "it has just begun to export".into(),
                }];
                NodeCoverage { gaps, ..NodeCoverage::default() }
            };
            let tenures: Vec<_> =
                claims.iter().filter(|claim| claim.node == node).map(|claim| claim.tenure).collect();
            let coverage = survey.nodes.get(node).cloned().unwrap_or_else(unknown);
            let mut inquiry = Inquiry::new(question, when, &tenures, visible);
            for Candidate { record, history, earliest, latest } in candidates {
                let open_until = coverage.histories.get(history).filter(|_| record.end.is_none());
                inquiry
                    .consider(record, Window::through(*earliest, *open_until.unwrap_or(latest).max(latest)));
            }
            (node.to_owned(), inquiry.judge(coverage.gaps, users.iter().any(|user| user == node)))
        };
        Ok(Answers {
            nodes: by_node.into_iter().map(answer).collect(),
            is_for_everyone,
            gaps: survey.gaps.iter().cloned().chain(overflow).collect(),
        })
    }

    async fn claims(&self, ip: IpAddr, when: When, only: Option<&str>) -> Result<Vec<Claim>, Failure> {
        let (window, around) = (when.window(), when.around());
        let mut query = Query::default();
        query.text = format!(
            "SELECT node, inside, toUnixTimestamp64Milli(since), toUnixTimestamp64Milli(argMax(until, written) AS last), toUnixTimestamp64Milli(any(heard))
             FROM (SELECT * FROM coverage WHERE kind = 'address' AND detail = {} AND since < {}) AS a
             GLOBAL JOIN (SELECT node, history, max(until) AS heard FROM coverage WHERE kind = 'covered' GROUP BY node, history) AS h
             USING (node, history) GROUP BY node, history, since, inside HAVING last >= {} LIMIT {MAX_CLAIMS}",
            query.text_parameter(&ip.to_string()),
            query.time(around.until),
            query.time(around.since),
        );
        let read = |row: &mut crate::server::Row| {
            let (node, inside) = (row.text()?, row.text()?.parse().ok());
            let window = Window::through(row.time()?, row.time()?);
            Some((Claim { node, tenure: Tenure { window, inside } }, row.time()?))
        };
        let claims = self.server.select_all(&query, read).await?;
        // A node that vanished never gave its address up, but has lost it once another has taken it.
        let last_taken = claims
            .iter()
            .map(|(claim, _)| claim.tenure.window.since)
            .filter(|since| *since <= window.since)
            .max();
        let stands = |(claim, heard): &(Claim, Timestamp)| {
            last_taken.is_none_or(|taken| taken <= claim.tenure.window.since.max(*heard))
                && only.is_none_or(|node| node == claim.node)
        };
        Ok(claims.into_iter().filter(stands).map(|(claim, _)| claim).collect())
    }

    /// The connections that have both ends somewhere, and may have lived in the window.
    async fn candidates(
        &self,
        question: &Question,
        when: When,
        claims: &[Claim],
        nodes: Option<&[&str]>,
        visible: &Scope,
    ) -> Result<Vec<Candidate>, Failure> {
        let (mut query, window) = (Query::default(), when.window());
        let nodes = nodes.map(|nodes| format!("node IN {}", query.texts(nodes)));
        let proto =
            question.proto.map(|proto| format!("proto = {}", query.text_parameter(&proto.to_string())));
        let range = all([Some(Connections::range(window, &mut query)), nodes, proto].into_iter().flatten());
        let concerns = any([scope::concerns(visible, &mut query), scope::MIGHT_OWN.to_owned()]);
        // Apart, so that each can use an index. All the rows of a connection follow, since its latest decides.
        let found = conditions(question, claims, &mut query).into_iter().map(|condition| {
            format!(
                "SELECT node, id FROM (SELECT *, {} FROM flows) WHERE {range} AND {condition} AND {concerns}",
                read_added()
            )
        });
        let rows =
            format!("{range} AND (node, id) GLOBAL IN ({})", Vec::from_iter(found).join(" UNION ALL "));
        let (first, last) = (query.signed(when.at.millis()), query.signed(when.named().last().millis()));
        let port = query.number(question.address.and_then(|end| end.port).unwrap_or(0));
        let nearest = format!("greatest(low - {last}, if(final, {first} - high, 0), 0), start DESC");
        query.text = format!(
            "SELECT {}, history, low, high FROM (
                 SELECT *, toUnixTimestamp64Milli(earliest) AS low, toUnixTimestamp64Milli(latest) AS high,
                     row_number() OVER (
                         PARTITION BY node, owner_kind, owner_namespace, owner_name, owner_uid,
                             if(owner_kind = 'process', owner_pid, 0), outside_unknown, backend_unknown, summary,
                             local_port = {port} OR outside_port = {port}
                         ORDER BY {nearest}) AS turn
                 FROM {} WHERE (latest >= {} OR NOT final) AND {concerns})
             ORDER BY turn, {nearest} LIMIT {}",
            Decoder::columns(),
            Connections::joined(&rows, "true"),
            query.time(window.since),
            MAX_CANDIDATES + 1
        );
        let mut decoder = Decoder::default();
        let read = |row: &mut _| {
            Some(Candidate {
                record: decoder.record(row)?,
                history: row.number()?,
                earliest: row.time()?,
                latest: row.time()?,
            })
        };
        self.server.select_all(&query, read).await
    }

    /// An answer has the counts of a connection's whole life.
    async fn add_earlier_counts(&self, candidates: &mut [Candidate], window: Window) -> Result<(), Failure> {
        let old: Vec<_> = candidates
            .iter_mut()
            .filter(|it| it.earliest < window.since - LOOK_BACK)
            .take(Answer::MAX_MATCHES)
            .collect();
        let Some(earliest) = old.iter().map(|it| it.earliest).min() else { return Ok(()) };
        let mut query = Query::default();
        query.text = format!(
            "SELECT node, id, {}, sum(added_retransmits) FROM (SELECT *, {} FROM flows) WHERE node IN {} AND id IN {} AND earliest >= {} AND latest < {} GROUP BY node, id",
            COUNTS.map(|name| format!("sum({name})")).join(", "),
            read_added(),
            query.texts(old.iter().map(|it| &*it.record.node).collect::<BTreeSet<_>>()),
            query.numbers(old.iter().map(|it| it.record.id.0)),
            query.time(earliest),
            query.time(window.since - LOOK_BACK),
        );
        let sums = self
            .server
            .select_all(&query, |row| Some(((row.text()?, row.number()?), connections::counts(row)?)))
            .await?;
        let sums: HashMap<_, _> = sums.into_iter().collect();
        for Candidate { record, .. } in old {
            if let (Some(counts), Some(earlier)) =
                (&mut record.counts, sums.get(&(record.node.to_string(), record.id.0)))
            {
                *counts += *earlier;
            }
        }
        Ok(())
    }

    /// The nodes that have a record which [shows the use](Record::shows_use_of) of the address.
    async fn users(
        &self,
        ip: IpAddr,
        around: Window,
        only: Option<&str>,
        visible: &Scope,
    ) -> Result<Vec<String>, Failure> {
        let mut query = Query::default();
        let (ip, node) = (
            query.address(ip),
            only.map_or("true".into(), |node| format!("node = {}", query.text_parameter(node))),
        );
        let rows = format!(
            "{} AND {node} AND has({ADDRESSES}, {ip}) AND direction != 'forward' AND (local_ip = {ip} OR outside_ip = {ip})",
            Connections::range(around, &mut query)
        );
        let (since, concerns) = (query.time(around.since), scope::concerns(visible, &mut query));
        let borrows = format!(
            "direction = 'out' AND peer_watched AND local_ip != {remote} AND NOT {} AND NOT {} AND {HAS_OWN_NETWORK}
             AND (owner_kind, owner_namespace, owner_name, owner_uid) = (peer_kind, peer_namespace, peer_name, peer_uid)",
            is_loopback("local_ip"),
            is_loopback(&RecordSql::stored().true_remote().ip),
            remote = RecordSql::stored().true_remote().ip,
        );
        query.text = format!(
            "SELECT DISTINCT node FROM {} WHERE (latest >= {since} OR NOT final) AND NOT ({borrows}) AND {concerns}
             AND (local_ip = {ip} AND (start >= {since} OR {HAS_OWN_NETWORK})
                  OR outside_ip = {ip} AND start >= {since} AND NOT outside_unknown) LIMIT {MAX_CLAIMS}",
            Connections::joined(&rows, "true"),
        );
        self.server.select_all(&query, |row| row.text()).await
    }
}

/// Conditions on a row, one of which holds for each that [`Question::fit`] accepts.
fn conditions(question: &Question, claims: &[Claim], query: &mut Query) -> Vec<String> {
    let view = RecordSql::stored();
    let insides: BTreeSet<_> = claims.iter().filter_map(|claim| claim.tenure.inside).collect();
    let ours = question.address.map(|address| {
        let asked: Vec<_> =
            insides.iter().map(|ip| Endpoint { ip: *ip, ..address }).chain([address]).collect();
        is_among(&asked, [&view.local, &view.outside], &view.remote, query)
    });
    let theirs = question.peer.map(|peer| {
        match peer.port.filter(|_| peer.is_a_port_alone()).map(|port| query.number(port)) {
            Some(port) => {
                any([&view.remote, &view.true_remote(), &view.local].map(|end| end.has_port(&port)))
            }
            None => is_among(&[peer], [&view.remote, &view.true_remote()], &view.local, query),
        }
    });
    let mut conditions = vec![all(ours.iter().chain(&theirs).cloned()), "added_summary".to_owned()];
    if theirs.is_some() {
        conditions.push(all(ours.into_iter().chain(["added_backend_unknown".to_owned()])));
    }
    if !claims.is_empty() {
        let theirs = theirs.map(|theirs| any([theirs, "added_backend_unknown".to_owned()]));
        conditions.push(all(theirs.into_iter().chain(["added_outside_unknown".to_owned()])));
    }
    if let Some(ip) = question.address.map(|address| query.address(address.ip)) {
        conditions
            .push(format!("has({ADDRESSES}, {ip}) AND local_ip = {ip} AND {}", is_loopback("backend_ip")));
    }
    conditions
}

fn is_loopback(ip: &str) -> String {
    format!(
        "({ip} = toIPv6('::1') OR {ip} BETWEEN toIPv6('::ffff:127.0.0.0') AND toIPv6('::ffff:127.255.255.255'))"
    )
}

/// Whether one of `asked` is at one of the `usual` ends, or at the other end of a forwarded connection.
fn is_among(asked: &[Endpoint], usual: [&End; 2], of_a_hop: &End, query: &mut Query) -> String {
    let ips: Vec<_> = asked.iter().map(|end| query.address(end.ip)).collect();
    let port = asked.first().and_then(|end| end.port).map(|port| query.number(port));
    let is_at = |end: &End| {
        let has_ip = any(ips.iter().map(|ip| format!("{} = {ip}", end.ip)));
        all([has_ip].into_iter().chain(port.as_ref().map(|port| end.has_port(port))))
    };
    let ends = usual.map(is_at).into_iter().chain([format!("direction = 'forward' AND {}", is_at(of_a_hop))]);
    format!("hasAny({ADDRESSES}, [{}]) AND {}", ips.join(", "), any(ends))
}
