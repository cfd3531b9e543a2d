//! Deduplication against a plain reference, however the copies of a reading meet.

#![allow(clippy::unwrap_used)]

use bson::{Bson, DateTime, Document, bson, doc};
use rand::prelude::*;
use sonde_model::{
    Batch, BatchBuilder, ORIGIN_FIELD, OnConflict, Origin, Projection, ReadingsSpec,
};

/// A reading of device `a` at time 0.
fn one(values: Document) -> Batch {
    let (mut builder, spec) = (BatchBuilder::default(), ReadingsSpec::default());
    let mut reading = doc! {"deviceId": "a", "timestamp": DateTime::from_millis(0)};
    reading.extend(values);
    builder.push_document(&reading, 0, &spec).unwrap();
    builder.finish(spec.shard_key)
}

fn deduplicate(parts: &[Batch], rule: OnConflict) -> Batch {
    let mut all = BatchBuilder::default();
    for part in parts {
        all.append(part);
    }
    let all = all.into_batch();
    let (sorted, _) = all.sort_by_device(&Vec::from_iter(0..all.len() as u32));
    all.take(&sorted, &Projection::All).deduplicate(rule).batch
}

/// Deduplicates neighbouring parts in a random order, as flushes and compactions do.
fn deduplicate_in_steps(parts: &[Batch], rule: OnConflict, rng: &mut StdRng) -> Batch {
    if parts.len() < 2 || rng.random_bool(0.2) {
        return deduplicate(parts, rule);
    }
    let (older, newer) = parts.split_at(rng.random_range(1..parts.len()));
    deduplicate(
        &[deduplicate_in_steps(older, rule, rng), deduplicate_in_steps(newer, rule, rng)],
        rule,
    )
}

/// The readings without their device and time.
fn values(batch: &Batch) -> Bson {
    let values = |row| {
        let mut reading = batch.document_with_origin(row);
        reading.remove("deviceId");
        reading.remove("timestamp");
        reading
    };
    (0..batch.len()).map(values).collect()
}

fn deduplicated(readings: Bson, rule: OnConflict) -> Bson {
    let readings = readings.as_array().unwrap().iter();
    let parts = Vec::from_iter(readings.map(|it| one(it.as_document().unwrap().clone())));
    values(&deduplicate(&parts, rule))
}

#[test]
fn keep_drops_only_equal_readings_and_merge_makes_one() {
    let sent = bson!([{"t": 10}, {"t": 10}, {"t": 4}, {"h": 40}]);
    assert_eq!(
        deduplicated(sent.clone(), OnConflict::Keep),
        bson!([{"h": 40}, {"t": 4}, {"t": 10}])
    );
    assert_eq!(deduplicated(sent, OnConflict::Merge), bson!([{"t": 4, "h": 40}]));
}

#[test]
fn equality_ignores_ids_the_order_of_keys_and_the_types_of_numbers() {
    let decimal: bson::Decimal128 = "1.0".parse().unwrap();
    let first = doc! {"_id": 1, "a": 1, "b": {"x": 0.0, "y": [{"p": 1, "q": 2}]}};
    let sent = bson!([
        &first,
        {"b": {"y": [{"q": 2.0, "p": 1}], "x": -0.0}, "a": 1.0, "_id": {"n": 2}},
        {"a": decimal, "b": {"x": 0i64, "y": [{"p": 1, "q": 2}]}},
    ]);
    assert_eq!(deduplicated(sent, OnConflict::Keep), bson!([first]));
    let nans = deduplicated(bson!([{"t": f64::NAN}, {"t": -f64::NAN}]), OnConflict::Keep);
    assert_eq!(nans.as_array().unwrap().len(), 1);
    let unlike =
        bson!([{"t": null}, {"t": 1}, {"t": "1"}, {"t": [1, 2]}, {"t": [2, 1]}, {"t": true}, {}]);
    assert_eq!(deduplicated(unlike.clone(), OnConflict::Keep), unlike);
}

