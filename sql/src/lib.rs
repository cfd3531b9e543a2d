//! SQL with PostgreSQL's meaning, on the shard parts that pipelines use.
//!
//! ```text
//! text -> statement -> syntax -> DataFusion's plan -> analysis -> pushdown -+-> pipelines, on the shards
//!                                                                           +-> the rest, in DataFusion
//! ```
//!
//! Each module imports only from the rows above it:
//!
//! | Modules | Job |
//! |---|---|
//! | `error`, `threads`, `memory`, `spill`, `guards` | SQLSTATEs, and where and within what limits the work runs |
//! | `value`, `function` | Types, operators and functions |
//! | `syntax`, `statement`, `system`, `session` | Parsing, the catalogs that clients read, and `SET` |
//! | `analysis` | What depends on the types of expressions |
//! | `pipeline`, `table`, `pushdown` | Plans to pipelines, and their results to Arrow |
//! | `database`, `provider`, `planner`, `rows` | One statement from its names to its results |

mod analysis;
mod database;
mod error;
mod function;
mod guards;
mod memory;
mod pipeline;
mod planner;
mod provider;
mod pushdown;
mod rows;
mod session;
mod spill;
mod statement;
mod syntax;
mod system;
mod table;
mod threads;
mod value;

use std::sync::{Arc, LazyLock};

