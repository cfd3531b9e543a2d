//! The checker on small histories, one for each breach and for each thing that only looks like one.

use std::time::Duration;

use super::checker::{Breach, check, totals_of};
use super::history::Outcome::{Acknowledged, NotWritten, Unknown};
use super::history::{Contents, Door, Edit, EditKind, History, Key, Outcome, Read, Version, Write};

const KEY: Key = Key { device: 0, slot: 0 };

/// The steps of one reading's life, none overlapping another.
enum Step {
    Sent(Version, Outcome),
    Produced(Version, Outcome),
    Saw(&'static [Version]),
}
use Step::{Produced, Saw, Sent};

fn history(steps: &[Step], last: &[Version]) -> History {
    let rows = |versions: &[Version]| versions.iter().map(|&it| (KEY, it)).collect::<Vec<_>>();
    let mut history = History::default();
    for (at, step) in (1..).zip(steps) {
        let (began, ended) = (Duration::from_secs(2 * at), Duration::from_secs(2 * at + 1));
        let write = |door, version, outcome| Write {
            began,
            ended,
            door,
            keys: vec![KEY],
            version,
            outcome,
        };
        match *step {
            Sent(version, outcome) => history.writes.push(write(Door::Node(0), version, outcome)),
            Produced(version, outcome) => history.writes.push(write(Door::Kafka, version, outcome)),
            Saw(seen) => {
                let (devices, rows) = (vec![0], rows(seen));
                history.reads.push(Read { began, ended, node: 0, devices, slots: 0..1, rows });
            }
        }
    }
    let (rows, tally) = (rows(last), last.len() as u64);
    history.contents =
        vec![Contents { whose: "all".into(), totals: totals_of(&rows), rows, tally }];
    history
}

#[track_caller]
fn assert_finds(history: &History, breaches: &[Breach]) {
    assert_eq!(check(history).into_keys().collect::<Vec<_>>(), breaches);
}

#[test]
fn each_breach_is_found() {
    let done = |version| Sent(version, Acknowledged);
    assert_finds(&history(&[done(1)], &[]), &[Breach::Lost]);
    assert_finds(&history(&[Sent(1, Unknown), Saw(&[1])], &[]), &[Breach::Lost]);
    assert_finds(&history(&[Produced(1, Acknowledged)], &[]), &[Breach::Lost]);
    assert_finds(&history(&[done(1), done(2)], &[1]), &[Breach::Undone]);
    assert_finds(&history(&[Sent(1, Unknown), Saw(&[1]), done(2)], &[1]), &[Breach::Undone]);
    let corrected = [Produced(1, Unknown), Produced(2, Acknowledged)];
    assert_finds(&history(&corrected, &[1]), &[Breach::Undone]);
    // The last read then contradicts the stale one, and is blamed too.
    let stale = [Breach::Undone, Breach::Stale];
    assert_finds(&history(&[done(1), Saw(&[])], &[1]), &stale);
    assert_finds(&history(&[done(1), done(2), Saw(&[1])], &[2]), &stale);
    let back = [done(1), Sent(2, Unknown), Saw(&[2]), Saw(&[1])];
    assert_finds(&history(&back, &[2]), &stale);
    assert_finds(&history(&[done(1), Saw(&[1, 1])], &[1]), &[Breach::CountedWrongly]);
    assert_finds(&history(&[Sent(1, NotWritten)], &[1]), &[Breach::RefusedYetPresent]);
    assert_finds(&history(&[Sent(1, Unknown)], &[2]), &[Breach::NeverSent]);

    let mut miscounted = history(&[done(1)], &[1]);
    miscounted.contents[0].totals[0].1 = 2;
    assert_finds(&miscounted, &[Breach::CountedWrongly]);
    let mut diverged = history(&[done(1)], &[1]);
    diverged.contents.extend(history(&[], &[2]).contents);
    assert_finds(&diverged, &[Breach::ReplicasDiffer]);
}

#[test]
fn a_write_in_doubt_may_land_late_or_never_and_uncommitted_messages_may_repeat() {
    assert_finds(&history(&[Sent(1, Unknown)], &[]), &[]);
    assert_finds(&history(&[Sent(1, Unknown), Sent(2, Acknowledged), Saw(&[2])], &[1]), &[]);
    assert_finds(&history(&[Sent(1, NotWritten), Sent(1, Acknowledged)], &[1]), &[]);
    let repeated = [Produced(1, Unknown), Produced(2, Unknown), Saw(&[2]), Saw(&[1])];
    assert_finds(&history(&repeated, &[2]), &[]);
}

#[test]
fn an_edit_takes_effect_as_its_outcome_says() {
    for (kind, outcome, times, breaches) in [
        (EditKind::Merge, Acknowledged, 1, &[][..]),
        (EditKind::Update, Acknowledged, 0, &[Breach::Lost]),
        (EditKind::Merge, Unknown, 0, &[]),
        (EditKind::Merge, Unknown, 2, &[Breach::CountedWrongly]),
        (EditKind::Update, NotWritten, 1, &[Breach::RefusedYetPresent]),
        (EditKind::Delete, Acknowledged, 0, &[]),
        (EditKind::Delete, Acknowledged, 1, &[Breach::Undone]),
        (EditKind::Delete, NotWritten, 0, &[Breach::RefusedYetPresent]),
    ] {
        let edits = vec![Edit { began: Duration::ZERO, node: 0, kind, number: 7, outcome }];
        let history = History { edits, numbers_left: vec![7; times], ..history(&[], &[]) };
        assert_finds(&history, breaches);
    }
}
