//! Accumulators and window stages. In `recorded/windows.jsonl`, an array is the collection for the
//! cases after it, and each case has the answer of a real `mongod`.

use bson::{Bson, Document, bson, doc};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::language::to_bson;
use super::{is_same, row_wise};
use crate::accumulator::{Accumulator, Reads};
use crate::expression::{Scope, Variables};

/// The field `r` of each result.
fn results(documents: &[Document], pipeline: &[Bson]) -> crate::error::Result<Vec<Bson>> {
    Ok(row_wise(documents, pipeline)?.iter().map(|row| row.get("r").unwrap().clone()).collect())
}

#[test]
fn answers_and_error_codes_are_mongodbs() {
    let (mut documents, mut wrong) = (Vec::new(), Vec::new());
    for line in include_str!("recorded/windows.jsonl").lines() {
        let line = to_bson(serde_json::from_str(line).unwrap());
        if let Bson::Array(items) = line {
            documents = items.iter().map(|item| item.as_document().unwrap().clone()).collect();
            continue;
        }
        let case = line.as_document().unwrap();
        let (pipeline, expected) = (case.get_array("pipeline").unwrap(), case.values().nth(1));
        let actual = if case.contains_key("r") {
            results(&documents, pipeline).map(Bson::from)
        } else {
            row_wise(&documents, pipeline).map(Bson::from)
        };
        let (actual, expected) = (actual.unwrap_or_else(|e| e.code().into()), expected.unwrap());
        if !is_same(&actual, expected) {
            wrong.push(format!("{}\n  gave {actual}\n  not  {expected}", Bson::from(pipeline)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn accumulators() -> Vec<Document> {
    let unary = ["$sum", "$avg", "$min", "$max", "$first", "$last", "$push", "$addToSet"];
    let mut calls: Vec<_> = unary.iter().map(|&name| doc! { name: "$a" }).collect();
    for name in ["$firstN", "$lastN", "$minN", "$maxN"] {
        calls.push(doc! { name: { "input": "$a", "n": 3 } });
    }
    calls.extend([
        doc! { "$concatArrays": "$list" },
        doc! { "$setUnion": "$list" },
        doc! { "$stdDevSamp": "$a" },
        doc! { "$top": { "output": "$t", "sortBy": { "a": -1 } } },
        doc! { "$bottomN": { "output": "$t", "sortBy": { "a": 1 }, "n": 2 } },
        doc! { "$percentile": { "input": "$a", "p": [0, 0.3, 0.9], "method": "approximate" } },
    ]);
    calls
}

/// Readings at uneven times, with many ties and some gaps.
fn series(rng: &mut StdRng) -> Vec<Document> {
    let mut time = 0;
    let mut reading = || {
        time += rng.random_range(1..5);
        let mut document = doc! { "t": time, "list": [time % 3, time % 7] };
        match rng.random_range(0..12) {
            0 => None,
            1 => document.insert("a", Bson::Null),
            n => document.insert("a", f64::from(n) / 4.0),
        };
        document.insert("object", doc! { format!("k{}", time % 5): time });
        document
    };
    (0..60).map(|_| reading()).collect()
}

#[test]
fn states_merge_to_one_answer_in_any_order() {
    let mut rng = StdRng::seed_from_u64(1);
    let documents = series(&mut rng);
    for call in accumulators().into_iter().chain([doc! { "$mergeObjects": "$object" }]) {
        let expected = results(&documents, &[bson!({ "$group": { "_id": 0, "r": &call } })]);
        let accumulator = Accumulator::parse("r", &call.into(), &Variables::default()).unwrap();
        let mut rows: Vec<_> = documents.iter().enumerate().collect();
        rows.shuffle(&mut rng);
        let mut merged = accumulator.states();
        merged.grow_to(1);
        for share in rows.chunks(13) {
            let mut states = accumulator.states();
            states.grow_to(1);
            for (rank, document) in share {
                let value = accumulator.argument.evaluate(&Scope::of(document)).unwrap();
                states.add(0, value.as_ref(), &rank.to_be_bytes());
            }
            merged.merge(0, &states.partial(0)).unwrap();
        }
        assert!(is_same(&merged.finish(0), &expected.unwrap()[0]), "{accumulator:?}");
    }
}

#[test]
fn a_sliding_window_gives_what_grouping_its_rows_would() {
    let documents = series(&mut StdRng::seed_from_u64(2));
    let time = |document: &Document| document.get_i32("t").unwrap();
    for (call, [from, to]) in accumulators().iter().flat_map(|call| {
        [[-20, 0], [-3, 3], [2, 4], [-9, -6], [-500, 1]].map(|bounds| (call, bounds))
    }) {
        let mut output = call.clone();
        output.insert("window", doc! { "range": [from, to] });
        let stage =
            bson!({ "$setWindowFields": { "sortBy": { "t": 1 }, "output": { "r": output } } });
        for (here, actual) in documents.iter().zip(results(&documents, &[stage]).unwrap()) {
            let mut inside = documents.clone();
            inside.retain(|other| (from..=to).contains(&(time(other) - time(here))));
            let expected =
                results(&inside, &[bson!({ "$group": { "_id": 0, "r": call } })]).unwrap();
            assert!(
                expected.iter().all(|r| is_same(r, &actual)),
                "{call} over {from}..={to} at {here}"
            );
        }
    }
}

#[test]
fn a_huge_value_leaves_no_trace_in_later_windows() {
    let documents = [1e300, f64::NAN, 0.25, 0.5, 1.0].map(|a| doc! { "a": a });
    let sum = doc! { "$sum": "$a", "window": { "documents": [-1, 0] } };
    let stage = bson!({ "$setWindowFields": { "sortBy": { "t": 1 }, "output": { "r": sum } } });
    assert_eq!(results(&documents, &[stage]).unwrap()[3..], [0.75.into(), 1.5.into()]);
}

#[test]
fn a_small_deviation_survives_a_large_mean() {
    let documents = [0.0, 0.5, 0.5, 0.0].map(|a| doc! { "a": 1e15 + a });
    let stage = bson!({ "$group": { "_id": 0, "r": { "$stdDevPop": "$a" } } });
    assert!(is_same(&results(&documents, &[stage]).unwrap()[0], &0.25.into()));
}

#[test]
fn percentiles_of_many_numbers_are_close_bounded_and_repeatable() {
    let call = bson!({ "$median": { "input": "$a", "method": "approximate" } });
    let accumulator = Accumulator::parse("r", &call, &Variables::default()).unwrap();
    let median = |shares: usize| {
        let mut merged = accumulator.states();
        merged.grow_to(1);
        for share in 0..shares {
            let mut states = accumulator.states();
            states.grow_to(1);
            (share..200_000)
                .step_by(shares)
                .for_each(|n| states.add(0, Some(&(n as f64).into()), &[]));
            merged.merge(0, &states.partial(0)).unwrap();
        }
        assert!(merged.heap_bytes() < 3 << 20);
        merged.finish(0).as_f64().unwrap()
    };
    let alone = median(1);
    assert!((alone - 99_999.0).abs() < 10.0, "{alone}");
    assert_eq!(alone, median(4));
}

#[test]
fn top_and_bottom_by_time_are_first_and_last_even_in_ties() {
    let documents = [(1, 0), (1, 1), (2, 2), (2, 3)].map(|(t, a)| doc! { "t": t, "a": a });
    for (name, direction) in [("$top", 1), ("$top", -1), ("$bottom", 1), ("$bottom", -1)] {
        let call = bson!({ name: { "output": "$a", "sortBy": { "t": direction } } });
        let accumulator = Accumulator::parse("r", &call, &Variables::default()).unwrap();
        assert!(accumulator.as_first_or_last("a").is_none());
        let edge =
            if accumulator.as_first_or_last("t").unwrap().reads() == Reads::First { 0 } else { 3 };
        let actual = results(&documents, &[bson!({ "$group": { "_id": 0, "r": call } })]);
        assert_eq!(actual.unwrap(), [edge.into()]);
    }
}
