//! `$bucket` and `$sortByCount`, which are each a `$group`.

use bson::{Bson, Document, bson, doc};
use sonde_model::order::{compare, type_rank};

use super::{Group, Sort, Stage};
use crate::error::Result;
use crate::expression::{Expr, Variables};
use crate::value::{Argument, Signature};

const BUCKET: Signature = Signature::new(40201, 40197)
    .requires(&[("groupBy", 40198), ("boundaries", 40198)])
    .accepts(&["default", "output"]);

pub(super) fn parse_sort_by_count(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let code = match operand {
        Bson::Document(_) => 40147,
        Bson::String(_) => 40148,
        _ => 40149,
    };
    let id = computed(Argument::new("$sortByCount", operand), code)?;
    let group = Group::parse(&bson!({ "_id": id, "count": { "$sum": 1 } }), variables)?;
    let sort = Sort::parse(&bson!({ "count": -1 }))?;
    Ok(Stage::Sequence(vec![Stage::Group(group), Stage::Sort(sort)]))
}

/// Groups come out in order of key, so buckets need no sort.
pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options = BUCKET.check("$bucket", operand)?;
    let value = Expr::parse(computed(options.arg("groupBy"), 40202)?, variables)?;
    let boundaries = parse_boundaries(options.arg("boundaries"), variables)?;
    let default = options.arg("default").given().map(|it| constant(it, 40195, variables));
    let default = default.transpose()?;
    if let Some(default) = &default {
        let passed = boundaries.partition_point(|boundary| compare(boundary, default).is_le());
        if (1..boundaries.len()).contains(&passed) {
            return Err(options.arg("default").malformed(40199, "a value outside the boundaries"));
        }
    }
    let output = options.arg("output").given().map(|output| output.object(40196));
    let mut group = parse_output(output.transpose()?, variables)?;
    group.key = vec![Expr::bucket(value, boundaries, default)];
    Ok(Stage::Group(group))
}

/// Accepts a field path or an operator's call. A constant would put all rows in one bucket.
pub(super) fn computed(argument: Argument<'_>, code: i32) -> Result<&Bson> {
    let source = argument.or_null();
    let first = source.as_str().or_else(|| Some(source.as_document()?.keys().next()?));
    match first.is_some_and(|text| text.starts_with('$')) {
        true => Ok(source),
        false => Err(argument.malformed(code, "a \"$field\" or an expression")),
    }
}

/// One group with the given accumulators, or else a count.
pub(super) fn parse_output(output: Option<&Document>, variables: &Variables) -> Result<Group> {
    let mut fields = output.cloned().unwrap_or_else(|| doc! { "count": { "$sum": 1 } });
    if fields.insert("_id", Bson::Null).is_some() {
        bail!(15948, "a bucket's _id is its bounds; rename that output");
    }
    Group::parse(&fields.into(), variables)
}

fn parse_boundaries(source: Argument<'_>, variables: &Variables) -> Result<Vec<Bson>> {
    let refuse = |code| source.malformed(code, "two or more ascending values of one type");
    let items = source.array(40200)?.iter().map(|item| Argument::new("a boundary", item));
    let boundaries = items.map(|item| constant(item, 40191, variables));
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

fn constant(source: Argument<'_>, code: i32, variables: &Variables) -> Result<Bson> {
    match Expr::parse(source.or_null(), variables)? {
        Expr::Constant(value) => Ok(value.unwrap_or(Bson::Null)),
        _ => Err(source.malformed(code, "a constant")),
    }
}
