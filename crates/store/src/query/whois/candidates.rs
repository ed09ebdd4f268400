//! Finds the few rows of a group that a question could be about, by their times and their ends alone.

use std::net::IpAddr;

use podwire_model::{Column, Endpoint, Window};

use crate::chunk::{Numbers, Texts};
use crate::connection::Span;
use crate::error::Error;
use crate::row::Stored;
use crate::row_group::RowGroup;

const ENDS: [(Column, Column); 5] = [
    (Column::OutsideIp, Column::OutsidePort),
    (Column::LocalIp, Column::LocalPort),
    (Column::RemoteIp, Column::RemotePort),
    (Column::BackendIp, Column::BackendPort),
    (Column::OriginIp, Column::OriginPort),
];
/// A forwarded connection's remote end is ours too.
const OUR_ENDS: usize = 3;
/// A timeline has a bucket for about this many rows.
const ROWS_IN_A_BUCKET: usize = 32;

/// A row passes if it has one of the `listed` ends, or if none are listed, or if it is a summary, or by one of the
/// other fields.
#[derive(Default)]
pub(super) struct Ends {
    pub(super) listed: Vec<Endpoint>,
    /// They may also be the backend or the origin.
    pub(super) are_theirs: bool,
    pub(super) or_outside_unknown: bool,
    pub(super) or_backend_unknown: bool,
    /// Local addresses with which any row passes that has a backend.
    pub(super) redirected: Vec<IpAddr>,
}

/// For the rows that live in `window`, and pass all of some [`Ends`].
pub(super) struct Search {
    pub(super) window: Window,
    /// One test of each list must hold.
    tests: Vec<Vec<Test>>,
}

/// Addresses are in the form in which they are stored.
enum Test {
    /// With no address, the port alone.
    Has {
        ip: Option<String>,
        port: Option<i64>,
        is_theirs: bool,
    },
    Redirected {
        ip: String,
    },
    Marked(Column),
}

impl Search {
    pub(super) fn new<const N: usize>(window: Window, ends: [Ends; N]) -> Self {
        let tests = |ends: Ends| {
            let has = ends.listed.iter().map(|end| Test::Has {
                ip: (!(ends.are_theirs && end.is_a_port_alone())).then(|| end.ip.to_string()),
                port: end.port.map(i64::from),
                is_theirs: ends.are_theirs,
            });
            let marks = [
                (ends.or_outside_unknown, Column::OutsideUnknown),
                (ends.or_backend_unknown, Column::BackendUnknown),
                (true, Column::Summary),
            ];
            let marks =
                marks.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, mark)| Test::Marked(mark));
            has.chain(marks)
                .chain(ends.redirected.iter().map(|ip| Test::Redirected { ip: ip.to_string() }))
                .collect()
        };
        let mut ends: Vec<_> = ends.into_iter().filter(|ends| !ends.listed.is_empty()).collect();
        // A port is quicker to compare than an address, and fewer rows have it.
        ends.sort_by_key(|ends| ends.listed.iter().any(|end| end.port.is_none()));
        Self { window, tests: ends.into_iter().map(tests).collect() }
    }

    pub(super) fn rows(&self, group: &RowGroup, timeline: &Timeline) -> Result<Vec<usize>, Error> {
        let texts = |column| group.texts(Stored::Record(column));
        let mut rows = timeline.rows_in(self.window);
        for tests in &self.tests {
            if rows.is_empty() {
                break;
            }
            let mut passed = Vec::new();
            for test in tests {
                match test {
                    Test::Has { ip, port, is_theirs } => {
                        for (addresses, ports) in
                            ENDS.into_iter().take(if *is_theirs { ENDS.len() } else { OUR_ENDS })
                        {
                            let ports = port
                                .map(|port| group.numbers(Stored::Record(ports)).map(|ports| (ports, port)));
                            match (ip, ports.transpose()?) {
                                (Some(ip), ports) => {
                                    with_end(&rows, || texts(addresses), ip, ports, &mut passed)?
                                }
                                (None, ports) => passed.extend(rows.iter().filter(|row| {
                                    ports.is_none_or(|(all, port)| all.get(**row) == Some(port))
                                })),
                            }
                        }
                    }
                    Test::Redirected { ip } => {
                        let backends = texts(Column::BackendIp)?;
                        // A proxy in the pod listens on loopback.
                        let is_loopback = |code| {
                            backends
                                .dictionary
                                .get(code)
                                .is_some_and(|it| it.starts_with(b"127.") || it == b"::1")
                        };
                        if (1..=backends.last_code()).any(is_loopback) {
                            let taken = Vec::from_iter(
                                rows.iter().copied().filter(|row| is_loopback(backends.code(*row))),
                            );
                            with_end(&taken, || texts(Column::LocalIp), ip, None, &mut passed)?;
                        }
                    }
                    Test::Marked(mark) => {
                        let marks = texts(*mark)?;
                        if !marks.is_constant() || marks.code(0) != 0 {
                            passed.extend(rows.iter().filter(|row| marks.codes()[**row] != 0));
                        }
                    }
                }
            }
            passed.sort_unstable();
            passed.dedup();
            rows = passed;
        }
        Ok(rows)
    }
}

