//! The common operators on cells of one type.
//!
//! Each gives exactly what its operator would. It gives `None` instead where a row would fail, or
//! the results would differ in type, as when a sum of ints overflows.

use std::borrow::Cow;

use bson::Bson;
use sonde_model::order::type_rank;
use sonde_model::{Dictionary, Kind, cell_to_f64};

use super::loops::{self, double_order};
use crate::expression::{Operator, Shortcut};
use crate::value::calendar::Unit;
use crate::value::{Number, Scalar};

/// Doubles hold every integer up to this exactly.
const MAX_EXACT: i64 = 1 << 53;

#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    Cells(Kind, &'a [i64]),
    Constant(&'a Scalar),
}

/// The cells of an operand, or the one cell of a constant.
struct Side<'a> {
    kind: Kind,
    cells: Cow<'a, [i64]>,
}

type Results = Option<(Kind, Vec<i64>)>;

/// Whether the operator's result is no larger than one of its arguments, or is a number, a date or a boolean.
pub fn has_kernel(operator: &Operator) -> bool {
    const NAMES: &[&str] = &[
        "$abs",
        "$add",
        "$and",
        "$arrayElemAt",
        "$first",
        "$last",
        "$bucket",
        "$ceil",
        "$cond",
        "$dateDiff",
        "$divide",
        "$eq",
        "$floor",
        "$gt",
        "$gte",
        "$ifNull",
        "$exp",
        "$ln",
        "$log10",
        "$lt",
        "$lte",
        "$max",
        "$min",
        "$pow",
        "$mod",
        "$multiply",
        "$ne",
        "$not",
        "$or",
        "$round",
        "$sqrt",
        "$subtract",
        "$switch",
        "$toDate",
        "$toDouble",
        "$toInt",
        "$toLong",
        "$trunc",
    ];
    NAMES.contains(&operator.name)
}

pub(super) fn apply(operator: &Operator, operands: &[Operand<'_>], len: usize) -> Results {
    let name = operator.name;
    match (name, operands) {
        ("$eq" | "$ne" | "$gt" | "$gte" | "$lt" | "$lte", &[a, b]) => compare(operator, a, b, len),
        ("$add" | "$subtract" | "$multiply" | "$divide" | "$mod", [first, rest @ ..])
            if !rest.is_empty() =>
        {
            let step = |a: Side<'_>, b: &Operand<'_>| {
                let (kind, cells) = arithmetic(name, a, b.side()?)?;
                Some(Side { kind, cells: cells.into() })
            };
            let Side { kind, cells } = rest.iter().try_fold(first.side()?, step)?;
            Some((kind, cells.into_owned()))
        }
        ("$min" | "$max", &[a, b]) => extreme(name, &a.side()?, &b.side()?),
        ("$pow", &[base @ Operand::Cells(Kind::Double, _), exponent]) => {
            power(&base.side()?, exponent.side()?)
        }
        (
            "$round",
            &[
                Operand::Cells(Kind::Double, cells),
                Operand::Constant(&Scalar::Cell(Kind::Int32, places @ 1..=15)),
            ],
        ) => round(cells, 10i64.pow(places as u32) as f64),
        ("$ifNull", &[Operand::Cells(kind, cells), ..]) if kind != Kind::Null => {
            Some((kind, cells.into()))
        }
        (
            "$round" | "$trunc",
            &[Operand::Cells(kind, cells), Operand::Constant(Scalar::Cell(Kind::Int32, 0))],
        )
        | (_, &[Operand::Cells(kind, cells)]) => unary(name, kind, cells),
        (
            "$bucket",
            &[Operand::Cells(kind, cells), Operand::Constant(Scalar::Boxed(boundaries))],
        ) if operator.shortcut == Shortcut::Stepwise => {
            count_reached(kind, cells, boundaries.as_array()?)
        }
        (
            "$dateDiff",
            &[
                from,
                to,
                Operand::Constant(Scalar::Boxed(unit)),
                Operand::Constant(Scalar::Missing),
                Operand::Constant(_),
            ],
        ) => difference_in_utc(from.side()?, to.side()?, Unit::parse(unit.as_str()?).ok()?),
        _ => None,
    }
}

impl<'a> Operand<'a> {
    fn side(&self) -> Option<Side<'a>> {
        match *self {
            Self::Cells(kind, cells) => Some(Side { kind, cells: cells.into() }),
            Self::Constant(Scalar::Cell(kind, cell)) => {
                Some(Side { kind: *kind, cells: std::slice::from_ref(cell).into() })
            }
            Self::Constant(_) => None,
        }
    }

    /// Its first value.
    fn sample(&self) -> Option<Bson> {
        match *self {
            Self::Cells(kind, cells) => kind.value(cells[0], &Dictionary::default()),
            Self::Constant(value) => value.value(),
        }
    }
}

