//! One `[[ident-rule]]` of the configuration.

use std::num::NonZeroU16;

use podwire_model::{Identity, Kind};
use regex_lite::Regex;
use serde::Deserialize;

use crate::protocol::System;
use crate::{Error, Template, quoted};

/// What to do for the pods that match its patterns, or for every owner if it has none.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Rule {
    namespace: Option<Regex>,
    pod: Option<Regex>,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Reply(Template, Option<System>),
    Hide,
    Forward(NonZeroU16),
}

impl Rule {
    /// If the rule is for this owner: the text of the namespace pattern's groups, then the pod pattern's.
    pub(crate) fn groups<'a>(&self, owner: &'a Identity) -> Option<Vec<&'a str>> {
        let mut groups = Vec::new();
        for (pattern, text) in [(&self.namespace, &owner.namespace), (&self.pod, &owner.name)] {
            if let Some(pattern) = pattern {
                let found = pattern.captures(text.as_deref().filter(|_| owner.kind == Kind::Pod)?)?;
                groups.extend(found.iter().skip(1).map(|group| group.map_or("", |group| group.as_str())));
            }
        }
        Some(groups)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "an [[ident-rule]] table")]
struct Written {
    namespace: Option<String>,
    pod: Option<String>,
    reply: Option<String>,
    system: Option<System>,
    #[serde(default)]
    hide: bool,
    #[serde(alias = "forward_port")]
    forward_port: Option<Port>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "forward-port takes a port from 1 to 65535")]
enum Port {
    Number(NonZeroU16),
    Quoted(String),
}

impl TryFrom<Written> for Rule {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self, Error> {
        let refuse = |problem: &str| Error(problem.to_owned());
        let namespace = written.namespace.map(|text| pattern("namespace", &text)).transpose()?;
        let pod = written.pod.map(|text| pattern("pod", &text)).transpose()?;
        if written.system.is_some() && written.reply.is_none() {
            return Err(refuse("system goes with reply; add a reply, or take it out"));
        }
        let action = match (written.reply, written.hide, written.forward_port) {
            (Some(reply), false, None) => {
                let groups = namespace.iter().chain(&pod).map(|pattern| pattern.captures_len() - 1).sum();
                Action::Reply(Template::with_groups(&reply, groups)?, written.system)
            }
            (None, true, None) => Action::Hide,
            (None, false, Some(_)) if namespace.is_none() => {
                return Err(refuse(
                    "forward-port lets a pod claim any name; say whose pods may, as in namespace = \"irc\"",
                ));
            }
            (None, false, Some(Port::Number(port))) => Action::Forward(port),
            (None, false, Some(Port::Quoted(port))) => Action::Forward(
                port.trim().parse().map_err(|_| refuse("forward-port takes a port from 1 to 65535"))?,
            ),
            _ => {
                return Err(refuse(
                    "a rule takes exactly one of reply = \"…\", hide = true and forward-port = N",
                ));
            }
        };
        Ok(Self { namespace, pod, action })
    }
}

/// A regular expression for the whole of a name.
fn pattern(key: &str, text: &str) -> Result<Regex, Error> {
    let refuse = |problem: &str| {
        Error(format!(
            "the {key} pattern {} {problem}; write a regular expression such as \"team-.*\"",
            quoted(text)
        ))
    };
    let text = text.trim();
    if text.is_empty() {
        return Err(refuse("is empty"));
    }
    if is_glob(text) {
        return Err(refuse("uses * as a shell does"));
    }
    if let Some(pasted) = text.chars().find(|c| !c.is_ascii()) {
        return Err(refuse(&format!("holds U+{:04X}, which no name does", u32::from(pasted))));
    }
    // Alone first, so that a stray parenthesis cannot pair up with ours.
    Regex::new(text)
        .and_then(|_| Regex::new(&format!("^(?:{text})$")))
        .map_err(|cause| refuse(&format!("is malformed: {cause}")))
}

/// `team-*` is a sound expression too, but it would silently match no team.
fn is_glob(text: &str) -> bool {
    text.match_indices('*').any(|(at, _)| {
        let mut before = text[..at].chars().rev();
        before.next().is_none_or(|c| c.is_ascii_alphanumeric() || c == '-') && before.next() != Some('\\')
    })
}
