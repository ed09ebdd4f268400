//! Goes through a text that may mix prose, labelled lines, logs, JSON, XML and the headers of quoted mails.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::bail;
use podwire_model::Endpoint;
use regex::Regex;

use super::event::{Ends, Event, Form};
use super::fields::EPHEMERAL_PORTS;
use super::label::{Role, Side, has};
use super::notice::{self, Labelled};
use super::records::Records;
use super::scan::{Scan, addresses};
use super::{Gathered, tree, wrapped};
use crate::pattern::scanner;
use crate::questions::{Asked, plain};
use crate::time::Clock;

static JSON: LazyLock<Regex> = scanner!(r#"^\s*(?:\[\s*)?\{\s*""#);
static XML: LazyLock<Regex> =
    scanner!(r#"^\s*<(?:\?xml|!doctype|[a-z][\w:.-]+(?:\s+[\w:.-]+="[\w :/.#?=&;+-]*")*\s*>\s*<[a-z!])"#);
static ATTRIBUTION: LazyLock<Regex> =
    scanner!(r"^(?:on|am|le) [[:ascii:]]*(?:@|wrote:$)|(?:wrote|schrieb):$");
const MAX_PARAGRAPH: usize = 40;
/// An attempt at XML that fails may have read all the rest.
const MAX_BROKEN_DOCUMENTS: usize = 3;

/// Below any comments, or a chat's code fence.
pub(super) fn begins_with_document(text: &str) -> bool {
    let is_comment =
        |line: &&str| line.trim().is_empty() || ["#", "//", "```"].iter().any(|mark| line.starts_with(mark));
    let rest = &text[text.split_inclusive('\n').take_while(is_comment).map(str::len).sum()..];
    JSON.is_match(rest) || XML.is_match(rest)
}

pub(super) fn read(text: &str, clock: &Clock, gathered: &mut Gathered) -> anyhow::Result<()> {
    let text = Vec::from_iter(text.lines().map(unquote)).join("\n");
    let text = if text.contains("[.]") { text.replace("[.]", ".") } else { text };
    let lines = Vec::from_iter(text.split('\n'));
    let mut reader = Reader { clock, gathered, paragraph: Vec::new(), roles: HashMap::new(), broken: 0 };
    let (mut index, mut fields, mut bare_port, mut is_x_arf) = (0, Vec::new(), None, false);
    // Where the last look for a mail's header ended, so that no line is looked at twice.
    let mut headers_end = 0;
    while let Some(line) = lines.get(index).map(|line| line.trim()) {
        let rest = &text[line.as_ptr().addr() - text.as_ptr().addr()..];
        if let Some(length) = reader.document(index + 1, line, rest)? {
            index += length;
            continue;
        }
        super::check_length(index + 1, line)?;
        if index >= headers_end {
            let (length, is_mails) = header(&lines[index..]);
            headers_end = index + length;
            if is_mails {
                reader.end_paragraph();
                reader.gathered.add_header(&lines[index..headers_end], clock);
                index = headers_end;
                continue;
            }
        }
        index += 1;
        bare_port = bare_port.or_else(|| notice::x_arf_port(line));
        is_x_arf |= line.get(..14).is_some_and(|start| has("reported-from:", start));
        if line.is_empty() || line.starts_with('#') || is_attribution(line) {
            reader.end_paragraph();
        } else if let Some(labelled) = notice::read(index, line) {
            reader.end_paragraph();
            if let Labelled::Field(field) = labelled {
                fields.push(field);
            }
        } else {
            index += reader.line(index, line, &lines[index..]);
        }
    }
    reader.end_paragraph();
    let events = notice::events(fields, bare_port.filter(|_| is_x_arf).unwrap_or(Side::Unsaid), clock);
    gathered.events.extend(events);
    Ok(())
}

struct Reader<'a> {
    clock: &'a Clock,
    gathered: &'a mut Gathered,
    paragraph: Vec<(usize, &'a str, Scan)>,
    roles: HashMap<String, Option<Role>>,
    broken: usize,
}

impl<'a> Reader<'a> {
    /// Reads JSON or XML that begins on this line, and returns how many lines it takes.
    fn document(&mut self, number: usize, line: &str, rest: &str) -> anyhow::Result<Option<usize>> {
        let is_json = line.starts_with(['{', '[']) && JSON.is_match(rest);
        let is_xml = line.starts_with('<') && self.broken < MAX_BROKEN_DOCUMENTS && XML.is_match(rest);
        let parsed = match (is_json, is_xml) {
            (true, _) => tree::json(rest),
            (_, true) => tree::xml(rest),
            _ => return Ok(None),
        };
        self.end_paragraph();
        let events = &mut self.gathered.events;
        match parsed {
            Ok((document, length)) => {
                Records { clock: self.clock, events, line: number, roles: &mut self.roles }.read(&document);
                let next = rest[length..].trim_start_matches([' ', ',']);
                if JSON.is_match(next) && !next.starts_with('\n') {
                    let why = "more JSON follows on the same line; put each object on a line of its own";
                    events.push(Event::new(number, Form::Record, Ends::Unreadable(why.to_owned())));
                }
                Ok(Some(rest[..length].lines().count().max(1)))
            }
            Err(tree::Error::PastLimit(why)) => bail!("line {number}: {why}"),
            Err(tree::Error::Malformed(_)) if is_xml && !line.starts_with("<?") => {
                self.broken += 1;
                Ok(None)
            }
            // Without their paths, the fields of a document would be taken for others.
            Err(tree::Error::Malformed(why)) => {
                let why = format!("{why}; give the file as it was sent");
                events.push(Event::new(number, Form::Record, Ends::Unreadable(why)));
                Ok(Some(if is_json && line.contains(':') { 1 } else { rest.lines().count() }))
            }
        }
    }

    /// Returns how many of the `next` lines were part of this one.
    fn line(&mut self, number: usize, line: &'a str, next: &[&str]) -> usize {
        let mut scan = Scan::of(line);
        if !scan.is_log {
            if self.paragraph.len() == MAX_PARAGRAPH {
                self.end_paragraph();
            }
            self.paragraph.push((number, line, scan));
            return 0;
        }
        self.end_paragraph();
        let mut taken = 0;
        if let Some((joined, count)) = wrapped::join(line, scan.has_address(), next) {
            (scan, taken) = (Scan::of(&joined), count);
        }
        // `2026-12-12 11:06:49 192.0.2.11 40112`, where a lower number may be a status or a count.
        let is_bare = scan.other_words <= 1 && scan.found.mentions.len() == 1 && taken == 0;
        match is_bare.then(|| plain::read_line(line, self.clock)) {
            Some(Ok(Some(Asked {
                address: Some(Endpoint { port: Some(port @ ..EPHEMERAL_PORTS), .. }),
                ..
            }))) if scan.found.mentions.iter().all(|it| it.end.port.is_none()) => {
                scan.found.unused_port = Some(port);
                self.push(number, Form::Log, scan);
            }
            Some(Ok(Some(asked)))
                if asked.address.is_some() && scan.stamps.iter().any(|it| it.is_whole()) =>
            {
                self.gathered.events.push(Event::listed(number, Ok(asked), false));
            }
            _ if scan.has_address() => self.push(number, Form::Log, scan),
            _ => {}
        }
        taken
    }

    fn end_paragraph(&mut self) {
        let lines = std::mem::take(&mut self.paragraph);
        let is_event = |scan: &Scan| scan.has_address() && scan.stamps.iter().any(|stamp| stamp.is_whole());
        if lines.len() == 1 || lines.iter().filter(|(.., scan)| is_event(scan)).count() > 1 {
            return lines.into_iter().for_each(|(number, _, scan)| self.push(number, Form::Prose, scan));
        }
        let first = lines.iter().find(|(.., scan)| scan.has_address()).or(lines.first());
        if let Some((number, ..)) = first {
            let joined = Vec::from_iter(lines.iter().map(|(_, line, _)| *line)).join(" ");
            self.push(*number, Form::Prose, Scan::of(&joined));
        }
    }

    fn push(&mut self, number: usize, form: Form, scan: Scan) {
        if scan.has_address() || scan.has_time() {
            let moment = scan.moment(self.clock);
            let event =
                Event { proto: scan.proto, moment, ..Event::new(number, form, Ends::Found(scan.found)) };
            self.gathered.events.push(event);
        }
    }
}

/// Without the marks of a reply's quotation.
pub(super) fn unquote(line: &str) -> &str {
    let mut rest = line;
    while let Some(inner) = rest.trim_start_matches(' ').strip_prefix('>') {
        rest = inner.strip_prefix(' ').unwrap_or(inner);
    }
    rest
}

/// `On Sunday at 08:00, the desk wrote:`
pub(super) fn is_attribution(line: &str) -> bool {
    ATTRIBUTION.is_match(line) && addresses::find(line).next().is_none()
}

/// How many of `lines` have the form of a mail's header, and whether they are one.
pub(super) fn header(lines: &[&str]) -> (usize, bool) {
    let is_name = |name: &&str| {
        name.starts_with(char::is_alphabetic) && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
    };
    let (mut length, mut known, mut is_sent) = (0, 0, false);
    for line in lines {
        match line
            .trim_start()
            .split_once(':')
            .map(|(name, value)| (name.trim_matches('*'), value))
            .filter(|(name, _)| is_name(name))
        {
            Some((name, value)) => {
                known += usize::from(has(
                    "from to subject date sent received message-id content-type von an betreff gesendet",
                    name,
                ));
                is_sent |= has("from von return-path", name) && value.contains('@')
                    || has("subject betreff mime-version content-type", name)
                    || has("received", name)
                        && has("from by", value.split_whitespace().next().unwrap_or_default());
            }
            None if length > 0 && line.starts_with([' ', '\t']) && !line.trim().is_empty() => {}
            None => break,
        }
        length += 1;
    }
    let has_line = |start: &str| {
        lines[..length]
            .iter()
            .any(|line| line.trim_start().get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start)))
    };
    (
        length,
        is_sent
            && (known >= 2 || has_line("received: from"))
            && !["feedback-type:", "source", "ip:"].into_iter().any(has_line),
    )
}
