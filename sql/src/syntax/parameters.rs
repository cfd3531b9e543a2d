//! Puts values in place of parameters. They go into the parsed tree, so no text can become SQL.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, DataType, Expr, ObjectName, visit_expressions_mut};

use super::{
    arguments, as_text, cast, folded, function_name, null, parameter_number, quoted, text,
};
use crate::error::{Error, Result, state};
use crate::session::Session;
use crate::value::Type;

#[derive(Clone, Debug, Default)]
pub struct Parameter {
    /// With none, it is read as a quoted constant is: as whatever its place needs.
    pub kind: Option<Type>,
    /// `None` is null.
    pub text: Option<String>,
}

impl Parameter {
    fn expr(&self) -> Expr {
        let value = self.text.as_ref().map_or_else(null, text);
        match self.kind.filter(|&it| it != Type::Text) {
            Some(kind) => cast(
                value,
                DataType::Custom(ObjectName::from(vec![quoted(kind.short_name())]), Vec::new()),
            ),
            None => value,
        }
    }
}

/// A parameter that is `None` stays, for DataFusion to find its type.
pub fn bind(query: &mut ast::Query, parameters: &[Option<Parameter>]) -> Result<()> {
    let outcome = visit_expressions_mut(query, |expr| {
        if let Some(number) = parameter_number(expr) {
            let Some(given) = number.checked_sub(1).and_then(|at| parameters.get(at)) else {
                return ControlFlow::Break(Error::new(
                    state::UNDEFINED_PARAMETER,
                    format!("there is no parameter ${number}"),
                ));
            };
            given.iter().for_each(|given| *expr = given.expr());
        }
        ControlFlow::Continue(())
    });
    outcome.break_value().map_or(Ok(()), Err)
}

/// Replaces the functions that tell of the session.
pub fn bind_session(query: &mut ast::Query, session: &Session) -> Result<()> {
    let outcome = visit_expressions_mut(query, |expr| {
        let (name, setting) = match expr {
            Expr::Function(it) => (
                function_name(&it.name),
                arguments(it).first().and_then(|it| as_text(it)).map(String::from),
            ),
            Expr::Identifier(it)
                if it.quote_style.is_none() && folded(it).starts_with("current_") =>
            {
                (folded(it), None)
            }
            _ => return ControlFlow::Continue(()),
        };
        *expr = match (name.as_str(), setting) {
            ("current_database" | "current_catalog", _) => text(&session.database),
            ("current_schema", _) => text("public"),
            ("current_user" | "session_user" | "current_role", _) => text(&session.user),
            ("version", _) => {
                text(concat!("PostgreSQL 18.0 (Sonde ", env!("CARGO_PKG_VERSION"), ")"))
            }
            ("current_setting", Some(setting)) => match session.settings.get(&setting) {
                Ok(value) => text(value),
                Err(error) => return ControlFlow::Break(error),
            },
            _ => return ControlFlow::Continue(()),
        };
        ControlFlow::Continue(())
    });
    outcome.break_value().map_or(Ok(()), Err)
}

/// Whether a query's answer depends on when it runs.
pub fn reads_clock(query: &ast::Query) -> bool {
    let found = ast::visit_expressions(query, |expr| {
        let name = match expr {
            Expr::Function(function) => function_name(&function.name),
            other => as_text(other).unwrap_or_default().to_lowercase(),
        };
        let words = ["now", "today", "yesterday", "tomorrow", "current_date", "localtimestamp"];
        let is_clock = words.contains(&name.as_str())
            || (name.ends_with("_timestamp") && name != "to_timestamp");
        if is_clock { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    found.is_break()
}
