//! Runs of one device's readings. All times are milliseconds.

use std::ops::Range;

use bson::{Bson, Document};
use sonde_model::{MAX_TIME, MILLI_NANOS};

use super::rule::Condition;

/// After every reading.
pub(super) const END: i64 = MAX_TIME / MILLI_NANOS + 1;

/// Consecutive readings that match, or the silence between two readings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// The reading before it, if that is known.
    pub before: Option<i64>,
    pub since: i64,
    /// The latest time that is known to belong to it.
    pub last: i64,
    /// The reading that ended it.
    pub until: Option<i64>,
}

impl Run {
    pub fn silence(since: i64, until: Option<i64>, condition: &Condition) -> Self {
        Self {
            before: Some(since),
            since,
            last: until.map_or(since + condition.millis, |it| it - 1),
            until,
        }
    }

    /// Whether a change to the readings in `range` could have changed it.
    pub fn depends_on(&self, range: &Range<i64>) -> bool {
        self.until.is_none_or(|it| it >= range.start) && self.before.is_none_or(|it| it < range.end)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.since <= other.last && other.since <= self.last
    }

    /// Whether it is an episode. Only an open silence depends on `now`.
    pub fn has_fired(&self, condition: &Condition, now: i64) -> bool {
        match condition.is_silence() {
            true => self.until.unwrap_or(now) - self.since > condition.millis,
            false => self.last - self.since >= condition.millis,
        }
    }
}

/// What a scan has read of one device: a range, and enough on each side to complete the runs in it.
#[derive(Clone, Debug)]
pub(super) struct Timeline {
    pub first: i64,
    pub last: i64,
    first_matches: bool,
    /// The neighbours of which one matches and the other does not, or that have a silence between them.
    pairs: Vec<[i64; 2]>,
}

impl Timeline {
    pub fn parse(output: &Document) -> Option<Self> {
        let times =
            output.get_array("pairs").ok()?.iter().map(Bson::as_i64).collect::<Option<Vec<_>>>()?;
        Some(Self {
            first: output.get_i64("first").ok()?,
            last: output.get_i64("last").ok()?,
            first_matches: output.get_bool("matches").ok()?,
            pairs: times.as_chunks().0.to_vec(),
        })
    }

    /// Puts back the start of a recorded run, whose first readings have expired.
    pub fn after_expired(known: Option<Self>, run: &Run, condition: &Condition) -> Self {
        let last = if condition.is_silence() { run.since } else { run.last };
        let mut timeline = Self { first: run.since, last, first_matches: true, pairs: Vec::new() };
        if let Some(known) = known {
            let is_broken = condition.is_silence() || !known.first_matches;
            timeline.pairs.extend(is_broken.then_some([last.min(known.first), known.first]));
            timeline.pairs.extend(known.pairs);
            timeline.last = known.last;
        }
        timeline
    }

    pub fn changes_within(&self, range: &Range<i64>) -> usize {
        self.pairs.iter().filter(|pair| range.contains(&pair[1])).count()
    }

    /// No run begins or ends after this, as far as it reaches.
    pub fn steady_since(&self) -> i64 {
        self.pairs.last().map_or(self.first, |pair| pair[1])
    }

    /// In order. Those at its two ends may be incomplete, unless they depend on the range that was read.
    pub fn runs(&self, condition: &Condition) -> Vec<Run> {
        if condition.is_silence() {
            let gaps = self.pairs.iter().map(|&[since, until]| (since, Some(until)));
            return gaps
                .chain([(self.last, None)])
                .map(|(since, until)| Run::silence(since, until, condition))
                .collect();
        }
        let open = |before, since| Run { before, since, last: self.last, until: None };
        let (mut runs, mut current) =
            (Vec::new(), self.first_matches.then(|| open(None, self.first)));
        for &[earlier, later] in &self.pairs {
            match current.take() {
                Some(run) => runs.push(Run { last: earlier, until: Some(later), ..run }),
                None => current = Some(open(Some(earlier), later)),
            }
        }
        runs.extend(current);
        runs
    }
}

/// The times that a scan of a range has settled: the range, and the runs that depend on it.
pub(super) struct Scope {
    range: Range<i64>,
    pub first: i64,
    pub last: i64,
}

impl Scope {
    pub fn new(range: &Range<i64>, runs: &[Run]) -> Self {
        let mut scope = Self { range: range.clone(), first: range.start, last: range.end - 1 };
        for run in runs.iter().filter(|run| run.depends_on(range)) {
            scope.first = scope.first.min(run.since);
            scope.last = scope.last.max(if run.until.is_some() { run.last } else { END - 1 });
        }
        scope
    }

    /// Whether a recorded run is to be compared with those that were found.
    pub fn covers(&self, recorded: &Run) -> bool {
        recorded.since <= self.last
            && (recorded.until.is_none_or(|it| it >= self.range.start)
                || recorded.last >= self.first)
    }

    /// The range to scan instead, if this one shows only a part of some run. A recorded one then depends
    /// on changes that are still to come, and its id might go to the wrong part.
    pub fn widened<'a>(
        &self,
        runs: &'a [Run],
        recorded: impl Iterator<Item = &'a Run>,
    ) -> Option<Range<i64>> {
        // These share a millisecond with a run that depends on the range.
        let tied = runs.iter().filter(|run| {
            !run.depends_on(&self.range) && run.since <= self.last && run.last >= self.first
        });
        let partial =
            recorded.filter(|run| run.since < self.first || run.last.min(END - 1) > self.last);
        let join = |range: Range<i64>, run: &Run| {
            range.start.min(run.since)..range.end.max(run.last + 1).min(END)
        };
        Some(tied.chain(partial).fold(self.range.clone(), join))
            .filter(|wider| *wider != self.range)
    }
}
