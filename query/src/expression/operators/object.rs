//! Operators on objects. They take a field's name as it is, dots and dollars included.

use bson::{Bson, Document, doc};

use super::{NULL, Operator, Syntax, all_present, answer, array, mismatch, string};
use crate::error::{Error, Result};
use crate::expression::syntax::Named;
use crate::expression::syntax::Need::Required;
use crate::expression::{Expr, Variables};
use crate::value::{Value, present};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$setField", SET, set_field).checked(check_field),
    Operator::new("$unsetField", UNSET, set_field).checked(check_field),
    Operator::new("$mergeObjects", Syntax::Any, merge),
    Operator::new("$objectToArray", Syntax::Exactly(1), to_array),
    Operator::new("$arrayToObject", Syntax::Exactly(1), from_array),
    Operator::new("$bsonSize", Syntax::Exactly(1), size),
];

pub const GET_FIELD: Operator = Operator::new("$getField", Syntax::Custom(parse_get), get_field);

const SET: Syntax = Syntax::named(
    4161100,
    4161101,
    &[("field", Required(4161102)), ("input", Required(4161109)), ("value", Required(4161103))],
);
const UNSET: Syntax =
    Syntax::named(4161100, 4161101, &[("field", Required(4161102)), ("input", Required(4161109))]);

fn object<'a>(subject: &str, code: i32, value: &'a Bson) -> Result<&'a Document> {
    value.as_document().ok_or_else(|| mismatch(subject, code, "an object", value))
}

/// BSON cannot hold a name with a NUL.
fn field_name(name: &str, code: i32) -> Result<&str> {
    let refuse = || Error::invalid(code, format!("the field name {name:?} cannot have a NUL"));
    Some(name).filter(|name| !name.contains('\0')).ok_or_else(refuse)
}

/// A name alone is a field of `$$CURRENT`.
fn parse_get(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const GET: Named = Named {
        parameters: &[("field", Required(3041702)), ("input", Required(3041703))],
        not_object: 3041701,
        unknown: 3041701,
    };
    match operand {
        Bson::Document(fields) if !fields.keys().any(|key| key.starts_with('$')) => {
            GET.parse(name, operand, variables)
        }
        _ => [operand, &"$$CURRENT".into()]
            .map(|it| Expr::parse(it, variables))
            .into_iter()
            .collect(),
    }
}

fn get_field(arguments: &[Value]) -> Result<Value> {
    let name = string("the field of $getField", 3041704, &arguments[0])?;
    Ok(match &arguments[1] {
        Some(Bson::Document(fields)) => fields.get(name).cloned(),
        Some(Bson::Null | Bson::Undefined) => Some(Bson::Null),
        _ => None,
    })
}

fn check_field(arguments: &[Expr]) -> Result<()> {
    let code = match &arguments[0] {
        Expr::Constant(name) => {
            return field_name(string("field", 4161107, name)?, 9534700).map(drop);
        }
        Expr::Field(_) | Expr::Variable(_) => 4161108,
        _ => 4161106,
    };
    Err(Error::invalid(code, "field must be a constant; wrap a name that has a $ in $literal"))
}

/// With no value, or a missing one, it removes the field.
fn set_field(arguments: &[Value]) -> Result<Value> {
    let Some([name, input]) = all_present(arguments) else { return NULL };
    let (name, mut fields) =
        (string("field", 4161107, name)?, object("input", 4161105, input)?.clone());
    match arguments.get(2) {
        Some(Some(value)) => fields.insert(name, value.clone()),
        _ => fields.remove(name),
    };
    answer(fields)
}

fn merge(arguments: &[Value]) -> Result<Value> {
    let mut merged = Document::new();
    for value in super::statistics::operands(arguments).filter_map(|value| present(Some(value))) {
        merged.extend(object("$mergeObjects", 40400, value)?.clone());
    }
    answer(merged)
}

fn to_array(arguments: &[Value]) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    let fields = object("$objectToArray", 40390, value)?.iter();
    Ok(Some(fields.map(|(name, value)| doc! { "k": name, "v": value }).collect()))
}

fn from_array(arguments: &[Value]) -> Result<Value> {
    const NAME: &str = "$arrayToObject";
    let Some([items]) = all_present(arguments) else { return NULL };
    let (items, mut fields) = (array(NAME, 40386, items)?, Document::new());
    for item in items {
        let refuse = |code, wanted| Err(mismatch(NAME, code, wanted, item));
        let (name, value) = match (&items[0], item) {
            (Bson::Array(_), Bson::Array(pair)) => match &pair[..] {
                [name, value] => (field_name(string(NAME, 40395, name)?, 4940400)?, value),
                _ => return refuse(40397, "pairs of exactly a name and a value"),
            },
            (Bson::Document(_), Bson::Document(pair)) => match (pair.get("k"), pair.get("v")) {
                _ if pair.len() != 2 => return refuse(40392, "objects with only k and v"),
                (Some(name), Some(value)) => {
                    (field_name(string(NAME, 40394, name)?, 4940401)?, value)
                }
                _ => return refuse(40393, "objects with k and v"),
            },
            (Bson::Array(_), _) => {
                return refuse(40396, "every element to be a pair, like the first");
            }
            (Bson::Document(_), _) => {
                return refuse(40391, "every element to be an object, like the first");
            }
            _ => return refuse(40398, "[name, value] pairs or {k, v} objects"),
        };
        fields.insert(name, value.clone());
    }
    answer(fields)
}

fn size(arguments: &[Value]) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    let bytes = object("$bsonSize", 31393, value)?.to_vec();
    answer(bytes.map_err(|why| Error::internal(why.to_string()))?.len() as i32)
}
