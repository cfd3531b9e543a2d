//! One shard's part of the summary of a device that straddles shards.
//!
//! It crosses as a row with the device's rank, so the parts reach the merger side by side. Unlike a
//! finished summary it has no `_id`.

use bson::{Binary, Bson, Document, bson, doc, spec::BinarySubtype};
use sonde_model::{Field, Kind, Path, ReadingsSpec};

use super::digest::{device_paths, summary};
use super::statistics::Term;
use crate::error::Error;
use crate::plan::Grain;
use crate::stage::{Row, Rows};

/// All that a term may be of.
const KINDS: [Kind; 4] = [Kind::Double, Kind::Int32, Kind::Int64, Kind::Other];

pub(super) fn encode(count: i64, terms: &[Term], fields: &[Field]) -> Document {
    let encode = |term: &Term| {
        let (Field { path, kind }, mut bytes) = (&fields[term.field], Vec::new());
        Term { field: 0, ..*term }.write(&mut bytes);
        let kind = KINDS.iter().position(|known| known == kind).map(|at| at as i32);
        bson!([path.joined(), kind, Binary { subtype: BinarySubtype::Generic, bytes }])
    };
    doc! { "count": count, "terms": terms.iter().map(encode).collect::<Bson>() }
}

/// Adds a fragment's terms to those so far, and returns its count.
fn decode(fragment: &Document, terms: &mut Vec<Term>, fields: &mut Vec<Field>) -> Option<i64> {
    for term in fragment.get_array("terms").ok()? {
        let [Bson::String(path), Bson::Int32(kind), Bson::Binary(term)] = &term.as_array()?[..]
        else {
            return None;
        };
        let field = [Field { path: Path::from_joined(path), kind: *KINDS.get(*kind as usize)? }];
        let term = Term::read(term.bytes[..].try_into().ok()?, &field);
        terms.push(Term { field: fields.len(), ..term });
        fields.extend(field);
    }
    fragment.get_i64("count").ok()
}

/// Makes one summary of each device's fragments. `rows` are in order of rank.
pub fn join_fragments<'a>(rows: Rows<'a>, spec: &ReadingsSpec) -> Rows<'a> {
    let (mut rows, device_paths) = (rows.peekable(), device_paths(spec));
    let mut next_row = move || {
        let Row { rank, document } = match rows.next().transpose()? {
            Some(row) if !row.document.contains_key("_id") => row,
            finished => return Ok(finished),
        };
        let (mut count, mut terms, mut fields) = (0, Vec::new(), Vec::new());
        let mut next = Some(document);
        while let Some(fragment) = next {
            count += decode(&fragment, &mut terms, &mut fields)
                .ok_or_else(|| Error::internal("a part of a summary is damaged"))?;
            let same = rows.next_if(|row| !matches!(row, Ok(row) if row.rank != rank));
            next = same.transpose()?.map(|row| row.document);
        }
        let document = summary(Grain::Whole, &rank, &device_paths, count, &mut terms, &fields)?;
        Ok(Some(Row { rank, document }))
    };
    Box::new(std::iter::from_fn(move || next_row().transpose()))
}
