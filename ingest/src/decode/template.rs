//! The fast path for JSON, which expects a message to be spelled like an earlier one.
//!
//! Messages of one stream differ in their values and little else. A *template* is the text
//! between a message's values, and templates that start alike share a tree:
//!
//! ```text
//! {"deviceId":  _  ,"timestamp":  _  ,"t":  _  }
//!                                              ,"alarm":{"code":  _  }}
//! ```
//!
//! Matching is then a comparison of bytes and one lexed value per field: no key is parsed, hashed
//! or looked up. A value may be of any type, so `25` turning into `24.6` needs no new template.

use jiter::{Jiter, Peek};
use sonde_model::{Path, ReadingsSpec, ShapeId};

use super::limits::SURELY_SMALL_BYTES;
use super::row::{Role, RowWriter, Slot};
use super::scalar::{self, Scalar};
use super::typed_template::{TypedTemplate, strip};
use super::{Envelope, json};
use crate::time;

/// These bound the memory and the search that a stream of ever-changing field names can cause.
const MAX_NODES: usize = 8192;
const MAX_BRANCHES: usize = 64;
const MAX_DEPTH: usize = 16;
/// This many messages alike in a row make a typed template. It lasts while it fits two in three.
const PROMOTION_STREAK: u32 = 16;
/// A typed template that did not last is tried again after this many more.
const RETRY_STREAK: u32 = 256;

/// How a leaf is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Syntax {
    /// Anything but an object.
    Bare,
    /// The string or number inside `{"$date": ..}`.
    Date,
    /// An object that is one value: empty, or Extended JSON.
    Wrapped,
}

/// Literal text, followed by a leaf value or by the object's end.
struct Node {
    literal: Box<[u8]>,
    leaf: Option<(Syntax, Slot)>,
    /// The first of the nodes that may follow this one.
    child: Option<u32>,
    /// The node to try if this one does not match.
    sibling: Option<u32>,
    parent: Option<u32>,
}

/// The tree of templates, whose first node is the root.
#[derive(Default)]
pub(super) struct Templates {
    nodes: Vec<Node>,
    /// The last message's final node and shape, and how many messages in a row have had those.
    last_match: (u32, Option<ShapeId>),
    streak: u32,
    typed: Option<TypedTemplate>,
    /// Rises as the typed template fits, and falls as it does not.
    credit: u32,
}

