//! A MongoDB collection, through the official driver. No message here holds the URI.

use std::cell::Cell;
use std::time::Duration;

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use futures::TryStreamExt;
use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ConnectionString};
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use mongodb::{Client, Collection, Database};
use tokio::time::Instant;

use super::error::{Error, Result, retry};
use super::partition::{self, KeyIndex, Plan, PlanOptions};
use super::range::Range;

/// How long one try waits for a server, unless the URI says.
const SERVER_SELECTION_TIMEOUT: Duration = Duration::from_secs(10);
const COUNT_TIMEOUT: Duration = Duration::from_secs(60);
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(600);
/// Large enough to spread the cost of a durable write. The server also stops at 16 MiB.
const BATCH_DOCUMENTS: u32 = 50_000;
/// The most that a bucket of a time-series collection holds by default.
const BUCKET_READINGS: u64 = 1000;
/// Options of other drivers that this one refuses. None changes what is read, or who may read it.
const IGNORED_OPTIONS: [&str; 11] = [
    "compressors",
    "zlibCompressionLevel",
    "socketTimeoutMS",
    "timeoutMS",
    "waitQueueTimeoutMS",
    "waitQueueMultiple",
    "maxLifeTimeMS",
    "serverSelectionTryOnce",
    "socketCheckIntervalMS",
    "tlsDisableOCSPEndpointCheck",
    "connect",
];
/// BadValue, FailedToParse, Unauthorized, TypeMismatch, AuthenticationFailed, NamespaceNotFound and
/// InvalidPipelineOperator.
const PERMANENT_CODES: [i32; 7] = [2, 9, 13, 14, 18, 26, 168];

pub struct Source {
    database: Database,
    collection: Collection<Document>,
    pub(super) name: String,
    /// Tells it from a namesake on another server, and from one made again.
    pub(super) uuid: Option<Bson>,
    pub(super) filter: Document,
    /// The field that it is sliced by: `_id`, or a time-series collection's time.
    pub(super) key: String,
    pub(super) is_time_series: bool,
    pub(super) meta_field: Option<String>,
    /// The collection's options, as `listCollections` gives them.
    pub(super) options: Document,
    /// Documents a second, over all cursors.
    rate: Option<u32>,
    next_read: Cell<Instant>,
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        let message = format!("MongoDB: {}", error.kind);
        match &*error.kind {
            ErrorKind::Command(failure) if !PERMANENT_CODES.contains(&failure.code) => {
                Self::Transient(message)
            }
            ErrorKind::Io(_)
            | ErrorKind::ConnectionPoolCleared { .. }
            | ErrorKind::ServerSelection { .. } => Self::Transient(message),
            _ => Self::Permanent(message),
        }
    }
}

impl Source {
    pub async fn open(uri: &str, name: &str, filter: Document, rate: Option<u32>) -> Result<Self> {
        let Some((database, collection)) = name.split_once('.') else {
            return Err(Error::Permanent(format!(
                "write --from like plant.readings, not {name:?}"
            )));
        };
        let database = connect(uri).await?.database(database);
        let list = doc! { "listCollections": 1, "filter": { "name": collection } };
        let listed = database.run_command(list).await.map_err(|error| {
            Error::Permanent(format!(
                "cannot open {name}: {}; check the URI, and that the server is running",
                Error::from(error)
            ))
        })?;
        let found = listed.get_document("cursor")?.get_array("firstBatch")?.first();
        let Some(found) = found.and_then(Bson::as_document) else {
            return Err(Error::Permanent(format!(
                "the source has no collection {name}; check --from"
            )));
        };
        if found.get_str("type").is_ok_and(|it| it == "view") {
            return Err(Error::Permanent(format!(
                "{name} is a view, which has no index to slice; migrate the collection behind it"
            )));
        }
        let options = found.get_document("options").cloned().unwrap_or_default();
        let series = options.get_document("timeseries").ok();
        let field = |name: &str| Some(series?.get_str(name).ok()?.to_owned());
        let source = Self {
            collection: database.collection(collection),
            database,
            name: name.into(),
            uuid: found.get_document("info").ok().and_then(|info| info.get("uuid")).cloned(),
            filter,
            key: field("timeField").unwrap_or_else(|| "_id".into()),
            is_time_series: series.is_some(),
            meta_field: field("metaField"),
            options,
            rate,
            next_read: Cell::new(Instant::now()),
        };
        if source.is_filtered() {
            // Otherwise a mistake in it would pass for a count that timed out.
            let tried = source.first(doc! { &source.key: { "$in": [] } }, 1).await;
            tried.map_err(|error| Error::Permanent(format!("cannot use --filter: {error}")))?;
        }
        Ok(source)
    }

