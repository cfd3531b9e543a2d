use bson::{Bson, doc};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_ingest::{Destination, Import, ImportOptions, parse_json};

use super::*;
use crate::documents::from_rows;

fn write(mut parquet: Parquet, documents: &[Document]) -> Bytes {
    documents.iter().for_each(|document| parquet.push(document).unwrap());
    let mut file = Vec::new();
    parquet.write(&mut file).unwrap();
    file.into()
}

fn results(documents: &[Document]) -> Bytes {
    write(Parquet::new(tempfile::spooled_tempfile(1 << 10), &[], &[]), documents)
}

fn export(documents: &[Document]) -> Bytes {
    write(Parquet::for_export(tempfile::spooled_tempfile(1 << 10), None), documents)
}

fn import(file: Bytes) -> sonde_ingest::Result<Vec<Document>> {
    let mut options = ImportOptions::default();
    options.set("input-format", "parquet")?;
    let mut documents = Vec::new();
    for part in Import::from_bytes("it", file, &options, Destination::Plain)?.parts() {
        documents.extend(from_rows(part?.rows));
    }
    Ok(documents)
}

/// Each Parquet column's path and type.
fn columns(file: Bytes) -> Vec<String> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(file).unwrap();
    let columns = reader.parquet_schema().columns().iter();
    columns
        .map(|it| format!("{} {} {}", it.path().string(), it.physical_type(), it.converted_type()))
        .collect()
}

/// Unlike `==`, this tells field orders apart, and takes NaN as equal to itself.
#[track_caller]
fn assert_identical(found: &[Document], expected: &[Document]) {
    let canonical = |it: &Document| crate::documents::to_json(it.clone(), true);
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).for_each(|(a, b)| assert_eq!(canonical(a), canonical(b)));
}

#[test]
fn a_column_holds_every_type_that_its_field_has_had() {
    let first = doc! { "long": 1, "double": 1, "mixed": 1, "huge": i64::MAX, "none": null };
    let mut documents = vec![first; 20_000];
    documents.push(doc! {
        "long": 2i64, "late": { "on": [true] }, "double": 0.5, "mixed": "1", "huge": 0.5,
    });
    let expected = [
        "long INT64 NONE",
        "late.on.list.element BOOLEAN NONE",
        "double DOUBLE NONE",
        "mixed BYTE_ARRAY JSON",
        "huge BYTE_ARRAY JSON",
        "none BYTE_ARRAY UTF8",
    ];
    assert_eq!(columns(results(&documents)), expected);
    assert_identical(&import(export(&documents)).unwrap(), &documents);
}

#[test]
fn only_an_export_that_needs_shapes_has_them() {
    let regular = [doc! { "a": 1, "c": 2.5 }, doc! { "a": 1, "b": 2, "c": 3.5 }];
    assert_eq!(columns(export(&regular)), ["a INT32 NONE", "b INT32 NONE", "c DOUBLE NONE"]);
    let with_null = [doc! { "a": 1 }, doc! { "a": null }];
    assert_eq!(columns(export(&with_null)), ["a INT32 NONE", "$sondeShape BYTE_ARRAY UTF8"]);
    assert_eq!(columns(results(&[])), ["_id BYTE_ARRAY UTF8"]);
}

#[test]
fn values_used_as_names_do_not_make_columns_without_end() {
    let nested = Vec::from_iter((0..5000).map(|n| doc! { "by": { n.to_string(): n } }));
    assert_eq!(columns(export(&nested)), ["by BYTE_ARRAY JSON"]);
    let mut parquet = Parquet::new(tempfile::spooled_tempfile(1 << 20), &[], &[]);
    let pushed = (0..5000).try_for_each(|n| parquet.push(&doc! { n.to_string(): n }));
    assert_eq!(pushed.unwrap_err().kind(), io::ErrorKind::InvalidInput);
}

const SCALARS: &str = r#"[
    null, true, 7, {"$numberLong": "7"}, 9007199254740993, 7.0, -0.0, {"$numberDouble": "NaN"},
    "", "7", {"$oid": "666d82400000000000000001"}, {"$date": "1960-01-01T00:00:00.001Z"},
    {"$numberDecimal": "1.10"}, {"$numberDecimal": "-25E+2"}, {"$numberDecimal": "0E-30"},
    {"$numberDecimal": "-0"}, {"$numberDecimal": "1E+40"}, {"$minKey": 1},
    {"$binary": {"base64": "AP8=", "subType": "00"}}, {"$binary": {"base64": "AP8=", "subType": "80"}}
]"#;

fn random_value(random: &mut StdRng, scalars: &[Bson], depth: u32) -> Bson {
    match random.random_range(0..if depth < 3 { 5 } else { 1 }) {
        3 => random_document(random, scalars, depth + 1).into(),
        4 => (0..random.random_range(0..3))
            .map(|_| random_value(random, scalars, depth + 1))
            .collect(),
        _ => scalars[random.random_range(0..scalars.len())].clone(),
    }
}

fn random_document(random: &mut StdRng, scalars: &[Bson], depth: u32) -> Document {
    let count = random.random_range(0..4);
    let field = |_| {
        let name = ["a", "b", "a.b", ""][random.random_range(0..4)];
        (name.to_owned(), random_value(random, scalars, depth))
    };
    (0..count).map(field).collect()
}

#[test]
fn any_documents_import_back_identical() {
    let Bson::Array(scalars) = parse_json(SCALARS).unwrap() else { panic!("an array") };
    for seed in 0..1500 {
        let random = &mut StdRng::seed_from_u64(seed);
        // Neighbours often share a column's type, where values from the whole list would be JSON.
        let first = random.random_range(0..scalars.len() - 2);
        let some = &scalars[first..first + 3];
        let documents = Vec::from_iter((0..3).map(|_| random_document(random, some, 0)));
        assert_identical(&import(export(&documents)).unwrap(), &documents);
    }
}

#[test]
fn a_damaged_file_gives_rows_or_a_remedy() {
    let row = |n: i32| doc! { "n": n, "in": { "text": format!("t{}", n % 3), "list": [n, null] } };
    let file = export(&Vec::from_iter((0..20).map(row)));
    for length in 0..file.len() {
        let error = import(file.slice(..length)).unwrap_err().to_string();
        assert!(error.contains("cut off") && error.contains("get a whole copy"), "{error}");
    }
    let mut refusals = 0;
    for (at, byte) in (4..file.len() - 4).flat_map(|at| [(at, 0), (at, 0x7f), (at, 0xff)]) {
        let mut damaged = file.to_vec();
        damaged[at] = byte;
        if let Err(error) = import(damaged.into()) {
            assert!(error.to_string().contains("; "), "{error}");
            refusals += 1;
        }
    }
    assert!(refusals > file.len());
}
