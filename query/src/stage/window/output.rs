//! One output field of `$setWindowFields`, and the syntax of its function.

use bson::Bson;

use super::frame::Frame;
use super::series::{self, Ties};
use super::{Column, Cursor, aggregate};
use crate::accumulator::Function;
use crate::error::{Error, Result, code, malformed};
use crate::expression::{Expr, Variables};
use crate::stage::bounds;
use crate::value::calendar::Unit;
use crate::value::decimal::{self, Decimal};
use crate::value::{Argument, FieldPath, Number, Scalar, Signature, SortKey, Subtotal, whole};

/// A function, and the source of its input.
type Parsed<'a> = Result<(Method, &'a Bson)>;
type Parser = for<'a> fn(&'a str, &'a Bson, &Variables) -> Parsed<'a>;

/// The functions that are not also accumulators.
const FUNCTIONS: &[(&str, Parser)] = &[
    ("$rank", |name, operand, _| parse_rank(name, operand, Ties::Skip)),
    ("$denseRank", |name, operand, _| parse_rank(name, operand, Ties::Share)),
    ("$documentNumber", |name, operand, _| parse_rank(name, operand, Ties::Ignore)),
    ("$shift", parse_shift),
    ("$derivative", |name, operand, _| parse_calculus(name, operand, Method::Derivative)),
    ("$integral", |name, operand, _| parse_calculus(name, operand, Method::Integral)),
    ("$expMovingAvg", |name, operand, _| parse_moving_average(name, operand)),
    ("$locf", |_, input, _| Ok((Method::CarryForward, input))),
    ("$linearFill", |_, input, _| Ok((Method::Interpolate, input))),
    ("$covariancePop", |_, input, _| Ok((Method::Covariance { sample: false }, input))),
    ("$covarianceSamp", |_, input, _| Ok((Method::Covariance { sample: true }, input))),
];

#[derive(Debug)]
pub struct Output {
    pub path: FieldPath,
    pub input: Expr,
    pub(super) method: Method,
    pub(super) frame: Frame,
}

/// `Derivative` and `Integral` hold the milliseconds in their unit, if they have one.
/// `MovingAverage` holds the weight of the newest value.
#[derive(Debug)]
pub(super) enum Method {
    Accumulator(Function),
    Covariance { sample: bool },
    Derivative(Option<i64>),
    Integral(Option<i64>),
    Rank(Ties),
    Shift { by: i64, default: Bson },
    MovingAverage(Decimal),
    CarryForward,
    Interpolate,
}

impl Output {
    pub fn parse(
        field: &str,
        source: &Bson,
        sort: &[SortKey],
        variables: &Variables,
    ) -> Result<Self> {
        let path = bounds::output_path(field)?;
        let window = source.as_document().and_then(|call| call.get("window"));
        let mut calls =
            source.as_document().into_iter().flatten().filter(|call| call.0 != "window");
        let (Some((name, operand)), None) = (calls.next(), calls.next()) else {
            let example = r#"{"$avg": "$x", "window": {"documents": [-4, 0]}}"#;
            let wanted = format!("one function and perhaps a window, like {example}");
            return Err(malformed(format!("{field:?} must be {wanted}, not {source}")));
        };
        let (method, input) = parse_call(name, operand, variables)?;
        method.check(name, sort, window.is_some())?;
        let frame = window.map_or(Ok(Frame::WHOLE), |w| Frame::parse(w, sort, variables))?;
        if matches!(method, Method::Accumulator(Function::MergeObjects)) && frame.slides() {
            bail!(5461500, "the window of $mergeObjects must start at \"unbounded\"");
        }
        Ok(Self { path, input, method, frame })
    }

    /// Whether it needs to know which rows tie with the one before.
    pub fn compares_rows(&self) -> bool {
        matches!(self.method, Method::Rank(Ties::Skip | Ties::Share))
    }

    /// Roughly the memory that a cursor takes beside its column.
    pub(super) fn working_bytes(&self, input: &[Scalar], positions: &Column) -> Result<usize> {
        let (each_row, each_in_window) = match &self.method {
            Method::Accumulator(Function::Percentiles(_)) => (16, 0),
            Method::Accumulator(
                Function::Set { .. } | Function::Push { .. } | Function::Pick(_),
            ) => {
                let boxed: usize = input.iter().map(Scalar::heap_bytes).sum();
                (0, 2 * size_of::<Bson>() + boxed / input.len().max(1))
            }
            _ if self.frame.slides() => (0, size_of::<Subtotal>()),
            _ => return Ok(0),
        };
        let mut window = self.frame.over(input.len(), positions.clone())?;
        let wider = |widest: usize, row| window(row).map(|rows| widest.max(rows.len()));
        Ok(each_row * input.len() + each_in_window * (0..input.len()).try_fold(0, wider)?)
    }

    /// Starts on a partition. `positions` are the values of the first `sortBy` field.
    pub(super) fn start(
        &self,
        input: Column,
        positions: &Column,
        tied: &[bool],
    ) -> Result<Cursor<'_>> {
        let mut window = self.frame.over(input.len(), positions.clone())?;
        let positions = positions.clone();
        let mut over = match &self.method {
            Method::Accumulator(function) => aggregate::start(function, input, self.frame.slides()),
            Method::Covariance { sample } => aggregate::covariance(input, *sample),
            Method::Derivative(unit) => series::derivative(input, positions, *unit),
            Method::Integral(unit) => series::integral(input, positions, *unit)?,
            Method::Rank(ties) => return Ok(series::rank(*ties, tied.into())),
            Method::MovingAverage(alpha) => return Ok(series::moving_average(input, *alpha)),
            Method::CarryForward => return Ok(series::carry_forward(input)),
            Method::Interpolate => return series::interpolate(input, positions),
            Method::Shift { by, default } => {
                return Ok(Box::new(move |row| {
                    let there = row.checked_add_signed(*by as isize).filter(|&at| at < input.len());
                    Ok(there.and_then(|at| input[at].value()).unwrap_or_else(|| default.clone()))
                }));
            }
        };
        // Rows that share a window, as all do by default, share its result.
        let mut last = None;
        Ok(Box::new(move |row| {
            let rows = window(row)?;
            match &last {
                Some((same, result)) if *same == rows => Ok(Bson::clone(result)),
                _ => Ok(last.insert((rows.clone(), over(rows)?)).1.clone()),
            }
        }))
    }
}

