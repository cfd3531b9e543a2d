//! From BSON to an output stage.

use bson::{Bson, Document};
use sonde_model::Namespace;

use super::Output;
use super::merge::{Merge, WhenMatched, WhenNotMatched};
use crate::error::{Error, Result, code};
use crate::expression::Variables;
use crate::stage::Update;
use crate::value::FieldPath;

const MISSING_FIELD: i32 = 40414;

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
        Ok(Some(match (name, operand) {
            ("$out", _) => Self::Replace(namespace(operand, from, ("$out", 16990))?),
            (_, Bson::Document(options)) => Self::Merge(parse_merge(options, from, variables)?),
            (_, Bson::String(_)) => {
                Self::Merge(parse_merge(&bson::doc! { "into": operand }, from, variables)?)
            }
            _ => {
                let message =
                    format!("$merge needs a collection's name or an object, not {operand}");
                return Err(Error::invalid(code::TYPE_MISMATCH, message));
            }
        }))
    }
}

fn check_fields(options: &Document, owner: &str, known: &[&str]) -> Result<()> {
    match options.keys().find(|name| !known.contains(&name.as_str())) {
        Some(stray) => {
            let message = format!("{owner} has no option {stray:?}; it takes {}", known.join(", "));
            Err(Error::invalid(40415, message))
        }
        None => Ok(()),
    }
}

fn namespace(source: &Bson, from: &Namespace, (owner, code): (&str, i32)) -> Result<Namespace> {
    let refuse = |code| {
        let forms = r#""name" or {"db": "name", "coll": "name"}"#;
        Error::invalid(code, format!("{owner} needs a collection as {forms}, not {source}"))
    };
    let (database, collection) = match source {
        Bson::String(collection) => (from.database(), collection.as_str()),
        Bson::Document(parts) => {
            check_fields(parts, owner, &["db", "coll"])?;
            let database = parts.get("db").map_or(Some(from.database()), Bson::as_str);
            let parts = database.filter(|name| !name.contains('.')).zip(parts.get_str("coll").ok());
            parts.ok_or_else(|| refuse(MISSING_FIELD))?
        }
        _ => return Err(refuse(code)),
    };
    format!("{database}.{collection}").parse().map_err(|why| Error::invalid(73, format!("{why}")))
}

fn parse_merge(options: &Document, from: &Namespace, variables: &Variables) -> Result<Merge> {
    check_fields(options, "$merge", &["into", "on", "let", "whenMatched", "whenNotMatched"])?;
    let into = options
        .get("into")
        .ok_or_else(|| Error::invalid(MISSING_FIELD, "$merge needs \"into\""))?;
    let into = namespace(into, from, ("\"into\" of $merge", 51178))?;
    let on = options.get("on").map(parse_on).transpose()?;

    let refuse = |code, option: &str, choices: &str| {
        let given = options.get(option).unwrap_or(&Bson::Null);
        Error::invalid(code, format!("{option} of $merge must be {choices}, not {given}"))
    };
    let definitions = options.get("let").map(|given| {
        given.as_document().ok_or_else(|| refuse(code::TYPE_MISMATCH, "let", "an object"))
    });
    let definitions = definitions.transpose()?;
    let modes = "merge, replace, keepExisting, fail or a pipeline";
    let when_matched = match options.get("whenMatched") {
        None => WhenMatched::Default,
        Some(Bson::Array(stages)) => {
            WhenMatched::Update(Update::parse(stages, definitions, variables)?)
        }
        Some(Bson::String(mode)) => match mode.as_str() {
            "merge" => WhenMatched::Merge,
            "replace" => WhenMatched::Replace,
            "keepExisting" => WhenMatched::Keep,
            "fail" => WhenMatched::Fail,
            _ => return Err(refuse(code::BAD_VALUE, "whenMatched", modes)),
        },
        Some(_) => return Err(refuse(51191, "whenMatched", modes)),
    };
    let when_not_matched = match options.get("whenNotMatched").map_or(Some("insert"), Bson::as_str)
    {
        Some("insert") => WhenNotMatched::Insert,
        Some("discard") => WhenNotMatched::Discard,
        Some("fail") => WhenNotMatched::Fail,
        _ => return Err(refuse(code::BAD_VALUE, "whenNotMatched", "insert, discard or fail")),
    };
    if matches!(when_matched, WhenMatched::Keep | WhenMatched::Fail)
        && when_not_matched != WhenNotMatched::Insert
    {
        return Err(refuse(
            51181,
            "whenNotMatched",
            "insert if whenMatched is keepExisting or fail",
        ));
    } else if definitions.is_some() && !matches!(when_matched, WhenMatched::Update(_)) {
        return Err(Error::invalid(
            51199,
            "$merge takes \"let\" only if whenMatched is a pipeline",
        ));
    }
    Ok(Merge { into, on, when_matched, when_not_matched })
}

fn parse_on(source: &Bson) -> Result<Vec<FieldPath>> {
    let refuse = |code| {
        Error::invalid(
            code,
            format!("\"on\" of $merge needs one or more distinct field names, not {source}"),
        )
    };
    let names = match source {
        Bson::String(_) => std::slice::from_ref(source),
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
