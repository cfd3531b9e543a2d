//! Collects what the shards change of one collection, also while the evaluator is busy.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use sonde_cluster::{Router, clock, data};
use sonde_model::{CollectionId, Hour};
use tokio::sync::Notify;

use super::record::GroupProgress;
use super::watermark::Watermark;
use crate::schedule::{LogIndexes, index_of};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// With more waiting, it collects only the hours that have changed.
const MAX_BATCH_BYTES: usize = 32 << 20;

/// What has come since the evaluator last looked. Times are milliseconds by the wall clock.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Encoded, in each shard's order.
    pub batches: Vec<Bytes>,
    batch_bytes: usize,
    /// Those with changes that are not among the batches.
    pub hours: BTreeSet<Hour>,
    /// Whether a change may have removed what some batch brought.
    pub has_removals: bool,
    /// A shard has gone, and with it the record of what it deleted last.
    pub has_lost_a_shard: bool,
    /// Set if every shard has answered: the log indexes reached, and when.
    pub polled: Option<(LogIndexes, i64)>,
    /// The longest that some shard went without answering.
    pub outage: i64,
    /// They include every reading that was sent before this.
    pub watermark: Option<i64>,
}

#[derive(Default)]
pub(super) struct Feed {
    arrivals: Mutex<Arrivals>,
    pub has_polled: Notify,
    /// Why some shard did not answer the last poll.
    pub error: Mutex<Option<String>>,
}

impl Feed {
    pub fn take(&self) -> Arrivals {
        std::mem::take(&mut self.arrivals.lock())
    }

    pub async fn follow(
        &self,
        router: &Router,
        collection: CollectionId,
        start: GroupProgress,
        watermark: &Watermark,
    ) {
        let GroupProgress { mut seen, mut polled_at, .. } = start;
        loop {
            let (now, watermark) = (clock::now().timestamp_millis(), watermark.get());
            let wants_batches = self.arrivals.lock().batch_bytes < MAX_BATCH_BYTES;
            let shards = Vec::from_iter(
                router.catalog().shards.iter().map(|it| (it.id, index_of(&seen, it.id))),
            );
            let mut calls = Vec::new();
            for &(shard, index) in &shards {
                calls.push(data::changes(router, shard, collection, index, wants_batches));
            }
            let answers = join_all(calls).await;
            {
                let (mut arrivals, mut error) = (self.arrivals.lock(), None);
                arrivals.has_lost_a_shard |=
                    seen.iter().any(|old| shards.iter().all(|it| it.0 != old.0));
                seen = shards;
                for ((_, index), answer) in seen.iter_mut().zip(answers) {
                    let Ok(changed) = answer.inspect_err(|why| error = Some(why.to_string()))
                    else {
                        continue;
                    };
                    *index = changed.latest;
                    arrivals.has_removals |= changed.has_removals;
                    arrivals.hours.extend(changed.buckets.iter().map(|it| Hour::of(it.0)));
                    arrivals.batch_bytes += changed.batches.iter().map(Bytes::len).sum::<usize>();
                    arrivals.batches.extend(changed.batches);
                }
                if error.is_none() {
                    let answered_at = clock::now().timestamp_millis();
                    arrivals.outage = arrivals
                        .outage
                        .max(polled_at.replace(now).map_or(0, |it| answered_at - it));
                    (arrivals.polled, arrivals.watermark) = (Some((seen.clone(), now)), watermark);
                }
                *self.error.lock() = error;
            }
            self.has_polled.notify_one();
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
