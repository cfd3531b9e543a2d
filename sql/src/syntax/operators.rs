//! Respells operators and special forms as calls of Sonde's functions, or as simpler forms.
//!
//! ```text
//! a / b                   "/"(a, b)
//! t AT TIME ZONE z        timezone(z, t)
//! x::numeric(5, 2)        numeric(x::float8, 5, 2)
//! last(v, t)              first_value(v ORDER BY t DESC NULLS LAST)
//! ```

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CeilFloorKind, DataType, Expr, Function, FunctionArgumentClause,
    FunctionArguments, NamedWindowExpr, OrderByExpr, OrderByOptions, Select, SelectItem,
    TableAlias, TableAliasColumnDef, TableFactor, TableFunctionArgs, TableWithJoins, UnaryOperator,
    VisitMut, VisitorMut, WindowFrameBound, WindowSpec, WindowType, visit_expressions,
};

use super::{
    arguments, as_text, binary, call, cast, function_name, may_be_copied, null, number, quoted,
    take, text, types,
};
use crate::function::LABEL;
use crate::value::{Interval, array_items};

pub fn respell(query: &mut ast::Query) {
    let _ = query.visit(&mut Operators);
}

struct Operators;

impl VisitorMut for Operators {
    type Break = ();

    /// `SELECT generate_series(..)` reads that table.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        if let ([SelectItem::ExprWithAlias { expr, .. }], []) =
            (&mut select.projection[..], &select.from[..])
            && let Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) = expr
            && function_name(name) == "generate_series"
        {
            let relation = TableFactor::Table {
                name: name.clone(),
                args: Some(TableFunctionArgs { args: list.args.clone(), settings: None }),
                alias: None,
                with_hints: Vec::new(),
                version: None,
                with_ordinality: false,
                partitions: Vec::new(),
                json_path: None,
                sample: None,
                index_hints: Vec::new(),
            };
            select.from.push(TableWithJoins { relation, joins: Vec::new() });
            *expr = Expr::Identifier(quoted("generate_series"));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        for definition in &mut select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = &mut definition.1 {
                respell_frame(window);
            }
        }
        ControlFlow::Continue(())
    }

    /// The one column of a series has the series' own name.
    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias, args: Some(_), .. } = factor
            && function_name(name) == "generate_series"
        {
            *name = vec![ast::Ident::new("generate_series")].into();
            let nameless = || TableAlias {
                explicit: true,
                name: quoted("generate_series"),
                columns: Vec::new(),
                at: None,
            };
            let alias = alias.get_or_insert_with(nameless);
            if alias.columns.is_empty() {
                alias
                    .columns
                    .push(TableAliasColumnDef { name: alias.name.clone(), data_type: None });
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Some(respelled) = respelled(expr) {
            *expr = respelled;
        }
        ControlFlow::Continue(())
    }
}

/// It takes parts out of `expr` only if it gives another.
fn respelled(expr: &mut Expr) -> Option<Expr> {
    use BinaryOperator::{
        And, Divide, Eq, GtEq, LtEq, Minus, Modulo, Multiply, NotEq, PGExp, Plus, StringConcat,
    };
    let interval = DataType::Interval { fields: None, precision: None };
    Some(match expr {
        Expr::BinaryOp { left, op: op @ (Plus | Minus | Multiply | Divide | Modulo), right } => {
            call(&op.to_string(), [take(left), take(right)])
        }
        Expr::BinaryOp { left, op: PGExp, right } => call("power", [take(left), take(right)]),
        Expr::BinaryOp { left, op: StringConcat, right } if !matches!(**left, Expr::Array(_)) => {
            binary(
                cast(take(left), DataType::Text),
                StringConcat,
                cast(take(right), DataType::Text),
            )
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr: operand }
            if !matches!(**operand, Expr::Value(_)) =>
        {
            call("*", [take(operand), number(-1)])
        }
        Expr::Between { expr: operand, negated, low, high } if may_be_copied(operand) => {
            let within = binary(
                binary((**operand).clone(), GtEq, take(low)),
                And,
                binary(take(operand), LtEq, take(high)),
            );
            if *negated {
                Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(within) }
            } else {
                within
            }
        }
        Expr::AnyOp { left, compare_op: Eq, right, .. } => in_list(left, right, false)?,
        Expr::AllOp { left, compare_op: NotEq, right } => in_list(left, right, true)?,
        Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } => {
            let escape = Expr::value(escape_char.take()?);
            **pattern = call("like_escape", [take(pattern), escape]);
            return None;
        }
        Expr::Substring {
            expr: whole,
            substring_from: Some(pattern),
            substring_for: None,
            shorthand: false,
            ..
        } if matches!(**pattern, Expr::Value(_)) && as_text(pattern).is_some() => {
            call("array_element", [call("regexp_match", [take(whole), take(pattern)]), number(1)])
        }
        Expr::AtTimeZone { timestamp, time_zone } => {
            call("timezone", [take(time_zone), take(timestamp)])
        }
        Expr::Extract { field, expr: operand, .. } => {
            call("extract", [text(field.to_string().trim_matches('\'')), take(operand)])
        }
        Expr::Ceil {
            expr: operand,
            field: CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime),
        } => call("ceil", [take(operand)]),
        Expr::Floor {
            expr: operand,
            field: CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime),
        } => call("floor", [take(operand)]),
        Expr::Interval(ast::Interval { value, leading_field: None, .. }) => {
            cast(take(value), interval)
        }
        Expr::Interval(ast::Interval {
            value,
            leading_field: Some(unit),
            last_field: None,
            ..
        }) => cast(text(format!("{} {unit}", as_text(value)?)), interval),
        Expr::TypedString(typed) => {
            narrowed(cast(Expr::Value(typed.value.clone()), typed.data_type.clone()))
        }
        Expr::Cast { .. } => narrowed(take(expr)),
        // Text is always compared by its bytes.
        Expr::Collate { expr: operand, collation }
            if matches!(function_name(collation).as_str(), "C" | "default") =>
        {
            take(operand)
        }
        Expr::Function(function) if function_name(&function.name) == "date" => {
            let [operand] = &mut arguments(function)[..] else { return None };
            labelled(cast(take(operand), DataType::Date))
        }
        Expr::Function(function) => return respell_call(function).and(None),
        _ => return None,
    })
}

