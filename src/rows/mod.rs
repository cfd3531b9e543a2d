//! Documents as flat rows, for the command line and for HTTP: a nested field becomes a column with
//! a dotted name.
//!
//! `{a: 1, b: {c: 2}}` and `{d: 3}` make the columns `a`, `b.c` and `d`. `Columns` finds them, `cell`
//! writes one value as text, and `Csv` and `flat_json` write whole rows. `Parquet` keeps
//! documents nested, and their values typed.

pub mod cell;
mod columns;
mod csv;
mod json;
mod parquet;
mod spool;

pub use self::csv::Csv;
pub use self::parquet::Parquet;
pub use columns::Columns;
pub use json::flat_json;