impl Templates {
    /// Adds the object that `text` starts with if a template fits it, and returns its length.
    #[inline(never)]
    pub(super) fn decode(
        &mut self,
        text: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<usize> {
        if let Some(typed) = &mut self.typed {
            if let Some(length) = typed.decode(text, row, |_| true) {
                self.credit = PROMOTION_STREAK.min(self.credit + 1);
                return Some(length);
            }
            self.credit = self.credit.saturating_sub(2);
            self.typed.take_if(|_| self.credit == 0);
        }
        let (length, last) = self.walk(text, row, envelope)?;
        let matched = (last, row.builder.batch().shape.last().copied());
        let repeats = std::mem::replace(&mut self.last_match, matched) == matched;
        self.streak = if repeats { self.streak % RETRY_STREAK + 1 } else { 1 };
        if self.streak == PROMOTION_STREAK && self.typed.is_none() {
            (self.typed, self.credit) = (self.typed_template_to(last, row), PROMOTION_STREAK);
        }
        Some(length)
    }

    /// Adds whole lines while the typed template fits. Returns their length and their number.
    pub(super) fn decode_lines(&mut self, text: &[u8], row: &mut RowWriter) -> (usize, u64) {
        let Some(typed) = &mut self.typed else { return (0, 0) };
        let (length, lines) = typed.decode_lines(text, row);
        self.credit = u64::from(PROMOTION_STREAK).min(u64::from(self.credit) + lines) as u32;
        (length, lines)
    }

    fn typed_template_to(&self, last: u32, row: &RowWriter) -> Option<TypedTemplate> {
        let path = std::iter::successors(Some(last), |&at| self.nodes[at as usize].parent);
        let nodes: Vec<&Node> = path.map(|at| &self.nodes[at as usize]).collect();
        let is_bare = |node: &&Node| node.leaf.as_ref().is_none_or(|leaf| leaf.0 == Syntax::Bare);
        let literals = nodes.iter().rev().map(|node| node.literal.clone());
        nodes.iter().all(is_bare).then(|| TypedTemplate::new(literals.collect(), row))?
    }

    /// Matches an object against the tree, and adds its row. Returns its length and its last node.
    fn walk(
        &mut self,
        text: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<(usize, u32)> {
        row.begin();
        let (mut rest, mut at) = (text, 0);
        loop {
            let node = self.nodes.get_mut(at as usize)?;
            if let Some(value) = strip(rest, &node.literal) {
                let Some((syntax, slot)) = &mut node.leaf else {
                    let length = Some(text.len() - value.len());
                    let length = length.filter(|&length| length <= SURELY_SMALL_BYTES)?;
                    return row.commit(envelope).map(|()| (length, at));
                };
                if let Some(length) = read_leaf(value, *syntax, slot, row) {
                    (rest, at) = (&value[length..], node.child?);
                    continue;
                }
            }
            at = node.sibling?;
        }
    }

    /// Makes a template of the object that `text` starts with, unless it is too unusual.
    pub(super) fn learn(&mut self, text: &[u8], spec: &ReadingsSpec) -> Option<()> {
        let (leaves, length) = find_leaves(text)?;
        if self.nodes.len() + leaves.len() >= MAX_NODES {
            self.nodes.clear();
        }
        let (mut from, mut parent) = (0, None);
        for leaf in leaves {
            let slot = Slot::new(leaf.path, spec);
            parent =
                Some(self.branch(parent, &text[from..leaf.start], Some((leaf.syntax, slot)))?);
            from = leaf.end;
        }
        self.branch(parent, &text[from..length], None).map(drop)
    }

    /// Finds or adds a node among those that follow `parent`.
    fn branch(
        &mut self,
        parent: Option<usize>,
        literal: &[u8],
        leaf: Option<(Syntax, Slot)>,
    ) -> Option<usize> {
        let first = parent.map_or((!self.nodes.is_empty()).then_some(0), |at| self.nodes[at].child);
        let syntax = |leaf: &Option<(Syntax, Slot)>| leaf.as_ref().map(|leaf| leaf.0);
        let (mut last, mut branches) = (None, 0);
        for at in std::iter::successors(first, |&at| self.nodes[at as usize].sibling) {
            let node = &self.nodes[at as usize];
            if *node.literal == *literal && syntax(&node.leaf) == syntax(&leaf) {
                return Some(at as usize);
            }
            (last, branches) = (Some(at as usize), branches + 1);
        }
        if branches == MAX_BRANCHES {
            // Names that never come again must not keep out, or stand before, those that do.
            self.nodes.clear();
            return None;
        }
        let new = self.nodes.len();
        let literal = literal.into();
        let above = parent.map(|at| at as u32);
        self.nodes.push(Node { literal, leaf, child: None, sibling: None, parent: above });
        match (last, parent) {
            (Some(last), _) => self.nodes[last].sibling = Some(new as u32),
            (None, Some(parent)) => self.nodes[parent].child = Some(new as u32),
            (None, None) => {}
        }
        Some(new)
    }
}

/// Puts the value that `text` starts with in the row, and returns its length. On `None` the row
/// is as it was.
#[inline(always)]
fn read_leaf(text: &[u8], syntax: Syntax, slot: &mut Slot, row: &mut RowWriter) -> Option<usize> {
    match (syntax, *text.first()?) {
        (Syntax::Bare, b'"') => match scalar::plain_string(text) {
            Some(string) => row.put(slot, Scalar::Text(string)).map(|()| string.len() + 2),
            None => read_escaped(text, slot, row),
        },
        // An arm for each type lets the compiler drop `put`'s own test of it.
        (Syntax::Bare, b'0'..=b'9' | b'-') => match scalar::short_number(text) {
            Some((Scalar::Double(number), length)) if slot.role == Role::Value => {
                row.put(slot, Scalar::Double(number)).map(|()| length)
            }
            Some((Scalar::Int32(number), length)) => {
                row.put(slot, Scalar::Int32(number)).map(|()| length)
            }
            Some((Scalar::Int64(number), length)) => {
                row.put(slot, Scalar::Int64(number)).map(|()| length)
            }
            _ => read_number(text, slot, row),
        },
        (Syntax::Date, _) => read_date(text, slot, row),
        (Syntax::Bare, b't' | b'f' | b'n' | b'N' | b'I' | b'[') | (Syntax::Wrapped, b'{') => {
            read_any(text, slot, row)
        }
        _ => None,
    }
}

#[inline(never)]
fn read_number(text: &[u8], slot: &mut Slot, row: &mut RowWriter) -> Option<usize> {
    let (number, length) = scalar::exact_number(text)?;
    match number {
        Scalar::Double(_) if slot.role == Role::Time => {
            row.put_time(slot, row.text_time(&text[..length])?);
        }
        _ => row.put(slot, number)?,
    }
    Some(length)
}

#[inline(never)]
fn read_escaped(text: &[u8], slot: &mut Slot, row: &mut RowWriter) -> Option<usize> {
    let mut jiter = json::parser(text);
    row.put(slot, Scalar::Text(jiter.next_str().ok()?.as_bytes()))?;
    Some(jiter.current_index())
}

#[inline(never)]
fn read_date(text: &[u8], slot: &mut Slot, row: &mut RowWriter) -> Option<usize> {
    let (millis, length) = if text.starts_with(b"\"") {
        let date = scalar::plain_string(text)?;
        if slot.role == Role::Time {
            row.put_time(slot, time::from_date(date).ok()?);
            return Some(date.len() + 2);
        }
        (time::date_millis(date)?, date.len() + 2)
    } else {
        match scalar::number(text)? {
            (Scalar::Int32(millis), length) => (millis.into(), length),
            (Scalar::Int64(millis), length) => (millis, length),
            _ => return None,
        }
    };
    row.put(slot, Scalar::Date(millis)).map(|()| length)
}

#[inline(never)]
fn read_any(text: &[u8], slot: &mut Slot, row: &mut RowWriter) -> Option<usize> {
    // Parsing as if at the deepest leaf leaves values near the limit to the general route.
    let (value, length) = json::first_value(text, MAX_DEPTH).ok()?;
    if value.as_document().is_some_and(|document| !document.is_empty()) {
        return None;
    }
    match slot.role {
        Role::Time => {
            row.put_time(slot, json::exact_time(&value, &text[..length], &row.decoding).ok()?)
        }
        _ => row.put_bson(slot, &value)?,
    }
    Some(length)
}

pub(super) struct Leaf {
    pub path: Path,
    pub syntax: Syntax,
    pub start: usize,
    pub end: usize,
}

/// The leaves of the object that `text` starts with, and its length, unless it is too unusual.
pub(super) fn find_leaves(text: &[u8]) -> Option<(Vec<Leaf>, usize)> {
    let mut finder = LeafFinder { jiter: json::parser(text), names: vec![], leaves: vec![] };
    finder.object()?;
    Some((finder.leaves, finder.jiter.current_index()))
}

/// Finds where an object's leaves lie in its text.
struct LeafFinder<'t> {
    jiter: Jiter<'t>,
    names: Vec<String>,
    leaves: Vec<Leaf>,
}

impl LeafFinder<'_> {
    fn object(&mut self) -> Option<()> {
        let mut seen = foldhash::HashSet::default();
        let mut next = self.jiter.next_object().ok()?.map(String::from);
        while let Some(name) = next {
            let is_odd =
                name.contains('\0') || json::is_wrapper(&name) || !seen.insert(name.clone());
            if is_odd || self.names.len() == MAX_DEPTH || self.leaves.len() == MAX_NODES {
                return None;
            }
            self.names.push(name);
            self.value()?;
            self.names.pop();
            next = self.jiter.next_key().ok()?.map(String::from);
        }
        Some(())
    }

    fn value(&mut self) -> Option<()> {
        if self.jiter.peek().ok()? != Peek::Object {
            return self.leaf(Syntax::Bare);
        }
        let mut ahead = self.jiter.clone();
        match ahead.known_object().ok()? {
            Some(key) if !json::is_wrapper(key) => self.object(),
            Some("$date") => {
                if ahead.peek().ok()? == Peek::Object {
                    return self.leaf(Syntax::Wrapped);
                }
                self.jiter = ahead;
                self.leaf(Syntax::Date)?;
                self.jiter.next_key().ok()?.is_none().then_some(())
            }
            _ => self.leaf(Syntax::Wrapped),
        }
    }

    fn leaf(&mut self, syntax: Syntax) -> Option<()> {
        let start = self.jiter.current_index();
        self.jiter.next_skip().ok()?;
        let path = Path::from_names(self.names.iter().map(String::as_str));
        if path.is_too_long() {
            return None;
        }
        self.leaves.push(Leaf { path, syntax, start, end: self.jiter.current_index() });
        Some(())
    }
}
