//! Translates `GROUP BY` and its aggregates into a `$group`.

use bson::{Bson, Document, doc};
use datafusion::logical_expr::expr::{AggregateFunction, AggregateFunctionParams};
use datafusion::logical_expr::{Aggregate, Expr, SortExpr};

use super::Pipeline;
use super::expression::{Scope, constant};
use super::term::{Nulls, Term};
use crate::value::{Type, Value};

pub(super) fn add(pipeline: &mut Pipeline, scope: Scope<'_>, aggregate: &Aggregate) -> Option<()> {
    let keys = scope.terms(&aggregate.group_expr)?;
    let (id, mut columns) = match &keys[..] {
        [] => (Bson::Null, Vec::new()),
        [only] => (only.expr.clone(), vec![only.moved_to("_id")]),
        _ => {
            let parts = keys.iter().enumerate().map(|(at, key)| (format!("k{at}"), key.as_key()));
            let moved =
                keys.iter().enumerate().map(|(at, key)| key.moved_to(&format!("_id.k{at}")));
            (Document::from_iter(parts).into(), moved.collect())
        }
    };
    let mut accumulators = Accumulators::new("a".into());
    let mut row_if_empty = Vec::new();
    for expr in &aggregate.aggr_expr {
        let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else { return None };
        columns.push(accumulators.add_call(pipeline, scope, &call, &aggregate.group_expr)?);
        row_if_empty.push(if call.func.name() == "count" { 0.into() } else { Bson::Null });
    }
    let mut group = doc! { "_id": id };
    group.extend(accumulators.fields);
    pipeline.stages.push(doc! { "$group": group });
    pipeline.columns = columns;
    pipeline.row_if_empty = keys.is_empty().then_some(row_if_empty);
    Some(())
}

/// The output fields of a `$group`, a `$setWindowFields` or a `$resample`.
pub struct Accumulators {
    prefix: String,
    pub fields: Document,
}

impl Accumulators {
    pub fn new(prefix: String) -> Self {
        Self { prefix, fields: Document::new() }
    }

    /// The field that holds its result, which has values like those of `like`.
    pub fn add(&mut self, operator: &str, operand: impl Into<Bson>, like: &Term) -> Term {
        let accumulator = Bson::from(doc! { operator: operand.into() });
        let known = self.fields.iter().find(|(_, known)| **known == accumulator);
        let name = known
            .map_or_else(|| format!("{}{}", self.prefix, self.fields.len()), |it| it.0.clone());
        self.fields.insert(&name, accumulator);
        like.moved_to(&name).nullable()
    }

    /// An aggregate of one argument, which ignores nulls.
    pub fn add_simple(&mut self, name: &str, input: &Term) -> Option<Term> {
        if name == "count" {
            let counted = match input.nulls {
                Nulls::Never => Bson::Int32(1),
                _ => doc! { "$cond": [input.is_present(), 1, 0] }.into(),
            };
            let count = self.add("$sum", counted, &Term::field("", Type::Integer, Nulls::Never));
            return (!input.is_converted).then_some(Term { nulls: Nulls::Never, ..count });
        }
        let can_add = input.kind.is_number() || input.kind == Type::Interval;
        let mean = Term {
            kind: if input.kind.is_number() { Type::Double } else { input.kind },
            ..input.clone()
        };
        let is_nan = |term: &Term| doc! { "$eq": [&term.expr, f64::NAN] };
        match name {
            _ if input.is_converted => None,
            "sum" if can_add => {
                let (sum, count) =
                    (self.add("$sum", &input.expr, input), self.add_simple("count", input)?);
                let unless_empty = doc! { "$cond": [{ "$gt": [&count.expr, 0] }, &sum.expr, null] };
                Some(Term {
                    bits: u64::BITS,
                    ..Term::of(unless_empty, input.kind, &[&sum, &count])?
                })
            }
            "avg" if can_add => Some(self.add("$avg", &input.expr, &mean)),
            "max" if input.may_be_nan => {
                let (least, greatest) =
                    (self.add("$min", &input.expr, input), self.add("$max", &input.expr, input));
                let either = doc! { "$cond": [is_nan(&least), f64::NAN, &greatest.expr] };
                Term::of(either, input.kind, &[&least, &greatest])
            }
            "min" if input.may_be_nan => {
                let least =
                    self.add("$min", doc! { "$cond": [is_nan(input), null, &input.expr] }, input);
                Term::call("$ifNull", input.kind, &[&least, &self.add("$max", &input.expr, input)])
            }
            "max" | "bool_or" => Some(self.add("$max", &input.expr, input)),
            "min" | "bool_and" => Some(self.add("$min", &input.expr, input)),
            _ if input.may_be_nan || !input.kind.is_number() => None,
            "stddev_pop" => Some(self.add("$stdDevPop", &input.expr, &mean)),
            "stddev" => Some(self.add("$stdDevSamp", &input.expr, &mean)),
            "var_pop" | "var" => {
                let deviation = self.add_simple(&name.replace("var", "stddev"), input)?;
                Term::call("$multiply", Type::Double, &[&deviation, &deviation])
            }
            _ => None,
        }
    }

