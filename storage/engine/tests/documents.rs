//! A plain collection against a map, through writes, deletes, flushes and snapshots.

use std::collections::BTreeMap;

use rand::prelude::*;
use sonde_engine::{Replica, Resources, Snapshot};
use sonde_model::{CollectionId, KeyRange, key};

const COLLECTION: CollectionId = CollectionId(1);
const IDS: i32 = 12;

type Model = BTreeMap<i32, Vec<u8>>;

fn id(number: i32) -> Vec<u8> {
    key::of(&number.into())
}

fn assert_agrees(snapshot: &Snapshot<'_>, model: &Model) {
    for from in 0..IDS {
        let [min, max] = [from, from + 5].map(|number| KeyRange::with_prefix(id(number)).min);
        let (ids, within) = (KeyRange { min, max }, || model.range(from..from + 5));
        let read =
            Vec::from_iter(snapshot.documents(COLLECTION, &ids).map(|it| it.expect("a document")));
        assert_eq!(read, Vec::from_iter(within().map(|it| it.1.clone())));
        let first = snapshot.first_id(COLLECTION, &ids).expect("a read");
        assert_eq!(first, within().next().map(|it| id(*it.0)));
        let one = snapshot.document(COLLECTION, &id(from)).expect("a read");
        assert_eq!(one.as_ref(), model.get(&from));
    }
}

#[test]
fn deleted_documents_stay_deleted_in_every_layer() {
    let (folder, resources) = (tempfile::tempdir().unwrap(), Resources::new(1 << 20));
    let (mut rng, mut model) = (StdRng::seed_from_u64(6), Model::new());
    for _ in 0..3 {
        let replica = Replica::open(folder.path(), &resources).unwrap();
        let (mut frozen, mut held) = (Vec::new(), Vec::new());
        for step in 0..150u8 {
            let number = rng.random_range(0..IDS);
            match rng.random_range(0..20) {
                0 => frozen.push(replica.freeze()),
                1 => frozen.drain(..).for_each(|it| replica.flush(it, &[]).unwrap()),
                2 | 3 => held.push((replica.snapshot(), model.clone())),
                4..12 => {
                    replica.write_documents(COLLECTION, vec![(id(number), None)]);
                    model.remove(&number);
                }
                _ => {
                    replica.write_documents(COLLECTION, vec![(id(number), Some(vec![step]))]);
                    model.insert(number, vec![step]);
                }
            }
            assert_agrees(&replica.snapshot(), &model);
            assert_eq!(
                replica.document_stats(COLLECTION, vec![KeyRange::all()]).unwrap().documents,
                model.len() as u64
            );
        }
        held.iter().for_each(|(snapshot, then)| assert_agrees(snapshot, then));
        replica.flush(replica.freeze(), &[]).unwrap();
    }
}
