//! Makes rows of a group's columns.

use podwire_model::{Type, Value};

use super::RowGroup;
use crate::chunk::Chunk;
use crate::dictionary::Names;
use crate::error::Error;
use crate::row::{Row, Stored};

/// It sets only what differs from the row before.
pub(crate) struct RowReader {
    pub(crate) group: RowGroup,
    row: Row,
    /// By place, for each column that differs between rows, the code that `row` has. `None` before the first row.
    varying: Option<[Option<u32>; Stored::PLACES]>,
}

impl RowReader {
    pub(crate) fn new(group: RowGroup) -> Self {
        Self { group, row: Row::blank(), varying: None }
    }

    pub(crate) fn row(&mut self, index: usize, names: &mut Names) -> Result<&Row, Error> {
        let (group, row) = (&self.group, &mut self.row);
        let Some(varying) = &mut self.varying else {
            let mut varying = [None; Stored::PLACES];
            for &column in Stored::all() {
                group.copy(column, index, row, names)?;
                varying[column.place()] = match group.chunk(column)? {
                    Chunk::Numbers(numbers) => {
                        (!numbers.values.is_empty() || column.is_derived()).then_some(0)
                    }
                    Chunk::Texts(texts) => (!texts.is_constant()).then(|| texts.code(index)),
                };
            }
            self.varying = Some(varying);
            return Ok(row);
        };
        let set = Stored::try_each(
            #[inline(always)]
            |column| {
                let Some(held) = &mut varying[column.place()] else { return Ok(()) };
                match group.chunks[column.place()].get() {
                    Some(Chunk::Numbers(numbers)) if column.is_numeric() => {
                        column.set(row, &column.value_of(numbers.get(index)))
                    }
                    Some(Chunk::Texts(texts)) if !column.is_numeric() => match texts.code(index) {
                        code if std::mem::replace(held, code) == code => Ok(()),
                        code if column.value_type() == Type::Address => {
                            column.set(row, &texts.address(code)?.map_or(Value::Null, Value::Address))
                        }
                        code => column.set(row, &*texts.value(code, names)?),
                    },
                    _ => Ok(()),
                }
            },
        );
        group.checked(set).map(|()| &*row)
    }
}
