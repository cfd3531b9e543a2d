//! A migration as its two shards record it. Each step is a log entry, and may be repeated.
//!
//! ```text
//! donor       Offer ......................... Freeze ........ Release
//! recipient          Receive  Copy Copy Copy          Copy  Seal       Own
//! ```
//!
//! The donor owns the range until `Release`, and the recipient from `Own`, so never both. Before
//! `Release` the donor may begin a new attempt, which thaws the range and fences the last, or
//! `Withdraw`. After it there is no way back: the sealed copy is the only one.

use serde::{Deserialize, Serialize};
use sonde_engine::Remnant;
use sonde_model::{CollectionId, Expiry, KeyRange, Region};

use super::changes::Changes;
use super::fence::Fences;
use super::state::Held;
use super::{Buckets, Shard, decode_batch};
use crate::error::{Error, Result};
use crate::raft::Reply;

/// A migration's id, and which try at it this is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub migration: u32,
    pub number: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    Offer {
        range: KeyRange,
    },
    /// Writes to the range are refused from now on. Reads go on.
    Freeze,
    Release {
        bytes: u64,
    },
    Withdraw,
    Receive {
        range: KeyRange,
    },
    /// The payload is a batch, or documents and tombstones. Those within `cleared` are deleted first.
    Copy {
        cleared: Option<KeyRange>,
    },
    /// The payload is remnants end to end: the summaries of hours that have expired.
    CopyRemnants,
    /// The payload is corrections that the donor has made.
    Correct,
    /// Buckets that the donor has deleted.
    DeleteBuckets {
        buckets: Vec<Buckets>,
    },
    /// The copy is whole.
    Seal {
        legacy: Legacy,
    },
    Own,
    /// The catalog no longer has the migration.
    Discard,
}

/// What must go with a range besides its data.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Legacy {
    fences: Fences,
    has_fine_times: bool,
    epoch: u32,
    #[serde(default)]
    expiry: Expiry,
    #[serde(default)]
    last_guard: Option<super::documents::LastInsert>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Copying,
    Frozen,
    Released { bytes: u64 },
    Withdrawn,
}

/// The donor's last migration of a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outgoing {
    pub attempt: Attempt,
    pub range: KeyRange,
    pub phase: Phase,
}

/// A range that is arriving, which no reader sees.
#[derive(Serialize, Deserialize)]
pub(super) struct Incoming {
    range: KeyRange,
    pub changes: Changes,
    is_sealed: bool,
}

pub(super) fn overtaken() -> Reply {
    Err(Error::Conflict("a later attempt at the migration has taken over".into()).into())
}

impl Held {
    pub fn is_receiving(&self, attempt: Attempt) -> bool {
        self.received == attempt && self.incoming.as_ref().is_some_and(|it| !it.is_sealed)
    }

    /// The ranges that take writes.
    pub fn writable(&self) -> Vec<KeyRange> {
        let frozen = self.outgoing.iter().filter(|outgoing| outgoing.phase == Phase::Frozen);
        let frozen: Vec<_> = frozen.map(|outgoing| outgoing.range.clone()).collect();
        KeyRange::without(&self.holding.ranges, &frozen)
    }
}

impl Shard {
    pub fn outgoing(&self, collection: CollectionId) -> Option<Outgoing> {
        self.state.read().get(collection).ok()?.outgoing.clone()
    }

    /// The migrations that are bringing something here.
    pub fn incoming(&self) -> Vec<(CollectionId, Attempt)> {
        let state = self.state.read();
        let receiving = state.held.iter().filter(|held| held.incoming.is_some());
        receiving.map(|held| (held.holding.collection, held.received)).collect()
    }

    pub fn legacy(&self, collection: CollectionId) -> Result<Legacy> {
        let state = self.state.read();
        let Held { fences, has_fine_times, epoch, expiry, last_guard, .. } =
            state.get(collection)?;
        Ok(Legacy {
            fences: fences.clone(),
            has_fine_times: *has_fine_times,
            epoch: *epoch,
            expiry: *expiry,
            last_guard: *last_guard,
        })
    }

    /// The outer error is a fault of this replica.
    pub(super) fn copy(
        &self,
        (collection, attempt): (CollectionId, Attempt),
        cleared: Option<KeyRange>,
        payload: &[u8],
    ) -> Result<Reply> {
        let is_plain = match self.state.read().get(collection) {
            Ok(held) if held.is_receiving(attempt) => held.holding.shard_key.is_none(),
            _ => return Ok(overtaken()),
        };
        if is_plain {
            if let (Some(ids), Ok(held)) = (cleared, self.state.write().get_mut(collection)) {
                self.point_at(held, ids, None);
            }
            return Ok(self.write_documents(collection, payload));
        }
        Ok(decode_batch(payload)?.and_then(|batch| {
            self.state.read().get(collection)?.check_unexpired(&batch)?;
            self.replica.write_readings(collection, self.on_conflict(collection)?, &batch);
            let mut state = self.state.write();
            let incoming = state.get_mut(collection)?.incoming.iter_mut();
            incoming.for_each(|incoming| incoming.changes.record(&batch, 0));
            Ok(())
        }))
    }

