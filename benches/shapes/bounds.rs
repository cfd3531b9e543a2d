//! Figures beside their bounds, as medians over the runs.

use serde_json::{Value, json};

use crate::report::rounded;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Unbounded,
}

#[derive(Clone, Copy)]
struct Sample {
    value: f64,
    /// The two figures that it came from.
    from: Option<(f64, f64)>,
}

struct Row {
    name: &'static str,
    bound: Bound,
    samples: Vec<Sample>,
}

#[derive(Default)]
pub struct Bounds(Vec<Row>);

impl Bounds {
    pub fn ratio(&mut self, name: &'static str, figure: f64, base: f64, bound: Bound) {
        self.add(name, Sample { value: figure / base, from: Some((figure, base)) }, bound);
    }

    pub fn excess(&mut self, name: &'static str, figure: f64, base: f64, bound: Bound) {
        self.add(name, Sample { value: figure - base, from: Some((figure, base)) }, bound);
    }

    pub fn figure(&mut self, name: &'static str, value: f64, bound: Bound) {
        self.add(name, Sample { value, from: None }, bound);
    }

    fn add(&mut self, name: &'static str, sample: Sample, bound: Bound) {
        // A later part may fail, or the user may not wait for the medians.
        eprintln!("  {name}: {:.2} {}", sample.value, sample.origin());
        match self.0.iter_mut().find(|row| row.name == name) {
            Some(row) => row.samples.push(sample),
            None => self.0.push(Row { name, bound, samples: vec![sample] }),
        }
    }

    pub fn print(&self) {
        for row in &self.0 {
            let (name, median) = (row.name, row.median());
            let bound = match row.bound {
                Bound::AtLeast(least) => format!("at least {least}"),
                Bound::AtMost(most) => format!("at most {most}"),
                Bound::Unbounded => String::new(),
            };
            let verdict = row.holds().map_or("", |holds| if holds { "holds" } else { "MISSED" });
            println!("{name:52}{:7.2}  {bound:15}{verdict:8}{}", median.value, median.origin());
        }
    }

    pub fn json(&self) -> Value {
        let entry = |row: &Row| {
            let Sample { value, from } = row.median();
            let runs: Vec<_> = row.samples.iter().map(|sample| rounded(sample.value)).collect();
            let mut entry =
                json!({"median": rounded(value), "from": from, "runs": runs, "holds": row.holds()});
            match row.bound {
                Bound::AtLeast(least) => entry["at least"] = json!(least),
                Bound::AtMost(most) => entry["at most"] = json!(most),
                Bound::Unbounded => {}
            }
            (row.name.to_owned(), entry)
        };
        Value::Object(self.0.iter().map(entry).collect())
    }
}

impl Row {
    /// Of two in the middle, the worse.
    fn median(&self) -> Sample {
        let mut samples = self.samples.clone();
        samples.sort_by(|one, other| one.value.total_cmp(&other.value));
        if matches!(self.bound, Bound::AtLeast(_)) {
            samples.reverse();
        }
        samples[samples.len() / 2]
    }

    fn holds(&self) -> Option<bool> {
        match self.bound {
            Bound::AtLeast(least) => Some(self.median().value >= least),
            Bound::AtMost(most) => Some(self.median().value <= most),
            Bound::Unbounded => None,
        }
    }
}

impl Sample {
    fn origin(self) -> String {
        let short = |figure: f64| format!("{figure:.*}", if figure < 100.0 { 2 } else { 0 });
        let both =
            |(figure, base): (f64, f64)| format!("({} against {})", short(figure), short(base));
        self.from.map(both).unwrap_or_default()
    }
}
