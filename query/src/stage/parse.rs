//! From BSON to stages.

use bson::Bson;

use super::{Facet, Group, Lookup, Parser, Sort, Stage, Unwind};
use super::{auto_bucket, bucket, resample, reshape, sort, subquery, window};
use crate::error::{Error, Result, code};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::value::{Argument, natural};

const CORE: &[(&str, Parser)] = &[
    ("$match", parse_match),
    ("$group", |operand, variables| Group::parse(operand, variables).map(Stage::Group)),
    ("$sort", |operand, _| Sort::parse(operand).map(Stage::Sort)),
    ("$limit", |operand, _| parse_limit(operand)),
    ("$skip", |operand, _| count("$skip", 5107200, operand).map(Stage::Skip)),
    ("$count", |operand, _| Group::parse_count(operand).map(Stage::Group)),
    ("$sample", |operand, _| sort::parse_sample(operand).map(Stage::Sample)),
    ("$unwind", |operand, _| Unwind::parse(operand).map(Stage::Unwind)),
    ("$bucket", bucket::parse),
    ("$bucketAuto", auto_bucket::parse),
    ("$sortByCount", bucket::parse_sort_by_count),
    ("$facet", |operand, variables| Facet::parse(operand, variables).map(Stage::Facet)),
    ("$lookup", |operand, variables| Ok(Stage::Lookup(Lookup::parse(operand, variables)?.into()))),
    ("$unionWith", subquery::parse_union),
    ("$resample", resample::parse),
    // In their proper positions, these are removed before the pipeline is parsed.
    ("$merge", |_, _| bail!(40601, "$merge can only be the last stage")),
    ("$out", |_, _| bail!(40601, "$out can only be the last stage")),
    ("$documents", |_, _| {
        bail!(40602, "$documents can only start the pipeline of a $lookup or $unionWith")
    }),
];

fn stages() -> impl Iterator<Item = &'static (&'static str, Parser)> {
    CORE.iter().chain(reshape::STAGES).chain(window::STAGES)
}

impl Stage {
    pub(super) fn parse(source: &Bson, variables: &Variables) -> Result<Self> {
        let shape = r#"an object with one field, like {"$limit": 1}"#;
        let refuse = |code| invalid!(code, "a stage is {shape}, not {source}");
        let stage = source.as_document().ok_or_else(|| refuse(code::TYPE_MISMATCH))?;
        let only = stage.iter().next().filter(|_| stage.len() == 1);
        let (name, operand) = only.ok_or_else(|| refuse(40323))?;
        match stages().find(|known| known.0 == name) {
            Some((_, parse)) => parse(operand, variables),
            None => Err(Error::unsupported(40324, "stage", name, stages().map(|known| known.0))),
        }
    }
}

fn parse_match(operand: &Bson, variables: &Variables) -> Result<Stage> {
    Filter::parse(Argument::new("$match", operand).object(15959)?, variables).map(Stage::Match)
}

fn parse_limit(operand: &Bson) -> Result<Stage> {
    match count("$limit", 5107201, operand)? {
        0 => bail!(15958, "$limit must be positive; leave it out for no limit"),
        limit => Ok(Stage::Limit(limit)),
    }
}

fn count(stage: &str, code: i32, operand: &Bson) -> Result<usize> {
    let refuse = || invalid!(code, "{stage} needs a whole number of documents, not {operand}");
    natural(operand).ok_or_else(refuse)
}
