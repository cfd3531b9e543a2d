//! Simplifies a query of the catalogs by what Sonde never has.
//!
//! A `SELECT` that needs a row of an empty table has no rows, whatever else it says:
//!
//! ```text
//! SELECT conname, unnest(conkey) FROM pg_constraint JOIN ..    SELECT NULL AS conname, .. WHERE false
//! ```

use std::ops::ControlFlow;
use std::sync::LazyLock;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DataType, Expr, FunctionArguments, GroupByExpr, JoinOperator, Select,
    SelectItem, SetExpr, Statement, TableFactor, VisitMut, VisitorMut,
};
use datafusion_pg_catalog::sql::PostgresCompatibilityParser;

use crate::error::{Result, refuse};
use crate::syntax::{
    arguments, as_text, call, cast, folded, function_name, null, quoted, take, text, types,
};
use crate::value::Type;

const ALWAYS_EMPTY: &str = "\
    pg_attrdef pg_auth_members pg_collation pg_constraint pg_enum pg_event_trigger pg_extension \
    pg_foreign_table pg_index pg_indexes pg_inherits pg_matviews pg_partitioned_table pg_policy \
    pg_publication pg_publication_namespace pg_publication_rel pg_rewrite pg_sequence \
    pg_statistic_ext pg_trigger key_column_usage table_constraints referential_constraints";

pub(super) fn is_always_empty(table: &str) -> bool {
    ALWAYS_EMPTY.split(' ').any(|it| it == table)
}

/// Parses it again, with the crate's own replacements of what known clients send.
pub fn parse(text: &str, tree: &ast::Query) -> Result<ast::Query> {
    static PARSER: LazyLock<PostgresCompatibilityParser> = LazyLock::new(Default::default);
    let (mut shielded, mut simplified) = (tree.clone(), tree.clone());
    simplify(&mut simplified);
    // The crate knows clients' queries only as they are spelled, so most keep their text.
    let text =
        if shield(&mut simplified) && shield(&mut shielded) { &shielded.to_string() } else { text };
    match PARSER.parse(text)?.pop() {
        Some(Statement::Query(query)) => Ok(*query),
        _ => refuse!(FEATURE_NOT_SUPPORTED, "only a SELECT can read the catalogs"),
    }
}

/// Hides the subqueries that the crate would replace with nothing. Returns whether there are any.
fn shield(query: &mut ast::Query) -> bool {
    let mut shield = Shield { has_changed: false };
    let _ = query.visit(&mut shield);
    shield.has_changed
}

struct Shield {
    has_changed: bool,
}

impl VisitorMut for Shield {
    type Break = ();

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item
                && matches!(expr, Expr::Subquery(_))
            {
                *expr = Expr::Nested(Box::new(take(expr)));
                self.has_changed = true;
            }
        }
        ControlFlow::Continue(())
    }

    /// This is how Grafana asks whether a schema is in the search path.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::InSubquery { expr: schema, subquery, negated } = expr
            && subquery.to_string().contains("string_to_array(current_setting('search_path')")
        {
            let (schema, negated) = (Box::new(take(schema)), *negated);
            *expr = Expr::InList { expr: schema, list: vec![text("public")], negated };
            self.has_changed = true;
        }
        ControlFlow::Continue(())
    }
}

pub fn simplify(query: &mut ast::Query) {
    let _ = query.visit(&mut Simplifier);
}

struct Simplifier;

fn truth(value: bool) -> Expr {
    Expr::value(ast::Value::Boolean(value))
}

fn has_no_rows(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => select.from.is_empty() && select.selection == Some(truth(false)),
        SetExpr::Query(query) => has_no_rows(&query.body),
        SetExpr::SetOperation { left, right, .. } => has_no_rows(left) && has_no_rows(right),
        _ => false,
    }
}

fn is_empty(factor: &TableFactor) -> bool {
    match factor {
        TableFactor::Table { name, args: None, .. } => is_always_empty(&function_name(name)),
        TableFactor::Derived { subquery, .. } => has_no_rows(&subquery.body),
        _ => false,
    }
}

/// Whether a condition asks for a domain or an enum among the types.
fn needs_own_type(condition: &Expr) -> bool {
    match condition {
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            needs_own_type(left) || needs_own_type(right)
        }
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
            left.to_string().ends_with("typtype") && matches!(as_text(right), Some("d" | "e"))
        }
        _ => false,
    }
}

