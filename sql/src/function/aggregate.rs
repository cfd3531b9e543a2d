//! `sum`, `avg` and the percentiles. DataFusion's sums wrap around, and let a NaN spoil every later
//! window; its percentiles interpolate in steps of a millionth.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility,
};

use super::mismatch;
use crate::error::{Error, Result, refuse};
use crate::value::{Interval, Type, Value, Zone};

type Outcome<T> = Result<T, DataFusionError>;

pub fn aggregate(name: &str) -> Option<Arc<AggregateUDF>> {
    let names = ["sum", "avg", "percentile_cont", "percentile_disc"];
    let name = names.into_iter().find(|it| *it == name)?;
    let signature = Signature::user_defined(Volatility::Immutable);
    Some(Arc::new(AggregateUDF::new_from_impl(Aggregate { name, signature })))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Aggregate {
    name: &'static str,
    signature: Signature,
}

impl Aggregate {
    fn is_percentile(&self) -> bool {
        self.name.starts_with("percentile")
    }

    /// The type of its values, and that of its result.
    fn types(&self, given: &[DataType]) -> Outcome<(Type, Type)> {
        let input =
            given.first().map(|it| if it.is_null() { Some(Type::Double) } else { Type::of(it) });
        let is_complete = given.len() == 1 + usize::from(self.is_percentile())
            && given[1..].iter().all(DataType::is_numeric);
        match (self.name, input.flatten().filter(|_| is_complete)) {
            ("avg", Some(Type::Integer)) => Ok((Type::Integer, Type::Double)),
            ("percentile_cont", Some(Type::Integer)) => Ok((Type::Double, Type::Double)),
            (_, Some(own @ (Type::Integer | Type::Double | Type::Interval))) => Ok((own, own)),
            ("percentile_disc", Some(own)) if own.is_datetime() => Ok((own, own)),
            (name, Some(Type::Text)) => Err(mismatch(format!(
                "function {name}(text) does not exist; a field that has held both numbers and text \
                 is text, so cast its numbers, as in {name}(x::float8) FILTER (WHERE x ~ '^-?[0-9.]+(e[-+][0-9]+)?$')"
            ))),
            (name, _) if self.is_percentile() => Err(mismatch(format!(
                "write it like {name}(0.95) WITHIN GROUP (ORDER BY x), with one fraction"
            ))),
            (name, _) => Err(mismatch(format!("{name} takes one number or interval"))),
        }
    }
}

impl AggregateUDFImpl for Aggregate {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Outcome<Vec<DataType>> {
        let fraction = self.is_percentile().then_some(DataType::Float64);
        Ok([self.types(given)?.0.arrow()].into_iter().chain(fraction).collect())
    }

    fn return_type(&self, given: &[DataType]) -> Outcome<DataType> {
        Ok(self.types(given)?.1.arrow())
    }

    fn supports_within_group_clause(&self) -> bool {
        self.is_percentile()
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Outcome<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format!("{}[state]", call.name), DataType::Binary, true))])
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Outcome<Box<dyn Accumulator>> {
        let given = Vec::from_iter(call.expr_fields.iter().map(|it| it.data_type().clone()));
        let (input, result) = self.types(&given)?;
        let total = Total::new(input, result, self.name == "avg");
        if !self.is_percentile() && !call.is_distinct {
            return Ok(Box::new(total));
        }
        let is_descending = call.order_bys.first().is_some_and(|it| it.options.descending);
        let interpolates = self.name == "percentile_cont";
        let finish = match self.is_percentile() {
            true => Finish::Percentile { is_descending, interpolates },
            false => Finish::Distinct(total),
        };
        Ok(Box::new(Values { kind: input, finish, fraction: None, keys: Vec::new() }))
    }
}

/// The parts of a running sum, which can all be added to and taken from.
#[derive(Clone, Debug)]
struct Total {
    input: Type,
    result: Type,
    is_average: bool,
    /// At the indexes below.
    wholes: [i128; 7],
    /// The finite doubles' sum, and what rounding has lost of it.
    real: [f64; 2],
}

