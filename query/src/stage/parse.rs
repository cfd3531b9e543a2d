//! From BSON to stages.

use bson::Bson;
use sonde_model::value::MAX_DEPTH;

use super::{Group, Sort, Stage};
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
];

fn stages() -> impl Iterator<Item = &'static (&'static str, Parser)> {
    CORE.iter().chain(super::window::STAGES)
}

/// MongoDB's limit. It also bounds the stack, on which each stage calls the one before.
const MAX_STAGES: usize = 1000;

pub fn parse_pipeline(pipeline: &[Bson], variables: &Variables) -> Result<Vec<Stage>> {
    if pipeline.len() > MAX_STAGES {
        return Err(Error::invalid(7749501, format!("a pipeline has at most {MAX_STAGES} stages")));
    }
    pipeline.iter().map(|stage| parse_stage(stage, variables)).collect()
}

fn parse_stage(source: &Bson, variables: &Variables) -> Result<Stage> {
    if !fits(source, MAX_DEPTH) {
        let message = format!("a stage nests more than {MAX_DEPTH} levels deep; flatten it");
        return Err(Error::invalid(code::OVERFLOW, message));
    }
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

fn fits(value: &Bson, levels: usize) -> bool {
    let fits_below = |inner| levels > 0 && fits(inner, levels - 1);
    match value {
        Bson::Document(fields) => fields.values().all(fits_below),
        Bson::Array(items) => items.iter().all(fits_below),
        _ => true,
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
