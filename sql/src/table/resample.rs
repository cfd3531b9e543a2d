//! The table function `resample`, which is a pipeline's `$resample`.
//!
//! ```sql
//! SELECT * FROM resample(readings, '1 day', '2024-03-01', '2024-04-01',
//!                        kwh => increase(energy), max_gap => '6 hours')
//! ```

use std::collections::HashMap;
use std::sync::Arc;

use bson::{Bson, Document, doc};
use datafusion::common::{DataFusionError, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, TableFactor};

use super::{Columns, Reader, Table};
use crate::analysis::Analysis;
use crate::error::{Error, Result, refuse, state};
use crate::pipeline::{Accumulators, Nulls, Pipeline, Term, Translator};
use crate::syntax::{self, argument_parts};
use crate::value::{Interval, MILLI, Type, Value, Zone};

const USAGE: &str = "write it like resample(readings, '1 day', '2024-03-01', '2024-04-01', \
                     kwh => increase(energy))";

#[derive(Debug)]
pub struct Resample {
    pub tables: Arc<HashMap<String, Columns>>,
    pub analysis: Analysis,
    pub reader: Arc<Reader>,
}

impl RelationPlanner for Resample {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning, DataFusionError> {
        let TableFactor::Table { name, alias, args: Some(arguments), .. } = &relation else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        if syntax::function_name(name) != "resample" {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        }
        let table = Arc::new(self.table(&arguments.args, context)?);
        let plan =
            LogicalPlanBuilder::scan("resample", provider_as_source(table), None)?.build()?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

/// Plans the arguments of one call.
struct Call<'a> {
    function: &'a Resample,
    context: &'a mut dyn RelationPlannerContext,
    readings: LogicalPlan,
}

impl Resample {
    fn table(
        &self,
        arguments: &[FunctionArg],
        context: &mut dyn RelationPlannerContext,
    ) -> Result<Table> {
        let parts = Vec::from_iter(arguments.iter().map_while(argument_parts));
        let [
            (None, ast::Expr::Identifier(table)),
            (None, every),
            (None, from),
            (None, to),
            named @ ..,
        ] = &parts[..]
        else {
            refuse!(
                UNDEFINED_FUNCTION,
                "resample takes a table, an interval and two times; {USAGE}"
            );
        };
        let name = TableReference::bare(table.value.as_str());
        let source = context.context_provider().get_table_source(name.clone())?;
        let mut call = Call {
            function: self,
            context,
            readings: LogicalPlanBuilder::scan(name, source, None)?.build()?,
        };
        let mut stage = doc! {
            "every": step(call.constant(every, Type::Interval)?)?,
            "from": call.constant(from, Type::TimestampTz)?.into_bson(&Zone::default()),
            "to": call.constant(to, Type::TimestampTz)?.into_bson(&Zone::default()),
            "timezone": self.analysis.clock.zone.pipeline_name(),
        };
        let Some(all) = self.tables.get(&table.value) else { refuse!(UNDEFINED_TABLE, "{USAGE}") };
        let kept = (all.device_columns + 1).min(all.names.len());
        let (mut names, mut columns) = (all.names[..kept].to_vec(), all.terms[..kept].to_vec());
        let mut outputs = Accumulators::new("__sql".into());
        for (name, argument) in named {
            let Some(name) = name.map(|it| call.context.normalize_ident(it.clone())) else {
                refuse!(UNDEFINED_FUNCTION, "each output of resample needs a name; {USAGE}");
            };
            match name.as_str() {
                "timezone" => {
                    if let Value::Text(zone) = call.constant(argument, Type::Text)? {
                        stage.insert("timezone", Zone::parse(&zone)?.pipeline_name());
                    }
                }
                "max_gap" => {
                    if let Value::Interval(gap) = call.constant(argument, Type::Interval)? {
                        stage.insert("maxGap", gap.length() / MILLI);
                    }
                }
                "filter" => {
                    let condition = call.expr(argument)?;
                    call.readings =
                        LogicalPlanBuilder::from(call.readings).filter(condition)?.build()?;
                }
                _ => {
                    columns.push(call.output(argument, &mut outputs)?);
                    names.push(name);
                }
            }
        }
        stage.insert("output", outputs.fields);
        let mut pipeline = call.translate(call.readings.clone())?;
        pipeline.stages.push(doc! { "$resample": stage });
        Ok(Table::new(Pipeline { columns, ..pipeline }, &names, &self.reader))
    }
}

impl Call<'_> {
    fn expr(&mut self, argument: &ast::Expr) -> Result<Expr> {
        Ok(self.context.sql_to_expr(argument.clone(), self.readings.schema())?)
    }

