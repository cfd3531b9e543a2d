//! `Update` and `Delete` of `sonde.v1.Ingest`.

use sonde_query::{Edit, Edited};

use crate::documents::json_object;
use crate::error::{Kind, Result, refuse};
use crate::operations::{Context, RequestMemory, edits};
use crate::v1::{DeleteRequest, EditResponse, UpdateRequest};

const FILTER: &str = r#"{"deviceId": "a"}"#;
const UPDATE: &str = r#"{"$inc": {"temperature": -2}}"#;

pub async fn update(
    cx: &Context,
    request: UpdateRequest,
    memory: RequestMemory,
) -> Result<EditResponse> {
    let UpdateRequest { collection, filter_json, update_json, dry_run, .. } = request;
    let parse = move || -> Result<Edit> {
        sonde_query::Request::check_text(&update_json)?;
        let update = sonde_ingest::parse_json(&update_json).map_err(|why| {
            Kind::Invalid.error(format!("cannot read the update: {why}; write it like {UPDATE}"))
        })?;
        Ok(Edit { update: Some(update), is_dry_run: dry_run, ..matching(&filter_json)? })
    };
    run(cx, &collection, memory.parse(parse).await??).await
}

pub async fn delete(
    cx: &Context,
    request: DeleteRequest,
    memory: RequestMemory,
) -> Result<EditResponse> {
    let DeleteRequest { collection, filter_json, dry_run, .. } = request;
    let edit = memory.parse(move || matching(&filter_json)).await??;
    run(cx, &collection, Edit { is_dry_run: dry_run, ..edit }).await
}

fn matching(filter: &str) -> Result<Edit> {
    // A field that was left out, or a shell's unset variable, must not match everything.
    if filter.trim().is_empty() {
        refuse!(
            Kind::Invalid,
            "the filter is empty; write it like {FILTER}, or {{}} for everything"
        );
    }
    Ok(Edit { filter: json_object("the filter", filter, FILTER)?, multi: true, ..Edit::default() })
}

async fn run(cx: &Context, collection: &str, edit: Edit) -> Result<EditResponse> {
    let name = collection.parse()?;
    let plain = cx.collection(&name).await?.spec.is_none();
    let Edited { matched, modified, .. } = edits::edit(cx, &name, edit).await?;
    Ok(EditResponse { matched, modified, plain })
}
