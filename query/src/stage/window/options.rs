//! Reads an object of named options, with the codes that MongoDB gives for a malformed one.

use bson::{Bson, Document};

use crate::error::{Error, Result, code, malformed};
use crate::stage::bounds;
use crate::value::FieldPath;

pub(super) struct Options<'a> {
    owner: &'a str,
    given: &'a Document,
    /// Window functions give one code for every mistake, and stages one for each.
    single_code: bool,
}

impl<'a> Options<'a> {
    pub fn of_stage(owner: &'a str, operand: &'a Bson, known: &[&str]) -> Result<Self> {
        Self::new(owner, operand, known, false)
    }

    pub fn of_function(owner: &'a str, operand: &'a Bson, known: &[&str]) -> Result<Self> {
        Self::new(owner, operand, known, true)
    }

    fn new(owner: &'a str, operand: &'a Bson, known: &[&str], single_code: bool) -> Result<Self> {
        let usage = format!("{owner} takes an object with the fields {}", known.join(", "));
        let refuse = || malformed(format!("{usage}, not {operand}"));
        let options = Self { owner, given: operand.as_document().ok_or_else(refuse)?, single_code };
        match options.given.keys().find(|name| !known.contains(&name.as_str())) {
            Some(stray) => Err(options.refuse(40415, format!("{usage}, not {stray:?}"))),
            None => Ok(options),
        }
    }

    fn refuse(&self, code: i32, message: String) -> Error {
        if self.single_code { malformed(message) } else { Error::invalid(code, message) }
    }

    pub fn get(&self, name: &str) -> Option<&'a Bson> {
        self.given.get(name)
    }

    /// An option that `read` must accept if it is there. `kind` says what that takes.
    pub fn optional<T>(
        &self,
        name: &str,
        kind: &str,
        read: impl FnOnce(&'a Bson) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| {
            let message = format!("{name:?} in {} must be {kind}, not {value}", self.owner);
            self.refuse(code::TYPE_MISMATCH, message)
        })
    }

    pub fn required<T>(
        &self,
        name: &str,
        kind: &str,
        read: impl FnOnce(&'a Bson) -> Option<T>,
    ) -> Result<T> {
        let refuse = || self.refuse(40414, format!("{} needs {name:?}, {kind}", self.owner));
        self.optional(name, kind, read)?.ok_or_else(refuse)
    }

    pub fn partition_fields(&self) -> Result<Vec<FieldPath>> {
        let names = |value: &'a Bson| value.as_array()?.iter().map(Bson::as_str).collect();
        let names: Option<Vec<_>> =
            self.optional("partitionByFields", "an array of field names", names)?;
        names.into_iter().flatten().map(bounds::output_path).collect()
    }
}
