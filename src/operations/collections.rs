//! Creating, finding, changing and dropping collections.

use std::sync::Arc;

use bson::{DateTime, Document};
use sonde_cluster::Collection;
use sonde_cluster::admin;
use sonde_cluster::clock;
use sonde_model::{
    Namespace, OnConflict, Precision, ReadingsSpec, Retention, RetentionChange, ShardKey,
};

use super::{Kind, Operations, Result};
use crate::access::Right;
use crate::documents::to_json;

/// What a caller said about a collection. The rest is the default, or what the collection has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CollectionOptions {
    pub plain: bool,
    pub device_fields: Vec<String>,
    pub time_field: Option<String>,
    pub shard_key: Option<Document>,
    pub precision: Option<Precision>,
    pub on_conflict: Option<OnConflict>,
    /// Readings may lack the device fields, and no `device_fields` means that there are none.
    pub optional_device: bool,
    pub keep: RetentionChange,
}

impl CollectionOptions {
    /// The spec of a new collection: `None` for a plain one.
    pub fn spec(&self) -> Result<Option<ReadingsSpec>> {
        if !self.plain {
            let new = match self.optional_device {
                true => ReadingsSpec::with_optional_device,
                false => ReadingsSpec::new,
            };
            let spec = new(
                self.device_fields.clone(),
                self.time_field.clone(),
                self.shard_key.as_ref(),
                self.precision.unwrap_or_default(),
            )?;
            let retention = Retention::default().with(self.keep)?.at(clock::now());
            let on_conflict = self.on_conflict.unwrap_or_default();
            return Ok(Some(ReadingsSpec { retention, on_conflict, ..spec }));
        }
        if *self != (Self { plain: true, ..Self::default() }) {
            return Err(Kind::Invalid.error(
                "a plain collection has no device field, time field, shard key, precision, conflict \
                 rule or retention; leave them out",
            ));
        }
        Ok(None)
    }

    /// Refuses an existing collection that is not what the caller described.
    pub(super) fn check(&self, collection: &Collection) -> Result<()> {
        let differs = |how: String| {
            Err(Kind::Conflict.error(format!(
                "{} exists and {how}; leave that option out, or use another collection",
                collection.name
            )))
        };
        let Some(spec) = &collection.spec else {
            let agrees = *self == Self { plain: self.plain, ..Self::default() };
            return if agrees {
                Ok(())
            } else {
                differs("is plain, with no device or time".into())
            };
        };
        let shard_key = spec.shard_key_document();
        let is_other_key = |key| sonde_model::order::compare_documents(key, &shard_key).is_ne();
        if self.plain {
            differs("holds readings, so it is not plain".into())
        } else if !self.device_fields.is_empty() && self.device_fields != spec.device_fields {
            differs(format!("its device field is {}", spec.device_fields.join(", ")))
        } else if self.time_field.as_ref().is_some_and(|field| *field != spec.time_field) {
            differs(format!("its time field is {}", spec.time_field))
        } else if self.shard_key.as_ref().is_some_and(is_other_key) {
            differs(format!("its shard key is {shard_key}"))
        } else if self.precision.is_some_and(|precision| precision != spec.precision) {
            differs(format!("its precision is {}", spec.precision.name()))
        } else if self.on_conflict.is_some_and(|rule| rule != spec.on_conflict) {
            differs(format!("its conflict rule is {}", spec.on_conflict.name()))
        } else if spec.retention.with(self.keep).ok() != Some(spec.retention) {
            differs("has another retention, which `sonde collection set` changes".into())
        } else {
            Ok(())
        }
    }
}

/// For a key that only grows.
pub fn shard_key_warning(spec: &ReadingsSpec) -> Option<String> {
    let spelled =
        |shard_key| to_json(ReadingsSpec { shard_key, ..spec.clone() }.shard_key_document(), false);
    (spec.shard_key == ShardKey::Time && !spec.device_fields.is_empty()).then(|| {
        format!(
            "the shard key {} only grows, so all new readings go to one shard however many there \
             are. Unless it is to keep old data in a zone, use {} (the default) or {}",
            spelled(ShardKey::Time),
            spelled(ShardKey::DeviceAndTime),
            spelled(ShardKey::HashedDevice)
        )
    })
}

impl Operations {
    pub async fn collection(&self, name: &Namespace) -> Result<Arc<Collection>> {
        self.allow(Right::Read, name)?;
        self.router.refresh().await;
        self.router.find(name).await?.ok_or_else(|| {
            Kind::NotFound
                .error(format!("there is no collection {name}; see `sonde collection list`"))
        })
    }

    pub async fn create_collection(
        &self,
        name: &Namespace,
        options: &CollectionOptions,
    ) -> Result<Arc<Collection>> {
        self.allow(Right::Write, name)?;
        Ok(admin::create_collection(&self.router, name, options.spec()?).await?)
    }

    /// Creates a collection, or returns the existing one if it agrees with `options`.
    pub async fn ensure_collection(
        &self,
        name: &Namespace,
        options: &CollectionOptions,
    ) -> Result<Arc<Collection>> {
        self.allow(Right::Write, name)?;
        let collection = match self.router.refresh().await.collection(name) {
            Some(collection) => collection.clone(),
            None => admin::ensure_collection(&self.router, name, options.spec()?).await?,
        };
        options.check(&collection)?;
        Ok(collection)
    }

    pub async fn set_retention(
        &self,
        name: &Namespace,
        keep: RetentionChange,
    ) -> Result<Arc<Collection>> {
        self.allow(Right::Admin, name)?;
        admin::retain(&self.router, self.collection(name).await?.id, keep).await?;
        Ok(self.router.catalog().existing(name)?.clone())
    }

    /// Has expiry go by the clock again, if that says about `time`. Returns what it said.
    pub async fn confirm_clock(&self, time: DateTime) -> Result<DateTime> {
        Ok(admin::confirm_clock(&self.router, time).await?)
    }

    pub async fn drop_collection(&self, name: &Namespace) -> Result<()> {
        self.allow(Right::Admin, name)?;
        Ok(admin::drop_collection(&self.router, name).await?)
    }

    pub async fn drop_database(&self, database: &str) -> Result<()> {
        let catalog = self.router.sync().await?;
        let names = catalog.collections.iter().map(|collection| &collection.name);
        let mut names: Vec<_> = names.filter(|name| name.database() == database).collect();
        // One that is in use is refused, and that should happen before any other has gone.
        names.sort_by_key(|&name| catalog.check_unused(name).is_ok());
        for name in names {
            match self.drop_collection(name).await {
                // Dead letters go with their collection.
                Err(gone) if gone.kind == Kind::NotFound => {}
                dropped => dropped?,
            }
        }
        Ok(())
    }
}