fn with_end<'a>(
    rows: &[usize],
    addresses: impl Fn() -> Result<&'a Texts, Error>,
    ip: &str,
    port: Option<(&Numbers, i64)>,
    passed: &mut Vec<usize>,
) -> Result<(), Error> {
    let is_it = |addresses: &Texts, code| addresses.dictionary.get(code) == Some(ip.as_bytes());
    if let Some((ports, port)) = port {
        for &row in rows.iter().filter(|row| ports.values.get(**row) == Some(&port)) {
            let addresses = addresses()?;
            passed.extend(is_it(addresses, addresses.code(row)).then_some(row));
        }
        return Ok(());
    }
    let addresses = addresses()?;
    if addresses.last_code() as usize > rows.len() {
        passed.extend(rows.iter().filter(|row| is_it(addresses, addresses.codes()[**row])));
    } else if let Some(code) = (1..=addresses.last_code()).find(|code| is_it(addresses, *code)) {
        let codes = addresses.codes();
        passed.extend(rows.iter().filter(|row| codes[**row] == code));
    }
    Ok(())
}

/// A group's rows, in buckets by the time at which their lives begin.
pub(super) struct Timeline {
    lives: Vec<(Span, usize)>,
    /// Where each bucket begins in `lives`, and where the last one ends.
    starts: Vec<usize>,
    first: i64,
    /// Of a bucket, as a power of two in milliseconds.
    shift: u32,
    longest: i64,
}

impl Timeline {
    pub(super) fn of(group: &RowGroup) -> Result<Self, Error> {
        let (times, finals) = (group.times()?, group.texts(Stored::Final)?.codes());
        let lives: Vec<_> =
            finals.iter().enumerate().map(|(row, is_final)| times.life(row, *is_final != 0)).collect();
        let beginnings = lives.iter().map(|life| life.earliest.millis());
        let (first, last) = (beginnings.clone().min().unwrap_or(0), beginnings.clone().max().unwrap_or(0));
        let shift = ((last - first) / (lives.len() / ROWS_IN_A_BUCKET + 1) as i64 + 1).ilog2() + 1;
        let bucket = |time: i64| ((time - first) >> shift) as usize;

        let mut starts = vec![0; bucket(last) + 2];
        beginnings.for_each(|time| starts[bucket(time) + 1] += 1);
        (1..starts.len()).for_each(|nth| starts[nth] += starts[nth - 1]);
        let (mut next, mut sorted, mut longest) = (starts.clone(), vec![(Span::EMPTY, 0); lives.len()], 0);
        for (row, life) in lives.into_iter().enumerate() {
            let place = &mut next[bucket(life.earliest.millis())];
            sorted[*place] = (life, row);
            *place += 1;
            longest = longest.max(life.latest.millis() - life.earliest.millis());
        }
        Ok(Self { lives: sorted, starts, first, shift, longest })
    }

    fn rows_in(&self, window: Window) -> Vec<usize> {
        let bucket = |time: i64| ((time - self.first).max(0) >> self.shift) as usize;
        let start = |bucket: usize| self.starts.get(bucket).copied().unwrap_or(self.lives.len());
        let (from, to) =
            (start(bucket(window.since.millis() - self.longest)), start(bucket(window.until.millis()) + 1));
        let lives = self.lives.get(from..to).unwrap_or_default();
        lives.iter().filter(|(life, _)| life.touches(window)).map(|(_, row)| *row).collect()
    }
}
