//! Collections: their names, and the settings that make a document a reading.
//!
//! A [`ReadingsSpec`] says which fields are the device and the time, how readings are placed and
//! deduplicated, and for how long they are kept. With the default one, `deviceId` and `timestamp`:
//!
//! ```text
//! {deviceId: "a", timestamp: 12:10, t: 25}    device "a" at 12:10
//! {deviceId: "a", timestamp: 12:10, t: 26}    a second reading, under OnConflict::Keep
//! ```

mod bound;
mod retention;
mod spec;

use std::fmt;
use std::str::FromStr;

pub use retention::{Expiry, Retention, RetentionChange};
use serde::{Deserialize, Serialize};
pub use spec::{OnConflict, ReadingsSpec};

/// A name or a setting that cannot be used, with the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSpec(String);

/// Never reused, so a dropped collection's data cannot reappear under its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CollectionId(pub u32);

/// `database.collection`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Namespace(String);

impl Namespace {
    /// MongoDB's limit for a sharded collection, which leaves room for a suffix.
    const MAX_LEN: usize = 235;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn database(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(database, _)| database)
    }

    /// Where this collection's dead letters go.
    pub fn rejected(&self) -> Self {
        Self(format!("{}.rejected", self.0))
    }

    /// The collection whose dead letters go here, if any's do.
    pub fn letters_owner(&self) -> Option<Self> {
        self.0.strip_suffix(".rejected")?.parse().ok()
    }
}

impl FromStr for Namespace {
    type Err = InvalidSpec;

    fn from_str(name: &str) -> Result<Self, InvalidSpec> {
        let refuse = |why: &str| {
            Err(InvalidSpec(format!(
                "{name:?} is not a collection name: {why}; write it like plant.readings"
            )))
        };
        let Some((database, collection)) = name.split_once('.') else {
            return refuse("it needs a database, a dot and a collection");
        };
        if database.is_empty() || collection.split('.').any(str::is_empty) {
            refuse("a part of it is empty")
        } else if name.strip_suffix(".rejected").unwrap_or(name).len() > Self::MAX_LEN {
            refuse(&format!("it is longer than {} bytes", Self::MAX_LEN))
        } else if name.contains(|c: char| c == '$' || c.is_control()) {
            refuse("it has a $ or a control character")
        } else if database.contains(['/', '\\', ' ', '"']) {
            refuse("the database has a slash, a space or a quote")
        } else {
            Ok(Self(name.to_owned()))
        }
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
