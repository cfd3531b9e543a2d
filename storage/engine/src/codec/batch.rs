//! A batch as it crosses the network and rests in the log, each device's readings in arrival order.

use sonde_model::{Batch, Projection};

use super::bytes::{FORMAT, MAX_VALUES, Reader, put_count};
use super::rows::{self, Layout};
use super::series::Extents;
use super::{integers, names};
use crate::error::{Result, ensure};

pub fn encode_batch(batch: &Batch) -> Vec<u8> {
    let mut out = Vec::with_capacity(16 * batch.len() + 256);
    out.push(FORMAT);
    put_count(&mut out, batch.len());
    names::encode_dictionary(&batch.devices, &mut out);
    integers::encode_all(batch.device.iter().copied(), &mut out);
    let layout = Layout { extents: &Extents::single_block(batch.len()), origins: &[0] };
    rows::encode(batch, &layout, &mut out);
    out
}

/// Checks the structure, so the bytes may come from anywhere. [`Batch::validate`] checks the rest.
pub fn decode_batch(bytes: &[u8]) -> Result<Batch> {
    let mut reader = Reader::tagged(bytes)?;
    let len = reader.count()?;
    ensure(len <= MAX_VALUES / 8, "too many readings in one batch")?;
    let devices = names::decode_dictionary(&mut reader)?;
    let device = integers::decode_below(&mut reader, len, devices.len())?;
    let layout = Layout { extents: &Extents::single_block(len), origins: &[0] };
    let rows = rows::decode(&mut reader, &layout, &layout.extents.all_blocks(), &Projection::All)?;
    Ok(Batch { devices, device, ..rows })
}
