//! Kafka sources.

use sonde_ingest::{Source, SourceSettings, Sources, TopicOffset};

use super::{Context, check_name, collections};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    AddSourceRequest, AddSourceResponse, ListSourcesResponse, PauseSourceRequest,
    RemoveSourceRequest, ResumeSourceRequest, SkipBatchRequest, SkipBatchResponse,
};

pub async fn add(cx: &Context, request: AddSourceRequest) -> Result<AddSourceResponse> {
    // A refused source should leave no collection behind, so what can be checked comes first.
    let settings = SourceSettings::try_from(&request)?;
    let into = request.collection.parse()?;
    let name = &request.name;
    check_name("source", name)?;
    settings.check()?;
    if cx.router.latest_catalog().await?.record::<Source>(name).is_some() {
        refuse!(
            Kind::AlreadyExists,
            "source {name:?} exists; remove it first, or choose another name"
        );
    }
    cx.sources.check_group(&settings)?;
    let settings = Sources::fix_start(settings).await?;
    let collection = collections::ensure(cx, &into, &request.options.unwrap_or_default()).await?;
    Source::add(&cx.router, name, &into, settings.to_document()).await?;
    Ok(AddSourceResponse { collection: Some(collection.as_ref().into()) })
}

pub async fn list(cx: &Context) -> Result<ListSourcesResponse> {
    let mut sources = cx.sources.status().await;
    sources.retain(|source| cx.rights.may_read(&source.collection));
    Ok(ListSourcesResponse { sources: sources.into_iter().map(Into::into).collect() })
}

pub async fn pause(cx: &Context, request: PauseSourceRequest) -> Result<()> {
    Ok(cx.sources.pause(&request.name).await?)
}

pub async fn resume(cx: &Context, request: ResumeSourceRequest) -> Result<()> {
    Ok(cx.sources.resume(&request.name).await?)
}

pub async fn skip(cx: &Context, request: SkipBatchRequest) -> Result<SkipBatchResponse> {
    let SkipBatchRequest { source, topic, partition, offset } = request;
    let at = TopicOffset { topic, partition, offset };
    Ok(SkipBatchResponse { resumed_at: cx.sources.skip(&source, at).await? })
}

pub async fn remove(cx: &Context, request: RemoveSourceRequest) -> Result<()> {
    Ok(cx.sources.remove(&request.name).await?)
}
