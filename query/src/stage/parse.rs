//! From BSON to stages.

use std::sync::Arc;

use bson::Bson;

use super::auto_bucket::AutoBucket;
use super::union::Union;
use super::{Facet, Group, Lookup, Sort, Stage, Unwind, bounds, bucket, options, reshape, sample};
use crate::error::{Error, Result, code};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::value::whole;

pub(super) type Parser = fn(&Bson, &Variables) -> Result<Stage>;

const CORE: &[(&str, Parser)] = &[
    ("$match", parse_match),
    ("$group", |operand, variables| Group::parse(operand, variables).map(Stage::Group)),
    ("$sort", |operand, _| Sort::parse(operand).map(Stage::Sort)),
    ("$limit", |operand, _| parse_limit(operand)),
    ("$skip", |operand, _| count("$skip", 5107200, operand).map(Stage::Skip)),
    ("$count", |operand, _| Group::parse_count(operand).map(Stage::Group)),
    ("$sample", |operand, _| sample::parse(operand).map(Stage::Sample)),
    ("$unwind", |operand, _| Unwind::parse(operand).map(Stage::Unwind)),
    ("$bucket", bucket::parse),
    ("$bucketAuto", |operand, variables| {
        Ok(Stage::Transform(Arc::new(AutoBucket::parse(operand, variables)?)))
    }),
    ("$sortByCount", bucket::parse_sort_by_count),
    ("$facet", |operand, variables| Facet::parse(operand, variables).map(Stage::Facet)),
    ("$lookup", |operand, variables| Ok(Stage::Lookup(Lookup::parse(operand, variables)?.into()))),
    ("$unionWith", |operand, variables| {
        Ok(Stage::Transform(Arc::new(Union::parse(operand, variables)?)))
    }),
    // Where these are in place, they are taken off before the pipeline is parsed.
    ("$merge", |_, _| Err(Error::invalid(40601, "$merge can only be the last stage"))),
    ("$out", |_, _| Err(Error::invalid(40601, "$out can only be the last stage"))),
    ("$documents", |_, _| {
        let message = "$documents can only start the pipeline of a $lookup or $unionWith";
        Err(Error::invalid(40602, message))
    }),
];

fn stages() -> impl Iterator<Item = &'static (&'static str, Parser)> {
    CORE.iter().chain(reshape::STAGES).chain(super::window::STAGES)
}

pub fn parse_pipeline(pipeline: &[Bson], variables: &Variables) -> Result<Vec<Stage>> {
    bounds::check_pipeline(pipeline)?;
    pipeline.iter().map(|stage| parse_stage(stage, variables)).collect()
}

pub(super) fn parse_stage(source: &Bson, variables: &Variables) -> Result<Stage> {
    let refuse = |code| {
        let message =
            format!("a stage is an object with one field, like {{\"$limit\": 1}}, not {source}");
        Error::invalid(code, message)
    };
    let stage = source.as_document().ok_or_else(|| refuse(code::TYPE_MISMATCH))?;
    let only = stage.iter().next().filter(|_| stage.len() == 1);
    let (name, operand) = only.ok_or_else(|| refuse(40323))?;
    match stages().find(|known| known.0 == name) {
        Some((_, parse)) => parse(operand, variables),
        None => Err(Error::unsupported(40324, "stage", name, stages().map(|known| known.0))),
    }
}

/// The stages of a pipeline that is the operand of another stage.
pub(super) fn sub_pipeline<'a>(
    stage: &str,
    [not_array, not_stage]: [i32; 2],
    source: &'a Bson,
) -> Result<&'a [Bson]> {
    let refuse = |code| options::needs(stage, code, "an array of stages", source);
    match source.as_array() {
        Some(stages) if stages.iter().all(|stage| stage.as_document().is_some()) => Ok(stages),
        Some(_) => Err(refuse(not_stage)),
        None => Err(refuse(not_array)),
    }
}

pub(super) fn names(stages: &[Bson]) -> impl Iterator<Item = &str> {
    stages.iter().filter_map(|stage| Some(stage.as_document()?.keys().next()?.as_str()))
}

pub(super) fn forbid(within: &str, code: i32, forbidden: &[&str], stages: &[Bson]) -> Result<()> {
    match names(stages).find(|name| forbidden.contains(name)) {
        Some(name) => Err(Error::invalid(code, format!("{name} cannot be used inside {within}"))),
        None => Ok(()),
    }
}

fn parse_match(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let refuse = || Error::invalid(15959, format!("$match needs an object, not {operand}"));
    Filter::parse(operand.as_document().ok_or_else(refuse)?, variables).map(Stage::Match)
}

fn parse_limit(operand: &Bson) -> Result<Stage> {
    match count("$limit", 5107201, operand)? {
        0 => Err(Error::invalid(15958, "$limit must be positive; leave it out for no limit")),
        limit => Ok(Stage::Limit(limit)),
    }
}

fn count(stage: &str, code: i32, operand: &Bson) -> Result<usize> {
    whole(operand).and_then(|count| count.try_into().ok()).ok_or_else(|| {
        Error::invalid(code, format!("{stage} needs a whole number of documents, not {operand}"))
    })
}