    fn add_call(
        &mut self,
        pipeline: &mut Pipeline,
        scope: Scope<'_>,
        call: &AggregateFunction,
        keys: &[Expr],
    ) -> Option<Term> {
        let AggregateFunctionParams { args, distinct, filter, order_by, null_treatment } =
            &call.params;
        null_treatment.is_none().then_some(())?;
        let input = filtered(scope, scope.column(args.first()?)?, filter.as_deref())?;
        match (call.func.name(), &args[1..]) {
            // Each group holds its distinct values, which suits names but not measurements.
            ("count", []) if *distinct && input.kind == Type::Text && !input.is_converted => {
                let values = self.add("$addToSet", &input.expr, &input);
                let count = doc! { "$size": { "$setDifference": [&values.expr, [null]] } };
                Some(Term { nulls: Nulls::Never, ..Term::of(count, Type::Integer, &[&values])? })
            }
            _ if *distinct => None,
            (name @ ("first_value" | "last_value"), []) if filter.is_none() => {
                let is_key =
                    |key: &&SortExpr| keys.iter().any(|it| it.clone().unalias() == key.expr);
                let order = Vec::from_iter(order_by.iter().filter(|it| !is_key(it)).cloned());
                if order.is_empty() {
                    return Some(self.add("$first", &input.expr, &input));
                }
                let order = pipeline.sort_keys(scope.sort_terms(&order)?)?;
                let operator = if name == "first_value" { "$top" } else { "$bottom" };
                Some(self.add(operator, doc! { "sortBy": order, "output": &input.expr }, &input))
            }
            (name @ ("percentile_cont" | "percentile_disc"), [fraction]) => {
                let is_plain = input.kind.is_number() && input.fits_a_double() && !input.may_be_nan;
                (is_plain && !input.is_converted && order_by.iter().all(|it| it.asc))
                    .then_some(())?;
                let Value::Double(fraction @ 0.0..=1.0) = constant(fraction)? else { return None };
                let operator =
                    if name == "percentile_cont" { "$percentileCont" } else { "$percentileDisc" };
                Some(self.add(operator, doc! { "input": &input.expr, "p": fraction }, &input))
            }
            (name, []) => self.add_simple(name, &input),
            _ => None,
        }
    }
}

/// Makes the input null in the rows that a `FILTER` leaves out.
pub(super) fn filtered(scope: Scope<'_>, input: Term, filter: Option<&Expr>) -> Option<Term> {
    let Some(filter) = filter else { return Some(input) };
    let null = Term::constant(&Value::Null, input.kind).filter(|_| !input.is_converted)?;
    let chosen = Term::call("$cond", input.kind, &[&scope.truth(filter, true)?, &input, &null])?;
    Some(Term { bits: input.bits, ..chosen })
}
