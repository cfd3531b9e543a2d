//! Clients' SQL, on any protocol. It is checked, timed and logged as a pipeline is.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use bson::{Bson, Document};
use sonde_cluster::ReadFrom;
use sonde_model::Namespace;
use sonde_sql::{
    Description, Error, Parameter, Query, Rows, Session, Settings, Sql, Statement, Type, Value,
    Zone, state,
};

use super::Context;
use super::query_timer::{QueryTimer, Subject};
use crate::access::Right;
use crate::access::rules::Rule;
use crate::v1::{self, SqlRequest};

type Result<T> = std::result::Result<T, Error>;

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    rows: Rows,
    zone: Zone,
    timeout: Option<Duration>,
    timer: QueryTimer,
    /// How many more rows it may give.
    limit: usize,
}

impl Cursor {
    pub fn schema(&self) -> &Schema {
        &self.rows.schema
    }

    /// One or more rows, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.limit == 0 {
            return Ok(None);
        }
        let batch = in_time(&mut self.timer, self.timeout, self.rows.next_batch()).await?;
        let rows = batch.as_ref().map_or(0, RecordBatch::num_rows).min(self.limit);
        self.limit -= rows;
        self.timer.returned += rows as u64;
        Ok(batch.map(|it| it.slice(0, rows)))
    }

    pub fn limit(&mut self, rows: usize) {
        self.limit = rows;
    }

    /// Its columns' names as the fields of a document, where one that is taken gets an underscore.
    pub fn field_names(&self) -> Vec<String> {
        let mut taken = std::collections::HashSet::new();
        let unique = |mut name: String| {
            while !taken.insert(name.clone()) {
                name.push('_');
            }
            name
        };
        self.schema().fields().iter().map(|it| it.name().clone()).map(unique).collect()
    }

    /// PostgreSQL's names for its columns' types. Any other type is given as text.
    pub fn type_names(&self) -> Vec<String> {
        let types = self.schema().fields().iter().map(|it| Type::of(it.data_type()));
        types.map(|it| it.unwrap_or(Type::Text).name().into()).collect()
    }

    /// The next batch, with a document for each row.
    pub async fn next_documents(&mut self) -> Result<Option<Vec<Document>>> {
        let Some(batch) = self.next_batch().await? else { return Ok(None) };
        let mut documents = vec![Document::new(); batch.num_rows()];
        for (name, array) in self.field_names().iter().zip(batch.columns()) {
            for (document, value) in documents.iter_mut().zip(Value::all_of(array, &self.zone)?) {
                document.insert(name, value.into_bson(&self.zone));
            }
        }
        Ok(Some(documents))
    }
}

/// The timeout counts the time that the caller has waited, as the timer does.
async fn in_time<T>(
    timer: &mut QueryTimer,
    timeout: Option<Duration>,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    let left = timeout.map_or(Duration::MAX, |all| all.saturating_sub(timer.took()));
    timer.wait(async { tokio::time::timeout(left, step).await.map_err(|_| too_long())? }).await
}

fn too_long() -> Error {
    Error::new(state::QUERY_CANCELED, "canceling statement due to statement timeout")
}

/// Rights are checked for each statement, since they can change while a client is connected.
fn admit(cx: &Context, mut session: Session) -> Result<Sql> {
    cx.rights.confirm(Rule::Database(Right::Read))?;
    cx.rights.allow_database(Right::Read, &session.database)?;
    let catalog = cx.router.catalog();
    session.databases =
        catalog.collections.iter().map(|it| it.name.database().to_owned()).collect();
    session.databases.dedup();
    session.databases.retain(|name| cx.rights.allow_database(Right::Read, name).is_ok());
    Ok(Sql::new(cx.queries.clone(), cx.router.clone(), session))
}

fn begin(cx: &Context, session: &Session, query: &Query) -> QueryTimer {
    QueryTimer::begin(cx, || Subject::Sql {
        database: session.database.clone(),
        text: query.text.clone(),
    })
}

