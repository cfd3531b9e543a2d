//! A command's fields, and the options that any command may have.

use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::ReadFrom;
use sonde_cluster::clock::Instant;
use sonde_model::Namespace;

use crate::error::{Code, Error, Result, refuse};
use crate::operations::Context;

const GENERIC_OPTIONS: &[&str] = &[
    "$clusterTime",
    "$db",
    "$readPreference",
    "apiDeprecationErrors",
    "apiStrict",
    "apiVersion",
    "collation",
    "comment",
    "lsid",
    "maxTimeMS",
    "readConcern",
    "writeConcern",
];

/// The fields of a command or of a document within one. A null is a missing field.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    /// The name that error messages give the document.
    pub name: &'a str,
    pub all: &'a Document,
}

impl<'a> Fields<'a> {
    pub fn get(self, field: &str) -> Option<&'a Bson> {
        self.all.get(field).filter(|value| **value != Bson::Null)
    }

    fn typed<T>(
        self,
        field: &str,
        what: &str,
        cast: impl Fn(&'a Bson) -> Option<T>,
    ) -> Result<Option<T>> {
        let refuse = |value| {
            let message = format!("{}.{field} must be {what}, not {value}", self.name);
            Code::TypeMismatch.error(message)
        };
        self.get(field).map(|value| cast(value).ok_or_else(|| refuse(value))).transpose()
    }

    pub fn text(self, field: &str) -> Result<Option<&'a str>> {
        self.typed(field, "a string", Bson::as_str)
    }

    /// Text that is not empty, for a field of a message in which that would mean the default.
    pub fn word(self, field: &str) -> Result<Option<String>> {
        match self.text(field)? {
            Some("") => refuse!(Code::BadValue, "{}.{field} cannot be empty", self.name),
            text => Ok(text.map(String::from)),
        }
    }

    pub fn document(self, field: &str) -> Result<Option<&'a Document>> {
        self.typed(field, "an object", Bson::as_document)
    }

    pub fn nested(self, field: &'a str) -> Result<Option<Self>> {
        Ok(self.document(field)?.map(|all| Self { name: field, all }))
    }

    pub fn array(self, field: &str) -> Result<Option<&'a Vec<Bson>>> {
        self.typed(field, "an array", Bson::as_array)
    }

    pub fn documents(self, field: &str) -> Result<Option<Vec<&'a Document>>> {
        let cast = |value: &'a Bson| value.as_array()?.iter().map(Bson::as_document).collect();
        self.typed(field, "an array of objects", cast)
    }

    pub fn texts(self, field: &str) -> Result<Option<Vec<&'a str>>> {
        let cast = |value: &'a Bson| value.as_array()?.iter().map(Bson::as_str).collect();
        self.typed(field, "an array of strings", cast)
    }

    pub fn flag(self, field: &str) -> Result<Option<bool>> {
        let cast = |value: &Bson| value.as_bool().or(integer(value).map(|number| number != 0));
        self.typed(field, "true or false", cast)
    }

    pub fn is_set(self, field: &str) -> Result<bool> {
        Ok(self.flag(field)? == Some(true))
    }

    pub fn integer(self, field: &str) -> Result<Option<i64>> {
        self.typed(field, "a whole number", integer)
    }

    pub fn count(self, field: &str) -> Result<Option<i64>> {
        match self.integer(field)? {
            Some(..0) => {
                Err(Code::BadValue.error(format!("{}.{field} cannot be negative", self.name)))
            }
            count => Ok(count),
        }
    }

    /// Refuses a missing field, as in `fields.required("key", Fields::text)`.
    pub fn required<T>(
        self,
        field: &str,
        read: impl FnOnce(Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        let missing = || Code::IDLFailedToParse.error(format!("{} needs {field}", self.name));
        read(self, field)?.ok_or_else(missing)
    }

    /// Refuses the other fields, since one that was ignored might have changed the answer.
    pub fn allow(self, known: &[&str]) -> Result<()> {
        let Some(unknown) = self.all.keys().find(|field| !known.contains(&field.as_str())) else {
            return Ok(());
        };
        let message = format!("{}.{unknown} is unknown or not supported; leave it out", self.name);
        Err(Code::IDLUnknownField.error(message))
    }

    /// Refuses an option, unless it is off.
    pub fn refuse(self, field: &str, remedy: &str) -> Result<()> {
        match self.get(field) {
            None | Some(Bson::Boolean(false)) => Ok(()),
            Some(_) => Err(unsupported(&format!("{}.{field}", self.name), remedy)),
        }
    }

    pub fn check_collation(self) -> Result<()> {
        match self.document("collation")? {
            Some(it) if !it.is_empty() && it.get_str("locale").ok() != Some("simple") => {
                Err(unsupported("a collation", "strings compare by their bytes, so use $toLower"))
            }
            _ => Ok(()),
        }
    }
}

pub fn unsupported(what: &str, remedy: &str) -> Error {
    Code::InvalidOptions.error(format!("{what} is not supported; {remedy}"))
}

pub fn integer(value: &Bson) -> Option<i64> {
    match *value {
        Bson::Int32(number) => Some(number.into()),
        Bson::Int64(number) => Some(number),
        Bson::Double(number) if number.fract() == 0.0 => Some(number as i64),
        _ => None,
    }
}

/// A count as MongoDB gives it, in the narrower type that holds it.
pub fn number(count: impl TryInto<i64>) -> Bson {
    let count = count.try_into().unwrap_or(i64::MAX);
    i32::try_from(count).map_or(Bson::Int64(count), Bson::Int32)
}

pub fn namespace(name: &str) -> Result<Namespace> {
    name.parse().map_err(|why| Code::InvalidNamespace.error(why))
}

