//! Holds DataFusion's operators to a statement's limits, where they do not keep them by themselves.
//!
//! A join can compare rows for hours without yielding, so no timeout would end it. A window that needs
//! its whole input gathers that without asking the memory pool.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{ColumnarValue, LogicalPlan, Volatility, cast, create_udf};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
    replace_children_if_necessary,
};
use futures::StreamExt;
use tokio_util::sync::CancellationToken;

use crate::error::refuse;

type Plan = Arc<dyn ExecutionPlan>;

/// Makes each join's condition fail once `stop` is cancelled.
pub fn stop_joins(plan: LogicalPlan, stop: &CancellationToken) -> Result<LogicalPlan> {
    let stop = stop.clone();
    let pass = move |matches: &[ColumnarValue]| {
        if stop.is_cancelled() {
            refuse!(QUERY_CANCELED, "canceling statement due to user request");
        }
        Ok(matches[0].clone())
    };
    let truth = || DataType::Boolean;
    let guard = create_udf(
        "unless_cancelled",
        vec![truth()],
        truth(),
        Volatility::Volatile,
        Arc::new(pass),
    );
    let guarded = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Join(mut join) => {
            join.filter = join.filter.map(|it| guard.call(vec![cast(it, truth())]));
            Ok(Transformed::yes(LogicalPlan::Join(join)))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(guarded?.data)
}

/// Makes each join yield between its batches, and each window reserve what it gathers.
pub fn limit_operators(plan: Plan) -> Result<Plan> {
    let limited = plan.transform_up(|node| {
        Ok(match &node.children()[..] {
            [_, _] => Transformed::yes(Arc::new(CooperativeExec::new(node.clone())) as Plan),
            [input] if node.is::<WindowAggExec>() => {
                let input = Arc::new(Reserving(Arc::clone(input)));
                Transformed::yes(replace_children_if_necessary(node.clone(), vec![input])?)
            }
            _ => Transformed::no(node.clone()),
        })
    });
    Ok(limited?.data)
}

/// Passes its input's batches on, and holds memory for all of them until its stream is dropped.
#[derive(Debug)]
struct Reserving(Plan);

impl DisplayAs for Reserving {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Reserving {
    fn name(&self) -> &str {
        "Reserving"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.0]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(children.remove(0))))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let reservation = MemoryConsumer::new("a window").register(context.memory_pool());
        let reserve = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            // The window copies all its batches into one. A batch may be a slice of a larger one.
            for column in batch.columns() {
                reservation.try_grow(2 * column.to_data().get_slice_memory_size()?)?;
            }
            Ok(batch)
        };
        let batches = self.0.execute(partition, context)?.map(reserve);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
