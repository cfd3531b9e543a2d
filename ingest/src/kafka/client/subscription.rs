//! Which topics a source reads: one, or those that a pattern matches.
//!
//! Sonde matches a pattern itself and subscribes to the names, so that the consumer, the lag and a
//! dry run agree on what it means.

use regex::Regex;

use crate::{Error, Result};

/// How the names of the broker's own topics begin.
const INTERNAL_PREFIX: &str = "__";

pub enum Subscription {
    Topic(String),
    Pattern(Regex),
}

impl Subscription {
    pub fn parse(topic: &str) -> Result<Self> {
        if topic.starts_with('^') {
            let unsound = |why| Error::Invalid(format!("--topic is not a sound pattern: {why}"));
            return Regex::new(topic).map(Self::Pattern).map_err(unsound);
        }
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !(1..=249).contains(&topic.len()) || !topic.chars().all(is_legal) {
            return Err(Error::Invalid(format!(
                "{topic:?} is not a topic's name, which is up to 249 letters, digits, dots, dashes \
                 and underscores; for several, write a pattern that begins with ^, like '^(a|b)$'"
            )));
        }
        Ok(Self::Topic(topic.into()))
    }

    pub fn matches(&self, topic: &str) -> bool {
        match self {
            Self::Topic(name) => name == topic,
            Self::Pattern(regex) => regex.is_match(topic) && !topic.starts_with(INTERNAL_PREFIX),
        }
    }
}
