//! Gives a plan's expressions PostgreSQL's meaning, in the ways that depend on their types.
//!
//! | Step | Does |
//! |---|---|
//! | `operands` | Gives quoted constants and times the type of what they are compared with |
//! | `numbers` | Makes what would be a `numeric` divide and round as one |
//! | DataFusion's coercion | Adds the remaining casts |
//! | [`Analysis::use_own_functions`] | Replaces the casts and extremes that DataFusion computes otherwise |

mod numbers;
mod operands;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, WindowFrame, WindowFrameBound, cast, lit,
};
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Analyzer, Optimizer};

use crate::error::{Error, refuse};
use crate::function::{self, Clock};
use crate::value::{Type, Value, Zone};

#[derive(Clone, Debug)]
pub struct Analysis {
    pub clock: Arc<Clock>,
    pub state: &'static SessionState,
    /// Whether it refuses to compare text with other types. Queries of `pg_catalog` do that.
    pub is_strict: bool,
}

impl Analysis {
    /// Runs the steps, and computes what is constant.
    pub fn fold(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = rewrite(plan, |_| |expr, _: &DFSchema| Ok(unlabelled(expr)))?;
        plan.apply_with_subqueries(check_union)?;
        let to_aggregates =
            Optimizer::with_rules(vec![Arc::new(ReplaceDistinctWithAggregate::new())]);
        let has_distinct = plan.exists(|node| Ok(matches!(node, LogicalPlan::Distinct(_))))?;
        let plan =
            if has_distinct { to_aggregates.optimize(plan, self.state, |_, _| {})? } else { plan };
        let plan = rewrite(plan, |node| {
            let classes = numbers::Classes::of_inputs(node);
            move |expr, schema: &DFSchema| {
                classes.rewrite(self.unify(expr, schema)?, schema, &self.clock)
            }
        })?;
        let plan =
            Analyzer::new().execute_and_check(plan, self.state.config_options(), |_, _| {})?;
        let plan =
            rewrite(plan, |_| |expr, schema: &DFSchema| self.use_own_functions(expr, schema))?;
        let simplify = Optimizer::with_rules(vec![Arc::new(SimplifyExpressions::new())]);
        simplify.optimize(plan, self.state, |_, _| {})
    }

    /// The value of an argument of a table function.
    pub fn constant(&self, expr: Expr, kind: Type) -> Result<Value, Error> {
        if expr.any_column_refs() || expr.contains_outer() {
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "the arguments of a table function must be constants, and not columns"
            );
        }
        let plan = LogicalPlanBuilder::empty(true).project([cast(expr, kind.arrow())])?.build()?;
        let folded = self.fold(plan)?.expressions().remove(0).unalias();
        match folded.as_literal().and_then(Value::of_scalar) {
            Some(value) => Ok(value),
            None => refuse!(
                FEATURE_NOT_SUPPORTED,
                "the arguments of a table function must be valid constants, with no subquery, and {folded} is not"
            ),
        }
    }

    /// A frame's days are UTC's.
    fn check_frame(&self, frame: &WindowFrame) -> Result<()> {
        use WindowFrameBound::{Following, Preceding};
        for bound in [&frame.start_bound, &frame.end_bound] {
            if let Preceding(distance) | Following(distance) = bound
                && let Some(Value::Interval(length)) = Value::of_scalar(distance)
                && (length.months, length.days) != (0, 0)
                && self.clock.zone != Zone::default()
            {
                refuse!(
                    FEATURE_NOT_SUPPORTED,
                    "a RANGE of days or months needs the time zone UTC; write it in hours, like '24 hours'"
                );
            }
        }
        Ok(())
    }

    fn use_own_functions(&self, mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
        if let Expr::WindowFunction(call) = &expr {
            self.check_frame(&call.params.window_frame)?;
        }
        if let Expr::AggregateFunction(call) = &mut expr
            && call.params.args.iter().all(|it| type_of(it, schema) == Some(Type::Double))
            && let Some(own) = function::extreme(call.func.name())
        {
            call.func = own;
        }
        let Expr::Cast(given) = &expr else { return Ok(expr) };
        let target = given.field.data_type();
        let (Some(from), Some(to)) = (type_of(&given.expr, schema), Type::of(target)) else {
            return Ok(expr);
        };
        if from == to || (from, to) == (Type::Integer, Type::Double) {
            return Ok(expr);
        }
        let own = function::cast((*given.expr).clone(), from, to, &self.clock)?;
        Ok(if *target == to.arrow() { own } else { cast(own, target.clone()) })
    }
}

