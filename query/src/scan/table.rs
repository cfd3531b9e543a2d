//! Readings as columns, each decoded when it is first asked for.
//!
//! A table is a view of some blocks, or of other tables:
//!
//! ```text
//! Blocks -> Selected by a filter -> Joined by device -> Extended by a window -> Reshaped by $set -> Selected
//! ```
//!
//! Its rows are in order of device and then time. Only [`Table::documents`] builds whole readings.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use bson::{Bson, Document};
use sonde_engine::Blocks;
use sonde_model::{Batch, Dictionary, Kind, MILLI_NANOS, Projection, TimeRange, key, value};

use super::calendar::Calendar;
use super::columns;
use super::devices::device_document;
use super::layout::{Layout, Role, is_kept_by_key};
use super::summary_view::BlockSlice;
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::plan::{QueryKind, ScanSpec};
use crate::stage::resample::Resample;
use crate::stage::{Reshape, StageContext, root};
use crate::value::{FieldPath, Scalar};
use crate::vector::{Run, Runs, Vector, loops};

/// What all tables of one scan share.
pub(super) struct TableContext<'a> {
    pub readings: &'a ScanSpec,
    pub host: &'a dyn StageContext,
    pub calendar: Calendar,
    /// The columns of a document.
    pub projection: Projection,
}

impl<'a> TableContext<'a> {
    pub fn new(readings: &'a ScanSpec, host: &'a dyn StageContext) -> Self {
        Self {
            readings,
            host,
            calendar: Calendar::default(),
            projection: readings.fields.projection(),
        }
    }

    /// The part of a slice's time that is within the time range.
    #[inline]
    pub fn wanted(&self, slice: &BlockSlice) -> TimeRange {
        slice.time.intersection(self.readings.time)
    }
}

pub(super) struct Table<'a> {
    pub context: &'a TableContext<'a>,
    /// The rows of each device. A run's code is its place in `devices`.
    pub runs: Rc<Vec<Run>>,
    pub devices: Rc<Dictionary>,
    source: Source<'a>,
    times: OnceCell<Rc<Vec<i64>>>,
    fields: RefCell<Vec<(FieldPath, Option<Vector>)>>,
}

