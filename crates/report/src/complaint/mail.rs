//! Takes a mail, or a compressed file, apart into texts.

use std::io::Read;
use std::sync::LazyLock;

use anyhow::{Context, anyhow, ensure};
use mailparse::body::Body;
use mailparse::{MailHeaderMap, ParsedMail};
use regex::bytes::Regex;

use super::{MAX_BYTES, Notes, html, text};
use crate::pattern::scanner;

/// Of parts in parts, mails in mails and archives in either.
const MAX_DEPTH: usize = 16;
const MAX_PARTS: usize = 256;
/// These bound the MIME library's work and memory before it begins.
const MAX_MULTIPARTS: usize = 32;
const MAX_RAW_LINES: usize = 500_000;
const MAX_NAME_CHARS: usize = 80;

static MULTIPART: LazyLock<Regex> = scanner!(r"(?m)^content-type\s*:\s*multipart");
static NEXT_IN_MBOX: LazyLock<Regex> = scanner!(r"\n\n(?-i:From) \S+ +\w{3} \w{3} [ \d]\d .*\n[a-z-]+:");

pub(super) struct Part {
    /// An attachment's.
    pub(super) name: Option<String>,
    pub(super) text: String,
    pub(super) lines: Lines,
    /// The index of the mail that holds it.
    pub(super) mail: usize,
}

/// Where a part's lines stand in the file.
#[derive(Clone)]
pub(super) enum Lines {
    From(usize),
    Each(Vec<usize>),
    /// They are encoded or compressed, from this line on.
    Packed(usize),
}

pub(super) struct Enclosure {
    pub(super) subject: Option<String>,
    pub(super) header: String,
    pub(super) line: usize,
    pub(super) depth: usize,
}

#[derive(Default)]
pub(super) struct Unpacked {
    pub(super) parts: Vec<Part>,
    /// The outermost comes first. There is none if the input is no mail.
    pub(super) mails: Vec<Enclosure>,
    pub(super) notes: Notes,
    seen: usize,
    bytes: u64,
}

/// What a part inherits from those around it.
#[derive(Clone, Default)]
struct Within {
    depth: usize,
    mail: Option<usize>,
    name: Option<String>,
    /// A report's enclosed mail is the spam, whose body the spammer wrote.
    is_report: bool,
}

impl Lines {
    pub(super) fn of(&self, number: usize) -> usize {
        match self {
            Self::From(first) => first + number.saturating_sub(1),
            Self::Each(lines) => lines.get(number.saturating_sub(1)).copied().unwrap_or(number),
            Self::Packed(first) => *first,
        }
    }

    fn packed(&self) -> Self {
        Self::Packed(self.of(1))
    }
}

impl Unpacked {
    pub(super) fn of(bytes: &[u8]) -> anyhow::Result<Self> {
        let mut unpacked = Self::default();
        unpacked.file(bytes, Lines::From(1), &Within::default(), false)?;
        Ok(unpacked)
    }

    fn file(&mut self, bytes: &[u8], lines: Lines, within: &Within, is_html: bool) -> anyhow::Result<()> {
        let deeper = self.enter(within)?;
        if bytes.starts_with(b"\x1f\x8b") {
            let inner = self.inflate(flate2::read::MultiGzDecoder::new(bytes))?;
            return self.file(&inner, lines.packed(), &deeper, false);
        }
        let is_workbook = bytes.get(30..).is_some_and(|name| {
            ["[Content_Types]", "mimetype", "_rels/", "docProps/", "xl/"]
                .iter()
                .any(|it| name.starts_with(it.as_bytes()))
        });
        if bytes.starts_with(b"PK\x03\x04")
            && !is_workbook
            && let Ok(archive) = rawzip::ZipArchive::from_slice(bytes)
        {
            return self.zip(&archive, &lines, &deeper);
        }
        // Addresses and times are ASCII, so a report in a legacy encoding loses only words that are not read.
        let (text, _) = podwire_text::decode_lossy(bytes);
        // A log may have a stray NUL. Archives and workbooks have many.
        if text.matches('\0').nth(2).is_some()
            || ["%PDF-", "PK\x03"].iter().any(|mark| text.starts_with(mark))
        {
            ensure!(
                within.depth > 0,
                "it is not text in UTF-8; if it is a workbook such as .xlsx or .ods, save it as CSV"
            );
            let name = within.name.as_deref().unwrap_or("a part");
            self.notes.add(format!("line {}: {name} is not text, and was not read", lines.of(1)));
        } else if (within.mail.is_none() || within.name.as_ref().is_some_and(|name| name.ends_with(".eml")))
            && is_mail(&text)
        {
            self.mail(&text, &lines, within)?;
        } else {
            let (text, lines) = if is_html || html::is_page(&text) {
                (html::text(&text), lines.packed())
            } else {
                (text, lines)
            };
            self.parts.push(Part { name: within.name.clone(), text, lines, mail: within.mail.unwrap_or(0) });
        }
        Ok(())
    }

