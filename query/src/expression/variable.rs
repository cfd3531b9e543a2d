//! `$$` names, and what they stand for while an expression is evaluated.

use bson::Document;

use super::Expr;
use crate::error::{Error, Result};
use crate::value::{FieldPath, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variable {
    Root,
}

/// The names that may be used where an expression is parsed. Constants fold into it.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// A later one hides an earlier one of the same name.
    constants: Vec<(String, Value)>,
}

impl Variables {
    pub fn with_constant(mut self, name: &str, value: Value) -> Self {
        self.constants.push((name.into(), value));
        self
    }

    /// Adds the fields of a `let`, whose expressions may read no document.
    pub fn with_let(self, definitions: &Document) -> Result<Self> {
        definitions.iter().try_fold(self, |variables, (name, source)| {
            match Expr::parse(source, &variables)? {
                Expr::Constant(value) => Ok(variables.with_constant(name, value)),
                _ => Err(Error::invalid(
                    4890500,
                    format!("the variable {name} reads a field; give it a value"),
                )),
            }
        })
    }
}

pub struct Scope<'a> {
    root: &'a Document,
}

impl<'a> Scope<'a> {
    pub fn of(root: &'a Document) -> Self {
        Self { root }
    }

    pub(super) fn root(&self) -> &'a Document {
        self.root
    }

    pub(super) fn get(&self, variable: Variable) -> Value {
        match variable {
            Variable::Root => Some(self.root.clone().into()),
        }
    }
}

/// Parses what follows `$$`: a name, and perhaps a path within it.
pub(super) fn parse(text: &str, variables: &Variables) -> Result<Expr> {
    let (name, path) = text.split_once('.').map_or((text, None), |(name, path)| (name, Some(path)));
    if let Some((_, value)) = variables.constants.iter().rfind(|known| known.0 == name) {
        let holder: Document = value.iter().map(|value| (name.to_owned(), value.clone())).collect();
        return Ok(Expr::Constant(FieldPath::parse(text)?.value(&holder)));
    }
    match (name, path) {
        ("ROOT" | "CURRENT", None) => Ok(Expr::Variable(Variable::Root)),
        ("ROOT" | "CURRENT", Some(path)) => Ok(Expr::Field(FieldPath::parse(path)?)),
        ("REMOVE", _) => Ok(Expr::Constant(None)),
        _ => {
            let known = ["$$ROOT", "$$CURRENT", "$$REMOVE"];
            Err(Error::unsupported(17276, "variable", &format!("$${name}"), known))
        }
    }
}
