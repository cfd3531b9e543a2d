//! Updates and deletes, in a collection of either kind.

use sonde_model::Namespace;
use sonde_query::{Edit, Edited};

use super::Context;
use crate::access::Right;
use crate::error::Result;

/// Each document or reading changes atomically. Only an upsert creates a missing collection.
pub async fn edit(cx: &Context, name: &Namespace, edit: Edit) -> Result<Edited> {
    cx.rights.allow(Right::Write, name)?;
    Ok(cx.queries.edit(&cx.router, name, edit).await?)
}

/// The outcome of each edit that was tried. Many share one commit.
pub async fn edit_all(
    cx: &Context,
    name: &Namespace,
    edits: Vec<Edit>,
    ordered: bool,
) -> Vec<Result<Edited>> {
    if let Err(refusal) = cx.rights.allow(Right::Write, name) {
        return vec![Err(refusal); edits.len()];
    }
    let outcomes = cx.queries.edit_all(&cx.router, name, edits, ordered).await;
    outcomes.into_iter().map(|outcome| Ok(outcome?)).collect()
}
