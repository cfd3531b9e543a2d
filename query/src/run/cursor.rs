//! A query from its first attempt to its last row.
//!
//! An attempt that loses a shard, was planned by an old map or must wait for a slot, is made again
//! from the start for as long as that cannot repeat a row.

use std::sync::Arc;

use bson::Document;
use sonde_cluster::Retries;
use sonde_cluster::memory::OPEN_QUERY_BYTES;

use super::Owned;
use super::admission::{Admission, Permit};
use super::attempt::Attempt;
use super::found::Found;
use super::meter::Meter;
use crate::error::{Error, ErrorKind, Result, Shortage};
use crate::plan::{Plan, Recipe, Work};

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    context: Owned,
    work: Arc<Work>,
    attempt: Result<Attempt>,
    /// The plan and the counts of the last attempt that failed midway.
    failed: Option<(Arc<Plan>, Arc<Meter>)>,
    attempts: usize,
    retries: Retries,
    has_given_rows: bool,
    slots: HeldSlots,
    /// It has been given every slot for long queries, since it lacked memory beside other queries.
    has_run_alone: bool,
}

/// What a query has waited for, until its first rows are ready.
#[derive(Default)]
struct HeldSlots {
    long: Option<Permit>,
    streaming: Option<Permit>,
}

impl Cursor {
    /// Returns once some attempt has reached every shard.
    pub(crate) async fn open(context: Owned, work: Work) -> Result<Self> {
        let (work, retries) = (Arc::new(work), context.router.retries());
        let attempt = attempt(&context, &work, 0).await;
        let mut cursor = Self {
            context,
            work,
            attempt,
            failed: None,
            attempts: 1,
            retries,
            has_given_rows: false,
            slots: HeldSlots::default(),
            has_run_alone: false,
        };
        Box::pin(cursor.recover()).await.map(|()| cursor)
    }

    /// One or more documents, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>, Error> {
        let batch = self.next_found().await?;
        batch.map(|batch| batch.into_iter().map(Found::into_document).collect()).transpose()
    }

    /// The same, with each still encoded if the request asked for that.
    pub async fn next_found(&mut self) -> Result<Option<Vec<Found>>, Error> {
        loop {
            let admission = self.context.admission.as_deref().filter(|_| !self.has_given_rows);
            match &mut self.attempt {
                Ok(attempt) => match next_batch(attempt, admission, &mut self.slots).await {
                    Ok(batch) => {
                        (self.has_given_rows, self.slots) = (true, HeldSlots::default());
                        return Ok(batch);
                    }
                    Err(error) => {
                        self.failed = Some(attempt.trace());
                        (self.attempt, self.slots.long) = (Err(error), None);
                    }
                },
                Err(error) if self.has_given_rows => return Err(error.clone()),
                Err(_) => Box::pin(self.recover()).await?,
            }
        }
    }

    /// What it has read so far, and its plan. It lacks what is measured only for an explanation.
    pub fn describe(&self) -> Option<Document> {
        let running = self.attempt.as_ref().ok().map(Attempt::trace);
        let (plan, meter) = running.or_else(|| self.failed.clone())?;
        let mut description = meter.describe();
        for unmeasured in ["whyNotSummaries", "rowsToMerger", "bytesToMerger"] {
            description.remove(unmeasured);
        }
        description.insert("bytesSpilled", self.context.budget.spilled() as i64);
        description.extend(plan.describe());
        Some(description)
    }

    /// After a failure, goes back to the first row if another attempt can help. It is for a reader
    /// that has done nothing with its rows yet.
    pub(crate) async fn recover(&mut self) -> Result<()> {
        while let Err(error) = &mut self.attempt {
            if let (Some(shortage), Some(admission)) =
                (error.shortage(), self.context.admission.clone())
                && !(shortage == Shortage::Memory && self.has_run_alone)
            {
                self.attempt = match self.await_slot(&admission, shortage).await {
                    Ok(()) => attempt(&self.context, &self.work, self.attempts - 1).await,
                    Err(refusal) => Err(refusal),
                };
                self.has_given_rows = false;
                continue;
            }
            let Some(setback) = error.setback() else { return Err(error.clone().settled()) };
            if self.retries.after(setback).await.is_err() {
                *error = error.clone().settled();
                continue;
            }
            self.attempt = match attempt(&self.context, &self.work, self.attempts).await {
                // What kept it waiting says more.
                Err(late) if late.kind() == ErrorKind::Deadline => Err(error.clone().settled()),
                attempt => attempt,
            };
            (self.attempts, self.has_given_rows) = (self.attempts + 1, false);
        }
        Ok(())
    }

    async fn await_slot(&mut self, admission: &Admission, shortage: Shortage) -> Result<()> {
        self.has_run_alone |= shortage == Shortage::Memory;
        self.slots.long = None;
        let (held, slots, all) = match shortage {
            Shortage::StreamingSlot => (&mut self.slots.streaming, &admission.streaming, false),
            _ => (&mut self.slots.long, &admission.long, self.has_run_alone),
        };
        *held = self.context.lifetime.in_time(slots.take(all)).await?;
        Ok(())
    }

    /// Runs the query again, and gives its first batch.
    pub(crate) async fn rewind(&mut self) -> Result<Option<Vec<Document>>> {
        self.attempt = attempt(&self.context, &self.work, 0).await;
        (self.attempts, self.retries, self.has_given_rows) =
            (1, self.context.router.retries(), false);
        self.next_batch().await
    }

    pub(crate) fn context(&self) -> &Owned {
        &self.context
    }

    /// Runs to the end, and gives the plan's description and what it read and sent.
    pub(crate) async fn explain(mut self) -> Result<(Document, Document)> {
        let mut returned = 0;
        loop {
            match self.next_found().await {
                Ok(Some(batch)) => returned += batch.len() as i64,
                Ok(None) => break,
                Err(_) => returned = self.recover().await.map(|()| 0)?,
            }
        }
        let attempt = self.attempt?;
        let description = attempt.plan.describe();
        let mut measurements = attempt.measure().await?;
        measurements.insert("rowsReturned", returned);
        Ok((description, measurements))
    }
}