/// Makes -0 into 0 where DataFusion sorts doubles or tells them apart, since it takes those for two
/// values. The shards do not, so this is for what remains after pushdown.
pub fn merge_zeros(plan: LogicalPlan) -> Result<LogicalPlan> {
    fn merge<'a>(keys: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) {
        let doubles = keys.into_iter().filter(|it| type_of(it, schema) == Some(Type::Double));
        doubles.for_each(|key| *key = key.clone() + lit(0.0));
    }
    let merged = plan.transform_up_with_subqueries(|mut node| {
        let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
        if let LogicalPlan::Sort(sort) = &mut node {
            merge(sort.expr.iter_mut().map(|it| &mut it.expr), &schema);
        }
        let in_call = |mut part: Expr| {
            match &mut part {
                Expr::AggregateFunction(call)
                    if call.params.distinct && call.params.order_by.is_empty() =>
                {
                    merge(&mut call.params.args, &schema);
                }
                Expr::WindowFunction(call) => {
                    let order = call.params.order_by.iter_mut().map(|it| &mut it.expr);
                    merge(order.chain(&mut call.params.partition_by), &schema);
                }
                _ => return Ok(Transformed::no(part)),
            }
            Ok(Transformed::yes(part))
        };
        let node = node.map_expressions(|expr| {
            let name = names.save(&expr);
            let merged = expr.transform_up(in_call)?;
            Ok(if merged.transformed { merged.update_data(|it| name.restore(it)) } else { merged })
        })?;
        Ok(Transformed::yes(node.data))
    });
    Ok(merged?.data)
}

fn unlabelled(expr: Expr) -> Expr {
    match expr {
        Expr::ScalarFunction(mut call) if call.name().starts_with(function::LABEL) => {
            call.args.remove(0)
        }
        other => other,
    }
}

/// DataFusion would bring dates and times to one type without the session's zone.
fn check_union(node: &LogicalPlan) -> Result<TreeNodeRecursion> {
    let LogicalPlan::Union(union) = node else { return Ok(TreeNodeRecursion::Continue) };
    for at in 0..node.schema().fields().len() {
        let types = union
            .inputs
            .iter()
            .filter_map(|it| Type::of(it.schema().fields().get(at)?.data_type()));
        let times = Vec::from_iter(types.filter(|it| it.is_datetime()));
        if let Some(pair) = times.windows(2).find(|pair| pair[0] != pair[1]) {
            let (one, other) = (pair[0].name(), pair[1].name());
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "a column of a UNION is both {one} and {other}; cast one of them"
            );
        }
    }
    Ok(TreeNodeRecursion::Continue)
}

pub fn type_of(expr: &Expr, schema: &DFSchema) -> Option<Type> {
    Type::of(&expr.get_type(schema).ok()?)
}

/// Rewrites every expression from its leaves up, and keeps the names by which other nodes know it.
/// `rule_for` gives each node's rule, which is called with the schema of the node's inputs.
fn rewrite<Rule: Fn(Expr, &DFSchema) -> Result<Expr>>(
    plan: LogicalPlan,
    rule_for: impl Fn(&LogicalPlan) -> Rule,
) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        let (rule, names) = (rule_for(&node), NamePreserver::new(&node));
        let apply = |expr: Expr| {
            let name = names.save(&expr);
            let expr = expr.transform_up(|part| rule(part, &schema).map(Transformed::yes))?;
            Ok(expr.update_data(|expr| name.restore(expr)))
        };
        // Each key of a grouping set is a column with a name of its own.
        let node = node.map_expressions(|expr| match expr {
            Expr::GroupingSet(_) => expr.map_children(apply),
            _ => apply(expr),
        })?;
        node.data.recompute_schema().map(Transformed::yes)
    })?;
    Ok(rewritten.data)
}