    pub(super) fn copy_remnants(
        &self,
        (collection, attempt): (CollectionId, Attempt),
        payload: &[u8],
    ) -> Reply {
        let remnants = Remnant::decode_all(payload).map_err(Error::from)?;
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        if !held.is_receiving(attempt) {
            return overtaken();
        }
        if let Some(incoming) = &mut held.incoming {
            remnants.iter().for_each(|remnant| incoming.changes.record_hour(remnant.hour(), 0));
        }
        self.replica.write_remnants(collection, remnants);
        Ok(())
    }

    pub(super) fn hand_off(
        &self,
        index: u64,
        (collection, attempt): (CollectionId, Attempt),
        step: Step,
    ) -> Reply {
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        let last = held.outgoing.as_ref().map(|outgoing| (outgoing.attempt, outgoing.phase));
        let phase = last.filter(|last| last.0.migration == attempt.migration).map(|last| last.1);
        let is_open = matches!(phase, Some(Phase::Copying | Phase::Frozen));
        let is_current = is_open && last.is_some_and(|last| last.0 == attempt);
        let is_sealed = held.incoming.as_ref().map(|incoming| incoming.is_sealed);
        let is_arriving = held.received.migration == attempt.migration && is_sealed.is_some();
        let set_phase =
            |held: &mut Held, phase| held.outgoing.iter_mut().for_each(|it| it.phase = phase);
        match step {
            Step::Offer { range }
                if last.is_none_or(|last| last.0 < attempt)
                    && (is_open || phase.is_none())
                    && held.holding.owns(&range) =>
            {
                held.outgoing = Some(Outgoing { attempt, range, phase: Phase::Copying });
            }
            Step::Freeze if is_current => set_phase(held, Phase::Frozen),
            Step::Release { bytes } if is_current && phase == Some(Phase::Frozen) => {
                set_phase(held, Phase::Released { bytes });
                let range: Vec<_> = held.outgoing.iter().map(|it| it.range.clone()).collect();
                held.holding.ranges = KeyRange::without(&held.holding.ranges, &range);
                range.into_iter().for_each(|range| self.erase(held, range));
            }
            Step::Withdraw if is_open || phase == Some(Phase::Withdrawn) => {
                set_phase(held, Phase::Withdrawn);
            }
            Step::Receive { range }
                if held.received < attempt
                    && !held.holding.ranges.iter().any(|own| own.overlaps(&range)) =>
            {
                let incoming = Incoming { range, changes: Changes::default(), is_sealed: false };
                if let Some(abandoned) = held.incoming.replace(incoming) {
                    self.erase(held, abandoned.range);
                }
                held.received = attempt;
            }
            Step::Seal { legacy } if is_arriving && held.received == attempt => {
                held.incoming.iter_mut().for_each(|incoming| incoming.is_sealed = true);
                held.fences.absorb(legacy.fences);
                held.has_fine_times |= legacy.has_fine_times;
                held.epoch = held.epoch.max(legacy.epoch);
                held.last_guard = legacy.last_guard;
                self.advance_expiry(held, legacy.expiry);
            }
            Step::Own if held.received == attempt && is_sealed == Some(true) => {
                if let Some(Incoming { range, changes, .. }) = held.incoming.take() {
                    let ranges = held.holding.ranges.drain(..).chain([range]).collect();
                    held.holding.ranges = KeyRange::union(ranges);
                    // Jobs run these windows again, in case the donor's last changes escaped them.
                    held.changes.absorb(&changes, index);
                    if held.holding.shard_key.is_none() {
                        held.documents_changed_at = index;
                    }
                    self.replica.urge_flush();
                }
            }
            Step::Discard if is_arriving => {
                if let Some(abandoned) = held.incoming.take() {
                    self.erase(held, abandoned.range);
                }
            }
            Step::Own | Step::Discard if !is_arriving && held.received >= attempt => {}
            _ => return overtaken(),
        }
        Ok(())
    }

    fn erase(&self, held: &mut Held, range: KeyRange) {
        match held.holding.shard_key {
            Some(key) => self.replica.erase(held.holding.collection, Region::new(key, vec![range])),
            None => {
                held.drafts.drain(..).for_each(|draft| self.replica.drop_collection(draft.area));
                self.point_at(held, range, None);
            }
        }
    }
}