/// With an `admission`, the attempt goes on only while it is small or has the slots that it needs.
async fn next_batch(
    attempt: &mut Attempt,
    admission: Option<&Admission>,
    slots: &mut HeldSlots,
) -> Result<Option<Vec<Found>>> {
    let Some(admission) = admission else { return attempt.next_batch().await };
    let early = if slots.long.is_none() { attempt.next_batch_if_short().await } else { None };
    let batch = match early {
        Some(batch) => batch?,
        None => {
            let slot = slots.long.take().or_else(|| admission.long.try_take());
            slots.long = Some(slot.ok_or_else(|| Error::busy(Shortage::LongSlot))?);
            attempt.next_batch().await?
        }
    };
    if let Some(held) = attempt.streaming_slot() {
        let slot = slots.streaming.take().or_else(|| admission.streaming.try_take());
        *held.lock() = Some(slot.ok_or_else(|| Error::busy(Shortage::StreamingSlot))?);
    }
    Ok(batch)
}

async fn attempt(query: &Owned, work: &Arc<Work>, number: usize) -> Result<Attempt> {
    let start = async {
        // Before planning, which takes a thread and may take much memory.
        let reserved = match &query.admission {
            Some(admission) => Some(admission.reserve(OPEN_QUERY_BYTES).await?),
            None => None,
        };
        Attempt::start(plan(query, work).await?, query.attempt(work), number, reserved).await
    };
    query.lifetime.in_time(Box::pin(start)).await
}

pub async fn plan(query: &Owned, work: &Arc<Work>) -> Result<Plan> {
    let mut subject = query.subject().await?;
    (subject.snaps, subject.on_expired) = (query.snaps, query.on_expired.clone());
    let recipe = Recipe { subject, work: work.clone() };
    // Planning folds constants, which can be as much work as any expression.
    let plan = move || Plan::new(recipe);
    if query.has_thread { plan() } else { query.threads.run(plan).await? }
}
