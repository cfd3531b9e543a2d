//! Window functions that treat a partition as a series along its `sortBy` field.

use bson::Bson;
use sonde_model::order::compare;

use super::aggregate::Aggregate;
use super::sliding::joined;
use super::{Column, Cursor, value_at};
use crate::accumulator::Subtotal;
use crate::error::{Error, Result, code};
use crate::value::decimal::Decimal;
use crate::value::{Number, present, type_name};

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
    let (mut average, mut has_decimal) = (None::<Number>, false);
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

fn refuse(code: i32, needs: &str, value: &Bson) -> Error {
    Error::invalid(code, format!("{needs}, but met a {}", type_name(value)))
}

pub(super) fn interpolate<'a>(input: Column, positions: Column) -> Result<Cursor<'a>> {
    for row in 0..input.len() {
        let (value, position) = (value_at(&input, row), value_at(&positions, row));
        let before = row.checked_sub(1).map(|before| value_at(&positions, before));
        let is_date = position.as_datetime().is_some();
        if present(Some(&value)).is_some() && Number::of(&value).is_none() {
            return Err(refuse(
                code::TYPE_MISMATCH,
                "a linear fill needs numbers or nulls",
                &value,
            ));
        } else if coordinate(&position).is_none()
            || before.as_ref().is_some_and(|before| before.as_datetime().is_some() != is_date)
        {
            let needs = "a linear fill needs a sortBy field of only numbers or only dates";
            return Err(refuse(code::TYPE_MISMATCH, needs, &position));
        } else if before.is_some_and(|before| compare(&before, &position).is_eq()) {
            let message = format!(
                "a linear fill needs distinct sortBy values, but {position} repeats; partition by \
                 device, or group first"
            );
            return Err(Error::invalid(6050106, message));
        }
    }
    let (mut last, mut ahead) = (None, 0);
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

/// The slope from a window's first row to its last.
pub(super) fn derivative<'a>(input: Column, positions: Column, unit: Option<i64>) -> Aggregate<'a> {
    let point = move |row| {
        let (x, y) = (value_at(&positions, row), value_at(&input, row));
        let (code, needs) = match (unit, x.as_datetime(), coordinate(&x)) {
            (Some(_), Some(_), Some(along)) | (None, None, Some(along)) => {
                let code = if present(Some(&y)).is_none() { 5624903 } else { code::TYPE_MISMATCH };
                let needs = "$derivative needs numbers or dates as its input";
                return Ok((along, coordinate(&y).ok_or_else(|| refuse(code, needs, &y))?));
            }
            (Some(_), ..) => (5624900, "$derivative with a unit needs to sort by dates"),
            (None, Some(_), _) => (5624901, "$derivative needs a unit to sort by dates"),
            (None, None, None) => (5624902, "$derivative needs to sort by numbers"),
        };
        Err(refuse(code, needs, &x))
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
        let along = coordinate(&x)
            .ok_or_else(|| refuse(5423900, "$integral needs to sort by numbers or dates", &x))?;
        let height = Number::of(&y)
            .ok_or_else(|| refuse(5423900, "$integral needs numbers as its input", &y))?;
        match (unit, x.as_datetime()) {
            (Some(_), None) => {
                Err(refuse(5423901, "$integral with a unit needs to sort by dates", &x))
            }
            (None, Some(_)) => {
                Err(refuse(5423902, "$integral with no unit needs to sort by numbers", &x))
            }
            _ => Ok((along, height)),
        }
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
