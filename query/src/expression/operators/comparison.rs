//! Comparisons. Unlike a filter's, they order values of any two types, and missing is below null.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order;

use super::{Operator, Syntax};
use crate::value::Value;

const PAIR: Syntax = Syntax::Exactly(2);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$eq", PAIR, |pair| Ok(Some(compare(pair).is_eq().into()))),
    Operator::new("$ne", PAIR, |pair| Ok(Some(compare(pair).is_ne().into()))),
    Operator::new("$gt", PAIR, |pair| Ok(Some(compare(pair).is_gt().into()))),
    Operator::new("$gte", PAIR, |pair| Ok(Some(compare(pair).is_ge().into()))),
    Operator::new("$lt", PAIR, |pair| Ok(Some(compare(pair).is_lt().into()))),
    Operator::new("$lte", PAIR, |pair| Ok(Some(compare(pair).is_le().into()))),
    Operator::new("$cmp", PAIR, |pair| Ok(Some(Bson::Int32(compare(pair) as i32)))),
];

fn compare(pair: &[Value]) -> Ordering {
    let side = |at: usize| pair[at].as_ref().unwrap_or(&Bson::Undefined);
    order::compare(side(0), side(1))
}
