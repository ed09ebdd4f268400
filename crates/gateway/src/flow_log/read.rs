//! The lines of a VPC flow log: the default format, or any other under a header.

use std::hash::BuildHasher;
use std::io;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use foldhash::quality::FixedState;
use podwire_model::{AddressClass, Endpoint, Proto, Timestamp, Window};

use super::{Flow, FlowLog, Gateway};
use crate::coverage::{Coverage, widen};
use crate::input::Input;
use crate::wanted::Wanted;
use crate::{MAX_KEPT, Place};

/// Lines this near a question's time are kept, so that most connections are whole.
const MARGIN: Duration = Duration::from_secs(300);
const DEFAULT_FORMAT: &str = "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end action log-status";
const NO_HEADER: &str = "it is neither Cloud NAT's JSON nor a VPC flow log in the default format; \
                         for a custom format, put its field names on the first line";

/// In the order of [`Field`].
const NAMES: [&str; 15] = [
    "srcaddr",
    "dstaddr",
    "srcport",
    "dstport",
    "protocol",
    "packets",
    "bytes",
    "start",
    "end",
    "interface-id",
    "instance-id",
    "pkt-srcaddr",
    "pkt-dstaddr",
    "action",
    "log-status",
];

/// Those before `Interface` are needed.
#[derive(Clone, Copy)]
enum Field {
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    Protocol,
    Packets,
    Bytes,
    Start,
    End,
    Interface,
    Instance,
    PacketSource,
    PacketDestination,
    Action,
    Status,
}

/// The lines that can bear on the questions.
pub(crate) struct Kept<'a> {
    wanted: &'a Wanted,
    outer: Vec<Flow>,
    inner: Vec<Flow>,
    skipped: Vec<(u64, Window)>,
    coverage: Coverage,
}

impl<'a> Kept<'a> {
    pub(crate) fn new(wanted: &'a Wanted) -> Self {
        Self {
            wanted,
            outer: Vec::new(),
            inner: Vec::new(),
            skipped: Vec::new(),
            coverage: Coverage::default(),
        }
    }

    pub(crate) fn read(&mut self, input: &mut Input) -> io::Result<()> {
        let (mut format, mut span) = (Format { is_assumed: true, ..Format::of(DEFAULT_FORMAT) }, None);
        loop {
            let (place, rest) = (input.place(), input.rest()?);
            let length = match memchr::memchr2(b'\n', b'\r', rest) {
                Some(end) => end + 1,
                None if rest.is_empty() => break,
                None if Input::is_full(rest.len()) => return Err(input.too_long()),
                None => rest.len(),
            };
            let line = str::from_utf8(&rest[..length]).map_err(|_| NO_HEADER.to_owned());
            let row = line.and_then(|line| format.split(line));
            let kept = row.and_then(|row| row.map_or(Ok(()), |row| self.keep(&row, place, &mut span)));
            kept.map_err(|problem| input.mistake(problem))?;
            input.consume(length);
            if self.outer.len() + self.inner.len() + self.skipped.len() > MAX_KEPT {
                return Err(io::Error::other(format!(
                    "over {MAX_KEPT} lines are near the questions' times; give --peer, ask about a shorter time, \
                     or keep only the lines of the gateway's interface"
                )));
            }
        }
        self.coverage.add(span);
        Ok(())
    }

    pub(crate) fn finish(self) -> FlowLog {
        FlowLog::new(self.outer, self.inner, self.skipped, self.coverage)
    }

