//! Names each output as PostgreSQL does: `avg(t)` is `avg`, and `t + 1` is `?column?`.
//!
//! DataFusion needs the names of a `SELECT` to differ, and lets them hide its input's columns where
//! PostgreSQL does not. So a name may get a suffix, which [`shown`] takes off again.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, DataType, Distinct, Expr, GroupByExpr, OrderByKind, Select, SelectItem, SetExpr,
    TrimWhereField, VisitMut, VisitorMut,
};

use super::{folded, function_name, quoted, types};

const SUFFIX: char = '\u{1}';
const NAMELESS: &str = "?column?";

pub fn shown(name: &str) -> &str {
    name.split_once(SUFFIX).map_or(name, |it| it.0)
}

pub fn name_all(query: &mut ast::Query) {
    let _ = query.visit(&mut Namer);
}

/// Gives the outermost `SELECT`'s outputs suffixes, where their names are also those of columns.
/// `is_column` tells whether a table has a column of that name.
pub fn hide_outermost(query: &mut ast::Query, is_column: impl Fn(&str) -> bool) {
    let SetExpr::Select(select) = &mut *query.body else { return };
    let Select { projection, group_by, distinct, .. } = &mut **select;
    // Those of a `DISTINCT ON` are spelled out already.
    let mut references = sort_keys(&mut query.order_by);
    references.retain(|_| !matches!(distinct, Some(Distinct::On(_))));
    if let GroupByExpr::Expressions(keys, _) = group_by {
        references.extend(
            keys.iter_mut()
                .filter(|key| !matches!(key, Expr::Identifier(it) if is_column(&it.value))),
        );
    }
    for (at, item) in projection.iter_mut().enumerate() {
        let SelectItem::ExprWithAlias { alias, .. } = item else { continue };
        let name = folded(alias);
        if !is_column(&name) {
            continue;
        }
        *alias = quoted(format!("{name}{SUFFIX}{at}"));
        let is_it = |reference: &&mut &mut Expr| matches!(reference, Expr::Identifier(it) if folded(it) == name);
        references.iter_mut().filter(is_it).for_each(|it| **it = Expr::Identifier(alias.clone()));
    }
}

/// In a `SELECT DISTINCT ON`, puts each output's expression in the place of its name or position.
/// DataFusion matches the keys to those of the `ORDER BY` as they are written.
pub fn spell_out_distinct_on(query: &mut ast::Query) {
    let _ = query.visit(&mut DistinctOnSpeller);
}

struct DistinctOnSpeller;

impl VisitorMut for DistinctOnSpeller {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        let SetExpr::Select(select) = &mut *query.body else { return ControlFlow::Continue(()) };
        let Select { projection, distinct: Some(Distinct::On(keys)), .. } = &mut **select else {
            return ControlFlow::Continue(());
        };
        for key in keys.iter_mut().chain(sort_keys(&mut query.order_by)) {
            let outputs = projection.iter().map_while(|item| match item {
                SelectItem::UnnamedExpr(expr) => Some((expr, None)),
                SelectItem::ExprWithAlias { expr, alias } => Some((expr, Some(folded(alias)))),
                _ => None,
            });
            let named = (1..).zip(outputs).find(|(position, (_, name))| match &*key {
                Expr::Identifier(it) => Some(folded(it)) == *name,
                other => {
                    matches!(other, Expr::Value(it) if it.to_string().parse() == Ok(*position))
                }
            });
            named.into_iter().for_each(|(_, (expr, _)): (usize, _)| *key = Expr::clone(expr));
        }
        ControlFlow::Continue(())
    }
}

fn sort_keys(order: &mut Option<ast::OrderBy>) -> Vec<&mut Expr> {
    match order.as_mut().map(|it| &mut it.kind) {
        Some(OrderByKind::Expressions(keys)) => keys.iter_mut().map(|key| &mut key.expr).collect(),
        _ => Vec::new(),
    }
}

struct Namer;

impl VisitorMut for Namer {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let is_wildcard = |item: &SelectItem| {
            matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..))
        };
        let has_wildcard = select.projection.iter().any(is_wildcard);
        let mut taken = HashSet::new();
        for (at, item) in select.projection.iter_mut().enumerate() {
            let (expr, name, is_given) = match item {
                SelectItem::UnnamedExpr(expr) => {
                    (&*expr, name_of(expr).unwrap_or(NAMELESS.into()), false)
                }
                SelectItem::ExprWithAlias { expr, alias } => (&*expr, folded(alias), true),
                _ => continue,
            };
            let is_column = matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
            let is_new = taken.insert(name.clone()) && !(has_wildcard && is_column && !is_given);
            if !is_new || !(is_column || is_given) {
                let alias = quoted(if is_new { name } else { format!("{name}{SUFFIX}{at}") });
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
            }
        }
        ControlFlow::Continue(())
    }
}

fn name_of(expr: &Expr) -> Option<String> {
    strong_name(expr).or_else(|| {
        Some(match expr {
            Expr::Nested(inner) => return name_of(inner),
            Expr::Cast { data_type, .. }
            | Expr::TypedString(ast::TypedString { data_type, .. }) => type_name(data_type),
            Expr::Interval(_) => "interval".into(),
            Expr::Case { .. } => "case".into(),
            _ => return None,
        })
    })
}

/// A name that a cast or a `CASE` around it keeps.
fn strong_name(expr: &Expr) -> Option<String> {
    let word = match expr {
        Expr::Identifier(name) => return Some(folded(name)),
        Expr::CompoundIdentifier(parts) => return parts.last().map(folded),
        Expr::Function(function) => return Some(function_name(&function.name)),
        Expr::Nested(inner)
        | Expr::Cast { expr: inner, .. }
        | Expr::Collate { expr: inner, .. } => return strong_name(inner),
        Expr::Case { else_result, .. } => return strong_name(else_result.as_ref()?),
        Expr::Subquery(query) => {
            return match query.body.as_select()?.projection.first()? {
                SelectItem::UnnamedExpr(inner) => name_of(inner),
                SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
                _ => None,
            };
        }
        Expr::Extract { .. } => "extract",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::Position { .. } => "position",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::Trim { trim_where: Some(TrimWhereField::Leading), .. } => "ltrim",
        Expr::Trim { trim_where: Some(TrimWhereField::Trailing), .. } => "rtrim",
        Expr::Trim { .. } => "btrim",
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        _ => return None,
    };
    Some(word.into())
}

fn type_name(data_type: &DataType) -> String {
    types::name_and_size(data_type).0
}
