//! Counts dead letters by cause. A reason quotes its message, so one cause has many wordings.

use std::cmp::Reverse;

use foldhash::HashMap;

/// Messages name their own fields, so there is no end to the causes that they can have.
const MAX_CAUSES: usize = 1000;
const OTHERS: &str = "other reasons";

#[derive(Clone, Debug)]
pub struct Reason {
    /// The words of the first letter that had this cause.
    pub example: String,
    pub letters: u64,
}

#[derive(Debug, Default)]
pub struct Reasons(HashMap<String, Reason>);

impl Reasons {
    pub fn add(&mut self, reason: &str, letters: u64) {
        let (cause, example) = match cause(reason) {
            cause if self.0.len() < MAX_CAUSES || self.0.contains_key(&cause) => (cause, reason),
            _ => (OTHERS.into(), OTHERS),
        };
        let first = || Reason { example: example.into(), letters: 0 };
        self.0.entry(cause).or_insert_with(first).letters += letters;
    }

    /// The commonest first.
    pub fn ranked(self) -> Vec<Reason> {
        let mut reasons: Vec<_> = self.0.into_values().collect();
        reasons.sort_by_cached_key(|it| (Reverse(it.letters), it.example.clone()));
        reasons
    }
}

/// A reason without the value that it starts with, and without its numbers.
fn cause(reason: &str) -> String {
    let general = reason.rfind(" in the field ").map_or(reason, |at| &reason[at..]);
    general.replace(|c: char| c.is_ascii_digit(), "")
}
