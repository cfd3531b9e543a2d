//! `sonde.v1.Query`.

use std::time::Duration;

use bson::{Bson, Document};
use bytes::Bytes;
use sonde_query::ResultRow;
use tonic::{Request, Response, Status};

use super::messages::namespace;
use super::receiving::LatestMessage;
use super::{Outbox, Replies, Reply, Service, deadline, send};
use crate::documents::{from_bson, to_json};
use crate::operations::{Error, Kind, Result};
use crate::v1::aggregate_request::Pipeline;
use crate::v1::explain_response::Plan;
use crate::v1::query_server::Query;
use crate::v1::{
    AggregateRequest, AggregateResponse, Encoding, ExplainResponse, ExportRequest, ReadFrom,
};

/// Well under the 4 MiB that clients accept by default.
const MESSAGE_BYTES: usize = 1 << 20;
/// A field's tag and length.
const FRAMING_BYTES: usize = 5;
const EXAMPLE: &str = r#"[{"$match": {"deviceId": "a"}}, {"$count": "n"}]"#;

#[tonic::async_trait]
impl Query for Service {
    type AggregateStream = Replies<AggregateResponse>;

    async fn aggregate(&self, request: Request<AggregateRequest>) -> Reply<Self::AggregateStream> {
        let received = LatestMessage::of(&request).take();
        let (request, encoding) = received.parse(|| parse(request)).await??;
        let operations = self.operations.clone();
        self.stream(|outbox| async move {
            let mut cursor = operations.aggregate(request).await?;
            let mut received = Some(received);
            while let Some(batch) = cursor.next_rows().await.map_err(Error::from)? {
                // It stands for the parsed pipeline while the query may be waiting for its turn.
                drop(received.take());
                let encode = |found| match found {
                    ResultRow::Document(document) => encode(document, encoding),
                    ResultRow::Encoded(bytes) => Ok(Encoded::Bson(bytes.into())),
                };
                send_all(&outbox, batch.into_iter().map(encode)).await?;
            }
            Ok(())
        })
    }

    type ExportStream = Replies<AggregateResponse>;

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        let operations = self.operations(&request);
        let ExportRequest { collection, filter_json, canonical } = request.into_inner();
        let filter = parse_object("the filter", &filter_json, r#"{"deviceId": "a"}"#)?;
        let mut export = operations.export(&namespace(&collection)?, filter, canonical).await?;
        self.stream(|outbox| async move {
            while let Some(lines) = export.next_lines().await? {
                send_all(&outbox, lines.into_iter().map(|line| Ok(Encoded::Json(line)))).await?;
            }
            Ok(())
        })
    }

    async fn explain(&self, request: Request<AggregateRequest>) -> Reply<ExplainResponse> {
        let received = LatestMessage::of(&request).take();
        let (request, encoding) = received.parse(|| parse(request)).await??;
        let plan = match encode(self.operations.explain(request).await?, encoding)? {
            Encoded::Json(text) => Plan::PlanJson(text),
            Encoded::Bson(bytes) => Plan::PlanBson(bytes),
        };
        Ok(Response::new(ExplainResponse { plan: Some(plan) }))
    }
}

async fn send_all(
    outbox: &Outbox<AggregateResponse>,
    documents: impl Iterator<Item = Result<Encoded>>,
) -> std::result::Result<(), Status> {
    let (mut message, mut bytes) = (AggregateResponse::default(), 0);
    for encoded in documents {
        let encoded = encoded?;
        if bytes > 0 && bytes + encoded.len() > MESSAGE_BYTES {
            send(outbox, std::mem::take(&mut message)).await?;
            bytes = 0;
        }
        bytes += encoded.len() + FRAMING_BYTES;
        match encoded {
            Encoded::Json(text) => message.documents_json.push(text),
            Encoded::Bson(bytes) => message.documents_bson.push(bytes),
        }
    }
    if bytes > 0 { send(outbox, message).await } else { Ok(()) }
}

fn refuse(why: String) -> Error {
    Kind::Invalid.error(format!("{why}; write it like {EXAMPLE}"))
}

pub(super) fn parse_pipeline(text: &str) -> Result<Vec<Bson>> {
    sonde_query::Request::check_text(text)?;
    match sonde_ingest::parse_json(text) {
        Ok(Bson::Array(stages)) => Ok(stages),
        Ok(_) => Err(refuse("the pipeline must be an array of stages".into())),
        Err(error) => Err(refuse(format!("cannot read the pipeline: {error}"))),
    }
}

/// Empty text is an empty object.
pub(super) fn parse_object(what: &str, text: &str, example: &str) -> Result<Document> {
    sonde_query::Request::check_text(text)?;
    let why = match sonde_ingest::parse_json(if text.is_empty() { "{}" } else { text }) {
        Ok(Bson::Document(object)) => return Ok(object),
        Ok(_) => "it is not an object".into(),
        Err(error) => error.to_string(),
    };
    Err(Kind::Invalid.error(format!("cannot read {what}: {why}; write it like {example}")))
}

fn parse(request: Request<AggregateRequest>) -> Result<(sonde_query::Request, Encoding)> {
    let (deadline, request) = (deadline::of(&request), request.into_inner());
    let encoding = Encoding::try_from(request.encoding).map_err(|_| {
        Kind::Invalid.error("the encoding is unknown; use RELAXED_JSON, CANONICAL_JSON or BSON")
    })?;
    let stages = match request.pipeline {
        Some(Pipeline::PipelineJson(text)) => parse_pipeline(&text)?,
        Some(Pipeline::PipelineBson(bytes)) => {
            let stages = from_bson(&bytes).map_err(|why| {
                let remedy = "send the stages as BSON documents, one after another";
                Kind::Invalid.error(format!("cannot read the pipeline: {why}; {remedy}"))
            })?;
            stages.into_iter().map(Bson::Document).collect()
        }
        None => return Err(refuse("the request has no pipeline_json".into())),
    };
    let mut query = sonde_query::Request::new(request.collection.parse()?, stages);
    query.variables = parse_object("let", &request.let_json, r#"{"limit": 60}"#)?;
    query.timeout = Some(Duration::from_millis(request.timeout_millis)).filter(|t| !t.is_zero());
    query.deadline = deadline;
    query.snaps = request.snap;
    if request.ignore_expired {
        query.on_expired = sonde_query::OnExpired::Ignore;
    }
    query.encodes = encoding == Encoding::Bson;
    query.read_from = match ReadFrom::try_from(request.read) {
        Ok(ReadFrom::Secondary) => sonde_cluster::ReadFrom::Secondary,
        Ok(_) => sonde_cluster::ReadFrom::Primary,
        Err(_) => return Err(Kind::Invalid.error("read is unknown; use PRIMARY or SECONDARY")),
    };
    Ok((query, encoding))
}

enum Encoded {
    Json(String),
    Bson(Bytes),
}

impl Encoded {
    fn len(&self) -> usize {
        match self {
            Self::Json(text) => text.len(),
            Self::Bson(bytes) => bytes.len(),
        }
    }
}

fn encode(document: Document, encoding: Encoding) -> Result<Encoded> {
    Ok(match encoding {
        Encoding::Unspecified | Encoding::RelaxedJson => Encoded::Json(to_json(document, false)),
        Encoding::CanonicalJson => Encoded::Json(to_json(document, true)),
        Encoding::Bson => {
            let unfit = |error| Kind::Invalid.error(format!("a result is not valid BSON: {error}"));
            Encoded::Bson(document.to_vec().map_err(unfit)?.into())
        }
    })
}