    fn keep(&mut self, row: &Row, place: Place, span: &mut Option<Window>) -> Result<(), String> {
        let (start, end) = (row.time(Field::Start)?, row.time(Field::End)?);
        let (start, end) = (start.min(end), start.max(end) + Duration::from_millis(999));
        widen(span, start, end);
        let interface = FixedState::default().hash_one(row.get(Field::Interface));
        if row.is(Field::Status, "SKIPDATA") {
            self.skipped.push((interface, Window::through(start, end)));
            return Ok(());
        }
        // A gateway's interface is on no instance.
        let is_instance = row.get(Field::Instance).is_some();
        if is_instance || row.is(Field::Status, "NODATA") || row.is(Field::Action, "REJECT") {
            return Ok(());
        }
        if row.get(Field::Source).is_none() {
            return Ok(());
        }
        let proto = Proto::from_number(row.parse(Field::Protocol)?);
        let port = |field| proto.has_ports().then(|| row.parse(field)).transpose();
        let optional = |field| row.get(field).map(|_| row.parse::<IpAddr>(field)).transpose();
        let (source, next) = (row.parse(Field::Source)?, row.parse::<IpAddr>(Field::Destination)?);
        let source =
            Endpoint::new(optional(Field::PacketSource)?.unwrap_or(source), port(Field::SourcePort)?);
        let (last, port) = (optional(Field::PacketDestination)?, port(Field::DestinationPort)?);
        let sent = (row.parse(Field::Packets)?, row.parse(Field::Bytes)?);

        let is_private = |ip| AddressClass::of(ip).is_private();
        let (leg, address, peer) = match is_private(next) {
            _ if !is_private(source.ip) || last.is_some_and(is_private) => return Ok(()),
            true => (&mut self.inner, next, last),
            false => (&mut self.outer, source.ip, Some(next)),
        };
        if self.wanted.wait(peer, port, Window::through(start - MARGIN, end + MARGIN)) == Some(Duration::ZERO)
        {
            leg.push(Flow {
                gateway: Gateway { interface, address },
                source,
                peer,
                port,
                proto,
                start,
                end,
                sent,
                place,
                is_odd: false,
            });
        }
        Ok(())
    }
}

struct Format {
    /// For each column, its place in [`NAMES`].
    columns: Vec<Option<usize>>,
    is_assumed: bool,
}

struct Row<'a>([&'a str; NAMES.len()]);

impl Format {
    /// A header may also be the format as it is set: `${version} ${srcaddr}`.
    fn of(header: &str) -> Self {
        let name = |word: &str| word.trim_matches(['$', '{', '}']).replace('_', "-").to_ascii_lowercase();
        let columns = words(header).map(name).map(|name| NAMES.iter().position(|known| *known == name));
        Self { columns: columns.collect(), is_assumed: false }
    }

    /// `None` for a line with no record. A header takes effect, wherever it stands, as in files that were joined.
    fn split<'a>(&mut self, line: &'a str) -> Result<Option<Row<'a>>, String> {
        let (mut row, mut count) = (Row(["-"; NAMES.len()]), 0);
        for word in words(line) {
            if let Some(Some(field)) = self.columns.get(count) {
                row.0[*field] = word;
            }
            count += 1;
        }
        let is_default = || {
            let is_either = |field, words: &[&str]| words.iter().any(|word| row.is(field, word));
            words(line).next() == Some("2") && is_either(Field::Status, &["OK", "NODATA", "SKIPDATA"])
        };
        let has_time = row.0[Field::Start as usize].starts_with(|it: char| it.is_ascii_digit());
        if count == self.columns.len() && has_time && (!self.is_assumed || is_default()) {
            return Ok(Some(row));
        }
        if count == 0 || line.starts_with('#') {
            return Ok(None);
        }
        let header = Self::of(line);
        if header.columns.iter().flatten().count() < 2 {
            return Err(match count == self.columns.len() {
                _ if self.is_assumed => NO_HEADER.to_owned(),
                true => "its start is not a time in Unix seconds".to_owned(),
                false => format!("it has {count} fields, and the header has {}", self.columns.len()),
            });
        }
        let lacking = (0..Field::Interface as usize).filter(|field| !header.columns.contains(&Some(*field)));
        let lacking: Vec<_> = lacking.map(|field| NAMES[field]).collect();
        if !lacking.is_empty() {
            return Err(format!("the flow log's format lacks {}, which matching needs", lacking.join(", ")));
        }
        *self = header;
        Ok(None)
    }
}

/// CloudWatch's export puts a time before each record.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let mut words = line.split_ascii_whitespace().peekable();
    words.next_if(|word| matches!(word.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, b'T', ..]));
    words
}

impl Row<'_> {
    fn get(&self, field: Field) -> Option<&str> {
        Some(self.0[field as usize]).filter(|word| *word != "-")
    }

    fn is(&self, field: Field, word: &str) -> bool {
        self.0[field as usize].eq_ignore_ascii_case(word)
    }

    fn parse<T: FromStr>(&self, field: Field) -> Result<T, String> {
        let word = self.0[field as usize];
        word.parse().map_err(|_| {
            let word: String = word.chars().take(60).collect();
            format!("{word:?} cannot be a flow log's {}", NAMES[field as usize])
        })
    }

    fn time(&self, field: Field) -> Result<Timestamp, String> {
        self.parse::<u32>(field).map(|seconds| Timestamp::from_millis(1000 * i64::from(seconds)))
    }
}
