//! From BSON to a [`Reshape`].

use bson::{Bson, Document};

use super::tree::{Collision, Node, Tree};
use super::{Mode, Reshape};
use crate::error::{Error, ErrorKind, Result};
use crate::expression::{Expr, Variables};
use crate::stage::{Parser, Stage, bounds};
use crate::value::{Argument, FieldPath, Number, Signature, is_true};

const REPLACE_ROOT: Signature = Signature::new(40229, 40415).requires(&[("newRoot", 40414)]);

pub(in crate::stage) const STAGES: &[(&str, Parser)] = &[
    ("$project", |operand, variables| project(operand, variables).map(Stage::Reshape)),
    ("$set", set),
    ("$addFields", set),
    ("$unset", |operand, _| unset(operand).map(Stage::Reshape)),
    ("$replaceRoot", replace_root),
    ("$replaceWith", replace_with),
];

impl Reshape {
    fn new(mode: Mode) -> Self {
        Self { mode, tree: Tree::default(), expressions: Vec::new() }
    }

    fn add(&mut self, path: &str, expr: Option<Expr>) -> Result<()> {
        bounds::output_path(path)?;
        let leaf =
            if expr.is_some() { Node::Computed(self.expressions.len()) } else { Node::Named };
        self.expressions.extend(expr);
        self.tree.insert(path, leaf).map_err(|collision| {
            let code = match collision {
                _ if self.mode == Mode::Set => 40176,
                Collision::Below => 31249,
                Collision::At => 31250,
            };
            invalid!(code, "{path:?} overlaps another path of the stage; keep one")
        })
    }
}

fn is_operator(name: &str) -> bool {
    name.starts_with('$') && FieldPath::parse(name).is_err()
}

fn joined(parent: Option<&str>, name: &str) -> String {
    parent.map_or_else(|| name.into(), |parent| format!("{parent}.{name}"))
}

fn project(operand: &Bson, variables: &Variables) -> Result<Reshape> {
    let fields = Argument::new("$project", operand).object(15969)?;
    if fields.is_empty() {
        bail!(51272, "$project needs at least one field");
    }
    let mut reshape = Reshape::new(Mode::Include);
    let mut mode = None;
    add_projected(fields, None, &mut reshape, &mut mode, variables)?;
    // `_id` alone may go against the rest, and is included unless it is named.
    let id = fields.get("_id").and_then(flag);
    reshape.mode = mode.unwrap_or(if id == Some(true) { Mode::Include } else { Mode::Exclude });
    if id == Some(reshape.mode == Mode::Exclude) {
        reshape.tree.remove("_id");
    } else if reshape.mode == Mode::Include && reshape.tree.get("_id").is_none() {
        reshape.add("_id", None)?;
    }
    Ok(reshape)
}

fn flag(value: &Bson) -> Option<bool> {
    (value.as_bool().is_some() || Number::of(value).is_some()).then(|| is_true(Some(value)))
}

fn add_projected(
    fields: &Document,
    parent: Option<&str>,
    reshape: &mut Reshape,
    mode: &mut Option<Mode>,
    variables: &Variables,
) -> Result<()> {
    for (name, source) in fields {
        let path = joined(parent, name);
        if path.ends_with(".$") {
            bail!(31324, "$project cannot use the positional {path:?}; use $filter");
        }
        let (wanted, conflict, expr) = match (source, flag(source)) {
            (_, Some(_)) if path == "_id" => {
                reshape.add(&path, None)?;
                continue;
            }
            (_, Some(true)) => (Mode::Include, 31253, None),
            (_, Some(false)) => (Mode::Exclude, 31254, None),
            (Bson::Document(inner), _) if inner.is_empty() => {
                bail!(51270, "$project gives {path:?} an empty object; use $literal");
            }
            (Bson::Document(inner), _)
                if inner.len() > 1 || !inner.keys().all(|k| is_operator(k)) =>
            {
                add_projected(inner, Some(&path), reshape, mode, variables)?;
                continue;
            }
            (Bson::Document(call), _) => (Mode::Include, 31252, Some(projected(call, variables)?)),
            _ => (Mode::Include, 31310, Some(Expr::parse(source, variables)?)),
        };
        reshape.add(&path, expr)?;
        if *mode.get_or_insert(wanted) != wanted {
            bail!(
                conflict,
                "$project cannot both exclude fields and include or compute them, as it does at \
                 {path:?}; use $set and $unset"
            );
        }
    }
    Ok(())
}

/// `$project` has a code of its own for an unknown operator, but only for the outermost.
fn projected(call: &Document, variables: &Variables) -> Result<Expr> {
    Expr::parse(&call.into(), variables).map_err(|error| {
        let is_unknown = |name: &String| {
            let alone = Expr::parse(&bson::bson!({ name: [] }), variables);
            alone.is_err_and(|error| error.code() == 168)
        };
        match error.code() == 168 && call.keys().all(is_unknown) {
            true => Error::new(ErrorKind::Unsupported, 31325, error.to_string()),
            false => error,
        }
    })
}

fn set(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let mut reshape = Reshape::new(Mode::Set);
    add_assigned(Argument::new("$set", operand).object(40272)?, None, &mut reshape, variables)?;
    Ok(Stage::Reshape(reshape))
}

fn add_assigned(
    fields: &Document,
    parent: Option<&str>,
    reshape: &mut Reshape,
    variables: &Variables,
) -> Result<()> {
    for (name, source) in fields {
        let path = joined(parent, name);
        if parent.is_some() && name.contains('.') {
            bail!(40183, "{name:?} has a dot inside an object; write {path:?} instead");
        }
        let inner = source.as_document().filter(|inner| !inner.is_empty());
        match inner.map(|inner| (inner, inner.keys().find(|key| is_operator(key)))) {
            Some((inner, None)) => add_assigned(inner, Some(&path), reshape, variables)?,
            Some((inner, Some(operator))) if inner.len() > 1 => {
                bail!(40181, "{operator} must be the only field of {path:?}");
            }
            _ => reshape.add(&path, Some(Expr::parse(source, variables)?))?,
        }
    }
    Ok(())
}

fn unset(operand: &Bson) -> Result<Reshape> {
    let wanted = "a field's name or an array of them";
    let refuse = |code| Argument::new("$unset", operand).malformed(code, wanted);
    let names = match operand {
        Bson::String(_) => std::slice::from_ref(operand),
        Bson::Array(names) if names.is_empty() => return Err(refuse(31119)),
        Bson::Array(names) => names,
        _ => return Err(refuse(31002)),
    };
    let mut reshape = Reshape::new(Mode::Exclude);
    for name in names {
        reshape.add(name.as_str().ok_or_else(|| refuse(31120))?, None)?;
    }
    Ok(reshape)
}

fn replace_root(operand: &Bson, variables: &Variables) -> Result<Stage> {
    replace_with(REPLACE_ROOT.check("$replaceRoot", operand)?.arg("newRoot").or_null(), variables)
}

fn replace_with(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let expressions = vec![Expr::parse(operand, variables)?];
    Ok(Stage::Reshape(Reshape { expressions, ..Reshape::new(Mode::Replace) }))
}
