//! The operators and functions whose meaning in DataFusion is not PostgreSQL's.
//!
//! Each is a list of [`Form`]s, one for each choice of argument types, and is evaluated a row at a
//! time. That defines the answer; `pipeline` has the shards compute the same for the common ones.
//!
//! ```text
//! "/"    (bigint, bigint) -> bigint    (double, double) -> double    (interval, double) -> interval
//! ```

mod aggregate;
mod arithmetic;
mod calendar;
mod cast;
mod extreme;
mod label;
mod math;
mod strings;
mod to_char;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

pub use self::aggregate::aggregate;
pub use self::calendar::{BUCKET_ORIGIN, Unit};
pub use self::cast::cast;
pub use self::extreme::extreme;
pub use self::label::{LABEL, label};
pub use self::math::to_numeric;
use crate::error::{Error, NO_SUCH_FUNCTION, Result, state};
use crate::value::{Type, Value, Zone};

/// Functions of DataFusion's that give PostgreSQL's answers. Its others are not offered.
pub const BORROWED: &str = "\
    coalesce nullif greatest least upper lower initcap length char_length character_length \
    octet_length btrim trim ltrim rtrim left right reverse split_part strpos substr \
    substring starts_with ascii chr translate md5 concat concat_ws regexp_like regexp_replace \
    regexp_match sin cos tan atan atan2 sinh cosh tanh degrees radians pi cbrt random make_array \
    array_element array_length array_to_string array_position cardinality string_to_array count min max \
    stddev stddev_pop stddev_samp var_pop var_samp bool_and bool_or bit_and bit_or string_agg \
    array_agg corr covar_pop covar_samp regr_slope regr_intercept regr_r2 regr_count regr_avgx \
    regr_avgy regr_sxx regr_sxy regr_syy grouping first_value last_value";

/// What a function's result depends on besides its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clock {
    pub zone: Zone,
    /// When the statement began, in microseconds.
    pub now: i64,
}

/// One choice of a function's argument types. It is never called with a null, and gives null then.
#[derive(Debug)]
struct Form {
    names: &'static [&'static str],
    arguments: &'static [Type],
    result: Type,
    apply: fn(&[Value], &Clock) -> Result<Value>,
}

/// Lists forms as `"name" (Type(argument), ..) [clock] -> Type = result;`. The result may use `?`.
macro_rules! forms {
    ($($($name:literal)|+ ($($kind:ident($argument:pat)),*) $([$clock:ident])? -> $result:ident = $body:expr;)*) => {
        pub(super) static FORMS: &[super::Form] = &[$(super::Form {
            names: &[$($name),+],
            arguments: &[$(crate::value::Type::$kind),*],
            result: crate::value::Type::$result,
            apply: |values, _clock| {
                $(let $clock = _clock;)?
                match *values {
                    [$(crate::value::Value::$kind($argument)),*] => {
                        Ok(crate::value::Value::$result($body))
                    }
                    _ => Ok(crate::value::Value::Null),
                }
            },
        }),*];
    };
}
use forms;

#[derive(Debug)]
pub struct Function {
    name: String,
    forms: Vec<&'static Form>,
    signature: Signature,
    pub clock: Arc<Clock>,
}

fn all_forms() -> impl Iterator<Item = &'static Form> {
    [arithmetic::FORMS, math::FORMS, calendar::FORMS, to_char::FORMS, strings::FORMS]
        .into_iter()
        .flatten()
}