    /// Refuses options that cannot apply to it.
    pub fn check(&self, options: PlanOptions) -> Result<()> {
        if self.is_time_series && options.id_type.is_some() {
            let why = "is a time-series collection, which is sliced by time; leave out --id-type";
            return Err(Error::Permanent(format!("{} {why}", self.name)));
        }
        Ok(())
    }

    /// The slices that a first run would copy.
    pub async fn plan(&self, options: PlanOptions) -> Result<Plan> {
        partition::plan(self, options, &[]).await
    }

    /// The first documents that pass both `condition` and the filter.
    pub(super) async fn first(
        &self,
        condition: Document,
        limit: i64,
    ) -> Result<Vec<RawDocumentBuf>> {
        let find = || self.collection.find(self.filtered(condition.clone())).limit(limit);
        retry(async || all(find().batch().await?).await).await
    }

    /// A collection has at most 64, which one batch holds.
    pub(super) async fn indexes(&self) -> Result<Vec<Document>> {
        let list = doc! { "listIndexes": self.collection.name() };
        let listed = retry(async || Ok(self.database.run_command(list.clone()).await?)).await?;
        let indexes = listed.get_document("cursor")?.get_array("firstBatch")?;
        Ok(indexes.iter().filter_map(Bson::as_document).cloned().collect())
    }

    /// Documents from all over the collection; fewer than `size` with a filter.
    pub(super) async fn random_documents(&self, size: i64) -> Result<Vec<RawDocumentBuf>> {
        let pipeline = [doc! { "$sample": { "size": size } }, doc! { "$match": &self.filter }];
        self.aggregate(pipeline.into(), COUNT_TIMEOUT).await
    }

    pub(super) async fn read(&self, range: &Range) -> Result<Reader<'_>> {
        let size = self.rate.map_or(BATCH_DOCUMENTS, |rate| (rate / 10).clamp(1, BATCH_DOCUMENTS));
        let cursor = self.collection.find(self.matching(range)).batch_size(size).batch().await?;
        Ok(Reader { source: self, cursor })
    }

    fn within(&self, range: &Range) -> Document {
        doc! { &self.key: range.condition() }
    }

    fn matching(&self, range: &Range) -> Document {
        self.filtered(self.within(range))
    }

    fn filtered(&self, condition: Document) -> Document {
        if self.is_filtered() {
            doc! { "$and": [condition, &self.filter] }
        } else {
            condition
        }
    }

    fn only_key(&self) -> Document {
        let mut projection = doc! { "_id": 0 };
        projection.insert(&self.key, 1);
        projection
    }

    fn keys(&self, documents: &[RawDocumentBuf]) -> Result<Vec<Bson>> {
        let keys = documents.iter().filter_map(|document| document.get(&self.key).transpose());
        keys.map(|key| Ok(Bson::try_from(key?)?)).collect()
    }

    /// It has no time limit: the walk is as long as `skip`, and nothing could stand in for it.
    async fn key_at(&self, filter: &Document, direction: i32, skip: u64) -> Result<Option<Bson>> {
        let found = retry(async || {
            let find = self.collection.find(filter.clone()).sort(doc! { &self.key: direction });
            all(find.projection(self.only_key()).skip(skip).limit(1).batch().await?).await
        });
        Ok(self.keys(&found.await?)?.pop())
    }

    async fn aggregate(
        &self,
        stages: Vec<Document>,
        limit: Duration,
    ) -> Result<Vec<RawDocumentBuf>> {
        let aggregate = self.collection.aggregate(stages).max_time(limit).allow_disk_use(true);
        all(aggregate.batch().await?).await
    }
}

impl KeyIndex for Source {
    fn is_filtered(&self) -> bool {
        !self.filter.is_empty()
    }

    async fn ends(&self, range: Option<&Range>) -> Result<Option<(Bson, Bson)>> {
        let filter = range.map(|range| self.within(range)).unwrap_or_default();
        let Some(least) = self.key_at(&filter, 1, 0).await? else { return Ok(None) };
        Ok(self.key_at(&filter, -1, 0).await?.map(|greatest| (least, greatest)))
    }

    async fn size(&self) -> Result<u64> {
        if let Ok(size) = self.collection.estimated_document_count().max_time(COUNT_TIMEOUT).await {
            return Ok(size);
        }
        let stats = self.database.run_command(doc! { "collStats": self.collection.name() }).await?;
        let size = match stats.get_document("timeseries") {
            Ok(series) => number(series.get("bucketCount")).map(|it| it * BUCKET_READINGS),
            Err(_) => number(stats.get("count")),
        };
        size.ok_or_else(|| Error::Permanent("the source does not tell its size".into()))
    }

    async fn count(&self, range: &Range) -> Result<u64> {
        Ok(self.collection.count_documents(self.matching(range)).max_time(COUNT_TIMEOUT).await?)
    }

