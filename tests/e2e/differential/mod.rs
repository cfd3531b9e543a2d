//! Generated readings and pipelines, answered by Sonde and by a real MongoDB.
//!
//! `SONDE_TEST_SEED` picks other data and pipelines, and `SONDE_TEST_CASES` says how many.

mod corrections;
mod edits;
mod grammar;
pub mod mongod;

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::{Bson, Document, doc};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use self::grammar::Grammar;
use self::mongod::Mongod;
use crate::answers::{Answer, difference, documents, parse};
use crate::process::Sonde;
use crate::session::Session;
use crate::workload::{READINGS, setting};

const READINGS_PER_DEVICE: usize = 45;

#[test]
fn sonde_answers_as_mongodb_does() {
    let (seed, cases) = (setting("SONDE_TEST_SEED", 1), setting("SONDE_TEST_CASES", 1000));
    let (grammar, mut rng) = (Grammar::load(), StdRng::seed_from_u64(seed));
    let sonde = Sonde::start(&["--shards", "3"]);
    let both = Both { sonde: Session::open(&sonde), mongod: Mongod::start() };

    let sensors = documents(&parse(&grammar.generate("sensors", &mut rng)));
    both.sonde.write_plain("plant.sensors", &sensors);
    both.mongod.insert("sensors", &sensors);
    let mut readings = readings(&grammar, &mut rng);
    sonde.ok(&["collection", "create", READINGS, "--on-conflict", "merge"]);
    let (early, late) = readings.split_at(readings.len() * 3 / 4);
    both.sonde.write_readings(READINGS, early);
    sonde.ok(&["compact"]);
    both.sonde.write_readings(READINGS, late);
    both.sonde.write_readings(READINGS, &resend_some(&mut readings, &grammar, &mut rng));
    both.mongod.insert("readings", &readings);

    let (mut failures, mut with_rows) = (Vec::new(), 0);
    for case in 0..cases {
        // Until here, the head overlaps the segments.
        if case == cases / 2 {
            sonde.ok(&["compact"]);
        }
        let is_misuse = case % 5 == 4;
        let text = grammar.generate(if is_misuse { "misuse" } else { "pipeline" }, &mut rng);
        let pipeline = documents(&parse(&text));
        let (expected, actual) = both.answer(&pipeline);
        with_rows += usize::from(expected.as_ref().is_ok_and(|rows| !rows.is_empty()));
        // Where several readings can fail, the code depends on which of them is met first.
        if is_misuse || expected.is_ok() || actual.is_ok() {
            let difference = difference(&expected, &actual, is_ordered(&pipeline));
            failures.extend(difference.map(|it| format!("case {case}: {text}\n{it}")));
        }
    }
    assert!(
        failures.is_empty(),
        "seed {seed}: {} of {cases} differ\n\n{}",
        failures.len(),
        failures.join("\n\n")
    );
    assert!(with_rows * 3 >= cases * 2, "only {with_rows} of {cases} pipelines returned anything");
}

/// Readings in no order, each with the `_id` that MongoDB would otherwise make up.
fn readings(grammar: &Grammar, rng: &mut StdRng) -> Vec<Document> {
    let mut readings = Vec::new();
    for device in documents(&parse(&grammar.generate("devices", rng))) {
        let mut by_time = BTreeMap::new();
        for _ in 0..READINGS_PER_DEVICE {
            let time = *parse(&grammar.generate("time", rng)).as_datetime().unwrap();
            let mut reading = doc! {
                "_id": ObjectId::from_bytes(rng.random()),
                "deviceId": device.get("id").unwrap(),
                "timestamp": time,
                "site": device.get("site").unwrap(),
            };
            let fields = parse(&grammar.generate(device.get_str("sends").unwrap(), rng));
            let is_steady = device.get_bool("steady").unwrap();
            let fields = fields.as_document().unwrap().clone().into_iter();
            reading.extend(fields.filter(|_| is_steady || rng.random_bool(0.85)));
            by_time.insert(time, reading);
        }
        readings.extend(by_time.into_values());
    }
    readings.shuffle(rng);
    readings
}

/// Duplicates and corrections. `readings` become what Sonde should hold once it has them.
fn resend_some(readings: &mut [Document], grammar: &Grammar, rng: &mut StdRng) -> Vec<Document> {
    let mut resent: Vec<_> = readings.choose_multiple(rng, readings.len() / 8).cloned().collect();
    for reading in readings.iter_mut().step_by(12) {
        let Bson::Document(mut correction) = parse(&grammar.generate("correction", rng)) else {
            panic!("a correction is a document")
        };
        reading.extend(correction.clone());
        for name in ["deviceId", "timestamp"] {
            correction.insert(name, reading.get(name).unwrap());
        }
        resent.push(correction);
    }
    resent
}

/// The grammar's sorts have no ties.
fn is_ordered(pipeline: &[Document]) -> bool {
    let mut stages = pipeline.iter().rev().flat_map(Document::keys);
    stages
        .find(|name| !["$limit", "$skip"].contains(&name.as_str()))
        .is_some_and(|name| name == "$sort")
}

struct Both {
    sonde: Session,
    mongod: Mongod,
}

impl Both {
    /// MongoDB's answer and Sonde's. That of a pipeline that writes is what it leaves in `output`,
    /// which starts as a copy of `sensors`.
    fn answer(&self, pipeline: &[Document]) -> (Answer, Answer) {
        let writes = pipeline.iter().any(|it| it.contains_key("$merge") || it.contains_key("$out"));
        let ask = |aggregate: &dyn Fn(&str, &[Document]) -> Answer| {
            if !writes {
                return aggregate("readings", pipeline);
            }
            aggregate("sensors", &[doc! { "$out": "output" }]).unwrap();
            aggregate("readings", pipeline).and_then(|_| aggregate("output", &[]))
        };
        (
            ask(&|name, pipeline| self.mongod.aggregate(name, pipeline)),
            ask(&|name, pipeline| self.sonde.aggregate(&format!("plant.{name}"), pipeline)),
        )
    }
}
