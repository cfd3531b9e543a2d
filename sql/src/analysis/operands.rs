//! Brings the operands of a comparison, or the branches of a choice, to the type that PostgreSQL would.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, lit};

use super::{Analysis, type_of};
use crate::error::refuse;
use crate::function::Function;
use crate::value::Type;

fn is_quoted(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(expr, Expr::Literal(..)) && type_of(expr, schema) == Some(Type::Text)
}

/// `syntax::tuples` has spelled out the comparisons of rows that Sonde has.
fn refuse_rows(expr: &Expr, schema: &DFSchema) -> Result<()> {
    if matches!(expr.get_type(schema), Ok(DataType::Struct(_))) {
        refuse!(
            FEATURE_NOT_SUPPORTED,
            "rows cannot be compared in this way; compare their columns"
        );
    }
    Ok(())
}

pub(super) fn is_comparison(operator: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

impl Analysis {
    pub(super) fn unify(&self, mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
        match &mut expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => {
                self.compare(vec![left, right], schema)?;
            }
            Expr::InList(list) => {
                self.compare(
                    [&mut *list.expr].into_iter().chain(&mut list.list).collect(),
                    schema,
                )?;
            }
            Expr::Case(case) => {
                let (tests, results): (Vec<_>, Vec<_>) = case
                    .when_then_expr
                    .iter_mut()
                    .map(|(when, then)| (&mut **when, &mut **then))
                    .unzip();
                if let Some(operand) = &mut case.expr {
                    self.compare([&mut **operand].into_iter().chain(tests).collect(), schema)?;
                }
                let mut results =
                    Vec::from_iter(results.into_iter().chain(case.else_expr.as_deref_mut()));
                self.convert(&mut results, schema)?;
            }
            Expr::WindowFunction(call) if matches!(call.fun.name(), "lag" | "lead") => {
                if let [value, _, default] = &mut call.params.args[..]
                    && self.convert(&mut [&mut *value, default], schema)? == Some(Type::Double)
                    && type_of(value, schema) == Some(Type::Integer)
                {
                    *value = cast(value.clone(), Type::Double.arrow());
                }
            }
            Expr::IsNull(operand) | Expr::IsNotNull(operand) => refuse_rows(operand, schema)?,
            Expr::ScalarFunction(call) => match call.func.name() {
                // DataFusion's tells 0 from -0, and adding 0 makes both the first.
                "nullif"
                    if self.convert(&mut Vec::from_iter(&mut call.args), schema)?
                        == Some(Type::Double) =>
                {
                    for argument in &mut call.args {
                        *argument =
                            Function::call("+", vec![argument.clone(), lit(0.0)], &self.clock)?;
                    }
                }
                "coalesce" | "greatest" | "least" => {
                    self.convert(&mut Vec::from_iter(&mut call.args), schema)?;
                }
                "concat" | "concat_ws" => {
                    let is_other =
                        |it: &&mut Expr| type_of(it, schema).is_some_and(|it| it != Type::Text);
                    for argument in call.args.iter_mut().filter(is_other) {
                        // These two print a boolean as one letter, where a cast spells it out.
                        *argument = match type_of(argument, schema) {
                            Some(Type::Bool) => datafusion::functions::expr_fn::left(
                                cast(argument.clone(), Type::Text.arrow()),
                                lit(1i64),
                            ),
                            _ => cast(argument.clone(), Type::Text.arrow()),
                        };
                    }
                }
                _ => {}
            },
            _ => {}
        }
        Ok(expr)
    }

    fn compare(&self, mut operands: Vec<&mut Expr>, schema: &DFSchema) -> Result<()> {
        operands.iter().try_for_each(|it| refuse_rows(it, schema))?;
        // Arrow would put any month after any number of days.
        if self.convert(&mut operands, schema)? == Some(Type::Interval) {
            for operand in operands {
                *operand = Function::call("interval_length", vec![operand.clone()], &self.clock)?;
            }
        }
        Ok(())
    }

    /// Returns their common type, if they have one of Sonde's.
    fn convert(&self, operands: &mut [&mut Expr], schema: &DFSchema) -> Result<Option<Type>> {
        let mut common = None;
        let typed = operands.iter().filter(|it| !is_quoted(it, schema));
        for own in typed.filter_map(|it| type_of(it, schema)) {
            common = match common {
                None => Some(own),
                Some(known) if known == own || own.widens_to(known) => Some(known),
                Some(known) if known.widens_to(own) => Some(own),
                Some(_) if !self.is_strict => return Ok(None),
                Some(known) => {
                    let note = match known == Type::Text || own == Type::Text {
                        true => " A field that has held both numbers and text is text",
                        false => "",
                    };
                    let (known, own) = (known.name(), own.name());
                    refuse!(
                        UNDEFINED_FUNCTION,
                        "cannot match {known} with {own}; cast one of them.{note}"
                    )
                }
            };
        }
        let Some(common) = common else { return Ok(None) };
        for operand in operands {
            // An integer is best compared with a constant as it is, so coercion is left to do that.
            if type_of(operand, schema).is_some_and(|own| own != common && !own.is_number()) {
                **operand = cast(operand.clone(), common.arrow());
            }
        }
        Ok(Some(common))
    }
}
