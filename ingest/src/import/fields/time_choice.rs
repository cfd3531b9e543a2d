//! Chooses the time field, on the evidence of the first rows' values and then of the names.
//!
//! A name alone misleads: a LoRaWAN uplink's `timestamp` counts a radio's microseconds, and a
//! gateway with no GPS sends a `time` of 0001-01-01. So the candidates are the fields that hold
//! real times. Among them a name decides, and names that are equally good are left to the user.
//! A date that never changes for a device, such as that of its last boot, comes last.

use bson::Bson;
use jiff::tz::{Offset, TimeZone};

use super::Fields;
use super::calendar::{self, is_date};
use crate::dates::{self, WrittenTime};
use crate::names::{self, DAY_NAMES, RECEIPT_NAMES, TIME_NAMES};
use crate::time::{self, DAY_SECONDS as DAY, LIKELY_SECONDS, SECOND_NANOS};

/// How well a name fits a reading's time. The earlier is the better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum NameRank {
    /// In this rank of [`TIME_NAMES`].
    Usual(usize),
    /// `received_at`, `sample_time`.
    Related,
    Other,
    /// A gateway's clock, whatever it is called.
    Radio,
}

impl NameRank {
    /// The last that leaves little doubt.
    const SURE: Self = Self::Usual(1);

    fn of(path: &str) -> Self {
        let rank = |name: &str| TIME_NAMES.iter().position(|rank| names::is_among(name, &[rank]));
        match rank(path).or_else(|| rank(names::undecorated(path)).map(|rank| rank.max(1))) {
            _ if names::is_radio_metadata(path) => Self::Radio,
            Some(rank) => Self::Usual(rank),
            None if names::mentions_time(path) || names::is_among(path, &[RECEIPT_NAMES]) => {
                Self::Related
            }
            None => Self::Other,
        }
    }
}

/// The values that tell the rows' series apart: their devices, and in a narrow table their metrics.
pub(super) struct Series<'f>(pub Vec<&'f [Bson]>);

impl Series<'_> {
    /// Whether a field has one value for each series, over enough rows to show it.
    fn is_constant(&self, values: &[Bson]) -> bool {
        const ENOUGH_REPEATS: usize = 10;
        // The values of a field that some rows lack cannot be matched with their rows.
        let labels: Vec<_> = self.0.iter().filter(|it| it.len() == values.len()).collect();
        let mut firsts = foldhash::HashMap::default();
        let never_changes = values.iter().enumerate().all(|(row, value)| {
            let series: Vec<_> = labels.iter().map(|it| sonde_model::key::of(&it[row])).collect();
            *firsts.entry(series).or_insert(value) == value
        });
        never_changes && values.len() - firsts.len() >= firsts.len().clamp(1, ENOUGH_REPEATS)
    }
}

/// A field that may be the time.
struct Candidate<'f> {
    path: &'f str,
    name: NameRank,
    values: &'f [Bson],
    /// The values that can be real times, in seconds since 1970.
    seconds: Vec<i64>,
    is_numeric: bool,
    /// Whether its dates have no time of day.
    is_bare_date: bool,
}

impl<'f> Candidate<'f> {
    fn new((path, values): (&'f str, &'f [Bson])) -> Option<Self> {
        let name = NameRank::of(path);
        let has_dates = values.iter().take(8).any(is_date);
        // A serial number may look like a time since 1970, so a number needs a name too, if its
        // column has one.
        let is_named =
            name <= NameRank::Related || is_unnamed(path) || is_time_called_t(path, values);
        let is_dated = || 4 * values.iter().filter(|it| is_date(it)).count() >= 3 * values.len();
        (is_named || has_dates && is_dated()).then(|| Self {
            path,
            name,
            values,
            seconds: values.iter().filter_map(real_second).collect(),
            is_numeric: !values.iter().any(is_date),
            is_bare_date: has_dates
                && values
                    .iter()
                    .all(|it| !is_date(it) || it.as_str().is_some_and(dates::is_bare_date)),
        })
    }

    fn depth(&self) -> usize {
        self.path.matches('.').count()
    }

    fn varies(&self) -> bool {
        self.values.iter().any(|value| *value != self.values[0])
    }

    fn is_real(&self) -> bool {
        // Some may be damaged or unset.
        !self.seconds.is_empty() && 2 * self.seconds.len() >= self.values.len()
    }

    /// Whether its times lie among another's, give or take `slack` seconds.
    fn lies_within(&self, other: &Self, slack: i64) -> bool {
        let range = other.seconds.iter().min().zip(other.seconds.iter().max());
        range.is_some_and(|(first, last)| {
            self.seconds.iter().all(|second| (first - slack..=last + slack).contains(second))
        })
    }

    /// The usual distance between the times of two rows.
    fn step(&self) -> Option<i64> {
        let mut steps: Vec<_> = self.seconds.windows(2).map(|it| (it[1] - it[0]).abs()).collect();
        steps.sort_unstable();
        steps.get(steps.len() / 2).copied()
    }

    /// Whether its numbers are years away from `clock`'s times, and run much faster.
    fn is_counter_beside(&self, clock: &Self) -> bool {
        let runs_faster = match self.step().zip(clock.step()) {
            // Old readings that are sent in one burst also outrun the time of their receipt.
            Some((own, usual)) => own > 100 * usual && (usual > 0 || own > 30 * DAY),
            None => self.depth() > clock.depth(),
        };
        self.is_numeric
            && !clock.is_numeric
            && !clock.is_bare_date
            && (clock.name <= NameRank::Related || clock.varies())
            && runs_faster
            && !self.lies_within(clock, 366 * DAY)
    }

