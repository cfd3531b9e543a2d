//! Finds the rows of a job that a delete leaves no readings for.
//!
//! A job cannot rerun a window whose readings have expired, so a delete removes those rows itself. It
//! follows each field that it selects devices by through the job's pipeline, to where the rows have
//! it. After `{$group: {_id: {sensor: "$deviceId"}}}`, a delete of `{deviceId: "a"}` takes the rows
//! that match `{"_id.key.sensor": "a"}`, in the windows that its time range covers whole.

use std::iter::repeat;

use bson::{Bson, DateTime, Document, doc};
use sonde_cluster::Job;
use sonde_model::{MAX_TIME, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange};

use super::JobSettings;
use crate::error::Result;
use crate::expression::Variables;
use crate::stage::{Stage, parse_pipeline, root};
use crate::value::is_operator;

/// How many copies of one field are followed.
const MAX_PLACES: usize = 16;

/// A filter for the job's rows that are made only of readings that match `filter`, whose times are
/// `time`. `None` unless it selects by device and time alone, and the rows tell its devices apart.
pub(crate) fn rows_made_of(
    job: &Job,
    spec: &ReadingsSpec,
    filter: &Document,
    time: TimeRange,
) -> Result<Option<Document>> {
    let settings = JobSettings::from_document(&job.settings)?;
    let sources = settings.pipeline.clone().unwrap_or_else(|| vec![group_by_device(spec)]);
    let date = || Some(DateTime::now().into());
    let names = ["NOW", "windowStart", "windowEnd"].into_iter();
    let variables = names.fold(Variables::default(), |all, name| all.with_constant(name, date()));
    let stages = parse_pipeline(&sources, &variables)?;
    let lineage = Lineage { spec, stages: stages.iter().zip(&sources).collect() };
    let Some(devices) = lineage.translate(filter, true).filter(|_| !time.is_empty()) else {
        return Ok(None);
    };

    let (windows, mut conditions) = (settings.windows()?, vec![devices]);
    if time.first > MIN_TIME {
        let from = windows.containing(time.first / MILLI_NANOS - 1)?.dates().1;
        conditions.push(doc! { "_id.window": { "$gte": from } });
    }
    if time.last < MAX_TIME {
        let before = windows.containing((time.last + 1) / MILLI_NANOS)?.dates().0;
        conditions.push(doc! { "_id.window": { "$lt": before } });
    }
    Ok(Some(doc! { "$and": conditions }))
}

/// A stage that has the keys of a job with no pipeline.
fn group_by_device(spec: &ReadingsSpec) -> Bson {
    let mut key = Document::new();
    for field in &spec.device_fields {
        nest(&mut key, field, format!("${field}").into());
    }
    match &spec.device_fields[..] {
        [only] => doc! { "$group": { "_id": format!("${only}") } }.into(),
        _ => doc! { "$group": { "_id": key } }.into(),
    }
}

fn nest(document: &mut Document, path: &str, value: Bson) {
    let Some((name, rest)) = path.split_once('.') else {
        return drop(document.insert(path, value));
    };
    if let Bson::Document(inner) = document.entry(name).or_insert(Document::new().into()) {
        nest(inner, rest, value);
    }
}

struct Lineage<'a> {
    spec: &'a ReadingsSpec,
    /// Each parsed, and as it was written.
    stages: Vec<(&'a Stage, &'a Bson)>,
}

