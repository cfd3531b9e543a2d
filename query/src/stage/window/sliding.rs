//! Two ways to follow a window whose ends only move forward.

use std::ops::Range;

use bson::Bson;

use super::Aggregate;
use crate::error::Result;

/// Joins the values of a window's rows in amortised O(1), and never takes one back out. So a huge
/// value, an infinity or a NaN leaves no trace once the window has passed it.
///
/// The window is cut in two. For each row before the cut it keeps the join from there to the cut,
/// and for the rows after it one running join. When the start passes the cut, it cuts afresh at
/// the end.
pub(super) fn joined<T: Copy + Default>(
    of_row: impl Fn(usize) -> T,
    join: impl Fn(T, T) -> T,
) -> impl FnMut(Range<usize>) -> T {
    let (mut before, mut after) = (Vec::new(), T::default());
    let (mut cut, mut end) = (0, 0);
    move |rows| {
        if rows.start > cut {
            before.clear();
            for row in rows.clone().rev() {
                before.push(join(of_row(row), before.last().copied().unwrap_or_default()));
            }
            (after, cut, end) = (T::default(), rows.end, rows.end);
        }
        after = (end..rows.end).map(&of_row).fold(after, &join);
        end = rows.end;
        before.truncate(cut - rows.start);
        before.last().map_or(after, |&before| join(before, after))
    }
}

/// Follows a window with a function that is given the rows that leave it and those that enter.
pub(super) fn incremental<'a>(
    mut update: impl FnMut(Range<usize>, Range<usize>) -> Result<Bson> + 'a,
) -> Aggregate<'a> {
    let mut window = 0..0;
    Box::new(move |rows| {
        let old = std::mem::replace(&mut window, rows.clone());
        update(old.start..rows.start.min(old.end), old.end.max(rows.start)..rows.end)
    })
}