impl Function {
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        all_forms().flat_map(|form| form.names).copied()
    }

    pub fn named(name: &str, clock: &Arc<Clock>) -> Option<Arc<ScalarUDF>> {
        let forms = Vec::from_iter(all_forms().filter(|it| it.names.contains(&name)));
        let signature = match forms.first()?.arguments {
            [] => Signature::nullary(Volatility::Immutable),
            _ => Signature::user_defined(Volatility::Immutable),
        };
        let function = Self { name: name.into(), forms, signature, clock: clock.clone() };
        Some(Arc::new(ScalarUDF::new_from_impl(function)))
    }

    /// A call of a function that is known to exist.
    pub fn call(name: &str, arguments: Vec<Expr>, clock: &Arc<Clock>) -> Result<Expr> {
        let missing = || Error::new(state::INTERNAL_ERROR, format!("there is no {name}"));
        Ok(Self::named(name, clock).ok_or_else(missing)?.call(arguments))
    }

    /// The form that needs the least conversion, or the first of those. Text may be a quoted
    /// constant, which takes whatever type is needed, and best that of another argument.
    fn form(&self, given: &[DataType]) -> Result<&'static Form, DataFusionError> {
        let types = Vec::from_iter(given.iter().map(Type::of));
        let cost = |(at, &wanted): (usize, &Type)| match types[at] {
            Some(own) if own == wanted => Some(0),
            Some(own) if own.widens_to(wanted) => Some(2),
            None if !given[at].is_null() => None,
            Some(Type::Text) | None => Some(if types.contains(&Some(wanted)) { 3 } else { 4 }),
            Some(_) => None,
        };
        let fitting = self.forms.iter().filter(|form| form.arguments.len() == given.len());
        let costs = fitting.filter_map(|&form| {
            Some((form.arguments.iter().enumerate().map(cost).sum::<Option<u32>>()?, form))
        });
        costs.min_by_key(|it| it.0).map(|it| it.1).ok_or_else(|| {
            let list = |types: &[Type]| Vec::from_iter(types.iter().map(|it| it.name())).join(", ");
            let given = list(&Vec::from_iter(types.iter().map(|it| it.unwrap_or(Type::Text))));
            let forms = Vec::from_iter(self.forms.iter().map(|it| list(it.arguments))).join("), (");
            mismatch(format!("{} does not take ({given}); it takes ({forms})", self.name))
        })
    }
}

/// The error of a call whose arguments have the wrong types.
fn mismatch(message: String) -> DataFusionError {
    DataFusionError::Plan(format!("{NO_SUCH_FUNCTION}{message}{NO_SUCH_FUNCTION}"))
}

/// All of a statement's functions have the same clock.
impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(self.form(given)?.arguments.iter().map(|it| it.arrow()).collect())
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.form(given)?.result.arrow())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef, DataFusionError> {
        let given = Vec::from_iter(call.arg_fields.iter().map(|it| it.data_type().clone()));
        Ok(Arc::new(Field::new(&self.name, self.return_type(&given)?, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let form = self.form(&Vec::from_iter(call.args.iter().map(ColumnarValue::data_type)))?;
        Ok(each_row(&call, form.result, &self.clock.zone, |row| (form.apply)(row, &self.clock))?)
    }
}

/// The result of a function of one row's values, for each row of a call.
fn each_row(
    call: &ScalarFunctionArgs,
    result: Type,
    zone: &Zone,
    apply: impl Fn(&[Value]) -> Result<Value>,
) -> Result<ColumnarValue> {
    let mut row = vec![Value::Null; call.args.len()];
    let mut columns = Vec::new();
    for (at, argument) in call.args.iter().enumerate() {
        match argument {
            ColumnarValue::Array(array) => {
                columns.push((at, Value::all_of(array, zone)?.into_iter()))
            }
            ColumnarValue::Scalar(one) => {
                row[at] = Value::all_of(&one.to_array()?, zone)?.remove(0)
            }
        }
    }
    if columns.is_empty() {
        let array = result.array(&[apply(&row)?])?;
        return Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&array, 0)?));
    }
    let results = (0..columns[0].1.len()).map(|_| {
        columns.iter_mut().for_each(|(at, rest)| row[*at] = rest.next().unwrap_or(Value::Null));
        apply(&row)
    });
    Ok(ColumnarValue::Array(result.array(&results.collect::<Result<Vec<_>>>()?)?))
}
