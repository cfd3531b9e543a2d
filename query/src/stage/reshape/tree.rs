//! The fields that a stage names, nested as they are in a document. An array on the way to one
//! stands for each of its elements, at any depth.

use bson::{Bson, Document};
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::value::Value;

/// In the order written, which is the order in which new fields are added.
#[derive(Clone, Debug, Default)]
pub struct Tree(IndexMap<String, Node, RandomState>);

#[derive(Clone, Debug)]
pub enum Node {
    /// Included or excluded.
    Named,
    /// The position of its expression.
    Computed(usize),
    Nested(Tree),
}

/// Why a path cannot join a tree.
pub enum Collision {
    /// It lies below another.
    Below,
    /// It is another, or holds one.
    At,
}

impl Node {
    pub fn any_computed(&self, test: &impl Fn(usize) -> bool) -> bool {
        match self {
            Self::Named => false,
            Self::Computed(at) => test(*at),
            Self::Nested(tree) => tree.fields().any(|(_, node)| node.any_computed(test)),
        }
    }
}

impl Tree {
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.0.iter().map(|(name, node)| (name.as_str(), node))
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.0.get(name)
    }

    pub fn insert(&mut self, dotted: &str, leaf: Node) -> Result<(), Collision> {
        let Some((name, rest)) = dotted.split_once('.') else {
            if self.get(dotted).is_some() {
                return Err(Collision::At);
            }
            self.0.insert(dotted.into(), leaf);
            return Ok(());
        };
        match self.0.entry(name.into()).or_insert_with(|| Node::Nested(Self::default())) {
            Node::Nested(inner) => inner.insert(rest, leaf),
            _ => Err(Collision::Below),
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.shift_remove(name);
    }

    fn computes(&self) -> bool {
        self.fields().any(|(_, node)| node.any_computed(&|_| true))
    }

    /// Whether an inclusion leaves all that an expression finds at the path.
    pub fn passes_whole(&self, names: &[&str]) -> bool {
        !self.computes()
            && match names.first().and_then(|name| self.get(name)) {
                Some(Node::Nested(inner)) => inner.passes_whole(&names[1..]),
                node => node.is_some(),
            }
    }

    pub fn include(&self, document: Document) -> Document {
        let kept = document.into_iter().filter_map(|(name, value)| match self.get(&name)? {
            Node::Named => Some((name, value)),
            Node::Computed(_) => None,
            Node::Nested(inner) => Some((name, inner.include_within(value)?)),
        });
        kept.collect()
    }

    fn include_within(&self, value: Bson) -> Value {
        match value {
            Bson::Document(fields) => Some(self.include(fields).into()),
            Bson::Array(items) => {
                Some(items.into_iter().filter_map(|item| self.include_within(item)).collect())
            }
            // It holds the place of the document that `assign` makes.
            _ => self.computes().then_some(Bson::Null),
        }
    }

    pub fn exclude(&self, document: &mut Document) {
        for (name, node) in self.fields() {
            match node {
                Node::Nested(inner) => {
                    document.get_mut(name).into_iter().for_each(|v| inner.exclude_within(v));
                }
                _ => drop(document.remove(name)),
            }
        }
    }

    fn exclude_within(&self, value: &mut Bson) {
        match value {
            Bson::Document(fields) => self.exclude(fields),
            Bson::Array(items) => items.iter_mut().for_each(|item| self.exclude_within(item)),
            _ => {}
        }
    }

    /// Sets the computed fields. It asks for each value at most once.
    pub fn assign(&self, document: &mut Document, value: &mut dyn FnMut(usize) -> Value) {
        for (name, node) in self.fields() {
            match node {
                Node::Computed(at) => drop(match value(*at) {
                    Some(value) => document.insert(name, value),
                    None => document.remove(name),
                }),
                Node::Nested(inner) if inner.computes() => {
                    inner.assign_within(document.entry(name).or_insert(Bson::Null), value);
                }
                _ => {}
            }
        }
    }

    fn assign_within(&self, target: &mut Bson, value: &mut dyn FnMut(usize) -> Value) {
        match target {
            Bson::Document(fields) => self.assign(fields, value),
            Bson::Array(items) => {
                let mut taken = std::collections::BTreeMap::new();
                let mut copy = |at| taken.entry(at).or_insert_with(|| value(at)).clone();
                items.iter_mut().for_each(|item| self.assign_within(item, &mut copy));
            }
            _ => {
                let mut fields = Document::new();
                self.assign(&mut fields, value);
                *target = fields.into();
            }
        }
    }
}
