//! Regular expressions. They match in linear time, so they have no lookaround or backreferences.

use bson::Bson;
use regex::{Regex, RegexBuilder};

use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    options: String,
}

impl Pattern {
    pub(super) fn new(pattern: &str, options: &str) -> Result<Self> {
        if let Some(flag) = options.chars().find(|flag| !"imsxu".contains(*flag)) {
            let message = format!("{flag:?} is not a regular expression option; use i, m, s or x");
            return Err(Error::invalid(51108, message));
        }
        let regex = RegexBuilder::new(pattern)
            .case_insensitive(options.contains('i'))
            .multi_line(options.contains('m'))
            .dot_matches_new_line(options.contains('s'))
            .ignore_whitespace(options.contains('x'))
            .build()
            .map_err(|why| {
                Error::invalid(51091, format!("the regular expression cannot be used: {why}"))
            })?;
        Ok(Self { regex, options: options.into() })
    }

    pub(super) fn accepts(&self, value: &Bson) -> bool {
        match value {
            Bson::String(text) | Bson::Symbol(text) => self.regex.is_match(text),
            Bson::RegularExpression(stored) => {
                stored.pattern.as_str() == self.regex.as_str()
                    && stored.options.as_str() == self.options
            }
            _ => false,
        }
    }
}
