//! `$bucket` and `$sortByCount`, which are each a `$group`.

use bson::{Bson, Document, bson, doc};
use sonde_model::order::{compare, type_rank};

use super::{Group, Sort, Stage, options};
use crate::error::{Error, Result};
use crate::expression::{Expr, Variables};

const COMPUTED: &str = "a \"$field\" or an expression";

pub(super) fn parse_sort_by_count(operand: &Bson, variables: &Variables) -> Result<Stage> {
    if !options::is_computed(operand) {
        let code = match operand {
            Bson::Document(_) => 40147,
            Bson::String(_) => 40148,
            _ => 40149,
        };
        return Err(options::needs("$sortByCount", code, COMPUTED, operand));
    }
    let group = Group::parse(&bson!({ "_id": operand, "count": { "$sum": 1 } }), variables)?;
    let sort = Sort::parse(&bson!({ "count": -1 }))?;
    Ok(Stage::Sequence(vec![Stage::Group(group), Stage::Sort(sort)]))
}

/// Groups come out in order of key, so buckets need no sort.
pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let names = ["groupBy", "boundaries", "default", "output"];
    let [value, boundaries, default, output] =
        options::named("$bucket", names, [40201, 40197], operand)?;
    let (Some(value), Some(boundaries)) = (value, boundaries) else {
        return Err(Error::invalid(40198, "$bucket needs groupBy and boundaries"));
    };
    let value = parse_group_by("$bucket", 40202, value, variables)?;
    let boundaries = parse_boundaries(boundaries, variables)?;
    let default =
        default.map(|source| constant("default", 40195, source, variables)).transpose()?;
    if let Some(default) = &default {
        let passed = boundaries.partition_point(|boundary| compare(boundary, default).is_le());
        if (1..boundaries.len()).contains(&passed) {
            let wanted = "a value outside the boundaries";
            return Err(options::needs("$bucket's default", 40199, wanted, default));
        }
    }
    let output = output.map(|output| options::object("$bucket's output", 40196, output));
    let mut group = parse_output(output.transpose()?, variables)?;
    group.key = vec![Expr::bucket(value, boundaries, default)];
    Ok(Stage::Group(group))
}

pub(super) fn parse_group_by(
    stage: &str,
    code: i32,
    source: &Bson,
    variables: &Variables,
) -> Result<Expr> {
    if !options::is_computed(source) {
        return Err(options::needs(&format!("{stage}'s groupBy"), code, COMPUTED, source));
    }
    Expr::parse(source, variables)
}

/// One group with the given accumulators, or else a count.
pub(super) fn parse_output(output: Option<&Document>, variables: &Variables) -> Result<Group> {
    let mut fields = output.cloned().unwrap_or_else(|| doc! { "count": { "$sum": 1 } });
    if fields.insert("_id", Bson::Null).is_some() {
        return Err(Error::invalid(15948, "a bucket's _id is its bounds; rename that output"));
    }
    Group::parse(&fields.into(), variables)
}

fn parse_boundaries(source: &Bson, variables: &Variables) -> Result<Vec<Bson>> {
    let refuse = |code| {
        let wanted = "an array of two or more ascending values of one type";
        options::needs("$bucket's boundaries", code, wanted, source)
    };
    let items = source.as_array().ok_or_else(|| refuse(40200))?.iter();
    let boundaries = items.map(|item| constant("boundaries", 40191, item, variables));
    let boundaries = boundaries.collect::<Result<Vec<_>>>()?;
    if boundaries.len() < 2 {
        return Err(refuse(40192));
    }
    for pair in boundaries.windows(2) {
        if type_rank(&pair[0]) != type_rank(&pair[1]) {
            return Err(refuse(40193));
        } else if compare(&pair[0], &pair[1]).is_ge() {
            return Err(refuse(40194));
        }
    }
    Ok(boundaries)
}

fn constant(option: &str, code: i32, source: &Bson, variables: &Variables) -> Result<Bson> {
    match Expr::parse(source, variables)? {
        Expr::Constant(value) => Ok(value.unwrap_or(Bson::Null)),
        _ => Err(options::needs(&format!("$bucket's {option}"), code, "a constant", source)),
    }
}
