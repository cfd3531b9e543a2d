//! Columns as bytes. `docs/format.md` has the diagrams.
//!
//! The layers, from the bottom: [`integers`] bit-packs, [`series`] predicts each device's next
//! value so that little is left to pack, [`cells`] turns decimals and times into small integers,
//! and [`rows`] lays out a whole batch. Encoders append to the caller's buffer. Decoders check
//! every length and index, and do wrapping arithmetic, so no input makes them panic.

pub(crate) mod bytes;
pub(crate) mod cells;
pub(crate) mod entry;
pub(crate) mod integers;
pub(crate) mod names;
pub(crate) mod rows;
pub(crate) mod series;
