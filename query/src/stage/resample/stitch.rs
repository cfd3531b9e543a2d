//! Finishes, on the merger, the devices whose pieces come from several shards.

use std::iter::{Peekable, once};

use bson::{Bson, Document, doc};
use sonde_model::key;

use super::{Piece, Resample};
use crate::error::{Error, Result};
use crate::spill::failed;
use crate::stage::{Row, Rows, StageContext, Transform};
use crate::value::{FieldSet, Scalar};

/// The first field of a row that stands for a piece. No output's name begins with `$`.
const PIECE: &str = "$piece";

/// Takes rows in order of rank, and passes on those that are finished.
#[derive(Debug)]
pub struct Stitch(pub Box<Resample>);

impl Stitch {
    /// What a shard sends for a piece. The first of each interval has its accumulators' partial states.
    pub fn piece_row(device: &Document, piece: &Piece, states: Vec<Bson>) -> Document {
        doc! { PIECE: piece.to_bson(), "device": device, "states": states }
    }

    /// The rows of the device of `first`, whose other pieces are next in `rest`.
    fn finish<'a>(
        &'a self,
        first: Row,
        rest: &mut Peekable<Rows<'a>>,
        host: &dyn StageContext,
    ) -> Result<Rows<'a>> {
        let stage = &*self.0;
        let damaged = || Error::internal("a piece of $resample is damaged");
        let device = first.document.get("device").cloned().ok_or_else(damaged)?;
        let is_same = |row: &Result<Row>| match row {
            Ok(Row { document, .. }) => {
                document.contains_key(PIECE)
                    && document.get("device").map(key::of) == Some(key::of(&device))
            }
            Err(_) => true,
        };
        let mut reservation = host.budget().reserve("$resample");
        let mut bytes = 2 * size_of::<Scalar>() * stage.grid.len() * stage.outputs.len();
        reservation.grow_to(bytes)?;
        let (mut pieces, mut states) = (Vec::new(), stage.states(stage.grid.len()));
        let rank = first.rank.clone();
        for row in once(Ok(first)).chain(std::iter::from_fn(|| rest.next_if(is_same))) {
            let row = row?.document;
            let piece = row.get(PIECE).and_then(Piece::from_bson).ok_or_else(damaged)?;
            for (states, partial) in
                states.iter_mut().zip(row.get_array("states").map_err(|_| damaged())?)
            {
                states.merge(piece.interval as usize, partial).ok_or_else(damaged)?;
            }
            bytes += piece.bytes();
            reservation.grow_to(bytes + states.iter().map(|it| it.heap_bytes()).sum::<usize>())?;
            pieces.push(piece);
        }
        states.iter().try_for_each(|states| states.check())?;
        pieces.sort_by_key(|piece| piece.time);
        let mut columns = vec![Vec::new(); stage.outputs.len()];
        let count =
            if stage.finish(&pieces, &states, 0, &mut columns) { stage.grid.len() } else { 0 };
        let Bson::Document(device) = device else { return Err(damaged()) };
        Ok(Box::new(reservation.hold_for(0..count).map(move |at| {
            let document = stage.row(device.clone(), stage.grid.edges()[at], |column| {
                columns[column][at].value().into()
            });
            Ok(Row { rank: [&rank[..], &(at as u32).to_be_bytes()].concat(), document })
        })))
    }
}

impl Transform for Stitch {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        let mut input = input.peekable();
        let next = move || -> Option<Rows<'a>> {
            Some(match input.next()? {
                Ok(row) if row.document.contains_key(PIECE) => {
                    self.finish(row, &mut input, host).unwrap_or_else(failed)
                }
                finished => Box::new(once(finished)),
            })
        };
        Ok(Box::new(std::iter::from_fn(next).flatten()))
    }

    fn add_fields_read(&self, _: &mut FieldSet) -> bool {
        true
    }
}
