//! From BSON to expressions.

use bson::{Bson, Document};

use super::binding::{self, Binding};
use super::operators::GET_FIELD;
use super::{Expr, Variable, Variables, operators, variable};
use crate::error::{Error, ErrorKind, Result};
use crate::value::{FieldPath, footprint};

/// A computed constant larger than this is made when it is needed, so plans stay small.
const MAX_FOLDED_BYTES: usize = 1 << 20;

impl Expr {
    pub fn parse(source: &Bson, variables: &Variables) -> Result<Self> {
        match source {
            Bson::String(text) if text.starts_with("$$") => variable::parse(&text[2..], variables),
            Bson::String(text) if text == "$" => {
                Err(Error::invalid(16872, "\"$\" alone is not a field path; add the field's name"))
            }
            Bson::String(text) if text.starts_with('$') => {
                Ok(variables.field(FieldPath::parse(&text[1..])?))
            }
            Bson::Array(items) => Self::Array(parse_all(items, variables)?).folded(variables),
            Bson::Document(fields) => match fields.iter().next() {
                Some((name, operand)) if name.starts_with('$') && fields.len() == 1 => {
                    parse_call(name, operand, variables)
                }
                Some((name, _)) if name.starts_with('$') => Err(Error::invalid(
                    15983,
                    format!("{name} must be the only field of its object, but that is {fields}"),
                )),
                _ => parse_object(fields, variables),
            },
            _ => Ok(Self::Constant(Some(source.clone()))),
        }
    }

    /// Works out what reads no document. An error in a branch waits until the branch is taken.
    fn folded(self, variables: &Variables) -> Result<Self> {
        if !self.is_closed(variables.depth()) {
            return Ok(self);
        }
        match variables.evaluate(&self) {
            Ok(Some(value)) if self.computes() => match footprint(&value) {
                bytes @ ..=MAX_FOLDED_BYTES => {
                    variables.charge(bytes).map(|()| Self::Constant(Some(value)))
                }
                _ => Ok(self),
            },
            Ok(value) => Ok(Self::Constant(value)),
            Err(_) if variables.is_in_branch() => variables.check().map(|()| self),
            Err(error) => Err(error),
        }
    }

    /// Whether it reads neither the document nor a variable in the first `depth` slots.
    pub(super) fn is_closed(&self, depth: usize) -> bool {
        match self {
            Self::Variable(Variable::Local(slot, _)) => *slot >= depth,
            Self::Field(_) | Self::Variable(_) => false,
            _ => self.children().into_iter().all(|child| child.is_closed(depth)),
        }
    }
}

pub(super) fn parse_all(items: &[Bson], variables: &Variables) -> Result<Vec<Expr>> {
    items.iter().map(|item| Expr::parse(item, variables)).collect()
}

fn parse_object(fields: &Document, variables: &Variables) -> Result<Expr> {
    let parse_field = |(name, source): (&String, &Bson)| {
        if name.contains('.') {
            let message = format!("the field name {name:?} has a dot; nest an object instead");
            return Err(Error::invalid(16412, message));
        }
        FieldPath::parse(name)?;
        Ok((name.clone(), Expr::parse(source, variables)?))
    };
    Expr::Object(fields.iter().map(parse_field).collect::<Result<_>>()?).folded(variables)
}

fn parse_call(name: &str, operand: &Bson, variables: &Variables) -> Result<Expr> {
    match name {
        "$literal" | "$const" => Ok(Expr::Constant(Some(operand.clone()))),
        "$getField" => parse_get_field(operand, variables)?.folded(variables),
        "$rand" => parse_random(operand),
        _ if binding::NAMES.contains(&name) => {
            Expr::Binding(Box::new(Binding::parse(name, operand, variables)?)).folded(variables)
        }
        _ => {
            let Some(operator) = operators::find(name) else {
                let message = format!(
                    "the expression operator {name} is unknown or not supported; \
                     docs/expressions.md lists those that are"
                );
                return Err(Error::new(ErrorKind::Unsupported, 168, message));
            };
            let arguments = operator.parse_arguments(operand, variables)?;
            (operator.check)(&arguments)?;
            Expr::Call(operator, arguments).folded(variables)
        }
    }
}

/// A field of the document is read by its path where it has one, so a scan decodes no other.
fn parse_get_field(operand: &Bson, variables: &Variables) -> Result<Expr> {
    let arguments = GET_FIELD.parse_arguments(operand, variables)?;
    let path = match &arguments[..] {
        [Expr::Constant(Some(Bson::String(name))), Expr::Variable(Variable::Root)] => {
            FieldPath::literal(name)
        }
        _ => None,
    };
    Ok(path.map_or(Expr::Call(&GET_FIELD, arguments), Expr::Field))
}

fn parse_random(operand: &Bson) -> Result<Expr> {
    let code = match operand {
        Bson::Document(fields) if fields.is_empty() => return Ok(Expr::Variable(Variable::Random)),
        Bson::Array(items) if items.is_empty() => return Ok(Expr::Variable(Variable::Random)),
        Bson::Document(_) | Bson::Array(_) => 3040501,
        _ => 10065,
    };
    Err(Error::invalid(code, "$rand takes no arguments; write {\"$rand\": {}}"))
}