impl Side<'_> {
    fn is_within(&self, limit: i64) -> bool {
        loops::all(&self.cells, |cell| (-limit..=limit).contains(&cell))
    }

    /// For numbers.
    fn into_doubles(self) -> Self {
        match self.kind {
            Kind::Double => self,
            _ => Self {
                kind: Kind::Double,
                cells: loops::map(&self.cells, |it| bits(it as f64)).into(),
            },
        }
    }
}

#[inline(always)]
fn bits(number: f64) -> i64 {
    number.to_bits() as i64
}

#[inline(always)]
fn pairs(a: &Side<'_>, b: &Side<'_>, function: impl Fn(i64, i64) -> i64) -> Vec<i64> {
    match (&a.cells[..], &b.cells[..]) {
        (all, &[one]) => loops::map(all, |cell| function(cell, one)),
        (&[one], all) => loops::map(all, |cell| function(one, cell)),
        (left, right) => loops::zip(left, right, function),
    }
}

#[inline(always)]
fn double_pairs(a: &Side<'_>, b: &Side<'_>, function: impl Fn(f64, f64) -> f64) -> Vec<i64> {
    pairs(a, b, |a, b| bits(function(cell_to_f64(a), cell_to_f64(b))))
}

fn arithmetic(name: &str, a: Side<'_>, b: Side<'_>) -> Results {
    use Kind::{Date, Double, Int32, Int64};
    let kind = match (name, a.kind, b.kind) {
        ("$subtract", Date, Date) => Int64,
        ("$add" | "$subtract", Date, Int32 | Int64) | ("$add", Int32 | Int64, Date) => Date,
        _ if !a.kind.is_number() || !b.kind.is_number() => return None,
        ("$divide", ..) | (_, Double, _) | (.., Double) => Double,
        (_, Int32, Int32) => Int32,
        _ => Int64,
    };
    if kind == Double {
        return double_arithmetic(name, &a.into_doubles(), &b.into_doubles()).map(|it| (kind, it));
    }
    let largest = |side: &Side<'_>| {
        let (least, most) = loops::range(&side.cells, |cell| cell);
        least.unsigned_abs().max(most.unsigned_abs())
    };
    let fits = |bound: Option<u64>| bound.is_some_and(|it| i64::try_from(it).is_ok());
    let cells = match name {
        "$add" if fits(largest(&a).checked_add(largest(&b))) => pairs(&a, &b, i64::wrapping_add),
        "$subtract" if fits(largest(&a).checked_add(largest(&b))) => {
            pairs(&a, &b, i64::wrapping_sub)
        }
        "$multiply" if fits(largest(&a).checked_mul(largest(&b))) => {
            pairs(&a, &b, i64::wrapping_mul)
        }
        "$mod" if !b.cells.contains(&0) => pairs(&a, &b, i64::wrapping_rem),
        _ => return None,
    };
    (kind != Int32 || loops::all(&cells, |cell| i32::try_from(cell).is_ok()))
        .then_some((kind, cells))
}

