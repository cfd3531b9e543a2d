//! One output field of `$setWindowFields`, and the syntax of its function.

use bson::Bson;

use super::frame::Frame;
use super::options::Options;
use super::series::{self, Ties};
use super::{Column, Cursor, aggregate};
use crate::accumulator::{Function, Subtotal};
use crate::error::{Error, Result, code, malformed};
use crate::expression::{Expr, Variables};
use crate::stage::{SortKey, bounds};
use crate::value::calendar::Unit;
use crate::value::decimal::{self, Decimal};
use crate::value::{FieldPath, Number, Scalar, whole};

/// The functions that are not also accumulators.
const NAMES: [&str; 11] = [
    "$rank",
    "$denseRank",
    "$documentNumber",
    "$shift",
    "$derivative",
    "$integral",
    "$expMovingAvg",
    "$locf",
    "$linearFill",
    "$covariancePop",
    "$covarianceSamp",
];

#[derive(Debug)]
pub(super) struct Output {
    pub path: FieldPath,
    pub input: Expr,
    method: Method,
    frame: Frame,
}

#[derive(Debug)]
enum Method {
    Accumulator(Function),
    Covariance {
        sample: bool,
    },
    /// With the milliseconds in its unit, if it has one.
    Derivative(Option<i64>),
    Integral(Option<i64>),
    Rank(Ties),
    Shift {
        by: i64,
        default: Bson,
    },
    /// With the weight of the newest value.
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
            return Err(malformed(format!(
                "{field:?} must be one function and perhaps a window, like {{\"$avg\": \"$x\", \
                 \"window\": {{\"documents\": [-4, 0]}}}}, not {source}"
            )));
        };
        let (method, input) = parse_call(name, operand, variables)?;
        method.check(name, sort, window.is_some())?;
        let frame = window.map_or(Ok(Frame::WHOLE), |w| Frame::parse(w, sort, variables))?;
        if matches!(method, Method::Accumulator(Function::MergeObjects)) && frame.slides() {
            let message = "the window of $mergeObjects must start at \"unbounded\"";
            return Err(Error::invalid(5461500, message));
        }
        Ok(Self { path, input, method, frame })
    }

    /// Whether it needs to know which rows tie with the one before.
    pub fn compares_rows(&self) -> bool {
        matches!(self.method, Method::Rank(Ties::Skip | Ties::Share))
    }

    /// Roughly the memory that a cursor takes beside its column.
    pub fn working_bytes(&self, input: &[Scalar], positions: &Column) -> Result<usize> {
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
    pub fn start(&self, input: Column, positions: &Column, tied: &[bool]) -> Result<Cursor<'_>> {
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
        Err(Error::invalid(code, format!("{name} {why}")))
    }
}

fn parse_call(name: &str, operand: &Bson, variables: &Variables) -> Result<(Method, Expr)> {
    let is_empty = operand.as_document().is_some_and(|fields| fields.is_empty());
    let needs_empty = |code| Error::invalid(code, format!("write {name} as {{\"{name}\": {{}}}}"));
    let (method, input) = match name {
        "$count" if !is_empty => return Err(needs_empty(code::FAILED_TO_PARSE)),
        "$rank" | "$denseRank" | "$documentNumber" if !is_empty => {
            return Err(needs_empty(5371603));
        }
        "$rank" => (Method::Rank(Ties::Skip), &Bson::Null),
        "$denseRank" => (Method::Rank(Ties::Share), &Bson::Null),
        "$documentNumber" => (Method::Rank(Ties::Ignore), &Bson::Null),
        "$locf" => (Method::CarryForward, operand),
        "$linearFill" => (Method::Interpolate, operand),
        "$covariancePop" => (Method::Covariance { sample: false }, operand),
        "$covarianceSamp" => (Method::Covariance { sample: true }, operand),
        "$derivative" => parse_calculus(name, operand, Method::Derivative)?,
        "$integral" => parse_calculus(name, operand, Method::Integral)?,
        "$shift" => parse_shift(operand, variables)?,
        "$expMovingAvg" => parse_moving_average(operand)?,
        _ => return parse_accumulator(name, operand, variables),
    };
    Ok((method, Expr::parse(input, variables)?))
}

fn parse_accumulator(name: &str, operand: &Bson, variables: &Variables) -> Result<(Method, Expr)> {
    let size = operand.as_document().and_then(|fields| fields.get("n"));
    if let Some(size) = size.filter(|_| name.ends_with('N')) {
        check_size(size, variables)?;
    }
    let Some(parsed) = Function::parse(name, operand, variables) else {
        let known = Function::names().chain(NAMES);
        return Err(Error::unsupported(code::FAILED_TO_PARSE, "window function", name, known));
    };
    parsed.map(|(function, input)| (Method::Accumulator(function), input))
}

/// A window has no group to compute `n` from, and its own codes for a bad one.
fn check_size(source: &Bson, variables: &Variables) -> Result<()> {
    let code = match Expr::parse(source, variables)? {
        Expr::Constant(Some(size)) if Number::of(&size).is_some() => match whole(&size) {
            Some(1..) => return Ok(()),
            Some(_) => 5787908,
            None => 5787903,
        },
        _ => 5787902,
    };
    Err(Error::invalid(code, format!("n must be a constant whole number above 0, not {source}")))
}

fn parse_calculus<'a>(
    name: &'a str,
    operand: &'a Bson,
    method: fn(Option<i64>) -> Method,
) -> Result<(Method, &'a Bson)> {
    let options = Options::of_function(name, operand, &["input", "unit"])?;
    let refuse = || Error::invalid(5490710, format!("the unit of {name} must be a week or less"));
    let unit = options.optional("unit", "a string", Bson::as_str)?;
    let unit = unit.map(|unit| Unit::parse(unit)?.millis().ok_or_else(refuse)).transpose()?;
    Ok((method(unit), options.required("input", "an expression", Some)?))
}

fn parse_shift<'a>(operand: &'a Bson, variables: &Variables) -> Result<(Method, &'a Bson)> {
    let options = Options::of_function("$shift", operand, &["output", "by", "default"])?;
    let by = options.required("by", "a whole number", whole)?;
    let default = Expr::parse(options.get("default").unwrap_or(&Bson::Null), variables)?;
    let Expr::Constant(default) = default else {
        return Err(malformed("the default of $shift must be a constant"));
    };
    let method = Method::Shift { by, default: default.unwrap_or(Bson::Null) };
    Ok((method, options.required("output", "an expression", Some)?))
}

fn parse_moving_average(operand: &Bson) -> Result<(Method, &Bson)> {
    let options = Options::of_function("$expMovingAvg", operand, &["input", "N", "alpha"])?;
    let span = options.optional("N", "a whole number above 0", |n| whole(n).filter(|&n| n > 0))?;
    let is_fraction = |alpha: &Number| alpha.to_double() > 0.0 && alpha.to_double() < 1.0;
    let alpha =
        options.optional("alpha", "between 0 and 1", |a| Number::of(a).filter(is_fraction))?;
    let alpha = match (span, alpha) {
        (Some(span), None) => Decimal::from(2) / (Decimal::from(span) + Decimal::from(1)),
        (None, Some(Number::Decimal(alpha))) => alpha,
        (None, Some(alpha)) => decimal::from_double(alpha.to_double()),
        _ => return Err(malformed("$expMovingAvg needs either \"N\" or \"alpha\"")),
    };
    Ok((Method::MovingAverage(alpha), options.required("input", "an expression", Some)?))
}
