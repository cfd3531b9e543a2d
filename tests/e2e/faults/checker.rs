//! Judges a history, and knows nothing of how it was made.
//!
//! Each reading is a register. A read may return a value only if some attempt to write it was not
//! refused, had begun by the end of the read, and was not replaced before the read began. It was
//! replaced if, wholly after it, another value was acknowledged or read. An attempt whose outcome is
//! unknown can land at any time, so it has no end until it is seen.
//!
//! Kafka messages are ordered by their partition instead: once an offset is committed, nothing
//! earlier may show. Above that offset, a new consumer repeats messages.
//!
//! An edit of the plain collection takes effect once if it was acknowledged, never if it was
//! refused, and at most once otherwise.

use std::collections::BTreeMap;
use std::time::Duration;

use super::history::{Contents, Door, Edit, EditKind, History, Key, Outcome, Read, Version, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    /// In the end, an acknowledged reading, update or merge is missing.
    Lost,
    /// In the end, a reading has a value that was replaced, or a deleted document is back.
    Undone,
    /// A primary read missed something that came before it.
    Stale,
    CountedWrongly,
    RefusedYetPresent,
    NeverSent,
    ReplicasDiffer,
    UnexpectedError,
}

/// Each kind of breach that was found, with its cases.
pub type Verdict = BTreeMap<Breach, Vec<String>>;

pub fn check(history: &History) -> Verdict {
    let mut verdict = Verdict::new();
    let mut report = |breach, case| verdict.entry(breach).or_default().push(case);
    history.errors.iter().for_each(|error| report(Breach::UnexpectedError, error.clone()));

    let mut registers = BTreeMap::<Key, Register>::new();
    for write in &history.writes {
        write.keys.iter().for_each(|&key| registers.entry(key).or_default().writes.push(write));
    }
    let primaries = &history.contents[0];
    let last = last_read(primaries, registers.keys());
    for read in history.reads.iter().chain([&last]) {
        let mut rows = BTreeMap::new();
        for &(key, version) in &read.rows {
            registers.entry(key).or_default();
            if rows.insert(key, version).is_some() {
                report(Breach::CountedWrongly, format!("{key:?} is twice in {}", name(read)));
            }
        }
        for &device in &read.devices {
            let covered =
                Key { device, slot: read.slots.start }..Key { device, slot: read.slots.end };
            for (key, register) in registers.range_mut(covered) {
                register.reads.push((read, rows.remove(key)));
            }
        }
        for key in rows.keys() {
            report(Breach::NeverSent, format!("{key:?} was not asked for by {}", name(read)));
        }
    }
    for (key, register) in &registers {
        for &(read, seen) in &register.reads {
            if let Some(breach) = register.judge(read, seen) {
                let writes: Vec<_> = register.writes.iter().map(|it| describe(it)).collect();
                report(breach, format!("{key:?} is {seen:?} in {}; {writes:#?}", name(read)));
            }
        }
    }

    let mut left = BTreeMap::<u32, usize>::new();
    history.numbers_left.iter().for_each(|&number| *left.entry(number).or_default() += 1);
    for edit in &history.edits {
        let times = left.get(&edit.number).copied().unwrap_or(0);
        if let Some(breach) = judge_edit(edit, times) {
            let Edit { began, node, kind, number, outcome } = edit;
            let case = format!("{kind:?} {number} through node {node} at {began:?}: {outcome:?}");
            report(breach, format!("{case}, and left {times} times"));
        }
    }

    for contents in &history.contents {
        let Contents { whose, rows, totals, tally } = contents;
        if *totals != totals_of(rows) || *tally != rows.len() as u64 {
            let case = format!("{whose}: {tally} and {totals:?}, for {:?}", totals_of(rows));
            report(Breach::CountedWrongly, case);
        }
        if *rows != primaries.rows {
            let first = rows.iter().zip(&primaries.rows).find(|(own, other)| own != other);
            let counts = (rows.len(), primaries.rows.len());
            report(Breach::ReplicasDiffer, format!("{whose}: {counts:?} rows, first {first:?}"));
        }
    }
    verdict
}

