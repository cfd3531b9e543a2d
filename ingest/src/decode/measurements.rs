//! Line protocol as InfluxDB's write API takes it: each measurement goes to a collection of its own.

use std::collections::BTreeMap;

use sonde_model::ReadingsSpec;

use super::line_protocol::{self, LineReader};
use super::{BYTE_ORDER_MARK, Decoder, Decoding, Envelope, MessageReader, Rejection, Rows};

/// A part ends at whichever it reaches first, which bounds its memory and its concurrent writes.
const PART_BYTES: usize = 4 << 20;
const PART_MEASUREMENTS: usize = 100;

pub struct Measurement {
    pub name: String,
    /// What the rows were decoded for.
    pub spec: ReadingsSpec,
    pub rows: Rows,
}

/// A run of lines, decoded.
#[derive(Default)]
pub struct Measurements {
    /// Those that have rows.
    pub found: Vec<Measurement>,
    /// Their origins count lines from 0.
    pub rejections: Vec<Rejection>,
    /// How much of the text they took.
    pub bytes: usize,
    pub lines: u64,
}

impl Measurements {
    /// Decodes the first part of `text`. A line with no timestamp gets the time `millis`. `spec_of`
    /// gives a measurement's spec, or the reason to reject its lines.
    pub fn decode(
        text: &[u8],
        decoding: &Decoding,
        millis: i64,
        spec_of: impl Fn(&str) -> Result<ReadingsSpec, String>,
    ) -> Self {
        let mut decoders = BTreeMap::<String, Decoder>::new();
        let mut strays = Decoder::new(None).without_rejected_bytes();
        let mut reader = LineReader::default();
        let mut envelope = Envelope { millis: Some(millis), ..Envelope::default() };
        let mut rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let mut is_full = false;
        while !rest.is_empty() && text.len() - rest.len() < PART_BYTES && !is_full {
            let mut add = |name: &str| {
                if !decoders.contains_key(name) {
                    let decoder = Decoder::with(Some(&spec_of(name)?), decoding.clone());
                    decoders.insert(name.into(), decoder.without_rejected_bytes());
                }
                is_full = decoders.len() == PART_MEASUREMENTS;
                let decoder = decoders.get_mut(name).ok_or_else(String::new)?;
                let length = MessageReader::new(decoder, &envelope, 0).line(rest, &mut reader);
                is_full |= decoder.is_crowded();
                Ok(length)
            };
            let length = match rest[0] {
                b'#' => memchr::memchr(b'\n', rest).unwrap_or(rest.len()),
                blank if blank.is_ascii_whitespace() => 1,
                _ => line_protocol::measurement(rest).and_then(|name| add(&name)).unwrap_or_else(
                    |why: String| {
                        strays.reject(envelope.origin, 0, why.into(), &[]);
                        line_protocol::with_quoted_line_ends(rest).len().max(1)
                    },
                ),
            };
            envelope.origin += memchr::memchr_iter(b'\n', &rest[..length]).count() as u64;
            rest = &rest[length..];
        }
        let mut rejections = strays.finish().rejections;
        let finish = |(name, mut decoder): (String, Decoder)| {
            let decoded = decoder.finish();
            rejections.extend(decoded.rejections);
            let spec = decoder.row?.spec;
            (!decoded.rows.is_empty()).then_some(Measurement { name, spec, rows: decoded.rows })
        };
        let found = decoders.into_iter().filter_map(finish).collect();
        rejections.sort_by_key(|rejection| rejection.origin);
        Self { found, rejections, bytes: text.len() - rest.len(), lines: envelope.origin }
    }
}
