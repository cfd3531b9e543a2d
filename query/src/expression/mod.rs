//! The expression language. [`Expr::evaluate`] defines what every expression means.
//!
//! [`Expr::parse`] turns BSON into a tree, and folds whatever reads no document into a constant:
//!
//! ```text
//! {$add: ["$t", {$multiply: [2, 3]}]}  ->  Call($add, [Field(t), Constant(6)])
//! ```
//!
//! Most operators are pure functions of their arguments' values. `operator` says what one is, and
//! `operators` lists them all. `binding` has the four that define variables, `variable` resolves
//! their names, and `limit` bounds the memory and work of an evaluation.

mod binding;
mod limit;
mod operator;
mod operators;
mod parse;
mod variable;

use bson::{Bson, Document};

pub use limit::CancelCheck;
pub use operator::{Operator, Shortcut};
pub use operators::{FIRST_N, MIN_N, parse_percentiles};
pub use variable::{Scope, Variable, Variables};

use self::binding::Binding;
use self::limit::UsageGuard;
use crate::error::Result;
use crate::value::{FieldPath, FieldSet, Value};

#[derive(Clone, Debug)]
pub enum Expr {
    /// Whatever reads no document is folded to one of these as it is parsed.
    Constant(Value),
    /// A field of the current document.
    Field(FieldPath),
    Variable(Variable),
    Object(Vec<(String, Expr)>),
    Array(Vec<Expr>),
    /// Named arguments are in the order that the operator lists them, and missing if left out.
    Call(&'static Operator, Vec<Expr>),
    /// An operator that gives variables their values.
    Binding(Box<Binding>),
}

impl Expr {
    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Value> {
        match self {
            Self::Constant(value) => Ok(value.clone()),
            Self::Field(path) => Ok(path.value(scope.root())),
            Self::Variable(variable) => Ok(scope.get(variable)),
            Self::Object(fields) => {
                let (values, _hold) = evaluate_all(fields.iter().map(|(_, field)| field), scope)?;
                let fields = fields.iter().zip(values);
                let present = fields.filter_map(|((name, _), value)| Some((name.clone(), value?)));
                Ok(Some(present.collect::<Document>().into()))
            }
            Self::Array(items) => {
                let values = evaluate_all(items.iter(), scope)?.0.into_iter();
                Ok(Some(values.map(|value| value.unwrap_or(Bson::Null)).collect()))
            }
            Self::Call(operator, arguments) => match operator.lazy() {
                Some(lazy) => lazy(arguments.len(), &|at| arguments[at].evaluate(scope)),
                None => operator.apply(&evaluate_all(arguments.iter(), scope)?.0),
            },
            Self::Binding(binding) => binding.evaluate(scope),
        }
    }

    pub fn children(&self) -> Vec<&Self> {
        match self {
            Self::Constant(_) | Self::Field(_) | Self::Variable(_) => Vec::new(),
            Self::Object(fields) => fields.iter().map(|(_, field)| field).collect(),
            Self::Array(items) | Self::Call(_, items) => items.iter().collect(),
            Self::Binding(binding) => binding.children(),
        }
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        match self {
            Self::Field(path) => needs.add(path),
            // `$rand` differs for each document, so no plan may take one answer for several.
            Self::Variable(Variable::Root | Variable::Random) => needs.add_everything(),
            _ => self.children().into_iter().for_each(|child| child.add_fields_read(needs)),
        }
    }

    /// Whether it applies an operator, which may fail.
    pub fn computes(&self) -> bool {
        matches!(self, Self::Call(..) | Self::Binding(_))
            || self.children().into_iter().any(Self::computes)
    }

    /// Whether it is sure to give one value each time. Any variable may be `$rand`.
    pub fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Variable(_)) && self.children().into_iter().all(Self::is_repeatable)
    }

    /// Whether it reads only fields that pass a test.
    pub fn reads_only(&self, test: &dyn Fn(&FieldPath) -> bool) -> bool {
        match self {
            Self::Field(path) => test(path),
            Self::Variable(_) => false,
            _ => self.children().into_iter().all(|child| child.reads_only(test)),
        }
    }

    pub fn is_field(&self, dotted: &str) -> bool {
        matches!(self, Self::Field(path) if path.as_str() == dotted)
    }
}

fn evaluate_all<'e, 's>(
    exprs: impl ExactSizeIterator<Item = &'e Expr>,
    scope: &'s Scope<'_>,
) -> Result<(Vec<Value>, UsageGuard<'s>)> {
    let mut values = Vec::with_capacity(exprs.len());
    let mut hold = scope.hold();
    for expr in exprs {
        let value = expr.evaluate(scope)?;
        hold.add(value.as_ref())?;
        values.push(value);
    }
    Ok((values, hold))
}
