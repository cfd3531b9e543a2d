//! `find`, `aggregate`, `count`, `distinct` and `explain`.

use bson::{Bson, Document, RawDocumentBuf, doc};
use sonde_query::{OnExpired, Request};

use super::command::{Command, Fields, number, unsupported};
use super::cursors::FirstBatch;
use super::results::{Results, TimeLimit, encode};
use super::{MAX_DOCUMENT_BYTES, Service, config, pipelines, statistics};
use crate::error::{Error, Kind, Result};
use crate::operations::{Context, queries};

pub async fn find(service: &Service, command: Command<'_>) -> Result<RawDocumentBuf> {
    let fields = command.fields;
    let first =
        FirstBatch { size: fields.count("batchSize")?, is_last: fields.is_set("singleBatch")? };
    let results = run(&service.cx, command).await?;
    service.cursors.open(command.collection()?.to_string(), results, first).await
}

pub async fn aggregate(service: &Service, command: Command<'_>) -> Result<RawDocumentBuf> {
    if command.fields.is_set("explain")? {
        return encode(&plan(&service.cx, command, command).await?);
    }
    let first = FirstBatch::of(command)?;
    let namespace =
        format!("{}.{}", command.database, command.subject().unwrap_or("$cmd.aggregate"));
    let results = run(&command.writer(&service.cx)?, command).await?;
    service.cursors.open(namespace, results, first).await
}

pub async fn count(cx: &Context, command: Command<'_>) -> Result<Document> {
    let row = run(cx, command).await?.next().await?;
    Ok(row.unwrap_or_else(|| doc! { "n": number(0) }))
}

pub async fn distinct(cx: &Context, command: Command<'_>) -> Result<Document> {
    let mut results = run(cx, command).await?;
    let mut values = Vec::new();
    let mut bytes = 0;
    while let Some(mut row) = results.next().await? {
        bytes += encode(&row)?.as_bytes().len();
        if bytes > MAX_DOCUMENT_BYTES {
            let message = "the distinct values take over 16 MiB; use $group";
            return Err(Error { code: 17217, ..Kind::Invalid.error(message) });
        }
        values.extend(row.remove("_id"));
    }
    Ok(doc! { "values": values })
}

pub async fn explain(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&["verbosity"])?;
    let explained = command.fields.required("explain", Fields::document)?;
    plan(cx, Command::within(command.database, explained)?, command).await
}

/// A driver may put the read preference and the time limit on either command.
async fn plan(cx: &Context, explained: Command<'_>, outer: Command<'_>) -> Result<Document> {
    let mut request = request(cx, explained).await?;
    if outer.fields.get("$readPreference").is_some() {
        request.read_from = outer.read_from()?;
    }
    let mut time_left = TimeLimit::new(outer.time_limit()?.or(explained.time_limit()?));
    time_left.run(queries::explain(cx, request)).await
}

async fn run(cx: &Context, command: Command<'_>) -> Result<Results> {
    Results::open(cx, request(cx, command).await?, command.time_limit()?).await
}

async fn request(cx: &Context, command: Command<'_>) -> Result<Request> {
    let stages = match command.fields.name {
        "find" => pipelines::find(command)?,
        "aggregate" => pipelines::aggregate(command)?,
        "count" => pipelines::count(command)?,
        "distinct" => pipelines::distinct(command)?,
        other => {
            let remedy = "explain a find with the same filter";
            return Err(unsupported(&format!("explaining {other:?}"), remedy));
        }
    };
    let mut request = with_source(cx, command, stages).await?;
    request.variables = command.fields.document("let")?.cloned().unwrap_or_default();
    request.read_from = command.read_from()?;
    if pipelines::ignores_expired(command.fields)? {
        request.on_expired = OnExpired::Ignore;
    }
    Ok(request)
}

/// Most pipelines read a collection, but some bring their own documents or ask about the cluster.
async fn with_source(cx: &Context, command: Command<'_>, mut stages: Vec<Bson>) -> Result<Request> {
    let first = stages.first().and_then(Bson::as_document).filter(|stage| stage.len() == 1);
    let documents = match first.and_then(|stage| stage.iter().next()) {
        Some((name, documents)) if name == "$documents" && command.subject().is_err() => {
            documents.clone()
        }
        Some((name, _)) if name == "$collStats" => {
            pipelines::literal(statistics::stage(cx, command).await?)
        }
        Some((name, _)) if command.fields.name == "aggregate" && command.subject().is_err() => {
            let remedy = "name a collection, or begin with $documents";
            return Err(unsupported(&format!("{name} on a whole database"), remedy));
        }
        _ => {
            let name = command.collection()?;
            return match config::documents(cx, &name).await? {
                Some(all) => pipelines::over(command.database, pipelines::literal(all), stages),
                None => Ok(Request::new(name, stages)),
            };
        }
    };
    stages.remove(0);
    pipelines::over(command.database, documents, stages)
}
