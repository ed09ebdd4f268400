//! The latest record of an owner.

use foldhash::HashMap;
use podwire_model::{Column, Identity, Record, Timestamp, Value};

use crate::bucket::ALL_TIME;
use crate::dictionary::Names;
use crate::error::Error;
use crate::row::Stored;
use crate::row_group::{RowGroup, RowReader};
use crate::snapshot::{CancelCheck, Snapshot};

/// Past this, the verdicts on owners are forgotten and asked for again.
const MAX_JUDGED: usize = 14_000;

pub(crate) fn find(
    snapshot: &mut Snapshot,
    wanted: &mut dyn FnMut(&Identity) -> bool,
    check: CancelCheck,
) -> Result<Option<Record>, Error> {
    let mut search = Search { wanted, judged: HashMap::default(), names: Names::default(), latest: None };
    for number in snapshot.touching(ALL_TIME).into_iter().rev() {
        let Some(slice) = snapshot.open(number)? else { continue };
        for group in snapshot.groups(&slice, ALL_TIME) {
            check()?;
            snapshot.catalog.read(&group, |group| search.look_in(group))?;
        }
        if let Some((_, record)) = search.latest {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

struct Search<'a> {
    wanted: &'a mut dyn FnMut(&Identity) -> bool,
    judged: HashMap<u32, bool>,
    names: Names,
    /// With its end, its start and its row's number.
    latest: Option<((Timestamp, Timestamp, i64), Record)>,
}

impl Search<'_> {
    fn look_in(&mut self, group: RowGroup) -> Result<(), Error> {
        let (owners, mut is_wanted) = (group.texts(Stored::Record(Column::Owner))?, vec![false]);
        for code in 1..=owners.last_code() {
            if self.judged.len() >= MAX_JUDGED {
                self.judged.clear();
            }
            let number = self.names.number(owners.dictionary.get(code).unwrap_or_default());
            if !self.judged.contains_key(&number) {
                let owner = group.checked(owners.value(code, &mut self.names))?;
                self.judged
                    .insert(number, matches!(&*owner, Value::Party(it) if (self.wanted)(&it.identity)));
            }
            is_wanted.push(self.judged[&number]);
        }
        let rows = owners.rows_where(|code| is_wanted[code as usize]);
        let mut reader = RowReader::new(group);
        for index in rows {
            let row = reader.row(index as usize, &mut self.names)?;
            let rank = (row.record.end.unwrap_or(Timestamp::MAX), row.record.start, row.seq);
            if row.is_final && self.latest.as_ref().is_none_or(|(latest, _)| *latest <= rank) {
                self.latest = Some((rank, row.whole_record().into_owned()));
            }
        }
        Ok(())
    }
}
