//! Translates a window function into a `$setWindowFields`.

use bson::{Bson, Document, bson, doc};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{Expr, WindowFrame, WindowFrameBound, WindowFrameUnits};

use super::Pipeline;
use super::expression::{Scope, constant};
use super::group::{Accumulators, filtered};
use super::term::{Nulls, Term};
use crate::value::{MILLI, Type, Value};

pub(super) fn add(pipeline: &mut Pipeline, scope: Scope<'_>, expr: &Expr) -> Option<()> {
    let Expr::WindowFunction(call) = expr.clone().unalias_nested().data else { return None };
    let WindowFunctionParams { args, partition_by, order_by, window_frame, filter, .. } =
        &call.params;
    (call.params.null_treatment.is_none() && !call.params.distinct).then_some(())?;
    let mut stage = Document::new();
    match &scope.terms(partition_by)?[..] {
        [] => None,
        [only] => stage.insert("partitionBy", &only.expr),
        parts => {
            let parts = parts.iter().enumerate().map(|(at, key)| (format!("k{at}"), key.as_key()));
            stage.insert("partitionBy", Document::from_iter(parts))
        }
    };
    let keys = scope.sort_terms(order_by)?;
    // Ranks and ranges need one key, with no nulls to put in their place.
    let only_key = match &keys[..] {
        [(term, key)] if term.nulls == Nulls::Never && !term.may_be_nan => {
            Some((term.kind, key.asc))
        }
        _ => None,
    };
    let order = pipeline.sort_keys(keys)?;
    let is_sorted = !order.is_empty();
    stage.extend(is_sorted.then(|| ("sortBy".into(), order.into())));

    let mut outputs = Accumulators::new(pipeline.new_field(0));
    let number = Term::field("", Type::Integer, Nulls::Never);
    let mut frame = None;
    let term = match (call.fun.name(), &args[..]) {
        ("row_number", []) if only_key.is_some() => {
            outputs.add("$documentNumber", doc! {}, &number)
        }
        ("rank", []) if only_key.is_some() => outputs.add("$rank", doc! {}, &number),
        ("dense_rank", []) if only_key.is_some() => outputs.add("$denseRank", doc! {}, &number),
        (name @ ("lag" | "lead"), [input, rest @ ..]) if is_sorted => {
            let input = scope.column(input)?;
            let Value::Integer(rows) = rest.first().map_or(Some(Value::Integer(1)), constant)?
            else {
                return None;
            };
            let by = i32::try_from(if name == "lag" { rows.checked_neg()? } else { rows }).ok()?;
            let mut shift = doc! { "output": &input.expr, "by": by };
            if let Some(default) = rest.get(1) {
                let default =
                    scope.term(default).filter(|it| it.kind == input.kind && !it.may_be_nan)?;
                shift.insert("default", default.as_constant().map(|_| &default.expr)?);
                // The default would stand in for a missing value too.
                shift.insert("output", input.clone().nullable().as_key());
            }
            outputs.add("$shift", shift, &input)
        }
        (name, [input]) => {
            frame = Some(window(window_frame, is_sorted, only_key)?);
            let input = filtered(scope, scope.column(input)?, filter.as_deref())?;
            match name {
                "first_value" => outputs.add("$first", &input.expr, &input),
                "last_value" => outputs.add("$last", &input.expr, &input),
                _ => outputs.add_simple(name, &input)?,
            }
        }
        _ => return None,
    };
    for (_, output) in outputs.fields.iter_mut() {
        output.as_document_mut()?.extend(frame.clone().map(|it| ("window".into(), it.into())));
    }
    stage.insert("output", outputs.fields);
    pipeline.stages.push(doc! { "$setWindowFields": stage });
    pipeline.columns.push(term);
    Some(())
}

/// `only_key` is the type of the one sort key, and whether it ascends.
fn window(
    frame: &WindowFrame,
    is_sorted: bool,
    only_key: Option<(Type, bool)>,
) -> Option<Document> {
    let bounds = |distance: &dyn Fn(Value) -> Option<i64>| {
        let bound = |bound: &WindowFrameBound| {
            let at = |offset: &ScalarValue, sign: i64| match Value::of_scalar(offset)? {
                Value::Null => Some(bson!("unbounded")),
                offset => Some(Bson::Int64(distance(offset)?.checked_mul(sign)?)),
            };
            match bound {
                WindowFrameBound::Preceding(offset) => at(offset, -1),
                // In a range, that takes in the rows that tie with this one, as "current" would not.
                WindowFrameBound::CurrentRow => Some(Bson::Int64(0)),
                WindowFrameBound::Following(offset) => at(offset, 1),
            }
        };
        Some(vec![bound(&frame.start_bound)?, bound(&frame.end_bound)?])
    };
    let whole = |value| match value {
        Value::Integer(number @ ..0x7fff_ffff) => Some(number),
        _ => None,
    };
    // `analysis` has refused days unless they are UTC's.
    let millis = |value| match value {
        Value::Interval(it) if it.months == 0 && it.micros % MILLI == 0 => {
            Some(it.length() / MILLI)
        }
        _ => None,
    };
    match (frame.units, only_key) {
        _ if frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded() => {
            Some(doc! { "documents": ["unbounded", "unbounded"] })
        }
        (WindowFrameUnits::Rows, _) if is_sorted => Some(doc! { "documents": bounds(&whole)? }),
        (WindowFrameUnits::Range, Some((Type::TimestampTz, true))) => {
            Some(doc! { "range": bounds(&millis)?, "unit": "millisecond" })
        }
        _ => None,
    }
}
