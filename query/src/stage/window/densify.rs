//! `$densify`, which adds a document at each step of a series that has none.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::mem::discriminant;
use std::sync::Arc;

use bson::{Bson, Document};
use sonde_model::key;
use sonde_model::order::compare;

use super::{add_time, is_within};
use crate::error::Result;
use crate::expression::Variables;
use crate::memory::Reservation;
use crate::stage::{Rows, Sort, SortKey, Stage, StageContext, Transform, bounds, place, ranked};
use crate::value::calendar::Unit;
use crate::value::{Argument, FieldPath, FieldSet, Number, Signature};
use crate::value::{document_footprint, present, whole};

const DENSIFY: Signature = Signature::STAGE.accepts(&["field", "partitionByFields", "range"]);
const RANGE: Signature = Signature::STAGE.accepts(&["step", "unit", "bounds"]);
/// MongoDB's limit.
const MAX_GENERATED: usize = 500_000;

#[derive(Debug)]
struct Densify {
    field: FieldPath,
    partition: Vec<FieldPath>,
    step: Step,
    bounds: Bounds,
}

#[derive(Debug)]
enum Step {
    Number(Number),
    Time(i64, Unit),
}

#[derive(Debug)]
enum Bounds {
    /// From the least value of all to the greatest.
    Full,
    /// From each partition's least value to its greatest.
    Partition,
    /// From the first, up to but without the second.
    Given(Box<[Bson; 2]>),
}

pub(super) fn parse(operand: &Bson, _: &Variables) -> Result<Stage> {
    let options = DENSIFY.check("$densify", operand)?;
    let field = bounds::output_path(options.required("field", "a string", Bson::as_str)?)?;
    let partition = super::partition_fields(&options)?;
    let range = options.required("range", "an object", |it| it.as_document().and(Some(it)))?;
    let range = RANGE.check("the range of $densify", range)?;
    let size = range.required("step", "a number", |step| Some((step, Number::of(step)?)))?;
    let bounds = range.required("bounds", "\"full\", \"partition\" or two values", Some)?;
    let step = Step::parse(size, range.optional("unit", "a string", Bson::as_str)?)?;
    let bounds = Bounds::parse(bounds, size.0, &step)?;
    let overlaps =
        |test: fn(&str, &str) -> bool| partition.iter().any(|p| test(p.as_str(), field.as_str()));
    let (code, why) = if overlaps(is_within) {
        (8993000, "cannot partition by the field that it fills")
    } else if overlaps(|by, field| is_within(field, by)) {
        (9554500, "cannot partition by a field that holds the one that it fills")
    } else if matches!(bounds, Bounds::Partition) && partition.is_empty() {
        (5733408, "needs partitionByFields for the bounds \"partition\"; or use \"full\"")
    } else {
        return Ok(Stage::Transform(Arc::new(Densify { field, partition, step, bounds })));
    };
    bail!(code, "$densify {why}")
}

impl Step {
    fn parse((source, size): (&Bson, Number), unit: Option<&str>) -> Result<Self> {
        let is_positive = compare(source, &Bson::Int32(0)).is_gt();
        ensure!(is_positive, 5733401, "the step of $densify must be above 0, not {source}");
        let Some(unit) = unit else { return Ok(Self::Number(size)) };
        let step = Argument::new("the step of $densify", source);
        let amount = step.read(6586400, "a whole number, as it has a unit", whole)?;
        Ok(Self::Time(amount, Unit::parse(unit)?))
    }

    fn check(&self, value: &Bson) -> Result<()> {
        let (code, needs) = match (self, value.as_datetime(), Number::of(value)) {
            (Self::Time(..), Some(_), _) | (Self::Number(_), _, Some(_)) => return Ok(()),
            (_, None, None) => (5733201, "numbers or dates"),
            (Self::Time(..), ..) => (6053600, "dates, as its range has a unit"),
            (Self::Number(_), ..) => (6053600, "numbers, as its range has no unit"),
        };
        Err(Argument::new("$densify", value).mismatch(code, needs))
    }

    fn after(&self, value: &Bson) -> Result<Bson> {
        Ok(match (self, value) {
            (Self::Time(amount, unit), Bson::DateTime(date)) => add_time(*date, *amount, *unit)?,
            (Self::Number(size), _) => Number::of(value).map(|value| value.add(*size)).into(),
            _ => Bson::Null,
        })
    }
}

impl Bounds {
    fn parse(source: &Bson, size: &Bson, step: &Step) -> Result<Self> {
        const USAGE: &str = "must be \"full\", \"partition\" or an array of two numbers or dates";
        let is_number = |value| Number::of(value).is_some();
        let (code, why) = match (source.as_str(), source.as_array().map(Vec::as_slice)) {
            (Some("full"), _) => return Ok(Self::Full),
            (Some("partition"), _) => return Ok(Self::Partition),
            (Some(_), _) => (5946802, USAGE),
            (None, None) => (5733404, USAGE),
            (None, Some([from, to])) => match (from, to, step) {
                _ if compare(from, to).is_gt() => (5733402, "must ascend"),
                (Bson::DateTime(_), Bson::DateTime(_), Step::Time(..)) => {
                    return Ok(Self::Given(Box::new([from.clone(), to.clone()])));
                }
                (Bson::DateTime(_), Bson::DateTime(_), _) => (5733410, "need a unit"),
                (Bson::DateTime(_), ..) => (5733405, USAGE),
                _ if !is_number(from) => (5946800, USAGE),
                (.., Step::Time(..)) => (5733409, "are numbers, which take no unit"),
                _ if !is_number(to) => (5733406, USAGE),
                _ if [from, to].iter().any(|end| discriminant(*end) != discriminant(size)) => {
                    (5876900, "must have the same numeric type as the step")
                }
                _ => return Ok(Self::Given(Box::new([from.clone(), to.clone()]))),
            },
            (None, Some(_)) => (5733403, USAGE),
        };
        bail!(code, "the bounds {source} of $densify {why}")
    }
}

