//! An operator gives on vectors what it gives on each of their rows.

use bson::{Bson, DateTime, bson};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::equivalence::pick;
use crate::expression::{Expr, Variables};
use crate::filter::Filter;
use crate::value::{Scalar, Value};
use crate::vector::{Run, Vector};

const ROWS: usize = 24;

/// A value of one of a few types, and now and then at an edge of that type.
fn value(rng: &mut StdRng, kind: u32, has_edges: bool) -> Value {
    let date = |millis: i64| Bson::from(DateTime::from_millis(millis));
    let (usual, edges) = match kind {
        0 => (
            bson!(f64::from(rng.random_range(-20..20)) / 4.0),
            bson!([f64::NAN, -0.0, f64::INFINITY, 1e300, 3e9]),
        ),
        1 => {
            (bson!(f64::from(rng.random_range(1..4))), bson!([-0.0, 0.5, 9_007_199_254_740_992.0]))
        }
        2 => (bson!(rng.random_range(1..9)), bson!([0, -3, i32::MAX, i32::MIN])),
        3 => (
            bson!(rng.random_range(-9i64..9)),
            bson!([i64::MAX, i64::MIN, 9_007_199_254_740_993i64]),
        ),
        4 => (
            date(rng.random_range(-200_000_000..200_000_000)),
            bson!([date(i64::MAX), date(i64::MIN)]),
        ),
        5 => (bson!(rng.random::<bool>()), bson!([true])),
        6 => (
            pick(rng, bson!([null, "a", "b"])),
            bson!([[1], "2.5".parse::<bson::Decimal128>().unwrap()]),
        ),
        _ => return None,
    };
    Some(if has_edges && rng.random_bool(0.2) { pick(rng, edges) } else { usual })
}

/// Mostly of one type, in any of the forms.
fn vector(rng: &mut StdRng) -> Vector {
    let (kind, has_edges) = (rng.random_range(0..7), rng.random_bool(0.3));
    let odd = if rng.random() { 0.0 } else { 0.15 };
    let mut one = || {
        let kind = if rng.random_bool(odd) { rng.random_range(0..8) } else { kind };
        Scalar::from(value(rng, kind, has_edges))
    };
    let values = Vec::from_iter((0..ROWS).map(|_| one()));
    match rng.random_range(0..8) {
        0 | 1 => Vector::Constant(values[0].clone()),
        2 => Vector::of_codes(values, (0..ROWS).map(|_| rng.random_range(0..3)).collect()),
        3 => Vector::of_runs(
            values,
            [(5, 2), (6, 0), (ROWS as u32, 2)].map(|(end, code)| Run { end, code }).into(),
        ),
        _ => Vector::of_scalars(values),
    }
}

fn calls(rng: &mut StdRng) -> Bson {
    let unary = [
        "$abs",
        "$floor",
        "$ceil",
        "$round",
        "$trunc",
        "$sqrt",
        "$exp",
        "$ln",
        "$log10",
        "$not",
        "$toInt",
        "$toLong",
        "$toDouble",
        "$toDate",
        "$type",
    ];
    let binary = [
        "$add",
        "$subtract",
        "$multiply",
        "$divide",
        "$mod",
        "$eq",
        "$ne",
        "$gt",
        "$gte",
        "$lt",
        "$lte",
        "$and",
        "$or",
        "$ifNull",
        "$max",
        "$min",
        "$pow",
    ];
    let unit = pick(rng, bson!(["millisecond", "second", "minute", "hour", "day", "week"]));
    let mut all = Vec::from_iter(unary.map(|name| bson!({ name: ["$a"] })));
    all.extend([1, 2].map(|places| bson!({ "$round": ["$a", places] })));
    all.push(bson!({ "$pow": ["$a", 2] }));
    all.extend(binary.map(|name| bson!({ name: ["$a", "$b"] })));
    all.extend(["$add", "$multiply", "$cond"].map(|name| bson!({ name: ["$a", "$b", "$c"] })));
    all.push(bson!({ "$round": ["$a", rng.random_range(0..2)] }));
    all.push(bson!({ "$dateDiff": { "startDate": "$a", "endDate": "$b", "unit": unit } }));
    let branches = bson!([{ "case": "$a", "then": "$b" }, { "case": "$c", "then": 1.5 }]);
    all.push(bson!({ "$switch": { "branches": branches, "default": "$d" } }));
    all.into()
}

