//! Random JSON from the rules in the `.grammar` files beside this one.
//!
//! A rule is a line `name:`, then its alternatives, indented, one a line. In an alternative,
//! `<name>` stands for another rule and `<1..9>` for an integer, ends included. `3* ` in front
//! makes it three times as likely. Deep in an expansion only first alternatives are taken, so
//! those must not lead back to their rule.

use std::collections::HashMap;

use rand::Rng;
use rand::rngs::StdRng;

const FILES: [&str; 4] = ["data", "filters", "expressions", "pipelines"];

pub struct Grammar {
    rules: HashMap<String, Vec<String>>,
}

impl Grammar {
    pub fn load() -> Self {
        let read = |name| std::fs::read_to_string(format!("tests/e2e/differential/{name}.grammar"));
        let text = FILES.map(|name| read(name).unwrap()).concat();
        let (mut rules, mut name) = (HashMap::<_, Vec<_>>::new(), "");
        for line in text.lines().filter(|line| !line.is_empty() && !line.trim().starts_with('#')) {
            if !line.starts_with(' ') {
                name = line.strip_suffix(':').expect("a rule's name");
                assert!(!rules.contains_key(name), "{name} is defined twice");
                continue;
            }
            let weighted = line.trim().split_once("* ");
            let weighted = weighted.and_then(|(weight, rest)| Some((weight.parse().ok()?, rest)));
            let (weight, alternative) = weighted.unwrap_or((1, line.trim()));
            rules.entry(name.to_owned()).or_default().extend(vec![alternative.to_owned(); weight]);
        }
        Self { rules }
    }

    pub fn generate(&self, rule: &str, rng: &mut StdRng) -> String {
        self.expand(rule, 0, rng)
    }

    /// `depth` counts the rules above that refer to themselves.
    fn expand(&self, rule: &str, depth: usize, rng: &mut StdRng) -> String {
        if let Some((low, high)) = rule.split_once("..") {
            return rng
                .random_range(low.parse::<i64>().unwrap()..=high.parse().unwrap())
                .to_string();
        }
        let alternatives = self.rules.get(rule).unwrap_or_else(|| panic!("no rule {rule}"));
        let itself = format!("<{rule}>");
        let is_recursive = alternatives.iter().any(|it| it.contains(&itself));
        let choices = if is_recursive && depth >= 2 { 1 } else { alternatives.len() };
        let mut parts = alternatives[rng.random_range(0..choices)].split('<');
        let mut text = parts.next().unwrap().to_owned();
        for part in parts {
            let (inner, rest) = part.split_once('>').expect("a closing bracket");
            text += &self.expand(inner, depth + usize::from(is_recursive), rng);
            text += rest;
        }
        text
    }
}