#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub database: &'a str,
    /// Named after the first, which is the command.
    pub fields: Fields<'a>,
}

impl<'a> Command<'a> {
    pub fn new(body: &'a Document) -> Result<Self> {
        let name = body.keys().next().map_or("", String::as_str);
        let database = Fields { name, all: body }.required("$db", Fields::text)?;
        if database.contains('.') {
            refuse!(Code::InvalidNamespace, "{database:?} is not a database name: it has a dot");
        }
        Self::within(database, body)
    }

    pub fn within(database: &'a str, body: &'a Document) -> Result<Self> {
        let fields = Fields { name: body.keys().next().map_or("", String::as_str), all: body };
        if ["txnNumber", "startTransaction", "autocommit"].iter().any(|it| body.contains_key(it)) {
            return Err(no_transactions());
        }
        fields.check_collation()?;
        Ok(Self { database, fields })
    }

    /// Refuses fields other than these and those that any command may have.
    pub fn allow(self, options: &[&str]) -> Result<()> {
        self.fields.allow(&[&[self.fields.name], options, GENERIC_OPTIONS].concat())
    }

    /// The value of the first field.
    pub fn subject(self) -> Result<&'a str> {
        let name = self.fields.name;
        self.fields.get(name).and_then(Bson::as_str).ok_or_else(|| {
            Code::InvalidNamespace.error(format!("{name} needs a collection's name"))
        })
    }

    pub fn collection(self) -> Result<Namespace> {
        namespace(&format!("{}.{}", self.database, self.subject()?))
    }

    pub fn time_limit(self) -> Result<Option<Duration>> {
        milliseconds(self.fields, "maxTimeMS")
    }

    pub fn read_from(self) -> Result<ReadFrom> {
        let mut needs_primary = false;
        if let Some(concern) = self.fields.nested("readConcern")? {
            concern.allow(&["level"])?;
            match concern.text("level")? {
                None | Some("local" | "available" | "majority") => {}
                Some("linearizable") => needs_primary = true,
                Some(level) => {
                    let remedy = "there is no snapshot across shards, so use \"majority\"";
                    return Err(unsupported(&format!("the read concern {level:?}"), remedy));
                }
            }
        }
        let Some(preference) = self.fields.nested("$readPreference")? else {
            return Ok(ReadFrom::Primary);
        };
        // An empty set of tags matches any member.
        let tags = preference.documents("tags")?.unwrap_or_default();
        if !tags.is_empty() && tags.iter().all(|set| !set.is_empty()) {
            return Err(unsupported("a read preference with tags", "leave them out"));
        }
        // Only a primary knows how stale it is.
        needs_primary |= preference.integer("maxStalenessSeconds")?.is_some_and(|most| most > 0);
        match preference.required("mode", Fields::text)? {
            "secondary" | "secondaryPreferred" | "nearest" if !needs_primary => {
                Ok(ReadFrom::Secondary)
            }
            "primary" | "primaryPreferred" | "secondary" | "secondaryPreferred" | "nearest" => {
                Ok(ReadFrom::Primary)
            }
            mode => Err(Code::BadValue.error(format!("{mode:?} is no read preference"))),
        }
    }

    /// The context, under the command's write concern and time limits.
    pub fn writer(self, cx: &Context) -> Result<Context> {
        let mut cx = cx.clone();
        let limit = self.time_limit()?;
        if let Some(concern) = self.fields.nested("writeConcern")? {
            cx = cx.with_timeout(milliseconds(concern, "wtimeout")?);
            match concern.get("w") {
                None => {}
                Some(Bson::String(mode)) if mode == "majority" => {}
                Some(Bson::String(mode)) => {
                    refuse!(
                        Code::UnknownReplWriteConcern,
                        "the write concern {mode:?} is unknown; use a number or majority"
                    );
                }
                Some(_) => {
                    let copies = concern.required("w", Fields::count)?;
                    cx = cx.with_copies(copies as usize)?;
                }
            }
        }
        Ok(cx.until(limit.and_then(|limit| Instant::now().checked_add(limit))))
    }
}

pub fn no_transactions() -> Error {
    let message = "Transaction numbers, and so transactions and retryable writes, are not \
                   supported; send each write by itself";
    Code::IllegalOperation.error(message)
}

/// Zero is no limit.
fn milliseconds(fields: Fields<'_>, field: &str) -> Result<Option<Duration>> {
    let millis = fields.count(field)?.filter(|&millis| millis > 0);
    Ok(millis.map(|millis| Duration::from_millis(millis.min(i32::MAX.into()) as u64)))
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn a_secondary_is_read_only_when_any_would_do() {
        let read_from = |preference: Document, level: &str| {
            let body = doc! { "find": "c", "$readPreference": preference, "readConcern": {"level": level} };
            Command::within("d", &body).unwrap().read_from().ok()
        };
        let (primary, secondary) = (Some(ReadFrom::Primary), Some(ReadFrom::Secondary));
        for (preference, level, expected) in [
            (doc! { "mode": "primaryPreferred" }, "local", primary),
            (doc! { "mode": "secondary" }, "majority", secondary),
            (doc! { "mode": "nearest", "tags": [{"dc": "a"}, {}] }, "local", secondary),
            (doc! { "mode": "nearest", "tags": [{"dc": "a"}] }, "local", None),
            (doc! { "mode": "secondary", "maxStalenessSeconds": 90 }, "local", primary),
            (doc! { "mode": "secondary" }, "linearizable", primary),
            (doc! { "mode": "primary" }, "snapshot", None),
            (doc! { "mode": "any" }, "local", None),
        ] {
            assert_eq!(read_from(preference.clone(), level), expected, "{preference} {level}");
        }
    }
}
