//! The lines of RFC 1413.

use std::fmt;

use serde::Deserialize;

/// Keeps the longest reply under the 128 bytes that Solanum reads.
pub(crate) const MAX_IDENTIFIER: usize = 100;

const BLANKS: [char; 2] = [' ', '\t'];

/// A connection's two ports, as the asker sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ports {
    pub(crate) ours: u16,
    pub(crate) theirs: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Query {
    About(Ports),
    /// Two numbers, but not two ports. One that a reply's grammar has no room for is 0 here.
    InvalidPort(u32, u32),
}

impl Query {
    /// `line` comes without its end. `None` is a line without two numbers.
    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        let (ours, theirs) = str::from_utf8(line).ok()?.split_once(',')?;
        let (ours, theirs) = (number(ours)?, number(theirs)?);
        Some(match (u16::try_from(ours), u16::try_from(theirs)) {
            (Ok(ours @ 1..), Ok(theirs @ 1..)) => Self::About(Ports { ours, theirs }),
            _ => Self::InvalidPort(ours, theirs),
        })
    }

    /// The whole line that answers this query.
    pub(crate) fn answer(self, reply: &Reply) -> String {
        match self {
            Self::About(ports) => format!("{ports}:{reply}\r\n"),
            Self::InvalidPort(ours, theirs) => format!("{ours},{theirs}:{reply}\r\n"),
        }
    }
}

/// One to five digits give their value, and any other decimal number gives 0.
fn number(text: &str) -> Option<u32> {
    let text = text.trim_matches(BLANKS);
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if is_digits(text) && text.len() <= 5 {
        return text.parse().ok();
    }
    text.strip_prefix(['-', '+']).unwrap_or(text).splitn(2, '.').all(is_digits).then_some(0)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    User(System, Identifier),
    InvalidPort,
    NoUser,
    HiddenUser,
    UnknownError,
}

impl Reply {
    /// Another server's answer to a query about `ports`, if it is one that can be passed on.
    pub(crate) fn parse(line: &[u8], ports: Ports) -> Option<Self> {
        let mut fields = str::from_utf8(line).ok()?.splitn(4, ':').map(|field| field.trim_matches(BLANKS));
        if Query::parse(fields.next()?.as_bytes())? != Query::About(ports) {
            return None;
        }
        let (kind, detail) = (fields.next()?.to_ascii_uppercase(), fields.next()?.to_ascii_uppercase());
        match (kind.as_str(), detail.as_str(), fields.next()) {
            ("USERID", system, Some(identifier)) => {
                let system = if system.starts_with("UNIX") { System::Unix } else { System::Other };
                Some(Self::User(system, Identifier::new(identifier)?))
            }
            ("ERROR", "NO-USER", None) => Some(Self::NoUser),
            ("ERROR", "HIDDEN-USER", None) => Some(Self::HiddenUser),
            ("ERROR", _, None) => Some(Self::UnknownError),
            _ => None,
        }
    }
}

/// What sort of name an identifier is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum System {
    #[serde(rename = "UNIX", alias = "unix")]
    Unix,
    #[serde(rename = "OTHER", alias = "other")]
    Other,
}

/// Text that cannot alter the line that it is sent in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identifier(String);

impl Identifier {
    /// Nothing is cut or replaced to fit, since the result could be another owner's name.
    pub(crate) fn new(text: &str) -> Option<Self> {
        let fits = (1..=MAX_IDENTIFIER).contains(&text.len()) && text.chars().all(Self::may_hold);
        fits.then(|| Self(text.to_owned()))
    }

    pub(crate) fn may_hold(character: char) -> bool {
        character.is_ascii_graphic() && character != ':'
    }

