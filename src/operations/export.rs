//! A collection as lines of Extended JSON that import back unchanged.

use bson::{Bson, Document};
use sonde_model::value;
use sonde_query::Cursor;

use super::{Context, blocking};
use crate::documents::{json_object, to_exact_json, to_json};
use crate::error::Result;
use crate::v1::ExportRequest;

pub struct Export {
    cursor: Cursor,
    /// `None` for a plain collection.
    time_field: Option<String>,
    is_canonical: bool,
}

pub async fn open(cx: &Context, request: ExportRequest) -> Result<Export> {
    let filter = json_object("the filter", &request.filter_json, r#"{"deviceId": "a"}"#)?;
    let name = &request.collection.parse()?;
    let time_field = cx.collection(name).await?.spec.as_ref().map(|it| it.time_field.clone());
    let cursor = cx.queries.export(name.clone(), filter).await?;
    Ok(Export { cursor, time_field, is_canonical: request.canonical })
}

impl Export {
    pub async fn next_lines(&mut self) -> Result<Option<Vec<String>>> {
        let Some(documents) = self.cursor.next_batch().await? else { return Ok(None) };
        let (time_field, is_canonical) = (self.time_field.clone(), self.is_canonical);
        let line = move |document| line(document, time_field.as_deref(), is_canonical);
        blocking(|| documents.into_iter().map(line).collect()).await.map(Some)
    }
}

fn line(mut document: Document, time_field: Option<&str>, is_canonical: bool) -> String {
    if let Some(time) = time_field.and_then(|field| value::at_mut(&mut document, field))
        && let Some(Ok(exact)) = time.as_i64().map(|it| jiff::Timestamp::from_nanosecond(it.into()))
    {
        // Text is the only spelling of a date that can hold nanoseconds.
        *time = bson::bson!({ "$date": exact.to_string() });
    }
    if is_canonical { to_json(document, true) } else { to_exact_json(Bson::Document(document)) }
}
