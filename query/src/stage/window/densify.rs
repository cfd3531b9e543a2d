//! `$densify`, which adds a document at each step of a series that has none.
//!
//! It walks the sorted rows, and keeps for each partition only the next step that it is owed.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::mem::discriminant;
use std::sync::Arc;

use bson::{Bson, DateTime, Document};
use sonde_model::key;
use sonde_model::order::compare;

use super::options::Options;
use super::unit::Unit;
use super::{assign, is_within};
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::memory::Reservation;
use crate::stage::{Host, Row, Rows, Sort, SortKey, Stage, Transform};
use crate::value::{FieldPath, Needs, Number, document_footprint, present, type_name, whole};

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
    let options = Options::of_stage("$densify", operand, &["field", "partitionByFields", "range"])?;
    let field = FieldPath::parse(options.required("field", "a string", Bson::as_str)?)?;
    let partition = options.partition_fields()?;
    let range =
        options.required("range", "an object", |range| range.as_document().map(|_| range))?;
    let range = Options::of_stage("the range of $densify", range, &["step", "unit", "bounds"])?;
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
    Err(Error::invalid(code, format!("$densify {why}")))
}

impl Step {
    fn parse((source, size): (&Bson, Number), unit: Option<&str>) -> Result<Self> {
        let refuse =
            |code, why| Error::invalid(code, format!("the step of $densify {why}, not {source}"));
        if compare(source, &Bson::Int32(0)).is_le() {
            return Err(refuse(5733401, "must be above 0"));
        }
        let Some(unit) = unit else { return Ok(Self::Number(size)) };
        let amount = whole(source).ok_or_else(|| refuse(6586400, "must be whole with a unit"))?;
        Ok(Self::Time(amount, Unit::parse(unit)?))
    }

    fn check(&self, value: &Bson) -> Result<()> {
        let (code, needs) = match (self, value.as_datetime(), Number::of(value)) {
            (Self::Time(..), Some(_), _) | (Self::Number(_), _, Some(_)) => return Ok(()),
            (_, None, None) => (5733201, "numbers or dates"),
            (Self::Time(..), ..) => (6053600, "dates, as its range has a unit"),
            (Self::Number(_), ..) => (6053600, "numbers, as its range has no unit"),
        };
        Err(Error::invalid(code, format!("$densify needs {needs}, but met a {}", type_name(value))))
    }

    fn after(&self, value: &Bson) -> Result<Bson> {
        Ok(match (self, value) {
            (Self::Time(amount, unit), Bson::DateTime(date)) => {
                DateTime::from_millis(unit.add(date.timestamp_millis(), *amount)?).into()
            }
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
        Err(Error::invalid(code, format!("the bounds {source} of $densify {why}")))
    }
}

impl Transform for Densify {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        let leading = if matches!(self.bounds, Bounds::Full) { &[][..] } else { &self.partition };
        let paths = leading.iter().chain([&self.field]).cloned();
        let keys = paths.map(|path| SortKey { path, descending: false }).collect();
        let rows = Sort { keys, limit: None }.apply(input, host.budget())?.peekable();
        let reservation = host.budget().reserve("$densify");
        let mut walk = Walk::new(self, rows, reservation);
        let documents =
            std::iter::from_fn(move || host.check().and_then(|()| walk.next()).transpose());
        Ok(Box::new(documents.zip(0u64..).map(|(document, place)| {
            Ok(Row { rank: place.to_be_bytes().into(), document: document? })
        })))
    }

    fn add_needs(&self, needs: &mut Needs) -> bool {
        self.partition.iter().chain([&self.field]).for_each(|path| needs.add(path));
        true
    }
}

/// One partition's progress.
struct Series {
    /// The partition's fields, with which each new document starts.
    fields: Document,
    owed: Bson,
}

struct Walk<'a> {
    stage: &'a Densify,
    rows: Peekable<Rows<'a>>,
    series: BTreeMap<Vec<u8>, Series>,
    /// The first value and the latest. With full bounds, those are the least and the greatest.
    seen: Option<[Bson; 2]>,
    generated: usize,
    bytes: usize,
    reservation: Reservation,
}

impl<'a> Walk<'a> {
    fn new(stage: &'a Densify, rows: Peekable<Rows<'a>>, reservation: Reservation) -> Self {
        let mut series = BTreeMap::new();
        if let (Bounds::Given(ends), []) = (&stage.bounds, &stage.partition[..]) {
            // The one partition is filled even if it has no rows.
            let only = Series { fields: Document::new(), owed: ends[0].clone() };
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
            let message = format!(
                "$densify would add more than {MAX_GENERATED} documents; use a larger step or \
                 narrower bounds"
            );
            return Err(Error::invalid(5897900, message));
        }
        Ok(made)
    }

    /// A document that is owed before the next row, if there is one.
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
                assign(&mut fields, path.as_str(), value);
            }
        }
        let series = self.series.entry(key::of(&fields.clone().into())).or_insert_with_key(|key| {
            self.bytes += 2 * size_of::<Series>() + key.len() + document_footprint(&fields);
            let start = match &stage.bounds {
                Bounds::Full => &*least,
                Bounds::Partition => value,
                Bounds::Given(ends) => &ends[0],
            };
            Series { fields, owed: start.clone() }
        });
        self.reservation.cover(self.bytes)?;
        let is_past =
            matches!(&stage.bounds, Bounds::Given(ends) if compare(&series.owed, &ends[1]).is_ge());
        match compare(&series.owed, value) {
            order if is_past || order.is_gt() => {}
            order if order.is_eq() => series.owed = stage.step.after(value)?,
            _ => return series.generate(stage).map(Some),
        }
        Ok(None)
    }

    /// A document that a partition is owed after its last row, while there are any.
    fn after_rows(&mut self) -> Result<Option<Document>> {
        while let Some(mut first) = self.series.first_entry() {
            let is_owed = match (&self.stage.bounds, &self.seen) {
                (Bounds::Full, Some([_, greatest])) => compare(&first.get().owed, greatest).is_le(),
                (Bounds::Given(ends), _) => compare(&first.get().owed, &ends[1]).is_lt(),
                _ => false,
            };
            if is_owed {
                return first.get_mut().generate(self.stage).map(Some);
            }
            first.remove();
        }
        Ok(None)
    }
}

impl Series {
    fn generate(&mut self, stage: &Densify) -> Result<Document> {
        let (mut document, next) = (self.fields.clone(), stage.step.after(&self.owed)?);
        assign(&mut document, stage.field.as_str(), std::mem::replace(&mut self.owed, next));
        Ok(document)
    }
}
