//! One input of a scan, which gives its segments in order.

use sonde_model::{DeviceSet, OnConflict, TimeRange};

use crate::directory::{Run, Visibility};
use crate::error::Result;
use crate::head::HeadRun;
use crate::segment::{Segment, SummarySegment};
use crate::store::keys::Table;
use crate::store::{RangeIterator, View};

pub(crate) enum Source<'a> {
    Stored(StoredRun<'a>),
    Head(HeadRun<'a>),
    /// A summary segment in a head, until it has been taken.
    Expired {
        segment: Option<&'a SummarySegment>,
        visible: Visibility,
    },
}

pub(crate) struct StoredRun<'a> {
    view: &'a View<'a>,
    run: Run,
    visible: Visibility,
    /// The position of the segment after the current one.
    next: usize,
    /// Made once a scan wants two segments in a row.
    indexes: Option<RangeIterator<'a>>,
}

impl<'a> StoredRun<'a> {
    /// Opens the next segment that may have any of `devices` within `time`.
    pub fn advance(&mut self, devices: &DeviceSet, time: TimeRange) -> Result<Option<Segment<'a>>> {
        let Self { view, run, visible, next, indexes } = self;
        let may_match = |&at: &usize| {
            time.overlaps(run.segments[at].time)
                && run.may_have(at, devices)
                && visible.touches(run.devices(at), run.segments[at].time)
        };
        let Some(at) = (*next..run.segments.len()).find(may_match) else { return Ok(None) };
        if std::mem::replace(next, at + 1) != at || at == 0 {
            return run.open_segment(view, at).map(Some);
        }
        let ordinal = run.segments[at].ordinal;
        let key = |ordinal| run.key.segment(Table::Index, ordinal);
        let indexes = indexes.get_or_insert_with(|| view.segments((key(ordinal), key(u32::MAX))));
        // The iterator also fails at a damaged neighbour that it only passes over.
        let segment = Segment::open_next(view, run.key, ordinal, indexes);
        segment.or_else(|_| run.open_segment(view, at)).map(Some)
    }
}

impl<'a> Source<'a> {
    pub fn stored(view: &'a View<'a>, visible: Visibility, run: Run) -> Self {
        Self::Stored(StoredRun { view, run, visible, next: 0, indexes: None })
    }

    /// What is visible, unless all of the current segment is.
    pub(super) fn filter(&self) -> Option<&Visibility> {
        match self {
            Self::Stored(StoredRun { run, visible, next, .. }) => Some(visible)
                .filter(|it| !it.covers(run.devices(next - 1), run.segments[next - 1].time)),
            Self::Expired { visible, .. } => Some(visible),
            Self::Head(_) => None,
        }
    }

    /// Whether the current segment is known to share no device with its neighbours.
    pub(super) fn has_whole_devices(&self) -> bool {
        let Self::Stored(StoredRun { run, next, .. }) = self else { return false };
        let continues = |at: usize| {
            (1..run.segments.len()).contains(&at) && run.devices(at - 1).1 == run.devices(at).0
        };
        !continues(next - 1) && !continues(*next)
    }

    /// The rule that deduplicates its readings. `None` if they have expired.
    pub(super) fn rule(&self) -> Option<OnConflict> {
        match self {
            Self::Stored(StoredRun { run, .. }) => (!run.is_expired).then_some(run.rule),
            Self::Head(head) => Some(head.buffer.rule),
            Self::Expired { .. } => None,
        }
    }
}