const COUNT: usize = 0;
/// Of integers, or of intervals' microseconds.
const SUM: usize = 1;
const DAYS: usize = 2;
const MONTHS: usize = 3;
const NANS: usize = 4;
const INFINITIES: usize = 5;
const NEGATIVE_INFINITIES: usize = 6;

impl Total {
    fn new(input: Type, result: Type, is_average: bool) -> Self {
        Self { input, result, is_average, wholes: [0; 7], real: [0.0; 2] }
    }

    /// A `sign` of -1 takes it out again.
    fn add(&mut self, value: &Value, sign: i8) {
        let mut add = |at: usize, term: i64| self.wholes[at] += i128::from(term) * i128::from(sign);
        add(COUNT, i64::from(*value != Value::Null));
        match *value {
            Value::Integer(term) => add(SUM, term),
            Value::Interval(Interval { months, days, micros }) => {
                add(SUM, micros);
                add(DAYS, days.into());
                add(MONTHS, months.into());
            }
            Value::Double(term) if term.is_nan() => add(NANS, 1),
            Value::Double(f64::INFINITY) => add(INFINITIES, 1),
            Value::Double(f64::NEG_INFINITY) => add(NEGATIVE_INFINITIES, 1),
            Value::Double(term) => self.add_real(term * f64::from(sign)),
            _ => {}
        }
    }

    /// Neumaier's summation.
    fn add_real(&mut self, term: f64) {
        let [sum, lost] = self.real;
        let (large, small) = if sum.abs() >= term.abs() { (sum, term) } else { (term, sum) };
        self.real = [sum + term, lost + (large - (sum + term) + small)];
    }

    fn add_all(&mut self, array: &ArrayRef, sign: i8) -> Outcome<()> {
        let array = self.input.normalise(array)?;
        (0..array.len()).for_each(|row| self.add(&self.input.value_at(&array, row), sign));
        Ok(())
    }

    fn value(&self) -> Result<Value> {
        let [count, sum, days, months, nans, above, below] = self.wholes;
        let parts = if self.is_average { count as f64 } else { 1.0 };
        Ok(match (self.result, above > 0, below > 0) {
            _ if count == 0 => Value::Null,
            (Type::Integer, ..) => Value::Integer(sum.try_into().map_err(|_| {
                Error::out_of_range("the sum is too large: cast to float8 first; bigint")
            })?),
            (Type::Interval, ..) => {
                let [months, days, micros] = [months, days, sum].map(|it| it as f64 / parts);
                Value::Interval(Interval::of_fractions(months, days, micros)?)
            }
            (_, true, true) => Value::Double(f64::NAN),
            _ if nans > 0 => Value::Double(f64::NAN),
            (_, true, _) => Value::Double(f64::INFINITY),
            (_, _, true) => Value::Double(f64::NEG_INFINITY),
            _ if !self.real[0].is_finite() => return Err(Error::out_of_range("double precision")),
            _ => Value::Double((sum as f64 + self.real[0] + self.real[1]) / parts),
        })
    }
}

