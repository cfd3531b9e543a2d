//! Reads the arguments of operators and stages, and reports a wrong one with MongoDB's error code.
//!
//! A [`Signature`] checks the field names of an object such as `{input: "$a", chars: " "}`, and
//! gives its [`Options`]. An [`Argument`] checks the type of one value. Every `code` parameter is
//! the error code for a value that fails the check.

use bson::{Bson, Document};

use super::{Number, natural, present, type_name, whole};
use crate::error::{Error, Result, code};

const MISSING_FIELD: i32 = 40414;
const UNKNOWN_FIELD: i32 = 40415;

/// A value, and what to call it in an error: "`owner`", or "the `part` of `owner`".
#[derive(Clone, Copy)]
pub struct Argument<'a> {
    /// `None` if it is missing.
    pub value: Option<&'a Bson>,
    owner: &'a str,
    part: Option<&'a str>,
}

impl<'a> Argument<'a> {
    #[inline]
    pub fn new(owner: &'a str, value: impl Into<Option<&'a Bson>>) -> Self {
        Self { value: value.into(), owner, part: None }
    }

    pub fn named(self, part: &'a str) -> Self {
        Self { part: Some(part), ..self }
    }

    pub fn or_null(self) -> &'a Bson {
        self.value.unwrap_or(&Bson::Null)
    }

    /// Whether it is null or undefined. A missing value is neither.
    pub fn is_null(self) -> bool {
        matches!(self.value, Some(Bson::Null | Bson::Undefined))
    }

    /// The argument, unless it is missing.
    pub fn given(self) -> Option<Self> {
        self.value.map(|_| self)
    }

    /// The argument, unless it is missing, null or undefined.
    pub fn present(self) -> Option<Self> {
        present(self.value).map(|_| self)
    }

    /// Converts the value. If `convert` gives nothing, the error says that `wanted` was needed.
    #[inline]
    pub fn read<T>(
        self,
        code: i32,
        wanted: &str,
        convert: impl FnOnce(&'a Bson) -> Option<T>,
    ) -> Result<T> {
        self.value.and_then(convert).ok_or_else(|| self.mismatch(code, wanted))
    }

    #[inline]
    pub fn number(self, code: i32) -> Result<Number> {
        self.read(code, "a number", Number::of)
    }

    /// Accepts a number of any type whose value is exactly an int's.
    pub fn int(self, code: i32) -> Result<i32> {
        self.read(code, "a whole number that fits 32 bits", |value| whole(value)?.try_into().ok())
    }

    /// Accepts a boolean, and takes a missing value for false.
    pub fn flag(self, code: i32) -> Result<bool> {
        self.given().map_or(Ok(false), |flag| flag.read(code, "true or false", Bson::as_bool))
    }

    pub fn string(self, code: i32) -> Result<&'a str> {
        self.read(code, "a string", Bson::as_str)
    }

    /// Gives `None` for a missing value.
    pub fn optional_string(self, code: i32) -> Result<Option<&'a str>> {
        self.given().map(|text| text.string(code)).transpose()
    }

    /// Gives `None` for a missing value, null or undefined.
    pub fn nullable_string(self, code: i32) -> Result<Option<&'a str>> {
        self.present().map(|text| text.string(code)).transpose()
    }

    pub fn array(self, code: i32) -> Result<&'a [Bson]> {
        self.read(code, "an array", |value| Some(&value.as_array()?[..]))
    }

    pub fn object(self, code: i32) -> Result<&'a Document> {
        self.read(code, "an object", Bson::as_document)
    }

    /// The `n` of `$firstN` and its relatives.
    pub fn positive_count(self) -> Result<usize> {
        let wanted = "a whole n above 0";
        self.read(5787902, wanted, Number::of)?;
        self.read(5787903, wanted, whole)?;
        self.read(5787908, wanted, |n| natural(n).filter(|&n| n > 0))
    }

    /// The error for a wrong value. It quotes only short values, since this may be a row's data.
    #[cold]
    pub fn mismatch(self, code: i32, wanted: &str) -> Error {
        let found = match self.value {
            None => "a missing value".into(),
            Some(value @ Bson::String(text)) if text.len() <= 64 => format!("the string {value}"),
            Some(value) if Number::of(value).is_some() => {
                format!("the {} {value}", type_name(value))
            }
            Some(value) => format!("a value of type {}", type_name(value)),
        };
        invalid!(code, "{} needs {wanted}, not {found}", self.subject())
    }

    /// The error for a wrong part of the query itself, which it quotes in full.
    pub fn malformed(self, code: i32, wanted: &str) -> Error {
        invalid!(code, "{} needs {wanted}, not {}", self.subject(), self.or_null())
    }

    pub fn subject(self) -> String {
        self.part.map_or(self.owner.into(), |part| format!("the {part} of {}", self.owner))
    }
}

