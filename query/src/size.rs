//! Limits on what a client sends, checked in one pass before any of it is parsed.
//!
//! `stage::bounds` limits stages and nesting, also in the pipelines that Sonde writes itself.

use bson::{Bson, Document};
use sonde_model::value::to_bytes;

use crate::Request;
use crate::error::{Error, Result, code};

/// MongoDB's limit.
const MAX_BYTES: usize = 16 << 20;
/// Each takes over a hundred bytes of memory, however few it took to send.
const MAX_VALUES: usize = 1_000_000;
/// The planner's work grows with these, and hardly with the values in a list.
const MAX_NAMES: usize = 100_000;
/// A document's length and its terminator.
const FRAME_BYTES: usize = 5;

#[derive(Default)]
pub struct Size {
    bytes: usize,
    values: usize,
    names: usize,
}

/// Whether the strings and names within a value are query syntax, field paths or plain data.
#[derive(Clone, Copy, PartialEq)]
enum Context {
    Language,
    Paths,
    Data,
}

impl Request {
    /// Refuses a pipeline or a `let` in JSON that has too many values, before they take memory.
    pub fn check_text(json: &str) -> Result<(), Error> {
        let mut commas = 0;
        let mut in_string = false;
        let mut bytes = json.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => drop(bytes.next()),
                b',' if !in_string => commas += 1,
                _ => {}
            }
        }
        // One value of Extended JSON, such as a timestamp, may have a comma of its own.
        Size { values: commas / 2, ..Size::default() }.check()
    }
}

impl Size {
    /// Adds stages, as the documents that they are in BSON.
    pub fn add_stages(&mut self, stages: &[Bson]) -> Result<()> {
        stages.iter().try_for_each(|stage| self.add(stage, Context::Language))
    }

    /// Adds a filter, a projection or a `let`, unless it is empty.
    pub fn add_part(&mut self, part: &Document) -> Result<()> {
        if part.is_empty() {
            return Ok(());
        }
        self.add_fields(part, Context::Language).and_then(|()| self.check())
    }

    fn add(&mut self, value: &Bson, context: Context) -> Result<()> {
        self.values += 1;
        match value {
            Bson::Document(fields) => self.add_fields(fields, context)?,
            Bson::Array(items) => {
                self.bytes += FRAME_BYTES;
                for (at, item) in items.iter().enumerate() {
                    self.bytes += 3 + at.checked_ilog10().unwrap_or(0) as usize;
                    self.add(item, context)?;
                }
            }
            Bson::String(text) => {
                self.bytes += FRAME_BYTES + text.len();
                if context == Context::Paths
                    || context == Context::Language && text.starts_with('$')
                {
                    self.names += text.split('.').count();
                }
            }
            Bson::Int32(_) => self.bytes += 4,
            Bson::Int64(_) | Bson::Double(_) | Bson::DateTime(_) => self.bytes += 8,
            Bson::ObjectId(_) => self.bytes += 12,
            other => self.bytes += to_bytes(other).map_or(0, |it| it.len() - FRAME_BYTES - 2),
        }
        self.check()
    }

    fn add_fields(&mut self, fields: &Document, context: Context) -> Result<()> {
        self.bytes += FRAME_BYTES;
        for (name, value) in fields {
            self.bytes += 2 + name.len();
            if context != Context::Data {
                self.names += name.split('.').count();
            }
            let within = match (context, name.as_str()) {
                (Context::Language, "$literal") => Context::Data,
                (Context::Language, "$unset") => Context::Paths,
                _ => context,
            };
            self.add(value, within)?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        const USE_LOOKUP: &str = "put long lists in a collection, and $lookup it";
        let (code, excess, remedy) = if self.bytes > MAX_BYTES {
            (10334, format!("{} MiB as BSON", MAX_BYTES >> 20), USE_LOOKUP)
        } else if self.values > MAX_VALUES {
            (code::OVERFLOW, format!("{MAX_VALUES} values"), USE_LOOKUP)
        } else if self.names > MAX_NAMES {
            let remedy = "use $in in place of a long $or, and put constant objects in $literal";
            (code::OVERFLOW, format!("{MAX_NAMES} names of fields and operators"), remedy)
        } else {
            return Ok(());
        };
        bail!(code, "a query has at most {excess}; {remedy}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_refused_by_the_commas_outside_its_strings() {
        let commas = |count| ",".repeat(count);
        assert!(Request::check_text(&commas(2 * MAX_VALUES + 1)).is_ok());
        assert!(Request::check_text(&commas(2 * MAX_VALUES + 2)).is_err());
        assert!(Request::check_text(&format!(r#""\"{}""#, commas(3 * MAX_VALUES))).is_ok());
    }
}