impl Accumulator for Total {
    fn update_batch(&mut self, arrays: &[ArrayRef]) -> Outcome<()> {
        self.add_all(&arrays[0], 1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn retract_batch(&mut self, arrays: &[ArrayRef]) -> Outcome<()> {
        self.add_all(&arrays[0], -1)
    }

    fn evaluate(&mut self) -> Outcome<ScalarValue> {
        Ok(self.result.scalar(self.value()?)?)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }

    fn state(&mut self) -> Outcome<Vec<ScalarValue>> {
        let words = self.real.map(|it| i128::from(it.to_bits())).into_iter().chain(self.wholes);
        Ok(vec![ScalarValue::Binary(Some(words.flat_map(i128::to_le_bytes).collect()))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Outcome<()> {
        for state in states[0].as_binary::<i32>().iter().flatten() {
            let mut words = state.as_chunks().0.iter().copied().map(i128::from_le_bytes);
            words.by_ref().take(2).for_each(|bits| self.add_real(f64::from_bits(bits as u64)));
            self.wholes.iter_mut().zip(words).for_each(|(own, word)| *own += word);
        }
        Ok(())
    }
}

/// Keeps every value, each as an integer that sorts as it does.
#[derive(Debug)]
struct Values {
    kind: Type,
    finish: Finish,
    fraction: Option<f64>,
    keys: Vec<i64>,
}

#[derive(Debug)]
enum Finish {
    Percentile { is_descending: bool, interpolates: bool },
    Distinct(Total),
}

/// Between a double's bits and an integer that sorts as the double does, either way.
fn flip(bits: i64) -> i64 {
    bits ^ ((bits >> 63) & i64::MAX)
}

impl Values {
    fn value(&self, key: i64) -> Result<Value> {
        Ok(match self.kind {
            Type::Double => Value::Double(f64::from_bits(flip(key) as u64)),
            Type::Interval => Value::Interval(Interval::between(key, 0)?),
            Type::Date => Value::Date(key as i32),
            Type::Timestamp => Value::Timestamp(key),
            Type::TimestampTz => Value::TimestampTz(key),
            _ => Value::Integer(key),
        })
    }

    fn percentile(&self, interpolates: bool) -> Result<Value> {
        let (Some(fraction), count @ 1..) = (self.fraction, self.keys.len()) else {
            return Ok(Value::Null);
        };
        if !(0.0..=1.0).contains(&fraction) {
            refuse!(
                NUMERIC_VALUE_OUT_OF_RANGE,
                "percentile value {fraction} is not between 0 and 1"
            );
        } else if !interpolates {
            return self.value(self.keys[((count as f64 * fraction).ceil() as usize).max(1) - 1]);
        }
        let place = (count - 1) as f64 * fraction;
        let (low, high) = (self.keys[place.floor() as usize], self.keys[place.ceil() as usize]);
        match (self.value(low)?, self.value(high)?) {
            (exact, _) if place.fract() == 0.0 => Ok(exact),
            (Value::Double(a), Value::Double(b)) => Ok(Value::Double(a + (b - a) * place.fract())),
            _ => self.value(low + ((high as f64 - low as f64) * place.fract()).round() as i64),
        }
    }
}

impl Accumulator for Values {
    fn update_batch(&mut self, arrays: &[ArrayRef]) -> Outcome<()> {
        if let Some(fractions) = arrays.get(1) {
            let first = fractions.as_primitive::<Float64Type>().iter().flatten().next();
            self.fraction = self.fraction.or(first);
        }
        let key = |value| match value {
            Value::Double(number) => Some(flip((number + 0.0).to_bits() as i64)),
            Value::Interval(length) => Some(length.length()),
            Value::Date(day) => Some(day.into()),
            Value::Integer(key) | Value::Timestamp(key) | Value::TimestampTz(key) => Some(key),
            _ => None,
        };
        self.keys.extend(Value::all_of(&arrays[0], &Zone::default())?.into_iter().filter_map(key));
        Ok(())
    }

    fn evaluate(&mut self) -> Outcome<ScalarValue> {
        self.keys.sort_unstable();
        match &self.finish {
            &Finish::Percentile { is_descending, interpolates } => {
                if is_descending {
                    self.keys.reverse();
                }
                Ok(self.kind.scalar(self.percentile(interpolates)?)?)
            }
            Finish::Distinct(empty) => {
                let mut total = empty.clone();
                self.keys.dedup();
                for &key in &self.keys {
                    total.add(&self.value(key)?, 1);
                }
                total.evaluate()
            }
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + 8 * self.keys.capacity()
    }

    fn state(&mut self) -> Outcome<Vec<ScalarValue>> {
        let fraction = self.fraction.unwrap_or(f64::NAN).to_bits() as i64;
        let words = [fraction].into_iter().chain(self.keys.iter().copied());
        Ok(vec![ScalarValue::Binary(Some(words.flat_map(i64::to_le_bytes).collect()))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Outcome<()> {
        for state in states[0].as_binary::<i32>().iter().flatten() {
            let mut words = state.as_chunks().0.iter().copied().map(i64::from_le_bytes);
            let fraction = words.next().map(|bits| f64::from_bits(bits as u64));
            self.fraction = self.fraction.or(fraction.filter(|it| !it.is_nan()));
            self.keys.extend(words);
        }
        Ok(())
    }
}
