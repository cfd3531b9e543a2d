//! `$densify`, which adds a document at each step of a series that has none.

mod walk;

use std::mem::discriminant;
use std::sync::Arc;

use bson::Bson;
use sonde_model::order::compare;

use super::options::Options;
use super::{add_time, is_within};
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::stage::{Host, Row, Rows, Sort, SortKey, Stage, Transform, bounds};
use crate::value::calendar::Unit;
use crate::value::{FieldPath, FieldSet, Number, type_name, whole};
use walk::Walk;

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
    let field = bounds::output_path(options.required("field", "a string", Bson::as_str)?)?;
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
        Err(Error::invalid(code, format!("the bounds {source} of $densify {why}")))
    }
}

impl Transform for Densify {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        let leading = if matches!(self.bounds, Bounds::Full) { &[][..] } else { &self.partition };
        let paths = leading.iter().chain([&self.field]).cloned();
        let keys = paths.map(|path| SortKey { path, descending: false, whole: false }).collect();
        let rows = Sort { keys, limit: None }.apply(input, host.budget())?.peekable();
        let reservation = host.budget().reserve("$densify");
        let mut walk = Walk::new(self, rows, reservation);
        let documents =
            std::iter::from_fn(move || host.check().and_then(|()| walk.next()).transpose());
        Ok(Box::new(documents.zip(0u64..).map(|(document, place)| {
            Ok(Row { rank: place.to_be_bytes().into(), document: document? })
        })))
    }

    fn add_fields_read(&self, needs: &mut FieldSet) -> bool {
        self.partition.iter().chain([&self.field]).for_each(|path| needs.add(path));
        true
    }
}
