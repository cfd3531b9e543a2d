//! Evaluates an expression on a table.

use std::rc::Rc;

use super::bounds::assemble;
use super::layout::Role;
use super::table::Table;
use crate::error::{Error, Result};
use crate::expression::{Expr, Operator, Scope};
use crate::value::Scalar;
use crate::vector::{Vector, has_kernel};

/// How many rows to evaluate an expression for at once, so that their values take little memory.
pub(super) fn rows_at_once(expr: &Expr) -> usize {
    let own = match expr {
        // These can build a large value from a small reading.
        Expr::Binding(_) | Expr::Call(Operator { name: "$range", .. }, _) => return 8,
        Expr::Constant(_) | Expr::Field(_) => usize::MAX,
        Expr::Call(operator, _) if has_kernel(operator) || operator.has_steps() => usize::MAX,
        _ => 2_048,
    };
    expr.children().into_iter().map(rows_at_once).fold(own, usize::min)
}

impl Table<'_> {
    /// It fails if the expression does for any row.
    pub fn evaluate(self: &Rc<Self>, expr: &Expr) -> Result<Vector> {
        let all = |exprs: Vec<&Expr>| {
            exprs.into_iter().map(|it| self.evaluate(it)).collect::<Result<Vec<_>>>()
        };
        match expr {
            Expr::Constant(value) => Ok(Vector::Constant(value.clone().into())),
            Expr::Field(path) => self.field(path)?.map_or_else(|| self.row_by_row(expr), Ok),
            Expr::Call(operator, _) => {
                if expr.reads_only(&|path| self.role(path) == Role::Time)
                    && let Some(values) =
                        self.scan.calendar.evaluate(expr, self.times()?, &self.runs)
                {
                    return Ok(values);
                }
                match all(expr.children()) {
                    // The argument may have failed only where the operator would not look at it.
                    Err(_) if operator.is_lazy() => self.row_by_row(expr),
                    arguments => Vector::call(operator, &arguments?, self.len()),
                }
            }
            Expr::Object(_) | Expr::Array(_)
                if expr.reads_only(&|_| true) && rows_at_once(expr) > 8 =>
            {
                let parts = all(expr.children())?;
                let value = |row| {
                    let mut parts = parts.iter();
                    let value = assemble(expr, |_| Some(parts.next()?.get(row).value()));
                    value.map(Scalar::from).ok_or_else(|| Error::internal("a value lacks a part"))
                };
                (0..self.len()).map(value).collect::<Result<_>>().map(Vector::of_scalars)
            }
            _ => self.row_by_row(expr),
        }
    }

    fn row_by_row(&self, expr: &Expr) -> Result<Vector> {
        let documents = self.documents(&Vec::from_iter(0..self.len() as u32))?;
        let evaluate = |row| {
            let document = documents(row)?;
            expr.evaluate(&Scope::cancellable(&document, &|| self.scan.host.check())?)
                .map(Scalar::from)
        };
        (0..self.len()).map(evaluate).collect::<Result<_>>().map(Vector::of_scalars)
    }

    /// Its rows, as tables of at most `rows` each.
    pub fn chunks(self: &Rc<Self>, rows: usize) -> impl Iterator<Item = Rc<Self>> {
        let chunk = move |start: usize| match rows >= self.len() {
            true => self.clone(),
            false => self.select((start as u32..self.len().min(start + rows) as u32).collect()),
        };
        (0..self.len()).step_by(rows).map(chunk)
    }
}