impl Transform for Densify {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        let leading = if matches!(self.bounds, Bounds::Full) { &[][..] } else { &self.partition };
        let paths = leading.iter().chain([&self.field]).cloned();
        let keys = paths.map(|path| SortKey { path, descending: false, whole: false }).collect();
        let rows = Sort { keys, limit: None }.apply(input, host.budget())?.peekable();
        let reservation = host.budget().reserve("$densify");
        let mut filler = GapFiller::new(self, rows, reservation);
        Ok(ranked(std::iter::from_fn(move || {
            host.check().and_then(|()| filler.next()).transpose()
        })))
    }

    fn add_fields_read(&self, needs: &mut FieldSet) -> bool {
        self.partition.iter().chain([&self.field]).for_each(|path| needs.add(path));
        true
    }
}

/// One partition's progress.
struct Series {
    /// The partition's fields, with which each new document starts.
    fields: Document,
    next: Bson,
}

/// Reads sorted rows, and keeps for each partition only the next value that it must have.
struct GapFiller<'a> {
    stage: &'a Densify,
    rows: Peekable<Rows<'a>>,
    series: BTreeMap<Vec<u8>, Series>,
    /// The first value and the latest. With full bounds, those are the least and the greatest.
    seen: Option<[Bson; 2]>,
    generated: usize,
    bytes: usize,
    reservation: Reservation,
}

impl<'a> GapFiller<'a> {
    fn new(stage: &'a Densify, rows: Peekable<Rows<'a>>, reservation: Reservation) -> Self {
        let mut series = BTreeMap::new();
        if let (Bounds::Given(ends), []) = (&stage.bounds, &stage.partition[..]) {
            // The one partition is filled even if it has no rows.
            let only = Series { fields: Document::new(), next: ends[0].clone() };
            series.insert(key::of(&Document::new().into()), only);
        }
        Self { stage, rows, series, seen: None, generated: 0, bytes: 0, reservation }
    }

    fn next(&mut self) -> Result<Option<Document>> {
        let made = match self.rows.peek() {
            Some(Ok(_)) => self.before_row()?,
            Some(Err(_)) => None,
            None => self.after_rows()?,
        };
        if made.is_none() {
            return self.rows.next().map(|row| Ok(row?.document)).transpose();
        }
        self.generated += 1;
        if self.generated > MAX_GENERATED {
            bail!(
                5897900,
                "$densify would add more than {MAX_GENERATED} documents; use a larger step or \
                 narrower bounds"
            );
        }
        Ok(made)
    }

    /// Generates a document that must come before the next row, if there is one.
    fn before_row(&mut self) -> Result<Option<Document>> {
        let (stage, Some(Ok(row))) = (self.stage, self.rows.peek()) else { return Ok(None) };
        let value = stage.field.value(&row.document);
        let Some(value) = present(value.as_ref()) else { return Ok(None) };
        stage.step.check(value)?;
        let [least, latest] = self.seen.get_or_insert_with(|| [value.clone(), Bson::Null]);
        *latest = value.clone();
        let mut fields = Document::new();
        for path in &stage.partition {
            if let Some(value) = path.value(&row.document) {
                place::put(&mut fields, path.as_str(), value);
            }
        }
        let series = self.series.entry(key::of(&fields.clone().into())).or_insert_with_key(|key| {
            self.bytes += 2 * size_of::<Series>() + key.len() + document_footprint(&fields);
            let start = match &stage.bounds {
                Bounds::Full => &*least,
                Bounds::Partition => value,
                Bounds::Given(ends) => &ends[0],
            };
            Series { fields, next: start.clone() }
        });
        self.reservation.grow_to(self.bytes)?;
        let is_past =
            matches!(&stage.bounds, Bounds::Given(ends) if compare(&series.next, &ends[1]).is_ge());
        match compare(&series.next, value) {
            order if is_past || order.is_gt() => {}
            order if order.is_eq() => series.next = stage.step.after(value)?,
            _ => return series.generate(stage).map(Some),
        }
        Ok(None)
    }

    /// Generates a document that must come after a partition's last row, while there are any.
    fn after_rows(&mut self) -> Result<Option<Document>> {
        while let Some(mut first) = self.series.first_entry() {
            let has_gap = match (&self.stage.bounds, &self.seen) {
                (Bounds::Full, Some([_, greatest])) => compare(&first.get().next, greatest).is_le(),
                (Bounds::Given(ends), _) => compare(&first.get().next, &ends[1]).is_lt(),
                _ => false,
            };
            if has_gap {
                return first.get_mut().generate(self.stage).map(Some);
            }
            first.remove();
        }
        Ok(None)
    }
}

impl Series {
    fn generate(&mut self, stage: &Densify) -> Result<Document> {
        let next = stage.step.after(&self.next)?;
        let mut document = self.fields.clone();
        place::put(&mut document, stage.field.as_str(), std::mem::replace(&mut self.next, next));
        Ok(document)
    }
}