    /// Whether `other` tells the same times better: with the time of day, or in more of the rows.
    fn is_lesser_copy_of(&self, other: &Self) -> bool {
        let is_coarser = self.is_bare_date && other.lies_within(self, 2 * DAY);
        let has_gaps = 10 * self.seconds.len() < 9 * other.seconds.len();
        (is_coarser || has_gaps) && !other.is_bare_date && self.lies_within(other, 2 * DAY)
    }

    /// Whether a field with no real times is still a better guess than `real`. It is then refused
    /// with the flag that reads it, or read as time since the start of a run.
    fn outranks(&self, real: &Self) -> bool {
        let is_unread_time = |value: &Bson| {
            value.as_str().is_some_and(|text| {
                text.contains(char::is_numeric)
                    && text.parse::<f64>().is_err()
                    && !dates::starts_with_clock(text.as_bytes())
                    && !is_date(value)
            })
        };
        let is_spelled_otherwise = self.values.first().is_some_and(is_unread_time)
            || !calendar::patterns(self.values).is_empty();
        let tells_more =
            self.varies() && (real.is_bare_date || real.values.len() > 1 && !real.varies());
        self.name < real.name && (tells_more || is_spelled_otherwise && real.name > NameRank::SURE)
    }
}

/// The best candidates for the time. More than one are equally good.
pub(super) fn best<'f>(fields: &'f Fields, series: &Series<'_>) -> Vec<&'f str> {
    let (real, mut others): (Vec<_>, Vec<_>) =
        fields.all().filter_map(Candidate::new).partition(Candidate::is_real);
    let is_beaten = |it: &Candidate<'_>| {
        real.iter().any(|other| it.is_counter_beside(other) || it.is_lesser_copy_of(other))
    };
    let rank = |it: &Candidate<'_>| {
        let is_fixed = is_fixed_date(it.path, it.values, series);
        (is_fixed, it.name, it.name == NameRank::Other && it.is_numeric, it.depth(), !it.varies())
    };
    let real = least_by(real.iter().filter(|it| !is_beaten(it)).collect(), rank);
    others.retain(|it| match real.first() {
        Some(real) => matches!(it.name, NameRank::Usual(_)) && it.outranks(real),
        None => {
            matches!(it.name, NameRank::Usual(_)) || !it.is_numeric && it.name != NameRank::Radio
        }
    });
    let is_readable = |value: &Bson| time::from_utc(value).is_ok();
    let others = least_by(others.iter().collect(), |it| {
        (it.name, it.depth(), !it.values.iter().any(is_readable))
    });
    if others.is_empty() { real } else { others }.iter().map(|it| it.path).collect()
}

/// Whether a field seems to date the device rather than the reading: it never changes within a
/// series, and its name does not vouch for it.
pub(super) fn is_fixed_date(path: &str, values: &[Bson], series: &Series<'_>) -> bool {
    let is_sure = NameRank::of(path) <= NameRank::SURE
        || names::is_among(names::undecorated(path), &[DAY_NAMES, RECEIPT_NAMES]);
    !is_sure && !is_unnamed(path) && series.is_constant(values)
}

fn is_unnamed(path: &str) -> bool {
    path.strip_prefix("column").is_some_and(|it| it.parse::<u32>().is_ok())
}

/// `t` is as often a temperature, so all its values must be real times, and they must change.
fn is_time_called_t(path: &str, values: &[Bson]) -> bool {
    names::is_among(path, &[&["t"]])
        && values.iter().all(|value| real_second(value).is_some())
        && values.iter().any(|value| *value != values[0])
}

/// Whether times come from the years in which clocks start, so that such a start may be real.
pub(crate) fn are_historical(values: &[Bson]) -> bool {
    // A clock that was never set runs on through its first day.
    let is_early = |second: &i64| {
        let midnight = second.div_euclid(DAY) * DAY;
        *second < LIKELY_SECONDS.start
            && !time::is_unset(midnight.saturating_mul(SECOND_NANOS), &TimeZone::UTC)
    };
    values.iter().filter_map(real_second).filter(is_early).nth(1).is_some()
}

fn least_by<'c, 'f, K: Ord>(
    mut candidates: Vec<&'c Candidate<'f>>,
    key: impl Fn(&Candidate<'f>) -> K,
) -> Vec<&'c Candidate<'f>> {
    let least = candidates.iter().map(|it| key(it)).min();
    candidates.retain(|it| Some(key(it)) == least);
    candidates
}

/// A value in seconds since 1970, if a reading may have been taken then. A date whose order is
/// open is taken in the first that fits.
fn real_second(value: &Bson) -> Option<i64> {
    let in_any_order = || {
        let local = WrittenTime::parse(value.as_str()?.as_bytes())?.meanings().next()?;
        Some(Offset::UTC.to_timestamp(local).ok()?.as_second())
    };
    let second = match time::from_utc(value) {
        Ok(nanos) => nanos.div_euclid(SECOND_NANOS),
        Err(time::BadTime::Ambiguous) => in_any_order()?,
        Err(_) => return None,
    };
    let is_unset = time::is_unset(second.saturating_mul(SECOND_NANOS), &TimeZone::UTC);
    let is_likely = match is_date(value) {
        true => second < LIKELY_SECONDS.end,
        false => LIKELY_SECONDS.contains(&second),
    };
    (is_likely && !is_unset).then_some(second)
}