pub async fn run(
    cx: &Context,
    session: Session,
    query: Query,
    parameters: Vec<Parameter>,
) -> Result<Cursor> {
    let Settings { zone, timeout, .. } = session.settings.clone();
    let (sql, mut timer) = (admit(cx, session.clone())?, begin(cx, &session, &query));
    let rows = in_time(&mut timer, timeout, sql.run(query, parameters)).await?;
    Ok(Cursor { rows, zone, timeout, timer, limit: usize::MAX })
}

pub async fn describe(
    cx: &Context,
    session: Session,
    query: Query,
    types: Vec<Option<Type>>,
) -> Result<Description> {
    let timeout = session.settings.timeout.unwrap_or(Duration::MAX);
    let described = tokio::time::timeout(timeout, admit(cx, session)?.describe(query, types));
    described.await.map_err(|_| too_long())?
}

pub async fn run_request(cx: &Context, request: SqlRequest) -> Result<Cursor> {
    let (session, query, parameters) = parse(cx, request).await?;
    run(cx, session, query, parameters).await
}

pub async fn explain(cx: &Context, request: SqlRequest) -> Result<Document> {
    let (session, query, parameters) = parse(cx, request).await?;
    let (sql, mut timer) = (admit(cx, session.clone())?, begin(cx, &session, &query));
    in_time(&mut timer, session.settings.timeout, sql.explain(query, parameters)).await
}

/// The stages of a job on `from` that give a query's rows.
pub(super) async fn job_pipeline(
    cx: &Context,
    from: &Namespace,
    sql: String,
    timezone: Option<String>,
) -> Result<Vec<Bson>> {
    let mut request = SqlRequest { database: from.database().into(), sql, ..SqlRequest::default() };
    // A job's offset counts eastward, and SQL's westward.
    request.timezone = timezone.map(|zone| match zone.split_at_checked(1) {
        Some(("+", offset)) => format!("UTC-{offset}"),
        Some(("-", offset)) => format!("UTC+{offset}"),
        _ => zone,
    });
    let (session, query, _) = parse(cx, request).await?;
    match admit(cx, session)?.to_pipeline(query).await? {
        (read, stages) if read == *from => Ok(stages),
        (read, _) => Err(Error::new(
            state::INVALID_PARAMETER_VALUE,
            format!("the query reads {read}, and the job is from {from}; name the same in both"),
        )),
    }
}

/// A request has one query, and perhaps `SET` statements before it.
async fn parse(cx: &Context, request: SqlRequest) -> Result<(Session, Query, Vec<Parameter>)> {
    cx.rights.allow_database(Right::Read, &request.database)?;
    let mut session = Session::new(&request.database, cx.rights.user_name().unwrap_or("sonde"));
    let (settings, defaults) = (&mut session.settings, Settings::default());
    settings.set("timezone", request.timezone.as_deref(), &defaults)?;
    settings.timeout =
        (request.timeout_millis > 0).then(|| Duration::from_millis(request.timeout_millis));
    settings.ignores_expired = request.ignore_expired;
    if request.read() == v1::ReadFrom::Secondary {
        settings.read_from = ReadFrom::Secondary;
    }
    let mut statements = sonde_sql::parse(request.sql).await?;
    let refusal = || {
        Error::new(
            state::FEATURE_NOT_SUPPORTED,
            "give one SELECT, with only SET before it; for more, connect to --postgres with psql",
        )
    };
    let Some(Statement::Query(query)) = statements.pop() else { return Err(refusal()) };
    for statement in statements {
        let Statement::Set { name, value, .. } = statement else { return Err(refusal()) };
        settings.set(&name, value.as_deref(), &defaults)?;
    }
    let parameters =
        request.parameters.into_iter().map(|text| Parameter { kind: None, text: Some(text) });
    Ok((session, query, parameters.collect()))
}
