//! Replaces each largest part of a plan that a pipeline can compute with a scan of that pipeline.
//!
//! Where only a part of a node translates, the node is first divided in two:
//!
//! | Node | The shards | DataFusion |
//! |---|---|---|
//! | `WHERE a AND md5(b) = c` | `a` | `md5(b) = c` |
//! | `avg(t) GROUP BY upper(site)` | `sum(t), count(t) GROUP BY site` | Their totals by `upper(site)` |
//! | `avg(r.t)` of `r JOIN s ON r.id = s.id` | `sum(t), count(t) GROUP BY id` | The join, and the totals |

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, ExprSchemable, Filter, Join, JoinType, LogicalPlan,
    LogicalPlanBuilder, cast, lit, when,
};

use crate::function::{self, Clock, Function};
use crate::pipeline::{Pipeline, Translator};
use crate::table::{Reader, Table};
use crate::value::Type;

pub struct Pushdown<'a> {
    pub clock: &'a Arc<Clock>,
    pub reader: &'a Arc<Reader>,
}

impl Pushdown<'_> {
    pub fn translate(&self, plan: &LogicalPlan) -> Option<Pipeline> {
        self.translator().translate(plan)
    }

    fn translator(&self) -> Translator<'_> {
        Translator::new(self.clock, Table::pipeline_of)
    }

    /// Only `LATERAL` joins, which DataFusion's optimizer would take apart or refuse.
    pub fn lateral_joins(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let replaced = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::Join(_) if let Some(pipeline) = self.translate(&node) => {
                // The optimizer needs a table whose columns all have different names.
                let names =
                    Vec::from_iter((0..pipeline.columns.len()).map(|at| format!("__column{at}")));
                let table = provider_as_source(Arc::new(Table::new(pipeline, &names, self.reader)));
                let columns = named_as(names.into_iter().map(column), node.schema());
                LogicalPlanBuilder::scan("lateral", table, None)?
                    .project(columns)?
                    .build()
                    .map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        });
        Ok(replaced?.data)
    }

    pub fn all(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let replaced = plan.transform_down_with_subqueries(|node| {
            self.replace(node)?.transform_data(|node| {
                let divided = match &node {
                    LogicalPlan::Filter(filter) => self.divide_filter(filter),
                    LogicalPlan::Aggregate(aggregate) => self.divide_aggregate(aggregate),
                    _ => None,
                };
                Ok(divided.map_or(Transformed::no(node), Transformed::yes))
            })
        });
        Ok(replaced?.data)
    }

    fn replace(&self, node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        Ok(match self.translate(&node) {
            Some(pipeline) => {
                Transformed::yes(Table::scan_of(pipeline, node.schema(), self.reader)?)
            }
            None => Transformed::no(node),
        })
    }

    fn divide_filter(&self, filter: &Filter) -> Option<LogicalPlan> {
        let columns = self.translate(&filter.input)?.columns;
        let scope = self.translator().scope(&filter.input, &columns);
        let conditions = split_conjunction(&filter.predicate).into_iter().cloned();
        let (below, above): (Vec<_>, Vec<_>) =
            conditions.partition(|it| scope.filter(it, true).is_some());
        let plan =
            LogicalPlanBuilder::from(filter.input.clone()).filter(conjunction(below)?).ok()?;
        plan.filter(conjunction(above)?).ok()?.build().ok()
    }

    fn divide_aggregate(&self, aggregate: &Aggregate) -> Option<LogicalPlan> {
        let mut input = &*aggregate.input;
        while let LogicalPlan::Projection(it) = input
            && it.expr.iter().all(|it| matches!(it, Expr::Column(_)))
        {
            input = &it.input;
        }
        let (rows, keys) = match input {
            LogicalPlan::Join(join) => {
                [true, false].into_iter().find_map(|it| self.below_join(aggregate, join, it))?
            }
            _ => {
                let mut keys = aggregate.group_expr.clone();
                (self.partial(aggregate, input, keys.iter_mut().collect())?, keys)
            }
        };
        let mut totals = Vec::new();
        let mut results = Vec::from_iter((0..keys.len()).map(|at| column(format!("__key{at}"))));
        for (at, call) in aggregate.aggr_expr.iter().enumerate() {
            let call = as_call(call)?;
            let mut total = |function: Option<Arc<AggregateUDF>>, part: &str| {
                let name = format!("__{part}{at}");
                totals.push(function?.call(vec![column(name.clone())]).alias(&name));
                Some(column(name))
            };
            let sum = || function::aggregate("sum");
            results.push(match call.func.name() {
                "avg" => {
                    let parts = [total(sum(), "value")?, total(sum(), "count")?]
                        .map(|it| cast(it, Type::Double.arrow()));
                    Function::call("/", parts.into(), self.clock).ok()?
                }
                "count" => {
                    let count = total(sum(), "value")?;
                    when(count.clone().is_null(), lit(0i64)).otherwise(count).ok()?
                }
                _ => total(Some(call.func.clone()), "value")?,
            });
        }
        let keys =
            keys.into_iter().enumerate().map(|(at, key)| key.unalias().alias(format!("__key{at}")));
        let named = named_as(results.into_iter(), &aggregate.schema);
        LogicalPlanBuilder::from(rows)
            .aggregate(keys, totals)
            .ok()?
            .project(named)
            .ok()?
            .build()
            .ok()
    }

    /// The join with one side aggregated, and the keys on its rows. Each of that side's rows must be
    /// kept or dropped by the join, and no row may be made up in its place.
    fn below_join(
        &self,
        aggregate: &Aggregate,
        join: &Join,
        is_left: bool,
    ) -> Option<(LogicalPlan, Vec<Expr>)> {
        let kept_side = if is_left { JoinType::Left } else { JoinType::Right };
        let other_side = if is_left { JoinType::Right } else { JoinType::Left };
        // A made-up row has only nulls, which these aggregates of a plain column ignore.
        let is_of_column = |it: &Expr| {
            as_call(it).is_some_and(|it| matches!(it.params.args[..], [Expr::Column(_)]))
        };
        let ignores_nulls =
            join.join_type == other_side && aggregate.aggr_expr.iter().all(is_of_column);
        (ignores_nulls || [JoinType::Inner, kept_side].contains(&join.join_type)).then_some(())?;
        let Join { mut on, mut filter, mut left, mut right, .. } = join.clone();
        let mut keys = aggregate.group_expr.clone();
        let side = if is_left { &mut left } else { &mut right };
        let reads_side =
            |key: &Expr| key.column_refs().iter().any(|it| side.schema().has_column(it));
        (!ignores_nulls || !keys.iter().any(reads_side)).then_some(())?;
        let joined = on.iter_mut().map(|pair| if is_left { &mut pair.0 } else { &mut pair.1 });
        *side = Arc::new(self.partial(
            aggregate,
            side,
            keys.iter_mut().chain(joined).chain(&mut filter).collect(),
        )?);
        let Join { join_type, join_constraint, null_equality, .. } = *join;
        let join = Join::try_new(
            left,
            right,
            on,
            filter,
            join_type,
            join_constraint,
            null_equality,
            false,
        )
        .ok()?;
        Some((LogicalPlan::Join(join), keys))
    }

    /// A scan of `input`'s partial aggregates, by the largest parts of `users` that translate. Those
    /// are rewritten to read its columns.
    fn partial(
        &self,
        aggregate: &Aggregate,
        input: &LogicalPlan,
        users: Vec<&mut Expr>,
    ) -> Option<LogicalPlan> {
        let columns = self.translate(input)?.columns;
        let scope = self.translator().scope(input, &columns);
        let mut keys = Vec::new();
        let mut is_worthwhile = true;
        for user in users {
            is_worthwhile &= !matches!(user, Expr::GroupingSet(_))
                && !user.is_volatile()
                && !user.contains_outer()
                && !prints_a_double(user, input.schema());
            let rewritten = user.clone().unalias().transform_down(|part| {
                let Some(term) = scope.term(&part).filter(|_| part.any_column_refs()) else {
                    return Ok(Transformed::no(part));
                };
                // Each reading's own time would make nearly as many groups as there are readings.
                is_worthwhile &=
                    !(term.kind == Type::TimestampTz && matches!(part, Expr::Column(_)));
                let at = keys.iter().position(|it| *it == part).unwrap_or(keys.len());
                keys.extend((at == keys.len()).then_some(part));
                Ok(Transformed::new(column(format!("__part{at}")), true, TreeNodeRecursion::Jump))
            });
            *user = rewritten.ok()?.data;
            is_worthwhile &= !user.column_refs().iter().any(|it| input.schema().has_column(it));
        }
        (is_worthwhile && !keys.is_empty()).then_some(())?;
        let mut parts = Vec::new();
        for (at, call) in aggregate.aggr_expr.iter().enumerate() {
            let call = as_call(call).filter(|it| !it.params.distinct)?;
            let with = |func, part: &str| {
                Expr::AggregateFunction(AggregateFunction { func, ..call.clone() })
                    .alias(format!("__{part}{at}"))
            };
            match call.func.name() {
                "avg" if scope.term(&call.params.args[0])?.kind.is_number() => {
                    parts.extend([
                        with(function::aggregate("sum")?, "value"),
                        with(count_udaf(), "count"),
                    ]);
                }
                "count" | "sum" | "min" | "max" | "bool_and" | "bool_or" => {
                    parts.push(with(call.func.clone(), "value"))
                }
                _ => return None,
            }
        }
        let keys = keys.into_iter().enumerate().map(|(at, key)| key.alias(format!("__part{at}")));
        let plan = LogicalPlan::Aggregate(
            Aggregate::try_new(Arc::new(input.clone()), keys.collect(), parts).ok()?,
        );
        Table::scan_of(self.translate(&plan)?, plan.schema(), self.reader).ok()
    }
}

/// Whether it makes text of a double. That tells -0 from 0, which a `$group` takes as one key.
fn prints_a_double(expr: &Expr, schema: &DFSchema) -> bool {
    let is = |expr: &Expr, kind: Type| expr.get_type(schema).is_ok_and(|it| it == kind.arrow());
    let prints = |part: &Expr| {
        let mut has_double = false;
        part.apply_children(|child| {
            has_double |= is(child, Type::Double);
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(has_double && is(part, Type::Text))
    };
    expr.exists(prints).unwrap_or(true)
}

fn named_as(exprs: impl Iterator<Item = Expr>, schema: &DFSchema) -> Vec<Expr> {
    exprs
        .zip(schema.iter())
        .map(|(it, (table, field))| it.alias_qualified(table.cloned(), field.name()))
        .collect()
}

fn column(name: String) -> Expr {
    Expr::Column(Column::from_name(name))
}

fn as_call(expr: &Expr) -> Option<&AggregateFunction> {
    match expr {
        Expr::Alias(alias) => as_call(&alias.expr),
        Expr::AggregateFunction(call) => Some(call),
        _ => None,
    }
}
