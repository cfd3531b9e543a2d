//! Chunk bounds as users write and read them: documents of the shard key's fields.
//!
//! `{"deviceId": "a", "timestamp": {"$date": ..}}` is that device in that hour. A field that is left
//! out, or is MinKey, stands before all its values, and MaxKey after them. Under a hashed key a
//! value is hashed, and `{"hash": N}` is a hash itself.

use bson::{Bson, DateTime, Document, doc};

use super::{InvalidSpec, ReadingsSpec};
use crate::keyspace::{HOUR_LEN, Point, ShardKey, split_hour};
use crate::time::{Hour, MAX_TIME, MILLI_NANOS, MIN_TIME};
use crate::value::key::{self, AFTER};

impl ReadingsSpec {
    /// The fields that make a point, in order.
    fn point_fields(&self) -> Vec<&str> {
        let devices = self.device_fields.iter().map(String::as_str);
        let time = [&*self.time_field];
        match self.shard_key {
            ShardKey::DeviceAndTime => devices.chain(time).collect(),
            ShardKey::Device | ShardKey::HashedDevice => devices.collect(),
            ShardKey::Time | ShardKey::HashedTime => time.into_iter().chain(devices).collect(),
        }
    }

    /// The point that a user's bound names.
    pub fn point(&self, bound: &Document) -> Result<Point, InvalidSpec> {
        let names = self.point_fields();
        let refuse = |why: String| {
            let fields = names.join(", ");
            InvalidSpec(format!("{why}; give the leading fields of the shard key's line: {fields}"))
        };
        let is_known = |name: &str| {
            let mut known = self.identity();
            known.any(|field| field == name || field.split('.').next() == Some(name))
        };
        if let Some(unknown) = bound.keys().find(|name| !is_known(name)) {
            return Err(refuse(format!("{unknown:?} is no device or time field")));
        }
        let given: Vec<_> = names.iter().map(|name| (*name, lookup(bound, name))).collect();
        let is_open =
            |value: &Option<&Bson>| matches!(value, None | Some(Bson::MinKey | Bson::MaxKey));
        let (values, rest) = given.split_at(given.iter().take_while(|it| !is_open(&it.1)).count());
        if let Some((name, _)) = rest.iter().find(|(_, value)| !is_open(value)) {
            return Err(refuse(format!("{name} is given, but {} is not", rest[0].0)));
        } else if given[0].1.is_none() {
            return Err(refuse(format!("{} is missing", names[0])));
        }
        let values: Vec<_> =
            values.iter().filter_map(|&(name, value)| Some((name, value?))).collect();
        let is_whole = rest.is_empty();
        let mut point = match values.first().and_then(|first| self.as_hash(first.1)) {
            Some(hash) => key::hash_at(hash).into(),
            None => self.encode(&values, is_whole).map_err(refuse)?,
        };
        point.extend(matches!(rest.first(), Some((_, Some(Bson::MaxKey)))).then_some(AFTER));
        Ok(Point(point))
    }

    fn as_hash(&self, value: &Bson) -> Option<u32> {
        let only =
            value.as_document().filter(|all| all.len() == 1 && self.shard_key.is_hashed())?;
        let hash = only.get("hash")?;
        hash.as_i64().or(hash.as_i32().map(i64::from))?.try_into().ok()
    }

    fn encode(&self, values: &[(&str, &Bson)], is_whole: bool) -> Result<Vec<u8>, String> {
        let mut tuple = Vec::new();
        let mut hour = None;
        for &(name, value) in values {
            if name == self.time_field {
                let example = r#"{"$date": "2024-06-15T12:00:00Z"}"#;
                hour =
                    Some(hour_of(value).ok_or(format!("{name} must be a date, like {example}"))?);
            } else {
                key::append(value, &mut tuple);
            }
        }
        if key::values(&tuple).is_none() {
            return Err("a regular expression or code is no device".into());
        }
        Ok(match hour {
            Some(_) if self.shard_key == ShardKey::HashedTime && !is_whole => {
                return Err("a hashed time needs its device too, or must be {\"hash\": N}".into());
            }
            Some(hour) => self.shard_key.point(&self.shard_key.device_key(&tuple), hour).0,
            None if tuple.is_empty() => tuple,
            None => self.shard_key.device_key(&tuple),
        })
    }

    /// The inverse of [`Self::point`].
    pub fn bound(&self, point: &Point) -> Document {
        let is_after = |bytes: &[u8]| self.values(bytes).map(|values| (values, Bson::MaxKey));
        let (values, open) = match self.values(&point.0) {
            Some(values) => (values, Bson::MinKey),
            None => {
                point.0.strip_suffix(&[AFTER]).and_then(is_after).unwrap_or((vec![], Bson::MaxKey))
            }
        };
        let shown = values.len().max(self.shard_key_document().len());
        // A MaxKey that follows the last value must be shown, though the key does not name it.
        let shown = shown.max(if open == Bson::MaxKey { values.len() + 1 } else { 0 });
        let values = values.into_iter().chain(std::iter::repeat(open));
        self.point_fields().into_iter().map(String::from).zip(values).take(shown).collect()
    }

    fn values(&self, point: &[u8]) -> Option<Vec<Bson>> {
        let date = |hour: Hour| Bson::from(DateTime::from_millis(hour.start() / MILLI_NANOS));
        match (self.shard_key, key::split_hash(point), split_hour(point)) {
            _ if point.is_empty() => Some(Vec::new()),
            (ShardKey::Time, ..) => {
                let (hour, device) = point.split_first_chunk::<HOUR_LEN>()?;
                Some([vec![date(Hour::from_key(*hour))], key::values(device)?].concat())
            }
            (_, Some((hash, [])), _) => Some(vec![doc! { "hash": i64::from(hash) }.into()]),
            (ShardKey::DeviceAndTime, _, Some((device, hour))) => {
                Some([key::values(device)?, vec![date(hour)]].concat())
            }
            _ => key::values(point),
        }
    }
}

/// A dotted name, as it stands or nested.
fn lookup<'a>(bound: &'a Document, path: &str) -> Option<&'a Bson> {
    bound.get(path).or_else(|| {
        let (first, rest) = path.split_once('.')?;
        lookup(bound.get_document(first).ok()?, rest)
    })
}

fn hour_of(value: &Bson) -> Option<Hour> {
    let date = match value {
        Bson::String(text) => DateTime::parse_rfc3339_str(text).ok()?,
        other => *other.as_datetime()?,
    };
    Some(Hour::of(date.timestamp_millis().saturating_mul(MILLI_NANOS).clamp(MIN_TIME, MAX_TIME)))
}
