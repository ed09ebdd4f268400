//! The latest record of an owner.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use podwire_model::{Identity, Record, Timestamp};
use rusqlite::Connection as Db;

use crate::bucket::ALL_TIME;
use crate::error::{Error, malformed};
use crate::names::Lookup;
use crate::packed::{self, read::Pick};
use crate::snapshot::{Pulse, Search};
use crate::survey::Survey;
use crate::view::View;

/// Past this, the verdicts on identities are forgotten and asked for again.
const MAX_JUDGED: usize = 14_000;

pub(crate) fn find(
    survey: &mut Survey,
    wanted: &mut dyn FnMut(&Identity) -> bool,
    pulse: Pulse,
) -> Result<Option<Record>, Error> {
    let mut judge = Judge { wanted, judged: HashMap::new() };
    for number in survey.cards.clone().into_keys().rev() {
        pulse()?;
        let with_live = !survey.cards.contains_key(&(number + 1));
        let found = survey.read(number, |view| {
            let parties = view.read(|db, names| judge.parties(db, names))?;
            if parties.is_empty() { Ok(None) } else { latest_in(view, &parties, with_live, pulse) }
        })?;
        if let Some(record) = found.flatten() {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

struct Judge<'a> {
    wanted: &'a mut dyn FnMut(&Identity) -> bool,
    /// By their stored text, which most slices share.
    judged: HashMap<Arc<str>, bool>,
}

impl Judge<'_> {
    /// The numbers of a slice's wanted parties.
    fn parties(&mut self, db: &Db, names: &mut Lookup) -> rusqlite::Result<Vec<i64>> {
        let mut select = db.prepare("SELECT id, identity FROM parties")?;
        let all = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut parties = Vec::new();
        for (party, identity) in all.collect::<rusqlite::Result<Vec<(i64, i64)>>>()? {
            let text = names.text(db, identity)?;
            if !self.judged.contains_key(&text) {
                if self.judged.len() >= MAX_JUDGED {
                    self.judged.clear();
                }
                let identity = serde_json::from_str(&text).map_err(|_| malformed("identity"))?;
                self.judged.insert(text.clone(), (self.wanted)(&identity));
            }
            parties.extend(self.judged[&text].then_some(party));
        }
        Ok(parties)
    }
}

fn latest_in(
    view: &mut View,
    parties: &[i64],
    with_live: bool,
    pulse: Pulse,
) -> Result<Option<Record>, Error> {
    let mut latest: Option<Record> = None;
    let mut offer = |record: &Record| {
        let rank = |record: &Record| (record.end.unwrap_or(Timestamp::MAX), record.start);
        if latest.as_ref().is_none_or(|latest| rank(latest) <= rank(record)) {
            latest = Some(record.clone());
        }
    };
    let search = Search::new(ALL_TIME, pulse);
    if view.is_packed() {
        let owners = view.read(|db, names| {
            parties
                .iter()
                .map(|party| Ok(names.party(db, *party)?.identity))
                .collect::<rusqlite::Result<Vec<_>>>()
        })?;
        for tenant in owners.iter().map(|owner| packed::tenant(owner)).collect::<BTreeSet<_>>() {
            view.blocks(search, Pick { tenant: Some(&tenant), ..Pick::FINAL }, &mut |row| {
                if owners.contains(&row.record.owner.identity) {
                    offer(&row.record);
                }
                Ok(())
            })?;
        }
    } else {
        let numbers: Vec<String> = parties.iter().map(i64::to_string).collect();
        let search = Search { condition: &format!("owner IN ({})", numbers.join(",")), ..search };
        let snapshot = view.snapshot(search, with_live)?;
        view.sealed(&snapshot, search, &mut |row| {
            if row.is_final {
                offer(&row.record);
            }
            Ok(())
        })?;
        snapshot.live.iter().for_each(|connection| offer(&connection.record));
    }
    Ok(latest)
}
