//! The count, sum and extremes of each numeric field, gathered from several summaries.

use bson::{Bson, Decimal128, Document, doc};
use sonde_model::{Dictionary, Field, Kind, Path, Sum, Summary};

use crate::accumulator::Function;
use crate::plan::Grain;
use crate::value::Number;

/// What one summary holds of one field in one numeric type.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// Its number among the scan's fields.
    pub field: usize,
    /// For `Kind::Other` it is of one decimal, whose bits are in the whole sum.
    pub summary: Summary,
    /// These order its first and last value among those of other terms. Each is a time, and then
    /// how many readings after the first at that time, or before the last, the value comes.
    pub first_at: (i64, i64),
    pub last_at: (i64, i64),
}

impl Term {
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
        let ((start, before), (end, after)) = (self.first_at, self.last_at);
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

/// Adds the statistics of each field that has terms to `document`, at the field's path. A bucket
/// has its first and last value in place of the average.
pub(super) fn describe(
    grain: Grain,
    terms: &mut [Term],
    fields: &[Field],
    document: &mut Document,
) {
    let (path, kind) = (|t: &Term| &fields[t.field].path, |t: &Term| fields[t.field].kind);
    terms.sort_by_key(|term| (path(term), term.first_at));
    let wanted = &STATISTICS[..if grain == Grain::Bucket { 3 } else { 4 }];
    let mut states = Vec::from_iter(wanted.iter().map(|(name, of)| (*name, of.states())));
    for (at, terms) in terms.chunk_by(|a, b| path(a) == path(b)).enumerate() {
        let count = terms.iter().map(|term| i128::from(term.summary.count)).sum();
        let mut shown = doc! { "count": Bson::from(Number::integer(count, false)) };
        for (name, states) in &mut states {
            states.grow_to(at + 1);
            for term in terms {
                match kind(term) {
                    Kind::Other => {
                        let decimal = term.value(Kind::Other, 0);
                        states.add_repeated(at, decimal.as_ref(), term.summary.count);
                    }
                    kind => states.add_summary(at, kind, &term.summary),
                }
            }
            shown.insert(*name, states.finish(at));
        }
        if grain == Grain::Bucket {
            let first = &terms[0];
            let last = terms.iter().max_by_key(|term| term.last_at).unwrap_or(first);
            shown.insert("first", first.value(kind(first), first.summary.first));
            shown.insert("last", last.value(kind(last), last.summary.last));
        }
        place(document, path(&terms[0]), shown.into());
    }
}

/// Nests a value at its path. `_id`, and a name that is taken, get underscores after them.
pub(super) fn place(mut document: &mut Document, path: &Path, value: Bson) {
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
