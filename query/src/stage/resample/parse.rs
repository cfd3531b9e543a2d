//! The syntax of `$resample`.

use bson::{Bson, Document};
use sonde_model::ReadingsSpec;

use super::{Grid, Input, Method, Resample, Series};
use crate::accumulator::{Accumulator, Function};
use crate::error::{Error, Result, bad, code};
use crate::expression::{Expr, Variables};
use crate::filter::Filter;
use crate::stage::Stage;
use crate::value::calendar::{Unit, Weekday, Zone};
use crate::value::{FieldPath, Options, Signature, Value, whole};

/// A variable that no user can define. Where it is set, `every` may be left out for one interval, and
/// there are the outputs that jobs and alerts ask for.
pub const INTERNAL: &str = "INTERNAL";

const RESAMPLE: Signature = Signature::STAGE.accepts(&[
    "every",
    "timezone",
    "from",
    "to",
    "maxGap",
    "skipInactive",
    "output",
]);
const EVERY: Signature = Signature::STAGE.accepts(&["unit", "binSize", "startOfWeek"]);
const TIME_IN: Signature = Signature::STAGE.accepts(&["input", "value"]);
const OF_NUMBERS: [(&str, Method); 4] = [
    ("$timeWeightedAvg", Method::Mean),
    ("$linearFill", Method::Interpolated),
    ("$increase", Method::Increase),
    ("$resets", Method::Resets),
];

pub(in crate::stage) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options = RESAMPLE.check("$resample", operand)?;
    let variable =
        |name: &str| variables.constants().find(|it| it.0 == name).and_then(|it| it.1.clone());
    let is_internal = variable(INTERNAL).is_some();
    let date = |name| -> Result<i64> {
        let wanted = r#"a date, like {"$date": "2024-03-01T00:00:00Z"}"#;
        let value = constant(options.required(name, wanted, Some)?, variables)?;
        let date = value.as_ref().and_then(Bson::as_datetime);
        date.map(|it| it.timestamp_millis())
            .ok_or_else(|| options.arg(name).malformed(code::TYPE_MISMATCH, wanted))
    };
    let (from, to) = (date("from")?, date("to")?);
    let grid = match options.get("every") {
        _ if to < from => return Err(bad(r#"the "to" of $resample is before its "from""#)),
        None if is_internal => Grid::single(from, to),
        _ => {
            let zone = options
                .optional("timezone", "a string", Bson::as_str)?
                .map_or(Ok(Zone::UTC), Zone::parse)?;
            Grid::new(from, to, parse_every(&options)?, &zone)?
        }
    };
    variables.charge(size_of_val(grid.edges()))?;
    let max_gap = options
        .optional("maxGap", "whole milliseconds above 0", |it| whole(it).filter(|&it| it > 0))?;
    let mut stage = Resample {
        grid: grid.into(),
        max_gap: max_gap.unwrap_or(i64::MAX),
        now: variable("NOW")
            .and_then(|it| Some(it.as_datetime()?.timestamp_millis()))
            .unwrap_or(i64::MAX),
        skips_inactive: options.arg("skipInactive").flag(code::TYPE_MISMATCH)?,
        series: Vec::new(),
        accumulators: Vec::new(),
        outputs: Vec::new(),
        spec: ReadingsSpec::default(),
    };
    let wanted = r#"an object like {"kwh": {"$increase": "$energy"}}"#;
    let outputs =
        options.required("output", wanted, |it| it.as_document().filter(|it| !it.is_empty()))?;
    add_outputs(&mut stage, outputs, is_internal, variables)?;
    Ok(Stage::Resample(stage.into()))
}

fn constant(source: &Bson, variables: &Variables) -> Result<Value> {
    match Expr::parse(source, variables)? {
        Expr::Constant(value) => Ok(value),
        _ => Err(bad(format!("$resample needs a constant where it has {source}"))),
    }
}

fn parse_every(options: &Options<'_>) -> Result<(Unit, i64, Weekday)> {
    let every =
        options.required("every", r#"an object like {"unit": "day", "binSize": 1}"#, |it| {
            it.as_document().and(Some(it))
        })?;
    let every = EVERY.check("the every of $resample", every)?;
    let unit = Unit::parse(every.required("unit", "a string", Bson::as_str)?)?;
    let size =
        every.optional("binSize", "a whole number above 0", |it| whole(it).filter(|&it| it > 0))?;
    let week_start =
        every.optional("startOfWeek", "the name of a day", |it| Weekday::parse(it.as_str()?))?;
    Ok((unit, size.unwrap_or(1), week_start.unwrap_or(Weekday::SUNDAY)))
}

