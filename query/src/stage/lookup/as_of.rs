//! Recognises an as-of join: a `$lookup` of the last document at or before each row, or the first after.
//!
//! ```text
//! let: {t: "$timestamp", d: "$deviceId"}
//! pipeline: [{$match: {$expr: {$and: [{$eq: ["$device", "$$d"]}, {$lte: ["$from", "$$t"]}]}}},
//!            {$sort: {from: -1}}, {$limit: 1}]
//! ```
//!
//! Without the conditions on variables and the limit, that pipeline gives every candidate in order, and
//! so an `index` in which each row's match is a binary search.

use bson::{Bson, Document, doc};

use super::equality::Equality;
use crate::expression::Expr;
use crate::stage::bindings::Bindings;
use crate::value::{FieldPath, whole};

/// Stages that may follow the limit, since they make one document of each.
const RESHAPING: [&str; 6] =
    ["$project", "$set", "$addFields", "$unset", "$replaceWith", "$replaceRoot"];

#[derive(Clone, Debug)]
pub(super) struct AsOf {
    /// The fields that must equal something of the row, and last the one that is compared with its bound.
    pub conditions: Vec<(FieldPath, Expr)>,
    /// Whether the first condition is `localField`'s, for which null and missing are equal.
    pub has_local_field: bool,
    pub is_descending: bool,
    pub is_inclusive: bool,
    /// The `$match` stages that read nothing of the row.
    pub filters: Vec<Bson>,
    pub sort: Bson,
    pub reshapes: Vec<Bson>,
}

impl AsOf {
    pub fn recognise(
        stages: &[Bson],
        equality: Option<&Equality>,
        bindings: &Bindings,
    ) -> Option<Self> {
        let (matches, rest) =
            stages.split_at(stages.iter().take_while(|it| operand(it, "$match").is_some()).count());
        let [sort, limit, reshapes @ ..] = rest else { return None };
        let (field, direction) = operand(sort, "$sort")?.as_document()?.iter().next()?;
        let is_reshape = |stage: &Bson| {
            RESHAPING.iter().any(|name| operand(stage, name).is_some())
                && !bindings.is_read_by(stage)
        };
        (whole(operand(limit, "$limit")?) == Some(1) && reshapes.iter().all(is_reshape))
            .then_some(())?;
        let is_descending = whole(direction)? < 0;

        let mut conjuncts = Vec::new();
        for stage in matches {
            add_conjuncts(operand(stage, "$match")?.as_document()?, &mut conjuncts)?;
        }
        let mut conditions =
            Vec::from_iter(equality.map(|it| (it.foreign.clone(), Expr::Field(it.local.clone()))));
        let (mut filters, mut bound) = (Vec::new(), None);
        for conjunct in conjuncts {
            if !bindings.is_read_by(&conjunct) {
                filters.push(doc! { "$match": conjunct }.into());
                continue;
            }
            match (comparison(operand(&conjunct, "$expr")?, bindings)?, is_descending) {
                (("$eq", path, value), _) => conditions.push((path, value)),
                ((name @ ("$lt" | "$lte"), path, value), true)
                | ((name @ ("$gt" | "$gte"), path, value), false)
                    if path.as_str() == field && bound.is_none() =>
                {
                    bound = Some((name.ends_with('e'), path, value));
                }
                _ => return None,
            }
        }
        let (is_inclusive, path, value) = bound?;
        conditions.push((path, value));
        let has_local_field = equality.is_some();
        Some(Self {
            conditions,
            has_local_field,
            is_descending,
            is_inclusive,
            filters,
            sort: sort.clone(),
            reshapes: reshapes.into(),
        })
    }
}

/// The value of an object whose only field has that name.
fn operand<'a>(object: &'a Bson, name: &str) -> Option<&'a Bson> {
    object.as_document().filter(|it| it.len() == 1)?.get(name)
}

/// Adds the filters that must all hold, each with one condition.
fn add_conjuncts(filter: &Document, conjuncts: &mut Vec<Bson>) -> Option<()> {
    for (name, value) in filter {
        match (name.as_str(), operand(value, "$and")) {
            ("$and", _) => value
                .as_array()?
                .iter()
                .try_for_each(|it| add_conjuncts(it.as_document()?, conjuncts))?,
            ("$expr", Some(all)) => all
                .as_array()?
                .iter()
                .try_for_each(|it| add_conjuncts(&doc! { "$expr": it }, conjuncts))?,
            _ => conjuncts.push(doc! { name: value }.into()),
        }
    }
    Some(())
}

/// For a comparison of a field with a variable: the operator that it has with the field on the left, the
/// field, and the variable's definition.
fn comparison(expr: &Bson, bindings: &Bindings) -> Option<(&'static str, FieldPath, Expr)> {
    const MIRRORED: [[&str; 2]; 5] =
        [["$eq", "$eq"], ["$lt", "$gt"], ["$lte", "$gte"], ["$gt", "$lt"], ["$gte", "$lte"]];
    let (names, sides) =
        MIRRORED.iter().find_map(|names| Some((names, operand(expr, names[0])?)))?;
    let [Bson::String(left), Bson::String(right)] = &sides.as_array()?[..] else { return None };
    [(names[0], left, right), (names[1], right, left)].into_iter().find_map(
        |(name, field, variable)| {
            let path = FieldPath::parse(field.strip_prefix('$')?).ok()?;
            Some((name, path, bindings.definition(variable.strip_prefix("$$")?)?.clone()))
        },
    )
}