#[test]
fn equal_readings_from_different_places_in_a_broker_stay_apart_under_both_rules() {
    let first = Origin::new("pulses", 0, 7);
    let places = [first, first.after(1), Origin::new("pulses", 0, 8), Origin::new("pulses", 1, 7)];
    let pulses = places.map(|place| doc! {"n": 1, ORIGIN_FIELD: place.to_string()});
    for rule in [OnConflict::Keep, OnConflict::Merge] {
        let twice: Bson = pulses.iter().rev().chain(&pulses).collect();
        assert_eq!(deduplicated(twice, rule), pulses.iter().collect());
    }
}

#[test]
fn under_merge_a_replay_adds_nothing_to_a_copy_that_has_no_origin() {
    let pulse = |offset| doc! {"n": 1, ORIGIN_FIELD: Origin::new("pulses", 0, offset).to_string()};
    assert_eq!(deduplicated(bson!([{"n": 1}, pulse(7)]), OnConflict::Merge), bson!([pulse(7)]));
    let both = deduplicated(bson!([{"n": 1}, pulse(7), pulse(8)]), OnConflict::Merge);
    assert_eq!(both, bson!([pulse(7), pulse(8)]));
}

#[test]
fn an_import_replaces_stored_readings_but_not_its_own() {
    let parts = [
        one(doc! {"t": 1, "old": true}),
        one(doc! {"t": 2}).into_replacing_import(5),
        one(doc! {"h": 3}).into_replacing_import(5),
    ];
    assert_eq!(values(&deduplicate(&parts, OnConflict::Keep)), bson!([{"h": 3}, {"t": 2}]));
    assert_eq!(values(&deduplicate(&parts, OnConflict::Merge)), bson!([{"t": 2, "h": 3}]));
    let again = [&parts[..], &[one(doc! {"t": 9}).into_replacing_import(6)]].concat();
    assert_eq!(values(&deduplicate(&again, OnConflict::Keep)), bson!([{"t": 9}]));
}

fn random_values(rng: &mut StdRng) -> Document {
    let choices = bson!([0, 1, 2.5, "a", "b", null, [1], {"x": 1}, {"y": 2}]);
    let mut values = Document::new();
    for name in ["t", "h"] {
        if rng.random_bool(0.7) {
            values.insert(name, choices.as_array().unwrap().choose(rng).unwrap());
        }
    }
    if rng.random_bool(0.2) {
        values.insert(ORIGIN_FIELD, Origin::new("t", 0, rng.random_range(0..2)).to_string());
    }
    values
}

#[test]
fn it_does_not_matter_which_copies_meet_first() {
    let rng = &mut StdRng::seed_from_u64(1);
    for rule in [OnConflict::Keep, OnConflict::Merge].repeat(1500) {
        let part = |nth: i64| {
            let mut values = random_values(rng);
            // A partition's offsets rise.
            if rule == OnConflict::Merge && values.contains_key(ORIGIN_FIELD) {
                values.insert(ORIGIN_FIELD, Origin::new("t", 0, nth / 4).to_string());
            }
            let reading = one(values);
            match rng.random_range(0..12) {
                0 => reading.into_replacements(),
                1..5 => reading.into_replacing_import(1),
                5 => reading.into_replacing_import(2),
                _ => reading,
            }
        };
        let parts = Vec::from_iter((0..8).map(part));
        let at_once = values(&deduplicate(&parts, rule));
        assert_eq!(values(&deduplicate_in_steps(&parts, rule, rng)), at_once, "{rule:?} {parts:?}");
    }
}

#[test]
fn under_keep_the_order_of_arrival_does_not_matter() {
    let rng = &mut StdRng::seed_from_u64(2);
    for _ in 0..300 {
        let mut parts = Vec::from_iter((0..12).map(|_| one(random_values(rng))));
        let in_order = values(&deduplicate(&parts, OnConflict::Keep));
        parts.shuffle(rng);
        assert_eq!(values(&deduplicate_in_steps(&parts, OnConflict::Keep, rng)), in_order);
    }
}
