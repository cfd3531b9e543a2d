//! Summaries as documents: the `.buckets` view, and a job's default rows.
//!
//! A device's hour may lie in several blocks, which arrive in no order. So each summary becomes a
//! record under its document's key, and sorting the records brings each document's together.

use bson::{Bson, Document};
use foldhash::HashMap;
use sonde_engine::Blocks;
use sonde_model::{
    Batch, ColumnSummaries, Field, Hour, Kind, Path, Projection, ReadingsSpec, Span, Sum,
    Summaries, Summary, key,
};

use super::statistics::{Term, describe, place};
use super::{Scan, Stretch, fragment};
use crate::error::{Error, Result};
use crate::plan::{BUCKET_START, Grain, Straddlers};
use crate::spill::ExternalSorter;
use crate::stage::{Row, Rows};
use crate::value::{Number, date};

/// A record's key is its bucket's start and its device, and its value is a count and terms.
struct Digest<'a> {
    scan: &'a Scan<'a>,
    grain: Grain,
    records: ExternalSorter,
    device_paths: Vec<Path>,
    /// Numbers the fields that terms name.
    fields: HashMap<Field, usize>,
}

impl Scan<'_> {
    /// One row for each device and grain, in order of time and then device.
    pub fn digest<'r>(
        &'r self,
        grain: Grain,
        straddlers: Option<&'r Straddlers>,
    ) -> Result<Rows<'r>> {
        let hours = self.hours()?;
        if grain == Grain::Whole {
            return Digest::new(self, grain).rows(hours, straddlers);
        }
        Ok(Box::new(hours.into_iter().flat_map(move |hour| {
            let rows = Digest::new(self, grain).rows(vec![hour], None);
            rows.unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
        })))
    }
}

impl<'a> Digest<'a> {
    fn new(scan: &'a Scan<'a>, grain: Grain) -> Self {
        let records = ExternalSorter::new("summarising", &scan.context.budget);
        let device_paths = device_paths(&scan.readings.spec);
        Self { scan, grain, records, device_paths, fields: HashMap::default() }
    }

