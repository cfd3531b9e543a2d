//! `$let`, `$map`, `$filter` and `$reduce`, which evaluate a body with variables of its own.

use bson::Bson;

use super::{Expr, Scope, Variables, evaluate_all};
use crate::error::{Result, code};
use crate::value::{Argument, Options, Signature, Value, is_true};

const LET: Signature = Signature::new(16874, 16875).requires(&[("vars", 16876), ("in", 16877)]);
const MAP: Signature = Signature::new(16878, 16879)
    .requires(&[("input", 16880), ("in", 16882)])
    .accepts(&["as", "arrayIndexAs"]);
const FILTER: Signature = Signature::new(28646, 28647)
    .requires(&[("input", 28648), ("cond", 28650)])
    .accepts(&["limit", "as", "arrayIndexAs"]);
const REDUCE: Signature = Signature::new(40075, 40076)
    .requires(&[("input", 40077), ("initialValue", 40078), ("in", 40079)])
    .accepts(&["as", "valueAs", "arrayIndexAs"]);

/// The arguments that name a loop's variables, each with the default name.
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
    /// `None` if the name is not that of one of the four operators.
    pub(super) fn parse(name: &str, operand: &Bson, outer: &Variables) -> Result<Option<Self>> {
        let (form, signature, body) = match name {
            "$let" => (Form::Let, LET, "in"),
            "$map" => (Form::Map, MAP, "in"),
            "$filter" => (Form::Filter, FILTER, "cond"),
            "$reduce" => (Form::Reduce, REDUCE, "in"),
            _ => return Ok(None),
        };
        let options = signature.check(name, operand)?;
        let (sources, inner) = match form {
            Form::Let => let_variables(&options, outer)?,
            _ => loop_variables(form, &options, outer)?,
        };
        let inputs = Expr::parse_all(sources, outer)?;
        let body = Expr::parse(options.arg(body).or_null(), &inner)?;
        Ok(Some(Self { form, inputs, first: outer.depth(), body }))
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
            Some(Bson::Array(items)) => (items, inputs.next().flatten()),
            None | Some(Bson::Null | Bson::Undefined) => return Ok(Some(Bson::Null)),
            Some(other) => return Err(Argument::new(subject, &other).mismatch(code, "an array")),
        };
        let is_empty = items.is_empty();
        let steps =
            items.into_iter().zip(0..).map(|(item, at)| [Some(item), Some(Bson::Int32(at))]);
        let mut results = Vec::new();
        match self.form {
            Form::Reduce => {
                let step = |value, [item, at]: [Value; 2]| self.step(scope, &[item, at, value]);
                return { steps }.try_fold(second, step);
            }
            // MongoDB does not check the limit for an empty array.
            Form::Filter if is_empty => {}
            Form::Filter => {
                let limit = Argument::new("the limit of $filter", &second).present();
                let limit = limit.map_or(Ok(usize::MAX), filter_limit)?;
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

/// The sources of a binding's inputs, and the variables that its body sees.
type Declared<'a> = Result<(Vec<&'a Bson>, Variables)>;

fn let_variables<'a>(options: &Options<'a>, outer: &Variables) -> Declared<'a> {
    let definitions = options.arg("vars").object(10065)?;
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

fn loop_variables<'a>(form: Form, options: &Options<'a>, outer: &Variables) -> Declared<'a> {
    let mut names = Vec::new();
    for &(field, default) in &LOOP_VARIABLES[..if form == Form::Reduce { 3 } else { 2 }] {
        let chosen = options.get(field).map(|name| name.as_str().unwrap_or_default());
        chosen.map(Variables::check_name).transpose()?;
        let name = chosen.unwrap_or(default);
        if names.contains(&name) {
            bail!(code::FAILED_TO_PARSE, "two variables of one loop are both named {name:?}");
        }
        names.push(name);
    }
    let sources =
        ["input", "limit", "initialValue"].into_iter().filter_map(|name| options.get(name));
    Ok((sources.collect(), names.into_iter().fold(outer.in_branch(), Variables::with_local)))
}

fn filter_limit(limit: Argument<'_>) -> Result<usize> {
    let count = usize::try_from(limit.int(327391)?).ok().filter(|count| *count > 0);
    count.ok_or_else(|| limit.mismatch(327392, "a number above 0"))
}
