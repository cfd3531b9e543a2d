//! `$let`, `$map`, `$filter` and `$reduce`, which evaluate a body with variables of its own.

use bson::{Bson, Document};

use super::operators::{int, mismatch};
use super::syntax::Named;
use super::syntax::Need::{Optional, Required};
use super::{Expr, Scope, Variables, evaluate_all};
use crate::error::{Error, Result, code};
use crate::value::{Value, is_true, present};

pub(super) const NAMES: [&str; 4] = ["$let", "$map", "$filter", "$reduce"];

const LET: Named = Named {
    parameters: &[("vars", Required(16876)), ("in", Required(16877))],
    not_object: 16874,
    unknown: 16875,
};
const MAP: Named = Named {
    parameters: &[
        ("input", Required(16880)),
        ("in", Required(16882)),
        ("as", Optional),
        ("arrayIndexAs", Optional),
    ],
    not_object: 16878,
    unknown: 16879,
};
const FILTER: Named = Named {
    parameters: &[
        ("input", Required(28648)),
        ("cond", Required(28650)),
        ("limit", Optional),
        ("as", Optional),
        ("arrayIndexAs", Optional),
    ],
    not_object: 28646,
    unknown: 28647,
};
const REDUCE: Named = Named {
    parameters: &[
        ("input", Required(40077)),
        ("initialValue", Required(40078)),
        ("in", Required(40079)),
        ("as", Optional),
        ("valueAs", Optional),
        ("arrayIndexAs", Optional),
    ],
    not_object: 40075,
    unknown: 40076,
};

/// The arguments that name a loop's variables, and the names that those have otherwise.
const LOOP_VARIABLES: [(&str, &str); 3] =
    [("as", "this"), ("arrayIndexAs", "IDX"), ("valueAs", "value")];

#[derive(Clone, Debug)]
pub struct Binding {
    form: Form,
    /// Evaluated outside: the values of `$let`, or a loop's array and its limit or initial value.
    inputs: Vec<Expr>,
    /// The slot of the first variable.
    first: usize,
    body: Expr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Let,
    Map,
    Filter,
    Reduce,
}

impl Binding {
    pub(super) fn parse(name: &str, operand: &Bson, outer: &Variables) -> Result<Self> {
        let (form, syntax, body) = match name {
            "$let" => (Form::Let, LET, "in"),
            "$map" => (Form::Map, MAP, "in"),
            "$filter" => (Form::Filter, FILTER, "cond"),
            _ => (Form::Reduce, REDUCE, "in"),
        };
        let given = syntax.fields(name, operand)?;
        let (sources, inner) = match form {
            Form::Let => let_variables(given, outer)?,
            _ => loop_variables(form, given, outer)?,
        };
        let inputs = sources.into_iter().map(|source| Expr::parse(source, outer));
        let inputs = inputs.collect::<Result<_>>()?;
        let body = Expr::parse(given.get(body).unwrap_or(&Bson::Null), &inner)?;
        Ok(Self { form, inputs, first: outer.depth(), body })
    }

    pub(super) fn children(&self) -> Vec<&Expr> {
        self.inputs.iter().chain([&self.body]).collect()
    }

    pub(super) fn evaluate(&self, scope: &Scope<'_>) -> Result<Value> {
        let (inputs, mut hold) = evaluate_all(self.inputs.iter(), scope)?;
        let (subject, code) = match self.form {
            Form::Let => return self.body.evaluate(&scope.with(self.first, &inputs)),
            Form::Map => ("the input of $map", 16883),
            Form::Filter => ("the input of $filter", 28651),
            Form::Reduce => ("the input of $reduce", 40080),
        };
        let mut inputs = inputs.into_iter();
        let (items, second) = match inputs.next().flatten() {
            Some(Bson::Array(items)) if items.is_empty() && self.form == Form::Filter => {
                (items, None)
            }
            Some(Bson::Array(items)) => (items, inputs.next().flatten()),
            None | Some(Bson::Null | Bson::Undefined) => return Ok(Some(Bson::Null)),
            Some(other) => return Err(mismatch(subject, code, "an array", &other)),
        };
        let steps =
            items.into_iter().zip(0..).map(|(item, at)| [Some(item), Some(Bson::Int32(at))]);
        let mut results = Vec::new();
        match self.form {
            Form::Reduce => {
                let step = |value, [item, at]: [Value; 2]| self.step(scope, &[item, at, value]);
                return { steps }.try_fold(second, step);
            }
            Form::Filter => {
                let limit = present(second.as_ref()).map_or(Ok(usize::MAX), filter_limit)?;
                for mut values in steps {
                    if results.len() == limit {
                        break;
                    } else if is_true(self.step(scope, &values)?.as_ref()) {
                        results.extend(values[0].take());
                    }
                }
            }
            _ => {
                for values in steps {
                    let result = self.step(scope, &values)?;
                    hold.add(result.as_ref())?;
                    results.push(result.unwrap_or(Bson::Null));
                }
            }
        }
        Ok(Some(Bson::Array(results)))
    }

    fn step(&self, scope: &Scope<'_>, values: &[Value]) -> Result<Value> {
        let mut hold = scope.hold();
        values.iter().try_for_each(|value| hold.add(value.as_ref()))?;
        self.body.evaluate(&scope.with(self.first, values))
    }
}

fn let_variables<'a>(given: &'a Document, outer: &Variables) -> Result<(Vec<&'a Bson>, Variables)> {
    let Some(Bson::Document(definitions)) = given.get("vars") else {
        return Err(mismatch("the vars of $let", 10065, "an object", given.get("vars")));
    };
    Variables::check_count(definitions)?;
    let mut inner = outer.clone();
    for name in definitions.keys() {
        if name != "CURRENT" {
            Variables::check_name(name)?;
        }
        inner = inner.with_local(name);
    }
    Ok((definitions.values().collect(), inner))
}

fn loop_variables<'a>(
    form: Form,
    given: &'a Document,
    outer: &Variables,
) -> Result<(Vec<&'a Bson>, Variables)> {
    let mut names = Vec::new();
    for &(field, default) in &LOOP_VARIABLES[..if form == Form::Reduce { 3 } else { 2 }] {
        let chosen = given.get(field).map(|name| name.as_str().unwrap_or_default());
        chosen.map(Variables::check_name).transpose()?;
        let name = chosen.unwrap_or(default);
        if names.contains(&name) {
            let message = format!("two variables of one loop are both named {name:?}");
            return Err(Error::invalid(code::FAILED_TO_PARSE, message));
        }
        names.push(name);
    }
    let sources = ["input", "limit", "initialValue"].into_iter().filter_map(|name| given.get(name));
    Ok((sources.collect(), names.into_iter().fold(outer.in_branch(), Variables::with_local)))
}

fn filter_limit(limit: &Bson) -> Result<usize> {
    let subject = "the limit of $filter";
    let count = usize::try_from(int(subject, 327391, limit)?).ok().filter(|count| *count > 0);
    count.ok_or_else(|| mismatch(subject, 327392, "a number above 0", limit))
}
