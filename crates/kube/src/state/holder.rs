//! Which fact was true at a moment, given that watches lag and break.

use podwire_model::Timestamp;
use smallvec::SmallVec;

use super::coverage::{LAG, LATE, Lookup, Visibility};
use super::facts::{Indexed, Key};
use super::table::{Fact, Table};

pub(crate) enum Held<'a, T> {
    By(&'a Fact<T>),
    Nobody,
    /// Several may have held it, or the watch did not see who did.
    Unsure,
}

type Facts<'a, T> = SmallVec<[&'a Fact<T>; 4]>;

/// The whole time for which one object held a key, through its changes.
struct Tenure {
    from: Timestamp,
    /// When it began to terminate, or else when it ended.
    leaving: Timestamp,
    until: Timestamp,
}

impl Tenure {
    fn of<T: Indexed>(holder: &Fact<T>, facts: &[&Fact<T>]) -> Self {
        let own = || facts.iter().filter(|fact| fact.object == holder.object);
        let until = own().map(|fact| fact.until).fold(holder.until, Timestamp::max);
        Self {
            from: own().map(|fact| fact.from).fold(holder.from, Timestamp::min),
            leaving: own().filter(|it| it.value.is_leaving()).map(|it| it.from).fold(until, Timestamp::min),
            until,
        }
    }

    /// Whether it may have let go by then.
    fn is_in_doubt(&self, asked: &mut Lookup) -> bool {
        asked.is_past(self.leaving - LAG)
    }
}

impl<T: Indexed> Table<T> {
    /// The one object that held a key which only one can hold.
    pub(crate) fn holder(&self, key: Key<'_>, asked: &mut Lookup) -> Held<'_, T> {
        let facts = self.find(key);
        let Some(possible) = self.possible(&facts, asked) else { return Held::Unsure };
        let mut holders = Facts::new();
        for fact in possible {
            match holders.iter_mut().find(|other| other.object == fact.object) {
                Some(version) if asked.is_past(fact.from) => *version = fact,
                Some(_) => {}
                None => holders.push(fact),
            }
        }
        match holders[..] {
            [] => Held::Nobody,
            [only] => {
                let tenure = Tenure::of(only, &facts);
                if tenure.is_in_doubt(asked) {
                    // Its successor's address may be shown late, or may have been forgotten.
                    self.coverage.wait(asked, LATE);
                    if !asked.is_past(self.horizon) {
                        return Held::Unsure;
                    }
                }
                Held::By(only)
            }
            _ => self.among_several(&holders, &facts, asked),
        }
    }

    /// One wins only if the others had begun to leave before it came, or came after it began to.
    fn among_several<'a>(
        &self,
        holders: &[&'a Fact<T>],
        facts: &[&Fact<T>],
        asked: &mut Lookup,
    ) -> Held<'a, T> {
        let tenures: Vec<Tenure> = holders.iter().map(|holder| Tenure::of(holder, facts)).collect();
        let mut settled = Vec::new();
        for (position, tenure) in tenures.iter().enumerate() {
            let (was_shown, in_doubt) = (asked.is_past(tenure.from), tenure.is_in_doubt(asked));
            settled.extend((was_shown && !in_doubt).then_some(position));
        }
        if let [winner] = settled[..] {
            let own = &tenures[winner];
            let mut others =
                tenures.iter().enumerate().filter(|(it, _)| *it != winner).map(|(_, other)| other);
            if others.clone().all(|other| other.from >= own.leaving || other.leaving - LAG <= own.from) {
                asked.is_final &=
                    others.all(|other| other.from >= own.leaving || other.until != Timestamp::MAX);
                return Held::By(holders[winner]);
            }
        }
        self.coverage.wait(asked, LATE);
        Held::Unsure
    }

    /// Those of one key's facts that may have been true. `None` if the watch cannot tell.
    pub(crate) fn possible<'a>(&self, facts: &[&'a Fact<T>], asked: &mut Lookup) -> Option<Facts<'a, T>> {
        let visibility = self.coverage.visibility(asked);
        if let Some(first) = self.coverage.known_since().filter(|first| asked.at < *first) {
            let vouched = facts.iter().filter(|fact| fact.until > first && asked.is_past(fact.vouched));
            let vouched: Facts<'a, T> = vouched.copied().collect();
            if !vouched.is_empty() {
                return Some(vouched);
            }
        }
        let is_remembered = asked.is_past(self.horizon);
        let mut possible = Facts::new();
        for &fact in facts {
            let began = asked.is_past(if is_remembered { fact.earliest } else { fact.from });
            if !asked.is_past(fact.until) && began {
                possible.push(fact);
            }
        }
        let is_sure = match visibility {
            Visibility::Clear => true,
            Visibility::Blind => facts.iter().all(|fact| asked.is_past(fact.until)),
            Visibility::Around(outage) => {
                let mut inside =
                    facts.iter().filter(|it| it.earliest < outage.until && it.until > outage.since);
                inside.all(|fact| {
                    let tenure = Tenure::of(fact, facts);
                    tenure.from <= outage.since && tenure.leaving >= outage.until
                })
            }
        };
        is_sure.then_some(possible)
    }

    /// What an object was like at that moment, or else as near to it as is known.
    pub(crate) fn nearest(&self, key: Key<'_>, asked: &mut Lookup) -> Option<&Fact<T>> {
        let facts = self.find(key);
        facts.iter().rev().find(|fact| asked.is_past(fact.from)).or(facts.first()).copied()
    }
}
