//! A Parquet file's footer: its schema, and where its rows are.

use std::io;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ConvertedType, Type as PhysicalType};
use parquet::errors::Result;
use parquet::file::metadata::{ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};
use sonde_cluster::memory::charge_value;
use sonde_model::value::MAX_DEPTH;

use super::source::Source;
use super::{checked, damaged, thrift};

/// A file begins with this. It ends with its footer, the footer's length in 4 bytes, and this again.
const MAGIC: &[u8] = b"PAR1";
const ENCRYPTED_MAGIC: &[u8] = b"PARE";
const TAIL_BYTES: u64 = 8;
/// About how many times its stored size a footer takes once it is parsed.
const FOOTER_GROWTH: usize = 8;

#[derive(Clone)]
pub(super) struct Footer {
    /// The schema as it is written.
    pub schema: SchemaDescPtr,
    /// What the library decodes the rows by.
    pub arrow: ArrowReaderMetadata,
}

impl Footer {
    pub(super) fn read(source: &Source) -> io::Result<Self> {
        let bytes = footer_bytes(source)?;
        let depth = thrift::schema_depth(&bytes);
        if depth.ok_or_else(|| damaged("its footer is malformed"))? > MAX_DEPTH {
            let why = format!("its schema nests more than {MAX_DEPTH} levels deep; flatten it");
            return Err(io::Error::other(why));
        }
        checked(|| Self::parse(&bytes))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let schema = ParquetMetaDataReader::decode_schema(bytes)?;
        let lossless = SchemaDescriptor::new(with_raw_times(&schema.root_schema_ptr())?);
        let options = ParquetMetaDataOptions::new().with_schema(lossless.into());
        let metadata = ParquetMetaDataReader::decode_metadata_with_options(bytes, Some(&options))?;
        let metadata = Arc::new(metadata);
        // The writer's Arrow schema only chooses among layouts in memory, such as dictionaries.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let plain = ArrowReaderMetadata::try_new(metadata.clone(), options)?;
        let viewed = Schema::new(Fields::from_iter(plain.schema().fields().iter().map(with_views)));
        let options = ArrowReaderOptions::new().with_schema(viewed.into());
        Ok(Self { schema, arrow: ArrowReaderMetadata::try_new(metadata, options)? })
    }

    pub(super) fn rows(&self) -> u64 {
        let groups = self.arrow.metadata().row_groups().iter();
        groups.fold(0, |sum, group| sum.saturating_add(group.num_rows().unsigned_abs()))
    }

    /// A value in the file's key-value metadata.
    pub(super) fn property(&self, key: &str) -> Option<&str> {
        let all = self.arrow.metadata().file_metadata().key_value_metadata()?;
        all.iter().find(|pair| pair.key == key)?.value.as_deref()
    }
}

fn footer_bytes(source: &Source) -> io::Result<Bytes> {
    let refuse = |why: &str| Err(io::Error::other(why));
    let size = source.len();
    let start = source.get_bytes(0, MAGIC.len().min(size as usize))?;
    if start == ENCRYPTED_MAGIC {
        return refuse("its Parquet is encrypted; write it again without encryption");
    } else if !MAGIC.starts_with(&start) {
        return refuse("it does not begin as Parquet does; name its format with --input-format");
    }
    let tail_start = size.saturating_sub(TAIL_BYTES);
    let tail = source.get_bytes(tail_start, (size - tail_start) as usize)?;
    let Some((length, MAGIC)) = tail.split_first_chunk() else {
        return refuse("its Parquet is cut off before its footer; get a whole copy");
    };
    let length = u32::from_le_bytes(*length) as usize;
    let start = tail_start.checked_sub(length as u64);
    let start = start.ok_or_else(|| damaged("its footer is longer than the file"))?;
    charge_value(length.saturating_mul(FOOTER_GROWTH)).map_err(io::Error::other)?;
    Ok(source.get_bytes(start, length)?)
}

/// Makes INT96 and intervals 12 plain bytes, which are stored alike. The library would wrap an
/// INT96 such as 9999-12-31 into another year, and drop an interval's months.
fn with_raw_times(of: &TypePtr) -> Result<TypePtr> {
    let info = of.get_basic_info();
    if of.is_group() {
        let fields = of.get_fields().iter().map(with_raw_times).collect::<Result<_>>()?;
        return Ok(Type::GroupType { basic_info: info.clone(), fields }.into());
    }
    let is_interval = info.converted_type() == ConvertedType::INTERVAL;
    if !is_interval && of.get_physical_type() != PhysicalType::INT96 {
        return Ok(of.clone());
    }
    let bytes = Type::primitive_type_builder(of.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY);
    Ok(bytes.with_length(12).with_repetition(info.repetition()).build()?.into())
}

/// Makes text and bytes views into their pages. Otherwise a batch would hold a copy of a long
/// dictionary entry for each row that has it.
fn with_views(field: &FieldRef) -> FieldRef {
    let viewed = match field.data_type() {
        DataType::Utf8 => DataType::Utf8View,
        DataType::Binary => DataType::BinaryView,
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(with_views).collect()),
        DataType::List(item) => DataType::List(with_views(item)),
        DataType::Map(entry, is_sorted) => DataType::Map(with_views(entry), *is_sorted),
        other => other.clone(),
    };
    field.as_ref().clone().with_data_type(viewed).into()
}
