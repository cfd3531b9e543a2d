//! One shard's part of the summary of a device that is split between shards.
//!
//! A part travels as a row with the device's rank, so the parts reach the merger side by side.
//! Unlike a finished summary it has no `_id`.

use bson::{Binary, Bson, Document, bson, doc, spec::BinarySubtype};
use sonde_model::{Field, Kind, Path, ReadingsSpec};

use super::document::{FieldStats, device_paths, summary};
use crate::error::Error;
use crate::plan::Grain;
use crate::stage::{Row, Rows};

/// The kinds that a [`FieldStats`] may be of.
const KINDS: [Kind; 4] = [Kind::Double, Kind::Int32, Kind::Int64, Kind::Other];

pub(super) fn encode(count: i64, stats: &[FieldStats], fields: &[Field]) -> Document {
    let encode = |one: &FieldStats| {
        let Field { path, kind } = &fields[one.field];
        let mut bytes = Vec::new();
        FieldStats { field: 0, ..*one }.write(&mut bytes);
        let kind = KINDS.iter().position(|known| known == kind).map(|at| at as i32);
        bson!([path.joined(), kind, Binary { subtype: BinarySubtype::Generic, bytes }])
    };
    doc! { "count": count, "stats": stats.iter().map(encode).collect::<Bson>() }
}

/// Adds a part's statistics to those so far, and returns its count.
fn decode(part: &Document, stats: &mut Vec<FieldStats>, fields: &mut Vec<Field>) -> Option<i64> {
    for one in part.get_array("stats").ok()? {
        let [Bson::String(path), Bson::Int32(kind), Bson::Binary(one)] = &one.as_array()?[..]
        else {
            return None;
        };
        let field = [Field { path: Path::from_joined(path), kind: *KINDS.get(*kind as usize)? }];
        let one = FieldStats::read(one.bytes[..].try_into().ok()?, &field);
        stats.push(FieldStats { field: fields.len(), ..one });
        fields.extend(field);
    }
    part.get_i64("count").ok()
}

/// Makes one summary of each device's parts. `rows` are in order of rank.
pub fn merge_partial_summaries<'a>(rows: Rows<'a>, spec: &ReadingsSpec) -> Rows<'a> {
    let mut rows = rows.peekable();
    let device_paths = device_paths(spec);
    let mut next_row = move || {
        let Row { rank, document } = match rows.next().transpose()? {
            Some(row) if !row.document.contains_key("_id") => row,
            finished => return Ok(finished),
        };
        let (mut count, mut stats, mut fields) = (0, Vec::new(), Vec::new());
        let mut next = Some(document);
        while let Some(part) = next {
            count += decode(&part, &mut stats, &mut fields)
                .ok_or_else(|| Error::internal("a part of a summary is damaged"))?;
            let same = rows.next_if(|row| !matches!(row, Ok(row) if row.rank != rank));
            next = same.transpose()?.map(|row| row.document);
        }
        let document = summary(Grain::Whole, &rank, &device_paths, count, &mut stats, &fields)?;
        Ok(Some(Row { rank, document }))
    };
    Box::new(std::iter::from_fn(move || next_row().transpose()))
}
