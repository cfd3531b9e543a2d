//! The request and the frames of a call.
//!
//! Users' documents are packed as plain BSON, since serde would take a `$date` key for Extended
//! JSON.

use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, doc};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_cluster::Route;
use sonde_cluster::rpc::Method;

use crate::error::{Error, Result};
use crate::plan::{CollectionInfo, Query, Routing};
use crate::run::output::ShardOutput;
use crate::scan::StatsDelta;
use crate::spill;
use crate::stage::{PartialGroup, Row};

const ROW: u8 = 0;
const GROUP: u8 = 1;
const SPLIT_GROUP: u8 = 2;

#[derive(Serialize, Deserialize)]
pub struct RunShardPart {
    pub query: Arc<Query>,
    /// The query's stages and variables.
    pub pipeline: Bytes,
    pub collection: CollectionInfo,
    pub routing: Routing,
    pub routes: Vec<Route>,
    /// What is left of the time limit, and the whole of it.
    pub time: Option<(Duration, Duration)>,
    pub is_explained: bool,
    /// It runs on the memory that its outer query was given, which may be the last on the node.
    pub is_nested: bool,
}

impl Method for RunShardPart {
    const NAME: &str = "shard-part";
    type Response = Result<Frame>;
}

#[derive(Default, Serialize, Deserialize)]
pub struct Frame {
    /// Any number of [`ShardOutput`]s, end to end.
    pub outputs: Bytes,
    pub stats: StatsDelta,
    pub bytes_spilled: usize,
    pub is_last: bool,
}

fn damaged() -> Error {
    Error::internal("a message between nodes is not understood; run one version of Sonde on all")
}

pub fn encode_pipeline(query: &Query) -> Result<Bytes> {
    // Each value is in an array, which is empty if the value is missing.
    let constants = query.variables.constants();
    let constants =
        constants.map(|(name, value)| (name.to_owned(), Bson::from_iter(value.clone())));
    let pipeline = doc! { "stages": &query.stages, "constants": Document::from_iter(constants) };
    spill::encode(&pipeline).map(Bytes::from)
}

/// Gives `query` its stages and variables.
pub fn decode_pipeline(bytes: &[u8], mut query: Query) -> Result<Query> {
    let mut pipeline = spill::decode(bytes).map_err(|_| damaged())?;
    query.stages = std::mem::take(pipeline.get_array_mut("stages").map_err(|_| damaged())?);
    for (name, value) in pipeline.get_document_mut("constants").map_err(|_| damaged())?.iter_mut() {
        let value = value.as_array_mut().ok_or_else(damaged)?.pop();
        query.variables = query.variables.with_constant(name, value);
    }
    Ok(query)
}

pub fn encode_output(output: ShardOutput) -> Result<Vec<u8>> {
    Ok(match output {
        ShardOutput::Row(Row { rank, document }) => {
            let len = (rank.len() as u32 + 4).to_le_bytes();
            [&[ROW][..], &len, &rank, &spill::encode(&document)?].concat()
        }
        ShardOutput::Encoded { .. } => {
            return Err(Error::internal("an encoded row cannot go to another node"));
        }
        ShardOutput::Group(group) => [&[GROUP][..], &group.encode()?].concat(),
        ShardOutput::SplitGroup(group) => [&[SPLIT_GROUP][..], &group.encode()?].concat(),
    })
}

/// `bytes` must not be empty.
pub fn take_output(bytes: &mut Bytes) -> Result<ShardOutput> {
    match bytes.split_to(1)[0] {
        ROW => {
            let rank = take_sized(bytes)?[4..].to_vec();
            let document = spill::decode(&take_sized(bytes)?).map_err(|_| damaged())?;
            Ok(ShardOutput::Row(Row { rank, document }))
        }
        GROUP => PartialGroup::decode(&take_sized(bytes)?).map(ShardOutput::Group),
        SPLIT_GROUP => PartialGroup::decode(&take_sized(bytes)?).map(ShardOutput::SplitGroup),
        _ => Err(damaged()),
    }
}

/// Takes a value that begins, as BSON does, with its own length.
fn take_sized(bytes: &mut Bytes) -> Result<Bytes> {
    let len = bytes.first_chunk().map(|len| u32::from_le_bytes(*len) as usize);
    Ok(bytes.split_to(len.filter(|len| (4..=bytes.len()).contains(len)).ok_or_else(damaged)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::expression::Variables;

    #[test]
    fn documents_cross_with_their_types_and_dollar_keys() {
        let document =
            doc! { "a": { "$date": 5 }, "b": { "$numberLong": "7" }, "c": 1i64, "d": 1.0 };
        let row = ShardOutput::Row(Row { rank: vec![0, 1], document: document.clone() });
        let group = PartialGroup { id: document.clone().into(), states: vec![Bson::Int32(1)] };
        let outputs = [row, ShardOutput::Group(group.clone()), ShardOutput::SplitGroup(group)];
        let sent = format!("{outputs:?}");
        let mut bytes = Bytes::from(outputs.map(|it| encode_output(it).unwrap()).concat());
        assert_eq!(format!("{:?}", [(); 3].map(|()| take_output(&mut bytes).unwrap())), sent);

        let variables = Variables::default().with_constant("x", Some(Bson::Null));
        let variables =
            variables.with_constant("x", None).with_constant("y", Some((&document).into()));
        let bytes = encode_pipeline(&Query::new(vec![(&document).into()], variables)).unwrap();
        let query = decode_pipeline(&bytes, Query::default()).unwrap();
        assert_eq!(query.stages, [Bson::from(&document)]);
        assert!(query.variables.constants().eq([("x", &None), ("y", &Some(document.into()))]));
    }
}