fn add_outputs(
    stage: &mut Resample,
    outputs: &Document,
    is_internal: bool,
    variables: &Variables,
) -> Result<()> {
    let mut of_accumulators = Vec::new();
    for (name, source) in outputs {
        FieldPath::parse(name)?;
        let call = source.as_document().filter(|it| it.len() == 1 && !name.contains('.'));
        let Some((function, operand)) = call.and_then(|it| it.iter().next()) else {
            return Err(bad(format!(
                r#"the output {name:?} of $resample needs a name with no dot, and one function, like {{"$increase": "$energy"}}"#
            )));
        };
        if let Some(series) = parse_series(function, operand, is_internal, variables)? {
            stage.outputs.push((name.clone(), stage.series.len()));
            stage.series.push(series);
        } else if Function::names().any(|known| known == function) {
            of_accumulators.push(stage.outputs.len());
            stage.outputs.push((name.clone(), stage.accumulators.len()));
            stage
                .accumulators
                .push(Accumulator::parse(name, source, variables)?.with_id(&Expr::Constant(None)));
        } else {
            let known = OF_NUMBERS
                .iter()
                .map(|it| it.0)
                .chain(["$timeIn", "$locf"])
                .chain(Function::names());
            return Err(Error::unsupported(15952, "output of $resample", function, known));
        }
    }
    of_accumulators.into_iter().for_each(|at| stage.outputs[at].1 += stage.series.len());
    Ok(())
}

/// `None` if there is no series of that name.
fn parse_series(
    function: &str,
    operand: &Bson,
    is_internal: bool,
    variables: &Variables,
) -> Result<Option<Series>> {
    let expr = |source: &Bson| {
        ensure!(source.as_array().is_none(), 40237, "{function} takes one argument, not an array");
        match source.as_str().filter(|text| !text.starts_with('$')) {
            Some(name) => Err(bad(format!(r#"{function} needs a field; write "${name}""#))),
            None => Expr::parse(source, variables),
        }
    };
    let (method, input) = match (function, operand) {
        ("$locf", _) => (Method::Held, Input::Value(expr(operand)?)),
        ("$timeIn", _) => {
            let options = TIME_IN.check(function, operand)?;
            let value = constant(options.required("value", "a constant", Some)?, variables)?;
            let input = expr(options.required("input", "an expression", Some)?)?;
            (Method::Duration, Input::Equals(input, value.unwrap_or(Bson::Null)))
        }
        ("$changes", Bson::Document(filter)) if is_internal => {
            (Method::Changes, Input::Matches(Filter::parse(filter, variables)?))
        }
        ("$gaps", &Bson::Int64(millis)) if is_internal => {
            (Method::Gaps(millis), Input::Number(Expr::Constant(Some(0.into()))))
        }
        ("$neighbours", Bson::Document(call)) if is_internal => {
            let inner = call
                .iter()
                .next()
                .map(|(function, operand)| parse_series(function, operand, false, variables));
            // An accumulator's neighbours are any readings.
            let input = inner
                .transpose()?
                .flatten()
                .map_or(Input::Number(Expr::Constant(Some(0.into()))), |it| it.input);
            (Method::Neighbours, input)
        }
        _ => match OF_NUMBERS.iter().find(|it| it.0 == function) {
            Some(&(_, method)) => (method, Input::Number(expr(operand)?)),
            None => return Ok(None),
        },
    };
    Ok(Some(Series { method, input }))
}
