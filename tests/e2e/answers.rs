//! When two answers to a pipeline are the same: the rules of `tests/conformance/README.md`.

use bson::{Bson, Document};

pub type Answer = Result<Vec<Document>, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    /// MongoDB's.
    pub code: i32,
    pub message: String,
}

/// The value that some Extended JSON stands for.
#[track_caller]
pub fn parse(json: &str) -> Bson {
    sonde_ingest::parse_json(json).unwrap_or_else(|error| panic!("{error}: {json}"))
}

#[track_caller]
pub fn documents(array: &Bson) -> Vec<Document> {
    array.as_array().unwrap().iter().map(|item| item.as_document().unwrap().clone()).collect()
}

/// Says how the answers differ, if they do.
pub fn difference(expected: &Answer, actual: &Answer, ordered: bool) -> Option<String> {
    match (expected, actual) {
        (Ok(expected), Ok(actual)) => row_difference(expected, actual, ordered),
        (Err(expected), Err(actual)) if expected.code == actual.code => None,
        _ => Some(format!("expected {}\n     got {}", outline(expected), outline(actual))),
    }
}

fn outline(answer: &Answer) -> String {
    match answer {
        Ok(rows) => format!("{} rows", rows.len()),
        Err(Refusal { code, message }) => format!("error {code}: {message}"),
    }
}

fn row_difference(expected: &[Document], actual: &[Document], ordered: bool) -> Option<String> {
    let (mut missing, mut extra) = (Vec::new(), Vec::from_iter(actual));
    for row in expected {
        let reach = if ordered { usize::from(missing.is_empty()) } else { extra.len() };
        match extra.iter().take(reach).position(|other| is_same_document(row, other)) {
            Some(at) => drop(extra.remove(at)),
            None => missing.push(row),
        }
    }
    if missing.is_empty() && extra.is_empty() {
        return None;
    }
    let wanted = missing.first();
    let namesake = extra
        .iter()
        .find(|row| !ordered && wanted.is_some_and(|it| it.get("_id") == row.get("_id")));
    let show = |row: Option<&&Document>| {
        row.map_or("nothing".into(), |&row| Bson::from(row).into_canonical_extjson().to_string())
    };
    Some(format!(
        "expected {}\n     got {}\n({} rows expected, {} returned, {} unmatched)",
        show(wanted),
        show(namesake.or(extra.first())),
        expected.len(),
        actual.len(),
        missing.len(),
    ))
}

fn is_same_document(a: &Document, b: &Document) -> bool {
    a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| is_same(a, b)))
}

fn is_same(a: &Bson, b: &Bson) -> bool {
    match (a, b) {
        (Bson::Document(a), Bson::Document(b)) => is_same_document(a, b),
        (Bson::Array(a), Bson::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Bson::Double(a), Bson::Double(b)) if a.is_finite() && b.is_finite() => {
            (a - b).abs() <= 1e-9 * a.abs().max(b.abs())
        }
        (Bson::Double(a), Bson::Double(b)) => a == b || (a.is_nan() && b.is_nan()),
        // Every digit counts, but not a NaN's sign or payload.
        (Bson::Decimal128(a), Bson::Decimal128(b)) if a != b => {
            [a, b].iter().all(|it| it.to_string().contains("NaN"))
        }
        _ => a == b,
    }
}

/// Checks rows against a JSON array, in order and with their types.
#[track_caller]
pub fn assert_rows(actual: Answer, expected: &serde_json::Value) {
    let expected = Ok(documents(&parse(&expected.to_string())));
    if let Some(difference) = difference(&expected, &actual, true) {
        panic!("{difference}");
    }
}

#[test]
fn types_order_and_repeats_tell_answers_apart() {
    let differs = |a: &str, b: &str, ordered| {
        difference(&Ok(documents(&parse(a))), &Ok(documents(&parse(b))), ordered).is_some()
    };
    assert!(!differs(r#"[{"a": 1, "b": 0.3}]"#, r#"[{"b": 0.30000000000000004, "a": 1}]"#, true));
    for other in ["1.0", r#"{"$numberLong": "1"}"#, "true", "null", "[1]", r#"1, "b": null"#] {
        assert!(differs(r#"[{"a": 1}]"#, &format!(r#"[{{"a": {other}}}]"#), false), "{other}");
    }
    assert!(differs(r#"[{"a": 1.0}]"#, r#"[{"a": {"$numberDouble": "Infinity"}}]"#, false));
    assert!(!differs(r#"[{}, {"a": 1}]"#, r#"[{"a": 1}, {}]"#, false));
    assert!(differs(r#"[{}, {"a": 1}]"#, r#"[{"a": 1}, {}]"#, true));
    assert!(differs(r#"[{}, {}, {"a": 1}]"#, r#"[{}, {"a": 1}, {"a": 1}]"#, false));
}
