//! What clients asked and were told, and when, on one clock.

use std::ops::Range;
use std::time::Duration;

/// A reading's identity. Each has one writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub device: u32,
    /// Its time, in steps.
    pub slot: u32,
}

/// A reading's value. A correction has a higher one, and a retry the same.
pub type Version = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// For a Kafka message, its offset has been committed.
    Acknowledged,
    NotWritten,
    /// It may take effect at any later time, or never.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Door {
    Node(usize),
    Kafka,
}

/// One attempt.
#[derive(Clone, Debug)]
pub struct Write {
    pub began: Duration,
    pub ended: Duration,
    pub door: Door,
    pub keys: Vec<Key>,
    pub version: Version,
    pub outcome: Outcome,
}

/// A read from primaries that succeeded.
#[derive(Clone, Debug)]
pub struct Read {
    pub began: Duration,
    pub ended: Duration,
    pub node: usize,
    pub devices: Vec<u32>,
    pub slots: Range<u32>,
    pub rows: Vec<(Key, Version)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EditKind {
    Merge,
    Update,
    Delete,
}

/// One attempt to append a number to the list, or to delete the document with that `_id`.
#[derive(Clone, Debug)]
pub struct Edit {
    pub began: Duration,
    pub node: usize,
    pub kind: EditKind,
    pub number: u32,
    pub outcome: Outcome,
}

/// Everything that some members hold once the cluster is at rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    pub whose: String,
    /// In order.
    pub rows: Vec<(Key, Version)>,
    /// From the summaries: each device, in order, with its count and the sum of its versions.
    pub totals: Vec<(u32, u64, u64)>,
    /// What `status` counts.
    pub tally: u64,
}

#[derive(Default)]
pub struct History {
    pub writes: Vec<Write>,
    pub reads: Vec<Read>,
    pub edits: Vec<Edit>,
    /// The numbers that the list has in the end, and the `_id`s of the documents that are left.
    pub numbers_left: Vec<u32>,
    /// Failures that no fault excuses.
    pub errors: Vec<String>,
    pub faults: Vec<(Duration, String)>,
    /// The first is the primaries'.
    pub contents: Vec<Contents>,
}

impl History {
    pub fn summary(&self) -> String {
        let count = |outcome| self.writes.iter().filter(|it| it.outcome == outcome).count();
        format!(
            "{} writes acknowledged ({} through Kafka), {} not written, {} unknown; {} reads; {} \
             readings; {} edits acknowledged",
            count(Outcome::Acknowledged),
            self.writes.iter().filter(|it| it.door == Door::Kafka).count(),
            count(Outcome::NotWritten),
            count(Outcome::Unknown),
            self.reads.len(),
            self.contents.first().map_or(0, |it| it.rows.len()),
            self.edits.iter().filter(|it| it.outcome == Outcome::Acknowledged).count(),
        )
    }

    /// An event a line, in the order they began.
    pub fn lines(&self) -> String {
        let writes = self.writes.iter().map(|it| (it.began, format!("{it:?}\n")));
        let reads = self.reads.iter().map(|it| (it.began, format!("{it:?}\n")));
        let faults = self.faults.iter().map(|(at, what)| (*at, format!("At {at:?}: {what}\n")));
        let edits = self.edits.iter().map(|it| (it.began, format!("{it:?}\n")));
        let mut events: Vec<_> = writes.chain(reads).chain(edits).chain(faults).collect();
        events.sort();
        events.into_iter().map(|event| event.1).collect()
    }
}
