//! Answers recorded from a real `mongod`. The first line of `recorded.jsonl` is the collection.

use bson::{Bson, Document, bson};

use super::{is_same, row_wise};
use crate::ErrorKind;

/// Extended JSON, but `$regex` stays an operator.
pub(super) fn to_bson(json: serde_json::Value) -> Bson {
    match json {
        serde_json::Value::Array(items) => items.into_iter().map(to_bson).collect(),
        serde_json::Value::Object(fields) => {
            let wrappers =
                ["$number", "$date", "$regularExpression", "$minKey", "$maxKey", "$binary"];
            let wraps =
                |key: &String| key != "$dateTrunc" && wrappers.iter().any(|w| key.starts_with(w));
            if fields.keys().any(wraps) {
                return serde_json::Value::Object(fields).try_into().unwrap();
            }
            fields
                .into_iter()
                .map(|(key, value)| (key, to_bson(value)))
                .collect::<Document>()
                .into()
        }
        scalar => scalar.try_into().unwrap(),
    }
}

#[test]
fn answers_and_error_codes_are_mongodbs() {
    let lines = include_str!("recorded.jsonl").lines();
    let mut lines = lines.map(|line| to_bson(serde_json::from_str(line).unwrap()));
    let collection = lines.next().unwrap();
    let documents = collection.as_array().unwrap().iter().map(|d| d.as_document().unwrap().clone());
    let documents: Vec<Document> = documents.collect();
    let mut wrong = Vec::new();
    for case in lines {
        let case = case.as_document().unwrap();
        let pipeline = case.get_array("pipeline").unwrap();
        let actual = match row_wise(&documents, pipeline) {
            Ok(rows) if case.contains_key("ids") => {
                rows.iter().map(|row| row.get("_id").unwrap().clone()).collect()
            }
            Ok(rows) => rows.into(),
            Err(error) => error.code().into(),
        };
        let expected = case.values().nth(1).unwrap();
        if !is_same(&actual, expected) {
            wrong.push(format!("{}\n  gave {actual}\n  not  {expected}", Bson::from(pipeline)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn what_is_not_supported_is_named() {
    for (stage, name) in [
        (bson!({ "$graphLookup": {} }), "$graphLookup"),
        (bson!({ "$match": { "$where": "true" } }), "$where"),
        (bson!({ "$match": { "a": { "$near": [0, 0] } } }), "$near"),
        (bson!({ "$group": { "_id": { "$function": {} } } }), "$function"),
        (bson!({ "$group": { "_id": "$$USER_ROLES" } }), "$$USER_ROLES"),
        (bson!({ "$group": { "_id": 1, "a": { "$accumulator": {} } } }), "$accumulator"),
    ] {
        let error = row_wise(&[], &[stage]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn nesting_is_bounded() {
    let nested = |depth| (0..depth).fold(bson!("$a"), |inner, _| bson!({ "$add": inner }));
    let run =
        |depth| row_wise(&[Document::new()], &[bson!({ "$group": { "_id": nested(depth) } })]);
    assert!(run(98).is_ok());
    assert!(run(99).unwrap_err().to_string().contains("100 levels"));
}
