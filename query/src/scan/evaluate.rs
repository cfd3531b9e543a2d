//! Evaluates an expression on a table.

use std::rc::Rc;

use super::bounds::assemble;
use super::layout::Role;
use super::table::Table;
use crate::error::{Error, Result};
use crate::expression::{Expr, Operator, Scope};
use crate::value::{FieldPath, Scalar};
use crate::vector::{Codes, Vector, has_kernel, loops};

/// How many values are held at once if each may be text, an array or a document.
const BOXED_ROWS: usize = 2_048;

/// How many rows to evaluate an expression for at once, so that their values take little memory.
fn rows_at_once(expr: &Expr) -> usize {
    let own = match expr {
        // These can build a large value from a small reading.
        Expr::Binding(_) | Expr::Call(Operator { name: "$range", .. }, _) => return 8,
        Expr::Constant(_) | Expr::Field(_) => usize::MAX,
        Expr::Call(operator, _) if has_kernel(operator) || operator.has_steps() => usize::MAX,
        _ => BOXED_ROWS,
    };
    expr.children().into_iter().map(rows_at_once).fold(own, usize::min)
}

/// Whether an expression may be evaluated for a whole table at once, and more than once.
pub(super) fn is_cheap(expr: &Expr) -> bool {
    expr.is_repeatable() && rows_at_once(expr) == usize::MAX
}

impl Table<'_> {
    /// It fails if the expression does for any row.
    pub fn evaluate(self: &Rc<Self>, expr: &Expr) -> Result<Vector> {
        let all = |exprs: Vec<&Expr>| {
            exprs.into_iter().map(|it| self.evaluate(it)).collect::<Result<Vec<_>>>()
        };
        match expr {
            Expr::Constant(value) => Ok(Vector::Constant(value.clone().into())),
            Expr::Field(path) => match self.field(path)? {
                Some(values) => Ok(values),
                None => self.within_root(path)?.map_or_else(|| self.row_by_row(expr), Ok),
            },
            Expr::Call(operator, arguments) => {
                if expr.reads_only(&|path| self.role(path) == Role::Time)
                    && let Some(values) =
                        self.context.calendar.evaluate(expr, self.times()?, &self.runs)
                {
                    return Ok(values);
                }
                match all(expr.children()) {
                    // The argument may have failed only where the operator would not look at it.
                    Err(_)
                        if matches!(operator.name, "$cond" | "$switch")
                            && arguments.len() % 2 == 1 =>
                    {
                        self.by_branch(arguments)
                    }
                    Err(_) if operator.is_lazy() => self.row_by_row(expr),
                    values => Vector::call(operator, &values?, self.len()),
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

    /// A dotted path's values, if its top-level field has few distinct ones, as after a `$lookup`.
    fn within_root(self: &Rc<Self>, path: &FieldPath) -> Result<Option<Vector>> {
        let Some((root, rest)) = path.as_str().split_once('.') else { return Ok(None) };
        let Some(Vector::Codes(Codes { values, codes })) = self.field(&FieldPath::lenient(root))?
        else {
            return Ok(None);
        };
        let rest = FieldPath::lenient(rest);
        let values =
            values.iter().map(|it| Scalar::from(it.with(|value| rest.value_within(value?))));
        Ok(Some(Vector::Codes(Codes { values: Rc::new(values.collect()), codes })))
    }

    /// For pairs of a condition and its result, and then a default. Each is evaluated only for the rows
    /// that reach it, so `$cond` can guard a division.
    fn by_branch(self: &Rc<Self>, arguments: &[Expr]) -> Result<Vector> {
        let [condition, result, rest @ ..] = arguments else { return self.evaluate(&arguments[0]) };
        let holds = self.evaluate(condition)?.truths(self.len());
        let fails = Vec::from_iter(holds.iter().map(|it| !it));
        let mut sides = Vec::new();
        for (flags, arguments) in [(&fails, rest), (&holds, std::slice::from_ref(result))] {
            let side = self.select(loops::rows(flags));
            sides.push(match side.len() {
                0 => (Vector::Constant(Scalar::Missing), 0),
                len => (side.by_branch(arguments)?, len),
            });
        }
        let mut taken = [0, 0];
        let pieces = holds.chunk_by(|a, b| a == b).map(|same| {
            let side = usize::from(same[0]);
            taken[side] += same.len();
            (side, taken[side] - same.len()..taken[side])
        });
        Ok(Vector::join(&sides, &Vec::from_iter(pieces)))
    }

    fn row_by_row(&self, expr: &Expr) -> Result<Vector> {
        let documents = self.documents(&Vec::from_iter(0..self.len() as u32))?;
        let mut reservation = self.context.host.budget().reserve("an expression");
        let mut bytes = 0;
        let evaluate = |row| {
            let document = documents(row)?;
            let value = Scalar::from(
                expr.evaluate(&Scope::cancellable(&document, &|| self.context.host.check())?)?,
            );
            bytes += value.heap_bytes();
            reservation.grow_to(bytes).map(|()| value)
        };
        (0..self.len()).map(evaluate).collect::<Result<_>>().map(Vector::of_scalars)
    }

    /// As [`rows_at_once`], given which of its fields hold documents.
    pub fn rows_at_once(self: &Rc<Self>, expr: &Expr) -> usize {
        let has_columns = expr.reads_only(&|path| {
            self.role(path) == Role::Time
                || matches!(self.field(path), Ok(Some(_)))
                || matches!(self.within_root(path), Ok(Some(_)))
        });
        rows_at_once(expr).min(if has_columns { usize::MAX } else { BOXED_ROWS })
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
