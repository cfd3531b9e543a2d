//! From BSON to expressions.

use bson::{Bson, Document};

use super::binding::Binding;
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
                bail!(16872, "\"$\" alone is not a field path; add the field's name")
            }
            Bson::String(text) if text.starts_with('$') => {
                Ok(variables.field(FieldPath::parse(&text[1..])?))
            }
            Bson::Array(items) => Self::Array(Self::parse_all(items, variables)?).folded(variables),
            Bson::Document(fields) => match fields.iter().next() {
                Some((name, operand)) if name.starts_with('$') => {
                    let rule = "must be the only field of its object";
                    ensure!(fields.len() == 1, 15983, "{name} {rule}, but that is {fields}");
                    parse_call(name, operand, variables)
                }
                _ => parse_object(fields, variables),
            },
            _ => Ok(Self::Constant(Some(source.clone()))),
        }
    }

    pub(super) fn parse_all<'a>(
        sources: impl IntoIterator<Item = &'a Bson>,
        variables: &Variables,
    ) -> Result<Vec<Self>> {
        sources.into_iter().map(|source| Self::parse(source, variables)).collect()
    }

    /// Folds an expression that reads no document into a constant. An error in a branch is left
    /// for the time when the branch is taken.
    fn folded(self, variables: &Variables) -> Result<Self> {
        if !self.is_closed(variables.depth()) {
            return Ok(self);
        }
        match variables.evaluate(&self) {
            Ok(Some(value)) if self.computes() => match footprint(&value) {
                bytes if bytes > MAX_FOLDED_BYTES => Ok(self),
                bytes => variables.charge(bytes).map(|()| Self::Constant(Some(value))),
            },
            Ok(value) => Ok(Self::Constant(value)),
            Err(_) if variables.is_in_branch() => variables.check().map(|()| self),
            Err(error) => Err(error),
        }
    }

    /// Whether it reads neither the document nor a variable in the first `depth` slots.
    fn is_closed(&self, depth: usize) -> bool {
        match self {
            Self::Variable(Variable::Local(slot, _)) => *slot >= depth,
            Self::Field(_) | Self::Variable(_) => false,
            _ => self.children().into_iter().all(|child| child.is_closed(depth)),
        }
    }
}

fn parse_object(fields: &Document, variables: &Variables) -> Result<Expr> {
    let parse_field = |(name, source): (&String, &Bson)| {
        if name.contains('.') {
            bail!(16412, "the field name {name:?} has a dot; nest an object instead");
        }
        FieldPath::parse(name)?;
        Ok((name.clone(), Expr::parse(source, variables)?))
    };
    Expr::Object(fields.iter().map(parse_field).collect::<Result<_>>()?).folded(variables)
}

fn parse_call(name: &str, operand: &Bson, variables: &Variables) -> Result<Expr> {
    let call = match name {
        "$literal" | "$const" => return Ok(Expr::Constant(Some(operand.clone()))),
        "$rand" => return parse_random(operand),
        "$getField" => parse_get_field(operand, variables)?,
        _ => match operators::find(name) {
            Some(operator) => Expr::Call(operator, operator.parse_arguments(operand, variables)?),
            None => {
                let binding = Binding::parse(name, operand, variables)?;
                Expr::Binding(Box::new(binding.ok_or_else(|| unknown_operator(name))?))
            }
        },
    };
    call.folded(variables)
}

fn unknown_operator(name: &str) -> Error {
    let message = format!(
        "the expression operator {name} is unknown or not supported; \
         docs/expressions.md lists those that are"
    );
    Error::new(ErrorKind::Unsupported, 168, message)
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
    bail!(code, "$rand takes no arguments; write {{\"$rand\": {{}}}}")
}
