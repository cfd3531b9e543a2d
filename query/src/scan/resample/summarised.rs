//! A series' part, from a summary. Throughout, `None` means that the summary cannot tell.

use sonde_model::Kind;

use crate::expression::Expr;
use crate::scan::prune;
use crate::scan::summary_view::{self, SummaryView};
use crate::stage::resample::{Input, Method, Part, Sample, Series};
use crate::value::{FieldPath, Scalar, millis};

/// `Some(None)` if no reading has a value of the series. Without `needs_totals`, only the part's first
/// and last value are right.
pub(super) fn part(
    series: &Series,
    entry: &SummaryView<'_>,
    max_gap: i64,
    needs_totals: bool,
) -> Option<Option<Part>> {
    let whole = [entry.time().first, entry.time().last].map(millis);
    let constant = |value: Scalar| {
        let [first, last] = whole.map(|millis| Sample { millis, value: value.clone() });
        Values { first, last, count: entry.readings(), is_constant: true }
    };
    let (values, path) = match &series.input {
        Input::Matches(filter) => {
            (Some(constant(Scalar::double(prune::evaluate(filter, entry)?.into()))), None)
        }
        Input::Number(expr) | Input::Value(expr) | Input::Equals(expr, _) => match expr {
            Expr::Field(path) => (values(&series.input, path, entry, whole)?, Some(path)),
            _ => (series.input.admit(entry.constant(expr)?.as_ref()).map(constant), None),
        },
    };
    let Some(Values { first, last, count, is_constant }) = values else { return Some(None) };
    let (value, held) = (first.number(), last.millis - first.millis);
    let mut part = Part { first, last, has_pair: count > 1, held, ..Part::default() };
    if !needs_totals || count == 1 {
        return Some(Some(part));
    }
    let stored = path
        .and_then(|path| entry.series(path))
        .filter(|it| it.last_millis - it.first_millis == held);
    let longest_gap = stored.map_or(held, |it| it.longest_gap);
    let stored = stored.filter(|_| matches!(series.input, Input::Number(_)));
    match (series.method, stored) {
        (Method::Mean | Method::Duration, _) if longest_gap > max_gap => return None,
        (Method::Gaps(longest), _) if longest_gap > longest => return None,
        (Method::Mean, Some(stored)) => part.area = stored.area,
        (Method::Increase | Method::Resets, Some(stored)) => {
            part.resets = stored.resets;
            part.increase = stored.increase.unwrap_or_else(|| part.last.number() - value);
        }
        _ if is_constant && value.is_finite() => part.area = value * held as f64,
        _ => return None,
    }
    Some(Some(part))
}

/// What a summary's columns tell of a series' values.
struct Values {
    first: Sample,
    last: Sample,
    count: u32,
    is_constant: bool,
}

/// `whole` has the times of the summary's first and last reading.
fn values(
    input: &Input,
    path: &FieldPath,
    entry: &SummaryView<'_>,
    whole: [i64; 2],
) -> Option<Option<Values>> {
    // Each end's value, and how many readings lie beyond it.
    let mut ends: [Option<(u32, Scalar)>; 2] = [None, None];
    let (mut count, mut columns, mut is_constant, mut are_numbers) = (0, 0, true, true);
    let visit = |part: summary_view::Part<'_>| {
        let may_be_number =
            part.kind.is_number() || matches!(part.kind, Kind::Other | Kind::Device(_));
        if part.kind == Kind::Null || (matches!(input, Input::Number(_)) && !may_be_number) {
            return Some(());
        }
        let summary = &part.summary;
        let [first, last] = part.ends().map(|end| Some(input.admit(Some(&end?))));
        let (Some(first), Some(last)) = (first?, last?) else {
            return Some(());
        };
        for (end, own) in ends.iter_mut().zip([(summary.before, first), (summary.after, last)]) {
            if end.as_ref().is_none_or(|known| own.0 < known.0) {
                *end = Some(own);
            }
        }
        (count, columns) = (count + summary.count, columns + 1);
        is_constant &= summary.is_constant();
        are_numbers &= part.kind.is_number();
        Some(())
    };
    entry.parts(path, visit)?;
    let [Some((before, first)), Some((after, last))] = ends else { return Some(None) };
    let times = match entry.series(path).filter(|_| are_numbers) {
        Some(series) => [series.first_millis, series.last_millis],
        // A stored series leaves out decimals, so it must not stand for these values.
        None if matches!(input, Input::Number(_)) && !are_numbers && columns > 1 => return None,
        None if before == 0 && after == 0 => whole,
        None => return None,
    };
    let [first, last] =
        [(times[0], first), (times[1], last)].map(|(millis, value)| Sample { millis, value });
    Some(Some(Values { first, last, count, is_constant: is_constant && columns == 1 }))
}
