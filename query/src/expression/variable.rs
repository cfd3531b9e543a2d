//! `$$` names, and what they stand for while an expression is evaluated.

use bson::Document;

use super::Expr;
use crate::error::{Error, Result};
use crate::value::{FieldPath, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variable {
    Root,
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
pub(super) fn parse(text: &str) -> Result<Expr> {
    let (name, path) = text.split_once('.').map_or((text, None), |(name, path)| (name, Some(path)));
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
