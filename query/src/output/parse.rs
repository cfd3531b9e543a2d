//! From BSON to an output stage.

use bson::{Bson, bson};
use sonde_model::Namespace;

use super::Output;
use super::merge::{Merge, WhenMatched, WhenNotMatched};
use crate::error::{Result, code};
use crate::expression::Variables;
use crate::stage::Update;
use crate::value::{Argument, FieldPath, Signature};

const MISSING_FIELD: i32 = 40414;
const MERGE: Signature = Signature::STAGE.requires(&[("into", MISSING_FIELD)]).accepts(&[
    "on",
    "let",
    "whenMatched",
    "whenNotMatched",
]);

impl Output {
    /// The name and operand of a stage, if it is an output.
    pub fn stage(source: &Bson) -> Option<(&str, &Bson)> {
        let (name, operand) =
            source.as_document().filter(|stage| stage.len() == 1)?.iter().next()?;
        matches!(name.as_str(), "$merge" | "$out").then_some((name, operand))
    }

    /// `from` supplies the database of a collection that names none.
    pub fn parse(source: &Bson, from: &Namespace, variables: &Variables) -> Result<Option<Self>> {
        let Some((name, operand)) = Self::stage(source) else { return Ok(None) };
        let argument = Argument::new(name, operand);
        Ok(Some(match (name, operand) {
            ("$out", _) => Self::Replace(namespace(argument, from, 16990)?),
            (_, Bson::Document(_)) => Self::Merge(parse_merge(operand, from, variables)?),
            (_, Bson::String(into)) => {
                Self::Merge(parse_merge(&bson!({ "into": into }), from, variables)?)
            }
            _ => {
                return Err(
                    argument.malformed(code::TYPE_MISMATCH, "a collection's name or an object")
                );
            }
        }))
    }
}

fn namespace(source: Argument<'_>, from: &Namespace, wrong_type: i32) -> Result<Namespace> {
    let wanted = r#"a collection as "name" or {"db": "name", "coll": "name"}"#;
    let (database, collection) = match source.or_null() {
        Bson::String(collection) => (from.database(), collection.as_str()),
        Bson::Document(parts) => {
            Signature::STAGE.accepts(&["db", "coll"]).check(&source.subject(), source.or_null())?;
            let database = parts.get("db").map_or(Some(from.database()), Bson::as_str);
            let parts = database.filter(|name| !name.contains('.')).zip(parts.get_str("coll").ok());
            parts.ok_or_else(|| source.malformed(MISSING_FIELD, wanted))?
        }
        _ => return Err(source.malformed(wrong_type, wanted)),
    };
    format!("{database}.{collection}").parse().map_err(|why| invalid!(73, "{why}"))
}

fn parse_merge(operand: &Bson, from: &Namespace, variables: &Variables) -> Result<Merge> {
    let options = MERGE.check("$merge", operand)?;
    let into = namespace(options.arg("into"), from, 51178)?;
    let on = options.arg("on").given().map(parse_on).transpose()?;
    let definitions = options.optional("let", "an object", Bson::as_document)?;

    let modes = "merge, replace, keepExisting, fail or a pipeline";
    let matched = options.arg("whenMatched");
    let when_matched = match matched.value {
        None => WhenMatched::Default,
        Some(Bson::Array(stages)) => {
            WhenMatched::Update(Update::parse(stages, definitions, variables)?)
        }
        Some(_) => match matched.read(51191, modes, Bson::as_str)? {
            "merge" => WhenMatched::Merge,
            "replace" => WhenMatched::Replace,
            "keepExisting" => WhenMatched::Keep,
            "fail" => WhenMatched::Fail,
            _ => return Err(matched.malformed(code::BAD_VALUE, modes)),
        },
    };
    let not_matched = options.arg("whenNotMatched");
    let when_not_matched = match not_matched.value.map_or(Some("insert"), Bson::as_str) {
        Some("insert") => WhenNotMatched::Insert,
        Some("discard") => WhenNotMatched::Discard,
        Some("fail") => WhenNotMatched::Fail,
        _ => return Err(not_matched.malformed(code::BAD_VALUE, "insert, discard or fail")),
    };
    let must_insert = matches!(when_matched, WhenMatched::Keep | WhenMatched::Fail);
    if must_insert && when_not_matched != WhenNotMatched::Insert {
        return Err(not_matched.malformed(51181, "insert if whenMatched is keepExisting or fail"));
    } else if definitions.is_some() && !matches!(when_matched, WhenMatched::Update(_)) {
        bail!(51199, "$merge takes \"let\" only if whenMatched is a pipeline");
    }
    Ok(Merge { into, on, when_matched, when_not_matched })
}

fn parse_on(source: Argument<'_>) -> Result<Vec<FieldPath>> {
    let refuse = |code| source.malformed(code, "one or more distinct field names");
    let names = match source.or_null() {
        name @ Bson::String(_) => std::slice::from_ref(name),
        Bson::Array(names) if names.is_empty() => return Err(refuse(51187)),
        Bson::Array(names) => names,
        _ => return Err(refuse(51186)),
    };
    let mut paths = Vec::new();
    for name in names {
        let path = FieldPath::parse(name.as_str().ok_or_else(|| refuse(51134))?)?;
        if paths.contains(&path) {
            return Err(refuse(31465));
        }
        paths.push(path);
    }
    Ok(paths)
}
