//! Identifiers made from an owner's fields.

use std::str::FromStr;

use podwire_model::{Kind, Party};

use crate::protocol::{Identifier, MAX_IDENTIFIER};
use crate::workload::workload;
use crate::{Error, quoted};

const FIELDS: [(&str, Part); 7] = [
    ("namespace", Part::Namespace),
    ("name", Part::Name),
    ("workload", Part::Workload),
    ("token", Part::Token),
    ("container", Part::Container),
    ("process", Part::Process),
    ("uid", Part::Uid),
];

/// Text with fields such as `{namespace}`. The default is `{token}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(Vec<Part>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Character(char),
    /// Counted from 0.
    Group(usize),
    Namespace,
    Name,
    Workload,
    Token,
    Container,
    Process,
    Uid,
}

impl Default for Template {
    fn default() -> Self {
        Self(vec![Part::Token])
    }
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::with_groups(text, 0)
    }
}

impl Template {
    /// For a rule whose patterns have `groups` groups in all.
    pub(crate) fn with_groups(text: &str, groups: usize) -> Result<Self, Error> {
        let refuse = |problem: String| Error(format!("the reply {} {problem}", quoted(text)));
        let (mut parts, mut rest) = (Vec::new(), text.trim());
        while let Some(first) = rest.chars().next() {
            let (part, after) = next_part(first, &rest[first.len_utf8()..], groups).map_err(refuse)?;
            parts.push(part);
            rest = after;
            if parts.len() > MAX_IDENTIFIER {
                return Err(refuse(format!("is too long; keep it to {MAX_IDENTIFIER} characters")));
            }
        }
        if parts.is_empty() {
            return Err(refuse("is empty; write text or a field, such as {token}".to_owned()));
        }
        Ok(Self(parts))
    }

    /// `None` if the owner lacks one of the fields, or if the result cannot be sent.
    pub(crate) fn fill(&self, owner: &Party, token: &str, groups: &[&str]) -> Option<Identifier> {
        let identity = &*owner.identity;
        // A bare process picks its own name, and could pick a pod's.
        let name = identity.name.as_deref().filter(|_| identity.kind != Kind::Process);
        let mut text = String::new();
        for part in &self.0 {
            match *part {
                Part::Character(character) => text.push(character),
                Part::Group(index) => text += groups.get(index)?,
                Part::Namespace => text += identity.namespace.as_deref()?,
                Part::Name => text += name?,
                Part::Workload => text += workload(identity, name?),
                Part::Token => text += token,
                Part::Container => text += identity.container.as_deref()?,
                Part::Process => text += owner.process.as_deref()?,
                Part::Uid => text += identity.uid.as_deref()?,
            }
        }
        Identifier::new(&text)
    }

    pub(crate) fn has_token(&self) -> bool {
        self.0.contains(&Part::Token)
    }
}

/// The part that begins with `first`, and what follows it. The error completes "the reply … ".
fn next_part(first: char, rest: &str, groups: usize) -> Result<(Part, &str), String> {
    let fields = || FIELDS.map(|(name, _)| format!("{{{name}}}")).join(", ");
    match first {
        '{' | '}' => {
            let field = rest.split_once('}').filter(|_| first == '{');
            let (name, rest) =
                field.ok_or_else(|| format!("has a stray {first}; the fields are {}", fields()))?;
            let known = FIELDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
            let unknown = || format!("has the unknown field {}; the fields are {}", quoted(name), fields());
            Ok((known.ok_or_else(unknown)?.1, rest))
        }
        '$' => {
            let (digit, rest) = match rest.strip_prefix('{') {
                Some(braced) => braced.split_once('}'),
                None => rest.split_at_checked(1),
            }
            .unwrap_or_default();
            match digit.parse::<usize>() {
                Ok(number @ 1..) if number <= groups => Ok((Part::Group(number - 1), rest)),
                Ok(number) => Err(format!(
                    "has ${number}, but there is no such group; $1 is the first (…) in a rule's patterns"
                )),
                Err(_) => Err("has a stray $; write a field as {name}, and a rule's group as $1".to_owned()),
            }
        }
        _ if Identifier::may_hold(first) => Ok((Part::Character(first), rest)),
        _ => Err(format!("holds {first:?}; use printable ASCII without spaces or colons")),
    }
}