impl Lineage<'_> {
    /// A filter's conditions on devices, as conditions on rows. Where all of them must hold
    /// (`is_conjunct`), a range of time is left out. `None` if it has any other condition.
    fn translate(&self, filter: &Document, is_conjunct: bool) -> Option<Document> {
        let mut conditions = vec![Document::new()];
        for (name, operand) in filter {
            if matches!(name.as_str(), "$and" | "$or" | "$nor") {
                let translate = |part: &Bson| {
                    self.translate(part.as_document()?, is_conjunct && name == "$and")
                };
                let parts: Option<Vec<_>> = operand.as_array()?.iter().map(translate).collect();
                conditions.push(doc! { name: parts? });
            } else if self.spec.device_fields.iter().any(|field| below(field, name).is_some()) {
                let place = self.place_in_rows(name)?;
                conditions.push(doc! { place: operand.clone() });
            } else if !(is_conjunct && *name == self.spec.time_field && is_range(operand)) {
                return None;
            }
        }
        Some(doc! { "$and": conditions })
    }

    /// Where a row has the value that all its readings had at `path`.
    fn place_in_rows(&self, path: &str) -> Option<String> {
        let mut places = vec![path.to_owned()];
        for (stage, source) in &self.stages {
            let (name, operand) = source.as_document()?.iter().next()?;
            let (expression, at) = match name.as_str() {
                "$group" => (operand.as_document()?.get("_id"), "_id"),
                "$sortByCount" => (Some(operand), "_id"),
                "$replaceRoot" => (operand.as_document()?.get("newRoot"), ""),
                "$project" | "$set" | "$addFields" | "$replaceWith" => (Some(operand), ""),
                // These add fields or rows beside what is there.
                "$setWindowFields" | "$fill" | "$densify" => continue,
                _ => (None, ""),
            };
            let mut next =
                Vec::from_iter(places.iter().filter(|it| stage.keeps(root(it))).cloned());
            for (expression, place) in expression.into_iter().flat_map(|it| repeat(it).zip(&places))
            {
                add_copies(expression, at, place, &mut next);
            }
            // Copies of copies could otherwise double with each stage.
            next.truncate(MAX_PLACES);
            places = next;
        }
        let place = places.into_iter().find(|place| !place.is_empty())?;
        Some(below("_id", &place).map_or_else(|| place.clone(), |rest| join("_id.key", rest)))
    }
}

/// Adds the places where an expression that is stored at `at` has the value of `path` unchanged.
fn add_copies(expression: &Bson, at: &str, path: &str, places: &mut Vec<String>) {
    match expression {
        Bson::String(text) => {
            let rest = text.strip_prefix('$').and_then(|field| below(field, path));
            places.extend(rest.map(|rest| join(at, rest)));
        }
        Bson::Document(fields) => {
            for (name, inner) in fields.iter().filter(|(name, _)| !is_operator(name)) {
                add_copies(inner, &join(at, name), path, places);
            }
        }
        _ => {}
    }
}

/// The rest of `path`, if it is `outer` or lies inside that.
fn below<'a>(outer: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(outer)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

fn join(outer: &str, inner: &str) -> String {
    let dot = if outer.is_empty() || inner.is_empty() { "" } else { "." };
    format!("{outer}{dot}{inner}")
}

/// Whether a condition is only comparisons with dates.
fn is_range(condition: &Bson) -> bool {
    let is_bound = |(operator, operand): (&String, &Bson)| {
        matches!(operator.as_str(), "$gt" | "$gte" | "$lt" | "$lte")
            && operand.as_datetime().is_some()
    };
    condition.as_document().is_some_and(|it| !it.is_empty() && it.iter().all(is_bound))
}

#[cfg(test)]
mod tests {
    use bson::bson;

    use super::*;

    fn place(path: &str, pipeline: Bson) -> Option<String> {
        let sources = pipeline.as_array().unwrap();
        let stages = parse_pipeline(sources, &Variables::default()).unwrap();
        let stages = stages.iter().zip(sources).collect();
        Lineage { spec: &ReadingsSpec::default(), stages }.place_in_rows(path)
    }

    #[test]
    fn a_device_is_followed_only_where_it_is_copied_unchanged() {
        let by = |key: Bson| bson!({ "$group": { "_id": key, "any": { "$first": "$m" } } });
        for (pipeline, expected) in [
            (bson!([{ "$match": { "t": 1 } }, { "$limit": 5 }]), Some("m.id")),
            (bson!([by(bson!("$m"))]), Some("_id.key.id")),
            (bson!([by(bson!({ "s": "$m.id", "t": "$t" }))]), Some("_id.key.s")),
            (bson!([by(bson!("$m.id")), { "$project": { "_id": 0, "s": "$_id" } }]), Some("s")),
            (
                bson!([{ "$set": { "m": 1, "s": "$m" } }, { "$sortByCount": "$s" }]),
                Some("_id.key.id"),
            ),
            (bson!([by(bson!("$m.site"))]), None),
            (bson!([by(bson!({ "$toUpper": "$m.id" }))]), None),
            (bson!([{ "$set": { "m": "$mode" } }, by(bson!("$m"))]), None),
        ] {
            assert_eq!(place("m.id", pipeline.clone()).as_deref(), expected, "{pipeline}");
        }
    }
}