enum Source<'a> {
    /// Some pages of the blocks, ascending.
    Blocks(Rc<Blocks<'a>>, Vec<u32>),
    /// Some rows of a table that is no selection itself, ascending.
    Selected(Rc<Table<'a>>, Vec<u32>),
    /// Ranges of the rows of several tables.
    Joined(Vec<Rc<Table<'a>>>, Vec<(usize, Range<usize>)>),
    /// With more top-level fields.
    Extended(Rc<Table<'a>>, Vec<(&'a str, Vector)>),
    Reshaped(Rc<Table<'a>>, &'a Reshape),
    /// Intervals in place of readings, with a vector for each of the stage's columns.
    Resampled(&'a Resample, Vec<Vector>),
}

/// Builds the document of one of some rows, given its place among them.
pub(super) type Documents<'a> = Box<dyn Fn(usize) -> Result<Document> + 'a>;

impl<'a> Table<'a> {
    fn new(
        context: &'a TableContext<'a>,
        runs: Rc<Vec<Run>>,
        devices: Rc<Dictionary>,
        source: Source<'a>,
    ) -> Rc<Self> {
        Rc::new(Self {
            context,
            runs,
            devices,
            source,
            times: OnceCell::new(),
            fields: RefCell::default(),
        })
    }

    /// All readings of the pages that `slices` touch within the scan's time.
    pub fn of_blocks(
        context: &'a TableContext<'a>,
        blocks: &Rc<Blocks<'a>>,
        slices: &[BlockSlice],
    ) -> Rc<Self> {
        let (mut runs, mut devices, mut end) = (Vec::new(), Dictionary::default(), 0);
        let mut pages = Vec::with_capacity(slices.len());
        for same in slices.chunk_by(|a, b| a.block == b.block) {
            for page in same
                .iter()
                .flat_map(|slice| blocks.pages(slice.block as usize, context.wanted(slice)))
            {
                if pages.last() < Some(&page) {
                    pages.push(page);
                    end += blocks.page_readings(page);
                }
            }
            runs.push(Run { end, code: devices.push(blocks.device(same[0].block as usize)) });
        }
        Self::new(context, runs.into(), devices.into(), Source::Blocks(blocks.clone(), pages))
    }

    /// Those of its rows that lie in the `slices` that it was made of, within the scan's time. Where
    /// most pages lie whole in a slice, it decodes the times of only the others.
    pub fn rows_within(&self, blocks: &Blocks<'_>, slices: &[BlockSlice]) -> Result<Vec<u32>> {
        let Source::Blocks(_, pages) = &self.source else {
            return Err(Error::internal("a table is not as stored"));
        };
        let starts = |pages: &[u32]| {
            let lengths = pages.iter().map(|&page| blocks.page_readings(page) as usize);
            Vec::from_iter([0].into_iter().chain(lengths).scan(0, |end, length| {
                *end += length;
                Some(*end)
            }))
        };
        let ends = |slice: &BlockSlice| {
            let all = blocks.pages(slice.block as usize, self.context.wanted(slice));
            [all.start, all.end - 1]
        };
        let mut edges = Vec::from_iter(slices.iter().flat_map(ends));
        edges.dedup();
        let (decoded, times) = match 2 * edges.len() < pages.len() {
            true => (&edges, &blocks.read_times(&edges)?),
            false => (pages, &**self.times()?),
        };
        let (decoded_starts, row_starts) = (starts(decoded), starts(pages));
        let (mut nth_decoded, mut nth) = (0, 0);
        let mut reach = |page: u32, is_before: &dyn Fn(&i64) -> bool| {
            nth_decoded += decoded[nth_decoded..].iter().take_while(|&&it| it < page).count();
            nth += pages[nth..].iter().take_while(|&&it| it < page).count();
            let own = &times[decoded_starts[nth_decoded]..decoded_starts[nth_decoded + 1]];
            (row_starts[nth] + own.partition_point(is_before)) as u32
        };
        let mut rows = Vec::with_capacity(self.len());
        for slice in slices {
            let (time, [first, last]) = (self.context.wanted(slice), ends(slice));
            rows.extend(reach(first, &|&it| it < time.first)..reach(last, &|&it| it <= time.last));
        }
        Ok(rows)
    }

    /// The rows of several tables, where each device's rows in one never overlap those in another.
    pub fn join(context: &'a TableContext<'a>, mut tables: Vec<Rc<Self>>) -> Result<Rc<Self>> {
        if tables.len() == 1 {
            return Ok(tables.remove(0));
        }
        let mut pieces = Vec::new();
        for (at, table) in tables.iter().enumerate() {
            for (code, rows) in Run::ranges(&table.runs) {
                pieces.push((
                    table.devices.get(code as u32),
                    table.earliest(rows.start)?,
                    at,
                    rows,
                ));
            }
        }
        pieces.sort_by_key(|&(device, time, ..)| (device, time));
        let (mut runs, mut devices, mut end) = (Vec::new(), Dictionary::default(), 0);
        for same in pieces.chunk_by(|a, b| a.0 == b.0) {
            end += same.iter().map(|piece| piece.3.len() as u32).sum::<u32>();
            runs.push(Run { end, code: devices.push(same[0].0) });
        }
        let pieces = pieces.into_iter().map(|(.., at, rows)| (at, rows)).collect();
        Ok(Self::new(context, runs.into(), devices.into(), Source::Joined(tables, pieces)))
    }

    /// A time that orders a device's rows, which begin at `row`, among its rows in other tables. For
    /// stored readings it is their first page's, which needs no decoding.
    fn earliest(&self, row: usize) -> Result<i64> {
        /// With more, searching the pages for each takes longer than decoding the times.
        const FEW_DEVICES: usize = 64;
        match &self.source {
            Source::Selected(whole, rows) => whole.earliest(rows[row] as usize),
            Source::Blocks(blocks, pages) if self.runs.len() <= FEW_DEVICES => {
                let mut end = 0;
                let holds_row = |page: &&u32| {
                    end += blocks.page_readings(**page) as usize;
                    row < end
                };
                Ok(pages.iter().find(holds_row).map_or(i64::MAX, |&page| blocks.page_start(page)))
            }
            _ => Ok(self.times()?[row]),
        }
    }

    /// A row for each of some devices and each interval.
    pub fn resampled(
        context: &'a TableContext<'a>,
        stage: &'a Resample,
        devices: Dictionary,
        columns: Vec<Vector>,
    ) -> Rc<Self> {
        let starts = Vec::from_iter(
            stage.grid.edges()[..stage.grid.len()].iter().map(|it| it.saturating_mul(MILLI_NANOS)),
        );
        let runs = Vec::from_iter(
            (0..devices.len() as u32)
                .map(|code| Run { end: (code + 1) * starts.len() as u32, code }),
        );
        let table =
            Self::new(context, runs.into(), devices.into(), Source::Resampled(stage, columns));
        table.times.get_or_init(|| starts.repeat(table.devices.len()).into());
        table
    }

    /// The stage and columns, if it is what a `$resample` has made.
    pub fn as_resampled(&self) -> Option<(&'a Resample, &[Vector])> {
        if let Source::Resampled(stage, columns) = &self.source {
            Some((stage, columns))
        } else {
            None
        }
    }

    /// A document of the fields of the device with that code.
    pub fn device_fields(&self, code: u32) -> Document {
        device_document(
            &self.context.readings.spec,
            key::values(self.devices.get(code)).unwrap_or_default(),
        )
    }

    /// Only the ascending `rows`.
    pub fn select(self: &Rc<Self>, rows: Vec<u32>) -> Rc<Self> {
        if rows.len() == self.len() {
            return self.clone();
        }
        let runs = Run::select(&self.runs, &rows).into();
        let source = match &self.source {
            Source::Selected(whole, own) => {
                Source::Selected(whole.clone(), rows.iter().map(|&row| own[row as usize]).collect())
            }
            _ => Source::Selected(self.clone(), rows),
        };
        Self::new(self.context, runs, self.devices.clone(), source)
    }

    pub fn with_fields(self: &Rc<Self>, fields: Vec<(&'a str, Vector)>) -> Rc<Self> {
        self.view(Source::Extended(self.clone(), fields))
    }

    pub fn reshaped(self: &Rc<Self>, reshape: &'a Reshape) -> Rc<Self> {
        self.view(Source::Reshaped(self.clone(), reshape))
    }

    fn view(&self, source: Source<'a>) -> Rc<Self> {
        Self::new(self.context, self.runs.clone(), self.devices.clone(), source)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.runs.last().map_or(0, |run| run.end as usize)
    }

    /// Each row's device.
    pub fn row_devices(&self) -> impl Iterator<Item = &[u8]> {
        Run::ranges(&self.runs)
            .flat_map(move |(code, rows)| rows.map(move |_| self.devices.get(code as u32)))
    }

    /// A number that orders a row among those with its device and time.
    #[inline]
    pub fn place(&self, row: usize) -> u32 {
        if let Source::Selected(_, rows) = &self.source { rows[row] } else { row as u32 }
    }

    /// The stored time of each row, in nanoseconds.
    pub fn times(&self) -> Result<&Rc<Vec<i64>>> {
        if let Some(times) = self.times.get() {
            return Ok(times);
        }
        let times = match &self.source {
            Source::Blocks(blocks, pages) => blocks.read_times(pages)?,
            Source::Selected(whole, rows) => loops::gather(whole.times()?, rows),
            Source::Extended(table, _) | Source::Reshaped(table, _) => return table.times(),
            Source::Resampled(..) => return Err(Error::internal("intervals have no times")),
            Source::Joined(tables, pieces) => {
                let mut times = Vec::with_capacity(self.len());
                for (at, rows) in pieces {
                    times.extend_from_slice(&tables[*at].times()?[rows.clone()]);
                }
                times
            }
        };
        Ok(self.times.get_or_init(|| times.into()))
    }

    /// What a path stands for in the stored readings, if no stage has changed it.
    pub fn role(&self, path: &FieldPath) -> Role {
        match &self.source {
            Source::Blocks(..) | Source::Joined(..) | Source::Resampled(..) => {
                Role::of(path, &self.context.readings.spec)
            }
            Source::Extended(_, fields) if fields.iter().any(|it| it.0 == root(path.as_str())) => {
                Role::Ordinary
            }
            Source::Selected(table, _) | Source::Extended(table, _) => table.role(path),
            Source::Reshaped(table, reshape) => match reshape.source_of(path).as_deref() {
                Some(Expr::Field(source)) => table.role(source),
                _ => Role::Ordinary,
            },
        }
    }

    /// Whether a path is a device field that every row spells as its device's key does.
    pub fn is_plain_device(&self, path: &FieldPath) -> Result<bool> {
        match &self.source {
            _ if !matches!(self.role(path), Role::Device(_)) => Ok(false),
            Source::Blocks(blocks, pages) => {
                let columns = blocks.read_columns(pages, &Projection::Only(vec![path.stored()]))?;
                Ok(columns.iter().all(|column| is_kept_by_key(column.field.kind)))
            }
            Source::Selected(table, _) | Source::Extended(table, _) => table.is_plain_device(path),
            Source::Resampled(..) => Ok(true),
            Source::Joined(tables, _) => {
                tables.iter().try_fold(true, |all, it| Ok(all && it.is_plain_device(path)?))
            }
            Source::Reshaped(table, reshape) => {
                Ok(reshape.keeps(root(path.as_str())) && table.is_plain_device(path)?)
            }
        }
    }

    /// A path's values. `None` if some row has a document there or an array on the way, so that only
    /// its document tells what a filter, a sort or an expression finds.
    pub fn field(self: &Rc<Self>, path: &FieldPath) -> Result<Option<Vector>> {
        if let Some((_, known)) =
            self.fields.borrow().iter().find(|it| it.0.as_str() == path.as_str())
        {
            return Ok(known.clone());
        }
        let values = match &self.source {
            // This is cheaper after a selection than before.
            _ if self.role(path) == Role::Time => {
                Some(Vector::of_cells(Kind::Date, loops::to_millis(self.times()?)))
            }
            Source::Blocks(blocks, pages) => self.stored_field(blocks, pages, path)?,
            Source::Selected(whole, rows) => whole.field(path)?.map(|values| values.select(rows)),
            Source::Joined(tables, pieces) => {
                let part =
                    |table: &Rc<Self>| Ok(table.field(path)?.map(|values| (values, table.len())));
                let parts = tables.iter().map(part).collect::<Result<Option<Vec<_>>>>()?;
                parts.map(|parts| Vector::join(&parts, pieces))
            }
            Source::Extended(table, fields) => {
                match fields.iter().find(|it| it.0 == root(path.as_str())) {
                    Some((name, values)) => (*name == path.as_str()).then(|| values.clone()),
                    None => table.field(path)?,
                }
            }
            Source::Reshaped(table, reshape) => match reshape.source_of(path).as_deref() {
                Some(Expr::Field(source)) => table.field(source)?,
                Some(expr) => Some(table.evaluate(expr)?),
                None => None,
            },
            Source::Resampled(stage, columns) => {
                match stage.outputs.iter().find(|it| it.0 == root(path.as_str())) {
                    Some((name, at)) => (name == path.as_str()).then(|| columns[*at].clone()),
                    None if self.role(path) == Role::Parent => None,
                    None => {
                        let values = Vec::from_iter(
                            (0..self.devices.len() as u32)
                                .map(|code| path.value(&self.device_fields(code))),
                        );
                        let has_no_array =
                            values.iter().flatten().all(|it| it.as_array().is_none());
                        has_no_array.then(|| {
                            Vector::of_runs(
                                values.into_iter().map(Scalar::from).collect(),
                                self.runs.to_vec(),
                            )
                        })
                    }
                }
            }
        };
        self.fields.borrow_mut().push((path.clone(), values.clone()));
        Ok(values)
    }

    fn stored_field(
        &self,
        blocks: &Blocks<'_>,
        pages: &[u32],
        path: &FieldPath,
    ) -> Result<Option<Vector>> {
        let (role, stored) = (self.role(path), path.stored());
        let by_device = |index: u8| {
            let values = self.devices.iter().map(|it| key::value_at(it, index.into()).into());
            Vector::Runs(Runs { values: Rc::new(values.collect()), runs: self.runs.clone() })
        };
        match role {
            Role::Parent => return Ok(None),
            Role::Device(index) if self.is_plain_device(path)? => {
                return Ok(Some(by_device(index)));
            }
            _ => {}
        }
        let mut columns = blocks.read_columns(pages, &Projection::Only(vec![stored.clone()]))?;
        if !Layout::new(&stored, role, columns.iter().map(|it| &it.field)).nested.is_empty() {
            return Ok(None);
        }
        columns.retain(|column| column.field.path == stored);
        let otherwise = if let Role::Device(index) = role {
            by_device(index)
        } else {
            Vector::Constant(Scalar::Missing)
        };
        Ok(Some(columns::to_vector(columns, otherwise, self.len())))
    }

    /// A batch that holds its readings, and where in that they are. No stage may have changed them.
    pub fn stored_rows(&self) -> Result<(Batch, Vec<u32>)> {
        let (source, rows) = match &self.source {
            Source::Selected(whole, rows) => (&whole.source, rows),
            source => (source, &Vec::from_iter(0..self.len() as u32)),
        };
        let Source::Blocks(blocks, pages) = source else {
            return Err(Error::internal("a table is not as stored"));
        };
        decode(blocks, pages, rows, &self.context.projection)
    }

    /// The documents of the ascending `rows`.
    pub fn documents(&self, rows: &[u32]) -> Result<Documents<'a>> {
        let context = self.context;
        Ok(match &self.source {
            Source::Blocks(blocks, pages) => {
                let (batch, rows) = decode(blocks, pages, rows, &context.projection)?;
                Box::new(move |at| Ok(document(context, &batch, rows[at] as usize)))
            }
            Source::Selected(whole, own) => {
                whole.documents(&Vec::from_iter(rows.iter().map(|&row| own[row as usize])))?
            }
            Source::Joined(tables, pieces) => {
                let mut wanted = vec![Vec::new(); tables.len()];
                let (mut places, mut start) = (Vec::with_capacity(rows.len()), 0);
                for (at, piece) in pieces {
                    for &row in rows[places.len()..]
                        .iter()
                        .take_while(|&&row| (row as usize) < start + piece.len())
                    {
                        places.push((*at, wanted[*at].len()));
                        wanted[*at].push((piece.start + row as usize - start) as u32);
                    }
                    start += piece.len();
                }
                let parts = tables.iter().zip(&wanted).map(|(table, rows)| table.documents(rows));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                Box::new(move |at| parts[places[at].0](places[at].1))
            }
            Source::Extended(table, fields) => {
                let (inputs, fields, rows) =
                    (table.documents(rows)?, fields.clone(), rows.to_vec());
                Box::new(move |at| {
                    let mut document = inputs(at)?;
                    for (name, values) in &fields {
                        match values.get(rows[at] as usize).value() {
                            Some(value) => document.insert(*name, value),
                            None => document.remove(*name),
                        };
                    }
                    Ok(document)
                })
            }
            &Source::Resampled(stage, ref columns) => {
                let devices = Vec::from_iter(
                    (0..self.devices.len() as u32).map(|code| self.device_fields(code)),
                );
                let (columns, rows) = (columns.clone(), rows.to_vec());
                Box::new(move |at| {
                    let row = rows[at] as usize;
                    let (device, start) = (
                        devices[row / stage.grid.len()].clone(),
                        stage.grid.edges()[row % stage.grid.len()],
                    );
                    Ok(stage.row(device, start, |column| columns[column].get(row).value().into()))
                })
            }
            &Source::Reshaped(ref table, reshape) => {
                let inputs = table.documents(rows)?;
                Box::new(move |at| reshape.apply(inputs(at)?, &|| context.host.check()))
            }
        })
    }
}

/// Decodes those of `pages` that hold any of `rows`, and finds the rows among them.
fn decode(
    blocks: &Blocks<'_>,
    pages: &[u32],
    rows: &[u32],
    projection: &Projection,
) -> Result<(Batch, Vec<u32>)> {
    let (mut needed, mut moved) = (Vec::new(), Vec::with_capacity(rows.len()));
    let (mut end, mut skipped) = (0, 0);
    for &page in pages {
        let (known, readings) = (moved.len(), blocks.page_readings(page));
        end += readings;
        moved.extend(rows[known..].iter().take_while(|&&row| row < end).map(|row| row - skipped));
        if moved.len() > known { needed.push(page) } else { skipped += readings }
    }
    let batch = if needed.is_empty() {
        Batch::default()
    } else {
        blocks.read_pages(&needed, projection)?
    };
    Ok((batch, moved))
}

fn document(context: &TableContext<'_>, batch: &Batch, row: usize) -> Document {
    if context.readings.kind == QueryKind::Pipeline {
        return batch.document(row);
    }
    let mut document = batch.document_with_origin(row);
    if context.readings.kind == QueryKind::Export
        && let Some(field) = value::at_mut(&mut document, &context.readings.spec.time_field)
    {
        *field = Bson::Int64(batch.time[row]);
    }
    document
}
