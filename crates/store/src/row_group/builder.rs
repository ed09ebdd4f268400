//! Makes columns of rows.

use podwire_model::Value;

use crate::chunk::{Chunk, Numbers, Texts};
use crate::dictionary::Interner;
use crate::row::{Row, Stored, number_of};

pub(crate) struct Builder {
    pub(crate) rows: usize,
    /// All by [`Stored::place`]. A column ends with its last value that is not null.
    numbers: Vec<Numbers>,
    codes: Vec<Vec<u32>>,
    interners: Vec<Interner>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        fn places<T: Default>() -> Vec<T> {
            (0..Stored::PLACES).map(|_| T::default()).collect()
        }
        Self { rows: 0, numbers: places(), codes: places(), interners: places() }
    }

    pub(crate) fn push(&mut self, row: &Row) {
        Stored::each(
            #[inline(always)]
            |column| self.put(column, row),
        );
        self.rows += 1;
    }

    /// Sets a column of the row that is being added, as do the next two.
    #[inline(always)]
    pub(crate) fn put(&mut self, column: Stored, row: &Row) {
        let value = column.get(row);
        if let Some(number) = number_of(&value) {
            self.put_number(column, number);
        } else if !matches!(value, Value::Null | Value::Flag(false)) {
            let code = self.interners[column.place()].code(&value);
            self.put_code(column, code);
        }
    }

    #[inline]
    pub(crate) fn put_number(&mut self, column: Stored, number: i64) {
        self.numbers[column.place()].put(self.rows, number);
    }

    #[inline]
    pub(crate) fn put_code(&mut self, column: Stored, code: u32) {
        if code != 0 {
            let codes = &mut self.codes[column.place()];
            codes.resize(self.rows, 0);
            codes.push(code);
        }
    }

    #[inline]
    pub(crate) fn code_of(&mut self, column: Stored, text: &[u8]) -> u32 {
        self.interners[column.place()].text(text)
    }

    /// By [`Stored::place`], with `None` for a column of nulls.
    pub(crate) fn finish(mut self) -> Vec<Option<Chunk>> {
        let mut chunks: Vec<_> = (0..Stored::PLACES).map(|_| None).collect();
        for column in Stored::all() {
            let place = column.place();
            let (numbers, mut codes) =
                (std::mem::take(&mut self.numbers[place]), std::mem::take(&mut self.codes[place]));
            if !numbers.values.is_empty() {
                chunks[place] = Some(Chunk::Numbers(numbers));
            } else if !codes.is_empty() {
                codes.resize(self.rows, 0);
                let dictionary = std::mem::take(&mut self.interners[place].dictionary);
                chunks[place] = Some(Chunk::Texts(Texts::of_codes(column.value_type(), dictionary, codes)));
            }
        }
        chunks
    }
}
