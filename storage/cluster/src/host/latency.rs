//! How long calls take: quantiles of the recent ones, and totals of all.

use std::time::Duration;

use crate::clock::Instant;
use hdrhistogram::Histogram;

/// Quantiles cover this period and the one before, so a scrape each minute misses no call.
const PERIOD: Duration = Duration::from_secs(60);
/// A day. Anything longer counts as that.
const MAX_MICROS: u64 = 86_400_000_000;
const SIGNIFICANT_DIGITS: u8 = 2;

#[derive(Clone)]
pub struct Latency {
    pub count: u64,
    pub sum: Duration,
    current: Histogram<u64>,
    previous: Histogram<u64>,
    period_began: Instant,
}

impl Default for Latency {
    fn default() -> Self {
        let current = Histogram::new_with_max(MAX_MICROS, SIGNIFICANT_DIGITS).expect("fit bounds");
        let (previous, period_began) = (current.clone(), Instant::now());
        Self { count: 0, sum: Duration::ZERO, current, previous, period_began }
    }
}

impl Latency {
    pub fn record(&mut self, took: Duration, now: Instant) {
        self.advance(now);
        self.current.saturating_record(took.as_micros().try_into().unwrap_or(MAX_MICROS));
        (self.count, self.sum) = (self.count + 1, self.sum.saturating_add(took));
    }

    /// Over the last one to two minutes, to within 1%. `None` if there was no call.
    pub fn quantiles<const N: usize>(
        &mut self,
        quantiles: [f64; N],
        now: Instant,
    ) -> Option<[Duration; N]> {
        self.advance(now);
        let mut recent = self.previous.clone();
        recent.add(&self.current).ok()?;
        let at = |quantile| Duration::from_micros(recent.value_at_quantile(quantile));
        (!recent.is_empty()).then(|| quantiles.map(at))
    }

    fn advance(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.period_began);
        let periods = age.as_secs() / PERIOD.as_secs();
        for _ in 0..periods.min(2) {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.reset();
        }
        self.period_began += Duration::from_secs(periods * PERIOD.as_secs());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_forget_old_calls_and_totals_do_not() {
        let mut latency = Latency::default();
        let start = latency.period_began;
        let at = |seconds| start + Duration::from_secs(seconds);
        latency.record(Duration::from_micros(200), at(59));
        latency.record(Duration::from_micros(10), at(61));
        let mut longest = |now| latency.quantiles([1.0], at(now)).map(|[it]| it.as_micros());
        assert_eq!([119, 120, 179, 180].map(&mut longest), [Some(200), Some(10), Some(10), None]);
        assert_eq!((latency.count, latency.sum), (2, Duration::from_micros(210)));
    }
}
