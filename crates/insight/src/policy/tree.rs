//! YAML, with the line of every value.

use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, MessageFormatter, NonFiniteFloatPolicy, Options, Spanned, UserMessageFormatter,
};

use crate::Mistake;

/// Twice that of a policy with its managed fields, in a `List`. Reading takes stack for each level.
const MAX_DEPTH: usize = 32;
/// The keys and values that aliases may add to a file.
const MAX_REPEATED: usize = 200_000;

pub(super) struct Node {
    pub line: usize,
    pub value: Value,
}

pub(super) enum Value {
    Null,
    Text(String),
    Whole(i128),
    /// A boolean or a fraction.
    Other,
    List(Vec<Node>),
    /// Each value has the line of its key.
    Map(Vec<(String, Node)>),
}

pub(super) fn documents(text: &str) -> Result<Vec<Node>, Mistake> {
    let mut options = Options::default();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // Other kinds of object may hold anything.
    options.ignore_binary_tag_for_string = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;
    if let Some(budget) = &mut options.budget {
        budget.max_depth = MAX_DEPTH;
        budget.enforce_alias_anchor_ratio = false;
        // Each of these takes at least a byte, unless aliases multiply it.
        let most = text.len() + MAX_REPEATED;
        (budget.max_documents, budget.max_nodes, budget.max_events) = (most, most, 2 * most);
        (budget.max_aliases, budget.max_anchors, budget.max_merge_keys) = (most, most, most);
    }
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| Mistake::new(error.location().map_or(1, |at| at.line() as usize), describe(&error)))
}

/// The parser's own messages advise a programmer.
fn describe(error: &Error) -> String {
    match error {
        Error::WithSnippet { error, .. } => describe(error),
        Error::AliasError { error, .. } => describe(error),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("this is nested deeper than the limit of {MAX_DEPTH} levels; check its brackets")
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            format!(
                "aliases repeat more than the limit of {MAX_REPEATED} values; split the file by namespace"
            )
        }
        Error::NullIntoString { .. } => "a key is empty or null; name it, or put it in quotes".to_owned(),
        _ => {
            let cause = UserMessageFormatter.format_message(error);
            format!("this is not YAML: {}", cause.lines().next().unwrap_or_default())
        }
    }
}

/// It looks like a space, or like nothing, and YAML takes it for a letter.
fn is_odd_space(c: char) -> bool {
    !c.is_ascii() && c.is_whitespace() || c == '\u{200b}'
}

/// Names an odd space that explains the mistake: one in its line, or else one where YAML needs a plain space.
pub(super) fn blame_odd_space(text: &str, mistake: Mistake) -> Mistake {
    let spaces = text.lines().zip(1..).filter_map(|(line, number)| {
        let (place, space) = line.char_indices().find(|(_, c)| is_odd_space(*c))?;
        let before = line[..place].trim();
        let is_syntax = before.is_empty() || before == "-" || before.ends_with(':');
        (!before.contains('#') && (is_syntax || number == mistake.line)).then_some((number, space))
    });
    let Some((line, space)) = spaces.min_by_key(|(number, _)| number.abs_diff(mistake.line)) else {
        return mistake;
    };
    let name = if matches!(space, '\u{a0}' | '\u{202f}') { "a no-break space" } else { "an unusual space" };
    let odd = format!("{name} (U+{:04X}), which YAML takes for a letter; retype it", u32::from(space));
    if line == mistake.line {
        Mistake::new(line, format!("this line has {odd}"))
    } else {
        Mistake::new(mistake.line, format!("{}; line {line} has {odd}", mistake.problem))
    }
}

impl Node {
    pub(super) fn mistake(&self, problem: impl Into<String>) -> Mistake {
        Mistake::new(self.line, problem)
    }

    /// A null is as good as absent, as it is to the API server.
    pub(super) fn get(&self, key: &str) -> Option<&Self> {
        let Value::Map(entries) = &self.value else { return None };
        entries
            .iter()
            .find(|(own, node)| own == key && !matches!(node.value, Value::Null))
            .map(|(_, node)| node)
    }

    pub(super) fn require(&self, key: &str) -> Result<&Self, Mistake> {
        self.get(key).ok_or_else(|| self.mistake(format!("{key} is missing here")))
    }

    pub(super) fn entries(&self) -> Result<&[(String, Self)], Mistake> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => {
                Err(self.mistake("this must be a mapping, as in `key: value` or `{}`; check its indentation"))
            }
        }
    }

    /// A misspelt key would otherwise make a rule wider or narrower without a word.
    pub(super) fn with_only(&self, keys: &[&str]) -> Result<&Self, Mistake> {
        match self.entries()?.iter().find(|(key, _)| !keys.contains(&key.as_str())) {
            Some((key, node)) => {
                Err(node.mistake(format!("{key:?} has no meaning here; use {}", keys.join(", "))))
            }
            None => Ok(self),
        }
    }

    /// Reads each item of the list at `key`, of which there need be none.
    pub(super) fn each<T>(
        &self,
        key: &str,
        read: impl FnMut(&Self) -> Result<T, Mistake>,
    ) -> Result<Vec<T>, Mistake> {
        match self.get(key) {
            None => Ok(Vec::new()),
            Some(Self { value: Value::List(items), .. }) => items.iter().map(read).collect(),
            Some(other) => Err(other.mistake(format!("{key} must be a list, with a dash before each item"))),
        }
    }

    pub(super) fn text(&self) -> Result<&str, Mistake> {
        match &self.value {
            Value::Text(text) if text.contains(is_odd_space) => {
                Err(self.mistake("a name or a label has no spaces"))
            }
            Value::Text(text) => Ok(text),
            _ => {
                Err(self.mistake("this must be text; put a number, or a word such as yes or true, in quotes"))
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, referenced, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self { line: referenced.line() as usize, value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plain value, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Whole(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Whole(number.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<Spanned<String>, _>()? {
            entries.push((key.value, Node { line: key.referenced.line() as usize, value }));
        }
        // The last of a repeated key counts, as it does for kubectl.
        let mut keys = HashSet::new();
        entries.reverse();
        entries.retain(|(key, _)| keys.insert(key.clone()));
        entries.reverse();
        Ok(Value::Map(entries))
    }
}
