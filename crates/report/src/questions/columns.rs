//! Chooses the columns that make a question, and reads a row by them.

mod unused;

use std::sync::LazyLock;

use anyhow::{Context, anyhow, bail, ensure};
use podwire_model::{Endpoint, Proto};
use regex_lite::Regex;

pub(super) use self::unused::mentions_time;
use super::Asked;
use super::header::{self, Role, Side};
use crate::address;
use crate::pattern::pattern;
use crate::time::{Clock, Moment, Shape, Zone};

/// Indexes into a row.
#[derive(Debug, Default)]
pub(super) struct Columns {
    titles: Vec<String>,
    address: Option<usize>,
    port: Option<usize>,
    peer: Option<usize>,
    peer_port: Option<usize>,
    proto: Option<usize>,
    date: Option<usize>,
    time: Option<usize>,
    zone: Option<usize>,
    /// The zone that the title of the time names.
    title_zone: Option<Zone>,
    /// A database's, which is about now, and also lists clients that are not on the network.
    pub(super) is_client_list: bool,
    is_mysql: bool,
}

/// The titles do not tell which column is our address.
#[derive(Debug)]
pub(super) struct Undecided(String);

impl std::fmt::Display for Undecided {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Columns {
    pub(super) fn choose(titles: &[String], rows: &[&[String]]) -> anyhow::Result<Self> {
        let names: Vec<_> = titles.iter().map(|title| header::letters(title)).collect();
        let has = |wanted: &[&str]| names.iter().any(|name| wanted.contains(&name.as_str()));
        let is_mysql = has(&["host"]) && has(&["user"]) && has(&["id", "command", "db"]);
        let mut roles: Vec<_> = unused::roles(titles, rows);
        // Beside a web server's `remote_addr`, `host` is a header that the client chose.
        if roles.contains(&Some((Role::Address(Side::Remote), 0))) {
            roles
                .iter_mut()
                .zip(&names)
                .filter(|(_, name)| *name == "host")
                .for_each(|(role, _)| *role = None);
        }
        let all = |wanted: &[Role]| -> Vec<(u8, usize)> {
            let ranked = roles.iter().zip(0..).filter_map(|(role, index)| Some(((*role)?, index)));
            ranked
                .filter(|((role, _), _)| wanted.contains(role))
                .map(|((_, rank), index)| (rank, index))
                .collect()
        };
        let best = |wanted: &[Role]| {
            let mut found = all(wanted);
            found.sort_unstable();
            match found[..] {
                [(rank, a), (next, b), ..] if rank == next => {
                    let why = format!(
                        "{:?} and {:?} could be the same thing; rename or remove one",
                        titles[a], titles[b]
                    );
                    if wanted.contains(&Role::Address(Side::Ours)) {
                        bail!(Undecided(why))
                    } else {
                        bail!(why)
                    }
                }
                _ => Ok(found.first().map(|(_, index)| *index)),
            }
        };
        let named = best(&[Role::Address(Side::Ours), Role::Address(Side::Unsaid)])?;
        ensure!(
            named.is_some() || all(&[Role::Address(Side::Local)]).is_empty(),
            Undecided(
                "local and remote depend on who made the list; call our end \"address\" and theirs \"peer\""
                    .to_owned()
            )
        );
        let (ours, theirs) =
            if named.is_some() { (Side::Ours, Side::Remote) } else { (Side::Remote, Side::Theirs) };
        let mut columns = Self {
            titles: titles.to_vec(),
            address: if named.is_some() { named } else { best(&[Role::Address(Side::Remote)])? },
            port: best(&[Role::Port(Side::Ours), Role::Port(ours)])?,
            peer: best(&[Role::Address(Side::Theirs), Role::Address(theirs)])?,
            peer_port: best(&[Role::Port(Side::Theirs), Role::Port(theirs)])?,
            proto: best(&[Role::Proto])?,
            date: best(&[Role::Date])?,
            // MySQL's `Time` is the age of the client's state.
            time: best(&[Role::Time])?.filter(|_| !is_mysql),
            zone: best(&[Role::Zone])?,
            title_zone: None,
            is_mysql,
            is_client_list: is_mysql || has(&["clientaddr", "laddr"]) || (has(&["addr"]) && has(&["fd"])),
        };
        let ports = all(&[Role::Port(Side::Unsaid)]);
        let is_one_pair = ports.len() == 1 && named.is_some_and(|index| matches!(roles[index], Some((_, 1))));
        for (_, index) in ports {
            // `ip` goes with `port`. Otherwise a port belongs to the address on its left.
            let left = |column: Option<usize>| column.filter(|column| *column < index);
            let is_theirs =
                columns.address.is_none() || (!is_one_pair && left(columns.peer) > left(columns.address));
            if is_theirs { &mut columns.peer_port } else { &mut columns.port }.get_or_insert(index);
        }
        columns.read_title_zone()?;
        Ok(columns)
    }

