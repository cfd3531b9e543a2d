//! Figures by name, printed as they come, or as one JSON object at the end.

// Each benchmark uses its own part of this module.
#![allow(dead_code)]

use serde_json::{Map, Value};

pub struct Report {
    json: bool,
    figures: Map<String, Value>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, figures: Map::new() }
    }

    pub fn finish(self) {
        if self.json {
            println!("{}", Value::Object(self.figures));
        }
    }

    pub fn add(&mut self, name: &str, figure: Value) {
        if !self.json {
            let text = match &figure {
                Value::Object(parts) => parts
                    .iter()
                    .map(|(name, part)| format!("{name} {part}"))
                    .collect::<Vec<_>>()
                    .join("  "),
                figure => figure.to_string(),
            };
            println!("{name:31} {text}");
        }
        self.figures.insert(name.into(), figure);
    }
}

pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
