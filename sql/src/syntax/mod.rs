//! Respells a parsed query so that DataFusion reads it as PostgreSQL would.
//!
//! | File | Respells |
//! |---|---|
//! | `repairs` | What the parser or DataFusion would get wrong |
//! | `parameters` | `$1` as its value, and `current_user` and its kin as theirs |
//! | `outputs` | Each output with the name that PostgreSQL gives it |
//! | `names` | Unquoted names in the case that they are stored in, and `tags.host` as one name |
//! | `tuples`, `subqueries` | Comparisons of rows, and subqueries, in forms that DataFusion gets right |
//! | `operators` | Operators, casts and special forms as calls of Sonde's functions |
//! | `types` | The names of types as the types that Sonde has |

pub mod names;
pub mod operators;
pub mod outputs;
pub mod parameters;
pub mod repairs;
pub mod subqueries;
pub mod tuples;
pub mod types;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArgumentList, FunctionArguments, Ident, ObjectName,
};

/// An unquoted name is in lower case.
pub fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

pub fn quoted(name: impl Into<String>) -> Ident {
    Ident::with_quote('"', name)
}

/// Without any schema before it.
pub fn function_name(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default()
}

/// Its name if it has one, and its value. `None` for `*`.
pub fn argument_parts(argument: &FunctionArg) -> Option<(Option<&Ident>, &Expr)> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some((None, value)),
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. }
        | FunctionArg::ExprNamed {
            name: Expr::Identifier(name),
            arg: FunctionArgExpr::Expr(value),
            ..
        } => Some((Some(name), value)),
        _ => None,
    }
}

/// The 2 of `$2`.
pub fn parameter_number(expr: &Expr) -> Option<usize> {
    let Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) = expr else {
        return None;
    };
    name.strip_prefix('$')?.parse::<u16>().ok().map(usize::from)
}

pub fn text(value: impl Into<String>) -> Expr {
    Expr::value(ast::Value::SingleQuotedString(value.into()))
}

pub fn as_text(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) => {
            Some(text)
        }
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => as_text(inner),
        _ => None,
    }
}

pub fn null() -> Expr {
    Expr::value(ast::Value::Null)
}

pub fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, null())
}

pub fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::Nested(Box::new(Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }))
}

pub fn number(value: i64) -> Expr {
    Expr::value(ast::Value::Number(value.to_string(), false))
}

/// A copy of a large operand could double the statement at each level.
pub fn may_be_copied(expr: &Expr) -> bool {
    expr.to_string().len() < 1000
}

pub fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}

pub fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args =
        arguments.into_iter().map(|it| FunctionArg::Unnamed(FunctionArgExpr::Expr(it))).collect();
    Expr::Function(Function {
        name: vec![quoted(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// The arguments of a call that are plain values.
pub fn arguments(function: &mut Function) -> Vec<&mut Expr> {
    let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
    let values = list.args.iter_mut().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    values.collect()
}
