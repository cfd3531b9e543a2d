//! A shard's matching readings as the BSON that a client will be sent, straight from columns.
//!
//! It serves a query that only filters, and then
//! perhaps picks, drops or computes top-level fields.

use std::rc::Rc;

use itertools::Itertools;
use sonde_model::{Batch, FieldId, Kind, key, value};

use super::Scan;
use super::evaluate::is_cheap;
use super::stats::RawReason;
use super::table::Table;
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::plan::{QueryKind, Step};
use crate::spill::Record;
use crate::stage::{OutputField, Reshape, Stage, check_built_bytes};
use crate::value::{BsonWriter, millis};
use crate::vector::Vector;

/// Each row's rank, which is empty if their order is free, and its BSON.
pub type EncodedRows<'a> = Box<dyn Iterator<Item = Result<Record>> + 'a>;

/// One step in writing the rows of one shape.
enum Piece {
    Begin(String),
    End,
    Stored(String, FieldId),
    /// With its place among the computed fields.
    Computed(String, usize),
}

struct Encoder {
    batch: Batch,
    /// Where in the batch the table's rows are.
    rows: Vec<u32>,
    computed: Vec<Vector>,
    /// For each shape, made when a row first has it.
    templates: Vec<Option<Vec<Piece>>>,
    /// The last device, and its fields as [`value::to_bytes`] gives them.
    device: Option<(u32, Vec<Vec<u8>>)>,
    buffer: Vec<u8>,
}

impl Scan<'_> {
    /// The rows after `steps`, in order of rank after a `$resample`. `None` if the steps need documents.
    pub fn encoded_rows<'s>(&'s self, steps: &'s [Step]) -> Result<Option<EncodedRows<'s>>> {
        let reshape = match steps {
            _ if self.readings.kind != QueryKind::Pipeline => return Ok(None),
            [Step { stage: Stage::Resample(_), .. }] => return self.encoded_intervals().map(Some),
            [] => None,
            [Step { stage: Stage::Reshape(reshape), .. }] if reshape.is_flat() => Some(reshape),
            _ => return Ok(None),
        };
        let outputs = reshape.and_then(Reshape::flat_outputs).unwrap_or_default();
        let computed = Vec::from_iter(outputs.into_iter().map(|(_, expr)| expr));
        if !computed.iter().all(|expr| is_cheap(expr)) {
            return Ok(None);
        }
        self.stats.note_raw(RawReason::NoGroup);
        let exprs = computed.clone();
        let chunks = self.matching_tables()?.map_ok(move |table| {
            let at_once = exprs.iter().map(|expr| table.rows_at_once(expr)).min();
            Vec::from_iter(table.chunks(at_once.unwrap_or(usize::MAX)))
        });
        let rows = chunks.flatten_ok().map(move |table| -> Result<_> {
            let mut encoder = Encoder::new(&table?, &computed)?;
            Ok((0..encoder.rows.len())
                .map(move |row| Ok((Vec::new(), encoder.encode(row, reshape)?))))
        });
        Ok(Some(Box::new(rows.flatten_ok().map(Result::flatten))))
    }
}

impl Encoder {
    fn new(table: &Rc<Table<'_>>, computed: &[&Expr]) -> Result<Self> {
        let computed = computed.iter().map(|expr| table.evaluate(expr)).collect::<Result<_>>()?;
        let (batch, rows) = table.stored_rows()?;
        let templates = batch.shapes.iter().map(|_| None).collect();
        Ok(Self { batch, rows, computed, templates, device: None, buffer: Vec::new() })
    }

    fn encode(&mut self, at: usize, reshape: Option<&Reshape>) -> Result<Vec<u8>> {
        let Self { batch, computed, device, .. } = self;
        let row = self.rows[at] as usize;
        let shape = batch.shape[row] as usize;
        let pieces = self.templates[shape].get_or_insert_with(|| template(batch, shape, reshape));
        self.buffer.clear();
        let mut out = BsonWriter(&mut self.buffer);
        let (outermost, mut open) = (out.begin(), Vec::new());
        for piece in pieces.iter() {
            match piece {
                Piece::Begin(name) => open.push(out.begin_field(name)),
                Piece::End => open.pop().into_iter().for_each(|start| out.end(start)),
                Piece::Computed(name, index) => {
                    out.scalar(name, &computed[*index].get(at))
                        .ok_or_else(|| Error::internal("a result is not valid BSON"))?;
                    check_built_bytes(out.0.len())?;
                }
                Piece::Stored(name, field) => {
                    let column = &batch.columns[*field as usize];
                    match column.field.kind {
                        Kind::Time => {
                            out.cell(name, Kind::Date, millis(batch.time[row]), &column.dictionary)
                        }
                        Kind::Device(index) => {
                            device.take_if(|it| it.0 != batch.device[row]);
                            let (_, fields) = device.get_or_insert_with(|| {
                                (batch.device[row], device_fields(batch, row))
                            });
                            out.stored(
                                name,
                                fields.get(usize::from(index)).map_or(&[], Vec::as_slice),
                            );
                        }
                        kind => column
                            .cell(row)
                            .into_iter()
                            .for_each(|it| out.cell(name, kind, it, &column.dictionary)),
                    }
                }
            }
        }
        out.end(outermost);
        Ok(self.buffer.clone())
    }
}

fn device_fields(batch: &Batch, row: usize) -> Vec<Vec<u8>> {
    let values = key::values(batch.identity(row).0).unwrap_or_default();
    values.iter().map(|it| value::to_bytes(it).unwrap_or_default()).collect()
}

fn template(batch: &Batch, shape: usize, reshape: Option<&Reshape>) -> Vec<Piece> {
    let field = |id: &FieldId| &batch.columns[*id as usize].field;
    let has_value = |id: &&FieldId| {
        !matches!(field(id).kind, Kind::Missing | Kind::ReplacedScalar | Kind::Mark(_))
    };
    let leaves = Vec::from_iter(batch.shapes[shape].iter().filter(has_value).copied());
    let stored =
        Vec::from_iter(leaves.chunk_by(|a, b| field(a).path.root() == field(b).path.root()));
    let names = Vec::from_iter(stored.iter().map(|same| field(&same[0]).path.root()));
    let fields = reshape.map_or_else(
        || (0..names.len()).map(OutputField::Input).collect(),
        |it| it.output_fields(&names),
    );
    let mut pieces = Vec::new();
    for output in fields {
        let leaves = match output {
            OutputField::Input(at) => stored[at],
            OutputField::Computed(name, at) => {
                pieces.push(Piece::Computed(name.into(), at));
                continue;
            }
        };
        // The names of the documents that are open. A document's leaves are adjacent.
        let mut open = Vec::new();
        for id in leaves {
            let mut parents = Vec::from_iter(field(id).path.names());
            let name = parents.pop().unwrap_or_default();
            let shared = open.iter().zip(&parents).take_while(|(a, b)| a == b).count();
            pieces.extend((shared..open.len()).map(|_| Piece::End));
            pieces.extend(parents[shared..].iter().map(|&it| Piece::Begin(it.into())));
            pieces.push(Piece::Stored(name.into(), *id));
            open = parents;
        }
        pieces.extend(open.iter().map(|_| Piece::End));
    }
    pieces
}