    fn enter(&mut self, within: &Within) -> anyhow::Result<Within> {
        self.seen += 1;
        ensure!(
            within.depth <= MAX_DEPTH,
            "its parts are nested more than {MAX_DEPTH} deep; give the report in it by itself"
        );
        ensure!(
            self.seen <= MAX_PARTS,
            "it has more than {MAX_PARTS} parts; give the report in it by itself"
        );
        Ok(Within { depth: within.depth + 1, ..within.clone() })
    }

    fn inflate(&mut self, input: impl Read) -> anyhow::Result<Vec<u8>> {
        let bytes =
            podwire_text::read_bytes(input, MAX_BYTES - self.bytes).map_err(|error| match error.kind() {
                std::io::ErrorKind::FileTooLarge => {
                    anyhow!("it unpacks to more than {}MiB; split it", MAX_BYTES >> 20)
                }
                _ => anyhow!("it cannot be unpacked: {error}; unpack it, and give the file in it"),
            })?;
        self.bytes += bytes.len() as u64;
        Ok(bytes)
    }

    fn zip(
        &mut self,
        archive: &rawzip::ZipSliceArchive<&[u8]>,
        lines: &Lines,
        within: &Within,
    ) -> anyhow::Result<()> {
        const CURE: &str = "its zip archive cannot be unpacked; unpack it, and give the file in it";
        let mut entries = archive.entries();
        while let Some(entry) = entries.next_entry().context(CURE)? {
            let file = archive.get_entry(entry.wayfinder()).context(CURE)?;
            let bytes = match entry.compression_method() {
                rawzip::CompressionMethod::STORE => self.inflate(file.verifying_reader(file.data()))?,
                _ => self.inflate(file.verifying_reader(flate2::read::DeflateDecoder::new(file.data())))?,
            };
            let name = Some(short(&String::from_utf8_lossy(entry.file_path().as_bytes())));
            self.file(&bytes, lines.packed(), &Within { name, ..within.clone() }, false)?;
        }
        Ok(())
    }

    fn mail(&mut self, text: &str, lines: &Lines, within: &Within) -> anyhow::Result<()> {
        let start = header_start(text);
        let bytes = &text.as_bytes()[start..];
        ensure!(
            !text.starts_with("From ") || !NEXT_IN_MBOX.is_match(bytes),
            "it holds several mails; give one at a time"
        );
        ensure!(
            MULTIPART.find_iter(bytes).nth(MAX_MULTIPARTS).is_none(),
            "it has more than {MAX_MULTIPARTS} MIME containers; give the report in it by itself"
        );
        ensure!(
            text.lines().nth(MAX_RAW_LINES).is_none(),
            "it has more than {MAX_RAW_LINES} lines; split it"
        );
        let parsed =
            mailparse::parse_mail(bytes).context("it is not a whole mail; save it again, as .eml")?;
        let subject = parsed.headers.get_first_value("Subject").map(|value| one_line(&value));
        let depth = within.mail.map_or(0, |outer| self.mails[outer].depth + 1);
        let header = String::from_utf8_lossy(parsed.get_headers().get_raw_bytes()).into_owned();
        let inner = Within { mail: Some(self.mails.len()), name: None, ..within.clone() };
        self.mails.push(Enclosure { subject, header, line: lines.of(1), depth });
        if within.is_report {
            return Ok(());
        }
        self.part(&parsed, &mut Cursor { text, lines, at: 0, line: 1 }, &inner)
    }

