//! A reading's device and time: reading them off a document, and finding a reading by them.

use std::collections::{BTreeSet, HashSet};

use bson::{Bson, Document, doc};
use sonde_cluster::Identity;
use sonde_model::{ORIGIN_FIELD, Origin, ReadingsSpec, key, value};

use crate::error::{Error, Result, code};
use crate::value::date;

/// The readings that an edit is after.
pub enum Sought {
    /// All that its filter matches.
    Matches,
    /// Those of them that have one of these identities.
    Among(HashSet<Identity>),
    /// One that an ordinary query has given. Others may share its millisecond.
    Like(Document),
}

impl Sought {
    /// A filter for at least these readings, given the edit's own.
    pub fn filter(&self, own: &Document, spec: &ReadingsSpec) -> Document {
        let mut narrow = Document::new();
        match self {
            Self::Matches => return own.clone(),
            Self::Among(identities) => {
                let times = BTreeSet::from_iter(identities.iter().map(|it| date(it.1)));
                narrow.extend(one_of(&spec.time_field, times.into_iter().map(Bson::DateTime)));
                let devices = BTreeSet::from_iter(identities.iter().map(|it| &it.0));
                for (at, field) in spec.device_fields.iter().enumerate() {
                    let values = devices.iter().filter_map(|device| key::value_at(device, at));
                    narrow.extend(one_of(field, values));
                }
            }
            Self::Like(reading) => {
                for field in spec.identity() {
                    let value = value::at(reading, field).cloned().unwrap_or(Bson::Null);
                    narrow.extend(one_of(field, [value].into_iter()));
                }
                return narrow;
            }
        }
        doc! { "$and": [narrow, own.clone()] }
    }

    /// Whether it is after a reading that passed [`Self::filter`].
    pub fn includes(&self, identity: &Identity, reading: &Document) -> bool {
        match self {
            Self::Matches => true,
            Self::Among(identities) => identities.contains(identity),
            // Bytes tell apart what `==` does not, and take NaN for itself.
            Self::Like(like) => like.to_vec().ok() == reading.to_vec().ok(),
        }
    }
}

/// `None` if `$in` might not take the values literally.
fn one_of(field: &str, values: impl Iterator<Item = Bson>) -> Option<(String, Bson)> {
    let values = Vec::from_iter(values);
    let is_literal = !values.iter().any(|it| matches!(it, Bson::Document(_) | Bson::Undefined));
    is_literal.then(|| (field.to_owned(), doc! { "$in": values }.into()))
}

/// The identity of a reading that has its exact time, which this turns back into a date.
pub fn take_identity(reading: &mut Document, spec: &ReadingsSpec) -> Result<Identity> {
    let time = value::at_mut(reading, &spec.time_field).and_then(|field| {
        let time = field.as_i64()?;
        *field = date(time).into();
        Some(time)
    });
    let time = time.ok_or_else(|| Error::internal("a stored reading has no time"))?;
    Ok((device(reading, spec), time))
}

/// Removes the field in which an export gives a reading's place in a broker.
pub fn take_origin(reading: &mut Document) -> Option<Bson> {
    reading.get_str(ORIGIN_FIELD).ok()?.parse::<Origin>().ok()?;
    reading.remove(ORIGIN_FIELD)
}

pub fn check_unmoved((old, time): &Identity, new: &Document, spec: &ReadingsSpec) -> Result<()> {
    let field = if value::at(new, &spec.time_field) != Some(&Bson::DateTime(date(*time))) {
        spec.time_field.clone()
    } else if device(new, spec) != *old {
        spec.device_fields.join(" or ")
    } else {
        return Ok(());
    };
    let message = format!(
        "the update would change or remove {field}, which identifies a reading; to move readings, \
         save them with `sonde export --filter`, correct the file, `sonde delete` them and `sonde \
         import` the file"
    );
    Err(Error::invalid(code::IMMUTABLE_FIELD, message))
}

/// The key of a reading's device.
pub fn device(reading: &Document, spec: &ReadingsSpec) -> Vec<u8> {
    spec.shard_key.device_key(&spec.device_tuple(&spec.with_sorted_device(reading)))
}
