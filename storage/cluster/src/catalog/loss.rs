//! Readings that are known to be missing, and how to name them to a user.

use bson::{Bson, DateTime};
use serde::{Deserialize, Serialize};
use sonde_engine::Damage;
use sonde_model::{KeyRange, MILLI_NANOS, Namespace, ShardKey, key};

use super::{Catalog, Collection, Entity};

/// Parts of a collection that are incomplete, and so must not be read. They still take writes. The
/// record has the collection's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub collection: Namespace,
    /// Of the shard key, sorted and disjoint.
    pub ranges: Vec<KeyRange>,
    /// What is missing and why, and how to get it back.
    pub explanation: String,
    /// Whether the collection is being restored from a backup.
    pub is_restoring: bool,
}

impl Entity for Loss {
    const KIND: &str = "loss";
}

impl Catalog {
    /// The loss that touches any of some sorted ranges of a collection.
    pub(crate) fn loss_within(
        &self,
        collection: &Collection,
        ranges: &[KeyRange],
    ) -> Option<&Loss> {
        let loss = self.record::<Loss>(collection.name.as_str())?;
        (!KeyRange::common(&loss.ranges, ranges).is_empty()).then_some(loss)
    }

    /// The readings' collection, devices and times, and the remedy.
    pub fn describe_damage(&self, damage: &Damage) -> String {
        let Ok(collection) = self.collection_with(damage.collection) else {
            return "some readings of a collection that has been dropped".into();
        };
        let name = &collection.name;
        let shard_key = collection.spec.as_ref().map_or(ShardKey::Device, |spec| spec.shard_key);
        let null = key::of(&Bson::Null);
        let hash_bytes = shard_key.device_key(&null).len() - null.len();
        let [first, last] = damage.devices.each_ref().map(|device| {
            let values =
                device.as_bytes().get(hash_bytes..).and_then(key::values).unwrap_or_default();
            let values = values.into_iter().map(|it| Bson::into_relaxed_extjson(it).to_string());
            Vec::from_iter(values).join(", ")
        });
        let devices = match shard_key.is_hashed() {
            _ if first == last => format!("the device {first}"),
            true => format!("the devices from {first} to {last} in order of hash"),
            false => format!("the devices from {first} to {last}"),
        };
        let [from, to] = [damage.time.first, damage.time.last].map(|time| {
            DateTime::from_millis(time.div_euclid(MILLI_NANOS))
                .try_to_rfc3339_string()
                .unwrap_or_default()
        });
        format!(
            "the readings in {name} of {devices}, from {from} to {to}, which are damaged on the disk. \
             Import them again, run `sonde restore STORE --collection {name}`, or give them up with \
             `sonde collection accept-loss {name}`"
        )
    }
}
