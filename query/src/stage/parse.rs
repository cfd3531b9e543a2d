//! From BSON to stages.

use bson::Bson;
use sonde_model::value::MAX_DEPTH;

use super::{Group, Sort, Stage};
use crate::error::{Error, Result, code};
use crate::filter::Filter;
use crate::value::whole;

type Parser = fn(&Bson) -> Result<Stage>;

const STAGES: &[(&str, Parser)] = &[
    ("$match", parse_match),
    ("$group", |operand| Group::parse(operand).map(Stage::Group)),
    ("$sort", |operand| Sort::parse(operand).map(Stage::Sort)),
    ("$limit", parse_limit),
    ("$skip", |operand| count("$skip", 5107200, operand).map(Stage::Skip)),
    ("$count", |operand| Group::parse_count(operand).map(Stage::Group)),
];

/// MongoDB's limit. It also bounds the stack, on which each stage calls the one before.
const MAX_STAGES: usize = 1000;

pub fn parse_pipeline(pipeline: &[Bson]) -> Result<Vec<Stage>> {
    if pipeline.len() > MAX_STAGES {
        return Err(Error::invalid(7749501, format!("a pipeline has at most {MAX_STAGES} stages")));
    }
    pipeline.iter().map(parse_stage).collect()
}

fn parse_stage(source: &Bson) -> Result<Stage> {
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
    match STAGES.iter().find(|known| known.0 == name) {
        Some((_, parse)) => parse(operand),
        None => Err(Error::unsupported(40324, "stage", name, STAGES.iter().map(|known| known.0))),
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

fn parse_match(operand: &Bson) -> Result<Stage> {
    let refuse = || Error::invalid(15959, format!("$match needs an object, not {operand}"));
    Filter::parse(operand.as_document().ok_or_else(refuse)?).map(Stage::Match)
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
