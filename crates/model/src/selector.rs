//! Kubernetes label selectors.

use std::str::FromStr;

use crate::{Labels, ParseError};

const FORM: &str = "a label selector such as app=web, app!=web, 'tier in (a,b)', app or '!app'";

/// Requirements that must all hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector(Vec<(String, LabelTest)>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LabelTest {
    Exists,
    Absent,
    In(Vec<String>),
    /// Also holds where the label is absent.
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl Selector {
    /// Each with its label's key.
    pub fn requirements(&self) -> impl Iterator<Item = (&str, &LabelTest)> {
        self.0.iter().map(|(key, test)| (key.as_str(), test))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.holds_for(|key| labels.get(key))
    }

    pub fn holds_for<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = label(key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            let is_in = |set: &[String]| set.iter().any(|member| Some(member.as_str()) == value);
            match test {
                LabelTest::Exists => value.is_some(),
                LabelTest::Absent => value.is_none(),
                LabelTest::In(set) => is_in(set),
                LabelTest::NotIn(set) => !is_in(set),
                LabelTest::Above(bound) => number().is_some_and(|number| number > *bound),
                LabelTest::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

impl FromStr for Selector {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut in_set = false;
        let parts = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        parts.map(requirement).collect::<Option<_>>().map(Self).ok_or_else(|| ParseError::new(text, FORM))
    }
}

fn requirement(text: &str) -> Option<(String, LabelTest)> {
    let text = text.trim();
    if let Some(key) = text.strip_prefix('!') {
        return is_label_key(key.trim()).then(|| (key.trim().to_owned(), LabelTest::Absent));
    }
    let (key, rest) = text.split_at(text.find(|c| !is_name_char(c) && c != '/').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let test = if rest.is_empty() {
        LabelTest::Exists
    } else if let Some(one) = rest.strip_prefix("!=") {
        LabelTest::NotIn(vec![value(one)?])
    } else if let Some(one) = rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')) {
        LabelTest::In(vec![value(one)?])
    } else if let Some(bound) = rest.strip_prefix('>') {
        LabelTest::Above(bound.trim().parse().ok()?)
    } else if let Some(bound) = rest.strip_prefix('<') {
        LabelTest::Below(bound.trim().parse().ok()?)
    } else if let Some(many) = rest.strip_prefix("notin") {
        LabelTest::NotIn(set(many)?)
    } else {
        LabelTest::In(set(rest.strip_prefix("in")?)?)
    };
    is_label_key(key).then(|| (key.to_owned(), test))
}

fn set(text: &str) -> Option<Vec<String>> {
    text.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect()
}

fn value(text: &str) -> Option<String> {
    is_label_value(text.trim()).then(|| text.trim().to_owned())
}

pub fn is_label_value(value: &str) -> bool {
    value.chars().all(is_name_char)
}

/// Whether `key` has the form `[prefix/]name`.
pub fn is_label_key(key: &str) -> bool {
    key.splitn(2, '/').all(|part| !part.is_empty() && part.chars().all(is_name_char))
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_has_its_kubernetes_meaning() {
        let labels = [("app", "web"), ("example.com/tier", "front"), ("rank", "7"), ("blank", "")];
        let labels = Labels::from_iter(labels);
        for (selector, expected) in [
            ("app=web", true),
            (" app == web ", true),
            ("app=we", false),
            ("app!=web", false),
            ("missing!=web", true),
            ("example.com/tier in (back, front),app", true),
            ("app in(db)", false),
            ("app notin (db,cache), missing notin (x)", true),
            ("app notin (web)", false),
            ("app,missing", false),
            ("!missing", true),
            ("! app", false),
            ("blank=", true),
            ("missing=", false),
            ("rank>6,rank<8", true),
            ("rank>7", false),
            ("app<1", false),
        ] {
            assert_eq!(selector.parse::<Selector>().unwrap().matches(&labels), expected, "{selector}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in
            ["", "=web", "app=web,", "app in web", "app in (a", "app=a b", "a/b/c", "!a=b", "a>x", "é"]
        {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
