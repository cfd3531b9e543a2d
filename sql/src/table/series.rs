//! The table function `generate_series`, whose days and months follow the session's zone.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;

use crate::analysis::{Analysis, type_of};
use crate::error::{Result, refuse};
use crate::value::{Type, Value, Zone};

const BATCH_ROWS: usize = 4096;

#[derive(Clone, Debug)]
struct Series {
    schema: SchemaRef,
    kind: Type,
    /// The first value, the limit and the step.
    bounds: [Value; 3],
    zone: Zone,
}

pub fn generate_series(
    mut arguments: Vec<Expr>,
    analysis: &Analysis,
) -> Result<Arc<dyn TableProvider>> {
    if arguments.len() == 2 {
        arguments.push(datafusion::logical_expr::lit(1i64));
    }
    let Ok([first, limit, step]) = <[Expr; 3]>::try_from(arguments) else {
        refuse!(UNDEFINED_FUNCTION, "generate_series takes a start, an end and a step");
    };
    let types =
        [&first, &limit, &step].map(|it| type_of(it, &datafusion::common::DFSchema::empty()));
    let has = |kind| types.contains(&Some(kind));
    let (kind, step_kind) = match types[2] {
        Some(Type::Integer | Type::Double) if has(Type::Double) => (Type::Double, Type::Double),
        Some(Type::Integer) => (Type::Integer, Type::Integer),
        _ if has(Type::Timestamp) && !has(Type::TimestampTz) => (Type::Timestamp, Type::Interval),
        _ if has(Type::Integer) => (Type::Integer, Type::Integer),
        _ => (Type::TimestampTz, Type::Interval),
    };
    let bounds = [
        analysis.constant(first, kind)?,
        analysis.constant(limit, kind)?,
        analysis.constant(step, step_kind)?,
    ];
    let zone =
        if kind == Type::TimestampTz { analysis.clock.zone.clone() } else { Zone::default() };
    let schema = Arc::new(Schema::new(vec![Field::new("generate_series", kind.arrow(), true)]));
    let series = Series { schema: schema.clone(), kind, bounds, zone };
    Ok(Arc::new(StreamingTable::try_new(schema, vec![Arc::new(series)])?))
}

impl Series {
    /// The value at that position, if it is within the limit. `last` is the one before it.
    fn value(&self, position: i64, last: Option<&Value>) -> Result<Option<Value>> {
        let (value, side, direction) = match (&self.bounds, last.unwrap_or(&self.bounds[0])) {
            (&[Value::Integer(first), Value::Integer(limit), Value::Integer(step)], _) => {
                let value = i128::from(first) + i128::from(step) * i128::from(position);
                (Value::Integer(value as i64), value.cmp(&limit.into()), step.cmp(&0))
            }
            (&[Value::Double(first), Value::Double(limit), Value::Double(step)], _) => {
                let value = crate::function::to_numeric(first + step * position as f64);
                (Value::Double(value), value.total_cmp(&limit), (step + 0.0).total_cmp(&0.0))
            }
            (
                &[_, Value::Timestamp(limit) | Value::TimestampTz(limit), Value::Interval(step)],
                &(Value::Timestamp(last) | Value::TimestampTz(last)),
            ) => {
                let time = if position == 0 { last } else { step.after(last, &self.zone)? };
                let value = if self.kind == Type::Timestamp {
                    Value::Timestamp(time)
                } else {
                    Value::TimestampTz(time)
                };
                (value, time.cmp(&limit), step.length().cmp(&0))
            }
            _ => return Ok(None),
        };
        if direction.is_eq() {
            refuse!(INVALID_PARAMETER_VALUE, "step size cannot equal zero");
        }
        Ok((side != direction).then_some(value))
    }
}

impl PartitionStream for Series {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (series, mut position, mut last) = (self.clone(), 0, None);
        let mut next_batch = move || -> Result<Option<RecordBatch>> {
            let mut values = Vec::new();
            while values.len() < BATCH_ROWS
                && let Some(value) = series.value(position, last.as_ref())?
            {
                (position, last) = (position + 1, Some(value.clone()));
                values.push(value);
            }
            let batch =
                RecordBatch::try_new(series.schema.clone(), vec![series.kind.array(&values)?])?;
            Ok((!values.is_empty()).then_some(batch))
        };
        let batches = std::iter::from_fn(move || next_batch().map_err(Into::into).transpose());
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches)))
    }
}
