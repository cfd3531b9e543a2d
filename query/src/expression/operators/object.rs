//! Operators on objects. They take a field's name as it is, dots and dollars included.

use bson::{Document, doc};

use super::*;
use crate::error::Error;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$setField", Named(SET), set_field).strict_in(2).checked(check_field),
    Operator::new("$unsetField", Named(UNSET), set_field).strict_in(2).checked(check_field),
    Operator::new("$mergeObjects", Any, merge),
    Operator::strict("$objectToArray", 1, to_array),
    Operator::strict("$arrayToObject", 1, from_array),
    Operator::strict("$bsonSize", 1, size),
];

pub const GET_FIELD: Operator = Operator::new("$getField", Custom(parse_get), get_field);

const GET: Signature =
    Signature::new(3041701, 3041701).requires(&[("field", 3041702), ("input", 3041703)]);
const UNSET: Signature =
    Signature::new(4161100, 4161101).requires(&[("field", 4161102), ("input", 4161109)]);
const SET: Signature =
    UNSET.requires(&[("field", 4161102), ("input", 4161109), ("value", 4161103)]);

/// Reads a field's name, which BSON cannot hold if it has a NUL.
fn field_name(argument: Argument<'_>, [not_string, has_nul]: [i32; 2]) -> Result<&str> {
    let name = argument.string(not_string)?;
    ensure!(!name.contains('\0'), has_nul, "the field name {name:?} cannot have a NUL");
    Ok(name)
}

/// A name alone is a field of `$$CURRENT`.
fn parse_get(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    match operand {
        Bson::Document(fields) if !fields.keys().any(|key| key.starts_with('$')) => {
            parse_named(GET, name, operand, variables)
        }
        _ => Expr::parse_all([operand, &"$$CURRENT".into()], variables),
    }
}

fn get_field(call: Call<'_>) -> Result<Value> {
    let name = call.arg(0).named("field").string(3041704)?;
    match call.arg(1).value {
        Some(Bson::Document(fields)) => Ok(fields.get(name).cloned()),
        Some(Bson::Null | Bson::Undefined) => NULL,
        _ => Ok(None),
    }
}

fn check_field(arguments: &[Expr]) -> Result<()> {
    let code = match &arguments[0] {
        Expr::Constant(name) => {
            return field_name(Argument::new("field", name), [4161107, 9534700]).map(drop);
        }
        Expr::Field(_) | Expr::Variable(_) => 4161108,
        _ => 4161106,
    };
    bail!(code, "field must be a constant; wrap a name that has a $ in $literal")
}

/// With no value, or a missing one, it removes the field.
fn set_field(call: Call<'_>) -> Result<Value> {
    let name = call.arg(0).named("field").string(4161107)?;
    let mut fields = call.arg(1).named("input").object(4161105)?.clone();
    match call.arg(2).value {
        Some(value) => fields.insert(name, value.clone()),
        None => fields.remove(name),
    };
    answer(fields)
}

fn merge(call: Call<'_>) -> Result<Value> {
    let mut merged = Document::new();
    for operand in operands(call.values).filter_map(|it| Argument::new(call.name, it).present()) {
        merged.extend(operand.object(40400)?.clone());
    }
    answer(merged)
}

fn to_array(call: Call<'_>) -> Result<Value> {
    let fields = call.arg(0).object(40390)?.iter();
    Ok(Some(fields.map(|(name, value)| doc! { "k": name, "v": value }).collect()))
}

fn from_array(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(40386)?;
    let mut fields = Document::new();
    for item in items {
        let refuse = |code, wanted| Err(Argument::new(call.name, item).mismatch(code, wanted));
        let (name, value, codes) = match (&items[0], item) {
            (Bson::Array(_), Bson::Array(pair)) => match &pair[..] {
                [name, value] => (name, value, [40395, 4940400]),
                _ => return refuse(40397, "pairs of exactly a name and a value"),
            },
            (Bson::Document(_), Bson::Document(pair)) => match (pair.get("k"), pair.get("v")) {
                _ if pair.len() != 2 => return refuse(40392, "objects with only k and v"),
                (Some(name), Some(value)) => (name, value, [40394, 4940401]),
                _ => return refuse(40393, "objects with k and v"),
            },
            (Bson::Array(_), _) => return refuse(40396, "only pairs, like its first element"),
            (Bson::Document(_), _) => return refuse(40391, "only objects, like its first element"),
            _ => return refuse(40398, "[name, value] pairs or {k, v} objects"),
        };
        fields.insert(field_name(Argument::new(call.name, name), codes)?, value.clone());
    }
    answer(fields)
}

fn size(call: Call<'_>) -> Result<Value> {
    let bytes = call.arg(0).object(31393)?.to_vec();
    answer(bytes.map_err(|why| Error::internal(why.to_string()))?.len() as i32)
}
