//! Backups that the cluster takes by itself. The catalog's primary does.

use std::num::NonZeroU32;
use std::time::Duration;

use bson::DateTime;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, GroupId, Result, Router, backup, clock};

use crate::store::Store;

/// A cluster has at most one.
const NAME: &str = "backups";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_MILLIS: i64 = 300_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub store: String,
    pub every_millis: i64,
    /// How many of the newest backups a prune leaves. With `None`, it prunes nothing.
    pub keep: Option<NonZeroU32>,
    pub since: DateTime,
    pub progress: Progress,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The time that the last good backup is of.
    pub last_good: Option<DateTime>,
    /// When the last attempt failed and why, if it did.
    pub failure: Option<(DateTime, String)>,
}

impl Entity for Schedule {
    const KIND: &str = "backup schedule";
}

impl Schedule {
    pub fn of(catalog: &Catalog) -> Option<&Self> {
        catalog.record(NAME)
    }

    /// Fails if this node cannot use the store. It replaces any other schedule.
    pub async fn set(
        router: &Router,
        store: String,
        every_millis: i64,
        keep: Option<NonZeroU32>,
    ) -> Result<()> {
        if !store.contains("://") && !store.starts_with('/') {
            return Err(Error::Invalid(
                "a scheduled backup's folder is the server's; give its whole path".into(),
            ));
        } else if every_millis < 1000 {
            return Err(Error::Invalid("--every must be at least 1s".into()));
        }
        Store::create(&store).await?;
        let update = |_: &Catalog, old: Option<Self>| {
            let progress =
                old.filter(|old| old.store == store).map(|old| old.progress).unwrap_or_default();
            Ok(Some(Self {
                store: store.clone(),
                every_millis,
                keep,
                since: clock::now(),
                progress,
            }))
        };
        router.update_record(NAME, update).await
    }

    pub async fn remove(router: &Router) -> Result<()> {
        let none = || Error::NotFound("no backups are scheduled".into());
        router.update_record(NAME, |_, old: Option<Self>| old.map(|_| None).ok_or_else(none)).await
    }

    /// How old the last good backup is.
    pub fn age_millis(&self) -> Option<i64> {
        self.progress.last_good.map(|time| elapsed(time).max(0))
    }

    pub fn warning(&self) -> Option<String> {
        let late = elapsed(self.progress.last_good.unwrap_or(self.since))
            > (2 * self.every_millis).max(MAX_RETRY_MILLIS);
        match &self.progress.failure {
            Some((_, why)) => {
                Some(format!("the last scheduled backup failed, and will be tried again: {why}"))
            }
            None => late.then(|| {
                format!(
                    "the scheduled backup to {} is overdue; see the log of the catalog's primary",
                    self.store
                )
            }),
        }
    }

    /// A time in the future was of a wrong clock, and holds nothing up.
    fn is_due(&self) -> bool {
        let has_passed = |time, millis| !(-MAX_RETRY_MILLIS..millis).contains(&elapsed(time));
        let Progress { last_good, failure } = &self.progress;
        last_good.is_none_or(|time| has_passed(time, self.every_millis))
            && failure
                .as_ref()
                .is_none_or(|it| has_passed(it.0, self.every_millis.min(MAX_RETRY_MILLIS)))
    }

    /// Notes the backup in `progress` even if the prune then fails.
    async fn take(&self, router: &Router, progress: &mut Progress) -> Result<()> {
        let store = Store::create(&self.store).await?;
        let begin = |previous| backup::take(router, previous);
        let taken = crate::take(&store, false, begin, |_| (), std::future::pending()).await?;
        progress.last_good = DateTime::parse_rfc3339_str(&taken.taken_at).ok();
        tracing::info!(bytes = taken.added_bytes(), "took the backup {} in {store}", taken.id);
        match self.keep {
            Some(keep) => crate::prune(&store, keep).await.map(drop),
            None => Ok(()),
        }
    }
}

fn elapsed(since: DateTime) -> i64 {
    clock::now().timestamp_millis().saturating_sub(since.timestamp_millis())
}

/// Runs for ever, on every node.
pub async fn run_schedule(router: Router) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let is_primary =
            router.primary(GroupId::Catalog).is_ok_and(|node| Some(node) == router.node_id());
        let Some(schedule) =
            Schedule::of(&router.catalog()).filter(|it| is_primary && it.is_due()).cloned()
        else {
            continue;
        };
        let mut progress = Progress { failure: None, ..schedule.progress.clone() };
        if let Err(why) = Box::pin(schedule.take(&router, &mut progress)).await {
            tracing::warn!("the scheduled backup failed: {why}");
            progress.failure = Some((clock::now(), why.to_string()));
        }
        let note = |current: Option<Schedule>| {
            let same = current
                .filter(|it| it.store == schedule.store)
                .ok_or(Error::Conflict(String::new()))?;
            Ok(Schedule { progress: progress.clone(), ..same })
        };
        // If this fails, the next backup only comes sooner.
        router.update_progress(NAME, note).await.ok();
    }
}