    fn part(&mut self, part: &ParsedMail, cursor: &mut Cursor, within: &Within) -> anyhow::Result<()> {
        let kind = part.ctype.mimetype.as_str();
        let mut inner = self.enter(within)?;
        if !part.subparts.is_empty() {
            inner.is_report |=
                part.subparts.iter().any(|part| part.ctype.mimetype == "message/feedback-report");
            let is_plain = |part: &&ParsedMail| {
                part.ctype.mimetype == "text/plain"
                    && part.get_body_raw().is_ok_and(|text| text.iter().any(u8::is_ascii_digit))
            };
            return match part.subparts.iter().find(is_plain).filter(|_| kind == "multipart/alternative") {
                Some(plain) => self.part(plain, cursor, &inner),
                None => part.subparts.iter().try_for_each(|part| self.part(part, cursor, &inner)),
            };
        }
        if kind.starts_with("image/") || kind.ends_with("-signature") {
            return Ok(());
        }
        let disposition = part.get_content_disposition();
        inner.name =
            disposition.params.get("filename").or(part.ctype.params.get("name")).map(|name| short(name));
        let encoded = part.get_body_encoded();
        let raw = match &encoded {
            Body::Base64(body) | Body::QuotedPrintable(body) => body.get_raw(),
            Body::SevenBit(body) | Body::EightBit(body) => body.get_raw(),
            Body::Binary(body) => body.get_raw(),
        };
        let lines = cursor.lines_at(raw);
        let mut body = part
            .get_body_raw()
            .with_context(|| format!("the part at line {} is damaged; save the mail again", lines.of(1)))?;
        let mut lines = match encoded {
            Body::Base64(_) => lines.packed(),
            Body::QuotedPrintable(_) => soft_breaks(raw, &body, &lines),
            _ => lines,
        };
        let has = |name: &str, wanted: &str| {
            part.ctype.params.get(name).is_some_and(|it| it.eq_ignore_ascii_case(wanted))
        };
        if has("format", "flowed") {
            (body, lines) = unflow(&body, lines, has("delsp", "yes"));
        }
        match kind {
            "message/rfc822" | "message/global" | "text/rfc822-headers" => {
                let (text, _) = podwire_text::decode_lossy(&body);
                // Senders of reports often cut the enclosed mail short, or leave only a word in its place.
                if is_mail(&text) {
                    self.mail(&text, &lines, &inner)
                } else if inner.is_report {
                    Ok(())
                } else {
                    self.file(&body, lines, &inner, false)
                }
            }
            _ => {
                self.file(&body, lines, &Within { depth: within.depth.max(1), ..inner }, kind == "text/html")
            }
        }
    }
}

/// Counts a mail's lines as its parts come, in their order.
struct Cursor<'a> {
    text: &'a str,
    lines: &'a Lines,
    at: usize,
    line: usize,
}

impl Cursor<'_> {
    fn lines_at(&mut self, body: &[u8]) -> Lines {
        let at = body.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        if let Some(passed) = self.text.as_bytes().get(self.at..at) {
            (self.at, self.line) = (at, self.line + passed.iter().filter(|c| **c == b'\n').count());
        }
        match self.lines {
            Lines::From(_) => Lines::From(self.lines.of(self.line)),
            _ => Lines::Packed(self.lines.of(self.line)),
        }
    }
}

/// Quoted-printable goes on with a line that ends in `=`.
fn soft_breaks(raw: &[u8], decoded: &[u8], lines: &Lines) -> Lines {
    let ends =
        (2..).zip(raw.split(|c| *c == b'\n')).filter(|(_, line)| !line.trim_ascii_end().ends_with(b"="));
    let starts =
        Vec::from_iter([1].into_iter().chain(ends.map(|(next, _)| next)).map(|number| lines.of(number)));
    let is_in_step = decoded.split(|c| *c == b'\n').count() <= starts.len();
    if is_in_step && matches!(lines, Lines::From(_)) { Lines::Each(starts) } else { lines.packed() }
}

/// RFC 3676: a line that ends in a space goes on in the next.
fn unflow(body: &[u8], lines: Lines, drops_space: bool) -> (Vec<u8>, Lines) {
    let (mut text, mut starts, mut goes_on) = (Vec::new(), Vec::new(), false);
    for (number, line) in (1..).zip(body.split(|c| *c == b'\n')) {
        let mut line = line.strip_suffix(b"\r").unwrap_or(line);
        if goes_on {
            line = line[line.iter().take_while(|c| **c == b'>').count()..].trim_ascii_start();
        } else {
            starts.push(lines.of(number));
        }
        goes_on = line.ends_with(b" ") && line.iter().any(u8::is_ascii_alphanumeric);
        text.extend(&line[..line.len() - usize::from(goes_on && drops_space)]);
        text.extend((!goes_on).then_some(b'\n'));
    }
    (text, if matches!(lines, Lines::Packed(_)) { lines } else { Lines::Each(starts) })
}

/// Past blank lines and the line that a mailbox puts first.
fn header_start(text: &str) -> usize {
    let rest = text.trim_start();
    let is_separator = rest.trim_start_matches('>').starts_with("From ");
    text.len() - rest.split_once('\n').filter(|_| is_separator).map_or(rest, |(_, rest)| rest).len()
}

fn is_mail(text: &str) -> bool {
    let lines = Vec::from_iter(
        text[header_start(text)..].lines().take_while(|line| !line.trim().is_empty()).take(2000),
    );
    let (length, is_mails) = text::header(&lines);
    // Where the body follows with no blank line, it was pasted, and the library would take it for the header.
    let is_mime =
        || lines.iter().any(|line| line.get(..13).is_some_and(|it| it.eq_ignore_ascii_case("content-type:")));
    is_mails && length == lines.len() || length > 0 && is_mime()
}

/// A header's text goes into the reply's, and must not begin another there.
fn one_line(value: &str) -> String {
    let words = value.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join(" ").chars().take(900).collect()
}

pub(super) fn short(name: &str) -> String {
    one_line(name).chars().take(MAX_NAME_CHARS).collect()
}
