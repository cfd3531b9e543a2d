//! Why raw readings were read, in words for explain.

use std::fmt::Display;

use super::Scan;
use super::entry::Entry;
use crate::accumulator::Reads;
use crate::expression::Expr;
use crate::stage::Group;

pub(super) const RAGGED: &str = "the time range starts or ends inside a 5-minute bucket";
pub(super) const NO_GROUP: &str = "the pipeline needs the readings themselves; summaries serve a $group straight after the $match";
pub(super) const FOREIGN_ORDER: &str =
    "the $group follows a $sort by something other than the device and the time";

/// What kept a summary from answering for all its readings.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Selection,
    Key,
    Accumulator(usize),
}

pub(super) fn odd_values(field: impl Display) -> String {
    format!("in some buckets {field} holds text, arrays, documents or decimals that vary")
}

impl Scan<'_> {
    pub(super) fn note_obstacle(&self, obstacle: Obstacle, entry: &Entry<'_>, group: &Group) {
        self.context.meter.note_raw(|| match obstacle {
            Obstacle::Selection if !self.readings.time.covers(entry.time()) => RAGGED.into(),
            Obstacle::Selection => "in some buckets the $match may pass only some readings".into(),
            Obstacle::Key => "the group's _id may change within a 5-minute bucket".into(),
            Obstacle::Accumulator(index) => {
                let accumulator = &group.accumulators[index];
                let name = &accumulator.field;
                match (accumulator.reads(), &accumulator.argument) {
                    (Reads::Sequence | Reads::Values, _) => {
                        format!("{name:?} needs every value, which summaries do not keep")
                    }
                    (_, Expr::Field(path)) => odd_values(path.as_str()),
                    (_, argument) if argument.computes() => {
                        format!("{name:?} is computed from each reading")
                    }
                    _ => format!("{name:?} takes whole documents, which summaries do not keep"),
                }
            }
        });
    }
}
