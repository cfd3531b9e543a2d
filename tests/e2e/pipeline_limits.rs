//! Each limit on a pipeline's size, at the limit and one past it, through both protocols.

use bson::{Bson, Document, bson, doc};

use crate::answers::Answer;
use crate::differential::mongod::Connection;
use crate::process::Sonde;
use crate::session::Session;

struct Both {
    grpc: Session,
    mongo: Connection,
    _sonde: Sonde,
}

impl Both {
    fn start() -> Self {
        let sonde = Sonde::start(&["--mongo", "127.0.0.1:0", "--shards", "1"]);
        let (grpc, mongo) = (Session::open(&sonde), Connection::open(&sonde.mongo_address()));
        mongo.insert("c", &[doc! { "_id": 1, "a": "x" }]);
        Self { grpc, mongo, _sonde: sonde }
    }

    fn answers(&self, pipeline: &[Document]) -> [Answer; 2] {
        [self.grpc.aggregate("plant.c", pipeline), self.mongo.aggregate("c", pipeline)]
    }

    #[track_caller]
    fn limit(&self, most: usize, code: i32, remedy: &str, of: impl Fn(usize) -> Vec<Document>) {
        for answer in self.answers(&of(most)) {
            answer.unwrap();
        }
        for answer in self.answers(&of(most + 1)) {
            assert_refusal(answer, code, remedy);
        }
    }
}

#[track_caller]
fn assert_refusal(answer: Answer, code: i32, remedy: &str) {
    let refusal = answer.unwrap_err();
    assert!(refusal.code == code && refusal.message.contains(remedy), "{refusal:?}");
}

fn fields(count: usize, value: impl Into<Bson> + Clone) -> Document {
    (0..count).map(|n| (format!("f{n}"), value.clone().into())).collect()
}

fn matching(filter: Document) -> Vec<Document> {
    vec![doc! { "$match": filter }]
}

#[test]
fn bytes_values_and_names_are_limited() {
    let both = Both::start();
    let comment = |value: Bson| matching(doc! { "$comment": value });
    let padded = |length| comment(bson!([1, 2.5, null, true, { "a": "x".repeat(length) }]));
    let frame = padded(0)[0].to_vec().unwrap().len();
    both.limit(16 << 20, 10334, "$lookup", |bytes| padded(bytes - frame));
    both.limit(100_000, 15, "$literal", |names| matching(doc! { "a.".repeat(names - 2) + "a": 1 }));
    // The other cases show that the protocols are alike, and this one is slow to send.
    let list = |values: usize| comment(vec![Bson::Int32(0); values - 3].into());
    both.grpc.aggregate("plant.c", &list(1_000_000)).unwrap();
    assert_refusal(both.mongo.aggregate("c", &list(1_000_001)), 15, "1000000 values");

    let delete = doc! { "q": { "a.".repeat(100_000) + "a": 1 }, "limit": 0 };
    let reply = both.mongo.run(doc! { "delete": "c", "deletes": [delete] }).unwrap();
    assert!(reply.to_string().contains("100000 names"), "{reply}");
}

#[test]
fn stages_nesting_and_what_parsing_makes_are_limited() {
    let both = Both::start();
    let skips = |count| vec![doc! { "$skip": 0 }; count];
    both.limit(1_000, 7749501, "$out", skips);
    both.limit(1_000, 7749501, "$out", |count| vec![doc! { "$facet": { "a": skips(count - 1) } }]);
    both.limit(20, 232, "$out", |depth| {
        let wrap = |inner, _| vec![doc! { "$unionWith": { "coll": "c", "pipeline": inner } }];
        (0..depth).fold(Vec::new(), wrap)
    });
    both.limit(1_000, 15, "one object", |count| {
        vec![doc! { "$set": { "a": { "$let": { "vars": fields(count, 1), "in": "$$f0" } } } }]
    });
    both.limit(1_000, 15, "one object", |count| {
        vec![
            doc! { "$lookup": { "from": "c", "let": fields(count, 1), "pipeline": [], "as": "a" } },
        ]
    });
    both.limit(4_096, 15, "shorter", |bytes| vec![doc! { "$unset": "a".repeat(bytes) }]);
    both.limit(32 << 10, 51091, "$in", |bytes| {
        matching(doc! { "a": { "$regex": "#".repeat(bytes), "$options": "x" } })
    });

    let nested = |levels: usize| {
        let negated = (2..levels).fold(bson!("$a"), |inner, _| bson!({ "$not": inner }));
        vec![doc! { "$set": { "a": negated } }]
    };
    both.grpc.aggregate("plant.c", &nested(100)).unwrap();
    assert_refusal(both.grpc.aggregate("plant.c", &nested(101)), 2, "flatten");
    both.mongo.aggregate("c", &nested(98)).unwrap();
    assert_refusal(both.mongo.aggregate("c", &nested(99)), 15, "flatten");

    let mebibyte = "x".repeat((1 << 20) - size_of::<Bson>());
    // Sixteen patterns count as much as one use of the variable.
    let uses = |count, patterns| {
        let mut filter = fields(patterns, doc! { "$regex": "" });
        filter.insert("$expr", doc! { "$or": vec![doc! { "$eq": ["$a", "$$big"] }; count] });
        let (pipeline, big) = (matching(filter), &mebibyte);
        let command = doc! { "aggregate": "c", "pipeline": pipeline, "let": { "big": big } };
        both.mongo.run(command).map(|reply| vec![reply])
    };
    uses(255, 16).unwrap();
    assert_refusal(uses(255, 17), 146, "join patterns");
    assert_refusal(uses(257, 0), 146, "fewer times");

    // Neither the check on what a stage builds nor the planner waits until all is copied.
    let long = doc! { "$concat": ["$a", &mebibyte] };
    let copies = vec![doc! { "$set": { "a": &long } }, doc! { "$set": fields(10_000, "$a") }];
    assert_refusal(both.grpc.aggregate("plant.c", &copies), 10334, "keep less");
    let group = doc! { "$group": { "_id": { "$ifNull": vec!["$a"; 10_000] } } };
    let folded = [doc! { "$set": { "a": &long } }, group, doc! { "$count": "n" }];
    assert_eq!(both.grpc.aggregate("plant.none", &folded).unwrap(), []);
}
