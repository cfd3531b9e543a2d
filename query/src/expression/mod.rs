//! The expression language. [`Expr::evaluate`] defines what every expression means.

mod operators;
mod parse;
mod variable;

use bson::{Bson, Document};

pub use operators::{Arithmetic, Operator, Shortcut};
pub use variable::{Scope, Variable, Variables};

use crate::error::Result;
use crate::value::{FieldPath, Needs, Value};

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
}

impl Expr {
    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Value> {
        Ok(match self {
            Self::Constant(value) => value.clone(),
            Self::Field(path) => path.value(scope.root()),
            Self::Variable(variable) => scope.get(*variable),
            Self::Object(fields) => {
                let mut document = Document::new();
                for (name, field) in fields {
                    if let Some(value) = field.evaluate(scope)? {
                        document.insert(name, value);
                    }
                }
                Some(document.into())
            }
            Self::Array(items) => {
                let value = |item: &Self| Ok(item.evaluate(scope)?.unwrap_or(Bson::Null));
                Some(Bson::Array(items.iter().map(value).collect::<Result<_>>()?))
            }
            Self::Call(operator, arguments) => {
                let values = arguments.iter().map(|argument| argument.evaluate(scope));
                (operator.apply)(&values.collect::<Result<Vec<_>>>()?)?
            }
        })
    }

    pub fn children(&self) -> Vec<&Self> {
        match self {
            Self::Constant(_) | Self::Field(_) | Self::Variable(_) => Vec::new(),
            Self::Object(fields) => fields.iter().map(|(_, field)| field).collect(),
            Self::Array(items) | Self::Call(_, items) => items.iter().collect(),
        }
    }

    pub fn add_needs(&self, needs: &mut Needs) {
        match self {
            Self::Field(path) => needs.add(path),
            Self::Variable(Variable::Root) => needs.add_everything(),
            _ => self.children().into_iter().for_each(|child| child.add_needs(needs)),
        }
    }

    /// Whether it applies an operator, which may fail.
    pub fn computes(&self) -> bool {
        matches!(self, Self::Call(..)) || self.children().into_iter().any(Self::computes)
    }

    pub fn is_field(&self, dotted: &str) -> bool {
        matches!(self, Self::Field(path) if path.as_str() == dotted)
    }
}