impl Method {
    fn check(&self, name: &str, sort: &[SortKey], has_window: bool) -> Result<()> {
        const MALFORMED: i32 = code::FAILED_TO_PARSE;
        const ONE_KEY: &str = "needs a sortBy of exactly one field";
        let (code, why) = match self {
            Self::Accumulator(_) | Self::Covariance { .. } => return Ok(()),
            Self::Derivative(_) | Self::Integral(_) if sort.len() != 1 => (MALFORMED, ONE_KEY),
            Self::Derivative(_) if !has_window => (MALFORMED, "needs a window"),
            Self::Derivative(_) | Self::Integral(_) => return Ok(()),
            Self::Rank(_) if has_window => (5371601, "takes no window"),
            _ if has_window => (MALFORMED, "takes no window"),
            Self::Rank(_) if sort.len() != 1 => (5371602, ONE_KEY),
            Self::Interpolate if sort.len() != 1 => (605001, ONE_KEY),
            Self::Shift { .. } | Self::MovingAverage(_) if sort.is_empty() => {
                (MALFORMED, "needs a sortBy")
            }
            _ => return Ok(()),
        };
        bail!(code, "{name} {why}")
    }
}

fn parse_call(name: &str, operand: &Bson, variables: &Variables) -> Result<(Method, Expr)> {
    if let Some((_, parse)) = FUNCTIONS.iter().find(|known| known.0 == name) {
        let (method, input) = parse(name, operand, variables)?;
        return Ok((method, Expr::parse(input, variables)?));
    }
    // A window has its own codes for these mistakes, and no group to compute `n` from.
    if name == "$count" {
        check_empty(name, operand, code::FAILED_TO_PARSE)?;
    } else if let Some(n) = operand.as_document().and_then(|it| it.get("n"))
        && name.ends_with('N')
    {
        let constant = if let Expr::Constant(n) = Expr::parse(n, variables)? { n } else { None };
        Argument::new(name, &constant).positive_count()?;
    }
    let Some(parsed) = Function::parse(name, operand, variables) else {
        let known = Function::names().chain(FUNCTIONS.iter().map(|known| known.0));
        return Err(Error::unsupported(code::FAILED_TO_PARSE, "window function", name, known));
    };
    parsed.map(|(function, input)| (Method::Accumulator(function), input))
}

fn check_empty(name: &str, operand: &Bson, code: i32) -> Result<()> {
    let is_empty = operand.as_document().is_some_and(|fields| fields.is_empty());
    ensure!(is_empty, code, "write {name} as {{\"{name}\": {{}}}}");
    Ok(())
}

fn parse_rank<'a>(name: &str, operand: &Bson, ties: Ties) -> Parsed<'a> {
    check_empty(name, operand, 5371603).map(|()| (Method::Rank(ties), &Bson::Null))
}

fn parse_calculus<'a>(
    name: &'a str,
    operand: &'a Bson,
    method: fn(Option<i64>) -> Method,
) -> Parsed<'a> {
    let options = Signature::UNIFORM.accepts(&["input", "unit"]).check(name, operand)?;
    let refuse = || invalid!(5490710, "the unit of {name} must be a week or less");
    let unit = options.optional("unit", "a string", Bson::as_str)?;
    let unit = unit.map(|unit| Unit::parse(unit)?.millis().ok_or_else(refuse)).transpose()?;
    Ok((method(unit), options.required("input", "an expression", Some)?))
}

fn parse_shift<'a>(name: &'a str, operand: &'a Bson, variables: &Variables) -> Parsed<'a> {
    let options = Signature::UNIFORM.accepts(&["output", "by", "default"]).check(name, operand)?;
    let by = options.required("by", "a whole number", whole)?;
    let default = Expr::parse(options.get("default").unwrap_or(&Bson::Null), variables)?;
    let Expr::Constant(default) = default else {
        return Err(malformed("the default of $shift must be a constant"));
    };
    let method = Method::Shift { by, default: default.unwrap_or(Bson::Null) };
    Ok((method, options.required("output", "an expression", Some)?))
}

fn parse_moving_average<'a>(name: &'a str, operand: &'a Bson) -> Parsed<'a> {
    let options = Signature::UNIFORM.accepts(&["input", "N", "alpha"]).check(name, operand)?;
    let span = options.optional("N", "a whole number above 0", |n| whole(n).filter(|&n| n > 0))?;
    let is_fraction = |alpha: &Number| alpha.to_double() > 0.0 && alpha.to_double() < 1.0;
    let alpha = options
        .optional("alpha", "a number between 0 and 1", |a| Number::of(a).filter(is_fraction))?;
    let alpha = match (span, alpha) {
        (Some(span), None) => Decimal::from(2) / (Decimal::from(span) + Decimal::from(1)),
        (None, Some(Number::Decimal(alpha))) => alpha,
        (None, Some(alpha)) => decimal::from_double(alpha.to_double()),
        _ => return Err(malformed("$expMovingAvg needs either \"N\" or \"alpha\"")),
    };
    Ok((Method::MovingAverage(alpha), options.required("input", "an expression", Some)?))
}
