//! `sonde.v1.Query`.

use bson::Document;
use bytes::Bytes;
use sonde_query::ResultRow;
use tonic::{Request, Response, Status};

use super::receiving::LatestMessage;
use super::{Replies, Reply, ReplySender, Service, deadline, send};
use crate::documents::to_json;
use crate::error::{Error, Kind, Result};
use crate::operations::{export, queries, sql};
use crate::v1::explain_response::Plan;
use crate::v1::query_server::Query;
use crate::v1::{
    AggregateRequest, AggregateResponse, Encoding, ExplainResponse, ExportRequest, SqlRequest,
};

/// Well under the 4 MiB that clients accept by default.
const MESSAGE_BYTES: usize = 1 << 20;
/// A field's tag and length.
const FRAMING_BYTES: usize = 5;

#[tonic::async_trait]
impl Query for Service {
    type AggregateStream = Replies<AggregateResponse>;

    async fn aggregate(&self, request: Request<AggregateRequest>) -> Reply<Self::AggregateStream> {
        let memory = LatestMessage::of(&request).take();
        let (request, encoding) = memory.parse(|| parse(request)).await??;
        let cx = self.cx.clone();
        self.stream(|sender| async move {
            let mut cursor = queries::aggregate(&cx, request).await?;
            let mut memory = Some(memory);
            while let Some(batch) = cursor.next_rows().await? {
                // The reservation covered the parsed pipeline while the query waited for admission.
                drop(memory.take());
                let encode = |found| match found {
                    ResultRow::Document(document) => encode(document, encoding),
                    ResultRow::Encoded(bytes) => Ok(Encoded::Bson(bytes.into())),
                };
                send_all(&sender, batch.into_iter().map(encode)).await?;
            }
            Ok(())
        })
    }

    type ExportStream = Replies<AggregateResponse>;

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        let mut export = export::open(&self.context(&request), request.into_inner()).await?;
        self.stream(|sender| async move {
            while let Some(lines) = export.next_lines().await? {
                send_all(&sender, lines.into_iter().map(|line| Ok(Encoded::Json(line)))).await?;
            }
            Ok(())
        })
    }

    async fn explain(&self, request: Request<AggregateRequest>) -> Reply<ExplainResponse> {
        let memory = LatestMessage::of(&request).take();
        let (request, encoding) = memory.parse(|| parse(request)).await??;
        explained(queries::explain(&self.cx, request).await?, encoding)
    }

    type SqlStream = Replies<AggregateResponse>;

    async fn sql(&self, request: Request<SqlRequest>) -> Reply<Self::SqlStream> {
        let (cx, encoding) = (self.context(&request), parse_encoding(request.get_ref().encoding)?);
        let mut cursor = sql::run_request(&cx, request.into_inner()).await.map_err(Error::from)?;
        self.stream(|sender| async move {
            send(
                &sender,
                AggregateResponse {
                    columns: cursor.field_names(),
                    column_types: cursor.type_names(),
                    ..Default::default()
                },
            )
            .await?;
            while let Some(batch) = cursor.next_documents().await.map_err(Error::from)? {
                send_all(&sender, batch.into_iter().map(|row| encode(row, encoding))).await?;
            }
            Ok(())
        })
    }

    async fn explain_sql(&self, request: Request<SqlRequest>) -> Reply<ExplainResponse> {
        let (cx, encoding) = (self.context(&request), parse_encoding(request.get_ref().encoding)?);
        explained(sql::explain(&cx, request.into_inner()).await.map_err(Error::from)?, encoding)
    }
}

fn explained(plan: Document, encoding: Encoding) -> Reply<ExplainResponse> {
    let plan = match encode(plan, encoding)? {
        Encoded::Json(text) => Plan::PlanJson(text),
        Encoded::Bson(bytes) => Plan::PlanBson(bytes),
    };
    Ok(Response::new(ExplainResponse { plan: Some(plan) }))
}

async fn send_all(
    sender: &ReplySender<AggregateResponse>,
    documents: impl Iterator<Item = Result<Encoded>>,
) -> std::result::Result<(), Status> {
    let (mut message, mut bytes) = (AggregateResponse::default(), 0);
    for encoded in documents {
        let encoded = encoded?;
        if bytes > 0 && bytes + encoded.len() > MESSAGE_BYTES {
            send(sender, std::mem::take(&mut message)).await?;
            bytes = 0;
        }
        bytes += encoded.len() + FRAMING_BYTES;
        match encoded {
            Encoded::Json(text) => message.documents_json.push(text),
            Encoded::Bson(bytes) => message.documents_bson.push(bytes),
        }
    }
    if bytes > 0 { send(sender, message).await } else { Ok(()) }
}

fn parse(request: Request<AggregateRequest>) -> Result<(sonde_query::Request, Encoding)> {
    let deadline = deadline::of(&request);
    let encoding = parse_encoding(request.get_ref().encoding)?;
    let mut query = sonde_query::Request::try_from(request.into_inner())?;
    query.deadline = deadline;
    Ok((query, encoding))
}

fn parse_encoding(number: i32) -> Result<Encoding> {
    Encoding::try_from(number).map_err(|_| {
        Kind::Invalid.error("the encoding is unknown; use RELAXED_JSON, CANONICAL_JSON or BSON")
    })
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
