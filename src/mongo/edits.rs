//! `update`, `delete` and `findAndModify`.

use std::iter::repeat_with;
use std::sync::Arc;

use bson::{Bson, Document, doc};
use sonde_query::{Edit, Edited, Version};

use super::command::{Command, Fields, number};
use super::{MAX_WRITES, errors};
use crate::error::{Code, Error, Kind, Result, refuse};
use crate::operations::{Context, edits};

pub async fn update(cx: &Context, command: Command<'_>) -> Result<Document> {
    let parse = |statement: Fields<'_>| {
        statement.allow(&[
            "q",
            "u",
            "upsert",
            "multi",
            "arrayFilters",
            "sort",
            "hint",
            "collation",
        ])?;
        let update = statement.required("u", |it, field| Ok(it.get(field)))?;
        let edit = Edit {
            filter: statement.required("q", Fields::document)?.clone(),
            multi: statement.is_set("multi")?,
            ..edit(statement, Some(update))?
        };
        if edit.multi && !edit.sort.is_empty() {
            return Err(malformed("sort picks one document; leave it or multi out"));
        }
        Ok(edit)
    };
    let outcomes = run(cx, command, "updates", parse).await?;
    let done = &outcomes.done;
    let upserted = done.iter().filter_map(|(at, edited)| {
        Some(doc! { "index": number(*at), "_id": edited.upserted.clone()? })
    });
    let upserted = Vec::from_iter(upserted);
    let matched: u64 = done.iter().map(|(_, edited)| edited.matched).sum();
    let mut reply =
        doc! { "n": number(matched + upserted.len() as u64), "nModified": modified(done) };
    if !upserted.is_empty() {
        reply.insert("upserted", upserted);
    }
    Ok(outcomes.with_errors(reply))
}

pub async fn delete(cx: &Context, command: Command<'_>) -> Result<Document> {
    let parse = |statement: Fields<'_>| {
        statement.allow(&["q", "limit", "hint", "collation"])?;
        let filter = statement.required("q", Fields::document)?.clone();
        match statement.required("limit", Fields::integer)? {
            limit @ (0 | 1) => Ok(Edit { filter, multi: limit == 0, ..edit(statement, None)? }),
            _ => Err(malformed("a delete's limit is 1, or 0 for all")),
        }
    };
    let outcomes = run(cx, command, "deletes", parse).await?;
    Ok(outcomes.with_errors(doc! { "n": modified(&outcomes.done) }))
}

pub async fn find_and_modify(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&[
        "query",
        "sort",
        "update",
        "remove",
        "new",
        "upsert",
        "fields",
        "arrayFilters",
        "let",
        "hint",
        "bypassDocumentValidation",
    ])?;
    let fields = command.fields;
    let (removes, is_new) = (fields.is_set("remove")?, fields.is_set("new")?);
    let edit = Edit {
        filter: or_empty(fields, "query")?,
        variables: or_empty(fields, "let")?.into(),
        returns: Some(if is_new { Version::After } else { Version::Before }),
        fields: or_empty(fields, "fields")?,
        ..edit(fields, fields.get("update"))?
    };
    if removes == edit.update.is_some() || removes && (is_new || edit.upsert) {
        return Err(malformed(
            "findAndModify takes an update, or else remove without new and upsert",
        ));
    }
    let Edited { matched, upserted, document, .. } =
        edits::edit(cx, &command.collection()?, edit).await?;
    let mut outcome = doc! { "n": number(matched + u64::from(upserted.is_some())) };
    outcome.extend((!removes).then(|| ("updatedExisting".to_owned(), Bson::from(matched > 0))));
    outcome.extend(upserted.map(|id| ("upserted".to_owned(), id)));
    Ok(doc! { "lastErrorObject": outcome, "value": document })
}

/// What became of the statements, each after its index.
#[derive(Default)]
struct Outcomes {
    done: Vec<(usize, Edited)>,
    failures: Vec<(usize, Error)>,
    /// Of the statements that no majority confirmed in time, and that may yet take effect.
    in_doubt: Option<Error>,
}

impl Outcomes {
    fn with_errors(&self, reply: Document) -> Document {
        let reply = errors::with_write_errors(reply, &self.failures);
        errors::with_concern_error(reply, self.in_doubt.as_ref())
    }
}

/// Runs a command's statements in order, provided that all are well formed.
async fn run(
    cx: &Context,
    command: Command<'_>,
    list: &str,
    parse: impl Fn(Fields<'_>) -> Result<Edit>,
) -> Result<Outcomes> {
    command.allow(&[
        list,
        "ordered",
        "let",
        "bypassDocumentValidation",
        "bypassEmptyTsReplacement",
    ])?;
    let name = command.collection()?;
    let variables = Arc::new(or_empty(command.fields, "let")?);
    let ordered = command.fields.flag("ordered")?.unwrap_or(true);
    let statements = command.fields.required(list, Fields::documents)?;
    if !(1..=MAX_WRITES).contains(&statements.len()) {
        refuse!(Code::InvalidLength, "send 1 to {MAX_WRITES} {list} at a time");
    }
    let mut edits = Vec::new();
    for all in statements {
        edits.push(Edit { variables: variables.clone(), ..parse(Fields { name: list, all })? });
    }
    let count = edits.len();
    let tried = edits::edit_all(cx, &name, edits, ordered).await;
    let untried = || Err(Kind::Unavailable.error("not tried, since the shard is not available"));
    let mut outcomes = Outcomes::default();
    let mut first_in_doubt = None;
    for (at, outcome) in tried.into_iter().chain(repeat_with(untried)).take(count).enumerate() {
        match outcome {
            Ok(edited) => outcomes.done.push((at, edited)),
            Err(why) if matches!(why.kind, Kind::Deadline | Kind::Cancelled) => return Err(why),
            Err(why) if why.kind == Kind::OutcomeUnknown => {
                let message = match *first_in_doubt.get_or_insert(at) {
                    first if first < at => format!("{list}.{first} to {list}.{at}: {why}"),
                    _ => format!("{list}.{at}: {why}"),
                };
                outcomes.in_doubt = Some(Error { message, ..why });
            }
            Err(why) => {
                outcomes.failures.push((at, Error { message: errors::brief(&why), ..why }));
                if ordered {
                    break;
                }
            }
        }
    }
    Ok(outcomes)
}

/// What all three commands spell alike.
fn edit(fields: Fields<'_>, update: Option<&Bson>) -> Result<Edit> {
    fields.check_collation()?;
    if update.is_some_and(|it| !matches!(it, Bson::Document(_) | Bson::Array(_))) {
        return Err(malformed("an update must be an object or a pipeline"));
    }
    Ok(Edit {
        update: update.cloned(),
        array_filters: fields.documents("arrayFilters")?.into_iter().flatten().cloned().collect(),
        upsert: fields.is_set("upsert")?,
        sort: or_empty(fields, "sort")?,
        ..Edit::default()
    })
}

fn or_empty(fields: Fields<'_>, field: &str) -> Result<Document> {
    Ok(fields.document(field)?.cloned().unwrap_or_default())
}

fn modified(done: &[(usize, Edited)]) -> Bson {
    number(done.iter().map(|(_, edited)| edited.modified).sum::<u64>())
}

fn malformed(message: &str) -> Error {
    Code::FailedToParse.error(message)
}