    async fn sample(&self, range: &Range, size: u64, is_whole: bool) -> Result<Vec<Bson>> {
        let sample = doc! { "$sample": { "size": size as i64 } };
        let matching = doc! { "$match": self.matching(range) };
        let project = doc! { "$project": self.only_key() };
        // Only as the first stage does `$sample` avoid a scan.
        let mut stages = match is_whole {
            true => vec![sample, matching, project],
            false => vec![matching, project, sample],
        };
        stages.push(doc! { "$sort": { &self.key: 1 } });
        self.keys(&self.aggregate(stages, SAMPLE_TIMEOUT).await?)
    }

    async fn skip(&self, range: &Range, skip: u64) -> Result<Option<Bson>> {
        self.key_at(&self.matching(range), 1, skip).await
    }
}

/// A slice's documents, in batches as the server sent them.
pub(super) struct Reader<'a> {
    source: &'a Source,
    cursor: RawBatchCursor,
}

impl Reader<'_> {
    pub(super) async fn next(&mut self) -> Result<Option<RawBatch>> {
        let Some(batch) = self.cursor.try_next().await? else { return Ok(None) };
        if let Some(rate) = self.source.rate {
            let cost = Duration::from_secs(documents(&batch)?.len() as u64) / rate.max(1);
            let turn = self.source.next_read.get().max(Instant::now());
            self.source.next_read.set(turn + cost);
            tokio::time::sleep_until(turn).await;
        }
        Ok(Some(batch))
    }
}

pub(super) fn documents(batch: &RawBatch) -> Result<Vec<&RawDocument>> {
    let mut documents = Vec::new();
    for item in batch.doc_slices()? {
        let strange = || Error::Permanent("the source sent a value in place of a document".into());
        documents.push(item?.as_document().ok_or_else(strange)?);
    }
    Ok(documents)
}

async fn all(mut cursor: RawBatchCursor) -> Result<Vec<RawDocumentBuf>> {
    let mut all = Vec::new();
    while let Some(batch) = cursor.try_next().await? {
        all.extend(documents(&batch)?.into_iter().map(ToOwned::to_owned));
    }
    Ok(all)
}

pub(super) fn number(value: Option<&Bson>) -> Option<u64> {
    match value? {
        Bson::Int32(number) => u64::try_from(*number).ok(),
        Bson::Int64(number) => u64::try_from(*number).ok(),
        other => other.as_f64().map(|number| number as u64),
    }
}

async fn connect(uri: &str) -> Result<Client> {
    let invalid = |why: &str| {
        Error::Permanent(format!(
            "the URI cannot be used{why}; write it like mongodb://user:password@host:27017, and \
             percent-encode any : / ? # @ or % in the password"
        ))
    };
    // Part of such a password would be taken for a host, and named in errors.
    let rest = uri.split_once("://").map_or(uri, |(_, rest)| rest);
    if rest.split_once(['/', '?']).is_some_and(|(_, after)| after.contains('@')) {
        return Err(invalid(""));
    }
    let has_secret = uri.contains('@') || uri.to_lowercase().contains("password");
    // The driver's reasons quote the URI.
    let explain = |error: mongodb::error::Error| match *error.kind {
        ErrorKind::DnsResolve { message, .. } => Error::Permanent(format!(
            "the URI's hosts cannot be looked up: {message}; check its name, or list the hosts, \
             as in mongodb://a:27017,b:27017/?tls=true"
        )),
        _ if has_secret => invalid(""),
        kind => invalid(&format!(": {kind}")),
    };
    let (address, query) = uri.split_once('?').unwrap_or((uri, ""));
    let name = |option: &str| option.split('=').next().unwrap_or_default().to_owned();
    let is_ignored =
        |option: &&str| IGNORED_OPTIONS.iter().any(|it| name(option).eq_ignore_ascii_case(it));
    let kept = Vec::from_iter(query.split('&').filter(|it| !it.is_empty() && !is_ignored(it)));
    let uri =
        if kept.is_empty() { address.into() } else { format!("{address}?{}", kept.join("&")) };
    let mut options = match ClientOptions::parse(uri).await {
        Ok(options) => options,
        Err(error) => {
            // Each option is tried alone, so that the one at fault is named without its value.
            for option in kept.iter().filter(|option| option.contains('=')) {
                let is_faulty = |uri: String| ConnectionString::parse(uri).is_err();
                if !is_faulty(address.into()) && is_faulty(format!("{address}?{option}")) {
                    return Err(Error::Permanent(format!(
                        "the URI's option {:.60?} is unknown, or has a value that cannot be used; \
                         correct it, or leave it out",
                        name(option)
                    )));
                }
            }
            return Err(explain(error));
        }
    };
    options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
    options.app_name.get_or_insert_with(|| "sonde migrate".into());
    Client::with_options(options).map_err(explain)
}
