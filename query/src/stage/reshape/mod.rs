//! Stages that make one document from each: `$project`, `$set`, `$unset` and `$replaceWith`.

mod parse;
mod tree;

use std::borrow::Cow;

use bson::{Bson, Document};

pub(super) use parse::STAGES;

use super::bounds;
use crate::error::Result;
use crate::expression::{CancelCheck, Expr, Scope};
use crate::value::{FieldPath, FieldSet, Value, type_name};
pub(super) use tree::{Node, Tree};

#[derive(Clone, Debug)]
pub struct Reshape {
    mode: Mode,
    tree: Tree,
    /// What the tree's computed fields stand for, or the new root.
    expressions: Vec<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Include,
    Exclude,
    Set,
    Replace,
}

/// Where a top-level field of a stage's output comes from.
pub enum OutputField<'a> {
    /// The input's field at this place.
    Input(usize),
    /// Its name, and its place in [`Reshape::flat_outputs`].
    Computed(&'a str, usize),
}

impl Reshape {
    pub fn apply(&self, document: Document, check: CancelCheck<'_>) -> Result<Document> {
        let values = self.evaluate(&Scope::cancellable(&document, check)?)?;
        self.assemble(document, values)
    }

    pub fn expressions(&self) -> &[Expr] {
        &self.expressions
    }

    /// The values of the expressions, each of which sees the document as it came.
    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Vec<Value>> {
        let mut limit = bounds::OutputLimit::default();
        self.expressions.iter().map(|expr| limit.admit(expr.evaluate(scope)?)).collect()
    }

    /// The output for a document, given those values.
    pub fn assemble(&self, mut document: Document, mut values: Vec<Value>) -> Result<Document> {
        match self.mode {
            Mode::Include => document = self.tree.include(document),
            Mode::Exclude => self.tree.exclude(&mut document),
            Mode::Set => {}
            Mode::Replace => return new_root(values.pop().flatten()),
        }
        self.tree.assign(&mut document, &mut |at| values[at].take());
        Ok(document)
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) -> bool {
        self.expressions.iter().for_each(|expr| expr.add_fields_read(needs));
        if self.mode == Mode::Include {
            // Including `a.b` also shows whether `a` is a document, which any field of it may tell.
            let read = self.tree.fields().filter(|(_, node)| !matches!(node, Node::Computed(_)));
            read.for_each(|(name, _)| needs.add(&FieldPath::lenient(name)));
        }
        matches!(self.mode, Mode::Exclude | Mode::Set)
    }

    /// Whether it names only top-level fields.
    pub fn is_flat(&self) -> bool {
        self.mode != Mode::Replace
            && self.tree.fields().all(|(_, node)| !matches!(node, Node::Nested(_)))
    }

    /// For a flat stage, the fields that come out of a document with these, in their order. One that
    /// is computed may prove to be missing.
    pub fn output_fields(&self, input: &[&str]) -> Vec<OutputField<'_>> {
        let mut computed =
            Vec::from_iter(self.flat_outputs().into_iter().flatten().map(|it| it.0).enumerate());
        let mut fields = Vec::new();
        for (at, name) in input.iter().enumerate() {
            match (self.mode, self.tree.get(name)) {
                (Mode::Set, Some(_)) => {
                    let replacing = computed.extract_if(.., |it| it.1 == *name);
                    fields.extend(replacing.map(|(at, name)| OutputField::Computed(name, at)));
                }
                (Mode::Include, Some(Node::Named)) | (Mode::Exclude | Mode::Set, None) => {
                    fields.push(OutputField::Input(at));
                }
                _ => {}
            }
        }
        fields.extend(computed.into_iter().map(|(at, name)| OutputField::Computed(name, at)));
        fields
    }

    /// Each computed field with its expression, if all are top-level fields.
    pub fn flat_outputs(&self) -> Option<Vec<(&str, &Expr)>> {
        let mut outputs = Vec::new();
        for (name, node) in self.tree.fields() {
            match node {
                Node::Computed(at) => outputs.push((name, &self.expressions[*at])),
                _ if node.any_computed(&|_| true) => return None,
                _ => {}
            }
        }
        (self.mode != Mode::Replace).then_some(outputs)
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        self.source_of(&FieldPath::lenient(name)).is_some_and(|source| source.is_field(name))
    }

    /// An expression on the input that gives what `path` gives on the output, if there is one.
    pub fn source_of(&self, path: &FieldPath) -> Option<Cow<'_, Expr>> {
        let names: Vec<&str> = path.as_str().split('.').collect();
        if self.mode == Mode::Replace {
            let root = self.expressions.first().filter(|root| matches!(root, Expr::Object(_)));
            return within(root?, &names);
        }
        match (self.mode, self.tree.get(names[0])) {
            (_, Some(Node::Computed(at))) => within(&self.expressions[*at], &names[1..]),
            (Mode::Include, None) | (Mode::Exclude, Some(Node::Named)) => {
                Some(Cow::Owned(Expr::Constant(None)))
            }
            (_, None | Some(Node::Named)) => Some(Cow::Owned(Expr::Field(path.clone()))),
            (mode, Some(Node::Nested(inner))) => {
                let is_intact = mode == Mode::Include && inner.passes_whole(&names[1..]);
                is_intact.then(|| Cow::Owned(Expr::Field(path.clone())))
            }
        }
    }

    /// Whether whatever reads `needs` from the output reads every field whose expression may fail.
    pub fn fails_only_within(&self, needs: &FieldSet) -> bool {
        let is_read = |name: &str| needs.has(name);
        match (self.mode, self.expressions.first()) {
            (Mode::Replace, Some(Expr::Object(fields))) => {
                fields.iter().all(|(name, expr)| !expr.computes() || is_read(name))
            }
            (Mode::Replace, _) => false,
            _ => self.tree.fields().all(|(name, node)| {
                !node.any_computed(&|at| self.expressions[at].computes()) || is_read(name)
            }),
        }
    }
}

/// An expression for a path within the value of another.
fn within<'a>(expr: &'a Expr, names: &[&str]) -> Option<Cow<'a, Expr>> {
    let Some((name, rest)) = names.split_first() else { return Some(Cow::Borrowed(expr)) };
    match expr {
        // A dotted path may gather an array of arrays, in which a second path goes no further.
        Expr::Field(path) if !path.as_str().contains('.') => {
            let joined = format!("{}.{}", path.as_str(), names.join("."));
            Some(Cow::Owned(Expr::Field(FieldPath::lenient(&joined))))
        }
        Expr::Object(fields) => match fields.iter().find(|field| field.0 == *name) {
            Some((_, field)) => within(field, rest),
            None => Some(Cow::Owned(Expr::Constant(None))),
        },
        _ => None,
    }
}

pub(super) fn new_root(value: Value) -> Result<Document> {
    let Some(Bson::Document(document)) = value else {
        let found = value.as_ref().map_or("missing", type_name);
        bail!(40228, "a new root must be an object, not {found}; $match such rows out");
    };
    Ok(document)
}
