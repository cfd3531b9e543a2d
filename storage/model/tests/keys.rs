//! Keys sort as MongoDB sorts values, and decode to equal ones.

use std::cmp::Ordering;

use bson::{Bson, DateTime, bson, doc, oid::ObjectId};
use sonde_model::{key, order};

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().expect("a decimal"))
}

/// Each group is equal within itself, and less than the next.
fn ladder() -> Vec<Vec<Bson>> {
    vec![
        vec![Bson::MinKey],
        vec![Bson::Null],
        vec![bson!(f64::NAN), decimal("NaN")],
        vec![bson!(f64::NEG_INFINITY), decimal("-Infinity")],
        vec![decimal("-1E+400")],
        vec![bson!(i64::MIN), bson!(i64::MIN as f64)],
        vec![bson!(i64::MIN + 1)],
        vec![bson!(-0.1)],
        vec![decimal("-0.1"), decimal("-0.100")],
        vec![decimal("-1E-400")],
        vec![bson!(0), bson!(-0.0), bson!(0i64), decimal("-0E+3")],
        vec![decimal("1E-400")],
        vec![decimal("0.1")],
        vec![bson!(0.1)],
        vec![bson!(512), bson!(512.0), bson!(512i64), decimal("5.120E+2")],
        vec![bson!(1i64 << 53), bson!((1i64 << 53) as f64)],
        vec![bson!((1i64 << 53) + 1), decimal("9007199254740993")],
        vec![decimal("9007199254740993.5")],
        vec![bson!(i64::MAX)],
        vec![bson!(i64::MAX as f64)],
        vec![bson!(f64::MAX)],
        vec![decimal("1E+400")],
        vec![bson!(f64::INFINITY)],
        vec![bson!("")],
        vec![bson!("512"), Bson::Symbol("512".into())],
        vec![bson!("a")],
        vec![bson!("a\0")],
        vec![bson!("a\u{1}")],
        vec![bson!("ab")],
        vec![bson!({})],
        vec![bson!({"b": 1}), bson!({"b": 1.0})],
        vec![bson!({"b": 1, "a": null})],
        vec![bson!({"a": "text outranks numbers"})],
        vec![bson!([])],
        vec![bson!([1, 2])],
        vec![bson!([2])],
        vec![ObjectId::from_bytes([0; 12]).into()],
        vec![bson!(false)],
        vec![bson!(true)],
        vec![DateTime::from_millis(-1).into()],
        vec![DateTime::from_millis(1).into()],
        vec![Bson::MaxKey],
    ]
}

#[test]
fn keys_and_comparison_agree_with_mongodbs_order() {
    let ranked = |(rank, group): (usize, Vec<Bson>)| group.into_iter().map(move |v| (rank, v));
    let values: Vec<_> = ladder().into_iter().enumerate().flat_map(ranked).collect();
    for (a_rank, a) in &values {
        for (b_rank, b) in &values {
            assert_eq!(order::compare(a, b), a_rank.cmp(b_rank), "{a} against {b}");
            assert_eq!(key::of(a).cmp(&key::of(b)), a_rank.cmp(b_rank), "keys of {a} and {b}");
        }
    }
}

#[test]
fn a_tuple_of_keys_decodes_to_equal_values() {
    let values = ladder().concat();
    let tuple: Vec<u8> = values.iter().flat_map(key::of).collect();
    let decoded = key::values(&tuple).unwrap();
    assert_eq!(decoded.len(), values.len());
    for (sent, back) in values.iter().zip(&decoded) {
        assert_eq!(order::compare(sent, back), Ordering::Equal, "{sent} came back as {back}");
    }
    assert_eq!(key::values(&key::of(&bson!(512.0))), Some(vec![Bson::Int32(512)]));
}

#[test]
fn nesting_is_bounded_at_one_hundred_levels() {
    let nested = |levels| (1..levels).fold(doc! {}, |inner, _| doc! {"a": inner}).to_vec().unwrap();
    assert!(sonde_model::value::parse_document(&nested(100)).is_ok());
    assert!(sonde_model::value::parse_document(&nested(101)).is_err());
}
