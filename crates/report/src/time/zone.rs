//! Time zones: by name, by offset and by abbreviation.

use std::str::FromStr;

use jiff::ZonedDateTime;
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use podwire_model::Timestamp;

/// Abbreviations with one meaning in common use, and their minutes east of UTC.
#[rustfmt::skip]
const ABBREVIATIONS: [(&str, i32); 38] = [
    ("z", 0), ("ut", 0), ("utc", 0), ("gmt", 0), ("wet", 0), ("west", 60), ("cet", 60), ("cest", 120),
    ("mez", 60), ("mesz", 120), ("eet", 120), ("eest", 180), ("msk", 180), ("wat", 60), ("cat", 120),
    ("sast", 120), ("eat", 180), ("pkt", 300), ("hkt", 480), ("sgt", 480), ("jst", 540), ("kst", 540),
    ("awst", 480), ("acst", 570), ("acdt", 630), ("aest", 600), ("aedt", 660), ("nzst", 720), ("nzdt", 780),
    ("est", -300), ("edt", -240), ("mst", -420), ("mdt", -360), ("pst", -480), ("pdt", -420),
    ("akst", -540), ("akdt", -480), ("hst", -600),
];

const AMBIGUOUS: [(&str, &str); 7] = [
    ("ist", "India (+05:30), Israel (+02:00) or Ireland (+01:00)"),
    ("cst", "North America (-06:00), China (+08:00) or Cuba (-05:00)"),
    ("cdt", "North America (-05:00) or Cuba (-04:00)"),
    ("bst", "Britain (+01:00) or Bangladesh (+06:00)"),
    ("ast", "the Atlantic (-04:00) or Arabia (+03:00)"),
    ("gst", "the Gulf (+04:00) or South Georgia (-02:00)"),
    ("sst", "Samoa (-11:00) or Singapore (+08:00)"),
];

#[derive(Clone, Debug)]
pub struct Zone {
    pub(super) rules: TimeZone,
    /// Nobody chose it: it is this machine's.
    pub is_local: bool,
}

impl Zone {
    pub fn local() -> Self {
        let from_variable = || named(std::env::var("TZ").ok()?.trim_start_matches(':'));
        Self {
            rules: TimeZone::try_system().ok().or_else(from_variable).unwrap_or(TimeZone::UTC),
            is_local: true,
        }
    }

    pub fn unchosen(self) -> Self {
        Self { is_local: true, ..self }
    }

    pub(super) fn of(rules: TimeZone) -> Self {
        Self { rules, is_local: false }
    }

    /// Its IANA name, or else its offset at that time, as `--tz` takes them.
    pub fn name(&self, time: Timestamp) -> String {
        match (self.rules.iana_name(), self.at(time)) {
            (Some(name), _) => name.to_owned(),
            (None, time) if time.offset() == Offset::UTC => "UTC".to_owned(),
            (None, time) => time.strftime("UTC%:z").to_string(),
        }
    }

    pub(super) fn at(&self, time: Timestamp) -> ZonedDateTime {
        jiff::Timestamp::from(time).to_zoned_datetime(self.rules.clone())
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = typed.trim().to_ascii_lowercase();
        if let Some((name, places)) = AMBIGUOUS.iter().find(|(name, _)| *name == text) {
            let name = name.to_uppercase();
            return Err(format!(
                "{name} may be {places}; write the offset, or give --tz the zone's IANA name"
            ));
        }
        let rules =
            abbreviated(&text).or_else(|| offset(&text)).map(TimeZone::fixed).or_else(|| named(&text));
        let typed: String = typed.chars().take(80).collect();
        rules
            .map(Self::of)
            .ok_or_else(|| format!("{typed:?} is not a zone such as Europe/Berlin, UTC or +01:00"))
    }
}

pub(crate) fn is_abbreviation(word: &str) -> bool {
    abbreviated(word).is_some() || AMBIGUOUS.iter().any(|(name, _)| *name == word)
}

/// The machine's own rules may be newer than the copy in the binary.
fn named(name: &str) -> Option<TimeZone> {
    let rules = TimeZone::get(name).or_else(|_| TimeZoneDatabase::bundled().get(name));
    rules.ok().filter(|rules| !rules.is_unknown())
}

fn abbreviated(text: &str) -> Option<Offset> {
    let (_, minutes) = ABBREVIATIONS.iter().find(|(name, _)| *name == text)?;
    Offset::from_seconds(minutes * 60).ok()
}

/// `+01:00`, `+0100`, `+1` or `gmt+1`. Plus is east, as people mean it, and not west, as in POSIX's `TZ`.
fn offset(text: &str) -> Option<Offset> {
    let text = ["utc", "gmt"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text).trim();
    let (sign, digits) = text.split_at_checked(1).filter(|(sign, _)| matches!(*sign, "+" | "-"))?;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let seconds = (hours <= 14 && minutes < 60).then(|| i32::from(hours) * 3600 + i32::from(minutes) * 60)?;
    Offset::from_seconds(if sign == "-" { -seconds } else { seconds }).ok()
}
