//! One column of one row group, in memory: numbers, or codes with their dictionary.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::iter::repeat_n;
use std::net::IpAddr;
use std::ops::Range;

use podwire_model::{Type, Value};

use crate::buffers;
use crate::dictionary::{Dictionary, Names, address};
use crate::error::Malformed;

const FEW_ROWS: usize = 1024;

pub(crate) enum Chunk {
    Numbers(Numbers),
    Texts(Texts),
}

impl Chunk {
    /// Whether `rows` all have one value.
    #[inline]
    pub(crate) fn is_constant_in(&self, rows: &Range<usize>) -> bool {
        fn is_constant<T: PartialEq>(all: &[T], rows: &Range<usize>) -> bool {
            rows.start >= all.len()
                || all.get(rows.clone()).is_some_and(|some| some.iter().all(|it| *it == some[0]))
        }
        match self {
            Self::Numbers(numbers) => {
                is_constant(&numbers.values, rows) && is_constant(&numbers.levels, rows)
            }
            Self::Texts(texts) => texts.is_constant() || is_constant(texts.codes(), rows),
        }
    }

    /// Keeps only `rows`, in that order.
    pub(crate) fn take(&mut self, rows: &[u32]) {
        fn taken<T: Copy + Default + buffers::Item>(all: &[T], rows: &[u32]) -> Vec<T> {
            let rows = if all.is_empty() { &[] } else { rows };
            let mut taken = buffers::take(rows.len());
            taken.extend(rows.iter().map(|row| all.get(*row as usize).copied().unwrap_or_default()));
            taken
        }
        match self {
            Self::Numbers(numbers) => {
                let Numbers { values, levels } = numbers;
                if levels.is_empty()
                    && !values.is_empty()
                    && rows.iter().any(|row| *row as usize >= values.len())
                {
                    *levels = vec![1; values.len()];
                }
                *numbers = Numbers { values: taken(values, rows), levels: taken(levels, rows) };
            }
            Self::Texts(texts) if texts.is_constant() => {
                texts.runs = vec![Run { end: rows.len() as u32, code: texts.code(0) }].into();
                texts.codes.take();
            }
            Self::Texts(texts) => {
                let mut codes = buffers::take(rows.len());
                // For few rows, it is quicker to search the runs than to expand them.
                if rows.len() > FEW_ROWS {
                    texts.codes();
                }
                codes.extend(rows.iter().map(|row| texts.code(*row as usize)));
                buffers::give_back(
                    std::mem::replace(&mut texts.codes, codes.into()).take().unwrap_or_default(),
                );
                texts.runs.take();
            }
        }
    }
}

/// The default has no values at all.
#[derive(Default)]
pub(crate) struct Numbers {
    /// One for each row, with zero for null. It may end early, and the rest are null.
    pub(crate) values: Vec<i64>,
    /// Parquet's definition levels: 1 for each value that is not null. Empty if none is.
    pub(crate) levels: Vec<i16>,
}

impl Drop for Numbers {
    fn drop(&mut self) {
        buffers::give_back(std::mem::take(&mut self.values));
        buffers::give_back(std::mem::take(&mut self.levels));
    }
}

impl Drop for Texts {
    fn drop(&mut self) {
        buffers::give_back(self.codes.take().unwrap_or_default());
    }
}

impl Numbers {
    #[inline]
    pub(crate) fn get(&self, row: usize) -> Option<i64> {
        self.values.get(row).copied().filter(|_| self.levels.get(row) != Some(&0))
    }

    /// Sets a row after all that have been set.
    #[inline]
    pub(crate) fn put(&mut self, row: usize, value: i64) {
        if self.values.len() < row {
            self.levels.resize(self.values.len(), 1);
            self.levels.resize(row, 0);
            self.values.resize(row, 0);
        }
        self.values.push(value);
        if !self.levels.is_empty() {
            self.levels.push(1);
        }
    }
}

/// Rows that have one code, up to the row before `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) end: u32,
    pub(crate) code: u32,
}

pub(crate) fn extend_runs(runs: &mut Vec<Run>, code: u32, rows: usize) {
    let end = runs.last().map_or(0, |last| last.end) + rows as u32;
    match runs.last_mut() {
        Some(last) if last.code == code => last.end = end,
        _ if rows > 0 => runs.push(Run { end, code }),
        _ => {}
    }
}

#[inline]
pub(crate) fn runs_of(codes: impl Iterator<Item = u32>) -> Vec<Run> {
    let (mut runs, mut open) = (Vec::new(), Run { end: 0, code: 0 });
    for code in codes {
        if code != open.code && open.end > 0 {
            runs.push(open);
        }
        open = Run { end: open.end + 1, code };
    }
    runs.extend(Some(open).filter(|run| run.end > 0));
    runs
}

