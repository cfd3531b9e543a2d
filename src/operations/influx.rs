//! A write of InfluxDB's API: line protocol, in which each measurement is a collection of one database.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures::future::try_join_all;
use sonde_cluster::memory::charge;
use sonde_cluster::{Catalog, Collection, admin, clock};
use sonde_ingest::{Decoding, Measurement, Measurements, Rejection, line_protocol};
use sonde_model::{Namespace, Precision, ReadingsSpec};

use super::write::{self, COPIES, MAX_WRITE_BYTES};
use super::{Context, blocking_within};
use crate::access::Right;
use crate::error::{Kind, Result, refuse};

/// Sonde keeps its own collections under names with these endings.
const RESERVED_ENDINGS: [&str; 3] = [".rejected", ".buckets", ".alerts"];
const INFLATED_STEP_BYTES: u64 = 1 << 20;

pub struct Request {
    pub database: String,
    pub body: Bytes,
    pub is_gzip: bool,
    /// Timestamps count in so many of this unit.
    pub precision: (i64, Precision),
}

#[derive(Default)]
pub struct Written {
    pub stored: usize,
    pub rejected: usize,
    /// The first rejected line's number, from 1, and the reason.
    pub first_rejection: Option<(u64, String)>,
}

/// Refuses a name that no database can have, and a caller who may not write to it.
pub fn check_database(cx: &Context, database: &str) -> Result<()> {
    if database.contains('.') || format!("{database}.x").parse::<Namespace>().is_err() {
        refuse!(
            Kind::Invalid,
            "{database:.80?} cannot name a database; use no dot, space, quote, slash or $"
        );
    }
    cx.rights.allow_database(Right::Write, database)
}

/// Stores the good lines durably and in order, and creates the collections that they need.
pub async fn write(cx: &Context, request: Request) -> Result<Written> {
    let Request { database, body, is_gzip, precision: (step, unit) } = request;
    check_database(cx, &database)?;
    let writing = cx.router.host().traffic.begin_write(cx.protocol, body.len());
    let (reserved, mut text) = if is_gzip {
        let reserved = write::admit_large(cx, 0).await?;
        let text = blocking_within(&reserved, move || inflate(&body)).await??;
        (reserved, text)
    } else {
        (write::admit_blocking(cx, body.len()).await?, body)
    };
    let decoding = Decoding {
        time_unit: Some(unit),
        line_time_step: step,
        is_historical: true,
        ..Decoding::default()
    };
    let now = clock::now().timestamp_millis();
    let now = if unit == Precision::Second { now - now.rem_euclid(1000 * step) } else { now };
    let (mut written, mut line) = (Written::default(), 1);
    while !text.is_empty() {
        let (rest, decoding, catalog, name) =
            (text.clone(), decoding.clone(), cx.router.catalog(), database.clone());
        let decode =
            move || Measurements::decode(&rest, &decoding, now, |it| spec_of(&catalog, &name, it));
        let Measurements { found, rejections, bytes, lines } =
            blocking_within(&reserved, decode).await?;
        let collections =
            try_join_all(found.iter().map(|it| collection_for(cx, &database, it))).await?;
        // If another writer has made one with other fields, the part is decoded again.
        let Some(collections) = collections.into_iter().collect::<Option<Vec<_>>>() else {
            continue;
        };
        written.stored += found.iter().map(|it| it.rows.len()).sum::<usize>();
        try_join_all(
            found.into_iter().zip(&collections).map(|(it, into)| write::rows(cx, into, it.rows)),
        )
        .await?;
        written.rejected += rejections.len();
        let first = rejections
            .into_iter()
            .next()
            .map(|Rejection { origin, reason, .. }| (line + origin, reason));
        written.first_rejection = written.first_rejection.or(first);
        (text, line) = (text.slice(bytes..), line + lines);
    }
    writing.acknowledge(written.stored, written.rejected);
    Ok(written)
}

fn inflate(gzip: &[u8]) -> Result<Bytes> {
    let (mut decoder, mut text) = (MultiGzDecoder::new(gzip), Vec::new());
    loop {
        charge(COPIES * (text.len() + INFLATED_STEP_BYTES as usize));
        match (&mut decoder).take(INFLATED_STEP_BYTES).read_to_end(&mut text) {
            Ok(0) => return Ok(text.into()),
            Ok(_) if text.len() <= MAX_WRITE_BYTES => {}
            Ok(_) => return Err(too_large()),
            Err(why) => {
                refuse!(Kind::Invalid, "the body is not whole gzip ({why}); check Content-Encoding")
            }
        }
    }
}

pub fn too_large() -> crate::error::Error {
    Kind::MemoryLimit
        .error(format!("the lines take over {} MiB; send smaller batches", MAX_WRITE_BYTES >> 20))
}

fn namespace(database: &str, measurement: &str) -> Result<Namespace, String> {
    if let Some(ending) = RESERVED_ENDINGS.iter().find(|it| measurement.ends_with(*it)) {
        return Err(format!("a measurement may not end in {ending}; rename it"));
    }
    format!("{database}.{measurement}").parse().map_err(|why| format!("{why:.400}"))
}

fn spec_of(catalog: &Catalog, database: &str, measurement: &str) -> Result<ReadingsSpec, String> {
    let name = namespace(database, measurement)?;
    let Some(collection) = catalog.collection(&name) else { return Ok(line_protocol::spec()) };
    collection
        .spec
        .clone()
        .ok_or_else(|| format!("{name} is a plain collection; rename the measurement"))
}

/// `None` if it is not what the rows were decoded for.
async fn collection_for(
    cx: &Context,
    database: &str,
    rows: &Measurement,
) -> Result<Option<Arc<Collection>>> {
    let name = namespace(database, &rows.name).map_err(|why| Kind::Invalid.error(why))?;
    let collection = admin::ensure_collection(&cx.router, &name, Some(rows.spec.clone())).await?;
    Ok(Some(collection).filter(|it| it.spec.as_ref() == Some(&rows.spec)))
}

/// Those in which the caller may read a collection.
pub async fn databases(cx: &Context) -> Vec<String> {
    let catalog = cx.catalog().await;
    let readable = catalog.collections.iter().filter(|it| cx.rights.may_read(&it.name));
    std::collections::BTreeSet::from_iter(readable.map(|it| it.name.database().to_owned()))
        .into_iter()
        .collect()
}
