//! Finds where a corrupt batch ends, so that a skip gives up nothing else.
//!
//! The batch's own count of its records cannot be trusted, and librdkafka does not pass it on. But
//! a fetch from any offset within the batch fails in the same way, so its end is found by
//! bisection.

use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use rdkafka::Offset;

use super::client::{Fetched, list};
use crate::source::settings::SourceSettings;
use crate::source::stall::TopicOffset;
use crate::{Error, Result};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// What a fetch from some offset meets first.
#[derive(PartialEq)]
enum Probe {
    Readable,
    Corrupt { base_offset: Option<i64> },
}

/// The first offset after the corrupt batch that a fetch from `at` meets. It blocks.
pub fn find_end(settings: &SourceSettings, at: &TopicOffset) -> Result<i64> {
    let probe = |offset| probe(settings, &TopicOffset { offset, ..at.clone() });
    let corrupt = probe(at.offset)?;
    if corrupt == Probe::Readable {
        return Err(Error::Invalid(format!(
            "{at} can be read now, so nothing was skipped; the source will go on by itself"
        )));
    }
    let ends = settings.client(None)?.offsets(&[at.key()].into(), Offset::End, FETCH_TIMEOUT);
    let end = ends.map_err(|error| fetch_failed(at, error))?.into_values().next();
    let (mut within, mut beyond) = (at.offset, end.unwrap_or_default().max(at.offset + 1));
    while within + 1 < beyond {
        let middle = within.midpoint(beyond);
        if probe(middle)? == corrupt { within = middle } else { beyond = middle }
    }
    Ok(beyond)
}

/// Each probe has a new client, since a corrupt batch can leave librdkafka with a wrong position.
fn probe(settings: &SourceSettings, at: &TopicOffset) -> Result<Probe> {
    let from = list([&at.key()], Offset::Offset(at.offset)).map_err(|why| fetch_failed(at, why))?;
    let first = settings.client(None)?.read(&from, FETCH_TIMEOUT, |fetched| match fetched {
        Fetched::Partition(..) => Continue(()),
        Fetched::Record(_) | Fetched::End(_) => Break(Ok(Probe::Readable)),
        Fetched::Corrupt(batch) => Break(Ok(Probe::Corrupt { base_offset: batch.base_offset })),
        Fetched::Error(why) => Break(Err(fetch_failed(at, why))),
    });
    first
        .map_err(|why| fetch_failed(at, why))?
        .unwrap_or_else(|| Err(fetch_failed(at, "nothing came")))
}

fn fetch_failed(at: &TopicOffset, why: impl fmt::Display) -> Error {
    let why = format!(
        "cannot find where the batch ends, since a fetch from {at} failed: {why}; try again, or \
         pause the source and move its group's offset with Kafka's own tools"
    );
    sonde_cluster::Error::Unavailable(why).into()
}