fn double_arithmetic(name: &str, a: &Side<'_>, b: &Side<'_>) -> Option<Vec<i64>> {
    Some(match name {
        // A sum starts from 0, which makes -0.0 positive.
        "$add" => double_pairs(a, b, |a, b| 0.0 + a + b),
        "$subtract" => double_pairs(a, b, |a, b| a - b),
        "$multiply" => double_pairs(a, b, |a, b| a * b),
        _ if !loops::all(&b.cells, |cell| cell_to_f64(cell) != 0.0) => return None,
        "$divide" => double_pairs(a, b, |a, b| a / b),
        _ => double_pairs(a, b, |a, b| a % b),
    })
}

fn compare(operator: &Operator, a: Operand<'_>, b: Operand<'_>, len: usize) -> Results {
    let samples = [a.sample(), b.sample()];
    let ranks = samples.each_ref().map(|it| it.as_ref().map(type_rank));
    if ranks[0] != ranks[1] {
        // Their types alone decide.
        let holds = operator.apply(&samples).ok()??.as_bool()?;
        return Some((Kind::Bool, vec![holds.into(); len]));
    }
    let (a, b) = (a.side()?, b.side()?);
    if a.kind != Kind::Double && b.kind != Kind::Double {
        return Some((Kind::Bool, compare_by(operator.name, &a, &b, |cell| cell)));
    } else if [&a, &b].iter().any(|it| it.kind == Kind::Int64 && !it.is_within(MAX_EXACT)) {
        return None;
    }
    Some((
        Kind::Bool,
        compare_by(operator.name, &a.into_doubles(), &b.into_doubles(), double_order),
    ))
}

fn compare_by(name: &str, a: &Side<'_>, b: &Side<'_>, order: impl Fn(i64) -> i64) -> Vec<i64> {
    let negated = i64::from(matches!(name, "$ne" | "$gte" | "$lte"));
    let is_greater = |a, b| i64::from(order(a) > order(b)) ^ negated;
    match name {
        "$eq" | "$ne" => pairs(a, b, |a, b| i64::from(order(a) == order(b)) ^ negated),
        "$gt" | "$lte" => pairs(a, b, is_greater),
        _ => pairs(b, a, is_greater),
    }
}

fn unary(name: &str, kind: Kind, cells: &[i64]) -> Results {
    use Kind::{Bool, Date, Double, Int32, Int64};
    #[inline(always)]
    fn doubles(cells: &[i64], function: impl Fn(f64) -> f64) -> Results {
        Some((Double, loops::map(cells, |cell| bits(function(cell_to_f64(cell))))))
    }
    let side = Side { kind, cells: cells.into() };
    match (name, kind) {
        ("$abs", Double) => doubles(cells, f64::abs),
        ("$floor", Double) => doubles(cells, f64::floor),
        ("$ceil", Double) => doubles(cells, f64::ceil),
        ("$trunc", Double) => doubles(cells, f64::trunc),
        ("$round", Double) => doubles(cells, f64::round_ties_even),
        ("$abs", Int32 | Int64) if side.is_within(i32::MAX.into()) => {
            Some((kind, loops::map(cells, i64::abs)))
        }
        ("$floor" | "$ceil" | "$trunc" | "$round", Int32 | Int64) => Some((kind, cells.into())),
        ("$sqrt", Double | Int32 | Int64) => {
            let cells = side.into_doubles().cells;
            loops::all(&cells, |cell| cell_to_f64(cell) >= 0.0)
                .then(|| doubles(&cells, f64::sqrt))?
        }
        ("$exp", Double) => doubles(cells, f64::exp),
        ("$ln" | "$log10", Double) if loops::all(cells, |cell| cell_to_f64(cell) > 0.0) => {
            let divisor = if name == "$ln" { 1.0 } else { std::f64::consts::LN_10 };
            doubles(cells, |number| number.ln() / divisor)
        }
        ("$toDouble", Double | Int32 | Int64 | Bool | Date) => {
            Some((Double, side.into_doubles().cells.into_owned()))
        }
        ("$toLong", Int32 | Int64 | Bool | Date) => Some((Int64, cells.into())),
        ("$toInt", Int32 | Bool) => Some((Int32, cells.into())),
        ("$toDate", Int64 | Date) => Some((Date, cells.into())),
        ("$toInt" | "$toLong", Double)
            if loops::all(cells, |cell| cell_to_f64(cell).abs() < 2e9) =>
        {
            let kind = if name == "$toInt" { Int32 } else { Int64 };
            Some((kind, loops::map(cells, |cell| cell_to_f64(cell) as i64)))
        }
        _ => None,
    }
}

