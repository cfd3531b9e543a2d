//! Reads a plain collection.

use bson::Document;
use sonde_cluster::ShardSnapshot;
use sonde_model::{KeyRange, key, value};

use super::Context;
use crate::error::{Error, Result};
use crate::expression::Scope;
use crate::filter::Filter;
use crate::plan::Ids;
use crate::stage::{Row, Rows};

/// The matching documents, ranked by `_id`.
pub fn rows<'a>(
    snapshot: &'a ShardSnapshot<'a>,
    ids: &Ids,
    filter: &'a Filter,
    context: &'a Context,
) -> Result<Rows<'a>> {
    let row = move |stored: Result<Vec<u8>, sonde_engine::Error>| {
        context.meter.documents.add(1);
        let document = value::parse_document(&stored?)
            .map_err(|why| Error::internal(format!("a stored document is damaged: {why}")))?;
        let rank = |document: &Document| document.get("_id").map(key::of).unwrap_or_default();
        let matches = filter.matches_in(&Scope::cancellable(&document, &|| context.check())?)?;
        Ok(matches.then(|| Row { rank: rank(&document), document }))
    };
    let first_id = |range: &KeyRange| context.check().and_then(|()| Ok(snapshot.first_id(range)?));
    let ranges = ids.ranges(filter, first_id)?;
    let stored = ranges.into_iter().flat_map(move |range| snapshot.documents(&range));
    Ok(Box::new(stored.filter_map(move |stored| row(stored).transpose())))
}