    /// Whether it is made of POSIX's portable characters for a user name.
    pub(crate) fn is_user_name(&self) -> bool {
        !self.0.starts_with('-') && self.0.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.ours, self.theirs)
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(System::Unix, Identifier(name)) => write!(f, "USERID:UNIX:{name}"),
            Self::User(System::Other, Identifier(name)) => write!(f, "USERID:OTHER:{name}"),
            Self::InvalidPort => f.write_str("ERROR:INVALID-PORT"),
            Self::NoUser => f.write_str("ERROR:NO-USER"),
            Self::HiddenUser => f.write_str("ERROR:HIDDEN-USER"),
            Self::UnknownError => f.write_str("ERROR:UNKNOWN-ERROR"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PORTS: Ports = Ports { ours: 6193, theirs: 23 };

    #[test]
    fn numbers_that_are_no_ports_are_told_from_text() {
        for (line, query) in [
            ("0,1", Some(Query::InvalidPort(0, 1))),
            ("1,65536", Some(Query::InvalidPort(1, 65536))),
            ("-1,80", Some(Query::InvalidPort(0, 80))),
            ("+1,80", Some(Query::InvalidPort(0, 80))),
            ("80,1.5", Some(Query::InvalidPort(80, 0))),
            ("000080,4294967376", Some(Query::InvalidPort(0, 0))),
            ("", None),
            ("80", None),
            ("80,", None),
            ("8 0,80", None),
            ("1,2,3", None),
            ("ssh,80", None),
            ("٨٠,80", None),
        ] {
            assert_eq!(Query::parse(line.as_bytes()), query, "{line:?}");
        }
    }

    #[test]
    fn another_servers_answer_is_tidied_or_refused() {
        for (line, passed_on) in [
            ("6193, 23 : USERID : UNIX : stjohns", Some("USERID:UNIX:stjohns")),
            ("6193,23:userid:unix,UTF-8:a", Some("USERID:UNIX:a")),
            ("6193,23:USERID:WIN32:a", Some("USERID:OTHER:a")),
            ("6193,23:ERROR:HIDDEN-USER", Some("ERROR:HIDDEN-USER")),
            ("6193,23 : ERROR : NO-USER", Some("ERROR:NO-USER")),
            ("6193,23:ERROR:X-BUSY", Some("ERROR:UNKNOWN-ERROR")),
            ("23,6193:USERID:UNIX:a", None),
            ("6193,23:USERID:UNIX:", None),
            ("6193,23:USERID:UNIX:a:root", None),
            ("6193,23:USERID:UNIX:a\rb", None),
            ("6193,23:USERID:UNIX", None),
        ] {
            let reply = Reply::parse(line.as_bytes(), PORTS).map(|reply| reply.to_string());
            assert_eq!(reply.as_deref(), passed_on, "{line:?}");
        }
    }

    fn is_one_sound_line(line: &str) -> bool {
        let grammar = r"^\d{1,5},\d{1,5}:(ERROR:[A-Z-]+|USERID:(UNIX|OTHER):[!-9;-~]+)\r\n$";
        line.len() < 128 && regex_lite::Regex::new(grammar).unwrap().is_match(line)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1413),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn blanks_around_the_ports_change_nothing(
            ours in 1..=u16::MAX,
            theirs in 1..=u16::MAX,
            [a, b, c, d] in prop::array::uniform4("[ \t]{0,3}"),
        ) {
            let line = format!("{a}{ours}{b},{c}{theirs}{d}");
            prop_assert_eq!(Query::parse(line.as_bytes()), Some(Query::About(Ports { ours, theirs })));
        }

        #[test]
        fn any_query_gets_a_sound_line_or_none(
            line in prop_oneof![
                any::<Vec<u8>>(),
                "[-+ ]?[0-9]{0,12}[.:\r]?[0-9]?,[-+ ]?[0-9]{0,7}[.,a]?".prop_map(String::into_bytes),
            ],
        ) {
            if let Some(query) = Query::parse(&line) {
                prop_assert!(is_one_sound_line(&query.answer(&Reply::InvalidPort)));
            }
        }

        #[test]
        fn no_identifier_alters_the_line(name in "[a-z]{0,110}|[a-c:\r\n\0 é]{0,4}") {
            let longest = Ports { ours: u16::MAX, theirs: u16::MAX };
            let line = format!("{longest}:USERID:OTHER:{name}");
            if let Some(reply) = Reply::parse(line.as_bytes(), longest) {
                prop_assert!(is_one_sound_line(&Query::About(longest).answer(&reply)));
            }
        }
    }
}
