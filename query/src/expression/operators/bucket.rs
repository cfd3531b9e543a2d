//! The key of `$bucket`. No pipeline can name these operators.
//!
//! Finding a value's position is a step of its own because that is [`Shortcut::Stepwise`], and the
//! key is not: values below and above the boundaries share the default.

use sonde_model::order::compare;

use super::*;
use crate::expression::operator::Shortcut;

static POSITION: Operator = Operator::new("$bucket", Any, reached).with(Shortcut::Stepwise);
static KEY: Operator = Operator::new("$bucket", Any, key);

impl Expr {
    /// The lower boundary of the bucket that holds `value`. The boundaries ascend.
    pub fn bucket(value: Self, boundaries: Vec<Bson>, default: Value) -> Self {
        let boundaries = Self::Constant(Some(boundaries.into()));
        let position = Self::Call(&POSITION, vec![value, boundaries.clone()]);
        Self::Call(&KEY, vec![position, boundaries, Self::Constant(default)])
    }
}

fn boundaries(call: Call<'_>) -> &[Bson] {
    call.arg(1).or_null().as_array().map_or(&[], Vec::as_slice)
}

/// Counts the boundaries that the value has reached.
fn reached(call: Call<'_>) -> Result<Value> {
    let value = call.arg(0).value.unwrap_or(&Bson::Undefined);
    answer(boundaries(call).partition_point(|bound| compare(bound, value).is_le()) as i64)
}

fn key(call: Call<'_>) -> Result<Value> {
    let reached = call.arg(0).or_null().as_i64().unwrap_or(0) as usize;
    let bucket = reached.checked_sub(1).and_then(|at| boundaries(call).windows(2).nth(at));
    let key = bucket.map(|bounds| &bounds[0]).or(call.arg(2).value);
    if key.is_none() {
        bail!(7158303, "$bucket met a value outside its boundaries; give it a default");
    }
    Ok(key.cloned())
}
