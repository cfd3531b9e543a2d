//! The promises, and what a read may return if they are kept.
//!
//! A reading only goes forward: absent, stored with the value 0, 1, 2 as it is incremented, deleted.
//! So its history comes down to two bounds. The *floor* is the furthest state that was acknowledged
//! or read, and the *ceiling* is what it would be if every operation that has begun took effect.
//!
//! ```text
//! write       |--ack--|
//! increment              |--ack--|
//! increment                         |--outcome unknown
//! read                                   |------|       must return it once, with 1 or 2
//! ```
//!
//! A read is held to the floors at its start and the ceilings at its end. Everything runs on one
//! thread, so the order of the calls to [`History`] is the true order of events.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::world;

pub static HISTORY: Mutex<History> =
    Mutex::new(History { readings: Vec::new(), expires_before: i64::MIN });

#[derive(Clone, Copy, Debug)]
pub enum Promise {
    /// An acknowledged reading survives, and every later read from a primary sees it.
    Survives,
    /// A reading counts once, however often it is sent, and not at all if it was refused.
    CountsOnce,
    /// A correction is made once, and is neither lost nor undone.
    CorrectionsHold,
    /// One shard serves a chunk: the one that the catalog names.
    OneOwner,
    /// An episode has one id, and its webhook hears first that it fires.
    EpisodesHold,
    /// Once the faults end, the nodes start, moves end, replicas agree, and jobs and alerts catch up.
    Recovers,
}

impl Promise {
    /// Those that a single wrong answer breaks.
    pub const SAFETY: [Self; 4] =
        [Self::Survives, Self::CountsOnce, Self::CorrectionsHold, Self::OneOwner];

    pub fn broken(self) -> String {
        format!("BROKEN {self:?}")
    }

    pub fn fail(self, evidence: String) -> ! {
        world::end(false, &format!("{}: {evidence}", self.broken()))
    }
}

/// A reading's index in the history. It is also stored in the reading.
pub type ReadingId = usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    #[default]
    Absent,
    Stored(i64),
    Deleted,
}

/// Sending a reading again would rightly undo its corrections, so none gets both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Use {
    /// Its first write has not returned.
    #[default]
    Undecided,
    Resent,
    Corrected,
}

#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub device: i32,
    pub millis: i64,
    pub used_for: Use,
    floor: State,
    /// The writes that may have stored it.
    writes: u32,
    increments_begun: i64,
    increments_acknowledged: i64,
    pub is_delete_begun: bool,
}

pub enum WriteOutcome {
    Acknowledged,
    Refused,
    Unknown,
}

pub struct History {
    pub readings: Vec<Reading>,
    /// Expiry may have deleted the readings before this time. Nodes learn of it at different moments,
    /// so all that is checked of those is that none counts twice.
    pub expires_before: i64,
}

impl History {
    pub fn add(&mut self, device: i32, millis: i64) -> ReadingId {
        self.readings.push(Reading { device, millis, ..Reading::default() });
        self.readings.len() - 1
    }

    pub fn may_have_expired(&self, id: ReadingId) -> bool {
        self.readings[id].millis < self.expires_before
    }

    pub fn begin_write(&mut self, id: ReadingId) {
        self.readings[id].writes += 1;
    }

    pub fn end_write(&mut self, id: ReadingId, outcome: &WriteOutcome) {
        let reading = &mut self.readings[id];
        match outcome {
            WriteOutcome::Acknowledged => reading.floor = reading.floor.max(State::Stored(0)),
            WriteOutcome::Refused => reading.writes -= 1,
            WriteOutcome::Unknown => {}
        }
        if reading.used_for == Use::Undecided {
            let is_corrected =
                matches!(outcome, WriteOutcome::Acknowledged) && id.is_multiple_of(2);
            reading.used_for = if is_corrected { Use::Corrected } else { Use::Resent };
        }
    }

    /// Returns the floor, which [`Self::acknowledge_correction`] needs.
    pub fn begin_correction(&mut self, id: ReadingId, is_delete: bool) -> State {
        let reading = &mut self.readings[id];
        reading.is_delete_begun |= is_delete;
        reading.increments_begun += i64::from(!is_delete);
        reading.floor
    }

    pub fn acknowledge_correction(
        &mut self,
        id: ReadingId,
        is_delete: bool,
        floor_before: State,
        was_found: bool,
    ) {
        if self.may_have_expired(id) {
            return;
        }
        let reading = &mut self.readings[id];
        let reached = match floor_before {
            _ if !was_found && !reading.is_delete_begun => {
                Promise::Survives.fail(format!("a correction did not find {id}: {reading:?}"))
            }
            State::Stored(value) if was_found && !is_delete => {
                reading.increments_acknowledged += 1;
                State::Stored(reading.increments_acknowledged.max(value + 1))
            }
            State::Deleted if was_found => Promise::CorrectionsHold
                .fail(format!("a correction found the deleted {id}: {reading:?}")),
            _ => State::Deleted,
        };
        reading.floor = reading.floor.max(reached);
    }

    pub fn floors(&self) -> Vec<State> {
        self.readings.iter().map(|reading| reading.floor).collect()
    }

    /// Checks the `rows` that a read of one device, or of all, has returned. `floors` are those at
    /// its start, or none for a read from secondaries, which may lag.
    pub fn check_read(&mut self, device: Option<i32>, floors: &[State], rows: &[(ReadingId, i64)]) {
        let mut values = BTreeMap::new();
        for &(id, value) in rows {
            if values.insert(id, value).is_some() {
                Promise::CountsOnce.fail(format!("a read returned {id} twice"));
            }
        }
        for (id, reading) in self.readings.iter_mut().enumerate() {
            if device.is_some_and(|device| device != reading.device) {
                continue;
            } else if reading.millis < self.expires_before {
                values.remove(&id);
                continue;
            }
            let floor = floors.get(id).copied().unwrap_or_default();
            let seen = match values.remove(&id) {
                Some(value) => State::Stored(value),
                None if floor > State::Absent && reading.is_delete_begun => State::Deleted,
                None => State::Absent,
            };
            let broken = match seen {
                State::Absent if floor > seen => Promise::Survives,
                State::Stored(_) if reading.writes == 0 => Promise::CountsOnce,
                State::Stored(value) if floor > seen || value > reading.increments_begun => {
                    Promise::CorrectionsHold
                }
                _ => {
                    reading.floor = reading.floor.max(seen);
                    continue;
                }
            };
            broken.fail(format!("a read found {id} {seen:?}, after {floor:?}: {reading:?}"));
        }
        if !values.is_empty() {
            Promise::CountsOnce.fail(format!("a read returned unasked readings: {values:?}"));
        }
    }
}
