//! `Admin`'s methods for dead letters.

use bson::{Bson, Document};
use sonde_ingest::{LetterCap, Reason, ReplayOptions, parse_json};
use tonic::{Request, Response};

use super::messages::namespace;
use super::{Reply, Service};
use crate::documents::to_json;
use crate::operations::{Kind, Replayed, Result};
use crate::v1::{
    CapDeadLettersRequest, CapDeadLettersResponse, DeadLetterReason, ReplayDeadLettersRequest,
    ReplayDeadLettersResponse,
};

pub(super) async fn replay(
    service: &Service,
    request: Request<ReplayDeadLettersRequest>,
) -> Reply<ReplayDeadLettersResponse> {
    let (operations, request) = (service.operations(&request), request.into_inner());
    let (name, filter) = (namespace(&request.collection)?, filter(&request.filter_json)?);
    let time_unit = request.time_unit.map(|unit| unit.parse()).transpose();
    let options = ReplayOptions {
        device_fields: request.device_fields,
        time_field: request.time_field,
        timezone: request.timezone,
        time_unit: time_unit.map_err(|why: String| Kind::Invalid.error(why))?,
        unwind: request.unwind,
        keeps_id: request.keep_id,
        is_partial: request.partial,
    };
    let Replayed { report, preview } =
        operations.replay(&name, filter, options, request.dry_run).await?;
    let reason = |Reason { example, letters }| DeadLetterReason { reason: example, letters };
    Ok(Response::new(ReplayDeadLettersResponse {
        replayed: report.replayed,
        stored: report.stored,
        kept: report.kept.ranked().into_iter().map(reason).collect(),
        orphaned_topics: report.orphaned_topics.into_iter().collect(),
        preview_json: preview.into_iter().map(|row| to_json(row, true)).collect(),
    }))
}

pub(super) async fn cap(
    service: &Service,
    request: Request<CapDeadLettersRequest>,
) -> Reply<CapDeadLettersResponse> {
    let CapDeadLettersRequest { collection, max_bytes, drop_oldest } = request.get_ref();
    let (operations, name) = (service.operations(&request), namespace(collection)?);
    let LetterCap { max_bytes, drops_oldest, dropped } =
        operations.letter_cap(&name, *max_bytes, *drop_oldest).await?;
    Ok(Response::new(CapDeadLettersResponse { max_bytes, dropped, drop_oldest: drops_oldest }))
}

fn filter(text: &str) -> Result<Document> {
    match text {
        "" => Ok(Document::new()),
        _ if let Ok(Bson::Document(filter)) = parse_json(text) => Ok(filter),
        _ => Err(Kind::Invalid
            .error(r#"the filter is not a JSON object; write it like {"partition": 0}"#)),
    }
}