impl VisitorMut for Simplifier {
    type Break = ();

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let is_inner = |join: &&ast::Join| {
            matches!(
                join.join_operator,
                JoinOperator::Join(_) | JoinOperator::Inner(_) | JoinOperator::CrossJoin(_)
            )
        };
        let joined =
            select.from.iter().flat_map(|it| &it.joins).filter(is_inner).map(|it| &it.relation);
        let is_emptied = select.from.iter().map(|it| &it.relation).chain(joined).any(is_empty)
            || select.selection.as_ref().is_some_and(needs_own_type);
        if !is_emptied {
            return ControlFlow::Continue(());
        }
        for item in &mut select.projection {
            match item {
                SelectItem::ExprWithAlias { expr: Expr::Function(it), .. }
                    if function_name(&it.name) == "count" =>
                {
                    *item = SelectItem::ExprWithAlias {
                        expr: call("count", [null()]),
                        alias: quoted("count"),
                    };
                }
                SelectItem::ExprWithAlias { expr, .. } => *expr = null(),
                SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
                    *item = SelectItem::ExprWithAlias { expr: null(), alias: name.clone() }
                }
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => {
                    *item = SelectItem::ExprWithAlias {
                        expr: null(),
                        alias: parts[parts.len() - 1].clone(),
                    };
                }
                _ => *item = SelectItem::UnnamedExpr(null()),
            }
        }
        (select.from, select.selection, select.having, select.distinct) =
            (Vec::new(), Some(truth(false)), None, None);
        select.group_by = GroupByExpr::Expressions(Vec::new(), Vec::new());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        query.order_by.take_if(|_| has_no_rows(&query.body));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Some(simpler) = simpler(expr) {
            *expr = simpler;
        }
        ControlFlow::Continue(())
    }
}

fn simpler(expr: &mut Expr) -> Option<Expr> {
    let is_null_subquery =
        |query: &ast::Query| has_no_rows(&query.body) && !query.to_string().contains("count");
    Some(match expr {
        Expr::Subquery(query) if is_null_subquery(query) => null(),
        Expr::Exists { subquery, negated } | Expr::InSubquery { subquery, negated, .. }
            if is_null_subquery(subquery) =>
        {
            truth(*negated)
        }
        Expr::Case { conditions, else_result, .. }
            if conditions
                .iter()
                .map(|it| &it.result)
                .chain(else_result.as_deref())
                .all(|it| *it == null()) =>
        {
            null()
        }
        Expr::CompoundIdentifier(parts)
            if matches!(parts.last()?.value.as_str(), "datcollate" | "datctype") =>
        {
            text("C")
        }
        // Columns that the crate's tables lack.
        Expr::CompoundIdentifier(parts)
            if matches!(parts.last()?.value.as_str(), "datlocale" | "reloptions") =>
        {
            null()
        }
        Expr::CompoundIdentifier(parts)
            if parts.len() == 3 && folded(&parts[0]) == "pg_catalog" =>
        {
            Expr::CompoundIdentifier(parts[1..].into())
        }
        Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(name), right } => {
            let op = match name.last()?.as_str() {
                "=" => BinaryOperator::Eq,
                "<>" => BinaryOperator::NotEq,
                "~~" => BinaryOperator::PGLikeMatch,
                _ => return None,
            };
            Expr::BinaryOp { left: Box::new(take(left)), op, right: Box::new(take(right)) }
        }
        Expr::Cast { expr: operand, data_type, .. }
            if types::name_and_size(data_type).0 == "regtype" && as_text(operand).is_none() =>
        {
            call("format_type", [cast(take(operand), DataType::BigInt(None)), null()])
        }
        Expr::Function(function) => match function_name(&function.name).as_str() {
            "array" if matches!(function.args, FunctionArguments::Subquery(_)) => null(),
            "to_regtype" => {
                let name = as_text(arguments(function).first()?)?.to_owned();
                let oid = Type::ALL
                    .into_iter()
                    .find(|it| it.name() == name || it.short_name() == name)
                    .map(Type::oid);
                cast(oid.map_or_else(null, |it| text(it.to_string())), DataType::BigInt(None))
            }
            name if name.ends_with("_is_visible") => truth(true),
            "obj_description"
            | "col_description"
            | "shobj_description"
            | "pg_get_expr"
            | "pg_get_serial_sequence"
            | "pg_get_viewdef"
            | "pg_size_pretty" => cast(null(), DataType::Text),
            "pg_encoding_to_char" => text("UTF8"),
            "pg_get_userbyid" => text("sonde"),
            "array_to_string"
                if arguments(function)
                    .first()
                    .is_some_and(|it| it.to_string().ends_with("acl")) =>
            {
                cast(null(), DataType::Text)
            }
            _ => return None,
        },
        _ => return None,
    })
}
