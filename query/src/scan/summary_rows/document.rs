//! Makes a device's document from the statistics that several summaries have of each field.

use bson::{Bson, Decimal128, Document, doc};
use sonde_model::{Dictionary, Field, Kind, Path, ReadingsSpec, Sum, Summary, key};

use crate::accumulator::Function;
use crate::error::{Error, Result};
use crate::plan::{BUCKET_START, Grain};
use crate::value::Number;

/// What one summary holds of one field in one numeric type.
#[derive(Clone, Copy)]
pub(super) struct FieldStats {
    /// Its number among the scan's fields.
    pub field: usize,
    /// For `Kind::Other` it is of one decimal, whose bits are in the whole sum.
    pub summary: Summary,
    /// These order its first and last value among those of other summaries. Each is a time, and
    /// then how many readings after the first at that time, or before the last, the value comes.
    pub first_at: (i64, i64),
    pub last_at: (i64, i64),
}

impl FieldStats {
    pub const LEN: usize = 12 * 8;

    pub fn write(&self, out: &mut Vec<u8>) {
        let Summary { count, first, last, min, max, sum, .. } = self.summary;
        let sum = match sum {
            Sum::Whole(sum) => sum,
            Sum::Real(sum) => sum.to_bits().into(),
            Sum::NotNumeric => 0,
        };
        let (field, count) = (self.field as i64, count.into());
        let (high, low) = ((sum >> 64) as i64, sum as i64);
        let (start, before) = self.first_at;
        let (end, after) = self.last_at;
        let words = [field, count, first, last, min, max, high, low, start, before, end, after];
        out.extend(words.map(i64::to_le_bytes).as_flattened());
    }

    pub fn read(bytes: &[u8; Self::LEN], fields: &[Field]) -> Self {
        let [field, count, first, last, min, max, high, low, start, before, end, after] =
            std::array::from_fn(|at| i64::from_le_bytes(bytes.as_chunks().0[at]));
        let (field, count) = (field as usize, count as u32);
        let sum = match fields[field].kind {
            Kind::Double => Sum::Real(f64::from_bits(low as u64)),
            _ => Sum::Whole(i128::from(high) << 64 | i128::from(low as u64)),
        };
        let summary = Summary { count, before: 0, after: 0, first, last, min, max, sum };
        Self { field, summary, first_at: (start, before), last_at: (end, after) }
    }

    /// The value of one of its cells.
    fn value(&self, kind: Kind, cell: i64) -> Option<Bson> {
        match (kind, self.summary.sum) {
            (Kind::Other, Sum::Whole(bits)) => {
                Some(Decimal128::from_bytes(bits.to_le_bytes()).into())
            }
            _ => kind.value(cell, &Dictionary::default()),
        }
    }
}

/// `$group`'s own accumulators do the work, so that the two agree in every type.
static STATISTICS: [(&str, Function); 4] = [
    ("sum", Function::Sum),
    ("min", Function::Min),
    ("max", Function::Max),
    ("avg", Function::Average),
];

/// Adds the statistics of each field that has any to `document`, at the field's path. A bucket
/// has its first and last value in place of the average.
fn describe(grain: Grain, stats: &mut [FieldStats], fields: &[Field], document: &mut Document) {
    let (path, kind) =
        (|t: &FieldStats| &fields[t.field].path, |t: &FieldStats| fields[t.field].kind);
    stats.sort_by_key(|one| (path(one), one.first_at));
    let wanted = &STATISTICS[..if grain == Grain::Bucket { 3 } else { 4 }];
    let mut states = Vec::from_iter(wanted.iter().map(|(name, of)| (*name, of.states())));
    for (at, stats) in stats.chunk_by(|a, b| path(a) == path(b)).enumerate() {
        let count = stats.iter().map(|one| i128::from(one.summary.count)).sum();
        let mut shown = doc! { "count": Bson::from(Number::integer(count, false)) };
        for (name, states) in &mut states {
            states.grow_to(at + 1);
            for one in stats {
                match kind(one) {
                    Kind::Other => {
                        let decimal = one.value(Kind::Other, 0);
                        states.add_repeated(at, decimal.as_ref(), one.summary.count);
                    }
                    kind => states.add_summary(at, kind, &one.summary),
                }
            }
            shown.insert(*name, states.finish(at));
        }
        if grain == Grain::Bucket {
            let first = &stats[0];
            let last = stats.iter().max_by_key(|one| one.last_at).unwrap_or(first);
            shown.insert("first", first.value(kind(first), first.summary.first));
            shown.insert("last", last.value(kind(last), last.summary.last));
        }
        place(document, path(&stats[0]), shown.into());
    }
}

/// Nests a value at its path. `_id`, and a name that is taken, get underscores after them.
fn place(mut document: &mut Document, path: &Path, value: Bson) {
    let mut names: Vec<String> = path.names().map(String::from).collect();
    if names[0] == "_id" {
        names[0].push('_');
    }
    let mut leaf = names.pop().unwrap_or_default();
    for mut name in names {
        while document.get(&name).is_some_and(|held| held.as_document().is_none()) {
            name.push('_');
        }
        let inner = document.entry(name).or_insert_with(|| Document::new().into());
        let Bson::Document(inner) = inner else { return };
        document = inner;
    }
    while document.contains_key(&leaf) {
        leaf.push('_');
    }
    document.insert(leaf, value);
}

pub(super) fn device_paths(spec: &ReadingsSpec) -> Vec<Path> {
    spec.device_fields.iter().map(|field| Path::dotted(field)).collect()
}

/// The document for the records under one key.
pub(super) fn summary(
    grain: Grain,
    key: &[u8],
    device_paths: &[Path],
    count: i64,
    stats: &mut [FieldStats],
    fields: &[Field],
) -> Result<Document> {
    let count = Number::integer(count.into(), false).into();
    let mut document = heading(grain, key, device_paths, count)
        .ok_or_else(|| Error::internal("a device's key is damaged"))?;
    describe(grain, stats, fields, &mut document);
    Ok(document)
}

/// The fields that come before a document's statistics.
fn heading(grain: Grain, key: &[u8], device_paths: &[Path], count: Bson) -> Option<Document> {
    let mut values = key::values(key)?;
    let own = match grain {
        Grain::Bucket => (BUCKET_START, values.drain(..1).next()?),
        Grain::Whole if values.len() == 1 => ("_id", values.pop()?),
        Grain::Whole => {
            let mut id = Document::new();
            device_paths.iter().zip(values.drain(..)).for_each(|(path, v)| place(&mut id, path, v));
            ("_id", id.into())
        }
    };
    let mut document = Document::new();
    for (path, value) in device_paths.iter().zip(values) {
        match path.root() {
            BUCKET_START | "count" => {
                let joined = path.joined().replacen(path.root(), &format!("{}_", path.root()), 1);
                place(&mut document, &Path::from_joined(&joined), value);
            }
            _ => place(&mut document, path, value),
        }
    }
    document.extend([own, ("count", count)].map(|(name, value)| (name.to_owned(), value)));
    Some(document)
}
