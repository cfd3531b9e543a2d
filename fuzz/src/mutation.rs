//! Small changes to bytes, and to BSON values.

use std::collections::BTreeSet;

use anyhow::Result;
use bson::{Bson, Document};
use rand::prelude::*;

use crate::plant::parse;

/// The ends of each type's range, where arithmetic and indexing go wrong.
const EDGES: &str = r#"[
    0, 1, -1, 2, 7, 60, 64, 1000, 2147483647, -2147483648, 4294967296, 9007199254740993,
    9223372036854775807, -9223372036854775808, 9223372036854775808, 0.5, -0.0, 1e308, -1e308, 5e-324,
    NaN, Infinity, -Infinity, {"$numberDecimal": "NaN"}, {"$numberDecimal": "-Infinity"},
    {"$numberDecimal": "9.999999999999999999999999999999999E+6144"}, {"$numberDecimal": "1E-6176"},
    {"$numberDecimal": "0E+6111"}, {"$numberDecimal": "-2.5"},
    {"$date": 0}, {"$date": 9223372036854775807}, {"$date": -9223372036854775808},
    {"$date": 253402300800000}, {"$date": -62135596800001}, {"$date": 9214646400000},
    {"$timestamp": {"t": 4294967295, "i": 4294967295}}, {"$oid": "ffffffffffffffffffffffff"},
    {"$binary": {"base64": "/w==", "subType": "04"}}, {"$binary": {"base64": "", "subType": "02"}},
    {"$regularExpression": {"pattern": "(é*)*|", "options": "i"}}, {"$symbol": "a"},
    {"$code": "a", "$scope": {"a": 1}}, {"$minKey": 1}, {"$maxKey": 1}, {"$undefined": true},
    null, true, false, [], [[]], {}, [{}], {"": 1}, {"a.b": 1}, "", ".", "$", "$$", "é€😀", "a\u0000b",
    "%", "+99:99", "$a", "$a.0", "$_id", "$$ROOT", "$$REMOVE", "$timestamp", "$deviceId", "$temperature"
]"#;

/// Overwrites, inserts, removes or repeats a few bytes.
pub fn damage(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=bytes.len());
        let end = bytes.len().min(at + rng.random_range(1..9));
        let byte = rng.random::<u8>() >> rng.random_range(0..8);
        match rng.random_range(0..8) {
            0 => bytes.insert(at, byte),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            _ => bytes.get_mut(at).into_iter().for_each(|old| *old = byte),
        }
    }
}

/// The names and values that a variation may bring in.
pub struct Vocabulary {
    edges: Vec<Bson>,
    /// Every field of the examples, at any depth.
    fields: Vec<(String, Bson)>,
}

impl Vocabulary {
    pub fn of(examples: &[Document]) -> Result<Self> {
        let edges = parse(EDGES)?.as_array().cloned().unwrap_or_default();
        let (mut fields, mut seen) = (Vec::new(), BTreeSet::new());
        let mut unvisited = Vec::from_iter(examples.iter().map(Bson::from));
        while let Some(value) = unvisited.pop() {
            match value {
                Bson::Array(items) => unvisited.extend(items),
                Bson::Document(document) => {
                    for (name, value) in document {
                        if seen.insert(format!("{name}{value}")) {
                            unvisited.push(value.clone());
                            fields.push((name, value));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(Self { edges, fields })
    }

    pub fn vary(&self, document: Document, rng: &mut StdRng) -> Option<Document> {
        let mut root = Bson::Document(document);
        for _ in 0..rng.random_range(1..3) {
            let mut place = rng.random_range(0..count(&root));
            self.change(nth(&mut root, &mut place)?, rng)?;
        }
        root.as_document().cloned()
    }

    fn change(&self, value: &mut Bson, rng: &mut StdRng) -> Option<()> {
        let (name, other) = self.fields.choose(rng)?.clone();
        match (&mut *value, rng.random_range(0..8)) {
            (Bson::Array(items), 0..3) if !items.is_empty() => {
                let at = rng.random_range(0..items.len());
                match rng.random_range(0..3) {
                    0 => drop(items.remove(at)),
                    1 => items.push(items[at].clone()),
                    _ => items.insert(at, self.edges.choose(rng)?.clone()),
                }
            }
            (Bson::Document(fields), 0) => drop(fields.insert(name, other)),
            (Bson::Document(fields), 1..3) if !fields.is_empty() => {
                let old = fields.keys().choose(rng)?.clone();
                let moved = fields.remove(old).filter(|_| rng.random_bool(0.7));
                fields.extend(moved.map(|moved| (name, moved)));
            }
            // What another example gave the same name mostly makes sense here too.
            (Bson::Document(fields), 3..7) if !fields.is_empty() => {
                let (name, own) = fields.iter_mut().choose(rng)?;
                let namesakes = self.fields.iter().filter(|field| field.0 == *name);
                match (own, &namesakes.choose(rng)?.1) {
                    (Bson::Array(own), Bson::Array(more)) => own.extend_from_slice(more),
                    (own, other) => *own = other.clone(),
                }
            }
            (Bson::String(text), 0..3) => {
                let mut bytes = std::mem::take(text).into_bytes();
                damage(&mut bytes, rng);
                *text = String::from_utf8_lossy(&bytes).into_owned();
            }
            (_, 0) => *value = other,
            (_, 1) => *value = Document::from_iter([(name, other)]).into(),
            _ => *value = self.edges.choose(rng)?.clone(),
        }
        Some(())
    }
}

fn count(value: &Bson) -> usize {
    1 + match value {
        Bson::Array(items) => items.iter().map(count).sum(),
        Bson::Document(fields) => fields.values().map(count).sum(),
        _ => 0,
    }
}

/// The value so many places on, depth first.
fn nth<'a>(value: &'a mut Bson, places: &mut usize) -> Option<&'a mut Bson> {
    if *places == 0 {
        return Some(value);
    }
    *places -= 1;
    match value {
        Bson::Array(items) => items.iter_mut().find_map(|item| nth(item, places)),
        Bson::Document(fields) => fields.iter_mut().find_map(|(_, item)| nth(item, places)),
        _ => None,
    }
}
