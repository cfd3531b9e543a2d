//! The key of `$bucket`. No pipeline can name these operators.
//!
//! Finding a value's place is a step of its own because it is stepwise, and the key is not: values
//! below and above the boundaries share the default.

use bson::Bson;
use sonde_model::order::compare;

use super::{Operator, Shortcut, Syntax};
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::value::Value;

static PLACE: Operator = Operator::new("$bucket", Syntax::Any, place).with(Shortcut::Stepwise);
static KEY: Operator = Operator::new("$bucket", Syntax::Any, key);

impl Expr {
    /// The lower boundary of the bucket that holds `value`. The boundaries ascend.
    pub fn bucket(value: Self, boundaries: Vec<Bson>, default: Value) -> Self {
        let boundaries = Self::Constant(Some(boundaries.into()));
        let place = Self::Call(&PLACE, vec![value, boundaries.clone()]);
        Self::Call(&KEY, vec![place, boundaries, Self::Constant(default)])
    }
}

fn boundaries(arguments: &[Value]) -> &[Bson] {
    arguments[1].as_ref().and_then(Bson::as_array).map_or(&[], Vec::as_slice)
}

/// How many boundaries the value has reached.
fn place(arguments: &[Value]) -> Result<Value> {
    let value = arguments[0].as_ref().unwrap_or(&Bson::Undefined);
    let reached = boundaries(arguments).partition_point(|bound| compare(bound, value).is_le());
    Ok(Some(Bson::Int64(reached as i64)))
}

fn key(arguments: &[Value]) -> Result<Value> {
    let reached = arguments[0].as_ref().and_then(Bson::as_i64).unwrap_or(0) as usize;
    let bucket = reached.checked_sub(1).and_then(|at| boundaries(arguments).windows(2).nth(at));
    let key = bucket.map(|bounds| &bounds[0]).or(arguments[2].as_ref()).ok_or_else(|| {
        Error::invalid(7158303, "$bucket met a value outside its boundaries; give it a default")
    })?;
    Ok(Some(key.clone()))
}
