//! A page of metrics. It is built anew for each scrape, so a series goes when its subject does.
//!
//! The `prometheus` crate writes the text. `prometheus-client` has no summaries, and writes only
//! OpenMetrics, which is another content type.

use prometheus::TextEncoder;
use prometheus::proto::{self, Metric, MetricFamily, MetricType};
use sonde_cluster::Latency;
use sonde_cluster::clock::Instant;

const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

#[derive(Clone, Default)]
pub struct Labels(Vec<proto::LabelPair>);

pub fn label(name: &str, value: impl ToString) -> Labels {
    Labels::default().and(name, value)
}

impl Labels {
    pub fn and(&self, name: &str, value: impl ToString) -> Self {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.to_string());
        Self([&self.0[..], &[pair]].concat())
    }
}

#[derive(Default)]
pub struct Page(Vec<MetricFamily>);

impl Page {
    /// Adds a metric with no labels: a counter if its name ends in `_total`, and else a gauge.
    pub fn single(&mut self, name: &str, help: &str, value: impl Number) {
        self.family(name, help, [(Labels::default(), value)]);
    }

    /// Adds a counter or a gauge with a series for each set of labels.
    pub fn family<N: Number>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, N)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metrics = series.into_iter().map(|(labels, value)| {
            // The encoder reads whichever fits the family's type.
            let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
            gauge.set_value(value.to_f64());
            counter.set_value(gauge.get_value());
            let mut metric = Metric::from_label(labels.0);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        self.add(name, help, kind, metrics.collect());
    }

    pub fn summary<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, &'a mut Latency)>,
    ) {
        let metrics = series.into_iter().map(|(labels, latency)| {
            let recent = latency.quantiles(QUANTILES, Instant::now());
            let quantiles = QUANTILES.into_iter().enumerate().map(|(at, rank)| {
                let mut quantile = proto::Quantile::default();
                quantile.set_quantile(rank);
                quantile.set_value(recent.map_or(f64::NAN, |recent| recent[at].as_secs_f64()));
                quantile
            });
            let mut summary = proto::Summary::default();
            summary.set_quantile(quantiles.collect());
            summary.set_sample_sum(latency.sum.as_secs_f64());
            summary.set_sample_count(latency.count);
            let mut metric = Metric::from_label(labels.0);
            metric.set_summary(summary);
            metric
        });
        self.add(name, help, MetricType::SUMMARY, metrics.collect());
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        // A family with no series is the only thing here that the encoder would refuse.
        self.0.extend(Some(family).filter(|family| !family.get_metric().is_empty()));
    }

    pub fn into_text(self) -> String {
        TextEncoder::new().encode_to_string(&self.0).unwrap_or_default()
    }
}

/// Prometheus's values are all doubles.
pub trait Number {
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($number:ty $(as $step:ty)?),*) => {$(
        impl Number for $number {
            fn to_f64(self) -> f64 {
                self $(as $step)? as f64
            }
        }
    )*};
}

numbers!(f64, u64, usize, bool as u8);