/// `times` is how often its number is left in the end.
fn judge_edit(edit: &Edit, times: usize) -> Option<Breach> {
    let is_delete = edit.kind == EditKind::Delete;
    let took_effect = (times == 0) == is_delete;
    match edit.outcome {
        _ if times > 1 => Some(Breach::CountedWrongly),
        Outcome::Acknowledged if !took_effect && is_delete => Some(Breach::Undone),
        Outcome::Acknowledged if !took_effect => Some(Breach::Lost),
        Outcome::NotWritten if took_effect => Some(Breach::RefusedYetPresent),
        _ => None,
    }
}

#[derive(Default)]
struct Register<'a> {
    writes: Vec<&'a Write>,
    reads: Vec<(&'a Read, Option<Version>)>,
}

impl Register<'_> {
    fn judge(&self, read: &Read, seen: Option<Version>) -> Option<Breach> {
        let sent =
            self.writes.iter().filter(|it| Some(it.version) == seen && it.began < read.ended);
        let sources: Vec<_> = sent.clone().filter(|it| it.outcome != Outcome::NotWritten).collect();
        if seen.is_some() && sources.is_empty() {
            return Some(if sent.count() == 0 {
                Breach::NeverSent
            } else {
                Breach::RefusedYetPresent
            });
        }
        let acknowledged = self.writes.iter().filter(|it| it.outcome == Outcome::Acknowledged);
        let mut earlier = acknowledged.filter(|it| it.ended < read.began);
        let is_replaced = match sources.first() {
            Some(source) if source.door == Door::Kafka => earlier.any(|it| Some(it.version) > seen),
            _ => {
                let ends = sources.iter().map(|source| self.end_of(source, sources.len()));
                let end = ends.max().unwrap_or_default();
                let mut reads = self.reads.iter().filter(|it| it.0.ended < read.began);
                earlier.any(|it| it.began >= end && Some(it.version) != seen)
                    || reads.any(|&(other, value)| other.began >= end && value != seen)
            }
        };
        is_replaced.then_some(match seen {
            _ if read.began < AT_REST => Breach::Stale,
            None => Breach::Lost,
            Some(_) => Breach::Undone,
        })
    }

    /// When an attempt had surely taken effect, given how many carried the same value.
    fn end_of(&self, write: &Write, attempts: usize) -> Duration {
        let sightings = self.reads.iter().filter(|it| attempts == 1 && it.1 == Some(write.version));
        let acknowledged = (write.outcome == Outcome::Acknowledged).then_some(write.ended);
        sightings.map(|it| it.0.ended).chain(acknowledged).min().unwrap_or(Duration::MAX)
    }
}

/// Later than anything else in a history.
const AT_REST: Duration = Duration::from_secs(u64::MAX);

fn last_read<'a>(contents: &Contents, written: impl Iterator<Item = &'a Key>) -> Read {
    let mut devices: Vec<_> = written.map(|key| key.device).collect();
    devices.dedup();
    let rows = contents.rows.clone();
    Read { began: AT_REST, ended: AT_REST, node: 0, devices, slots: 0..u32::MAX, rows }
}

pub fn totals_of(rows: &[(Key, Version)]) -> Vec<(u32, u64, u64)> {
    let total = |rows: &[(Key, Version)]| {
        (rows[0].0.device, rows.len() as u64, rows.iter().map(|row| u64::from(row.1)).sum())
    };
    rows.chunk_by(|one, next| one.0.device == next.0.device).map(total).collect()
}

fn name(read: &Read) -> String {
    match read.began {
        AT_REST => "the last read".into(),
        began => format!("a read through node {} from {began:?} to {:?}", read.node, read.ended),
    }
}

fn describe(Write { began, ended, door, version, outcome, .. }: &Write) -> String {
    format!("{version} through {door:?} from {began:?} to {ended:?}: {outcome:?}")
}
