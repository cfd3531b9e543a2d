//! Kafka and MQTT sources.

use std::sync::Arc;

use sonde_cluster::{Collection, admin};
use sonde_ingest::{Source, SourceSettings, Sources, TopicOffset};

use super::{Context, blocking, check_name, collections};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    AddSourceRequest, AddSourceResponse, ListSourcesResponse, PauseSourceRequest,
    RemoveSourceRequest, ResumeSourceRequest, SetSourceRequest, SkipBatchRequest,
    SkipBatchResponse,
};

pub async fn add(cx: &Context, request: AddSourceRequest) -> Result<AddSourceResponse> {
    // A refused source should leave no collection behind, so what can be checked comes first.
    let settings = SourceSettings::try_from(&request)?;
    let into = request.collection.parse()?;
    let name = &request.name;
    check_name("source", name)?;
    let settings = blocking(move || settings.check().map(|()| settings)).await??;
    let before = cx.router.latest_catalog().await?;
    if before.record::<Source>(name).is_some() {
        refuse!(
            Kind::AlreadyExists,
            "source {name:?} exists; remove it first, or choose another name"
        );
    }
    cx.sources.check_group(&settings)?;
    let settings = Sources::fix_start(settings).await?;
    let collection = collections::ensure(cx, &into, &request.options.unwrap_or_default()).await?;
    Source::add(&cx.router, name, &into, settings.to_document()).await?;
    if settings.is_mqtt()
        && let Err(why) = cx.sources.await_subscription(name).await
    {
        cx.sources.remove(name).await?;
        let is_unwritten = |it: &Arc<Collection>| it.spec.is_some() && it.chunks.is_none();
        if before.collection(&into).is_none()
            && cx.router.latest_catalog().await?.collection(&into).is_some_and(is_unwritten)
        {
            admin::drop_collection(&cx.router, &into).await?;
        }
        return Err(why.into());
    }
    Ok(AddSourceResponse { collection: Some(collection.as_ref().into()) })
}

pub async fn set(cx: &Context, request: SetSourceRequest) -> Result<()> {
    let SetSourceRequest { name, pipeline_json, proto, proto_message } = request;
    let change = |settings: &mut SourceSettings| {
        settings.pipeline = pipeline_json.or(settings.pipeline.take());
        settings.proto = proto.as_deref().map(Vec::from).or(settings.proto.take());
        settings.proto_message = proto_message.or(settings.proto_message.take());
    };
    Ok(cx.sources.change(&name, change).await?)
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
