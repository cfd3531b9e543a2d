//! A migration as its two shards apply it. Each [`Step`] is a log entry, and may be repeated.
//!
//! ```text
//! donor       Offer ......................... Freeze ........ Release
//! recipient          Receive  Copy Copy Copy          Copy  Seal       Own
//! ```
//!
//! The donor owns the range until `Release`, and the recipient from `Own`, so never both. Before
//! `Release` the donor may begin a new attempt, which thaws the range and fences the last, or
//! `Withdraw`. After it there is no way back: the sealed copy is the only one. A [`WriteCapture`] on
//! the donor's primary produces the copies.
//!
//! Summaries cannot be merged with readings, so a device-hour must be whole before it expires. The
//! recipient therefore holds its watermarks still while a range arrives, and the donor sends only
//! the summaries of the hours that either of the two has expired.

mod capture;
mod recipient;

use sonde_model::{CollectionId, KeyRange};

pub(crate) use self::capture::{Page, Sink, WriteCapture};
use self::recipient::Recipient;
use super::command::Step;
use super::state::{Attempt, Outgoing, Phase};
use super::{Applied, Shard, refuse};
use crate::error::Error;

pub(super) fn apply(
    shard: &Shard,
    index: u64,
    collection: CollectionId,
    attempt: Attempt,
    step: Step,
    payload: &[u8],
) -> Applied {
    let recipient = Recipient { shard, collection, attempt };
    match step {
        Step::Offer { .. } | Step::Freeze | Step::Release { .. } | Step::Withdraw => {
            advance_donor(shard, collection, attempt, step)
        }
        Step::Receive { .. } | Step::Seal { .. } | Step::Own | Step::Discard => {
            recipient.advance(index, step)
        }
        Step::Copy { cleared, is_snapshot } => recipient.copy(cleared, is_snapshot, payload),
        Step::CopySummaries => recipient.copy_summaries(payload),
        Step::Correct => recipient.correct(payload),
        Step::DeleteBuckets { buckets } => recipient.delete_buckets(&buckets),
    }
}

fn advance_donor(shard: &Shard, collection: CollectionId, attempt: Attempt, step: Step) -> Applied {
    let mut state = shard.collection_mut(collection)?;
    let last = state.outgoing.clone();
    let is_newer = last.as_ref().is_none_or(|last| last.attempt < attempt);
    let same_migration = last.filter(|last| last.attempt.migration == attempt.migration);
    let is_open = |it: &Outgoing| matches!(it.phase, Phase::Copying | Phase::Frozen);
    state.outgoing = Some(match (step, same_migration) {
        (Step::Offer { range }, last)
            if is_newer && last.as_ref().is_none_or(is_open) && state.ownership.owns(&range) =>
        {
            Outgoing { attempt, range, phase: Phase::Copying }
        }
        (Step::Freeze, Some(last)) if last.attempt == attempt && is_open(&last) => {
            Outgoing { phase: Phase::Frozen, ..last }
        }
        (Step::Release { bytes }, Some(last))
            if last.attempt == attempt && last.phase == Phase::Frozen =>
        {
            // A planted bug, which the simulation must catch.
            fail::fail_point!("serve-after-hand-off", |_| {
                state.outgoing =
                    Some(Outgoing { phase: Phase::Released { bytes }, ..last.clone() });
                Ok(())
            });
            let released = std::slice::from_ref(&last.range);
            state.ownership.ranges = KeyRange::without(&state.ownership.ranges, released);
            state.delete_range(&shard.replica, last.range.clone());
            Outgoing { phase: Phase::Released { bytes }, ..last }
        }
        (Step::Withdraw, Some(last)) if is_open(&last) || last.phase == Phase::Withdrawn => {
            Outgoing { phase: Phase::Withdrawn, ..last }
        }
        _ => return superseded(),
    });
    Ok(())
}

fn superseded<T>() -> Applied<T> {
    refuse(Error::Conflict("a later attempt at the migration has taken over".into()))
}