/// The codes are given in one form, and the other is made when it is needed. None is above the dictionary's.
pub(crate) struct Texts {
    pub(crate) dictionary: Dictionary,
    value_type: Type,
    runs: OnceCell<Vec<Run>>,
    codes: OnceCell<Vec<u32>>,
    /// What has been parsed, by code. Addresses can be many, and take less room so.
    values: OnceCell<Vec<OnceCell<Value<'static>>>>,
    addresses: OnceCell<Vec<Cell<Option<IpAddr>>>>,
}

impl Texts {
    pub(crate) fn of_runs(value_type: Type, dictionary: Dictionary, runs: Vec<Run>) -> Self {
        Self::new(value_type, dictionary, runs.into(), OnceCell::new())
    }

    pub(crate) fn of_codes(value_type: Type, dictionary: Dictionary, codes: Vec<u32>) -> Self {
        Self::new(value_type, dictionary, OnceCell::new(), codes.into())
    }

    pub(crate) fn nulls(value_type: Type, rows: usize) -> Self {
        Self::of_runs(value_type, Dictionary::default(), vec![Run { end: rows as u32, code: 0 }])
    }

    fn new(
        value_type: Type,
        dictionary: Dictionary,
        runs: OnceCell<Vec<Run>>,
        codes: OnceCell<Vec<u32>>,
    ) -> Self {
        let (values, addresses) = Default::default();
        Self { dictionary, value_type, runs, codes, values, addresses }
    }

    pub(crate) fn last_code(&self) -> u32 {
        if self.value_type == Type::Flag { 1 } else { self.dictionary.len() }
    }

    pub(crate) fn runs(&self) -> &[Run] {
        self.runs.get_or_init(|| self.runs_by(|code| code))
    }

    /// The runs of rows whose codes are of one `class`.
    pub(crate) fn runs_by(&self, class: impl Fn(u32) -> u32) -> Vec<Run> {
        let Some(fine) = self.runs.get() else {
            return runs_of(self.codes.get().into_iter().flatten().map(|code| class(*code)));
        };
        let mut runs: Vec<_> = fine.iter().map(|run| Run { code: class(run.code), ..*run }).collect();
        runs.dedup_by(|next, kept| (next.code == kept.code).then(|| kept.end = next.end).is_some());
        runs
    }

    pub(crate) fn codes(&self) -> &[u32] {
        self.codes.get_or_init(|| {
            let mut codes = buffers::take(self.runs().last().map_or(0, |run| run.end as usize));
            self.runs()
                .iter()
                .for_each(|run| codes.extend(repeat_n(run.code, run.end as usize - codes.len())));
            codes
        })
    }

    #[inline]
    pub(crate) fn code(&self, row: usize) -> u32 {
        if let Some(codes) = self.codes.get() {
            return codes.get(row).copied().unwrap_or(0);
        }
        let runs = self.runs();
        runs.get(runs.partition_point(|run| run.end as usize <= row)).map_or(0, |run| run.code)
    }

    pub(crate) fn rows_where(&self, mut holds: impl FnMut(u32) -> bool) -> Vec<u32> {
        let starts = [0].into_iter().chain(self.runs().iter().map(|run| run.end));
        self.runs()
            .iter()
            .zip(starts)
            .filter(|(run, _)| holds(run.code))
            .flat_map(|(run, start)| start..run.end)
            .collect()
    }

    /// Whether it is known at no cost that all rows have one code.
    pub(crate) fn is_constant(&self) -> bool {
        self.runs.get().is_some_and(|runs| runs.len() == 1)
    }

    #[inline]
    pub(crate) fn address(&self, code: u32) -> Result<Option<IpAddr>, Malformed> {
        let known = &self.addresses.get_or_init(|| vec![Cell::new(None); self.dictionary.len() as usize + 1])
            [code as usize];
        if known.get().is_none() {
            known.set(self.dictionary.get(code).map(address).transpose()?);
        }
        Ok(known.get())
    }

    #[inline]
    pub(crate) fn value(&self, code: u32, names: &mut Names) -> Result<Cow<'_, Value<'static>>, Malformed> {
        let text = match (self.value_type, self.dictionary.get(code)) {
            (Type::Flag, _) => return Ok(Cow::Owned(Value::Flag(code != 0))),
            (_, None) => return Ok(Cow::Owned(Value::Null)),
            (Type::Address, _) => {
                return Ok(Cow::Owned(self.address(code)?.map_or(Value::Null, Value::Address)));
            }
            (_, Some(text)) => text,
        };
        let values = self.values.get_or_init(|| vec![OnceCell::new(); self.dictionary.len() as usize + 1]);
        let cell = &values[code as usize];
        match cell.get() {
            Some(value) => Ok(Cow::Borrowed(value)),
            None => names.parse(self.value_type, text).map(|value| Cow::Borrowed(cell.get_or_init(|| value))),
        }
    }
}
