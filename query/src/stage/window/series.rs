//! Window functions that treat a partition as a series along its `sortBy` field.

use bson::Bson;
use sonde_model::order::compare;

use super::sliding::joined;
use super::{Aggregate, Column, Cursor, value_at};
use crate::error::Result;
use crate::error::code::TYPE_MISMATCH;
use crate::value::decimal::Decimal;
use crate::value::{Argument, Number, Subtotal, present};

/// How rows that sort alike are numbered.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ties {
    /// 1, 2, 2, 4
    Skip,
    /// 1, 2, 2, 3
    Share,
    /// 1, 2, 3, 4
    Ignore,
}

pub(super) fn rank<'a>(ties: Ties, tied: Vec<bool>) -> Cursor<'a> {
    let mut rank = 0;
    Box::new(move |row| {
        rank = match ties {
            Ties::Skip | Ties::Share if tied[row] => rank,
            Ties::Share => rank + 1,
            Ties::Skip | Ties::Ignore => row + 1,
        };
        Ok(Number::integer(rank as i128, false).into())
    })
}

pub(super) fn carry_forward<'a>(input: Column) -> Cursor<'a> {
    let mut last = Bson::Null;
    Box::new(move |row| {
        if let Some(value) = present(input[row].value().as_ref()) {
            last = value.clone();
        }
        Ok(last.clone())
    })
}

/// A row that has no number repeats the average so far. As in MongoDB, it is computed in decimal,
/// and given as a double until a value has been a decimal.
pub(super) fn moving_average<'a>(input: Column, alpha: Decimal) -> Cursor<'a> {
    let [new, old] = [alpha, Decimal::from(1) - alpha].map(Number::Decimal);
    let mut average = None::<Number>;
    let mut has_decimal = false;
    Box::new(move |row| {
        if let Some(value) = Number::of(&value_at(&input, row)) {
            has_decimal |= matches!(value, Number::Decimal(_));
            let blend = |so_far: Number| value.multiply(new).add(so_far.multiply(old));
            average = Some(average.map_or(value, blend));
        }
        Ok(if has_decimal { average.into() } else { average.map(Number::to_double).into() })
    })
}

/// A number, or a date's milliseconds.
fn coordinate(value: &Bson) -> Option<Number> {
    value.as_datetime().map(|date| Number::Long(date.timestamp_millis())).or(Number::of(value))
}

pub(super) fn interpolate<'a>(input: Column, positions: Column) -> Result<Cursor<'a>> {
    let mut previous: Option<Bson> = None;
    for row in 0..input.len() {
        let (value, position) = (value_at(&input, row), value_at(&positions, row));
        if let Some(value) = Argument::new("a linear fill", &value).present() {
            value.read(TYPE_MISMATCH, "numbers or nulls", Number::of)?;
        }
        let is_date = |position: &Bson| position.as_datetime().is_some();
        let is_alike = previous.as_ref().is_none_or(|it| is_date(it) == is_date(&position));
        let wanted = "a sortBy field of only numbers or only dates";
        Argument::new("a linear fill", &position)
            .read(TYPE_MISMATCH, wanted, |it| coordinate(it).filter(|_| is_alike))?;
        if previous.is_some_and(|previous| compare(&previous, &position).is_eq()) {
            let remedy = "partition by device, or group first";
            bail!(
                6050106,
                "a linear fill needs distinct sortBy values, but {position} repeats; {remedy}"
            );
        }
        previous = Some(position);
    }
    // The last row that had a number, and the position of the next.
    let mut last = None;
    let mut ahead = 0;
    Ok(Box::new(move |row| {
        let x = |row| coordinate(&value_at(&positions, row));
        let point = |row| x(row).zip(Number::of(&value_at(&input, row)));
        if let Some(here) = point(row) {
            last = Some(here);
            return Ok(value_at(&input, row));
        }
        ahead =
            (ahead.max(row)..input.len()).find(|&at| point(at).is_some()).unwrap_or(input.len());
        let next = (ahead < input.len()).then(|| point(ahead)).flatten();
        let (Some((x1, y1)), Some((x2, y2)), Some(x)) = (last, next, x(row)) else {
            return Ok(Bson::Null);
        };
        let slope = y2.subtract(y1).divide(x2.subtract(x1));
        Ok(slope.multiply(x.subtract(x1)).add(y1).into())
    }))
}

/// Reads a row's `sortBy` value, which must be a date if there is a unit and a number otherwise.
fn position(function: &str, x: &Bson, unit: Option<i64>, codes: [i32; 3]) -> Result<Number> {
    let [not_date, no_unit, not_number] = codes;
    let position = Argument::new(function, x).named("sortBy field");
    match (unit, x.as_datetime()) {
        (Some(_), None) => Err(position.mismatch(not_date, "dates, as there is a unit")),
        (None, Some(_)) => Err(position.mismatch(no_unit, "numbers, as there is no unit")),
        _ => position.read(not_number, "numbers", coordinate),
    }
}

/// The slope from a window's first row to its last.
pub(super) fn derivative<'a>(input: Column, positions: Column, unit: Option<i64>) -> Aggregate<'a> {
    let point = move |row| {
        let (x, y) = (value_at(&positions, row), value_at(&input, row));
        let along = position("$derivative", &x, unit, [5624900, 5624901, 5624902])?;
        let code = if present(Some(&y)).is_none() { 5624903 } else { TYPE_MISMATCH };
        let input = Argument::new("$derivative", &y).named("input");
        input.read(code, "numbers or dates", coordinate).map(|height| (along, height))
    };
    Box::new(move |rows| {
        if rows.is_empty() {
            return Ok(Bson::Null);
        }
        let ((x1, y1), (x2, y2)) = (point(rows.start)?, point(rows.end - 1)?);
        let run = x2.subtract(x1);
        if run.is_zero() {
            return Ok(Bson::Null);
        }
        let slope = y2.subtract(y1).divide(run);
        Ok(unit.map_or(slope, |unit| slope.multiply(Number::Long(unit))).into())
    })
}

/// The sum of the trapezoids between a window's rows.
pub(super) fn integral<'a>(
    input: Column,
    positions: Column,
    unit: Option<i64>,
) -> Result<Aggregate<'a>> {
    let count = input.len();
    let point = move |row| {
        let (x, y) = (value_at(&positions, row), value_at(&input, row));
        let along = Argument::new("$integral", &x).named("sortBy field");
        along.read(5423900, "numbers or dates", coordinate)?;
        let height = Argument::new("$integral", &y).named("input").number(5423900)?;
        position("$integral", &x, unit, [5423901, 5423902, 5423900]).map(|along| (along, height))
    };
    (0..count).try_for_each(|row| point(row).map(drop))?;
    let area = move |row| {
        let ((x1, y1), (x2, y2)) = (point(row).ok()?, point(row + 1).ok()?);
        Some(y1.add(y2).multiply(x2.subtract(x1)).divide(Number::Double(2.0)))
    };
    let mut areas = joined(move |row| Subtotal::of(area(row)), Subtotal::join);
    Ok(Box::new(move |rows| {
        if rows.is_empty() {
            return Ok(Bson::Null);
        }
        let sum = Number::of(&areas(rows.start..rows.end - 1).sum());
        Ok(sum.map(|sum| unit.map_or(sum, |unit| sum.divide(Number::Long(unit)))).into())
    }))
}
