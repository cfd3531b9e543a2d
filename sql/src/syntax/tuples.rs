//! Spells out comparisons of rows. DataFusion's ignore SQL's rules for nulls, and the session's zone.
//!
//! ```text
//! (a, b) < (c, d)      a < c OR (a = c AND b < d)
//! ```

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::BinaryOperator::{
    self, And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or,
};
use datafusion::sql::sqlparser::ast::{self, Expr, UnaryOperator, visit_expressions_mut};

use super::{binary, may_be_copied};

/// Each part of an inequality nests the rest one level deeper.
const MAX_PARTS: usize = 16;

pub fn respell(query: &mut ast::Query) {
    let _ = visit_expressions_mut(query, |expr| {
        if let Some(respelled) = respelled(expr) {
            *expr = respelled;
        }
        ControlFlow::<()>::Continue(())
    });
}

fn parts(row: &Expr) -> Option<&[Expr]> {
    match row {
        Expr::Tuple(parts) if parts.len() <= MAX_PARTS && may_be_copied(row) => Some(parts),
        Expr::Nested(inner) => parts(inner),
        _ => None,
    }
}

/// As a balanced tree, so that a long list is not a deep one.
pub(super) fn join(mut conditions: Vec<Expr>, op: &BinaryOperator) -> Option<Expr> {
    if conditions.len() <= 1 {
        return conditions.pop();
    }
    let later = conditions.split_off(conditions.len() / 2);
    Some(binary(join(conditions, op)?, op.clone(), join(later, op)?))
}

fn respelled(expr: &Expr) -> Option<Expr> {
    let each = |row: &Expr, test: fn(Box<Expr>) -> Expr| {
        join(parts(row)?.iter().map(|it| test(Box::new(it.clone()))).collect(), &And)
    };
    match expr {
        Expr::BinaryOp { left, op, right } => compare(parts(left)?, op, parts(right)?),
        Expr::IsNull(row) => each(row, Expr::IsNull),
        Expr::IsNotNull(row) => each(row, Expr::IsNotNull),
        Expr::InList { expr: row, list, negated } => {
            let row = parts(row)?;
            let equalities = list.iter().map(|other| compare(row, &Eq, parts(other)?));
            let any = join(equalities.collect::<Option<_>>()?, &Or)?;
            Some(if *negated {
                Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(any) }
            } else {
                any
            })
        }
        _ => None,
    }
}

fn compare(left: &[Expr], op: &BinaryOperator, right: &[Expr]) -> Option<Expr> {
    (left.len() == right.len()).then_some(())?;
    let at =
        |at: usize, op: &BinaryOperator| binary(left[at].clone(), op.clone(), right[at].clone());
    let all = || Vec::from_iter((0..left.len()).map(|position| at(position, op)));
    let strict = match op {
        Eq => return join(all(), &And),
        NotEq => return join(all(), &Or),
        Lt | LtEq => Lt,
        Gt | GtEq => Gt,
        _ => return None,
    };
    let last = left.len().checked_sub(1)?;
    Some((0..last).rfold(at(last, op), |rest, position| {
        binary(at(position, &strict), Or, binary(at(position, &Eq), And, rest))
    }))
}