    fn select(&self, expr: Expr) -> Result<LogicalPlan> {
        Ok(LogicalPlanBuilder::from(self.readings.clone()).project([expr])?.build()?)
    }

    fn translate(&self, plan: LogicalPlan) -> Result<Pipeline> {
        let analysis = &self.function.analysis;
        let translated =
            Translator::new(&analysis.clock, Table::pipeline_of).translate(&analysis.fold(plan)?);
        translated.filter(|it| it.row_if_empty.is_none()).ok_or_else(|| {
            let why =
                "resample's filter and inputs may have only columns, comparisons and arithmetic";
            Error::new(state::FEATURE_NOT_SUPPORTED, why)
        })
    }

    fn constant(&mut self, argument: &ast::Expr, kind: Type) -> Result<Value> {
        self.function.analysis.constant(self.expr(argument)?, kind)
    }

    fn output(&mut self, argument: &ast::Expr, outputs: &mut Accumulators) -> Result<Term> {
        let unknown = || {
            let why = "an output of resample is one of time_weighted_avg(x), time_in(x, value), \
                       locf(x), linear_fill(x), increase(x), resets(x), count, sum, avg, min, max \
                       and stddev; compute with it in the SELECT";
            Error::new(state::UNDEFINED_FUNCTION, why)
        };
        let ast::Expr::Function(function) = argument else { return Err(unknown()) };
        let ast::FunctionArguments::List(list) = &function.args else { return Err(unknown()) };
        if function.filter.is_some()
            || function.over.is_some()
            || list.duplicate_treatment.is_some()
        {
            return Err(unknown());
        }
        let mut inputs = Vec::new();
        for argument in &list.args {
            let expr = match argument_parts(argument) {
                Some((_, argument)) => self.expr(argument)?,
                None => datafusion::logical_expr::lit(1i64),
            };
            inputs.extend(self.translate(self.select(expr)?)?.columns);
        }
        let like = |kind, input: &Term| Term {
            may_be_nan: input.may_be_nan,
            ..Term::field("", kind, Nulls::MissingOrNull)
        };
        let name = syntax::function_name(&function.name);
        let numeric = [
            ("time_weighted_avg", "$timeWeightedAvg"),
            ("linear_fill", "$linearFill"),
            ("increase", "$increase"),
        ];
        match (name.as_str(), &inputs[..], numeric.iter().find(|it| it.0 == name)) {
            (_, [x], Some((_, operator))) => {
                Ok(outputs.add(operator, &x.expr, &like(Type::Double, x)))
            }
            ("resets", [x], _) => Ok(outputs.add("$resets", &x.expr, &like(Type::Integer, x))),
            ("locf", [x], _) => Ok(outputs.add("$locf", &x.expr, x)),
            ("time_in", [x, value], _) => {
                let operand = doc! { "input": &x.expr, "value": &value.expr };
                Ok(outputs.add("$timeIn", operand, &like(Type::Interval, value)))
            }
            (name, [x], _) => outputs.add_simple(name, x).ok_or_else(unknown),
            _ => Err(unknown()),
        }
    }
}

/// The stage's `every`. It is null where a statement with parameters is only described.
fn step(every: Value) -> Result<Bson> {
    let unit = |name: &str, count: i64| -> Document {
        doc! { "unit": name, "binSize": count }
    };
    Ok(match every {
        Value::Interval(Interval { months: months @ 1.., days: 0, micros: 0 }) => {
            unit("month", months.into())
        }
        Value::Interval(Interval { months: 0, days: days @ 1.., micros: 0 }) if days % 7 == 0 => {
            doc! { "unit": "week", "binSize": days / 7, "startOfWeek": "monday" }
        }
        Value::Interval(Interval { months: 0, days: days @ 1.., micros: 0 }) => {
            unit("day", days.into())
        }
        Value::Interval(Interval { months: 0, days: 0, micros: micros @ 1.. })
            if micros % MILLI == 0 =>
        {
            let lengths =
                [("hour", 3_600_000), ("minute", 60_000), ("second", 1000), ("millisecond", 1)];
            let (name, length) =
                lengths.into_iter().find(|it| micros / MILLI % it.1 == 0).unwrap_or(lengths[3]);
            unit(name, micros / MILLI / length)
        }
        Value::Null => return Ok(Bson::Null),
        _ => refuse!(
            INVALID_PARAMETER_VALUE,
            "resample's interval must be months, days or a time, and above zero"
        ),
    }
    .into())
}
