//! A source's record in the catalog, and the changes that can be made to it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, References, Result, Router};
use sonde_model::Namespace;

use super::settings::SourceSettings;

/// A stream that feeds a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub collection: Namespace,
    /// Rises when its consumer group has begun to count its generations anew, or a node takes its
    /// MQTT session.
    pub era: u32,
    /// Rises when its settings change.
    #[serde(default)]
    pub revision: u32,
    #[serde(default)]
    pub is_paused: bool,
    pub settings: Document,
    pub progress: Document,
}

impl Entity for Source {
    const KIND: &str = "source";

    fn references(&self) -> References {
        let uses = vec![self.collection.clone()];
        References { uses, output: None, removal: "sonde source remove".into() }
    }
}

impl Source {
    pub async fn add(
        router: &Router,
        name: &str,
        collection: &Namespace,
        settings: Document,
    ) -> Result<()> {
        let add = |catalog: &Catalog, old: Option<Self>| {
            catalog.existing(collection)?;
            if old.is_some() {
                return Err(Error::AlreadyExists(format!(
                    "a source named {name:?} exists; choose another name, or remove it first"
                )));
            }
            Ok(Some(Self {
                id: catalog.next_id(),
                name: name.into(),
                collection: collection.clone(),
                era: 0,
                revision: 0,
                is_paused: false,
                settings: settings.clone(),
                progress: Document::new(),
            }))
        };
        router.update_record(name, add).await
    }

    pub(crate) async fn remove(router: &Router, name: &str) -> Result<()> {
        router.update_record(name, |_, old| found(name, old).map(|_| None)).await
    }

    pub(crate) async fn set_paused(router: &Router, name: &str, is_paused: bool) -> Result<()> {
        router.update_record(name, |_, old| Ok(Some(Self { is_paused, ..found(name, old)? }))).await
    }

    pub(crate) async fn set_settings(
        router: &Router,
        old: &Self,
        settings: Document,
    ) -> Result<()> {
        let change = |_: &Catalog, latest: Option<Self>| {
            let latest = found(&old.name, latest.filter(|it| it.id == old.id))?;
            if latest.revision != old.revision && latest.settings != settings {
                return Err(Error::Conflict("the source was changed meanwhile; try again".into()));
            }
            Ok(Some(Self { revision: latest.revision + 1, settings: settings.clone(), ..latest }))
        };
        router.update_record(&old.name, change).await
    }

    /// Durably sets these top-level fields of a source's progress. One that is a document with an
    /// int64 `rank` is never replaced by a lower rank, so a late call undoes nothing.
    pub(crate) async fn record_progress(
        router: &Router,
        id: u32,
        progress: Document,
    ) -> Result<()> {
        let rank = |value: &Bson| value.as_document()?.get_i64("rank").ok();
        let name = name_of(router, id)?;
        let merge = |old: Option<Self>| {
            let mut source = found(&name, old.filter(|old| old.id == id))?;
            for (key, value) in &progress {
                if rank(value) >= source.progress.get(key).and_then(rank) {
                    source.progress.insert(key, value);
                }
            }
            Ok(source)
        };
        router.update_progress(&name, merge).await
    }

    /// Moves a source past `era`, unless another consumer has done so.
    pub(crate) async fn end_era(router: &Router, id: u32, era: u32) -> Result<()> {
        let name = name_of(router, id)?;
        let advance = |_: &Catalog, old: Option<Self>| {
            let source = found(&name, old.filter(|old| old.id == id))?;
            Ok(Some(Self { era: source.era.max(era.saturating_add(1)), ..source }))
        };
        router.update_record(&name, advance).await
    }

    pub(crate) async fn begin_era(router: &Router, id: u32) -> Result<u32> {
        let (name, begun) = (name_of(router, id)?, AtomicU32::new(0));
        let advance = |_: &Catalog, old: Option<Self>| {
            let source = found(&name, old.filter(|old| old.id == id))?;
            begun.store(source.era.saturating_add(1), Relaxed);
            Ok(Some(Self { era: begun.load(Relaxed), ..source }))
        };
        router.update_record(&name, advance).await.map(|()| begun.into_inner())
    }

    /// Parts the sources of a restored cluster from the consumers of the original.
    pub fn detach_all(catalog: &mut Catalog) -> Result<()> {
        let cluster = catalog.cluster_id.clone();
        catalog.edit_records(|source: &mut Self| {
            // A new consumer group counts its generations from 1, which the shards' fences would refuse.
            source.era = source.era.saturating_add(1);
            // A group that the user named keeps its beginning, which a broker's ACLs may go by.
            let name = SourceSettings::from_document(&source.settings).group_property();
            if let Ok(properties) = source.settings.get_document_mut("properties")
                && let Ok(group) = properties.get_str(name)
            {
                properties.insert(name, format!("{group}-{cluster}"));
            }
        })
    }
}

pub(crate) fn found(name: &str, source: Option<Source>) -> Result<Source> {
    source.ok_or_else(|| {
        Error::NotFound(format!("there is no source {name:?}; see `sonde source list`"))
    })
}

fn name_of(router: &Router, id: u32) -> Result<String> {
    let name =
        router.catalog().records::<Source>().find(|it| it.id == id).map(|it| it.name.clone());
    name.ok_or_else(|| Error::NotFound("the source has been removed".into()))
}

#[cfg(test)]
mod tests {
    use bson::doc;
    use sonde_cluster::{Node, NodeOptions, admin};

    use super::*;

    #[tokio::test]
    async fn a_late_consumer_moves_neither_progress_nor_the_era_backwards() {
        let data = tempfile::tempdir().unwrap();
        let node = Node::open(NodeOptions::alone(data.path().into(), 1, 32 << 20)).await.unwrap();
        let (router, collection) = (node.router(), "a.b".parse().unwrap());
        admin::create_collection(&router, &collection, None).await.unwrap();
        Source::add(&router, "s", &collection, Document::new()).await.unwrap();
        let source = || router.catalog().record::<Source>("s").unwrap().clone();
        let ranks = |first: i64, second: i64| doc! { "0": {"rank": first}, "1": {"rank": second} };
        for (progress, era) in [(ranks(7, 2), 0), (ranks(3, 4), 1), (ranks(1, 1), 0)] {
            Source::record_progress(&router, source().id, progress).await.unwrap();
            Source::end_era(&router, source().id, era).await.unwrap();
        }
        assert_eq!((source().progress, source().era), (ranks(7, 4), 2));
        node.shutdown().await.unwrap();
    }
}
