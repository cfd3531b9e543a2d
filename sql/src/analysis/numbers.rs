//! Finds which numbers PostgreSQL would hold as `numeric`, and makes them act as one.
//!
//! | Expression | As a `bigint` or a double | As a `numeric` |
//! |---|---|---|
//! | `sum(n) / count(*)` of 1 and 2 | 1 | 1.5 |
//! | `round(2.5)`, `2.5::int` | 2 | 3 |
//! | `0.1 + 0.2 = 0.3` | false | true |

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, cast, lit};

use super::operands::is_comparison;
use super::type_of;
use crate::function::{Clock, Function};
use crate::value::Type;

/// PostgreSQL's type of a number. An operator gives the greatest of its operands'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    NoNumber,
    Integer,
    Bigint,
    Numeric,
    /// A `numeric` with decimals that a double holds only nearly.
    Decimal,
    Double,
}

/// The classes of the columns that a node's expressions read.
pub(super) struct Classes(HashMap<Column, Class>);

impl Classes {
    pub fn of_inputs(node: &LogicalPlan) -> Self {
        let columns =
            |input: &LogicalPlan| input.schema().columns().into_iter().zip(of_plan(input));
        Self(node.inputs().into_iter().flat_map(columns).collect())
    }

    pub fn rewrite(&self, mut expr: Expr, schema: &DFSchema, clock: &Arc<Clock>) -> Result<Expr> {
        let is_numeric = |it: &Expr| matches!(self.of(it, schema), Class::Numeric | Class::Decimal);
        let rounded = |it: &Expr| Function::call("round", vec![it.clone(), lit(0i64)], clock);
        // The error of a double must go before it can tip a result over an edge.
        let clean = |it: &mut Expr| -> Result<()> {
            if self.of(it, schema) == Class::Decimal && !matches!(it, Expr::Literal(..)) {
                *it = Function::call("numeric", vec![it.clone()], clock)?;
            }
            Ok(())
        };
        let is_arithmetic =
            matches!(&expr, Expr::ScalarFunction(it) if matches!(it.name(), "+" | "-" | "*"));
        if is_arithmetic && self.of(&expr, schema) == Class::Integer {
            return Ok(Function::call("int4", vec![expr], clock)?);
        }
        match &mut expr {
            Expr::ScalarFunction(call) => match (call.func.name(), &mut call.args[..]) {
                ("round", [x]) if is_numeric(x) => return Ok(rounded(x)?),
                ("floor" | "ceil" | "ceiling" | "trunc" | "sign", [x]) => clean(x)?,
                ("/", both) if both.iter().any(is_numeric) => {
                    for operand in
                        both.iter_mut().filter(|it| type_of(it, schema) == Some(Type::Integer))
                    {
                        *operand = Function::call("as_numeric", vec![operand.clone()], clock)?;
                    }
                }
                _ => {}
            },
            Expr::Cast(conversion) if type_of(&conversion.expr, schema) == Some(Type::Double) => {
                match Type::of(conversion.field.data_type()) {
                    Some(Type::Integer) if is_numeric(&conversion.expr) => {
                        return Ok(cast(rounded(&conversion.expr)?, Type::Integer.arrow()));
                    }
                    _ => clean(&mut conversion.expr)?,
                }
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => {
                clean(left)?;
                clean(right)?;
            }
            _ => {}
        }
        Ok(expr)
    }

    fn of(&self, expr: &Expr, schema: &DFSchema) -> Class {
        let by_type = || of_type(type_of(expr, schema));
        let (name, arguments) = match expr {
            Expr::Alias(alias) => return self.of(&alias.expr, schema),
            Expr::Negative(operand) => return self.of(operand, schema),
            Expr::Column(column) => return self.0.get(column).copied().unwrap_or_else(by_type),
            Expr::Literal(ScalarValue::Int64(Some(it)), _) if i32::try_from(*it).is_ok() => {
                return Class::Integer;
            }
            // A fraction such as 0.5 or 0.25 is exact.
            Expr::Literal(ScalarValue::Float64(Some(it)), _) if (it * 1024.0).fract() == 0.0 => {
                return Class::Numeric;
            }
            Expr::Literal(ScalarValue::Float64(_), _) => return Class::Decimal,
            Expr::Case(case) => {
                let results = case.when_then_expr.iter().map(|it| &it.1).chain(&case.else_expr);
                return results.map(|it| self.of(it, schema)).max().unwrap_or(Class::NoNumber);
            }
            Expr::ScalarFunction(call) => (call.name(), &call.args),
            Expr::AggregateFunction(call) => (call.func.name(), &call.params.args),
            Expr::WindowFunction(call) => (call.fun.name(), &call.params.args),
            _ => return by_type(),
        };
        let classes = Vec::from_iter(arguments.iter().map(|it| self.of(it, schema)));
        let greatest = classes.iter().copied().max().unwrap_or(Class::NoNumber);
        let is_numeric = matches!(greatest, Class::Numeric | Class::Decimal);
        match (name, greatest) {
            ("numeric", _) => Class::Decimal,
            ("round" | "trunc", _) if classes.len() == 2 => Class::Decimal,
            ("extract" | "as_numeric", _) => Class::Numeric,
            (
                "int2" | "int4" | "length" | "char_length" | "character_length" | "strpos"
                | "ntile" | "width_bucket",
                _,
            ) => Class::Integer,
            (_, Class::NoNumber) => by_type(),
            ("sum", Class::Integer) => Class::Bigint,
            ("sum", _) | ("avg" | "stddev" | "stddev_pop" | "var" | "var_pop", _) => {
                greatest.max(Class::Numeric)
            }
            ("floor" | "ceil" | "ceiling" | "round" | "trunc" | "sign", _) if is_numeric => {
                Class::Numeric
            }
            ("sqrt" | "power" | "pow" | "ln" | "log" | "exp", _) if is_numeric => Class::Decimal,
            ("lag" | "lead" | "nth_value" | "percentile_disc", _) => classes[0],
            // A time may have a number as its other operand.
            ("+" | "-" | "*" | "/", _) if classes.contains(&Class::NoNumber) => by_type(),
            (
                "+" | "-" | "*" | "/" | "%" | "mod" | "abs" | "coalesce" | "nullif" | "greatest"
                | "least",
                _,
            )
            | ("min" | "max" | "first_value" | "last_value", _) => greatest,
            _ => by_type(),
        }
    }
}

fn of_type(kind: Option<Type>) -> Class {
    match kind {
        Some(Type::Integer) => Class::Bigint,
        Some(Type::Double) => Class::Double,
        _ => Class::NoNumber,
    }
}

/// The class of each of a plan's columns.
fn of_plan(plan: &LogicalPlan) -> Vec<Class> {
    let inputs = plan.inputs();
    let below = Vec::from_iter(inputs.iter().map(|it| of_plan(it)));
    let empty = DFSchema::empty();
    let schema = inputs.first().map_or(&empty, |it| it.schema());
    let classes =
        Classes(schema.columns().into_iter().zip(below.iter().flatten().copied()).collect());
    let of_all = |exprs: &[Expr]| Vec::from_iter(exprs.iter().map(|it| classes.of(it, schema)));
    let greatest =
        |a: Vec<Class>, b: Vec<Class>| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect();
    let found = match plan {
        LogicalPlan::Projection(it) => of_all(&it.expr),
        LogicalPlan::Aggregate(it) => [of_all(&it.group_expr), of_all(&it.aggr_expr)].concat(),
        LogicalPlan::Window(it) => [below.concat(), of_all(&it.window_expr)].concat(),
        LogicalPlan::Values(it) => {
            it.values.iter().map(|row| of_all(row)).reduce(greatest).unwrap_or_default()
        }
        LogicalPlan::Union(_) => below.into_iter().reduce(greatest).unwrap_or_default(),
        _ => below.concat(),
    };
    let fields = plan.schema().fields();
    if found.len() == fields.len() {
        return found;
    }
    fields.iter().map(|field| of_type(Type::of(field.data_type()))).collect()
}
