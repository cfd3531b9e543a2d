//! Expressions on their own: answers recorded from a real `mongod`, bounds, and what the planner
//! is promised.

use std::cell::Cell;

use bson::{Bson, DateTime, Document, bson, doc};

use super::is_same;
use crate::ErrorKind;
use crate::error::{Error, Result};
use crate::expression::{Expr, Scope, Variables};
use crate::value::civil::{HOUR, MINUTE};
use crate::value::{FieldSet, Value};

fn parse(source: &Bson) -> Result<Expr> {
    Expr::parse(source, &Variables::default())
}

fn evaluate(source: &Bson, document: &Document) -> Result<Value> {
    parse(source)?.evaluate(&Scope::of(document))
}

/// A line is an expression, a document, and `{is: value}`, `{}` for missing, or `{error: code}`.
#[test]
fn answers_and_error_codes_are_mongodbs() {
    let mut wrong = Vec::new();
    for line in include_str!("recorded/expressions.jsonl").lines() {
        let case =
            Bson::try_from(serde_json::from_str::<serde_json::Value>(line).unwrap()).unwrap();
        let [source, Bson::Document(document), expected] = &case.as_array().unwrap()[..] else {
            panic!("{line}");
        };
        let actual = match evaluate(source, document) {
            Ok(value) => value.into_iter().map(|value| ("is".to_owned(), value)).collect(),
            Err(error) => doc! { "error": error.code() },
        };
        if !is_same(&actual.clone().into(), expected) {
            wrong.push(format!("{line} gave {}", Bson::from(actual).into_relaxed_extjson()));
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn a_constant_fails_only_in_a_branch_that_is_taken() {
    let source = bson!({ "$cond": ["$a", 1, { "$divide": [1, 0] }] });
    assert_eq!(evaluate(&source, &doc! { "a": true }).unwrap(), Some(bson!(1)));
    assert_eq!(evaluate(&source, &doc! { "a": false }).unwrap_err().code(), 2);
    assert_eq!(parse(&bson!({ "$add": ["$a", { "$divide": [1, 0] }] })).unwrap_err().code(), 2);
}

#[test]
fn loops_fold_unless_they_read_the_document_or_chance() {
    let map = |body| parse(&bson!({ "$map": { "input": [1, 2], "in": body } })).unwrap();
    let folded = map(bson!({ "$add": ["$$this", 1] }));
    assert!(matches!(folded, Expr::Constant(Some(value)) if value == bson!([2, 3])));
    assert!(matches!(map(bson!("$a")), Expr::Binding(_)));
    assert!(matches!(map(bson!({ "$rand": {} })), Expr::Binding(_)));
}

#[test]
fn a_field_with_a_dot_in_its_name_needs_only_its_own_column() {
    let mut needs = FieldSet::default();
    parse(&bson!({ "$getField": "pm2.5" })).unwrap().add_fields_read(&mut needs);
    let column = sonde_model::Path::from_names(["pm2.5"]);
    assert!(needs.projection() == sonde_model::Projection::Only(vec![column]));
}

#[test]
fn values_cannot_outgrow_the_memory_or_the_stack() {
    let grow = |start: Bson, step: Bson| bson!({ "$reduce": { "input": { "$range": [0, 1000] }, "initialValue": start, "in": step } });
    let long = "x".repeat(1 << 16);
    for source in [
        bson!({ "$range": [0, i32::MAX] }),
        (0..3).fold(bson!(0), |body, _| {
            bson!({ "$let": { "vars": { "a": { "$range": [0, 400_000] } }, "in": [body, "$a"] } })
        }),
        grow(bson!([&long]), bson!({ "$concatArrays": ["$$value", "$$value"] })),
        grow(bson!("x"), bson!({ "$concat": ["$$value", "$$value"] })),
        bson!({ "$replaceAll": { "input": &long, "find": "x", "replacement": &long } }),
        bson!({ "$map": { "input": { "$range": [0, 10_000] }, "in": &long } }),
    ] {
        assert_eq!(evaluate(&source, &Document::new()).unwrap_err().kind(), ErrorKind::MemoryLimit);
    }
    let error = parse(&grow(bson!(0), bson!(["$$value"]))).unwrap_err();
    assert!(error.to_string().contains("levels deep"), "{error}");
}

#[test]
fn a_long_loop_keeps_asking_whether_to_go_on() {
    let asked = Cell::new(0);
    let watch = || match asked.replace(asked.get() + 1) {
        ..3 => Ok(()),
        _ => Err(Error::invalid(50, "time is up")),
    };
    let source = bson!({ "$map": { "input": { "$range": [0, "$n"] }, "in": "$$this" } });
    let document = doc! { "n": 20_000 };
    let value = parse(&source).unwrap().evaluate(&Scope::cancellable(&document, &watch).unwrap());
    assert_eq!((value.unwrap_err().code(), asked.get()), (50, 4));
}

#[test]
fn a_possessive_quantifier_is_refused_rather_than_misread() {
    for regex in ["a++a", "a*+", "a?+", "a{1,2}+"] {
        let error = parse(&bson!({ "$regexMatch": { "input": "$a", "regex": regex } }));
        assert!(error.unwrap_err().to_string().contains("possessive"), "{regex}");
    }
}

#[test]
fn a_date_operator_that_is_said_to_be_constant_is() {
    let mut promises = 0;
    // Around the end of summer time in Berlin, on Lord Howe Island, and at 00:01 in St John's.
    for (zone, change) in [
        ("Europe/Berlin", "2024-10-27T01:00:00Z"),
        ("Australia/Lord_Howe", "2024-04-06T15:00:00Z"),
        ("America/St_Johns", "2006-10-29T02:31:00Z"),
        ("+05:45", "2024-12-31T18:15:00Z"),
    ] {
        let change = DateTime::parse_rfc3339_str(change).unwrap().timestamp_millis();
        for source in [
            bson!({ "$hour": { "date": "$t", "timezone": zone } }),
            bson!({ "$minute": { "date": "$t", "timezone": zone } }),
            bson!({ "$dayOfWeek": { "date": "$t", "timezone": zone } }),
            bson!({ "$dateTrunc": { "date": "$t", "unit": "day", "timezone": zone } }),
            bson!({ "$dateToString": { "date": "$t", "format": "%H", "timezone": zone } }),
            bson!({ "$dateToString": { "date": "$t", "format": "%Y %z", "timezone": zone } }),
        ] {
            let Expr::Call(operator, arguments) = parse(&source).unwrap() else { panic!() };
            let values = |at| {
                let document = doc! { "t": DateTime::from_millis(at) };
                let value = |argument: &Expr| argument.evaluate(&Scope::of(&document)).unwrap();
                arguments.iter().map(value).collect::<Vec<_>>()
            };
            for first in (-4..4).map(|step| change + step * 20 * MINUTE) {
                for last in [5 * MINUTE, HOUR, 24 * HOUR].map(|length| first + length) {
                    if operator.is_constant_between(&values(first), DateTime::from_millis(last)) {
                        let result = |at| operator.apply(&values(at)).unwrap();
                        let mut dates = (first..=last).step_by(MINUTE as usize);
                        assert!(dates.all(|at| result(at) == result(first)), "{source} {first}");
                        promises += 1;
                    }
                }
            }
        }
    }
    assert!(promises > 100, "{promises}");
}
