//! Encodes a row group's columns, each in the way that suits its values.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use parquet::basic::{self, Compression, Encoding, LogicalType, Repetition, TimeUnit, ZstdLevel};
use parquet::column::writer::{ColumnCloseResult, get_column_writer, get_typed_column_writer};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::errors::Result;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type as Field};
use podwire_model::Type;

use crate::chunk::{Chunk, Numbers, Texts};
use crate::row::Stored;

/// Packed bits are read several times as fast as compressed ones, so a page is compressed only if that gains much.
const WORTH_COMPRESSING: f64 = 0.75;
/// A dictionary that is smaller is not worth compressing.
const SMALL_DICTIONARY: usize = 512;

pub(super) struct Encoded {
    pub(super) bytes: Bytes,
    pub(super) written: ColumnCloseResult,
    pub(super) is_empty: bool,
}

pub(super) fn schema() -> Result<SchemaDescriptor> {
    let fields = Stored::all().iter().map(|column| {
        let (physical, logical) = match column.value_type() {
            Type::Flag => (basic::Type::BOOLEAN, None),
            Type::Number | Type::Id => (basic::Type::INT64, Some(LogicalType::integer(64, false))),
            Type::Time => (basic::Type::INT64, Some(LogicalType::timestamp(true, TimeUnit::MILLIS))),
            Type::Address | Type::Word | Type::Text => (basic::Type::BYTE_ARRAY, Some(LogicalType::String)),
            Type::Party => (basic::Type::BYTE_ARRAY, Some(LogicalType::Json)),
        };
        let repetition =
            if column.value_type() == Type::Flag { Repetition::REQUIRED } else { Repetition::OPTIONAL };
        let name = column.name();
        let field = Field::primitive_type_builder(&name, physical).with_logical_type(logical);
        field.with_repetition(repetition).build().map(Arc::new)
    });
    let root = Field::group_type_builder("podwire").with_fields(fields.collect::<Result<_>>()?).build()?;
    Ok(SchemaDescriptor::new(root.into()))
}

/// `order` has the rows as the file is to have them.
pub(super) fn column(
    column: Stored,
    field: ColumnDescPtr,
    chunk: Option<&Chunk>,
    order: &[u32],
) -> Result<Encoded> {
    let encoded = match chunk {
        Some(Chunk::Numbers(chunk)) => numbers(field, chunk, order),
        Some(Chunk::Texts(chunk)) => texts(column, field, chunk, order),
        None if column.is_numeric() => numbers(field, &Numbers::default(), order),
        None => texts(column, field, &Texts::nulls(column.value_type(), order.len()), order),
    };
    Ok(Encoded { is_empty: chunk.is_none(), ..encoded? })
}

fn numbers(field: ColumnDescPtr, numbers: &Numbers, order: &[u32]) -> Result<Encoded> {
    let rows = order.iter().map(|row| numbers.get(*row as usize));
    let levels: Vec<i16> = rows.clone().map(|value| value.is_some().into()).collect();
    let values: Vec<i64> = rows.flatten().collect();
    let encode = |way| write::<Int64Type>(field.clone(), way, &values, Some(&levels));
    let deltas = encode(Way::Deltas)?;
    let mut distinct = HashSet::default();
    if values.is_empty()
        || values.iter().any(|value| distinct.insert(*value) && distinct.len() > values.len() / 4)
    {
        return Ok(deltas);
    }
    let coded = encode(Way::dictionary(Type::Number, distinct.len() * size_of::<i64>()))?;
    Ok(if coded.bytes.len() < deltas.bytes.len() { coded } else { deltas })
}

fn texts(column: Stored, field: ColumnDescPtr, texts: &Texts, order: &[u32]) -> Result<Encoded> {
    let codes = order.iter().map(|row| texts.code(*row as usize));
    if column.value_type() == Type::Flag {
        return write::<BoolType>(field, Way::Dictionary, &Vec::from_iter(codes.map(|code| code != 0)), None);
    }
    let dictionary = &texts.dictionary;
    let entries: Vec<_> =
        (0..=dictionary.len()).map(|code| dictionary.get(code).map(ByteArray::from)).collect();
    let levels: Vec<i16> = codes.clone().map(|code| (code != 0).into()).collect();
    let values: Vec<_> = codes.filter_map(|code| entries[code as usize].clone()).collect();
    write::<ByteArrayType>(
        field,
        Way::dictionary(column.value_type(), dictionary.bytes()),
        &values,
        Some(&levels),
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Deltas,
    Dictionary,
    Compressed(Compression),
}

impl Way {
    /// Most queries read the dictionaries of names and counts, so those get the codec that is quick to read. Those of
    /// addresses are the large ones.
    fn dictionary(value_type: Type, bytes: usize) -> Self {
        match value_type {
            _ if bytes < SMALL_DICTIONARY => Self::Dictionary,
            Type::Address => Self::Compressed(Compression::ZSTD(ZstdLevel::default())),
            _ => Self::Compressed(Compression::LZ4_RAW),
        }
    }

    /// A chunk is one page, after its dictionary.
    fn properties(self, has_statistics: bool) -> Arc<WriterProperties> {
        let mut properties = WriterProperties::builder()
            .set_writer_version(WriterVersion::PARQUET_2_0)
            .set_data_page_row_count_limit(usize::MAX)
            .set_data_page_size_limit(usize::MAX)
            .set_dictionary_page_size_limit(usize::MAX)
            .set_dictionary_enabled(self != Self::Deltas)
            .set_offset_index_disabled(true)
            .set_statistics_enabled(if has_statistics {
                EnabledStatistics::Chunk
            } else {
                EnabledStatistics::None
            });
        if self == Self::Deltas {
            properties = properties.set_encoding(Encoding::DELTA_BINARY_PACKED);
        } else if let Self::Compressed(codec) = self {
            properties = properties
                .set_compression(codec)
                .set_data_page_v2_compression_ratio_threshold(WORTH_COMPRESSING);
        }
        properties.build().into()
    }
}

fn write<T: DataType>(
    field: ColumnDescPtr,
    way: Way,
    values: &[T::T],
    levels: Option<&[i16]>,
) -> Result<Encoded> {
    // They let other readers skip row groups by time. Those of texts would say little, at great length.
    let properties = way.properties(T::get_physical_type() == basic::Type::INT64);
    let mut sink = TrackedWrite::new(Vec::new());
    let writer = get_column_writer(field, properties, Box::new(SerializedPageWriter::new(&mut sink)));
    let mut writer = get_typed_column_writer::<T>(writer);
    writer.write_batch(values, levels, None)?;
    let written = writer.close()?;
    Ok(Encoded { bytes: sink.into_inner()?.into(), written, is_empty: false })
}