/// The fields that an object of named arguments may have, and the error code for each mistake.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    required: &'static [(&'static str, i32)],
    others: &'static [&'static str],
    not_object: i32,
    unknown_field: i32,
    missing_field: i32,
    wrong_type: i32,
}

impl Signature {
    /// The codes that MongoDB's newer stages share.
    pub const STAGE: Self = Self::new(code::FAILED_TO_PARSE, UNKNOWN_FIELD);
    /// One code for every mistake, as window functions and `$convert` have.
    pub const UNIFORM: Self = Self {
        missing_field: code::FAILED_TO_PARSE,
        wrong_type: code::FAILED_TO_PARSE,
        ..Self::new(code::FAILED_TO_PARSE, code::FAILED_TO_PARSE)
    };

    pub const fn new(not_object: i32, unknown_field: i32) -> Self {
        Self {
            required: &[],
            others: &[],
            not_object,
            unknown_field,
            missing_field: MISSING_FIELD,
            wrong_type: code::TYPE_MISMATCH,
        }
    }

    /// Adds fields that [`Self::check`] insists on, each with the code for its absence.
    pub const fn requires(self, required: &'static [(&'static str, i32)]) -> Self {
        Self { required, ..self }
    }

    /// Adds fields whose absence is for the caller to judge.
    pub const fn accepts(self, others: &'static [&'static str]) -> Self {
        Self { others, ..self }
    }

    /// The names of all fields, the required ones first.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.required.iter().map(|field| field.0).chain(self.others.iter().copied())
    }

    pub fn is_required(self, name: &str) -> bool {
        self.required.iter().any(|field| field.0 == name)
    }

    /// Checks that `operand` is an object with every required field and no unknown one.
    pub fn check<'a>(self, owner: &'a str, operand: &'a Bson) -> Result<Options<'a>> {
        let names = || Vec::from_iter(self.names()).join(", ");
        let Bson::Document(given) = operand else {
            bail!(self.not_object, "{owner} takes an object with the fields {}", names());
        };
        if let Some(stray) = given.keys().find(|key| self.names().all(|name| name != *key)) {
            bail!(self.unknown_field, "{owner} has no argument {stray:?}; it takes {}", names());
        }
        for &(name, code) in self.required {
            ensure!(given.contains_key(name), code, "{owner} needs {name:?}");
        }
        Ok(Options { owner, given, signature: self })
    }
}

/// An object of named arguments that has passed its [`Signature`].
pub struct Options<'a> {
    owner: &'a str,
    given: &'a Document,
    signature: Signature,
}

impl<'a> Options<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Bson> {
        self.given.get(name)
    }

    pub fn arg(&self, name: &'a str) -> Argument<'a> {
        Argument::new(self.owner, self.get(name)).named(name)
    }

    /// Converts a field if it is there. `wanted` describes the values that `convert` accepts.
    pub fn optional<T>(
        &self,
        name: &'a str,
        wanted: &str,
        convert: impl FnOnce(&'a Bson) -> Option<T>,
    ) -> Result<Option<T>> {
        let field = self.arg(name).given();
        field.map(|field| field.read(self.signature.wrong_type, wanted, convert)).transpose()
    }

    pub fn required<T>(
        &self,
        name: &'a str,
        wanted: &str,
        convert: impl FnOnce(&'a Bson) -> Option<T>,
    ) -> Result<T> {
        let code = self.signature.missing_field;
        let missing = || invalid!(code, "{} needs {name:?}, {wanted}", self.owner);
        self.optional(name, wanted, convert)?.ok_or_else(missing)
    }
}
