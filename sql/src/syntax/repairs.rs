//! Mends what the parser gets wrong, and refuses the forms that DataFusion would answer wrongly.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, GroupByExpr, JoinConstraint, JoinOperator, LimitClause, SelectItem,
    SetExpr, SetOperator, SetQuantifier, TableFactor, UnaryOperator, VisitMut, VisitorMut,
};

use super::take;
use crate::error::{Error, Result, state};

pub fn repair(query: &mut ast::Query) -> Result<()> {
    let refusal = query.visit(&mut Repairs).break_value();
    refusal.map_or(Ok(()), |why| Err(Error::new(state::FEATURE_NOT_SUPPORTED, why)))
}

struct Repairs;

impl VisitorMut for Repairs {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Self::Break> {
        if counts_duplicates(&query.body) {
            return ControlFlow::Break(
                "EXCEPT ALL and INTERSECT ALL are not supported; leave out ALL, or compare counts",
            );
        }
        if let Some(fetch) = query.fetch.take_if(|it| !it.with_ties && !it.percent) {
            let offset = match query.limit_clause.take() {
                Some(LimitClause::LimitOffset { offset, .. }) => offset,
                _ => None,
            };
            let limit =
                fetch.quantity.or_else(|| Some(Expr::value(ast::Value::Number("1".into(), false))));
            query.limit_clause =
                Some(LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
        }
        ControlFlow::Continue(())
    }

    /// DataFusion takes a shared column from the left side, also where that has no row.
    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Self::Break> {
        use JoinOperator::{FullOuter, Right, RightOuter};
        for join in select.from.iter().flat_map(|it| &it.joins) {
            if let Right(on) | RightOuter(on) | FullOuter(on) = &join.join_operator
                && matches!(on, JoinConstraint::Using(_) | JoinConstraint::Natural)
            {
                return ControlFlow::Break(
                    "a RIGHT or FULL JOIN cannot have USING; write ON a.x = b.x, and select coalesce(a.x, b.x)",
                );
            }
        }
        resolve_positions(select);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Self::Break> {
        match table {
            TableFactor::Table { sample: Some(_), .. }
            | TableFactor::Derived { sample: Some(_), .. } => {
                ControlFlow::Break("TABLESAMPLE is not supported; write WHERE random() < 0.1")
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        restore_precedence(expr);
        ControlFlow::Continue(())
    }
}

/// DataFusion takes the 1 of `ROLLUP (1)` for a constant.
fn resolve_positions(select: &mut ast::Select) {
    let GroupByExpr::Expressions(keys, _) = &mut select.group_by else { return };
    for key in keys {
        let (Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets)) = key else {
            continue;
        };
        for part in sets.iter_mut().flatten().filter(|it| matches!(it, Expr::Value(_))) {
            let at = part.to_string().parse::<usize>().ok().and_then(|it| it.checked_sub(1));
            if let Some(
                SelectItem::UnnamedExpr(output) | SelectItem::ExprWithAlias { expr: output, .. },
            ) = at.and_then(|at| select.projection.get(at))
            {
                *part = output.clone();
            }
        }
    }
}

fn counts_duplicates(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { return false };
    (*op != SetOperator::Union && *set_quantifier == SetQuantifier::All)
        || counts_duplicates(left)
        || counts_duplicates(right)
}

/// The parser reads `a IS DISTINCT FROM b AND c` as `a IS DISTINCT FROM (b AND c)`. This lifts such
/// an `AND` or `OR`, which has no brackets, over each operator that binds more tightly.
fn restore_precedence(expr: &mut Expr) {
    let (operand, lifts_and) = match expr {
        Expr::IsDistinctFrom(_, it)
        | Expr::IsNotDistinctFrom(_, it)
        | Expr::UnaryOp { op: UnaryOperator::Not, expr: it } => (it, true),
        Expr::BinaryOp { op: BinaryOperator::And, right, .. } => (right, false),
        _ => return,
    };
    if let Expr::BinaryOp { left, op, right } = &mut **operand
        && (*op == BinaryOperator::Or || (lifts_and && *op == BinaryOperator::And))
    {
        let (op, right) = (op.clone(), Box::new(take(right)));
        **operand = take(left);
        restore_precedence(expr);
        *expr = Expr::BinaryOp { left: Box::new(take(expr)), op, right };
    }
}
