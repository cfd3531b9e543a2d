//! `Update` and `Delete` of `sonde.v1.Ingest`.

use sonde_query::{Edit, Edited};

use super::messages::namespace;
use super::query::parse_object;
use crate::operations::{Kind, Operations, Received, Result};
use crate::v1::{DeleteRequest, EditResponse, UpdateRequest};

const FILTER: &str = r#"{"deviceId": "a"}"#;
const UPDATE: &str = r#"{"$inc": {"temperature": -2}}"#;

pub async fn update(
    operations: &Operations,
    request: UpdateRequest,
    received: Received,
) -> Result<EditResponse> {
    let UpdateRequest { collection, filter_json, update_json, dry_run, .. } = request;
    let parse = move || -> Result<Edit> {
        sonde_query::Request::check_text(&update_json)?;
        let update = sonde_ingest::parse_json(&update_json).map_err(|why| {
            Kind::Invalid.error(format!("cannot read the update: {why}; write it like {UPDATE}"))
        })?;
        Ok(Edit { update: Some(update), is_dry_run: dry_run, ..matching(&filter_json)? })
    };
    run(operations, &collection, received.parse(parse).await??).await
}

pub async fn delete(
    operations: &Operations,
    request: DeleteRequest,
    received: Received,
) -> Result<EditResponse> {
    let DeleteRequest { collection, filter_json, dry_run, .. } = request;
    let edit = received.parse(move || matching(&filter_json)).await??;
    run(operations, &collection, Edit { is_dry_run: dry_run, ..edit }).await
}

fn matching(filter: &str) -> Result<Edit> {
    // A field that was left out, or a shell's unset variable, must not match everything.
    if filter.trim().is_empty() {
        let message =
            format!("the filter is empty; write it like {FILTER}, or {{}} for everything");
        return Err(Kind::Invalid.error(message));
    }
    Ok(Edit { filter: parse_object("the filter", filter, FILTER)?, multi: true, ..Edit::default() })
}

async fn run(operations: &Operations, collection: &str, edit: Edit) -> Result<EditResponse> {
    let name = namespace(collection)?;
    let plain = operations.collection(&name).await?.spec.is_none();
    let Edited { matched, modified, .. } = operations.edit(&name, edit).await?;
    Ok(EditResponse { matched, modified, plain })
}
