//! Reads a plain collection.

use bson::Document;
use sonde_cluster::ShardSnapshot;
use sonde_model::{KeyRange, key, value};

use super::stats::{Counter, QueryStats};
use crate::error::{Error, Result};
use crate::expression::Scope;
use crate::plan::IdScan;
use crate::stage::{Row, Rows, StageContext};

/// The matching documents, ranked by `_id`.
pub fn documents<'a>(
    snapshot: &'a ShardSnapshot<'a>,
    ids: &'a IdScan,
    host: &'a dyn StageContext,
    stats: &'a QueryStats,
) -> Result<Rows<'a>> {
    let row = move |stored: Result<Vec<u8>, sonde_engine::Error>| {
        stats.add(Counter::Documents, 1);
        let document = value::parse_document(&stored?)
            .map_err(|why| Error::internal(format!("a stored document is damaged: {why}")))?;
        let rank = |document: &Document| document.get("_id").map(key::of).unwrap_or_default();
        let matches = ids.filter.matches_in(&Scope::cancellable(&document, &|| host.check())?)?;
        Ok(matches.then(|| Row { rank: rank(&document), document }))
    };
    let first_id = |range: &KeyRange| host.check().and_then(|()| Ok(snapshot.first_id(range)?));
    let ranges = ids.ranges(first_id)?;
    let stored = ranges.into_iter().flat_map(move |range| snapshot.documents(&range));
    Ok(Box::new(stored.filter_map(move |stored| row(stored).transpose())))
}
