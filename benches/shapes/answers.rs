//! Whether two servers give the same answers.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::process::Sonde;
use crate::{COLLECTION, queries};

/// The results of each query, by its name.
pub struct Answers(Vec<(&'static str, Vec<Value>)>);

impl Answers {
    pub fn of(sonde: &Sonde) -> Self {
        // Most of the five see one hour, and so miss the readings that are late.
        let totals = json!([{"$group": {
            "_id": "$deviceId",
            "n": {"$sum": 1},
            "kwh": {"$sum": "$kwh"},
            "first": {"$min": "$timestamp"},
        }}]);
        let answer = |(name, pipeline): (&'static str, Value)| {
            let mut rows = sonde.query(COLLECTION, &pipeline);
            rows.sort_by_cached_key(|row| {
                format!("{} {} {}", row["deviceId"], row["timestamp"], row["_id"])
            });
            (name, rows)
        };
        Self(queries::all().into_iter().chain([("totals", totals)]).map(answer).collect())
    }

    pub fn check(&self, expected: &Self) -> Result<()> {
        for ((name, rows), (_, expected)) in self.0.iter().zip(&expected.0) {
            let (count, wanted) = (rows.len(), expected.len());
            ensure!(count == wanted, "`{name}` gave {count} results, not {wanted}");
            for (row, expected) in rows.iter().zip(expected) {
                ensure!(is_close(row, expected), "`{name}` gave {row}, not {expected}");
            }
        }
        Ok(())
    }
}

/// A sum of doubles depends on their order in its last digits.
fn is_close(one: &Value, other: &Value) -> bool {
    if let (Value::Object(one), Value::Object(other)) = (one, other) {
        return one.len() == other.len()
            && one.iter().all(|(key, value)| other.get(key).is_some_and(|it| is_close(value, it)));
    }
    match (one.as_f64(), other.as_f64()) {
        (Some(one), Some(other)) => (one - other).abs() <= 1e-9 * one.abs().max(1.0),
        _ => one == other,
    }
}