/// Of two equal values it gives the first.
fn extreme(name: &str, a: &Side<'_>, b: &Side<'_>) -> Results {
    let kind = Some(a.kind).filter(|&kind| kind == b.kind && kind != Kind::Null)?;
    let flip = -i64::from(name == "$max");
    let key = move |cell| (if kind == Kind::Double { double_order(cell) } else { cell }) ^ flip;
    Some((kind, pairs(a, b, |a, b| if key(b) < key(a) { b } else { a })))
}

fn power(base: &Side<'_>, exponent: Side<'_>) -> Results {
    let exponent = Some(exponent).filter(|it| it.kind.is_number())?.into_doubles();
    let is_defined = loops::all(&exponent.cells, |cell| cell_to_f64(cell) >= 0.0)
        || loops::all(&base.cells, |cell| cell_to_f64(cell) != 0.0);
    is_defined.then(|| match *exponent.cells {
        [two] if two == bits(2.0) => (Kind::Double, double_pairs(base, &exponent, |it, _| it * it)),
        _ => (Kind::Double, double_pairs(base, &exponent, f64::powf)),
    })
}

/// Rounds to multiples of `1 / scale` by each double's exact value. Where scaling lands on a half, a
/// fused product tells on which side of that the exact one lies.
fn round(cells: &[i64], scale: f64) -> Results {
    let round = move |cell| {
        let number = cell_to_f64(cell);
        let scaled = number * scale;
        let error = number.mul_add(scale, -scaled);
        let is_half = scaled - scaled.floor() == 0.5 && error != 0.0;
        let nudged = if is_half { scaled + 0.25f64.copysign(error) } else { scaled };
        bits(nudged.round_ties_even() / scale)
    };
    loops::all(cells, |cell| (cell_to_f64(cell) * scale).abs() < 1e12)
        .then(|| (Kind::Double, loops::map(cells, round)))
}

/// How many of `$bucket`'s ascending boundaries each cell has reached.
fn count_reached(kind: Kind, cells: &[i64], boundaries: &[Bson]) -> Results {
    /// With more, a pass for each takes longer than a search for each distinct value.
    const MAX_BOUNDARIES: usize = 32;
    let exact = |boundary: &Bson| match Number::of(boundary)? {
        number @ (Number::Int(_) | Number::Double(_)) => {
            Some(double_order(bits(number.to_double())))
        }
        _ => None,
    };
    (matches!(kind, Kind::Double | Kind::Int32) && boundaries.len() <= MAX_BOUNDARIES)
        .then_some(())?;
    let keys = loops::map(&Side { kind, cells: cells.into() }.into_doubles().cells, double_order);
    let mut counts = vec![0; cells.len()];
    for boundary in boundaries {
        let boundary = exact(boundary)?;
        counts = loops::zip(&counts, &keys, |count, key| count + i64::from(key >= boundary));
    }
    Some((Kind::Int64, counts))
}

fn difference_in_utc(from: Side<'_>, to: Side<'_>, unit: Unit) -> Results {
    #[inline(always)]
    fn boundaries<const MILLIS: i64>(from: &Side<'_>, to: &Side<'_>) -> Results {
        Some((
            Kind::Int64,
            pairs(from, to, |from, to| to.div_euclid(MILLIS) - from.div_euclid(MILLIS)),
        ))
    }
    [&from, &to].iter().all(|it| it.kind == Kind::Date && it.is_within(MAX_EXACT)).then_some(())?;
    match unit {
        Unit::Millisecond => boundaries::<1>(&from, &to),
        Unit::Second => boundaries::<1_000>(&from, &to),
        Unit::Minute => boundaries::<60_000>(&from, &to),
        Unit::Hour => boundaries::<3_600_000>(&from, &to),
        Unit::Day => boundaries::<86_400_000>(&from, &to),
        _ => None,
    }
}
