//! A pipeline as a table of DataFusion's. A collection is the pipeline with no stages.
//!
//! | File | Job |
//! |---|---|
//! | `columns` | A collection's columns, from the types that its fields have had |
//! | `reader` | Runs a statement's pipelines, and sums what they read |
//! | `decode` | Documents to Arrow |
//! | `resample`, `series` | The table functions |

mod columns;
mod decode;
mod reader;
mod resample;
mod series;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchemaRef, Result};
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::StreamExt;

pub use self::columns::Columns;
pub use self::reader::Reader;
pub use self::resample::Resample;
pub use self::series::generate_series;
use crate::pipeline::{Nulls, Pipeline, Term};

#[derive(Clone, Debug)]
pub struct Table {
    pipeline: Pipeline,
    schema: SchemaRef,
    reader: Arc<Reader>,
}

impl Table {
    pub fn new(pipeline: Pipeline, names: &[String], reader: &Arc<Reader>) -> Self {
        let field = |(name, term): (&String, &Term)| {
            Field::new(name, term.kind.arrow(), term.nulls != Nulls::Never)
        };
        let fields = Vec::from_iter(names.iter().zip(&pipeline.columns).map(field));
        Self { pipeline, schema: Arc::new(Schema::new(fields)), reader: reader.clone() }
    }

    /// A scan that can take the place of any plan with that schema.
    pub fn scan_of(
        pipeline: Pipeline,
        schema: &DFSchemaRef,
        reader: &Arc<Reader>,
    ) -> Result<LogicalPlan> {
        let name = pipeline.collection.to_string();
        let table = Self { pipeline, schema: schema.inner().clone(), reader: reader.clone() };
        Ok(LogicalPlan::TableScan(TableScan {
            table_name: datafusion::common::TableReference::bare(name),
            source: provider_as_source(Arc::new(table)),
            projection: None,
            projected_schema: schema.clone(),
            filters: Vec::new(),
            fetch: None,
            statistics_requests: Default::default(),
        }))
    }

    /// What a scan reads, if it is of such a table.
    pub fn pipeline_of(scan: &TableScan) -> Option<Pipeline> {
        let provider = source_as_provider(&scan.source).ok()?;
        Some(provider.downcast_ref::<Self>()?.select(scan.projection.as_deref()).ok()?.pipeline)
    }

    fn select(&self, columns: Option<&[usize]>) -> Result<Self> {
        let mut table = self.clone();
        if let Some(columns) = columns {
            let Pipeline { columns: terms, row_if_empty, .. } = &mut table.pipeline;
            *terms = columns.iter().map(|&at| terms[at].clone()).collect();
            if let Some(row) = row_if_empty {
                *row = columns.iter().map(|&at| row[at].clone()).collect();
            }
            table.schema = Arc::new(self.schema.project(columns)?);
        }
        Ok(table)
    }
}

/// The lines of a plan, and then each of its pipelines.
pub fn describe(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut lines = Vec::from_iter(plan.display_indent().to_string().lines().map(String::from));
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(pipeline) = Table::pipeline_of(scan)
        {
            lines.push(format!("Pipeline on {}:", pipeline.collection));
            let stages = pipeline.stages_giving((0..).map(|at| format!("c{at}")));
            lines.extend(
                stages.into_iter().map(|stage| format!("  {}", stage.into_relaxed_extjson())),
            );
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(lines)
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = Arc::new(self.select(columns.map(Vec::as_slice))?);
        Ok(Arc::new(StreamingTableExec::try_new(
            table.schema.clone(),
            vec![table],
            None,
            [],
            false,
            limit,
        )?))
    }
}

impl PartitionStream for Table {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let table = self.clone();
        let batches = self.reader.read(&self.pipeline);
        let decoded = batches
            .map(move |rows| Ok(decode::batch(rows?, &table.pipeline.columns, &table.schema)?));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), decoded))
    }
}
