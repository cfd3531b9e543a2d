//! Columns as bytes. `docs/internals/format.md` has the diagrams.
//!
//! The layers, from the bottom: [`integers`] bit-packs, [`series`] predicts each device's next
//! value so that little is left to pack, [`cells`] turns decimals and times into small integers,
//! and [`rows`] lays out a whole batch. Encoders append to the caller's buffer. Decoders check
//! every length and index, and do wrapping arithmetic, so no input makes them panic.
//!
//! ```text
//! doubles     21.37  21.39  21.38  21.41
//! cells       2137   2139   2138   2141     at exponent 2
//! series      2137   +2     -1     +3       the first, then deltas
//! integers           3      0      4        three bits each, above the least, -1
//! ```

pub(crate) mod batch;
pub(crate) mod bytes;
pub(crate) mod cells;
pub(crate) mod integers;
pub(crate) mod names;
pub(crate) mod rows;
pub(crate) mod series;
