//! A `$resample`'s rows as the BSON that a client will be sent, in order of rank.

use std::rc::Rc;

use itertools::Itertools;
use sonde_engine::Blocks;
use sonde_model::Kind;

use crate::error::{Error, Result};
use crate::scan::Scan;
use crate::scan::encoded::EncodedRows;
use crate::scan::parallel::Sink;
use crate::scan::rank::Ranker;
use crate::scan::summary_view::BlockSlice;
use crate::scan::table::Table;
use crate::spill::{self, ExternalSorter, Record};
use crate::value::BsonWriter;
use crate::vector::Run;

/// Holds a record for each device: the rank of its first row, and all its rows end to end.
struct EncodedDevices<'s> {
    scan: &'s Scan<'s>,
    sorter: ExternalSorter,
}

impl Sink for EncodedDevices<'_> {
    fn add_summaries(&mut self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>> {
        self.scan.matching_slices(blocks)
    }

    fn add_table(&mut self, table: &Rc<Table<'_>>) -> Result<()> {
        /// A device with more rows has several records, so that each is small enough to spill.
        const RECORD_ROWS: usize = 1024;
        let invalid = || Error::internal("a result is not valid BSON");
        let (stage, columns) = table.as_resampled().ok_or_else(invalid)?;
        let (time_field, times) = (self.scan.time_field(), table.times()?);
        let mut ranker = Ranker::new(self.scan.readings, self.scan.stages.order_after(&[]));
        let mut bytes = Vec::new();
        for (code, rows) in Run::ranges(&table.runs) {
            let device = table.device_fields(code as u32);
            let encoded = spill::encode(&device)?;
            for start in rows.clone().step_by(RECORD_ROWS) {
                bytes.clear();
                let mut out = BsonWriter(&mut bytes);
                for row in start..rows.end.min(start + RECORD_ROWS) {
                    let millis = stage.grid.edges()[row - rows.start];
                    if time_field.contains('.') {
                        let document = stage
                            .row(device.clone(), millis, |at| columns[at].get(row).value().into());
                        out.document(&document).ok_or_else(invalid)?;
                        continue;
                    }
                    let begun = out.begin();
                    out.0.extend_from_slice(&encoded[4..encoded.len() - 1]);
                    out.cell(time_field, Kind::Date, millis, &Default::default());
                    for (name, at) in &stage.outputs {
                        out.scalar(name, &columns[*at].get(row)).ok_or_else(invalid)?;
                    }
                    out.end(begun);
                }
                self.sorter.push(
                    ranker.of_reading(table.devices.get(code as u32), times[start], 0),
                    &bytes,
                )?;
            }
        }
        Ok(())
    }

    fn is_cheap_to_merge(&self) -> bool {
        true
    }
}

impl Scan<'_> {
    pub(in crate::scan) fn encoded_intervals(&self) -> Result<EncodedRows<'_>> {
        let new = || EncodedDevices {
            scan: self,
            sorter: ExternalSorter::new("$resample", self.host.budget()),
        };
        let mut own = new();
        let helpers = self.feed(self.periods()?, &mut own, new)?;
        let streams = helpers.into_iter().chain([own]).map(|sink| sink.sorter.into_sorted());
        let records = streams
            .kmerge_by(|a, b| a.as_ref().ok().map(|it| &it.0) < b.as_ref().ok().map(|it| &it.0));
        Ok(Box::new(records.map_ok(rows_of).flatten_ok()))
    }
}

/// No other shard has the device, so its rows may share a rank.
fn rows_of((rank, bytes): Record) -> impl Iterator<Item = Record> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let length = u32::from_le_bytes(*bytes[start..].first_chunk()?) as usize;
        start += length;
        Some((rank.clone(), bytes[start - length..start].to_vec()))
    })
}
