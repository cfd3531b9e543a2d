//! Carries a migration out. The donor's primary does, and the next one begins a new attempt.
//!
//! Nothing here needs to be the primary to be safe: each step is checked by the shard that applies
//! it ([`crate::shard::Step`]), and the range is read from a replica that has applied the step before.

use crate::clock::{self, Instant};
use crate::router::delivery;
use std::sync::Arc;
use std::time::Duration;

use fail::fail_point;
use serde::{Deserialize, Serialize};
use sonde_engine::Accuracy;
use sonde_model::{Retention, ShardId};
use tokio::sync::mpsc;

use crate::catalog::{Change, EndedMigration, Migration};
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;
use crate::record;
use crate::router::Router;
use crate::rpc::Method;
use crate::shard::{Attempt, Command, Page, Phase, Shard, Sink, Step, WriteCapture};

/// After so many failed attempts in a row, the migration is rolled back.
const ATTEMPTS: u32 = 3;
/// The range is frozen once catching up takes no longer than this, or after so many rounds.
const SHORT_ROUND: Duration = Duration::from_millis(25);
const ROUNDS: usize = 10;
/// For the recipient's first answer, and for each step while writes are frozen. It outlasts an election.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a move waits for a `$out` or a job's window, which it would make fail.
const STAGING_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns when the migration has ended, or this node should leave it to another.
pub(super) async fn carry_out(router: &Router, migration: &Migration) -> Result<()> {
    let mut failures = (0, Error::Conflict("it was withdrawn".into()));
    loop {
        let (group, shard) = router.host.replicas.shard(migration.from)?;
        group.catch_up().await?;
        let last = shard.outgoing(migration.collection);
        let last = last.filter(|last| last.attempt.migration == migration.id);
        let attempt =
            last.as_ref().map_or(Attempt { migration: migration.id, number: 0 }, |it| it.attempt);
        let mut run = Run { router: router.clone(), shard, migration, attempt };
        match last.map(|last| last.phase) {
            Some(Phase::Released { bytes }) => return run.finish(bytes).await,
            Some(Phase::Withdrawn) => {
                return end(router, migration, 0, Some(failures.1.to_string())).await;
            }
            Some(_) if failures.0 >= ATTEMPTS => run.donor(Step::Withdraw).await?,
            _ => match run.release().await {
                Ok(bytes) => return run.finish(bytes).await,
                Err(error) if !router.catalog().balancing.migrations.contains(migration) => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::warn!("an attempt at migration {} failed: {error}", migration.id);
                    failures = (failures.0 + 1, error);
                    if run.phase() != Some(Phase::Frozen) {
                        tokio::time::sleep(PAUSE).await;
                    }
                }
            },
        }
    }
}

/// Tests name a step in the fail point, and crash a node while the migration lingers there.
async fn pause_for_test(step: &str) {
    let is_named = || {
        fail_point!("migration", |named: Option<String>| named.as_deref() == Some(step));
        false
    };
    if is_named() {
        tracing::info!("a migration lingers {step}");
        tokio::time::sleep(PAUSE).await;
    }
}

struct Run<'a> {
    router: Router,
    shard: Arc<Shard>,
    migration: &'a Migration,
    attempt: Attempt,
}

