//! What a job's rows depend on, besides their own window's readings.

use std::collections::BTreeSet;

use bson::Bson;
use sonde_model::Namespace;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Inputs {
    /// What `$lookup` and `$unionWith` read, at any depth.
    pub collections: BTreeSet<Namespace>,
    /// Something that the pipeline uses, and that gives another value on each run.
    pub volatile: Option<&'static str>,
}

impl Inputs {
    /// `from` is the collection that the pipeline runs on. What is malformed is passed over.
    pub fn of(pipeline: &[Bson], from: &Namespace) -> Self {
        let mut inputs = Self::default();
        inputs.add_stages(pipeline, from);
        inputs
    }

    fn add_stages(&mut self, stages: &[Bson], from: &Namespace) {
        for (name, operand) in stages.iter().flat_map(fields) {
            match name.as_str() {
                "$sample" => self.volatile = Some("$sample"),
                "$match" => self.add_filter(operand),
                "$facet" => fields(operand).for_each(|(_, it)| self.add_stages(items(it), from)),
                "$lookup" | "$unionWith" => self.add_subquery(operand, from),
                _ => self.add_expression(operand),
            }
        }
    }

    fn add_subquery(&mut self, operand: &Bson, from: &Namespace) {
        let mut collection = operand.as_str();
        for (option, value) in fields(operand) {
            match option.as_str() {
                "from" | "coll" => collection = value.as_str(),
                "pipeline" => self.add_stages(items(value), from),
                "let" => self.add_expression(value),
                _ => {}
            }
        }
        let name = collection.map(|collection| format!("{}.{collection}", from.database()));
        self.collections.extend(name.and_then(|name| name.parse::<Namespace>().ok()));
    }

    /// Outside `$expr`, a filter's strings are only text.
    fn add_filter(&mut self, filter: &Bson) {
        for (name, operand) in fields(filter) {
            match name.as_str() {
                "$sampleRate" => self.volatile = Some("$sampleRate"),
                "$expr" => self.add_expression(operand),
                "$and" | "$or" | "$nor" => items(operand).iter().for_each(|it| self.add_filter(it)),
                _ => {}
            }
        }
    }

    fn add_expression(&mut self, source: &Bson) {
        if source.as_str().is_some_and(|text| text.split('.').next() == Some("$$NOW")) {
            self.volatile = Some("$$NOW");
        }
        items(source).iter().for_each(|item| self.add_expression(item));
        for (name, operand) in fields(source) {
            match name.as_str() {
                "$rand" => self.volatile = Some("$rand"),
                "$literal" => {}
                _ => self.add_expression(operand),
            }
        }
    }
}

fn fields(value: &Bson) -> impl Iterator<Item = (&String, &Bson)> {
    value.as_document().into_iter().flatten()
}

fn items(value: &Bson) -> &[Bson] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Why a job cannot keep its rows current if its pipeline uses `what`, and what to do.
pub(super) fn volatile_message(what: &str) -> String {
    let remedy = match what {
        "$$NOW" => "use $$windowStart or $$windowEnd, or apply $$NOW in the query of the output",
        _ => "apply it in the query of the output",
    };
    format!(
        "{what} gives another result on each run, so the job's rows cannot be current; {remedy}"
    )
}

#[cfg(test)]
mod tests {
    use bson::bson;

    use super::*;

    fn inputs(stage: Bson) -> Inputs {
        Inputs::of(&[stage], &"plant.readings".parse().unwrap())
    }

    #[test]
    fn collections_are_found_at_any_depth() {
        let inner = bson!([{ "$unionWith": "c" }, { "$unionWith": { "coll": "b" } }]);
        let lookup = bson!({ "$lookup": { "from": "a", "pipeline": inner, "as": "d" } });
        let found = inputs(bson!({ "$facet": { "e": [lookup] } })).collections;
        let names = Vec::from_iter(found.iter().map(Namespace::as_str));
        assert_eq!(names, ["plant.a", "plant.b", "plant.c"]);
    }

    #[test]
    fn only_what_is_evaluated_is_volatile() {
        let listed = bson!([{ "$documents": [{ "a": { "$rand": {} } }] }]);
        for (stage, volatile) in [
            (bson!({ "$set": { "a": { "$year": ["$$NOW"] } } }), Some("$$NOW")),
            (bson!({ "$match": { "$or": [{ "$expr": "$$NOW" }] } }), Some("$$NOW")),
            (bson!({ "$lookup": { "let": { "a": "$$NOW" } } }), Some("$$NOW")),
            (bson!({ "$unionWith": { "pipeline": listed } }), Some("$rand")),
            (bson!({ "$match": { "$sampleRate": 0.5 } }), Some("$sampleRate")),
            (bson!({ "$match": { "note": "$$NOW" } }), None),
            (bson!({ "$set": { "a": { "$literal": ["$$NOW", { "$rand": {} }] } } }), None),
            (bson!({ "$set": { "a": "$rand", "b": "$sample" } }), None),
        ] {
            assert_eq!(inputs(stage.clone()).volatile, volatile, "{stage}");
        }
    }
}
