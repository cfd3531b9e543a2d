//! Accumulators as window functions.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;

use bson::Bson;
use sonde_model::Kind;
use sonde_model::order::compare;

use super::sliding::{incremental, joined};
use super::{Aggregate, Column, ordered, value_at};
use crate::accumulator::{By, Function, elements, is_counted};
use crate::value::{Moments, Number, Scalar, Subtotal, present};

pub(super) fn start(function: &Function, input: Column, slides: bool) -> Aggregate<'_> {
    let edge = |input: Column, end: fn(Range<usize>) -> Option<usize>| -> Aggregate<'_> {
        Box::new(move |rows| Ok(end(rows).map_or(Bson::Null, |row| value_at(&input, row))))
    };
    match function {
        Function::Count => Box::new(|rows| Ok(Number::integer(rows.len() as i128, false).into())),
        Function::CountValues => {
            let one = move |row| i128::from(is_counted(Some(&value_at(&input, row))));
            let mut count = joined(one, |a, b| a + b);
            Box::new(move |rows| Ok(Number::integer(count(rows), false).into()))
        }
        Function::Sum => {
            let mut total = totals(input);
            Box::new(move |rows| Ok(narrowed(total(rows).sum(), slides)))
        }
        Function::Average => {
            let mut total = totals(input);
            Box::new(move |rows| Ok(total(rows).average()))
        }
        Function::Min => extreme(input, Ordering::is_lt),
        Function::Max => extreme(input, if slides { Ordering::is_ge } else { Ordering::is_gt }),
        Function::First => edge(input, |mut rows| rows.next()),
        Function::Last => edge(input, |mut rows| rows.next_back()),
        Function::Deviation { sample } => deviation(input, *sample, slides),
        Function::Push { flatten } => list(input, *flatten),
        Function::Set { flatten } => ordered::set(input, *flatten),
        Function::Percentiles(wanted) => ordered::percentiles(input, wanted),
        Function::Pick(pick) if matches!(pick.by, By::Rank) => Box::new(move |rows| {
            let size = pick.size.most().min(rows.len());
            let first = if pick.greatest { rows.end - size } else { rows.start };
            Ok((first..first + size).map(|row| value_at(&input, row)).collect())
        }),
        Function::Pick(pick) => ordered::pick(input, pick),
        Function::MergeObjects => growing(function, input),
    }
}

fn totals(input: Column) -> impl FnMut(Range<usize>) -> Subtotal {
    joined(move |row| Subtotal::of(Number::of(&value_at(&input, row))), Subtotal::join)
}

/// MongoDB's sliding sums of integers are ints wherever they fit.
fn narrowed(sum: Bson, slides: bool) -> Bson {
    match sum {
        Bson::Int64(sum) if slides => Number::integer(sum.into(), false).into(),
        sum => sum,
    }
}

/// `wins` is given how a later value compares with an earlier one.
fn extreme<'a>(input: Column, wins: fn(Ordering) -> bool) -> Aggregate<'a> {
    let value = move |row| value_at(&input, row);
    let (counted, compared) = (value.clone(), value.clone());
    let better = move |earlier: Option<usize>, later| match earlier.zip(later) {
        Some((a, b)) if wins(compare(&compared(b), &compared(a))) => later,
        _ => earlier.or(later),
    };
    let mut best = joined(move |row| present(Some(&counted(row))).map(|_| row), better);
    Box::new(move |rows| Ok(best(rows).map_or(Bson::Null, &value)))
}

fn double(value: &Bson) -> Option<f64> {
    Number::of(value).map(Number::to_double)
}

fn deviation<'a>(input: Column, sample: bool, slides: bool) -> Aggregate<'a> {
    let of_row = move |row| double(&value_at(&input, row)).map(|x| Moments::of(x, x));
    let mut moments = joined(move |row| of_row(row).unwrap_or_default(), Moments::join);
    Box::new(move |rows| Ok(deviation_of(moments(rows), sample, slides).value().into()))
}

/// In a sliding window MongoDB gives null for NaN, and an int for a single number.
#[inline]
pub(super) fn deviation_of(moments: Moments, sample: bool, slides: bool) -> Scalar {
    match moments.covariance(sample) {
        Some(_) if slides && moments.count == 1.0 && !moments.products.is_nan() => {
            Scalar::Cell(Kind::Int32, 0)
        }
        Some(variance) if !(slides && variance.is_nan()) => Scalar::double(variance.sqrt()),
        _ => Scalar::NULL,
    }
}

pub(super) fn covariance<'a>(input: Column, sample: bool) -> Aggregate<'a> {
    let of_row = move |row| match &value_at(&input, row).as_array()?[..] {
        [x, y] => Some(Moments::of(double(x)?, double(y)?)),
        _ => None,
    };
    let mut moments = joined(move |row| of_row(row).unwrap_or_default(), Moments::join);
    Box::new(move |rows| Ok(moments(rows).covariance(sample).into()))
}

fn list<'a>(input: Column, flatten: bool) -> Aggregate<'a> {
    // Only the rows that add to the result, so that a sparse field costs little.
    let mut held = VecDeque::new();
    incremental(move |leaving, entering| {
        held.drain(..held.partition_point(|&row| row < leaving.end));
        held.extend(entering.filter(|&row| input[row].value().is_some()));
        let mut list = Vec::new();
        for value in held.iter().map(|&row| value_at(&input, row)) {
            if flatten {
                list.extend_from_slice(elements("$concatArrays", &value)?);
            } else {
                list.push(value);
            }
        }
        Ok(list.into())
    })
}

/// Uses the accumulator of `$group`, which serves for a window that no row leaves.
fn growing<'a>(function: &Function, input: Column) -> Aggregate<'a> {
    let mut states = function.states();
    states.grow_to(1);
    incremental(move |_, entering| {
        for row in entering {
            states.add(0, input[row].value().as_ref(), &row.to_be_bytes());
        }
        states.check().map(|()| states.finish(0))
    })
}
