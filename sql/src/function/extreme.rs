//! `min` and `max` of doubles, among which NaN is the greatest. DataFusion's depend on where it comes.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf};

/// `None` for any other name.
pub fn extreme(name: &str) -> Option<Arc<AggregateUDF>> {
    let is_max = ["min", "max"].iter().position(|it| *it == name)? == 1;
    let new = Arc::new(move |_: AccumulatorArgs<'_>| {
        Ok(Box::new(Extreme { is_max, best: None }) as Box<dyn Accumulator>)
    });
    let (double, state) = (Arc::new(DataType::Float64), Arc::new(vec![DataType::Float64]));
    Some(Arc::new(create_udaf(
        name,
        vec![DataType::Float64],
        double,
        Volatility::Immutable,
        new,
        state,
    )))
}

#[derive(Debug)]
struct Extreme {
    is_max: bool,
    best: Option<f64>,
}

impl Accumulator for Extreme {
    fn update_batch(&mut self, arrays: &[ArrayRef]) -> Result<()> {
        let all = arrays[0].as_primitive::<Float64Type>().iter().flatten().chain(self.best);
        self.best =
            if self.is_max { all.max_by(f64::total_cmp) } else { all.min_by(f64::total_cmp) };
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Float64(self.best))
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }
}
