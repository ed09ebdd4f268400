//! Records as JSON or CSV, for listings of millions.

use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use crate::export::{Cell, Export, Field, PartyField, Role};
use crate::{Endpoint, Identity, Record, Timestamp, named_enum, text};

/// At this the cache of identities starts anew.
const MAX_CACHED_BYTES: usize = 8 << 20;
const DAY_MILLIS: i64 = 86_400_000;

named_enum! {
    /// How a record is written.
    Syntax, "json or csv" {
        /// The same bytes as serde writes.
        Json = "json",
        Csv = "csv",
    }
}

/// Writes records, and remembers the text of what they share.
#[derive(Debug)]
pub struct Renderer {
    cells: CellWriter,
    steps: Vec<Step>,
    /// Neighbouring fields of an identity, whose text is cached as one. JSON has one run, all of it.
    runs: Vec<Vec<PartyField>>,
    /// By the address of the identity.
    identities: HashMap<usize, usize>,
    cached: Vec<Cached>,
    cached_bytes: usize,
}

#[derive(Debug)]
enum Step {
    /// With what comes before its value. The last flag says that both are left out where it does not apply.
    Cell(Box<[u8]>, Field, bool),
    Run(Role, usize),
    Literal(Box<[u8]>),
}

#[derive(Debug)]
struct Cached {
    /// Keeps its address from passing to another.
    _identity: Arc<Identity>,
    runs: Vec<Vec<u8>>,
}

#[derive(Debug)]
struct CellWriter {
    syntax: Syntax,
    /// The latest day that was written, and its text up to the `T`.
    date: (i64, [u8; 11]),
}

impl Renderer {
    pub fn new(syntax: Syntax) -> Self {
        let (steps, runs) = match syntax {
            Syntax::Json => (json_steps(), vec![Vec::new()]),
            Syntax::Csv => csv_steps(Export::Csv.fields()),
        };
        Self::of(syntax, steps, runs)
    }

    /// For some of the fields of [`Export::Csv`].
    pub fn csv_of(fields: &[(String, Field)]) -> Self {
        let (steps, runs) = csv_steps(fields);
        Self::of(Syntax::Csv, steps, runs)
    }

    fn of(syntax: Syntax, steps: Vec<Step>, runs: Vec<Vec<PartyField>>) -> Self {
        let cells = CellWriter { syntax, date: (-1, [0; 11]) };
        Self { cells, steps, runs, identities: HashMap::default(), cached: Vec::new(), cached_bytes: 0 }
    }

    /// Appends an object or a row, with no line feed.
    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        if self.cached_bytes > MAX_CACHED_BYTES {
            self.identities.clear();
            self.cached.clear();
            self.cached_bytes = 0;
        }
        let places = [Role::Owner, Role::Peer].map(|role| self.cache(role, record));
        for step in &self.steps {
            match step {
                Step::Cell(before, field, is_optional) => {
                    let cell = field.get(record);
                    if !is_optional || cell.applies() {
                        out.extend_from_slice(before);
                        self.cells.write(&cell, out);
                    }
                }
                Step::Run(role, run) => {
                    out.extend_from_slice(&self.cached[places[*role as usize]].runs[*run])
                }
                Step::Literal(text) => out.extend_from_slice(text),
            }
        }
    }

    /// Returns the place in `cached` of a party's identity.
    #[inline]
    fn cache(&mut self, role: Role, record: &Record) -> usize {
        let party = role.of(record);
        let address = Arc::as_ptr(&party.identity).addr();
        if let Some(place) = self.identities.get(&address) {
            return *place;
        }
        let render = |fields: &Vec<PartyField>| {
            let mut text = Vec::new();
            if self.cells.syntax == Syntax::Json {
                // Writing to memory cannot fail. The party's own fields follow, before the brace.
                let _ = serde_json::to_writer(&mut text, &party.identity);
                text.pop();
            }
            for field in fields {
                text.push(b',');
                self.cells.write(&field.get(party), &mut text);
            }
            text
        };
        let runs: Vec<_> = self.runs.iter().map(render).collect();
        // The identity that is kept has about as much text again.
        self.cached_bytes += size_of::<Identity>() + runs.iter().map(|run| 2 * run.capacity()).sum::<usize>();
        self.identities.insert(address, self.cached.len());
        self.cached.push(Cached { _identity: party.identity.clone(), runs });
        self.cached.len() - 1
    }
}

