//! The question and the answer's frames as bytes: each is a header, and then plain BSON.
//!
//! Only headers go through serde, which would take a user's `$date` key for Extended JSON.

use std::time::Duration;

use bson::{Bson, Document, RawDocument, doc};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sonde_cluster::Route;
use sonde_model::{Namespace, TimeRange};

use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::plan::{Subject, Work};
use crate::run::meter::Counts;
use crate::run::shard::Output;
use crate::spill;
use crate::stage::{PartialGroup, Row};

const ROW: u8 = 0;
const GROUP: u8 = 1;
const FRAGMENT: u8 = 2;

/// The [`Work`] follows it.
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub name: Namespace,
    pub subject: Subject,
    pub routes: Vec<Route>,
    /// What is left of the time limit, and the whole of it.
    pub time: Option<(Duration, Duration)>,
    pub is_explained: bool,
    /// It runs on the memory that its query was given, which may hold the last on the node.
    pub is_subquery: bool,
}

/// Any number of [`Output`]s follow it.
#[derive(Default, Serialize, Deserialize)]
pub struct Frame {
    /// Since the frame before.
    pub counts: Option<Counts>,
    pub bytes_spilled: usize,
    pub failure: Option<Error>,
    pub is_last: bool,
}

fn damaged() -> Error {
    Error::internal("a message between nodes is not understood; run one version of Sonde on all")
}

pub fn encode(header: &impl Serialize, body: &[Vec<u8>]) -> Result<Bytes> {
    let mut bytes =
        bson::serialize_to_vec(header).map_err(|why| Error::internal(why.to_string()))?;
    bytes.reserve(body.iter().map(Vec::len).sum());
    body.iter().for_each(|part| bytes.extend_from_slice(part));
    Ok(bytes.into())
}

/// Leaves `bytes` at what follows the header.
pub fn take_header<T: DeserializeOwned>(bytes: &mut Bytes) -> Result<T> {
    bson::deserialize_from_slice(&take_sized(bytes)?).map_err(|_| damaged())
}

/// Takes what begins, as BSON does, with its own length.
fn take_sized(bytes: &mut Bytes) -> Result<Bytes> {
    let len = bytes.first_chunk().map(|len| u32::from_le_bytes(*len) as usize);
    Ok(bytes.split_to(len.filter(|len| (4..=bytes.len()).contains(len)).ok_or_else(damaged)?))
}

fn take_document(bytes: &mut Bytes) -> Result<Document> {
    RawDocument::from_bytes(&take_sized(bytes)?).and_then(Document::try_from).map_err(|_| damaged())
}

pub fn encode_work(work: &Work) -> Result<Vec<u8>> {
    spill::encode(&match work {
        Work::SummaryByDevice(time) => doc! { "first": time.first, "last": time.last },
        Work::Pipeline(stages, variables)
        | Work::WithOrigins(stages, variables)
        | Work::Export(stages, variables) => {
            // A missing value is an empty array.
            let values = variables.constants().map(|(name, value)| {
                (name.to_owned(), Bson::Array(value.iter().cloned().collect()))
            });
            doc! {
                "stages": stages,
                "constants": values.collect::<Document>(),
                "isExport": matches!(work, Work::Export(..)),
                "hasOrigins": matches!(work, Work::WithOrigins(..)),
            }
        }
    })
}

/// The constants are added to `variables`.
pub fn decode_work(mut bytes: Bytes, mut variables: Variables) -> Result<Work> {
    let mut work = take_document(&mut bytes)?;
    if let (Ok(first), Ok(last)) = (work.get_i64("first"), work.get_i64("last")) {
        return Ok(Work::SummaryByDevice(TimeRange { first, last }));
    }
    let (Some(Bson::Array(stages)), Some(Bson::Document(constants))) =
        (work.remove("stages"), work.remove("constants"))
    else {
        return Err(damaged());
    };
    for (name, value) in constants {
        let Bson::Array(mut value) = value else { return Err(damaged()) };
        variables = variables.with_constant(&name, value.pop());
    }
    Ok(match (work.get_bool("isExport"), work.get_bool("hasOrigins")) {
        (Ok(true), _) => Work::Export(stages, variables),
        (_, Ok(true)) => Work::WithOrigins(stages, variables),
        _ => Work::Pipeline(stages, variables),
    })
}

pub fn encode_output(output: Output) -> Result<Vec<u8>> {
    Ok(match output {
        Output::Row(Row { rank, document }) => {
            let len = (rank.len() as u32 + 4).to_le_bytes();
            [&[ROW][..], &len, &rank, &spill::encode(&document)?].concat()
        }
        Output::Group(group) => [&[GROUP][..], &group.encode()?].concat(),
        Output::Fragment(group) => [&[FRAGMENT][..], &group.encode()?].concat(),
    })
}

/// `bytes` must not be empty.
pub fn take_output(bytes: &mut Bytes) -> Result<Output> {
    match bytes.split_to(1)[0] {
        ROW => {
            let rank = take_sized(bytes)?[4..].to_vec();
            Ok(Output::Row(Row { rank, document: take_document(bytes)? }))
        }
        GROUP => Ok(Output::Group(PartialGroup::decode(&take_sized(bytes)?)?)),
        FRAGMENT => Ok(Output::Fragment(PartialGroup::decode(&take_sized(bytes)?)?)),
        _ => Err(damaged()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_cross_with_their_types_and_dollar_keys() {
        let document =
            doc! { "a": { "$date": 5 }, "b": { "$numberLong": "7" }, "c": 1i64, "d": 1.0 };
        let row = Output::Row(Row { rank: vec![0, 1], document: document.clone() });
        let group = PartialGroup { id: document.clone().into(), states: vec![Bson::Int32(1)] };
        let outputs = [row, Output::Group(group.clone()), Output::Fragment(group)];
        let sent = format!("{outputs:?}");
        let mut bytes =
            encode(&Frame::default(), &outputs.map(|it| encode_output(it).unwrap())).unwrap();
        take_header::<Frame>(&mut bytes).unwrap();
        assert_eq!(format!("{:?}", [(); 3].map(|()| take_output(&mut bytes).unwrap())), sent);

        let variables = Variables::default().with_constant("x", Some(Bson::Null));
        let variables =
            variables.with_constant("x", None).with_constant("y", Some((&document).into()));
        let bytes = encode_work(&Work::Pipeline(vec![(&document).into()], variables)).unwrap();
        let Ok(Work::Pipeline(stages, variables)) = decode_work(bytes.into(), Variables::default())
        else {
            panic!("the work is a pipeline");
        };
        assert_eq!(stages, [Bson::from(&document)]);
        assert!(variables.constants().eq([("x", &None), ("y", &Some(document.into()))]));
    }
}
