//! The ways that an operator's arguments are written, and how each becomes a list.

use bson::{Bson, Document};

use super::operators::IF_NULL;
use super::parse::parse_all;
use super::{Expr, Operator, Variables};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Syntax {
    Any,
    Exactly(usize),
    Between(usize, usize),
    Named(Named),
    Custom(fn(&str, &Bson, &Variables) -> Result<Vec<Expr>>),
}

/// An object of arguments. The numbers are error codes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Named {
    pub parameters: &'static [(&'static str, Need)],
    pub not_object: i32,
    pub unknown: i32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Need {
    /// With the code for leaving it out.
    Required(i32),
    /// Missing only if it is left out: a missing value becomes null.
    Optional,
    /// Null if it is left out.
    OrNull,
    /// The last parameter. The list is one shorter if it is left out.
    Trailing,
}

impl Syntax {
    pub const fn named(
        not_object: i32,
        unknown: i32,
        parameters: &'static [(&'static str, Need)],
    ) -> Self {
        Self::Named(Named { parameters, not_object, unknown })
    }
}

impl Operator {
    pub(super) fn parse_arguments(
        &self,
        operand: &Bson,
        variables: &Variables,
    ) -> Result<Vec<Expr>> {
        let name = self.name;
        let branch = self.is_lazy().then(|| variables.in_branch());
        let variables = branch.as_ref().unwrap_or(variables);
        let listed = operand.as_array().map_or(std::slice::from_ref(operand), Vec::as_slice);
        let given = listed.len();
        match self.syntax {
            Syntax::Exactly(count) if given != count => {
                let message = format!("{name} takes exactly {count} arguments, not {given}");
                Err(Error::invalid(16020, message))
            }
            Syntax::Between(least, most) if !(least..=most).contains(&given) => {
                let message = format!("{name} takes {least} to {most} arguments, not {given}");
                Err(Error::invalid(28667, message))
            }
            Syntax::Any | Syntax::Exactly(_) | Syntax::Between(..) => parse_all(listed, variables),
            Syntax::Named(named) => named.parse(name, operand, variables),
            Syntax::Custom(parse) => parse(name, operand, variables),
        }
    }
}

impl Named {
    /// The operand, if it has every required field and no stray one.
    pub fn fields<'a>(&self, name: &str, operand: &'a Bson) -> Result<&'a Document> {
        let names = || self.parameters.iter().map(|p| p.0).collect::<Vec<_>>().join(", ");
        let Bson::Document(given) = operand else {
            let message = format!("{name} takes an object with the fields {}", names());
            return Err(Error::invalid(self.not_object, message));
        };
        if let Some(stray) = given.keys().find(|key| self.parameters.iter().all(|p| p.0 != *key)) {
            let message = format!("{name} has no argument {stray:?}; it takes {}", names());
            return Err(Error::invalid(self.unknown, message));
        }
        for &(field, need) in self.parameters {
            if let (Need::Required(code), false) = (need, given.contains_key(field)) {
                return Err(Error::invalid(code, format!("{name} needs {field:?}")));
            }
        }
        Ok(given)
    }

    /// The arguments, in the order of the parameters.
    pub fn parse(&self, name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
        let given = self.fields(name, operand)?;
        let null = || Expr::Constant(Some(Bson::Null));
        let mut arguments = Vec::new();
        for &(field, need) in self.parameters {
            let argument = given.get(field).map(|source| Expr::parse(source, variables));
            arguments.push(match (argument.transpose()?, need) {
                (None, Need::Trailing) => break,
                (None, Need::OrNull) | (Some(Expr::Constant(None)), Need::Optional) => null(),
                (None, _) => Expr::Constant(None),
                (Some(argument @ (Expr::Constant(_) | Expr::Array(_))), _) => argument,
                (Some(argument), Need::Optional) => Expr::Call(&IF_NULL, vec![argument, null()]),
                (Some(argument), _) => argument,
            });
        }
        Ok(arguments)
    }
}
