//! A function's `window`: which rows of the partition each row sees.

use std::ops::Range;

use bson::Bson;
use sonde_model::order::compare;

use super::{Column, add_time, value_at};
use crate::error::{Result, malformed};
use crate::expression::{Expr, Variables};
use crate::value::calendar::Unit;
use crate::value::{Number, Signature, SortKey, Value, type_name, whole};

const WINDOW: Signature = Signature::UNIFORM.accepts(&["documents", "range", "unit"]);

/// How far one end of a window is from its row.
#[derive(Clone, Copy, Debug)]
enum Bound {
    Unbounded,
    Rows(i64),
    /// In the values of the `sortBy` field.
    Distance(Number),
    Time(i64, Unit),
}

/// What a range window needs every `sortBy` value to be.
#[derive(Clone, Copy, Debug)]
enum Axis {
    Any,
    Numbers,
    Dates(Unit),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    lower: Bound,
    upper: Bound,
    axis: Axis,
}

impl Frame {
    pub const WHOLE: Self =
        Self { lower: Bound::Unbounded, upper: Bound::Unbounded, axis: Axis::Any };

    pub fn parse(source: &Bson, sort: &[SortKey], variables: &Variables) -> Result<Self> {
        let options = WINDOW.check("a window", source)?;
        let unit =
            options.optional("unit", "a string", Bson::as_str)?.map(Unit::parse).transpose()?;
        let (ends, axis) = match (options.get("documents"), options.get("range"), unit) {
            (None, None, None) => return Ok(Self::WHOLE),
            (Some(ends), None, None) => (ends, Axis::Any),
            (None, Some(ends), None) => (ends, Axis::Numbers),
            (None, Some(ends), Some(unit)) => (ends, Axis::Dates(unit)),
            _ => return Err(malformed("a window has documents, or a range and perhaps a unit")),
        };
        let Some([lower, upper]) = ends.as_array().map(Vec::as_slice) else {
            return Err(malformed(format!("a window's bounds are an array of two, not {ends}")));
        };
        let (lower, from) = Bound::parse(lower, axis, variables)?;
        let (upper, to) = Bound::parse(upper, axis, variables)?;
        let is_bounded = from.is_some() || to.is_some();
        let (code, why) = match (axis, sort) {
            _ if from.zip(to).is_some_and(|(from, to)| compare(&from, &to).is_gt()) => {
                (5339900, "has its lower bound above its upper")
            }
            (Axis::Any, []) if is_bounded => (5339901, "needs a sortBy"),
            (Axis::Any, _) | (_, [SortKey { descending: false, .. }]) => {
                return Ok(Self { lower, upper, axis });
            }
            (_, [_]) => (8947401, "needs an ascending sortBy"),
            _ => (5339902, "needs a sortBy of exactly one field"),
        };
        bail!(code, "the window {source} {why}")
    }

    /// Whether rows leave it. MongoDB computes those windows differently, and it shows in types.
    pub fn slides(&self) -> bool {
        !matches!(self.lower, Bound::Unbounded)
    }

    /// As [`Self::over`] for rows that are sorted by their `dates`. `None` unless each bound is a
    /// number of rows or a fixed time.
    pub fn over_dates(
        self,
        count: usize,
        dates: &[i64],
    ) -> Option<impl FnMut(usize) -> Range<usize>> {
        /// Further than any two readings are apart, in rows or in milliseconds.
        const FAR: i64 = 1 << 48;
        let offset = |bound, sign: i64| match bound {
            Bound::Unbounded => Some((sign * FAR, false)),
            Bound::Rows(rows) => Some((rows.clamp(-FAR, FAR), false)),
            Bound::Time(amount, unit) => amount
                .checked_mul(unit.millis()?)
                .filter(|it| (-FAR..FAR).contains(it))
                .map(|it| (it, true)),
            Bound::Distance(_) => None,
        };
        let (lower, upper) = (offset(self.lower, -1)?, offset(self.upper, 1)?);
        // An upper bound is the first row past it, which lies one row or one millisecond further.
        let locate =
            move |(offset, is_time): (i64, bool), past: i64, row: usize, from: usize| match is_time
            {
                true => {
                    from + dates[from..]
                        .iter()
                        .take_while(|&&it| it < dates[row] + offset + past)
                        .count()
                }
                false => (row as i64 + offset + past).clamp(from as i64, count as i64) as usize,
            };
        let mut rows = 0..0;
        (!matches!(self.axis, Axis::Numbers)).then_some(move |row| {
            rows.start = locate(lower, 0, row, rows.start);
            rows.end = locate(upper, 1, row, rows.end).max(rows.start);
            rows.clone()
        })
    }