use bson::{Bson, Document};
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{
    DiskManager, SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use sonde_cluster::Router;
use sonde_model::Namespace;
use sonde_query::Queries;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use error::{Error, state};
pub use rows::Rows;
pub use session::{Session, Settings};
pub use statement::{CopyFormat, MAX_TEXT_BYTES, Query, Statement};
pub use syntax::parameters::Parameter;
pub use value::{Interval, Type, Value, Zone};

use database::Database;
use error::{Result, refuse};
use planner::{Planned, Planner};
use statement::Explain;
use table::Reader;
use threads::Task;

/// DataFusion's functions and options, which all statements share.
static STATE: LazyLock<SessionState> = LazyLock::new(|| {
    // The shards do the work that pays to run on several cores.
    let mut config = SessionConfig::new().with_target_partitions(1).with_batch_size(2048);
    let options = config.options_mut();
    options.sql_parser.dialect = datafusion::common::config::Dialect::PostgreSQL;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.execution.sort_spill_reservation_bytes = 1 << 20;
    // A pipeline in the place of a plan may know less about which columns are never null.
    options.execution.skip_physical_aggregate_schema_check = true;
    SessionStateBuilder::new().with_config(config).with_default_features().build()
});

/// The types of a query's parameters, and its columns.
pub struct Description {
    pub parameters: Vec<Type>,
    pub schema: SchemaRef,
}

pub async fn parse(text: String) -> Result<Vec<Statement>, Error> {
    Task::spawn(async move { statement::parse(&text) })?.join().await
}

/// Runs the queries of one session.
#[derive(Clone)]
pub struct Sql {
    queries: Queries,
    router: Router,
    runtime: Handle,
    session: Session,
    /// Cancelled once nobody waits for the statement.
    stop: CancellationToken,
}

impl Sql {
    /// Call it on the node's runtime.
    pub fn new(queries: Queries, router: Router, session: Session) -> Self {
        Self {
            queries,
            router,
            runtime: Handle::current(),
            session,
            stop: CancellationToken::new(),
        }
    }

    /// `types` are those that the client has given to the first parameters.
    pub async fn describe(
        self,
        query: Query,
        mut types: Vec<Option<Type>>,
    ) -> Result<Description, Error> {
        let work = async move {
            let null_of = |kind| Parameter { kind, text: None };
            let (planner, _) = self.planner(false).await?;
            types.resize(types.len().max(query.parameters), None);
            if types.contains(&None) {
                let known = Vec::from_iter(types.iter().map(|it| it.map(|_| null_of(*it))));
                let planned = planner.plan(&query, &known).await.ok();
                let found =
                    planned.and_then(|it| it.plan.get_parameter_types().ok()).unwrap_or_default();
                for (number, kind) in (1..).zip(&mut types) {
                    *kind = kind.or_else(|| Type::of(found.get(&format!("${number}"))?.as_ref()?));
                }
            }
            let nulls = Vec::from_iter(types.iter().map(|it| Some(null_of(*it))));
            let schema = planner.plan(&query, &nulls).await?.analyse()?.1;
            let schema = if query.explain.is_some() { plan_schema() } else { schema };
            Ok(Description {
                parameters: types.iter().map(|it| it.unwrap_or(Type::Text)).collect(),
                schema,
            })
        };
        Task::spawn(work)?.join().await
    }

    pub async fn run(self, query: Query, parameters: Vec<Parameter>) -> Result<Rows, Error> {
        let stop = self.stop.clone().drop_guard();
        let work = async move {
            let (planned, reader) = self.plan(&query, parameters, query.explain.is_some()).await?;
            let (analysed, schema) = planned.analyse()?;
            let plan = planned.finish(analysed)?;
            let Some(explain) = query.explain else {
                return Rows::start(schema, self.execute(&plan).await?);
            };
            let mut lines = table::describe(&plan)?;
            if explain == Explain::Analyze {
                let report = self.measure(&plan, &reader).await?;
                let counts = report.iter().filter(|(key, _)| !key.ends_with("Part"));
                lines.extend(counts.map(|(key, value)| {
                    format!("{key}: {}", value.clone().into_relaxed_extjson())
                }));
            }
            let lines: ArrayRef = Arc::new(StringArray::from(lines));
            let batch =
                futures::stream::iter([Ok(RecordBatch::try_new(plan_schema(), vec![lines])?)]);
            Rows::start(
                plan_schema(),
                Box::pin(RecordBatchStreamAdapter::new(plan_schema(), batch)),
            )
        };
        Ok(Task::spawn(work)?.join().await?.holding(stop))
    }

    /// Runs a query to its end, and gives the keys of a pipeline's explain, summed over all its pipelines.
    pub async fn explain(
        self,
        query: Query,
        parameters: Vec<Parameter>,
    ) -> Result<Document, Error> {
        let _stop = self.stop.clone().drop_guard();
        let work = async move {
            let (planned, reader) = self.plan(&query, parameters, true).await?;
            let plan = planned.finish(planned.analyse()?.0)?;
            let mut report = self.measure(&plan, &reader).await?;
            report.insert("plan", Vec::from_iter(plan.display_indent().to_string().lines()));
            Ok(report)
        };
        Task::spawn(work)?.join().await
    }

    /// The pipeline that gives a query's rows, and the collection to run it on, for a job.
    pub async fn to_pipeline(self, query: Query) -> Result<(Namespace, Vec<Bson>), Error> {
        let work = async move {
            if syntax::parameters::reads_clock(&query.tree) {
                refuse!(
                    FEATURE_NOT_SUPPORTED,
                    "a job cannot use the present time, since its rows would never be current; it runs on each window by itself"
                );
            }
            let (planned, _) = self.plan(&query, Vec::new(), false).await?;
            let (analysed, schema) = planned.analyse()?;
            let Some((mut pipeline, table)) = planned.as_pipeline(analysed)? else {
                refuse!(
                    FEATURE_NOT_SUPPORTED,
                    "a job must run wholly as one pipeline, and part of this query does not; EXPLAIN shows which, and docs/sql.md what does"
                );
            };
            let names = Vec::from_iter(schema.fields().iter().map(|it| it.name().clone()));
            if let Some((_, name)) =
                names.iter().enumerate().find(|(at, name)| names[..*at].contains(name))
            {
                refuse!(
                    AMBIGUOUS_COLUMN,
                    "two columns are named {name:?}; give each its own name with AS"
                );
            }
            pipeline.convert_outputs()?;
            pipeline.check_numbers(&table);
            Ok((pipeline.collection.clone(), pipeline.stages_giving(names.into_iter())))
        };
        Task::spawn(work)?.join().await
    }

    async fn planner(&self, is_explained: bool) -> Result<(Planner<'_>, Arc<Reader>)> {
        let Self { queries, router, runtime, session, .. } = self;
        let reader = Arc::new(Reader::new(
            queries.clone(),
            runtime.clone(),
            session.settings.read_from,
            is_explained,
        ));
        let database = Database::open(&session.database, router.clone(), runtime.clone()).await?;
        Ok((Planner { state: &STATE, session, database, reader: reader.clone() }, reader))
    }

    async fn plan(
        &self,
        query: &Query,
        parameters: Vec<Parameter>,
        is_explained: bool,
    ) -> Result<(Planned, Arc<Reader>)> {
        let (planner, reader) = self.planner(is_explained).await?;
        Ok((planner.plan(query, &Vec::from_iter(parameters.into_iter().map(Some))).await?, reader))
    }

    async fn execute(&self, plan: &LogicalPlan) -> Result<SendableRecordBatchStream> {
        let budget = self.queries.budget();
        let scratch = Arc::new(spill::Scratch(self.router.clone()));
        let disk = DiskManager::builder().with_temp_file_factory(scratch);
        let resources = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(memory::Pool::new(&budget)))
            .with_disk_manager_builder(disk);
        let context = TaskContext::default()
            .with_session_config(STATE.config().clone())
            .with_runtime(resources.build_arc()?);
        let plan = guards::stop_joins(plan.clone(), &self.stop)?;
        let physical = STATE.query_planner().create_physical_plan(&plan, &*STATE).await?;
        Ok(execute_stream(guards::limit_operators(physical)?, Arc::new(context))?)
    }

    async fn measure(&self, plan: &LogicalPlan, reader: &Reader) -> Result<Document> {
        let count =
            |rows, batch: RecordBatch| std::future::ready(Ok(rows + batch.num_rows() as i64));
        let returned = self.execute(plan).await?.try_fold(0, count).await?;
        let mut report = reader.report().await?;
        report.insert("rowsReturned", returned);
        Ok(report)
    }
}

/// The one column of an `EXPLAIN`.
fn plan_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("QUERY PLAN", Type::Text.arrow(), true)]))
}