fn json_steps() -> Vec<Step> {
    let key = |first: char, name: &str| Box::from(format!("{first}\"{name}\":").as_bytes());
    let end = || Step::Literal(Box::new(*b"}"));
    let mut steps = Vec::new();
    for (name, field) in Export::Json.fields() {
        let before = key(if steps.is_empty() { '{' } else { ',' }, name);
        if let Field::Party(role) = *field {
            steps.extend([Step::Literal(before), Step::Run(role, 0)]);
            let own = PartyField::ALL.iter().filter(|field| !field.is_of_identity());
            steps.extend(
                own.map(|field| Step::Cell(key(',', field.name()), Field::OfParty(role, *field), true)),
            );
            steps.push(end());
        } else {
            steps.push(Step::Cell(before, *field, true));
        }
    }
    steps.push(end());
    steps
}

fn csv_steps(fields: &[(String, Field)]) -> (Vec<Step>, Vec<Vec<PartyField>>) {
    let (mut steps, mut runs) = (Vec::new(), Vec::<Vec<PartyField>>::new());
    for (_, field) in fields {
        match (*field, steps.last()) {
            (_, None) => steps.push(Step::Cell(Box::default(), *field, false)),
            (Field::OfParty(role, field), Some(last)) if field.is_of_identity() => match last {
                Step::Run(same, run) if *same == role => runs[*run].push(field),
                _ => {
                    steps.push(Step::Run(role, runs.len()));
                    runs.push(vec![field]);
                }
            },
            _ => steps.push(Step::Cell(Box::new(*b","), *field, false)),
        }
    }
    (steps, runs)
}

impl CellWriter {
    #[inline]
    fn write(&mut self, cell: &Cell<'_>, out: &mut Vec<u8>) {
        let is_json = self.syntax == Syntax::Json;
        let mut quoted = |write: &mut dyn FnMut(&mut Vec<u8>)| {
            out.extend(is_json.then_some(b'"'));
            write(out);
            out.extend(is_json.then_some(b'"'));
        };
        match cell {
            Cell::Null => {}
            Cell::Flag(true) => out.extend_from_slice(b"true"),
            Cell::Flag(false) => out.extend_from_slice(b"false"),
            Cell::Number(number) => push_number(out, *number),
            Cell::Text(text) if is_json => drop(serde_json::to_writer(out, text)),
            Cell::Text(text) => text::push_csv_cell(out, text),
            Cell::Id(id) => quoted(&mut |out| {
                let digit = |place: usize| b"0123456789abcdef"[(id.0 >> (60 - 4 * place)) as usize & 15];
                out.extend_from_slice(&std::array::from_fn::<_, 16, _>(digit));
            }),
            Cell::Time(time) => quoted(&mut |out| self.push_time(out, *time)),
            Cell::Address(ip) => quoted(&mut |out| push_endpoint(out, Endpoint { ip: *ip, port: None })),
            Cell::Endpoint(end) => quoted(&mut |out| push_endpoint(out, *end)),
        }
    }

    fn push_time(&mut self, out: &mut Vec<u8>, time: Timestamp) {
        let (day, millis) = (time.millis() / DAY_MILLIS, (time.millis() % DAY_MILLIS) as u32);
        if self.date.0 != day {
            self.date = (day, time.to_string().as_bytes().first_chunk().copied().unwrap_or_default());
        }
        let digit = |unit: u32, base: u32| b'0' + (millis / unit % base) as u8;
        let hour = (millis / 3_600_000) as u8;
        out.extend_from_slice(&self.date.1);
        out.extend_from_slice(&[
            b'0' + hour / 10,
            b'0' + hour % 10,
            b':',
            digit(600_000, 6),
            digit(60_000, 10),
        ]);
        out.extend_from_slice(&[b':', digit(10_000, 6), digit(1000, 10)]);
        out.extend_from_slice(&[b'.', digit(100, 10), digit(10, 10), digit(1, 10), b'Z']);
    }
}

