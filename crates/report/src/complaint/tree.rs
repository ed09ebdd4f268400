//! JSON and XML as one kind of tree, within limits.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use quick_xml::events::{BytesStart, Event};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 1_000_000;

#[derive(Debug, Default)]
pub(super) struct Node {
    /// Empty for an item of a JSON array.
    pub(super) name: String,
    /// Counted from 0, at the document's first line.
    pub(super) line: usize,
    pub(super) text: String,
    pub(super) children: Vec<Node>,
}

#[derive(Debug)]
pub(super) enum Error {
    PastLimit(String),
    Malformed(String),
}

fn check(depth: usize, values: usize) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!(
            "it is nested more than {MAX_DEPTH} levels deep; give the report in it by itself"
        ));
    }
    if values > MAX_VALUES {
        return Err(format!("it has more than {MAX_VALUES} values in one document; split it"));
    }
    Ok(())
}

/// The document that `text` begins with, and its length.
pub(super) fn json(text: &str) -> Result<(Node, usize), Error> {
    let progress = Progress::default();
    let mut json = serde_json::Deserializer::from_reader(Counting(text.as_bytes(), &progress));
    match (Seed { progress: &progress, depth: 0 }.deserialize(&mut json), progress.refusal.take()) {
        (Ok(node), _) => Ok((node, progress.bytes.get())),
        (Err(_), Some(refusal)) => Err(Error::PastLimit(refusal)),
        (Err(error), None) => Err(Error::Malformed(format!("it is not whole JSON: {error}"))),
    }
}

#[derive(Default)]
struct Progress {
    bytes: Cell<usize>,
    line: Cell<usize>,
    values: Cell<usize>,
    refusal: Cell<Option<String>>,
}

/// serde_json does not tell where a value stands, but it reads no further than it must.
struct Counting<'a>(&'a [u8], &'a Progress);

impl Read for Counting<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(into)?;
        self.1.bytes.update(|bytes| bytes + count);
        self.1.line.update(|line| line + into[..count].iter().filter(|c| **c == b'\n').count());
        Ok(count)
    }
}

#[derive(Clone, Copy)]
struct Seed<'a> {
    progress: &'a Progress,
    depth: usize,
}

impl Seed<'_> {
    fn leaf<E>(self, text: impl ToString) -> Result<Node, E> {
        Ok(Node { line: self.progress.line.get(), text: text.to_string(), ..Node::default() })
    }

    fn child(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<Node, D::Error> {
        self.progress.values.update(|values| values + 1);
        if let Err(refusal) = check(self.depth, self.progress.values.get()) {
            self.progress.refusal.set(Some(refusal));
            return Err(de::Error::custom("past a limit"));
        }
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.leaf("")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.leaf(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.leaf(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.leaf(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.leaf(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        self.leaf(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let mut node = self.leaf::<A::Error>("")?;
        while let Some(item) = items.next_element_seed(self.child())? {
            node.children.push(item);
        }
        Ok(node)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut node = self.leaf::<A::Error>("")?;
        while let Some(name) = entries.next_key()? {
            let line = self.progress.line.get();
            node.children.push(Node { name, line, ..entries.next_value_seed(self.child())? });
        }
        Ok(node)
    }
}

/// The same for XML. An attribute is a child, and no entity is expanded.
pub(super) fn xml(text: &str) -> Result<(Node, usize), Error> {
    let malformed = |error: &dyn fmt::Display| Error::Malformed(format!("it is not whole XML: {error}"));
    let mut reader = quick_xml::Reader::from_str(text);
    let mut open = vec![Node::default()];
    let (mut line, mut counted, mut values) = (0, 0, 0);
    loop {
        let at = usize::try_from(reader.buffer_position()).unwrap_or(text.len()).min(text.len());
        line += text.as_bytes()[counted..at].iter().filter(|c| **c == b'\n').count();
        counted = at;
        if let [root] = &mut open[..]
            && !root.children.is_empty()
        {
            return Ok((std::mem::take(root), at));
        }
        let event = reader.read_event().map_err(|error| malformed(&error))?;
        match (&event, open.last_mut()) {
            (Event::Start(tag) | Event::Empty(tag), _) => {
                let node = element(tag, line);
                values += 1 + node.children.len();
                check(open.len(), values).map_err(Error::PastLimit)?;
                open.push(node);
            }
            (Event::Text(part), Some(node)) => node.text += part.trim_matches('\n'),
            (Event::CData(part), Some(node)) => node.text += part,
            (Event::GeneralRef(entity), Some(node)) => {
                node.text += &quick_xml::escape::unescape(&format!("&{};", &**entity)).unwrap_or(" ".into());
            }
            (Event::DocType(declaration), _) if declaration.contains("<!ENTITY") => {
                return Err(Error::PastLimit("its XML declares entities; remove its DOCTYPE".to_owned()));
            }
            (Event::Eof, _) => return Err(malformed(&"it ends too soon")),
            _ => {}
        }
        if matches!(event, Event::End(_) | Event::Empty(_)) {
            let (node, parent) =
                open.pop().zip(open.last_mut()).ok_or_else(|| malformed(&"a stray end tag"))?;
            parent.children.push(node);
        }
    }
}

fn element(tag: &BytesStart, line: usize) -> Node {
    let mut attributes = tag.attributes();
    // The check for duplicates takes quadratic time.
    let attributes =
        attributes.with_checks(false).map_while(Result::ok).take(MAX_VALUES).map(|attribute| Node {
            name: attribute.key.local_name().into_inner().to_owned(),
            line,
            text: attribute.value.into_owned(),
            children: Vec::new(),
        });
    Node {
        name: tag.local_name().into_inner().to_owned(),
        line,
        text: String::new(),
        children: attributes.collect(),
    }
}