fn is_identical(a: &Scalar, b: &Scalar) -> bool {
    let is_nan = |value: &Scalar| value.value().and_then(|it| it.as_f64()).is_some_and(f64::is_nan);
    a.is_same(b) || (is_nan(a) && is_nan(b))
}

#[test]
fn operators_give_the_same_values_and_types_and_fail_alike() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut answered = 0;
    for _ in 0..400 {
        let mut exprs = Vec::from_iter(
            calls(rng)
                .as_array()
                .unwrap()
                .iter()
                .map(|it| Expr::parse(it, &Variables::default()).unwrap()),
        );
        let key = Expr::bucket(
            Expr::parse(&bson!("$a"), &Variables::default()).unwrap(),
            vec![bson!(-1), bson!(0.0), bson!(2.5)],
            None,
        );
        exprs.push(key.children()[0].clone());
        for expr in exprs {
            let Expr::Call(operator, arguments) = expr else { panic!("no call") };
            let argument = |it: &Expr| match it {
                Expr::Constant(value) => Vector::Constant(value.clone().into()),
                _ => vector(rng),
            };
            let vectors = Vec::from_iter(arguments.iter().map(argument));
            let values = |row| Vec::from_iter(vectors.iter().map(|it| it.get(row).value()));
            let expected: Result<Vec<_>, _> =
                (0..ROWS).map(|row| operator.apply(&values(row))).collect();
            let actual = Vector::call(operator, &vectors, ROWS);
            assert_eq!(
                actual.is_ok(),
                expected.is_ok(),
                "{} of {:?}",
                operator.name,
                (0..ROWS).map(values).collect::<Vec<_>>()
            );
            let (Ok(actual), Ok(expected)) = (actual, expected) else { continue };
            answered += 1;
            for (row, (actual, expected)) in
                actual.to_scalars(ROWS).iter().zip(expected).enumerate()
            {
                let expected = Scalar::from(expected);
                assert!(
                    is_identical(actual, &expected),
                    "{} of {:?} is {expected:?}, not {actual:?}",
                    operator.name,
                    values(row)
                );
            }
        }
    }
    assert!(answered > 6_000, "{answered}");
}

#[test]
fn predicates_pass_the_same_rows() {
    let rng = &mut StdRng::seed_from_u64(2);
    let mut tested = 0;
    for _ in 0..5_000 {
        let (vector, kind) = (vector(rng), rng.random_range(0..7));
        let operand = value(rng, kind, true).unwrap();
        let tests = bson!([
            { "$eq": &operand }, { "$gt": &operand }, { "$gte": &operand }, { "$lt": &operand }, { "$lte": &operand },
            { "$in": [&operand, 2] }, { "$exists": true }, { "$eq": null },
        ]);
        let test = pick(rng, tests);
        let filter = Filter::parse(&bson::doc! { "a": &test }, &Variables::default()).unwrap();
        // Some tests parse to several, or to none.
        let [Filter::Field(_, predicate)] = &filter.into_conjuncts()[..] else { continue };
        tested += 1;
        let expected = Vec::from_iter(
            (0..ROWS).map(|row| predicate.accepts(vector.get(row).value().as_ref())),
        );
        assert_eq!(
            vector.passes(predicate, ROWS),
            expected,
            "{test} of {:?}",
            vector.to_scalars(ROWS)
        );
    }
    assert!(tested > 4_000, "{tested}");
}

#[test]
fn times_are_floored_to_milliseconds() {
    let whole = [0, 1_000_000, 1_718_452_800_123_000_000, sonde_model::MAX_TIME - 999_999];
    for odd in [2_000_000, 1, 64, 999_936, -1, -1_000_000, sonde_model::MIN_TIME] {
        let nanos = [&whole[..], &[odd]].concat();
        let expected = Vec::from_iter(nanos.iter().map(|it| it.div_euclid(1_000_000)));
        assert_eq!(crate::vector::loops::to_millis(&nanos), expected);
    }
}