#[inline]
pub(crate) fn push_number(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// As its `Display`, which takes several times as long over IPv4.
fn push_endpoint(out: &mut Vec<u8>, end: Endpoint) {
    let IpAddr::V4(ip) = end.ip else { return drop(write!(out, "{end}")) };
    for octet in ip.octets() {
        out.extend((octet >= 100).then_some(b'0' + octet / 100));
        out.extend((octet >= 10).then_some(b'0' + octet / 10 % 10));
        out.extend_from_slice(&[b'0' + octet % 10, b'.']);
    }
    out.pop();
    if let Some(port) = end.port {
        out.push(b':');
        push_number(out, port);
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::column::tests::full_record;
    use crate::{Counts, FlowId, Kind, Party};

    /// Each has a random part of the columns, with awkward values, and an identity that is soon dropped.
    fn records() -> impl Iterator<Item = Record> {
        let mut random = Rng::with_seed(1);
        (0..2000).map(move |_| {
            let name = random.choice(["a", "", "=1", "a,\"b\"", "\\\n\x1b\x7f", "é\u{202e}"]).unwrap();
            let mut end = || Endpoint {
                ip: if random.bool() {
                    random.u32(..).to_be_bytes().into()
                } else {
                    [random.u16(..2); 8].into()
                },
                port: random.bool().then(|| random.u16(..)),
            };
            let source = Record {
                local: end(),
                remote: end(),
                id: FlowId(random.u64(..) >> random.u32(..64)),
                start: Timestamp::from_millis(random.i64(..).abs() % Timestamp::MAX.millis()),
                owner: Party {
                    process: Some(name.into()),
                    ..Party::new(Identity::named(Kind::Unit, name).into())
                },
                dns: Some(name.into()),
                counts: Some(Counts { tx_bytes: random.u64(..), ..Counts::default() }),
                ..full_record()
            };
            let mut record = Record::blank();
            for column in crate::Column::ALL.iter().filter(|_| random.u8(..4) > 0) {
                column.set(&mut record, &column.get(&source)).unwrap();
            }
            record
        })
    }

    fn rendered(renderer: &mut Renderer, record: &Record) -> String {
        let mut out = Vec::new();
        renderer.write(record, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn json_is_what_serde_writes() {
        let mut renderer = Renderer::new(Syntax::Json);
        for record in records() {
            assert_eq!(rendered(&mut renderer, &record), serde_json::to_string(&record).unwrap());
        }
    }

    #[test]
    fn csv_has_the_text_of_each_field() {
        let mut renderer = Renderer::new(Syntax::Csv);
        for record in records() {
            let cells = Export::Csv.fields().iter().map(|(_, field)| {
                let mut cell = Vec::new();
                text::push_csv_cell(&mut cell, &field.get(&record).to_string());
                String::from_utf8(cell).unwrap()
            });
            assert_eq!(rendered(&mut renderer, &record), Vec::from_iter(cells).join(","));
        }
    }

    #[test]
    fn identities_are_let_go_when_the_cache_is_full() {
        let (mut renderer, first) = (Renderer::new(Syntax::Csv), full_record());
        rendered(&mut renderer, &first);
        assert_eq!(Arc::strong_count(&first.owner.identity), 2);
        for _ in 0..50 {
            let owner = Party::new(Identity::named(Kind::Pod, &"a".repeat(100_000)).into());
            rendered(&mut renderer, &Record { owner, ..Record::blank() });
        }
        assert_eq!(Arc::strong_count(&first.owner.identity), 1);
    }
}