    /// How many rows a window has before its own and after it, if those are fixed and it includes that.
    pub fn neighbours(&self) -> Option<(usize, usize)> {
        let (Bound::Rows(lower), Bound::Rows(upper)) = (self.lower, self.upper) else {
            return None;
        };
        Some((usize::try_from(lower.checked_neg()?).ok()?, usize::try_from(upper).ok()?))
    }

    /// Whether a bound goes by the `sortBy` field's values.
    pub fn is_range(&self) -> bool {
        !matches!(self.axis, Axis::Any)
    }

    /// Gives the window of each of `count` rows in turn. Neither end ever moves back.
    pub fn over(
        self,
        count: usize,
        positions: Column,
    ) -> Result<impl FnMut(usize) -> Result<Range<usize>>> {
        self.axis.check(&positions)?;
        let mut rows = 0..0;
        Ok(move |row| {
            rows.start = self.lower.locate(row, rows.start, false, count, &positions)?;
            rows.end = self.upper.locate(row, rows.end, true, count, &positions)?.max(rows.start);
            Ok(rows.clone())
        })
    }
}

impl Bound {
    /// Gives the bound, and its offset unless it is unbounded.
    fn parse(source: &Bson, axis: Axis, variables: &Variables) -> Result<(Self, Value)> {
        let offset = match (source.as_str(), Expr::parse(source, variables)?) {
            (Some("unbounded"), _) => return Ok((Self::Unbounded, None)),
            (Some("current"), _) => return Ok((Self::Rows(0), Some(0.into()))),
            (_, Expr::Constant(Some(offset))) => offset,
            _ => Bson::Null,
        };
        let (bound, kind) = match axis {
            Axis::Any => (whole(&offset).map(Self::Rows), "whole number"),
            Axis::Numbers => (Number::of(&offset).map(Self::Distance), "number"),
            Axis::Dates(unit) => (whole(&offset).map(|n| Self::Time(n, unit)), "whole number"),
        };
        let usage = format!("\"unbounded\", \"current\" or a constant {kind}");
        let refuse = || malformed(format!("this window's bounds are {usage}, not {source}"));
        Ok((bound.ok_or_else(refuse)?, Some(offset)))
    }

    /// The first row inside a lower bound, or past an upper one. It is no earlier than `from`.
    fn locate(
        self,
        row: usize,
        from: usize,
        upper: bool,
        count: usize,
        positions: &Column,
    ) -> Result<usize> {
        let limit = match self {
            Self::Unbounded => return Ok(if upper { count } else { 0 }),
            Self::Rows(offset) => {
                let at = row as i128 + i128::from(offset) + i128::from(upper);
                return Ok(at.clamp(from as i128, count as i128) as usize);
            }
            Self::Distance(offset) => {
                Number::of(&value_at(positions, row)).map(|here| Bson::from(here.add(offset)))
            }
            Self::Time(amount, unit) => {
                let here = value_at(positions, row).as_datetime().copied();
                here.map(|here| add_time(here, amount, unit)).transpose()?
            }
        };
        let limit = limit.unwrap_or(Bson::Null);
        let reached = |&at: &usize| {
            let order = compare(&value_at(positions, at), &limit);
            if upper { order.is_gt() } else { order.is_ge() }
        };
        Ok((from..count).find(reached).unwrap_or(count))
    }
}

impl Axis {
    fn check(self, positions: &Column) -> Result<()> {
        for position in (0..positions.len()).map(|row| value_at(positions, row)) {
            let (code, wanted) = match (self, &position) {
                (Self::Any, _) => break,
                (Self::Dates(_), Bson::DateTime(_)) => continue,
                (Self::Dates(_), _) => (5429513, "with a unit needs dates"),
                (Self::Numbers, Bson::DateTime(_)) => (5429413, "needs a unit for dates"),
                (Self::Numbers, _) if Number::of(&position).is_some() => continue,
                (Self::Numbers, _) => (5429414, "needs numbers"),
            };
            let met = type_name(&position);
            bail!(code, "a range window {wanted}, and the sortBy field has a {met}");
        }
        Ok(())
    }
}