    fn read_title_zone(&mut self) -> anyhow::Result<()> {
        for title in [self.date, self.time].into_iter().flatten().map(|index| &self.titles[index]) {
            let zone = header::zone(title).transpose().map_err(|why| anyhow!("column {title:?}: {why}"))?;
            self.title_zone = zone.or(self.title_zone.take());
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> String {
        let describe =
            |(index, meaning): (Option<usize>, &str)| Some(format!("{:?} is {meaning}", self.titles[index?]));
        self.meanings().into_iter().filter_map(describe).collect::<Vec<_>>().join(", ")
    }

    /// Someone who calls a column `peer` has said which end it is.
    pub(super) fn may_turn(&self) -> bool {
        let title = self.peer.map(|index| header::letters(&self.titles[index])).unwrap_or_default();
        !self.is_client_list && !title.contains("peer") && !title.contains("their")
    }

    /// Takes the last column for the time, unless one with a title has a time in `cells`.
    pub(super) fn fall_back_on_last(&mut self, cells: &[String]) {
        let titled = self.time.filter(|index| cells.get(*index).is_some_and(|cell| !is_blank(cell)));
        self.time = titled.or(self.titles.len().checked_sub(1));
    }

    /// `needs_time` makes an empty time a mistake, and not a question about now.
    pub(super) fn read(
        &self,
        cells: &[String],
        clock: &Clock,
        needs_time: bool,
    ) -> anyhow::Result<Option<Asked>> {
        let cell =
            |index: Option<usize>| cells.get(index?).map(String::as_str).filter(|cell| !is_blank(cell));
        if self.is_client_list && cell(self.address).is_none_or(is_off_network) {
            return Ok(None);
        }
        ensure!(
            self.is_client_list || cells.iter().skip(self.titles.len()).all(String::is_empty),
            "it has more cells than the header; put quotes around a cell that holds the separator"
        );
        // MySQL puts a port after IPv6 with no brackets.
        let host = cell(self.address).filter(|_| self.is_mysql).and_then(|host| host.rsplit_once(':'));
        let (address, port) = host.filter(|(ip, _)| ip.parse::<std::net::Ipv6Addr>().is_ok()).unzip();
        if let Some(typed) = cell(self.address)
            .filter(|typed| self.port.is_some() && typed.trim_end_matches('.').split('.').count() == 5)
        {
            ensure!(
                cell(self.port).is_some(),
                "{typed:?} has five numbers, though the port has a column of its own"
            );
        }
        let mut asked = Asked {
            address: endpoint(address.or(cell(self.address)), port.or(cell(self.port)))?,
            peer: endpoint(cell(self.peer), cell(self.peer_port))?,
            proto: cell(self.proto).and_then(protocol),
            moment: self.moment(cell(self.date), cell(self.time), cell(self.zone), clock)?,
        };
        ensure!(asked.address.or(asked.peer).is_some(), "it has no address");
        if let (None, Some(port)) = (asked.peer, cell(self.peer_port)) {
            asked.peer = address::parse_port(port).ok().flatten().map(address::any_host);
        }
        ensure!(
            asked.moment.is_some() || !needs_time || self.time.or(self.date).is_none(),
            "its time is empty; fill it in, or give --at for such rows"
        );
        Ok(Some(asked))
    }

    fn moment(
        &self,
        date: Option<&str>,
        time: Option<&str>,
        zone: Option<&str>,
        clock: &Clock,
    ) -> anyhow::Result<Option<Moment>> {
        let text = match (date, time) {
            (None, None) => return Ok(None),
            (_, Some(time)) if self.date.is_some() && lacks_date(time) => {
                format!("{} {time}", date_alone(date.context("its date is empty")?))
            }
            (_, Some(whole)) | (Some(whole), None) => whole.to_owned(),
        };
        let zone = match zone.map(|name| (name, name.parse::<Zone>())) {
            // Beside the time, --tz can say what an abbreviation means.
            Some((name, Err(why))) => {
                return clock.read(&format!("{text} {name}")).map(Some).map_err(|_| anyhow!(why));
            }
            Some((_, Ok(zone))) => zone,
            None => self.title_zone.as_ref().unwrap_or(&clock.zone).clone(),
        };
        Clock { zone, ..*clock }.read(&text).map(Some)
    }

    fn meanings(&self) -> [(Option<usize>, &'static str); 8] {
        [
            (self.address, "our address"),
            (self.port, "our port"),
            (self.peer, "the peer"),
            (self.peer_port, "the peer's port"),
            (self.proto, "the protocol"),
            (self.date, "the date"),
            (self.time, "the time"),
            (self.zone, "the zone"),
        ]
    }
}

fn lacks_date(time: &str) -> bool {
    // `09:14 -05:00` is no time until it has its date.
    static TIME_OF_DAY: LazyLock<Regex> = pattern!(r"^\d\d?:\d\d");
    Shape::of(time).map_or_else(|| TIME_OF_DAY.is_match(time), |shape| shape == Shape::TimeOfDay)
}

/// A spreadsheet keeps a date as its midnight.
fn date_alone(date: &str) -> &str {
    let midnights = [" 00:00:00", "T00:00:00", " 00:00", " 0:00"];
    midnights.iter().find_map(|end| date.strip_suffix(end)).unwrap_or(date)
}

fn endpoint(address: Option<&str>, port: Option<&str>) -> anyhow::Result<Option<Endpoint>> {
    let Some(typed) = address.map(|typed| typed.trim_end_matches('.')) else { return Ok(None) };
    let (end, port) = (address::parse(typed)?, port.map(address::parse_port).transpose()?.flatten());
    if let Some((own, other)) = end.port.zip(port).filter(|(own, other)| own != other) {
        bail!("it gives {} two ports, {own} and {other}", end.ip);
    }
    Ok(Some(Endpoint { port: end.port.or(port), ..end }))
}

/// Reports often name the service here, which leaves the IP protocol open.
fn protocol(cell: &str) -> Option<Proto> {
    cell.trim_end_matches(".0").trim_end_matches('.').parse().ok()
}

fn is_blank(cell: &str) -> bool {
    ["", "-", "–", "—", "n/a", "na", "#n/a", "null", "(null)", "[null]", "none", "nan", "\\n"]
        .iter()
        .any(|blank| cell.eq_ignore_ascii_case(blank))
}

/// A Unix socket, or the database's own machine.
fn is_off_network(client: &str) -> bool {
    client.starts_with('/') || client.split(':').next() == Some("localhost")
}
