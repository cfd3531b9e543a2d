//! Prometheus's text format. Its Rust client has no summaries, and keeps series whose subject is gone.

use sonde_cluster::Latency;
use sonde_cluster::clock::Instant;

const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

/// A series' labels, escaped and joined.
#[derive(Clone, Default)]
pub struct Labels(String);

pub fn label(name: &str, value: impl ToString) -> Labels {
    Labels::default().and(name, value)
}

impl Labels {
    pub fn and(&self, name: &str, value: impl ToString) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }
}

#[derive(Default)]
pub struct Page(String);

impl Page {
    /// A metric with no labels. It is a counter if its name ends in `_total`, and else a gauge.
    pub fn single(&mut self, name: &str, help: &str, value: impl Number) {
        self.family(name, help, [(Labels::default(), value)]);
    }

    /// The same with a series for each set of labels.
    pub fn family<N: Number>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, N)>,
    ) {
        self.head(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        series.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }

    pub fn summary<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, &'a mut Latency)>,
    ) {
        self.head(name, help, "summary");
        for (labels, latency) in series {
            let recent = latency.quantiles(QUANTILES, Instant::now());
            for (at, quantile) in QUANTILES.into_iter().enumerate() {
                let seconds = recent.map_or(f64::NAN, |recent| recent[at].as_secs_f64());
                self.sample(name, &labels.and("quantile", quantile), seconds);
            }
            self.sample(&format!("{name}_sum"), &labels, latency.sum.as_secs_f64());
            self.sample(&format!("{name}_count"), &labels, latency.count);
        }
    }

    pub fn into_text(self) -> String {
        self.0
    }

    fn head(&mut self, name: &str, help: &str, kind: &str) {
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    fn sample(&mut self, name: &str, Labels(labels): &Labels, value: impl Number) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        self.0 += &format!("{name}{open}{labels}{close} {}\n", value.to_f64());
    }
}

pub trait Number {
    fn to_f64(self) -> f64;
}

impl Number for f64 {
    fn to_f64(self) -> f64 {
        self
    }
}

impl Number for u64 {
    fn to_f64(self) -> f64 {
        self as f64
    }
}

impl Number for usize {
    fn to_f64(self) -> f64 {
        self as f64
    }
}

impl Number for bool {
    fn to_f64(self) -> f64 {
        self.into()
    }
}
