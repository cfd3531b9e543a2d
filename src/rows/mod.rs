//! Documents as flat rows, for the command line and for HTTP: a nested field becomes a column with
//! a dotted name.

pub mod cell;
mod columns;
mod csv;
mod json;

pub use self::csv::Csv;
pub use columns::Columns;
pub use json::flat_json;
