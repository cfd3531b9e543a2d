//! From BSON to expressions.

use bson::{Bson, Document};

use super::operators::{self, Syntax};
use super::{Expr, Operator, Scope, Variables, variable};
use crate::error::{Error, Result};
use crate::value::FieldPath;

impl Expr {
    pub fn parse(source: &Bson, variables: &Variables) -> Result<Self> {
        match source {
            Bson::String(text) if text.starts_with("$$") => variable::parse(&text[2..], variables),
            Bson::String(text) if text == "$" => {
                Err(Error::invalid(16872, "\"$\" alone is not a field path; add the field's name"))
            }
            Bson::String(text) if text.starts_with('$') => {
                Ok(Self::Field(FieldPath::parse(&text[1..])?))
            }
            Bson::Array(items) => Self::Array(parse_all(items, variables)?).folded(),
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

    fn folded(self) -> Result<Self> {
        if self.children().iter().all(|child| matches!(child, Self::Constant(_))) {
            return self.evaluate(&Scope::of(&Document::new())).map(Self::Constant);
        }
        Ok(self)
    }
}

fn parse_all(items: &[Bson], variables: &Variables) -> Result<Vec<Expr>> {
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
    Expr::Object(fields.iter().map(parse_field).collect::<Result<_>>()?).folded()
}

fn parse_call(name: &str, operand: &Bson, variables: &Variables) -> Result<Expr> {
    if name == "$literal" {
        return Ok(Expr::Constant(Some(operand.clone())));
    }
    let Some(operator) = operators::all().find(|operator| operator.name == name) else {
        let known = operators::all().map(|operator| operator.name).chain(["$literal"]);
        return Err(Error::unsupported(168, "expression operator", name, known));
    };
    let arguments = parse_arguments(operator, operand, variables)?;
    (operator.check)(&arguments)?;
    Expr::Call(operator, arguments).folded()
}

fn parse_arguments(
    operator: &Operator,
    operand: &Bson,
    variables: &Variables,
) -> Result<Vec<Expr>> {
    let name = operator.name;
    let listed = operand.as_array().map_or(std::slice::from_ref(operand), Vec::as_slice);
    match operator.syntax {
        Syntax::Exactly(count) if listed.len() != count => {
            let message = format!("{name} takes exactly {count} arguments, not {}", listed.len());
            Err(Error::invalid(16020, message))
        }
        Syntax::Exactly(_) | Syntax::Any => parse_all(listed, variables),
        Syntax::Named { parameters, not_object, unknown } => {
            let names = || parameters.iter().map(|p| p.0).collect::<Vec<_>>().join(", ");
            let Bson::Document(given) = operand else {
                let message = format!("{name} takes an object with the fields {}", names());
                return Err(Error::invalid(not_object, message));
            };
            if let Some(stray) = given.keys().find(|key| parameters.iter().all(|p| p.0 != *key)) {
                let message = format!("{name} has no argument {stray:?}; it takes {}", names());
                return Err(Error::invalid(unknown, message));
            }
            let parse =
                |&(field, required): &(&str, Option<i32>)| match (given.get(field), required) {
                    (Some(source), _) => match Expr::parse(source, variables)? {
                        // Keeps a constant that is missing apart from an argument that was left out.
                        Expr::Constant(None) => Ok(Expr::Constant(Some(Bson::Null))),
                        argument => Ok(argument),
                    },
                    (None, None) => Ok(Expr::Constant(None)),
                    (None, Some(code)) => {
                        Err(Error::invalid(code, format!("{name} needs {field:?}")))
                    }
                };
            parameters.iter().map(parse).collect()
        }
    }
}
