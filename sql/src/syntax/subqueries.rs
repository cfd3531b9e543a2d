//! Respells the subqueries that DataFusion would refuse, or bind to the wrong table.
//!
//! | Written | Becomes |
//! |---|---|
//! | `a > ALL (q)` | `a > ALL (SELECT * FROM (q))`, whose column cannot be taken for `a` |
//! | `WHERE (a, b) IN (q)` | `WHERE EXISTS (SELECT 1 FROM (q) WHERE ..)` |
//! | `SELECT EXISTS (q)` | `SELECT (SELECT count(*) ..) > 0` |
//! | `(SELECT a FROM t WHERE ..)` | An aggregate that gives `a`, and fails on a second row |

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::BinaryOperator::{And, Eq, Gt, NotEq};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    self, Expr, GroupByExpr, Select, SelectItem, SetExpr, TableFactor, VisitMut, VisitorMut,
    visit_expressions, visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;

use super::{binary, call, number, quoted, take, tuples};

pub fn respell(query: &mut ast::Query) {
    let _ = query.visit(&mut Subqueries);
}

struct Subqueries;

impl VisitorMut for Subqueries {
    type Break = ();

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        select.selection.iter_mut().for_each(respell_row_in);
        visit_expressions_mut(&mut select.projection, |expr| {
            if let Expr::Exists { subquery, negated } = expr
                && let Some(count) = count_of(subquery)
            {
                *expr = binary(Expr::Subquery(count), if *negated { Eq } else { Gt }, number(0));
            }
            ControlFlow::Continue(())
        })
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Some(respelled) = respelled(expr) {
            *expr = respelled;
        }
        ControlFlow::Continue(())
    }
}

/// The query `outer`, with `inner` in the place of the subquery that it reads.
fn around(outer: &str, inner: &ast::Query) -> Option<Box<ast::Query>> {
    let mut query =
        Parser::new(&PostgreSqlDialect {}).try_with_sql(outer).ok()?.parse_query().ok()?;
    let SetExpr::Select(select) = &mut *query.body else { return None };
    let TableFactor::Derived { subquery, .. } = &mut select.from.first_mut()?.relation else {
        return None;
    };
    **subquery = inner.clone();
    Some(query)
}

fn respelled(expr: &mut Expr) -> Option<Expr> {
    let is_all = matches!(expr, Expr::AllOp { .. });
    match expr {
        Expr::AnyOp { left, compare_op, right, .. } | Expr::AllOp { left, compare_op, right } => {
            let Expr::Subquery(set) = &mut **right else { return None };
            if *compare_op == if is_all { NotEq } else { Eq } {
                let (expr, subquery) = (Box::new(take(left)), set.clone());
                return Some(Expr::InSubquery { expr, subquery, negated: is_all });
            }
            *set = around("SELECT * FROM (SELECT 1) __set(__value)", set)?;
            None
        }
        Expr::Subquery(query) => aggregate_only_row(query).and(None),
        _ => None,
    }
}

/// Only among the conditions that a `WHERE` needs all of, where false and null are alike.
fn respell_row_in(condition: &mut Expr) {
    match condition {
        Expr::BinaryOp { left, op: And, right } => {
            respell_row_in(left);
            respell_row_in(right);
        }
        Expr::Nested(inner) => respell_row_in(inner),
        Expr::InSubquery { expr, subquery, negated: false } if let Expr::Tuple(parts) = &**expr => {
            let names = Vec::from_iter((0..parts.len()).map(|at| format!("__value{at}")));
            let outer = format!("SELECT 1 FROM (SELECT 1) __set({})", names.join(", "));
            let Some(mut subquery) = around(&outer, subquery) else { return };
            let SetExpr::Select(select) = &mut *subquery.body else { return };
            let equal = |(name, part): (String, &Expr)| {
                binary(Expr::Identifier(quoted(name)), Eq, part.clone())
            };
            select.selection =
                tuples::join(names.into_iter().zip(parts).map(equal).collect(), &And);
            *condition = Expr::Exists { subquery, negated: false };
        }
        _ => {}
    }
}

/// The `SELECT` of a query that gives a row for each one that passes its `WHERE`.
fn plain_select(query: &mut ast::Query) -> Option<&mut Select> {
    (query.limit_clause.is_none() && query.order_by.is_none()).then_some(())?;
    let SetExpr::Select(select) = &mut *query.body else { return None };
    let is_ungrouped =
        matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
    // Any call may be an aggregate.
    let first_call = visit_expressions(&select.projection, |part| match part {
        Expr::Function(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    let is_plain = is_ungrouped && select.having.is_none() && select.distinct.is_none();
    (is_plain && first_call.is_continue() && !select.from.is_empty()).then_some(select)
}

fn count_of(query: &ast::Query) -> Option<Box<ast::Query>> {
    let mut count = Box::new(query.clone());
    let Some(select) = plain_select(&mut count) else {
        return around("SELECT count(*) FROM (SELECT 1) __set", query);
    };
    select.projection = vec![SelectItem::UnnamedExpr(call("count", [number(1)]))];
    Some(count)
}

/// DataFusion takes a correlated subquery as a value only if it aggregates.
fn aggregate_only_row(query: &mut ast::Query) -> Option<()> {
    let select = plain_select(query).filter(|it| it.selection.is_some())?;
    let [SelectItem::UnnamedExpr(value) | SelectItem::ExprWithAlias { expr: value, .. }] =
        &mut select.projection[..]
    else {
        return None;
    };
    let condition = call("only_row", [call("count", [number(1)])]);
    *value = Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![ast::CaseWhen { condition, result: call("max", [take(value)]) }],
        else_result: None,
    };
    Some(())
}
