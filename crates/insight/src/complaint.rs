//! One verdict for all the lines of a complaint. `docs/complaints.md` has the rules.

mod activity;
mod reply;
mod suspect;

use std::cmp::Reverse;
use std::collections::HashMap;

use podwire_model::{Answer, Question, Verdict, Window};
use serde::Serialize;

pub use self::activity::Activity;
pub use self::reply::Quotes;
use self::suspect::Key;
pub use self::suspect::Suspect;

/// Further owners count as unnamed.
const MAX_SUSPECTS: usize = 20_000;
const MAX_LISTED: usize = 10;
/// The evidence is strong if at least this many others would have had to share the lines.
const CONSPIRACY: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Finding {
    /// Every line is `exact`, for one workload.
    Exact,
    /// One workload alone fits every line that has a match.
    Likely,
    /// None fits them all.
    Several,
    Ambiguous,
    None,
    NotRecorded,
}

impl From<Finding> for &str {
    fn from(finding: Finding) -> Self {
        ["exact", "likely", "several", "ambiguous", "none", "not-recorded"][finding as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Strength {
    Strong,
    Weak,
}

impl From<Strength> for &str {
    fn from(strength: Strength) -> Self {
        ["strong", "weak"][strength as usize]
    }
}

/// All are numbers of lines.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Lines {
    pub lines: u64,
    pub matched: u64,
    pub none: u64,
    pub not_recorded: u64,
    pub unread: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Judgement {
    pub verdict: Finding,
    pub summary: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strength: Option<Strength>,
    /// Why a verdict of `likely` is as strong as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    #[serde(flatten)]
    pub lines: Lines,
    /// Those that fit the most lines first.
    pub owners: Vec<Suspect>,
    pub owners_omitted: usize,
}

/// Takes the answers one by one.
#[derive(Debug, Default)]
pub struct Tally {
    lines: Lines,
    /// Matched lines that an owner with no name, or one in a gap, may fit too.
    open: u64,
    suspects: HashMap<Key, Suspect>,
}

impl Tally {
    pub fn add_unread(&mut self) {
        self.lines.lines += 1;
        self.lines.unread += 1;
    }

    pub fn add(&mut self, question: &Question, answer: &Answer) {
        self.lines.lines += 1;
        match answer.answer {
            Verdict::None => return self.lines.none += 1,
            Verdict::NotRecorded => return self.lines.not_recorded += 1,
            Verdict::Exact | Verdict::Ambiguous => self.lines.matched += 1,
        }
        let mut is_open = !answer.gaps.is_empty() || answer.matches.len() >= Answer::MAX_OWNERS;
        for (place, record) in answer.matches.iter().enumerate().filter(|(_, record)| !answer.is_hop(record))
        {
            let has_room = |key: &Key| self.suspects.len() < MAX_SUSPECTS || self.suspects.contains_key(key);
            let Some(key) = Key::of(record).filter(has_room) else {
                is_open = true;
                continue;
            };
            let suspect = self.suspects.entry(key).or_insert_with(|| Suspect::new(record));
            suspect.note(
                self.lines.lines,
                question,
                record,
                answer.answer == Verdict::Exact && !answer.is_candidate(place),
            );
        }
        self.open += u64::from(is_open && answer.answer != Verdict::Exact);
    }

    pub fn judge(self) -> Judgement {
        let (Lines { lines, matched, none, .. }, open) = (self.lines, self.open);
        let mut owners = Vec::from_iter(self.suspects.into_values());
        owners.sort_by_cached_key(|it| (Reverse((it.fits, it.exact, it.began)), it.matches, it.name.clone()));
        let [(fits, exact), (next, _)] =
            [0, 1].map(|rank| owners.get(rank).map_or((0, 0), |it| (it.fits, it.exact)));
        // The most lines that any one other owner could account for.
        let rival = (next + open).min(matched - exact);
        let verdict = match () {
            () if matched == 0 && none == lines => Finding::None,
            () if matched == 0 => Finding::NotRecorded,
            () if exact == lines => Finding::Exact,
            () if fits == matched && rival < matched && matched > none && (matched > 1 || exact > 0) => {
                Finding::Likely
            }
            () if fits + open < matched => Finding::Several,
            () => Finding::Ambiguous,
        };
        let is_strong = matched * 2 > lines && (exact == matched || matched >= CONSPIRACY * rival.max(1));
        let strength =
            (verdict == Finding::Likely).then_some(if is_strong { Strength::Strong } else { Strength::Weak });
        let evidence = strength.map(|_| match (exact, rival) {
            (0, 0) => "it is only a candidate for each, and there is no other".to_owned(),
            (0, _) => format!("no other owner can fit more than {rival} of them, so at least {} would have had to share them", matched.div_ceil(rival)),
            (_, 0) => format!("{exact} of them can be no other owner's, and no other fits the rest"),
_ => format!("{exact} of them can be no other owner's, but another may fit {rival}"),
        });
        let summary = summary(verdict, self.lines, &owners);
        let owners_omitted = owners.split_off(owners.len().min(MAX_LISTED)).len();
        Judgement { verdict, summary, strength, evidence, lines: self.lines, owners, owners_omitted }
    }
}

impl Judgement {
    /// The one owner that the verdict names.
    pub fn culprit(&self) -> Option<&Suspect> {
        self.owners.first().filter(|_| matches!(self.verdict, Finding::Exact | Finding::Likely))
    }
}

fn summary(
    verdict: Finding,
    Lines { lines, matched, none, not_recorded, unread }: Lines,
    owners: &[Suspect],
) -> String {
    let first = owners.first().map_or("", |it| &it.name);
    let share = match matched {
        1 if lines == 1 => "the line".to_owned(),
        _ if matched == lines => format!("all {lines} lines"),
        _ => format!("{matched} of {lines} lines"),
    };
    let headline = match (verdict, owners.iter().filter(|it| it.fits == matched).count()) {
        (Finding::Exact, _) => format!("{share} {} {first}", if lines == 1 { "is" } else { "are" }),
        (Finding::Likely, _) => format!("only {first} fits {share}"),
        (Finding::Several, _) => format!("{share} match, and no one owner fits them all"),
        (Finding::Ambiguous, 0) => format!("no named owner fits {share}, but one that was not recorded may"),
        (Finding::Ambiguous, 1) => format!("{first} fits {share}, but that does not rule out another owner"),
        (Finding::Ambiguous, count) => format!("{count} owners fit {share}"),
        (Finding::None | Finding::NotRecorded, _) => "no line matches".to_owned(),
    };
    let rest = [(none, "with no match"), (not_recorded, "not recorded"), (unread, "not read")];
    let rest = rest.into_iter().filter(|(count, _)| *count > 0 && verdict != Finding::None);
    rest.fold(headline, |text, (count, what)| format!("{text}; {count} {what}"))
}

/// The least window that holds both.
fn joined(one: Option<Window>, other: Window) -> Window {
    one.map_or(other, |one| Window { since: one.since.min(other.since), until: one.until.max(other.until) })
}