/// Adds to a cast the rounding or the check of a type that Sonde holds as a wider one.
fn narrowed(cast: Expr) -> Expr {
    let Expr::Cast { data_type, expr: operand, .. } = &cast else { return cast };
    let is_parameter = super::parameter_number(operand).is_some();
    let (name, sizes) = types::name_and_size(data_type);
    let cast = labelled(cast);
    match (name.as_str(), &sizes[..]) {
        _ if is_parameter => cast,
        ("int2" | "int4" | "float4" | "numeric", []) => call(&name, [cast]),
        ("numeric", &[digits]) => call("numeric", [cast, number(digits), number(0)]),
        ("numeric", &[digits, places]) => call("numeric", [cast, number(digits), number(places)]),
        ("varchar", &[length]) => call("left", [cast, number(length)]),
        _ => cast,
    }
}

/// DataFusion tells a query's aggregates and keys apart by their names, in which it leaves out casts.
/// So a cast of a column goes inside a call that names the type, until `analysis` takes that off.
fn labelled(cast: Expr) -> Expr {
    let Expr::Cast { data_type, expr: operand, .. } = &cast else { return cast };
    let first_column = visit_expressions(operand, |part| match part {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    match first_column {
        ControlFlow::Break(()) => {
            call(&format!("{LABEL}{}", types::name_and_size(data_type).0), [cast])
        }
        ControlFlow::Continue(()) => cast,
    }
}

/// For an array that is a constant.
fn in_list(left: &mut Expr, mut array: &mut Expr, negated: bool) -> Option<Expr> {
    while let Expr::Nested(inner) | Expr::Cast { expr: inner, .. } = array {
        array = inner;
    }
    let list = match array {
        Expr::Array(items) => std::mem::take(&mut items.elem),
        _ if super::parameter_number(array).is_some() || *array == null() => vec![null()],
        _ => array_items(as_text(array)?)?
            .into_iter()
            .map(|item| item.map_or_else(null, text))
            .collect(),
    };
    Some(match list.is_empty() {
        true => Expr::value(ast::Value::Boolean(negated)),
        false => Expr::InList { expr: Box::new(take(left)), list, negated },
    })
}

fn respell_call(function: &mut Function) -> Option<()> {
    if let Some(WindowType::WindowSpec(window)) = &mut function.over {
        respell_frame(window);
    }
    let name = function_name(&function.name);
    let own = match name.as_str() {
        "variance" => "var_samp",
        "every" | "bool_and" if function.over.is_some() => "min",
        "bool_or" if function.over.is_some() => "max",
        "every" => "bool_and",
        "first" | "last" if arguments(function).len() == 2 && function.over.is_none() => {
            let time = take(arguments(function).pop()?);
            let FunctionArguments::List(list) = &mut function.args else { return None };
            let options = OrderByOptions { asc: Some(name == "first"), nulls_first: Some(false) };
            list.args.pop();
            list.clauses.push(FunctionArgumentClause::OrderBy(vec![OrderByExpr {
                expr: time,
                options,
                with_fill: None,
            }]));
            "first_value"
        }
        other => other,
    };
    function.name = vec![quoted(own)].into();
    Some(())
}

/// DataFusion wants the distances of a frame as plain constants.
fn respell_frame(window: &mut WindowSpec) {
    for bound in window
        .window_frame
        .iter_mut()
        .flat_map(|it| [Some(&mut it.start_bound), it.end_bound.as_mut()])
    {
        if let Some(
            WindowFrameBound::Preceding(Some(distance))
            | WindowFrameBound::Following(Some(distance)),
        ) = bound
            && let Some(constant) = as_text(distance)
        {
            **distance = match (constant.parse(), Interval::parse(constant)) {
                (Ok(rows), _) => number(rows),
                (_, Some(Interval { months, days, micros })) => Expr::Interval(ast::Interval {
                    value: Box::new(text(format!(
                        "{months} months {days} days {micros} microseconds"
                    ))),
                    leading_field: None,
                    leading_precision: None,
                    last_field: None,
                    fractional_seconds_precision: None,
                }),
                _ => continue,
            };
        }
    }
}
