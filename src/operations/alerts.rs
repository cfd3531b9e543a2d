//! Alerts, which find thresholds and silences as readings arrive.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use sonde_ingest::Sources;
use sonde_model::Namespace;
use sonde_query::{Alert, AlertStatus, Environment, PartitionLag, Rule};

use super::{Context, blocking, check_name};
use crate::access::{ALL_DATABASES, Right};
use crate::documents::to_json;
use crate::error::Result;
use crate::v1::{CreateAlertRequest, CreateAlertResponse, DropAlertRequest, ListAlertsResponse};
use crate::webhook;

/// How long `status` and the metrics wait for the evaluators.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn create(cx: &Context, request: CreateAlertRequest) -> Result<CreateAlertResponse> {
    let from = request.from.parse()?;
    cx.rights.allow(Right::Admin, &from)?;
    if let Some(url) = &request.webhook {
        // The server would post to any address that it can reach.
        cx.rights.allow_database(Right::Admin, ALL_DATABASES)?;
        webhook::check(url)?;
    }
    check_name("alert", &request.name)?;
    let rule = Rule::try_from(&request)?;
    if request.dry_run {
        let (episodes, latest) = cx.alerts.dry_run(&from, rule).await?;
        return Ok(CreateAlertResponse {
            episodes,
            latest_json: latest.into_iter().map(|it| to_json(it, false)).collect(),
        });
    }
    cx.alerts.create(&request.name, &from, rule, request.webhook).await?;
    Ok(CreateAlertResponse::default())
}

pub async fn list(cx: &Context) -> Result<ListAlertsResponse> {
    let mut alerts = cx.alerts.status().await?;
    alerts.retain(|status| cx.rights.may_read(&status.alert.from));
    Ok(ListAlertsResponse { alerts: alerts.into_iter().map(Into::into).collect() })
}

pub async fn remove(cx: &Context, request: DropAlertRequest) -> Result<()> {
    let catalog = cx.router.latest_catalog().await?;
    cx.rights.allow(Right::Admin, &Alert::named(&catalog, &request.name)?.from)?;
    Ok(cx.alerts.remove(&request.name).await?)
}

/// `None` if the evaluators do not answer in time.
pub(super) async fn prompt_status(cx: &Context) -> Option<Vec<AlertStatus>> {
    if cx.router.catalog().records::<Alert>().next().is_none() {
        return Some(Vec::new());
    }
    tokio::time::timeout(STATUS_TIMEOUT, cx.alerts.status()).await.ok()?.ok()
}

pub(super) async fn warnings(cx: &Context) -> Vec<String> {
    let Some(alerts) = prompt_status(cx).await else {
        return vec![
            "the alerts do not answer, and may not be evaluated; see `sonde alert list`".into(),
        ];
    };
    let mut warnings = Vec::new();
    for AlertStatus { alert: Alert { name, .. }, last_error, webhook_error, .. } in alerts {
        warnings.extend(
            last_error.map(|why| format!("the alert {name:?} is not being evaluated: {why}")),
        );
        warnings.extend(webhook_error.map(|why| format!("the webhook of the alert {name:?} fails ({why}); its events wait, and are sent again until it takes them")));
    }
    warnings
}

/// Gives the evaluators real webhooks, and the lag of the Kafka sources.
pub struct Network(pub Sources);

impl Environment for Network {
    fn post(&self, url: &str, body: String) -> BoxFuture<'static, Result<(), String>> {
        let url = url.to_owned();
        blocking(move || webhook::post(&url, &body))
            .map(|joined| joined.map_err(|why| why.to_string())?)
            .boxed()
    }

    fn lags(&self, collection: &Namespace) -> BoxFuture<'static, Option<Vec<PartitionLag>>> {
        let (sources, collection) = (self.0.clone(), collection.clone());
        Box::pin(async move {
            let mut lags = Vec::new();
            for source in sources.status_of(&collection).await {
                source.lag?;
                lags.extend(source.partitions.iter().map(|it| PartitionLag {
                    name: format!("{}/{}/{}", source.name, it.topic, it.partition),
                    next: it.next,
                    messages: it.lag.unwrap_or(0),
                }));
            }
            Some(lags)
        })
    }
}