    fn rows(mut self, hours: Vec<Hour>, straddlers: Option<&'a Straddlers>) -> Result<Rows<'a>> {
        let scan = self.scan;
        for blocks in scan.blocks(hours, &scan.readings.devices) {
            let blocks = blocks?;
            let mut left = scan.stretches(&blocks);
            if self.grain == Grain::Whole {
                left = self.add_summaries(&blocks, Span::Hour, &left)?;
            }
            left = self.add_summaries(&blocks, Span::Bucket, &left)?;
            if let Some(matches) = scan.read(&blocks, &left)? {
                self.add_readings(&matches.batch.take(&matches.rows, &Projection::All))?;
            }
        }
        let Self { grain, records, device_paths, fields, .. } = self;
        let mut fields = Vec::from_iter(fields);
        fields.sort_unstable_by_key(|&(_, number)| number);
        let fields: Vec<Field> = fields.into_iter().map(|(field, _)| field).collect();
        let mut records = records.into_sorted().peekable();
        let mut next_row = move || {
            let Some((rank, first)) = records.next().transpose()? else { return Ok(None) };
            let (mut count, mut terms, mut next) = (0, Vec::new(), Some(first));
            while let Some((readings, rest)) = next.as_deref().and_then(<[u8]>::split_first_chunk) {
                count += i64::from(u32::from_le_bytes(*readings));
                terms.extend(rest.as_chunks().0.iter().map(|term| Term::read(term, &fields)));
                let same =
                    records.next_if(|record| !matches!(record, Ok((key, _)) if *key != rank));
                next = same.transpose()?.map(|(_, value)| value);
            }
            let document = match straddlers.is_some_and(|them| them.include(&rank)) {
                true => fragment::encode(count, &terms, &fields),
                false => summary(grain, &rank, &device_paths, count, &mut terms, &fields)?,
            };
            Ok(Some(Row { rank, document }))
        };
        Ok(Box::new(std::iter::from_fn(move || {
            scan.context.check().and_then(|()| next_row()).transpose()
        })))
    }

    /// Adds the summaries of the given blocks. Returns the stretches that they cannot answer for.
    fn add_summaries(
        &mut self,
        blocks: &Blocks<'_>,
        span: Span,
        of: &[Stretch],
    ) -> Result<Vec<Stretch>> {
        let (scan, mut left) = (self.scan, Vec::new());
        if of.is_empty() {
            return Ok(left);
        }
        let summaries = blocks.summaries(span, &scan.projection)?;
        // Expired blocks answer alike whether or not compaction has made remnants of them yet.
        let is_expired = scan.readings.spec.retention.expiry.refuses(of[0].time.first);
        let mut columns = Vec::new();
        for (number, column) in self.numbered(&summaries) {
            if !is_expired || column.field.kind != Kind::Other || blocks.has_decimals(column)? {
                columns.push((number, column));
            }
        }
        for (entry, stretch) in scan.entries_within(&summaries, span, blocks, of) {
            // A summary does not tell whether rarer values that vary are decimals.
            let varies = |(_, column): &&(_, &ColumnSummaries)| {
                column.field.kind == Kind::Other
                    && column.get(entry).is_some_and(|summary| !summary.is_constant())
            };
            let (is_ragged, odd) =
                (!scan.readings.time.covers(stretch.time), columns.iter().find(varies));
            if !is_ragged && odd.is_none() {
                self.add(blocks.device(stretch.block as usize), &summaries, entry, &columns, &[])?;
                continue;
            }
            left.push(stretch);
            if span == Span::Bucket {
                scan.context.meter.note_raw(|| match odd.filter(|_| !is_ragged) {
                    Some((_, column)) => super::reason::odd_values(&column.field.path),
                    None => super::reason::RAGGED.into(),
                });
            }
        }
        Ok(left)
    }

    fn add_readings(&mut self, batch: &Batch) -> Result<()> {
        let summaries = Summaries::of(batch, Span::Bucket);
        let mut columns = self.numbered(&summaries);
        let rare: Vec<_> = (columns.extract_if(.., |(_, c)| c.field.kind == Kind::Other))
            .filter_map(|(field, of)| {
                Some((field, batch.columns.iter().find(|c| c.field == of.field)?))
            })
            .collect();
        for (entry, rows) in Summaries::entries(batch, Span::Bucket).into_iter().enumerate() {
            let mut decimals = Vec::new();
            for (&(field, column), row) in
                rare.iter().flat_map(|c| rows.clone().map(move |r| (c, r)))
            {
                let first_at = (summaries.first_time[entry], (row - rows.start) as i64);
                let last_at = (summaries.last_time[entry], -((rows.end - 1 - row) as i64));
                let summary = column.value(row).and_then(|value| repeated_decimal(&value, 1));
                decimals.extend(summary.map(|summary| Term { field, summary, first_at, last_at }));
            }
            self.add(batch.identity(rows.start).0, &summaries, entry, &columns, &decimals)?;
        }
        Ok(())
    }

    /// The columns that may hold numbers, each with its field's number.
    fn numbered<'s>(&mut self, summaries: &'s Summaries) -> Vec<(usize, &'s ColumnSummaries)> {
        let is_wanted = |Field { path, kind }: &Field| {
            (kind.is_number() || *kind == Kind::Other)
                && self.scan.projection.wants(path)
                && !self.device_paths.iter().any(|device| device.holds(path))
        };
        let number = |column: &'s ColumnSummaries| {
            let next = self.fields.len();
            (*self.fields.entry(column.field.clone()).or_insert(next), column)
        };
        summaries.columns.iter().filter(|column| is_wanted(&column.field)).map(number).collect()
    }

    fn add(
        &mut self,
        device: &[u8],
        summaries: &Summaries,
        entry: usize,
        columns: &[(usize, &ColumnSummaries)],
        more: &[Term],
    ) -> Result<()> {
        let (first_time, last_time) = (summaries.first_time[entry], summaries.last_time[entry]);
        let term = |&(field, column): &(usize, &ColumnSummaries)| {
            let mut summary = column.get(entry)?;
            let first_at = (first_time, i64::from(summary.before));
            let last_at = (last_time, -i64::from(summary.after));
            if column.field.kind == Kind::Other {
                let value = Kind::Other.value(summary.min, &column.dictionary)?;
                summary = repeated_decimal(&value, summary.count)?;
            }
            Some(Term { field, summary, first_at, last_at })
        };
        let mut value = Vec::with_capacity(4 + Term::LEN * columns.len());
        value.extend(summaries.readings[entry].to_le_bytes());
        columns
            .iter()
            .filter_map(term)
            .chain(more.iter().copied())
            .for_each(|t| t.write(&mut value));
        let mut key = Vec::with_capacity(16 + device.len());
        if self.grain == Grain::Bucket {
            key::append(&date(Span::Bucket.start(first_time)).into(), &mut key);
        }
        key.extend(self.scan.identity.tuple(device));
        self.records.push(&key, &value)
    }
}

fn repeated_decimal(value: &Bson, count: u32) -> Option<Summary> {
    let Bson::Decimal128(decimal) = value else { return None };
    let sum = Sum::Whole(i128::from_le_bytes(decimal.bytes()));
    Some(Summary { count, before: 0, after: 0, first: 0, last: 0, min: 0, max: 0, sum })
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
    terms: &mut [Term],
    fields: &[Field],
) -> Result<Document> {
    let count = Number::integer(count.into(), false).into();
    let mut document = heading(grain, key, device_paths, count)
        .ok_or_else(|| Error::internal("a device's key is damaged"))?;
    describe(grain, terms, fields, &mut document);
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