impl Run<'_> {
    async fn submit(&self, shard: ShardId, step: Step, payload: &[u8]) -> Result<()> {
        let command =
            Command::Migrate { collection: self.migration.collection, attempt: self.attempt, step };
        let is_frozen = self.phase() == Some(Phase::Frozen) && shard == self.migration.to;
        let router = self.router.until(is_frozen.then(|| Instant::now() + STEP_TIMEOUT));
        Ok(router.submit(shard, record::encode(&command, payload)?.into()).await??)
    }

    async fn donor(&self, step: Step) -> Result<()> {
        self.submit(self.migration.from, step, &[]).await
    }

    async fn recipient(&self, step: Step) -> Result<()> {
        self.submit(self.migration.to, step, &[]).await
    }

    /// Of this attempt, as far as this node's replica has applied it.
    fn phase(&self) -> Option<Phase> {
        let outgoing = self.shard.outgoing(self.migration.collection);
        outgoing.filter(|outgoing| outgoing.attempt == self.attempt).map(|outgoing| outgoing.phase)
    }

    fn expect(&self, phase: Phase) -> Result<()> {
        let deposed = || Error::Unavailable("the donor has another primary".into());
        (self.phase() == Some(phase)).then_some(()).ok_or_else(deposed)
    }

    /// One attempt, up to the point of no return. Returns the range's size.
    async fn release(&mut self) -> Result<u64> {
        let Migration { collection, range, from, to, .. } = self.migration.clone();
        let record = self.router.catalog().collection_with(collection)?.clone();
        self.attempt.number += 1;
        // From here on the map no longer tells what these two shards began with.
        delivery::adopt(&self.router, &record, from).await?;
        self.donor(Step::Offer { range: range.clone() }).await?;
        self.expect(Phase::Copying)?;
        pause_for_test("after-offer").await;
        delivery::adopt(&self.router.until(Some(Instant::now() + STEP_TIMEOUT)), &record, to)
            .await?;
        self.recipient(Step::Receive { range: range.clone() }).await?;
        // The recipient's watermarks now stand still, and it refuses readings below them.
        if let Some(Retention { expiry, .. }) = self.router.catalog().retention(collection) {
            self.router.command(from, &Command::Expire { collection, expiry }).await?;
        }

        let capture = WriteCapture::new(collection, range.clone(), &self.router.host.scratch)?;
        let attached = capture.clone();
        self.send(true, move |shard, sink| attached.read_range(shard, sink)).await?;
        pause_for_test("after-copy").await;
        let (shard, began) = (self.shard.clone(), Instant::now());
        let chunks: Vec<_> = record.map()?.on(from).cloned().collect();
        let weigh = move || {
            let weights =
                chunks.iter().zip(shard.weigh(collection, &chunks, Accuracy::Estimate)?);
            Ok(weights.filter(|it| range.covers(it.0)).map(|it| it.1.stats.totals.bytes).sum())
        };
        let bytes = blocking(weigh).await?;
        while self.shard.has_staged(collection) && began.elapsed() < STAGING_TIMEOUT {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // With the catalog down, routers could not learn of the new owner.
        self.router.latest_catalog().await?;
        for _ in 0..ROUNDS {
            let began = Instant::now();
            self.catch_up(&capture).await?;
            if began.elapsed() <= SHORT_ROUND {
                break;
            }
        }

        self.donor(Step::Freeze).await?;
        self.expect(Phase::Frozen)?;
        pause_for_test("after-freeze").await;
        self.catch_up(&capture).await?;
        self.recipient(Step::Seal { metadata: self.shard.range_metadata(collection)? }).await?;
        pause_for_test("after-seal").await;
        self.donor(Step::Release { bytes }).await.map(|()| bytes)
    }

    async fn catch_up(&self, capture: &Arc<WriteCapture>) -> Result<()> {
        let capture = capture.clone();
        self.send(false, move |shard, sink| capture.read_writes(shard, sink)).await
    }

    /// Gives the recipient what `read` makes. Throttled, it rests for as long as each page took.
    async fn send(
        &self,
        is_throttled: bool,
        read: impl FnOnce(&Shard, Sink<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let ((sender, mut pages), shard) = (mpsc::channel(1), self.shard.clone());
        let reading = blocking(move || {
            read(&shard, &mut |page| {
                crate::clock::block_on(sender.send(page)).map_err(Error::storage)
            })
        });
        let sending = async move {
            while let Some(Page { step, payload }) = pages.recv().await {
                let began = Instant::now();
                self.submit(self.migration.to, step, &payload).await?;
                pause_for_test("during-copy").await;
                if is_throttled && !pages.is_closed() {
                    tokio::time::sleep(began.elapsed()).await;
                }
                // The next primary has begun an attempt of its own.
                if !self.router.host.replicas.leads(GroupId::Shard(self.migration.from)) {
                    return Err(Error::Unavailable("the donor has another primary".into()));
                }
            }
            Ok(())
        };
        let (read, sent) = tokio::join!(reading, sending);
        sent.and(read)
    }

    /// The range takes no writes until this ends. So if this node is cut off from the recipient or the
    /// catalog, it asks the others in turn.
    async fn finish(&self, bytes: u64) -> Result<()> {
        let (router, migration, attempt) = (&self.router, self.migration.clone(), self.attempt);
        let call = FinishMigration { migration, attempt, bytes };
        let Err(error) = call.clone().handle(router.clone()).await else { return Ok(()) };
        for (node, ()) in router.host.peers.reports(|_| Some(())) {
            if router.call(node, call.clone()).await.is_ok() {
                return Ok(());
            }
        }
        Err(error)
    }
}

/// The steps after the donor has released the range. They may be repeated, and by any node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FinishMigration {
    migration: Migration,
    attempt: Attempt,
    bytes: u64,
}

impl Method for FinishMigration {
    const NAME: &str = "finish-migration";
    type Response = ();
}

impl FinishMigration {
    pub(crate) async fn handle(self, router: Router) -> Result<()> {
        let Self { migration, attempt, bytes } = self;
        let briefly = || router.until(Some(Instant::now() + STEP_TIMEOUT));
        pause_for_test("after-release").await;
        let own = Command::Migrate { collection: migration.collection, attempt, step: Step::Own };
        briefly().submit(migration.to, record::encode(&own, &[])?.into()).await??;
        pause_for_test("after-own").await;
        end(&briefly(), &migration, bytes, None).await
    }
}

async fn end(
    router: &Router,
    migration: &Migration,
    bytes: u64,
    failure: Option<String>,
) -> Result<()> {
    let Migration { collection, range, from, to, reason, .. } = migration;
    let what = router.catalog().collection_with(*collection)?.describe(range);
    let (migration, at) = (migration.clone(), clock::now());
    let ended = EndedMigration { migration, at, bytes, failure: failure.clone() };
    router.change(Change::EndMigration { ended }).await?;
    match failure {
        None => tracing::info!(bytes, "moved {what} from shard {from} to shard {to}: {reason}"),
        Some(why) => {
            tracing::warn!("gave up moving {what} from shard {from} to shard {to}: {why}")
        }
    }
    Ok(())
}
