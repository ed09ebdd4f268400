//! The rows of several row groups, in the order in which they were sealed.

use crate::dictionary::Names;
use crate::error::Error;
use crate::row::{Row, Stored};
use crate::row_group::{Bounds, GroupRef, RowGroup, RowReader};

/// Chooses rows of a group, by their places in it.
type Pick<'a> = &'a mut dyn FnMut(&RowGroup, &mut Names) -> Result<Vec<u32>, Error>;

/// A group is read only once its turn has come. After an error it is left out, and the others go on.
pub(crate) struct InOrder {
    /// With their first numbers, the next one last.
    waiting: Vec<(i64, GroupRef)>,
    active: Vec<Active>,
    /// Those of the group that the latest call was at.
    pub(crate) bounds: Bounds,
}

/// Its group has only the rows that were picked, in order.
struct Active {
    reader: RowReader,
    next: usize,
    /// The number of that row.
    seq: Option<i64>,
}

impl InOrder {
    pub(crate) fn new(groups: impl Iterator<Item = GroupRef>) -> Self {
        let first = |group: &GroupRef| group.source.first_seq(group.index).unwrap_or(group.bounds.first_seq);
        let mut waiting: Vec<_> = groups.map(|group| (first(&group), group)).collect();
        waiting.sort_by_key(|(first, _)| *first);
        waiting.reverse();
        Self { waiting, active: Vec::new(), bounds: Bounds::EMPTY }
    }

    pub(crate) fn next_row(&mut self, names: &mut Names) -> Result<Option<&Row>, Error> {
        self.next(names, i64::MAX, &mut |group, _| Ok((0..group.rows as u32).collect()))
    }

    /// The next of the rows that `pick` has chosen of each group, unless its number is above `last`.
    pub(crate) fn next(&mut self, names: &mut Names, last: i64, pick: Pick) -> Result<Option<&Row>, Error> {
        self.active.retain(|active| active.seq.is_some());
        let next = loop {
            let heads = self.active.iter().enumerate().filter_map(|(nth, active)| Some((active.seq?, nth)));
            let next = heads.min().filter(|(seq, _)| *seq <= last);
            let until = next.map_or(last, |(seq, _)| seq);
            let Some((_, group)) = self.waiting.pop_if(|(first, _)| *first <= until) else { break next };
            self.bounds = group.bounds;
            let mut group = group.open()?;
            let mut rows = pick(&group, names)?;
            if !rows.is_empty() {
                let seq = group.numbers(Stored::Seq)?;
                rows.sort_by_cached_key(|row| seq.get(*row as usize));
                group.take(&rows)?;
                let seq = group.numbers(Stored::Seq)?.get(0);
                self.active.push(Active { reader: RowReader::new(group), next: 0, seq });
            }
        };
        let Some(Active { reader, next, seq }) = next.and_then(|(_, nth)| self.active.get_mut(nth)) else {
            return Ok(None);
        };
        self.bounds = reader.group.at.bounds;
        *next += 1;
        *seq = reader.group.numbers(Stored::Seq)?.get(*next);
        reader.row(*next - 1, names).map(Some)
    }
}
